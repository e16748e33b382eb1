"""Fits an image tower's square of position embeddings to another grid by choosing among them, without blending.

A pretrained ViT keeps what it knows of the whole image in the tokens at a few fixed positions, its registers (Darcet et
al., 2024). Interpolation blurs those embeddings into their neighbours, and the tower then works far worse.
"""

from collections.abc import Iterable
from functools import lru_cache

import numpy as np
from torch import Tensor

LONG_EMBEDDING = 1.2  # times the median length
LONG_TOKEN = 2.5


def find_registers(embeddings: Tensor, tokens: Iterable[Tensor]) -> list[int]:
    """The positions with an unusually long embedding [N, width], or with such a token for every image.

    `tokens` gives each block's output for a few images, [images, N, width].
    """
    found = _relative_lengths(embeddings) > LONG_EMBEDDING
    for output in tokens:
        found |= (_relative_lengths(output) > LONG_TOKEN).all(0)
    registers = found.nonzero().flatten().tolist()
    return registers if len(registers) <= len(embeddings) // 10 else []  # so many are no exception


def _relative_lengths(vectors: Tensor) -> Tensor:
    lengths = vectors.norm(dim=-1)
    return lengths / lengths.median(-1, keepdim=True).values


@lru_cache(maxsize=16)
def select_positions(side: int, rows: int, columns: int, registers: tuple[int, ...]) -> tuple[int, ...]:
    """For each cell of the grid, row by row, a position of the square with this `side`.

    Each register takes the nearest free cell, and each other cell takes the nearest position that is no register.
    """
    distances = np.square(_centres(rows, columns)[:, None] - _centres(side, side)).sum(-1).round(9)  # [cells, N]
    is_register = np.isin(np.arange(side * side), registers)
    chosen = np.where(is_register, np.inf, distances).argmin(1)
    for register in registers[: rows * columns // 2]:  # a tiny grid keeps half of its cells for the picture
        cell = distances[:, register].argmin()
        chosen[cell], distances[cell] = register, np.inf
    return tuple(chosen.tolist())


def _centres(rows: int, columns: int) -> np.ndarray:
    """[rows * columns, 2], as shares of the image's height and width."""
    return (np.indices((rows, columns)).reshape(2, -1).T + 0.5) / (rows, columns)
