"""A model's vectors for the phrases of the `QUESTIONS`. They are encoded once, so that a query encodes only itself."""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import Protocol, Self

import numpy as np

from tbps.datasets.claims import QUESTIONS
from tbps.utils.cache import cache_entry
from tbps.utils.directory import atomic_file
from tbps.utils.errors import UserError

PHRASES = sorted({phrase for answers in QUESTIONS.values() for phrases in answers.values() for phrase in phrases})


class Reader(Protocol):
    """What is needed here of a model."""

    is_student: bool

    def embed_texts(self, texts: Sequence[str]) -> dict[str, np.ndarray]:
        """The features of these sentences. Their `embedding` holds unit vectors."""

    def unknown_words(self, text: str) -> list[str]:
        """The sentence's words that mean nothing to the model."""


class Phrases:
    """It leaves out each phrase with a word that the model does not know."""

    def __init__(self, model: Reader, vectors: np.ndarray | None = None) -> None:
        self.all_vectors = model.embed_texts(PHRASES)["embedding"] if vectors is None else vectors
        known = [not model.unknown_words(phrase) for phrase in PHRASES]
        self.vectors = self.all_vectors[known]  # [phrases, width]
        self._rows = {phrase: row for row, phrase in enumerate(np.array(PHRASES)[known].tolist())}

    @classmethod
    def cached(cls, model: Reader, key: object) -> Self:
        """`key` stands for the model."""
        with cache_entry("phrases", (key, PHRASES), []) as path:
            with suppress(OSError, ValueError, EOFError):
                return cls(model, np.load(path))
            phrases = cls(model)
            with suppress(OSError, UserError), atomic_file(path) as file:  # a full disk must not stop a search
                np.save(file, phrases.all_vectors)
            return phrases

    def of(self, phrases: Collection[str]) -> np.ndarray:
        """The vectors of those of these phrases that the model knows."""
        return self.vectors[[self._rows[phrase] for phrase in phrases if phrase in self._rows]]

    def answers(self, question: str, is_chosen: Callable[[str], bool]) -> np.ndarray:
        """The vectors of the chosen answers to a question."""
        return self.of([phrase for answer, own in QUESTIONS[question].items() if is_chosen(answer) for phrase in own])
