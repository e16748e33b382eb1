"""Training steps. The models have their real sizes and random weights, so nothing is downloaded."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image
from torch.utils.data import default_collate
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import plain
from benchmarks.common import (
    DEVICE,
    WORDS,
    agreement,
    captions,
    compared,
    default_pages,
    in_own_process,
    peak_gigabytes,
    race,
)
from tbps.models.model import Model
from tbps.settings import resolve
from tbps.training.launch import new_model
from tbps.training.optimizer import optimizer_for
from tbps.training.step import Stepper, place, training_devices
from tbps.utils.devices import compute_dtype, to_device
from tbps.utils.tensors import Features

NAFS = {"batch_size": 16}
DUAL = {"recipe": "clip", "batch_size": 32}
IRRA = {"recipe": "irra", "batch_size": 16}
RARE_WORDS = [f"word{number}" for number in range(9000)]  # they give IRRA's word head the size of a real data set's


def model_folder(folder: str, dual: bool, *, tiny: bool = False, clip: bool = False) -> dict[str, Any]:
    """The configuration of BERT-base, SigLIP 2 base or CLIP ViT-B/16, and a tokenizer for the captions' words."""
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ",", ".", *WORDS, *(RARE_WORDS if clip else [])]
    transformers.logging.set_verbosity_error()
    transformers.BertTokenizer({word: i for i, word in enumerate(words)}).save_pretrained(folder)
    sizes = {"hidden_size": 24, "intermediate_size": 24, "num_hidden_layers": 2} if tiny else {}
    siglip = transformers.SiglipConfig(text_config=sizes or {"vocab_size": 256000}, vision_config=sizes)
    config = siglip if dual else transformers.BertConfig(**sizes)
    if clip:
        config = transformers.CLIPConfig(vision_config={"patch_size": 16})
    config.save_pretrained(Path(folder))
    return {
        "backbone" if dual else "language_model": folder,
        "pretrained": False,
        "device": "cuda:0" if DEVICE.type == "cuda" else "cpu",
    }


def _batch(model: Model) -> Features:
    settings = model.settings
    torch.manual_seed(0)
    images = torch.randint(256, (settings.batch_size, 16, 6, 3), dtype=torch.uint8).numpy()
    samples = [model.inputs(Image.fromarray(i), text) for i, text in zip(images, captions(len(images)), strict=True)]
    return default_collate(samples) | {"label": torch.arange(len(samples))}


def _stepper(flags: dict[str, Any]) -> Stepper:
    settings = resolve(flags)
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        settings = resolve(flags | model_folder(folder, bool(settings.backbone), clip=settings.method == "irra"))
        model = new_model(settings, [*WORDS, *RARE_WORDS])
        return Stepper(place(model.train(), training_devices(settings)), optimizer_for(model), settings)


def _tuned_step(stepper: Stepper, batch: Features) -> Callable[[], None]:
    def step() -> None:
        stepper.gradients(batch, 0, 0.0, stepper.settings)
        stepper.update()

    return step


def _plain_step(model: torch.nn.Module, batch: Features) -> Callable[[], None]:
    optimizer = torch.optim.Adam(model.parameters(), 1e-5)

    def step() -> None:
        loss = model(to_device(batch, DEVICE))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        loss.item()

    return step


def _race_steps(stepper: Stepper, reference: torch.nn.Module, repeats: int) -> dict[str, Any]:
    batch, settings = _batch(stepper.model), stepper.settings
    few = {name: tensor[:4] for name, tensor in batch.items()}
    stepper.network.eval()
    with torch.no_grad():  # without dropout and shuffled stripes, both must compute one loss
        tuned_loss = sum(stepper.model.losses(stepper.features(few), settings, 0.0).values())
        exact = compute_dtype(settings.precision, DEVICE) == torch.float32
        difference = agreement(reference.eval()(to_device(few, DEVICE)), tuned_loss, 1e-3 if exact else 5e-2)
    stepper.network.train()
    plain_step, tuned_step = _plain_step(reference.train(), batch), _tuned_step(stepper, batch)
    with FlopCounterMode(display=False) as plain_count:  # the warm-up
        plain_step()
    with FlopCounterMode(display=False) as tuned_count:
        tuned_step()
    tflop = {"plain": plain_count.get_total_flops() / 1e12, "tuned": tuned_count.get_total_flops() / 1e12}
    if settings.compile:  # counting ran it uncompiled
        tuned_step()
    return race(plain_step, tuned_step, repeats) | {"difference": difference, "tflop": tflop}


def nafs_step(flags: dict[str, Any], repeats: int) -> dict[str, Any]:
    stepper = _stepper(NAFS | flags)
    return _race_steps(stepper, plain.Nafs(stepper.model), repeats)


def dual_step(flags: dict[str, Any], repeats: int) -> dict[str, Any]:
    stepper = _stepper(DUAL | flags)
    return _race_steps(stepper, plain.Dual(stepper.model).to(DEVICE), repeats)


def irra_step(flags: dict[str, Any], repeats: int) -> dict[str, Any]:
    stepper = _stepper(IRRA | flags)
    return _race_steps(stepper, plain.Irra(stepper.model).to(DEVICE), repeats)


def nafs_peak(flags: dict[str, Any] | None) -> float:
    """Of two steps, so that the optimizer's state is there. None means the plain version."""
    if flags is None:
        with tempfile.TemporaryDirectory() as folder:
            reference = plain.Nafs(Model(resolve(NAFS | model_folder(folder, False)))).to(DEVICE)
        step = _plain_step(reference, _batch(reference.model))
    else:
        stepper = _stepper(NAFS | flags)
        step = _tuned_step(stepper, _batch(stepper.model))
    step()
    step()
    return peak_gigabytes(on_device=True)


def nafs_memory(flags: dict[str, Any], repeats: int) -> dict[str, Any]:
    with default_pages():
        plain_peak = in_own_process(nafs_peak, None)
    return compared(plain_peak, in_own_process(nafs_peak, flags), "GB")


def micro_batch_memory(flags: dict[str, Any], repeats: int) -> dict[str, Any]:
    return {"peak_gb": in_own_process(nafs_peak, flags | {"batch_size": 64, "micro_batch_size": 8})}
