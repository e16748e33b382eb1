"""Captions from any image-to-text model of transformers."""

import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from tbps.adaptation.captioning.cleaning import whole_part
from tbps.models.pretrained import quiet_transformers
from tbps.utils.devices import compute_dtype
from tbps.utils.downloads import fetching, split_revision
from tbps.utils.errors import UserError, is_out_of_memory, require

# No prompt names an example, such as a backpack: a small model would then see one.
PROMPTS = (
    "Describe this person's clothes, shoes and hair in one sentence, with their colours.",
    "What is this person wearing? Give the colour and kind of each piece of clothing in one sentence.",
    "In one sentence, describe this person's hair, top, lower garment and shoes.",
    "Describe what this person wears and carries, in one sentence. Mention only what is clearly visible.",
    "Describe this person's clothing from head to foot, in two short sentences.",
    "Write one short sentence about the clothes of this person, so that someone could find them in a crowd.",
    "Describe the person's outfit in one sentence, starting with the upper body. Ignore the background.",
    "What colours and kinds of clothes does this person have, and what is their hair like? Answer in one sentence.",
)
NEW_TOKENS = 60
TEMPERATURE = 0.4  # enough to vary the wording; a higher one invents more
CPU_BATCH, GPU_BATCH = 4, 32


def weights_dtype(precision: str, device: torch.device) -> torch.dtype:
    """A captioner is large and only reads, so a GPU with no bf16 holds it in fp16."""
    dtype = compute_dtype(precision, device)
    return torch.float16 if (precision, dtype) == ("auto", torch.float32) and device.type != "cpu" else dtype


class GenerativeCaptioner:
    """See `Captioner`. A chat model gets a new prompt for each caption of an image. Others get the image alone."""

    def __init__(self, name: str, device: torch.device, precision: str = "auto") -> None:
        repository, revision = split_revision(name)
        fix = "Give --captioner the hub id or folder of an image-to-text model or a CLIP or SigLIP model, or a run."
        if "smolvlm" in name.lower():
            require(name, "num2words")
        with fetching(name, fix), quiet_transformers() as library:
            options = {"revision": revision, "trust_remote_code": False}
            self.processor = library.AutoProcessor.from_pretrained(repository, **options)
            self.model, loaded = library.AutoModelForImageTextToText.from_pretrained(
                repository,
                output_loading_info=True,
                dtype=weights_dtype(precision, device),
                use_kernels=False,
                **options,
            )
        if missing := sorted(loaded["missing_keys"]):
            raise UserError(f"{name} has no weights for {missing[0]}, so it is not a trained captioner. {fix}")
        try:
            self.model.to(device).eval()
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            raise UserError(f"{name} does not fit into the memory of {device}. Choose a smaller --captioner.") from None
        self.name, self.device = Path(name).resolve().name if Path(name).is_dir() else name, device
        self.batch_size = GPU_BATCH if device.type == "cuda" else CPU_BATCH
        self.processor.tokenizer.padding_side = "left"  # so that every answer starts at the same place
        if getattr(self.processor.image_processor, "do_image_splitting", False):  # a crop is smaller than one tile
            self.processor.image_processor.do_image_splitting = False

    def describe(self, images: Sequence[Image.Image], count: int, seed: int) -> list[list[str]]:
        """For each image, the answers to `count` prompts."""
        generator = random.Random(seed)
        orders = [generator.sample(PROMPTS, len(PROMPTS)) for _ in images]
        with torch.random.fork_rng([self.device] if self.device.type == "cuda" else []), quiet_transformers():
            torch.manual_seed(seed)
            rounds = [self._answers(images, [order[i % len(order)] for order in orders]) for i in range(count)]
        return [list(answers) for answers in zip(*rounds, strict=True)]

    def _inputs(self, images: Sequence[Image.Image], prompts: list[str]) -> Any:
        if not getattr(self.processor, "chat_template", None):
            return self.processor(images=list(images), return_tensors="pt")
        chats = [[{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": text}]}] for text in prompts]
        texts = self.processor.apply_chat_template(chats, add_generation_prompt=True)
        start = self.processor.tokenizer.bos_token
        return self.processor(
            text=texts,
            images=[[image] for image in images],
            padding=True,
            add_special_tokens=not (start and texts[0].startswith(start)),
            return_tensors="pt",
        )

    @torch.no_grad()
    def _answers(self, images: Sequence[Image.Image], prompts: list[str]) -> list[str]:
        inputs = self._inputs(images, prompts).to(self.device, self.model.dtype)
        tokens = self.model.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=True, temperature=TEMPERATURE).cpu()
        if "input_ids" in inputs and not self.model.config.is_encoder_decoder:  # its output repeats the prompt
            tokens = tokens[:, inputs["input_ids"].shape[1] :]
        answers = self.processor.batch_decode(tokens, skip_special_tokens=True)
        ends = self.processor.tokenizer.all_special_ids
        were_cut = [len(row) >= NEW_TOKENS and row[-1] not in ends for row in tokens.tolist()]
        return [whole_part(answer) if was_cut else answer for answer, was_cut in zip(answers, were_cut, strict=True)]
