import json
from pathlib import Path

import pytest
import torch
from torch.nn.parallel import comm

from tbps import load_model
from tbps.settings import RECIPES
from tbps.training import sweep as sweeping
from tbps.training.sweep_plan import plan_sweep
from tests import tiny
from tests.cuda import shared

GPUS = 2


def test_the_main_command_trains_and_tests_offline(gpus, tbps, models, data):
    """With a pretrained BERT, for which transformers would fetch GPU kernels from the hub unless told not to."""
    small = {"image_model": "resnet_tiny", "language_model": models / "bert", "feature_size": 32, "image_size": "64x32"}
    log = tbps("train", image_dir=data, epoches_decay="20_40", num_epoches=2, num_workers=0, **small).out
    assert "Training on cuda:0, cuda:1 in" in log
    tbps("test", model_path="runs/nafs", image_dir=data, json="test.json", report=True, num_workers=0)
    assert json.loads(Path("test.json").read_text())["captions"] == 8


# One GPU goes through every way of scoring, and the tests above and below through every step on replicas.
@pytest.mark.parametrize("recipe", RECIPES if shared.REAL else ["rde"])
def test_a_recipe_trains_resumes_tests_indexes_and_searches(recipe, gpus, tbps, signal_after, models, data):
    flags = tiny.recipe_flags(recipe, models, data)
    shared.train_resume_test_index_and_search(tbps, signal_after, flags, "cuda:0, cuda:1")


@shared.only_pretend  # PyTorch's own copies between real GPUs would be counted too
def test_the_host_waits_once_a_step(recipe, gpus, models, data):
    waits = shared.waits_of_a_step(gpus, tiny.recipe_flags(recipe, models, data))
    assert waits.total() == 1, waits


@pytest.mark.parametrize("method", tiny.METHODS)
def test_two_gpus_have_the_cpus_gradients(method, gpus, models, data):
    shared.has_the_cpus_gradients(tiny.every_loss(models, data)[method])


def test_frozen_weights_are_sent_once_and_follow_a_change(gpus, models, data, monkeypatch):
    stepper, batch = tiny.build(tiny.recipe_flags("best", models, data))
    towers = (*stepper.model.image_model.parameters(), *stepper.model.language_model.parameters())
    frozen = [weight for weight in towers if not weight.requires_grad]
    sent = []
    broadcast = comm.broadcast_coalesced
    with monkeypatch.context() as patch:
        patch.setattr(comm, "broadcast_coalesced", lambda tensors, to: sent.extend(tensors) or broadcast(tensors, to))
        for step in range(2):
            stepper.gradients(batch, step, 0.5, stepper.settings)
    assert sum(one.numel() for one in sent) == 2 * sum(
        one.numel() for one in (*stepper.model.parameters(), *stepper.model.buffers())
    ) - 2 * sum(one.numel() for one in frozen)
    assert stepper.network._copy_on.cache_info().misses == 2 * len(frozen) > 0
    before = stepper.features(batch)["image"]
    stepper.model.load_state_dict(
        {name: 2 * one for name, one in stepper.model.state_dict().items() if "embed" in name}, False
    )
    assert (stepper.features(batch)["image"] != before).any(1).all()


def test_replicas_draw_different_dropout_masks(gpus, models, data):
    stepper, batch = tiny.build(tiny.recipe_flags("demo", models, data, cnn_dropout_keep=0.5))
    twice = {name: torch.cat([rows[:8], rows[:8]]) for name, rows in batch.items()}
    first, second = stepper.features(twice)["image"].cpu().chunk(2)
    assert not torch.allclose(first, second, atol=1e-3)


def test_a_small_batch_uses_fewer_gpus_unless_they_are_named(gpus, tbps, refused, signal_after, models, data):
    flags = tiny.recipe_flags("demo", models, data, batch_size=8, overwrite=True)
    signal_after(1)  # other tests train to the end on these devices
    log = tbps("train", **flags, status=138).out
    assert "Using 1 of the" in log and "Training on cuda:0 in" in log
    signal_after(1)
    log = tbps("train", **flags, gpus="0,1", status=138).out
    assert "only 4 pairs" in log and "Training on cuda:0, cuda:1 in" in log
    assert "Training on cuda:1 in" in tbps("train", **flags, device="cuda:1").out
    assert load_model("runs/demo", device="cuda:1").device == torch.device("cuda:1")
    assert "no --device cuda:99" in refused("train", **flags, device="cuda:99")


@shared.only_pretend
@pytest.mark.parametrize(("named", "dtype"), [("0", "bfloat16"), ("1", "float32"), ("0,1", "float32")])
def test_bf16_is_chosen_only_if_every_gpu_in_use_has_it(named, dtype, tbps, models, data):
    from tests.cuda.pretend_cuda import pretend_gpus

    with pretend_gpus(2, majors=[8, 7]):
        assert f"in torch.{dtype} with" in tbps("train", **tiny.recipe_flags("clip", models, data, gpus=named)).out


@shared.only_real
@pytest.mark.parametrize("name", ["nafs", "rde"])
def test_nccl_with_two_processes(name, tbps, models, data):
    shared.trains_under_torchrun(2, tiny.recipe_flags(name, models, data), tbps)


def test_a_sweep_gives_each_gpu_a_run_of_its_own(gpus, data):
    Path("s.toml").write_text('recipe = "demo"\nseeds = [0, 1]')
    runs = plan_sweep(
        Path("s.toml"), Path("out"), {"image_dir": data, "num_epoches": 1, "gpus": "0,1", "num_workers": 0}
    )
    for gpu, (run, slot) in enumerate(zip(runs, sweeping._slots(runs), strict=True)):
        run.run(**slot)
        assert f"Training on cuda:{gpu} in" in (run.folder / "train.log").read_text() and run.is_finished()
