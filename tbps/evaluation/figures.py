"""A paper's figures of chosen queries: their ten best images, or heat maps of where their words look."""

import re
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from tbps.datasets.images import load_image
from tbps.evaluation.evaluator import ScoredSplit
from tbps.evaluation.report import figure_file
from tbps.inference.encoder import BaseEncoder, as_array
from tbps.utils import UserError

GRID = (16, 6)  # a heat map's rows and columns
FRAMES = {True: {"color": "#1f9d63", "linewidth": 3}, False: {"color": "#d9483b", "linewidth": 2, "linestyle": "--"}}


def find_queries(captions: Sequence[str], queries: Sequence[str | int], words: Sequence[str]) -> list[int]:
    """Gives the number of each query's caption. A query is such a number, a caption, or a part of one."""
    numbers = []
    for query in map(str, queries):
        found = [n for n, text in enumerate(captions) if (query == str(n) if query.isdecimal() else query in text)]
        if not found:
            fix = f"Give a part of a caption, or its number from 0 to {len(captions) - 1}."
            raise UserError(f"No caption of this split has --query {query!r}. {fix}")
        numbers.append(min(found, key=lambda n: captions[n] != query))
    if absent := [word for word in words if all(without(word, captions[n]) == captions[n] for n in numbers)]:
        raise UserError(f"--word {absent[0]!r} is in none of the queries. The first is: {captions[numbers[0]]!r}")
    return numbers


def without(word: str, caption: str) -> str:
    """Deletes a whole word, or a phrase, from the caption."""
    return re.sub(rf"(?<!\w){re.escape(word)}(?!\w) ?", "", caption, flags=re.IGNORECASE)


def heat_maps(encoder: BaseEncoder, image: Image.Image, caption: str, words: Sequence[str]) -> np.ndarray:
    """Shows where each word looks, as [words, rows, columns]. It needs only the model's scores, so any method has it.

    The model sees a window of 2 x 2 cells around each cell in turn, with the rest of the image grey. A cell's heat is
    how much the word adds to the caption's score there, beyond what it adds at the median cell.
    """
    pixels = encoder.pixels(image).transpose(1, 2, 0)
    rows, columns = (
        abs((np.arange(side) + 0.5) * cells / side - (np.arange(cells)[:, None] + 0.5)) < 1  # [cells, side]
        for cells, side in zip(GRID, pixels.shape, strict=False)
    )
    windows = [Image.fromarray(np.where(np.outer(y, x)[..., None], pixels, 128)) for y in rows for x in columns]
    texts = encoder.encode_texts([caption, *(without(word, caption) for word in words)])
    scores = as_array(encoder.score(texts, encoder.encode_images(windows)))
    gains = scores[0] - scores[1:]
    return (gains - np.median(gains, axis=1, keepdims=True)).clip(0).reshape(-1, *GRID)


def write_figure(path: Path, models: Mapping[str, ScoredSplit], queries: list[int], words: Sequence[str]) -> None:
    """Draws a row for each query and model: the described image, and then the words' heat maps or else the top ten."""
    columns = 1 + (len(words) or min(10, *(scored.table.width for scored in models.values())))
    with figure_file(path, (0.3 + 0.65 * columns, len(queries) * (0.5 + 1.6 * len(models))), font_size=7) as figure:
        for part, query in zip(figure.subfigures(len(queries), squeeze=False).flat, queries, strict=True):
            grid = part.subplots(len(models), columns, squeeze=False, subplot_kw={"xticks": [], "yticks": []})
            for (first, *panels), (name, scored) in zip(grid, models.items(), strict=True):
                example = scored.example(int(np.flatnonzero(scored.split.caption_order == query)[0]))
                part.suptitle(textwrap.fill(example["caption"], 11 * columns))
                described = load_image(scored.split.image_root / example["path"])
                for axes in (first, *panels[: len(words)]):
                    axes.imshow(described, extent=(0, 2, 0, 5))
                first.set(title="described", ylabel=name if len(models) > 1 else "")
                if words and scored.encoder:
                    maps = heat_maps(scored.encoder, described, example["caption"], words)
                    for axes, word, heat in zip(panels, words, maps, strict=True):
                        axes.imshow(heat, "turbo", alpha=0.55, interpolation="bicubic", extent=(0, 2, 0, 5))
                        axes.set(title=word, visible=without(word, example["caption"]) != example["caption"])
                    continue
                for rank, (axes, match) in enumerate(zip(panels, example["top"], strict=False), 1):
                    axes.imshow(load_image(scored.split.image_root / match["path"]), extent=(0, 2, 0, 5))
                    axes.set(title=f"{rank} {'✓' if match['right'] else '✗'}")
                    axes.spines[:].set(**FRAMES[match["right"]])
