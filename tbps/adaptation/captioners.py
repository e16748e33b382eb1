"""What a captioner is, the two kinds that tbps has, and the tidying of their answers."""

import random
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from PIL import Image
from scipy.special import softmax

from tbps.datasets.sentences import Seen, caption_from
from tbps.datasets.words import PARTS, Part
from tbps.inference.api import open_model
from tbps.inference.encoder import BaseEncoder
from tbps.models import open_clip_towers
from tbps.models.export_format import DESCRIPTION, is_hub_id
from tbps.models.pretrained import load_with_processor, quiet_transformers
from tbps.models.towers import KINDS
from tbps.settings import validate
from tbps.utils import UserError, fetching, is_out_of_memory, model_file, read_json, require
from tbps.utils.devices import choose_devices, compute_dtype

# These do not concern a generative model.
ENCODER_SETTINGS = ("image_size", "image_positions", "flip_test", "tokenizer")


class Captioner(Protocol):
    """Anything that describes images."""

    name: str  # stands in the file, so it names no folder of this machine
    batch_size: int

    def describe(self, images: Sequence[Image.Image], count: int, seed: int) -> list[list[str]]:
        """For each image, up to `count` captions. The same seed gives the same ones."""


def load_captioner(name: str, settings: Mapping[str, object]) -> Captioner:
    """Opens what `--captioner` names: a model that writes text, or else one that chooses between attributes."""
    given = validate(settings)
    kind = _transformers_kind(name)
    if kind and kind not in (*KINDS, open_clip_towers.KIND):
        if idle := [setting for setting in ENCODER_SETTINGS if setting in settings]:
            raise UserError(
                f"{name} writes its own text and sizes its own images, so --{idle[0]} does not apply. Drop it."
            )
        captioner: Captioner = GenerativeCaptioner(name, choose_devices(given.device, given.gpus)[0], given.precision)
    else:
        flags = {setting: value for setting, value in settings.items() if setting != "seed"}
        model = open_model(None, flags | {"backbone": name}) if kind else open_model(name, flags)
        shown_name = name if is_hub_id(name) else Path(name).resolve().name
        captioner = AttributeCaptioner(model, f"attributes from {shown_name}")
    if "batch_size" in settings:
        captioner.batch_size = given.batch_size
    return captioner


def _transformers_kind(name: str) -> str:
    """Finds the type of a transformers model, or "open_clip". It is "" for a checkpoint, a run or an export."""
    fix = "Check --captioner: it is a hub id, a model's folder, or a run."
    if not is_hub_id(name) and not Path(name).exists():
        raise UserError(f"There is no {name}. {fix}")
    with fetching(name, fix):
        file = model_file(name, "config.json")
        config = read_json(file) if file and not file.with_name(DESCRIPTION).is_file() else {}
        kind = str(config.get("model_type", "")) if isinstance(config, dict) else ""
        return kind or (open_clip_towers.KIND if model_file(name, open_clip_towers.CONFIG) else "")


# Captions that a model writes itself.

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
SAMPLING_TEMPERATURE = 0.4  # enough to vary the wording; a higher one invents more
CPU_BATCH = 4
GPU_BATCH = 32


def weights_dtype(precision: str, device: torch.device) -> torch.dtype:
    """Chooses the weights' type. A captioner is large and is not trained, so a GPU with no bf16 holds it in fp16."""
    dtype = compute_dtype(precision, device)
    return torch.float16 if (precision, dtype) == ("auto", torch.float32) and device.type != "cpu" else dtype


