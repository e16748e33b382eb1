"""Reads the checkpoints that IRRA's code and its descendants wrote. Their towers have OpenAI's names."""

import json
import math
import re
from typing import Any

from torch import Tensor

from tbps.models.model import ImportedModel
from tbps.models.pretrained import PartsRecord
from tbps.settings import ABOUT, resolve
from tbps.utils.aliases import Plain
from tbps.utils.errors import UserError

CHANNELS_PER_HEAD = 64
TOWERS = {
    "visual.class_embedding": "image_model.embeddings.class_embedding",
    "visual.conv1.weight": "image_model.embeddings.patch_embedding.weight",
    "visual.positional_embedding": "image_model.embeddings.position_embedding.weight",
    "visual.ln_pre.": "image_model.first_norm.",
    "visual.transformer.resblocks.": "image_model.layers.",
    "visual.ln_post.": "image_model.head.0.",
    "visual.proj": "image_model.head.1.weight",
    "token_embedding.weight": "language_model.embeddings.token_embedding.weight",
    "positional_embedding": "language_model.embeddings.position_embedding.weight",
    "transformer.resblocks.": "language_model.layers.",
    "ln_final.": "language_model.head.0.",
    "text_projection": "language_model.head.1.weight",
}
WITHIN_BLOCKS = {
    ".attn.": ".self_attn.",
    ".ln_1.": ".layer_norm1.",
    ".ln_2.": ".layer_norm2.",
    ".c_fc.": ".fc1.",
    ".c_proj.": ".fc2.",
}


def saved_tensors(content: Plain) -> dict[str, Tensor]:
    """The model's tensors without their wrappers' prefixes, if the file is of this family. Otherwise none."""
    saved = next((content[key] for key in ("model", "state_dict") if isinstance(content.get(key), dict)), content)
    tensors = {
        str(key).removeprefix("module.").removeprefix("base_model."): tensor
        for key, tensor in saved.items()
        if isinstance(tensor, Tensor)
    }
    return tensors if {"visual.conv1.weight", "visual.proj", "text_projection"} <= tensors.keys() else {}


def convert(old: dict[str, Tensor], written_by: str, recipe: str, **changes: Any) -> ImportedModel:
    """The towers under our names, with the settings of the `recipe` that such files were trained by."""
    if missing := [key for key in TOWERS if not any(name.startswith(key) for name in old)]:
        raise UserError(f"This looks like a checkpoint of {written_by}, but it lacks {missing[0]}. Use a whole one.")
    weights: dict[str, Tensor] = {}
    for key, tensor in old.items():
        if not (prefix := next((prefix for prefix in TOWERS if key.startswith(prefix)), "")):
            continue
        name = TOWERS[prefix] + key.removeprefix(prefix)
        for theirs, ours in WITHIN_BLOCKS.items():
            name = name.replace(theirs, ours)
        if "in_proj_" in name:  # query, key and value in one
            weights |= {
                name.replace("in_proj_", f"{n}_proj."): part for n, part in zip("qkv", tensor.chunk(3), strict=True)
            }
        else:  # the two projections are used as x @ P
            weights[name] = tensor.T if key in ("visual.proj", "text_projection") else tensor

    patch, grid = old["visual.conv1.weight"].shape[-1], _grid(len(old["visual.positional_embedding"]) - 1)
    vocabulary, length = len(old["token_embedding.weight"]), len(old["positional_embedding"])
    ends = {"bos_token_id": vocabulary - 2, "eos_token_id": vocabulary - 1}
    config = {
        "model_type": "clip",
        "projection_dim": old["text_projection"].shape[1],
        "text_config": _sizes(old, "transformer")
        | ends
        | {"vocab_size": vocabulary, "max_position_embeddings": length},
        "vision_config": _sizes(old, "visual.transformer") | {"patch_size": patch, "image_size": patch * grid[0]},
    }
    shape = {"image_size": [patch * side for side in grid], "max_length": length}
    settings = resolve({"recipe": recipe, **shape, **changes}).stored()
    # These files hold no logit scale: their code keeps the temperature fixed.
    parts = PartsRecord(config=json.dumps(config), position_grid=grid, logit_scale=-math.log(settings["temperature"]))
    return ImportedModel(
        written_by,
        weights,
        {name: settings[name] for name in settings if not ABOUT[name].free or ABOUT[name].scores},
        parts,
    )


def _sizes(old: dict[str, Tensor], tower: str) -> Plain:
    inner = [tensor for key, tensor in old.items() if re.fullmatch(rf"{tower}\.resblocks\.\d+\.mlp\.c_fc\.weight", key)]
    hidden, width = inner[0].shape
    return {
        "hidden_size": width,
        "intermediate_size": hidden,
        "num_hidden_layers": len(inner),
        "num_attention_heads": max(1, width // CHANNELS_PER_HEAD),
        "hidden_act": "quick_gelu",
    }


def _grid(patches: int) -> list[int]:
    """The file has only the number of positions. It fits at most one of the field's shapes: 3:1, 2:1 and square."""
    for ratio in (3, 2, 1):
        if ratio * (columns := math.isqrt(patches // ratio)) ** 2 == patches:
            return [ratio * columns, columns]
    raise UserError(
        f"This checkpoint has {patches} image positions, which make no grid of 3:1, 2:1 or 1:1. It may have been "
        "trained with overlapping patches, which tbps does not support."
    )
