import numpy as np
import pytest
import torch

from tbps import Index, load_detector, load_model
from tbps.datasets.annotations import load_annotations
from tbps.evaluation.evaluator import evaluate
from tbps.evaluation.split import eval_split
from tests import tiny
from tests.cuda import shared
from tests.helpers import load
from tests.videos import write_video

GPUS = 1


def test_a_recipe_trains_resumes_tests_indexes_and_searches(scoring_recipe, gpus, tbps, signal_after, models, data):
    flags = tiny.recipe_flags(scoring_recipe, models, data, gpus=0)
    shared.train_resume_test_index_and_search(tbps, signal_after, flags, "cuda:0")


# The other recipes take the same test on two pretend GPUs.
def test_the_host_waits_once_a_step(scoring_recipe, gpus, models, data):
    waits = shared.waits_of_a_step(gpus, tiny.recipe_flags(scoring_recipe, models, data, gpus=0))
    assert waits.total() == 1, waits


def test_it_waits_once_with_micro_batches_an_average_and_fp16(scoring_recipe, gpus, models, data):
    changes = {"micro_batch_size": 8, "ema_decay": 0.9, "precision": "fp16"}
    waits = shared.waits_of_a_step(gpus, tiny.recipe_flags(scoring_recipe, models, data, gpus=0, **changes))
    assert waits.total() == 1, waits


def test_the_variable_resolution_siglip_waits_once_too(gpus, models, data):
    waits = shared.waits_of_a_step(gpus, tiny.recipe_flags("best", models, data, gpus=0, backbone=models / "siglip2"))
    assert waits.total() == 1, waits


def test_the_wait_comes_after_the_backward_pass(gpus, models, data, monkeypatch):
    stepper, batch = tiny.build(tiny.recipe_flags("nafs", models, data, gpus=0))

    def stop(*_):
        raise StopIteration

    monkeypatch.setattr(torch.nn.utils, "get_total_norm", stop)
    with gpus() as waits, pytest.raises(StopIteration):
        stepper.gradients(batch, 0, 0, stepper.settings)
    assert not waits and stepper.model.image_model.conv1.weight.grad is not None


def test_evaluation_leaves_the_features_on_the_device(gpus, tbps, models, data):
    with shared.off_the_gpus():
        tbps("train", **tiny.recipe_flags("nafs", models, data, checkpoint_dir="run", device="cpu"))
    table = evaluate(load_model("run"), eval_split(load_annotations(str(data)), "test")).table
    assert all(features.is_cuda for features in (*table.images.values(), *table.caption(0).values()))


def test_device_cpu_stays_off_the_gpu(gpus, tbps, models, data):
    flags = tiny.recipe_flags("demo", models, data, device="cpu")
    with gpus() as waits:
        assert "Training on cpu" in tbps("train", **flags, checkpoint_dir="run").out
        tbps("index", data / "imgs", model_path="run", out="index", device="cpu")
        tbps("search", "index", "red", device="cpu")
    assert not waits and load_model("run").device.type == "cuda"


def test_fp16_skips_the_steps_that_overflow(gpus, tbps, models, data):
    tbps("train", **tiny.recipe_flags("irra", models, data, checkpoint_dir="run", precision="fp16", gpus=0))
    saved = load("run/last.pth.tar")
    assert saved["scaler"]["scale"] < 2**16 and all(tensor.isfinite().all() for tensor in saved["network"].values())


@shared.only_pretend
def test_causal_attention_needs_no_mask(gpus, models, data):
    from tests.cuda.pretend_cuda import seen

    shared.waits_of_a_step(gpus, tiny.recipe_flags("irra", models, data))
    ours = {kind for kind, place in seen if kind.startswith("attention") and place.startswith("models/kernels")}
    assert ours == {"attention torch.bfloat16 without a mask"}


@shared.only_real
def test_workers_and_pinned_memory(tbps, signal_after, models, data):
    flags = tiny.recipe_flags("rde", models, data, gpus=0, num_workers=2)
    shared.train_resume_test_index_and_search(tbps, signal_after, flags, "cuda:0")


@shared.only_real
def test_nccl_with_one_process(tbps, models, data):
    shared.trains_under_torchrun(1, tiny.recipe_flags("nafs", models, data), tbps)


def test_a_dry_run_validation_within_an_epoch_and_a_shortlist(gpus, tbps, models, data, monkeypatch):
    monkeypatch.setattr("tbps.training.dry_run.STEP_SECONDS", 0)  # so that it takes the least number of steps
    flags = tiny.recipe_flags("nafs", models, data, gpus=0, eval_steps=1, shortlist=2)
    assert "Expected time" in tbps("train", **flags, dry_run=True).out
    tbps("train", **flags, checkpoint_dir="run")
    result = load("run/last.pth.tar")["history"][0]["val_steps"][0]["val"]
    assert result["environment"]["device"].startswith("cuda") and result["scored_with"]["shortlist"] == 2


def test_people_are_detected_in_batches_on_the_gpu(gpus, tbps, models):
    write_video("clips/a.mp4", np.arange(20) / 2)
    found = []
    for device in ("cuda", "cpu"):
        detector = load_detector(models / "detr", device=device, precision="fp32")
        assert next(detector.model.parameters()).device.type == device
        model = load_model(backbone=models / "siglip", device=device, precision="fp32")
        index = Index.build("clips", device, model, detect=True, detector=detector)
        found.append(index.search("red", like=0)[0])
    assert found[0].box == pytest.approx(found[1].box, abs=1)


@pytest.mark.parametrize("kind", ["siglip", "llava"])
def test_crops_are_described_on_the_gpu(kind, gpus, tbps, models, data):
    flags = {"captioner": models / kind, "per_image": 1, "batch_size": 24}
    with gpus() as waits:
        assert "Wrote" in tbps("caption", data / "imgs", out="labels.jsonl", **flags, device="cuda").out
    assert waits