class GenerativeCaptioner:
    """A `Captioner` that runs any image-to-text model of transformers.

    A chat model gets a new prompt for each caption of an image. Others get the image alone.
    """

    def __init__(self, name: str, device: torch.device, precision: str = "auto") -> None:
        fix = "Give --captioner the hub id or folder of an image-to-text model or a CLIP or SigLIP model, or a run."
        if "smolvlm" in name.lower():
            require(name, "num2words")
        classes = ("AutoProcessor", "AutoModelForImageTextToText")
        self.processor, self.model = load_with_processor(name, *classes, weights_dtype(precision, device), fix)
        try:
            self.model.to(device).eval()
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            raise UserError(f"{name} does not fit into the memory of {device}. Choose a smaller --captioner.") from None
        self.name = Path(name).resolve().name if Path(name).is_dir() else name
        self.device = device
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
        tokens = self.model.generate(
            **inputs, max_new_tokens=NEW_TOKENS, do_sample=True, temperature=SAMPLING_TEMPERATURE
        ).cpu()
        if "input_ids" in inputs and not self.model.config.is_encoder_decoder:  # its output repeats the prompt
            tokens = tokens[:, inputs["input_ids"].shape[1] :]
        answers = self.processor.batch_decode(tokens, skip_special_tokens=True)
        ends = self.processor.tokenizer.all_special_ids
        were_cut = [len(row) >= NEW_TOKENS and row[-1] not in ends for row in tokens.tolist()]
        return [whole_part(answer) if was_cut else answer for answer, was_cut in zip(answers, were_cut, strict=True)]


# Captions from the attributes that a model chooses.

# Scores are in units of their spread over all the phrases, so that one temperature suits every model.
SOFTMAX_TEMPERATURE = 0.25
SURE = 0.6  # the least probability of an attribute that is written down


def phrases(part: Part) -> list[str]:
    """Lists the texts that the model chooses between."""
    found = [part.phrase.format(kind=kind, colour=colour) for kind in part.kinds for colour in part.colours]
    return [f"{text}." for text in (*found, *(f"a person with {text}" for text in part.otherwise))]


def answer(part: Part, scores: np.ndarray) -> Seen:
    """Picks the kind and the colour, each if it is sure enough. `scores` are one image's, for the `phrases`."""
    pairs = len(part.kinds) * len(part.colours)
    logits = scores / SOFTMAX_TEMPERATURE
    if part.otherwise:  # or the many colours would outvote "none"
        logits[:pairs] -= np.log(len(part.colours))
    chances = softmax(logits)[:pairs].reshape(len(part.kinds), -1)
    return Seen(_if_sure(part.kinds, chances.sum(1)), _if_sure(part.colours, chances.sum(0)))


def _if_sure(names: Sequence[str], chances: np.ndarray) -> str:
    return names[int(chances.argmax())] if chances.max() >= SURE else ""


def combine(whole: dict[str, Seen], lower_half: dict[str, Seen]) -> dict[str, Seen]:
    """Joins the answers for two views of a person into their attributes."""
    seen = {
        name: found._replace(colour=lower_half[name].colour) if PARTS[name].is_low else found
        for name, found in whole.items()
    }
    top = seen["top"]
    if top.kind == "dress" and seen["bottom"].colour not in ("", top.colour):  # two colours are two garments
        seen["top"] = top._replace(kind="")
    if seen["bag"].colour == top.colour:  # more often the top's colour than the bag's
        seen["bag"] = seen["bag"]._replace(colour="")
    return seen


