"""One step: in chunks, recomputed, compiled, and with each flag."""

import pytest
import torch

from tests import tiny
from tests.helpers import assert_same_gradients


@pytest.mark.parametrize("method", tiny.METHODS)
def test_four_chunks_of_four_are_one_batch_of_sixteen(method, models, data):
    flags = tiny.every_loss(models, data)[method]
    (losses, gradients), (chunked_losses, chunked) = (
        tiny.gradients(flags),
        tiny.gradients(flags | {"micro_batch_size": 4}),
    )
    assert chunked_losses == pytest.approx(losses, rel=1e-5)
    assert_same_gradients(chunked, gradients)


def test_a_replayed_chunk_has_its_dropout_and_counts_once_in_batchnorm(models, data):
    stepper, batch = tiny.build(tiny.flags_for("nafs", models, data, micro_batch_size=4, cnn_dropout_keep=0.5))
    passes = []
    stepper.model.register_forward_hook(lambda module, inputs, output: passes.append(output))
    stepper.gradients(batch, 0, 0, stepper.settings)
    torch.testing.assert_close(passes[0], passes[2])
    assert len(passes) == 3 and stepper.model.image_model.bn1.num_batches_tracked == 2


@pytest.mark.parametrize("method", ["nafs", "irra"])
def test_activation_checkpointing_keeps_less_and_changes_nothing(method, models, data):
    def step(recompute):
        stepper, batch = tiny.build(tiny.flags_for(method, models, data, activation_checkpointing=recompute))
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.numel()) or x, lambda x: x):
            stepper.gradients(batch, 0, 0, stepper.settings)
        stepper.update()
        return sum(kept), stepper.model.state_dict()

    (kept, weights), (kept_less, same_weights) = step(False), step(True)
    assert kept_less < kept
    torch.testing.assert_close(same_weights, weights, rtol=0, atol=0)


def test_compile_hands_the_blocks_to_the_compiler(models, data):
    flags = tiny.flags_for("clip", models, data)
    graphs = []
    with torch.compiler.set_stance(force_backend=lambda graph, inputs: graphs.append(graph) or graph):
        found = tiny.gradients(flags | {"compile": True})[1]
    assert graphs
    assert_same_gradients(found, tiny.gradients(flags)[1])


EFFECTS = {
    "nafs": [
        *({name: True} for name in ("CMPM", "CMPC", "CONT", "constraints_images", "constraints_text")),
        *({"optimizer": name} for name in ("adamw", "sgd", "rmsprop", "adadelta", "adagrad")),
        *({name: 0.5} for name in ("lr", "wd", "adam_alpha", "adam_beta", "epsilon", "cnn_dropout_keep")),
        *({name: 0.5} for name in ("lambda_cont", "lambda_softmax", "branch_lr_factor", "clip_grad_norm")),
        *({"augment": name} for name in ("", "flip,jitter", "flip,crop", "flip,erase", "flip,pool")),
        *(
            {"part2": 2},
            {"part3": 3},
            {"staircase_stages": 3},
            {"feature_size": 16},
            {"focal_type": "prob"},
            {"word_dropout": 0.5},
        ),
        *({"seed": 5}, {"pretrained": False}, {"precision": "bf16"}, {"precision": "fp16"}),
    ],
    "cmpm": [{"cnn_stages": 3}, {"text_pooling": "mean"}, {"pool_stripes": 1}],
    "rde": [{"margin": 0.01}, {"tal_temperature": 0.1}, {"head_batch_statistics": True}, {"max_length": 8}],
    "best": [
        {"temperature": 0.5},
        {"text_dropout": 0.5},
        {"erase_area": 0.9},
        {"decay_gains": True},
        {"losses": "sdm,id:0.5"},
        {"patch_dropout": 0.5},
        {"image_positions": "interpolated"},
    ],
}


@pytest.mark.parametrize("method", EFFECTS)
def test_each_flag_changes_what_is_learned(method, models, data):
    def learned(changes):
        stepper, batch = tiny.build(tiny.flags_for(method, models, data, **{"num_classes": 8} | changes))
        for step in range(2):
            stepper.gradients(batch, step, 0, stepper.settings)
            stepper.update()
        assert all(parameter.dtype == torch.float32 for parameter in stepper.model.parameters())
        return sum(parameter.double().abs().sum().item() for parameter in stepper.model.parameters())

    usual = learned({})
    assert learned({}) == usual
    assert [changes for changes in EFFECTS[method] if learned(changes) == usual] == []


def test_a_replicas_thread_computes_in_the_chosen_precision(models, data):
    stepper, batch = tiny.build(tiny.flags_for("cmpm", models, data, precision="bf16"))
    with torch.autocast("cpu", torch.float16):  # what DataParallel's threads start with
        assert stepper.model(batch)["image"].dtype == torch.bfloat16


def test_a_head_that_no_loss_uses_still_gets_a_gradient(models, data):
    """DistributedDataParallel would wait for it."""
    for micro_batch_size in (0, 4):
        flags = tiny.flags_for("nafs", models, data, CONT=True, feature_size=16, micro_batch_size=micro_batch_size)
        assert all(gradient is not None for gradient in tiny.gradients(flags)[1].values())
