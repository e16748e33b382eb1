"""Which devices run the network, and in which precision."""

import os
import platform
from collections.abc import Iterable, Sequence

import torch

from tbps.utils import UserError, distributed, first_line, log, package_version
from tbps.utils.tensors import Features

CPU = torch.device("cpu")
PRECISIONS = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}
HOST_PREFIX = "host_"  # marks a copy of an input that stays on the CPU
PAIRS_PER_GPU = 32  # DataParallel copies the trained weights to every GPU at each step, however few pairs it has
LEAST_PAIRS = 8  # with fewer on a GPU, BatchNorm's statistics are noisy
WHEEL_HINT = (
    "This build of PyTorch does not suit the GPU or its driver: install one that does (docs/devices.md lists them)"
)


def gpu_indices(gpus: Sequence[int]) -> list[int]:
    """Lists PyTorch's indices of the GPUs that `--gpus` names, or of all. Under torchrun, just this process's."""
    count = torch.cuda.device_count()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").replace(" ", "").split(",")
    named = [str(gpu) for gpu in gpus]
    # NAFS's scripts repeat CUDA_VISIBLE_DEVICES as --gpus. A part of that list is taken only where its numbers
    # cannot be mistaken for PyTorch's, which count from 0.
    unambiguous = set(visible).isdisjoint(map(str, range(count)))
    if set(named) == set(visible) or (unambiguous and set(named) <= set(visible)):
        gpus = [visible.index(name) for name in named]
    if any(gpu >= count for gpu in gpus):
        raise UserError(f"--gpus names GPU {max(gpus)}, but {count} are visible. They are numbered from 0.")
    indices = list(gpus or range(count))
    if not distributed.launched():
        return indices
    if (local_rank := int(os.environ["LOCAL_RANK"])) >= len(indices):
        raise UserError(f"There are more processes than GPUs ({len(indices)}). Lower torchrun's --nproc_per_node.")
    return [indices[local_rank]]


def gpus_among(devices: Sequence[torch.device]) -> list[int]:
    """Lists the indices of the CUDA devices."""
    return [device.index for device in devices if device.type == "cuda"]


def smallest_share(pairs: int, gpus: int) -> int:
    """Counts the pairs that the last GPU gets when `DataParallel` splits a batch."""
    return len(torch.arange(pairs).chunk(gpus)[-1])


def choose_devices(device: str = "auto", gpus: Sequence[int] = (), pairs: int = 0) -> list[torch.device]:
    """Chooses the devices that `--device` and `--gpus` mean. Several are chosen only to train on `pairs` at a time."""
    if device == "cpu":
        return [CPU]
    if device in ("auto", "mps") and torch.backends.mps.is_available() and not distributed.launched():
        log.warning("This runs on Apple's MPS, where tbps is untested. If it fails, use --device cpu")
        return [torch.device("mps")]
    if device == "mps":
        raise UserError("--device mps needs a Mac with Apple silicon, and one process. Use --device cpu.")
    problem = ""
    if torch.cuda.is_available():
        chosen = _choose_gpus(device, gpus, pairs)
        if not (problem := _kernel_failure(chosen)):
            return chosen
    elif torch.cuda.device_count():
        problem = "CUDA does not start"
    if device != "auto":
        cause = f"{problem}. {WHEEL_HINT}" if problem else "PyTorch sees no GPU. Check nvidia-smi"
        raise UserError(f"--device {device} cannot be used: {cause}, or use --device cpu.")
    if problem:
        log.warning("There is a GPU, but %s, so this runs on the CPU. %s", problem, WHEEL_HINT)
    elif gpus:
        log.warning("There is no GPU for --gpus to choose, so this runs on the CPU")
    return [CPU]