class AttributeCaptioner:
    """A `Captioner` that words the attributes which a model that compares images with text is sure of.

    It encodes each image and its lower half once, however many captions it writes.
    """

    def __init__(self, model: BaseEncoder, name: str) -> None:
        self.model = model
        self.name = name
        self.batch_size = model.batch_size
        texts = [phrases(part) for part in PARTS.values()]
        self._ends = np.cumsum([len(own) for own in texts])[:-1]
        self._texts = model.encode_texts([text for own in texts for text in own])

    def attributes(self, images: Sequence[Image.Image]) -> list[dict[str, Seen]]:
        """For each image, what is seen of each of the `PARTS`."""
        halves = [image.crop((0, image.height // 2, image.width, image.height)) for image in images]
        return list(map(combine, self._answers(images), self._answers(halves)))

    def _answers(self, images: Sequence[Image.Image]) -> list[dict[str, Seen]]:
        stored = self.model.encode_images(images)
        for name in self.model.unstored:  # a cross-encoder would take minutes for so many phrases
            del stored[name]
        scores = np.asarray(self.model.score(self._texts, stored), np.float64).T
        scores = scores / (scores.std(1, keepdims=True) + 1e-12)
        return [
            {name: answer(PARTS[name], own) for name, own in zip(PARTS, np.split(row, self._ends), strict=True)}
            for row in scores
        ]

    def describe(self, images: Sequence[Image.Image], count: int, seed: int) -> list[list[str]]:
        """For each image, `count` wordings of its attributes."""
        generator = random.Random(seed)
        return [[caption_from(seen, generator) for _ in range(count)] for seen in self.attributes(images)]


# Tidying the answers of any captioner.

LEAST_WORDS = 4
MOST_WORDS = 80
PREAMBLE = re.compile(
    r"^((assistant|answer|caption|description)\s*:|(in )?(the|this) (image|picture|photo)"
    r"( shows| depicts| features| is of|,)( there is| we can see| i can see)?)\s*",
    re.IGNORECASE,
)
REFUSAL = re.compile(
    r"\b(sorry|as an ai|unanswerable|can ?not|can['\u2019]t|unable to|i don['\u2019]t|unclear|indiscernible"
    r"|(not|\w+n['\u2019]t) (\w+ )?(possible|visible|clear|discernible|shown|enough)|(difficult|hard|impossible) to"
    r"|too (blurr\w+|dark|small|low|pixel\w+|grainy|far)|no (\w+ )+(is|are) visible"
    r"|there (is|are) no (person|people|one))\b",
    re.IGNORECASE,
)
# No whole answer ends in one of these.
UNFINISHED = re.compile(
    r"(,|\b(an?|the|and|or|but|with|in|of|over|his|her|their|is|are|has|wears|wearing|carries|carrying|holding"
    r"|dark|light|long|short))$",
    re.IGNORECASE,
)
VISIBLE = re.compile(
    r"\b(wear|wore|dress|cloth|outfit|carr[yi]|hold|hair|bald|t-?shirt|shirt|top|blouse|sweat|hood|jacket|coat|suit|vest"
    r"|trousers|pants|jeans|shorts|skirt|leggings|shoe|sneaker|boot|sandal|bag|backpack|handbag|hat|cap)",
    re.IGNORECASE,
)


def whole_part(text: str) -> str:
    """Shortens a text that was cut off to its last whole sentence, or else to its last whole phrase."""
    if sentences := re.match(r".*[.!?](?=\s|$)", text, re.DOTALL):
        return sentences[0]
    phrases = re.match(r"(.*[^,\s]),?(,| and | with |\n)", text, re.DOTALL)
    return f"{phrases[1]}." if phrases else ""


def tidy(answer: str) -> str:
    """Makes one line of an answer, without a chat's preamble and markup, or the parts that decline or were cut."""
    text = " ".join(re.sub(r"[*#`]|^\s*(-|\d+\.)\s", " ", answer, flags=re.MULTILINE).split())
    text = PREAMBLE.sub("", text).strip("\"' ").lstrip("=+-@ ")
    if UNFINISHED.search(text) or re.search(r"[.!?]\s", text):
        text = whole_part(text)
    return " ".join(filter(None, map(_describing_part, re.split(r"(?<=[.!?])\s", text))))


def _describing_part(sentence: str) -> str:
    """Drops the clauses of a sentence that decline to answer."""
    clauses = re.split(r"(?:[,;]? (?:but|although|though|however,?)|;) ", sentence)
    if REFUSAL.search(sentence):
        kept = [clause.rstrip(".") for clause in clauses if VISIBLE.search(clause) and not REFUSAL.search(clause)]
        sentence = f"{'; '.join(kept)}." if kept else ""
    return sentence[:1].upper() + sentence[1:]


def is_caption(text: str) -> bool:
    """Whether a text is neither too short nor too long, does not repeat itself, and says how someone looks."""
    words = re.findall(r"\w+", text.lower())
    triples = list(zip(words, words[1:], words[2:], strict=False))
    repeats_itself = len(set(triples)) < 0.7 * len(triples) or len(set(words)) < 3
    is_template = re.search(r"\[.*\]|<.*>|\?$", text)  # the prompt's own pattern, or a question
    is_sound = LEAST_WORDS <= len(words) <= MOST_WORDS and not (repeats_itself or is_template)
    return is_sound and bool(VISIBLE.search(text))


def usable(answers: Iterable[str]) -> list[str]:
    """Tidies these answers, and keeps the distinct captions among them."""
    return list({text.lower(): text for text in map(tidy, answers) if is_caption(text)}.values())
