"""Choosing devices, and feeding them. What needs GPUs, real or pretend, is in tests/cuda."""

import os
import signal
import subprocess
import time
from pathlib import Path

import pytest
import torch
from PIL import Image
from torch.profiler import ProfilerActivity
from torchvision.transforms import functional

from tbps import Index, load_model
from tbps.datasets import loaders, transforms
from tbps.models.kernels import PackedLinears, packed_linear
from tbps.utils import devices
from tbps.utils.errors import UserError
from tests import tiny
from tests.helpers import ROOT


@pytest.mark.parametrize(
    ("visible", "named", "expected"),
    [
        ("2,3", [2, 3], [0, 1]),  # as NAFS's scripts do it
        ("2,3", [3], [1]),
        ("2,3", [1], [1]),
        ("2,3", [], [0, 1]),
        ("1,2", [1, 2], [0, 1]),
        ("1,2", [0], [0]),
        ("1,2", [1], [1]),
    ],
)
def test_gpus_may_repeat_cuda_visible_devices(visible, named, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert devices.gpu_indices(named) == expected
    with pytest.raises(UserError, match="GPU 5"):
        devices.gpu_indices([5])


@pytest.mark.parametrize(
    ("pairs", "named", "expected"), [(16, [], 1), (32, [], 1), (64, [], 2), (100, [], 3), (320, [], 4), (32, [0, 1], 2)]
)
def test_a_gpu_is_added_only_for_32_more_pairs_unless_it_is_named(pairs, named, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(devices, "_kernel_failure", lambda _: "")
    assert devices.gpus_among(devices.choose_devices("auto", named, pairs)) == list(range(expected))


def test_a_gpu_that_pytorch_cannot_start_means_a_warning_and_the_cpu(tbps, refused, demo, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert "docs/devices.md" in refused("train", **demo, device="cuda")
    log = tbps("train", **demo).out
    assert "CUDA does not start, so this runs on the CPU" in log and "Training on cpu" in log


def test_a_gpu_that_the_wheel_has_no_kernels_for_means_the_cpu(monkeypatch, caplog):
    def ones(*_, device):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", ones)
    assert devices.choose_devices() == [devices.CPU] and "no kernels for cuda:0" in caplog.text


@pytest.mark.skipif(torch.backends.mps.is_available(), reason="this Mac has MPS")
@pytest.mark.parametrize(("device", "message"), [("mps", "Apple"), ("cuda", "no GPU"), ("tpu", "no such device")])
def test_a_device_that_is_not_there_is_refused_by_every_command(device, message, tbps, refused, demo, trained, data):
    tbps("index", data / "imgs", model_path=trained("cmpm"), out="index")
    model = {"model_path": trained("cmpm"), "device": device}
    assert message in refused("train", **demo, device=device)
    assert message in refused("test", **model, image_dir=data)
    assert message in refused("index", data / "imgs", **model, out="other")
    assert message in refused("search", "index", "red", device=device)
    assert message in refused("serve", "index", port=0, device=device)


@pytest.mark.parametrize(
    ("features", "dtype"),
    [
        pytest.param(["bf16"], torch.float32, id="ARM"),
        pytest.param(["sse4a"], torch.float32, id="Zen 3"),
        pytest.param(["sse4a", "avx512_bf16"], torch.bfloat16, id="Zen 4"),
        pytest.param(["avx512_bf16"], torch.float32, id="Intel without AMX"),
        pytest.param(["avx512_bf16", "amx_bf16"], torch.bfloat16, id="Intel with AMX"),
    ],
)
def test_a_processor_gets_bf16_only_where_that_is_fast(features, dtype, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: dict.fromkeys(features, True), raising=False)
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    assert devices.compute_dtype("auto", devices.CPU) == dtype


def test_loading_a_model_joins_no_process_group(trained, monkeypatch):
    folder = trained("cmpm")
    for name, value in {"LOCAL_RANK": "0", "RANK": "0", "WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    load_model(folder)
    assert not torch.distributed.is_initialized()


def test_workers_follow_the_jobs_cores_and_its_other_processes(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)), raising=False)
    assert loaders.default_workers() == 16
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "32")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert loaders.default_workers() == 7


def _process_id(_):
    return os.getpid()


def test_workers_stay_alive_between_epochs_until_they_are_stopped():
    """This also notices if PyTorch drops the private names that stopping needs."""
    loader = loaders.make_loader([0], 1, persistent=True, collate_fn=_process_id, worker_init_fn=loaders.start_worker)
    (first,), (second,) = list(loader), list(loader)
    assert first == second != os.getpid()
    loaders.stop_workers(loader)
    with pytest.raises(ProcessLookupError):
        os.kill(first, 0)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("has_bias", [True, False])
@torch.no_grad()
def test_a_packed_linear_layer_gives_what_a_plain_one_does(precision, has_bias):
    torch.manual_seed(0)
    layer = torch.nn.Linear(7, 3, has_bias)
    with devices.autocast(precision, devices.CPU):
        packed = packed_linear(layer.weight, layer.bias)
        for x in (torch.randn(7), torch.randn(0, 7), torch.randn(5, 7), torch.randn(2, 7, 4).mT):
            torch.testing.assert_close(packed(x), layer(x), atol=1e-5 if precision == "fp32" else 0.02, rtol=0)


def test_linear_layers_are_packed_only_without_gradients():
    layer, x = torch.nn.Linear(7, 3), torch.ones(5, 7)
    with PackedLinears():
        layer(x).sum().backward()
    assert layer.weight.grad.eq(5).all()
    with torch.no_grad(), PackedLinears(), torch.profiler.profile(activities=[ProfilerActivity.CPU]) as profile:
        layer(x)
    assert (
        "mkldnn::_linear_pointwise" in {one.name for one in profile.events()}
    ) == torch.backends.mkldnn.is_available()


@torch.no_grad()
def test_a_vector_of_weights_is_not_packed():
    with PackedLinears():
        assert torch.nn.functional.linear(torch.ones(2, 3), torch.nn.Parameter(torch.ones(3))).tolist() == [3, 3]


def test_a_model_in_use_follows_a_change_of_its_weights(models):
    model, picture = load_model(backbone=models / "siglip"), Image.new("RGB", (8, 16), "red")
    before = model.encode_images(picture)["embedding"]
    model.model.image_model.layers[0].mlp.fc2.weight.data.mul_(-50)
    assert not torch.allclose(model.encode_images(picture)["embedding"], before, atol=0.01)


def test_a_batch_is_distorted_as_torchvision_distorts_each_image():
    torch.manual_seed(0)
    pixels = torch.randint(256, (24, 3, 32, 16), dtype=torch.uint8)
    draws = torch.stack([transforms.draw_distortion() for _ in pixels])
    blends = (functional.adjust_brightness, functional.adjust_contrast, functional.adjust_saturation)
    for found, image, draw in zip(transforms.distort(pixels, draws), pixels / 255, draws.tolist(), strict=True):
        *slots, shift, grey, sigma = draw
        for slot, (kind, factor) in enumerate(zip(slots[::2], slots[1::2], strict=True)):
            image = blends[int(kind)](functional.adjust_hue(image, shift) if slot == 3 else image, factor)
        image = functional.rgb_to_grayscale(image, 3) if grey else image
        image = functional.gaussian_blur(image, transforms.BLUR_SIZE, sigma) if sigma else image
        torch.testing.assert_close(found.float(), 255 * image, atol=0.6, rtol=0)
    assert all(0 < used.count_nonzero() < len(draws) for used in draws.T[-3:])


def test_a_gradient_that_is_not_finite_changes_no_weight(models, data):
    stepper, batch = tiny.build(tiny.flags_for("clip", models, data))
    before = [parameter.clone() for parameter in stepper.model.parameters()]
    next(stepper.model.parameters()).register_hook(lambda gradient: gradient * torch.inf)
    with pytest.raises(UserError, match="gradient is not finite at step 0"):
        stepper.gradients(batch, 0, 0, stepper.settings)
    stepper.update()
    torch.testing.assert_close(list(stepper.model.parameters()), before, rtol=0, atol=0)


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux")
def test_a_resumed_checkpoint_is_not_mapped_when_it_is_replaced(tbps, demo, monkeypatch):
    """Windows refuses to replace a mapped file."""
    tbps("train", **demo)
    original, mapped = Path.replace, []

    def replace(self, target):
        mapped.append(str(Path(target).resolve()) in Path("/proc/self/maps").read_text())
        return original(self, target)

    monkeypatch.setattr(Path, "replace", replace)
    tbps("train", **demo | {"num_epoches": 2}, resume=True)
    assert mapped and not any(mapped)


def test_an_index_may_lie_on_another_drive_than_its_images(trained, monkeypatch):
    def across_drives(*_):
        raise ValueError("path is on mount 'D:', start on mount 'C:'")

    Path("crops").mkdir()
    Image.new("RGB", (8, 8)).save("crops/a.png")
    Index.build("crops", "index", load_model(trained("cmpm")))
    with monkeypatch.context() as patch:
        patch.setattr(os.path, "relpath", across_drives)
        assert Path(Index("index").search("red")[0].path).name == "a.png"


@pytest.mark.parametrize(("name", "requeued"), [("USR1", True), ("TERM", False)])
def test_the_slurm_script_passes_a_signal_to_the_workers_and_waits(name, requeued, tmp_path):
    worker = f"trap 'sleep 0.2; touch saved; exit 138' {name}; touch started; while :; do sleep 0.05; done"
    for program, text in {"torchrun": f'bash -c "{worker}"; exit 1', "scontrol": 'touch "$1"'}.items():
        Path(program).write_text(f"#!/usr/bin/env bash\n{text}\n")
        Path(program).chmod(0o755)
    environment = os.environ | {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}", "SLURM_JOB_ID": "7"}
    job = subprocess.Popen(["bash", ROOT / "scripts/slurm.sbatch"], env=environment)
    while not Path("started").exists() and job.poll() is None:
        time.sleep(0.02)
    job.send_signal(getattr(signal, f"SIG{name}"))
    job.wait(30)
    assert Path("saved").exists() and Path("requeue").exists() == requeued
