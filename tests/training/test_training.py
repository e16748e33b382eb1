import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch

from tbps import load_model, train
from tbps.datasets.loaders import EpochSampler
from tbps.settings import RECIPES, Settings, resolve
from tests import tiny
from tests.helpers import assert_same_gradients, assert_same_run, load, metrics


def test_a_run_leaves_what_the_manual_lists(tbps, demo, data):
    tbps("train", **demo | {"num_epoches": 4, "save_every": 2, "log_dir": "logs", "tensorboard": True})
    assert {path.name for path in Path("run").rglob("*.tar")} == {f"{n}.pth.tar" for n in (1, 3, "last", "best_model")}
    lines = metrics(Path("logs"))
    assert [(line["epoch"], line["step"], len(line["lr"])) for line in lines] == [(e, 4 * e + 4, 3) for e in range(4)]
    assert lines[-1]["loss"]["total"] < lines[0]["loss"]["total"]
    assert lines[0]["loss"]["total"] == pytest.approx(lines[0]["loss"]["cmpm"] + lines[0]["loss"]["cmpc"])
    best = max(lines, key=lambda line: (line["val"]["t2i"]["rank1"], line["val"]["t2i"]["mAP"]))
    assert (load("run/model_best/best_model.pth.tar")["epoch"], load("run/last.pth.tar")["epoch"]) == (best["epoch"], 3)
    tbps("test", model_path="run", image_dir=data, epoch_start=1, json="all.json")
    assert [result["epoch"] for result in json.loads(Path("all.json").read_text())] == [1, 3]
    assert "so its best model is scored" in tbps("test", model_path="run", image_dir=data, epoch_start=10).out

    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator("logs/tensorboard").Reload().Scalars("loss/total")
    assert [event.value for event in events] == pytest.approx([line["loss"]["total"] for line in lines])
    steps = [json.loads(line) for line in Path("logs/steps.jsonl").read_text().splitlines()]
    events = EventAccumulator("logs/tensorboard").Reload().Scalars("step/gradient_norm")
    assert [event.value for event in events] == pytest.approx([line["gradient_norm"] for line in steps])
    assert np.mean([line["loss"]["total"] for line in steps[4:8]]) == pytest.approx(lines[1]["loss"]["total"])


def test_settings_toml_repeats_the_run(tbps, trained):
    tbps("train", recipe=trained("best") / "settings.toml", checkpoint_dir="again")
    assert_same_run(trained("best"), Path("again"))


@pytest.mark.parametrize("method", tiny.METHODS)
def test_a_moved_checkpoint_alone_gives_the_logged_score(method, tbps, trained, models, data):
    shutil.copy(trained(method) / "last.pth.tar", "moved.pth.tar")
    hidden = models.rename(models.with_name("hidden"))
    try:
        tbps("test", model_path="moved.pth.tar", image_dir=tiny.data_for(method, data), split="val", json="result.json")
    finally:
        hidden.rename(models)
    result, logged = json.loads(Path("result.json").read_text()), metrics(trained(method))[-1]["val"]
    assert all(result[direction] == logged[direction] for direction in ("t2i", "i2t", "i2i"))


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


def test_caption_noise_and_consensus_change_an_rde_run(tbps, trained, models, data):
    for name, change in (("clean", {"caption_noise": 0}), ("undivided", {"consensus": False})):
        tbps("train", **tiny.flags_for("rde", models, data, checkpoint_dir=name, **change))
        assert metrics(Path(name))[0]["loss"] != metrics(trained("rde"))[0]["loss"]


def test_the_average_of_the_weights_is_what_is_scored(trained):
    saved, key = load(trained("best") / "last.pth.tar"), "image_model.last_norm.bias"
    scored = load_model(trained("best") / "last.pth.tar").model.state_dict()[key]
    assert torch.equal(scored, saved["average"][key]) and not torch.equal(scored, saved["network"][key])


def test_the_scored_towers_mix_in_their_initial_weights_and_the_heads_do_not(models, data):
    flags = tiny.flags_for("irra", models, data, num_epoches=1, initial_share=0.25, lr=1e-2, checkpoint_dir="mixed")
    train(**flags)
    saved, scored = load("mixed/last.pth.tar"), load_model("mixed").model.state_dict()
    untuned = load_model(backbone=models / "clip").model.state_dict()
    trained = {name: value for name, value in saved["network"].items() if value.is_floating_point()}
    towers = [name for name in trained if name.startswith(("image_model.", "language_model."))]
    assert len(towers) < len(trained) and sum(not torch.equal(trained[name], untuned[name]) for name in towers) > 10
    for name, value in trained.items():
        torch.testing.assert_close(scored[name], 0.75 * value + 0.25 * untuned[name] if name in towers else value)


