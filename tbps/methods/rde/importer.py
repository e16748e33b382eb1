"""Reads the checkpoints that RDE's code wrote: IRRA's towers, and two token heads."""

from dataclasses import replace

from tbps.methods.irra import importer as irra
from tbps.models.model import ImportedModel
from tbps.utils.aliases import Plain

# The spelling is RDE's. It also saves the image head's `linear` and each head's `bns.1`, which it never uses.
HEADS = {"visul_emb_layer": ("image_selection", "fc"), "texual_emb_layer": ("text_selection", "linear")}
WITHIN_HEADS = {"mlp.layers.0": "mlp.0", "mlp.bns.0": "mlp.1", "mlp.layers.1": "mlp.3"}


def convert(content: Plain) -> ImportedModel | None:
    """None if RDE did not write it."""
    old = irra.saved_tensors(content)
    if not any(key.startswith(tuple(HEADS)) for key in old):
        return None
    heads: Plain = {}
    for head, (ours, shortcut) in HEADS.items():
        for theirs, layer in (WITHIN_HEADS | {shortcut: "linear"}).items():
            prefix = f"{head}.{theirs}."
            heads |= {f"{ours}.{layer}.{key.removeprefix(prefix)}": old[key] for key in old if key.startswith(prefix)}
    towers = irra.convert(old, "RDE", "rde")
    # Scoring replaces no words, and a new run collects its own.
    return replace(towers, weights=towers.weights | heads, parts=towers.parts | {"word_ids": []})