def _choose_gpus(device: str, gpus: Sequence[int], pairs: int) -> list[torch.device]:
    if device.startswith("cuda:"):
        indices = [int(device.removeprefix("cuda:"))]
        count = torch.cuda.device_count()
        if indices[0] >= count:
            raise UserError(f"There is no --device {device}: {count} GPUs are visible, and they are numbered from 0.")
        if distributed.launched() and os.environ.get("LOCAL_WORLD_SIZE", "1") != "1":
            raise UserError(f"--device {device} would put all of torchrun's processes on one GPU. Use --device cuda.")
    else:
        indices = gpu_indices(gpus)
    if not pairs:
        indices = indices[:1]
    elif not gpus and (worthwhile := max(1, pairs // PAIRS_PER_GPU)) < len(indices):
        log.info("Using %d of the %d GPUs, as the batch is small. --gpus names more", worthwhile, len(indices))
        indices = indices[:worthwhile]
    elif len(indices) > 1 and (share := smallest_share(pairs, len(indices))) < LEAST_PAIRS:
        log.warning("A GPU gets only %d pairs, so BatchNorm is noisy. Name fewer --gpus, or raise --batch_size", share)
    return [torch.device("cuda", index) for index in indices]


def _kernel_failure(gpus: Iterable[torch.device]) -> str:
    """Runs a kernel on each GPU, and says what is wrong. A wheel finds even a GPU that it was not built for."""
    for gpu in gpus:
        try:
            torch.ones(1, device=gpu).add_(1)
        except RuntimeError as error:
            if "no kernel image" not in str(error):
                raise UserError(f"Cannot use {gpu}: {first_line(error)}. Choose another with --device.") from None
            return f"PyTorch has no kernels for {gpu}"
    return ""


def device_of(module: torch.nn.Module) -> torch.device:
    """Tells where a module's weights lie."""
    return next(module.parameters()).device


def has_fast_bf16(device: torch.device) -> bool:
    """Tells whether bf16 beats fp32. It is several times slower if emulated, or on ARM without oneDNN's kernels."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).major >= 8  # Ampere
    if device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return False
    if not hasattr(torch.cpu, "get_capabilities"):  # older PyTorch
        return torch.cpu._is_avx512_bf16_supported()
    capabilities = torch.cpu.get_capabilities()
    # AVX-512's bf16 beats fp32 on AMD, but loses to it on Intel (docs/speed.md). Only AMD has SSE4a.
    fast_on_amd = capabilities.get("avx512_bf16") and capabilities.get("sse4a")
    return bool(fast_on_amd or capabilities.get("amx_bf16"))


def compute_dtype(precision: str, device: torch.device) -> torch.dtype:
    """Returns the type that `--precision` means on this device."""
    if precision == "auto":
        return torch.bfloat16 if has_fast_bf16(device) else torch.float32
    return next(dtype for dtype, name in PRECISIONS.items() if name == precision)


def autocast(precision: str, device: torch.device) -> torch.autocast:
    """Returns a context in which the network computes in the type that `--precision` means."""
    dtype = compute_dtype(precision, device)
    is_mixed = dtype != torch.float32
    return torch.autocast(device.type, dtype if is_mixed else None, enabled=is_mixed)


def send(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copies to a GPU without making the host wait for it."""
    return tensor.to(device, non_blocking=device.type == "cuda")


def to_device(features: Features, device: torch.device, *, keep: Iterable[str] = ()) -> Features:
    """Sends features to a device. Those named in `keep` also stay on the CPU, where `on_host` finds them."""
    kept = {HOST_PREFIX + name: features[name] for name in keep if name in features and features[name].device != device}
    return {name: send(tensor, device) for name, tensor in features.items()} | kept


def on_host(features: Features, name: str) -> torch.Tensor:
    """Returns the CPU's copy of an input that decides a shape. Reading it back from a GPU would wait for its work."""
    return features.get(HOST_PREFIX + name, features[name]).cpu()


def environment(device: torch.device) -> dict[str, str]:
    """Returns the versions of tbps, PyTorch and transformers, and the name of this PyTorch device."""
    name = torch.cuda.get_device_properties(device).name if device.type == "cuda" else platform.machine()
    versions = {package: package_version(package) for package in ("tbps", "torch", "transformers")}
    return versions | {"device": f"{device.type} ({name})"}