def test_the_identity_sampler_gives_groups_of_distinct_identities():
    labels = np.repeat(np.arange(9), [1, 2, 4, 4, 5, 8, 8, 9, 12])
    sampler = EpochSampler(labels, 12, 0, pairs_per_identity=4)
    for batch in labels[sampler.batches].reshape(-1, 3, 4):
        assert (batch == batch[:, :1]).all() and len(set(batch[:, 0])) == 3
    enough = sampler.batches[labels[sampler.batches] > 1]
    assert len(set(enough)) == len(enough)
    first = list(sampler)
    sampler.set_epoch(1)
    assert list(sampler) != first
    sampler.set_epoch(0, first_batch=2)
    assert list(sampler) == first[2:]


def test_every_recipe_is_valid_and_no_recipe_means_nafs_defaults():
    assert {resolve({"recipe": name}).method for name in RECIPES} == set(tiny.METHODS) - {"best"}
    assert resolve({}).stored() == Settings().stored()
    assert list(resolve({"recipe": "nafs", "CMPC": True}).losses) == ["cmpc"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"image_dir": "nowhere"}, "--image_dir nowhere"),
        ({"recipe": "nope"}, "no recipe 'nope'"),
        ({"recipe": "typo.toml"}, "'batchsize'. Did you mean batch_size?"),
        ({"batchsize": 3}, "Did you mean --batch_size?"),
        ({"epoches_decay": "40_20"}, "--epoches_decay 40_20"),
        ({"epoches_decay": "abc"}, "--epoches_decay 'abc'"),
        ({"lr": "nan"}, "--lr 'nan'"),
        ({"batch_size": 33}, "32 pairs"),
        ({"micro_batch_size": 1}, "BatchNorm"),
        ({"num_classes": 7}, "8 training identities"),
        ({"scheduler": "cosine", "epoches_decay": 5}, "contradicts"),
        ({"scheduler": "cosine", "lr_decay_type": "fixed"}, "contradicts"),
        ({"scheduler": "cosine", "warmup_iters": 5}, "once an epoch"),
        ({"adapt_setting": "lambda_cont"}, "no effect"),
        ({"CONT": True}, "no loss 'cont'"),
        ({"method": "nafs"}, "bilstm"),
        ({"method": "nafs", "language_model": "x", "image_model": "mobilenet_v2"}, "mobilenet_v2"),
        ({"backbone": "x"}, "not --backbone"),
        ({"recipe": "clip", "image_model": "resnet18"}, "--image_model does not apply"),
        ({"recipe": "clip", "backbone": "nobody/nothing"}, "Cannot download or open nobody/nothing"),
        ({"model_path": "nobody/nothing"}, "--no_pretrained"),
        ({"model_path": "missing.pth"}, "does not exist"),
        ({"lr": 1e30}, "not finite"),
    ],
)
def test_bad_input_gets_one_message(flags, message, refused, demo):
    Path("typo.toml").write_text("batchsize = 3")
    assert message in refused("train", **demo | flags)
    assert not list(Path().rglob("*.pth.tar"))


def test_bad_checkpoints_get_one_message(refused, trained, data):
    whole = (trained("cmpm") / "last.pth.tar").read_bytes()
    Path("cut").write_bytes(whole[: len(whole) // 2])
    torch.save({"format_version": 99}, "newer")
    torch.save({"network": Path()}, "code")
    with tarfile.open("oldest", "w", format=tarfile.PAX_FORMAT) as archive:
        archive.add("newer", "storages")
    for name, message in (("cut", "truncated"), ("newer", "newer tbps"), ("code", "run code"), ("oldest", "0676ba61")):
        assert message in refused("test", model_path=name, image_dir=data)


def test_a_flag_without_effect_is_named(tbps, demo):
    assert "have no effect: --lambda_cont" in tbps("train", **demo, lambda_cont=0.3).out


def test_a_run_is_replaced_only_when_asked(tbps, refused, demo):
    del demo["checkpoint_dir"]
    tbps("train", **demo, nsave="mine", save_every=1)
    before = Path("runs/mine/last.pth.tar").read_bytes()
    assert "--overwrite" in refused("train", **demo, nsave="mine", seed=1)
    assert "--image_dir" in refused("train", **demo | {"image_dir": "nowhere"}, nsave="mine", overwrite=True)
    assert Path("runs/mine/last.pth.tar").read_bytes() == before
    tbps("train", **demo, nsave="mine", seed=1, overwrite=True)
    assert Path("runs/mine/last.pth.tar").read_bytes() != before and not Path("runs/mine/0.pth.tar").exists()


def test_a_replicas_thread_computes_in_the_chosen_precision(models, data):
    stepper, batch = tiny.build(tiny.flags_for("cmpm", models, data, precision="bf16"))
    with torch.autocast("cpu", torch.float16):  # what DataParallel's threads start with
        assert stepper.model(batch)["image"].dtype == torch.bfloat16


def test_a_head_that_no_loss_uses_still_gets_a_gradient(models, data):
    """DistributedDataParallel would wait for it."""
    for micro_batch_size in (0, 4):
        flags = tiny.flags_for("nafs", models, data, CONT=True, feature_size=16, micro_batch_size=micro_batch_size)
        assert all(gradient is not None for gradient in tiny.gradients(flags)[1].values())
