"""A sentence as a search takes it: how it changes the model's scores, and whether a picture fits it.

docs/sentences.md explains the method. The weights and limits were chosen on Market-1501's training people.
"""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import NamedTuple, Protocol, Self

import numpy as np

from tbps.datasets.claims import PLAIN_PERSON, QUESTIONS, Claim, claims_of, only_claim, says_more
from tbps.datasets.words import words_of
from tbps.inference.language.negation import understand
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


# The more words a sentence has, the less one part of it counts. These are divided by their number, or by its root.
NEGATION_WEIGHT, OUTFIT_WEIGHT = 4.0, 48.0
TOP_IN_BOTTOM = 0.5  # this share of a top's colour shows in the scores for trousers of that colour
LEAST_PHRASES = 10  # a model that knows fewer cannot judge

# The verdict's unit is the standard deviation of a picture's scores over all the phrases.
BRIEF_DOUBT, FULL_DOUBT, MOST_DOUBT = 1.0, 0.7, 1.8
LEAST_STANDING, LEAST_STANDING_OF_A_STUDENT = 2.4, 1.2  # it blurs the details that set a sentence above the phrases
NAMED_DOUBT = 0.5
CLAIMS_OF_A_FULL_SENTENCE = 4


class Verdict(NamedTuple):
    """Whether a picture fits a description."""

    fits: bool = True
    misfits: tuple[str, ...] = ()  # the parts that it does not fit, where they can be told


class _Part(NamedTuple):
    """One part of a description: the vectors of phrases that agree with it, and of their rivals."""

    words: str
    agreeing: np.ndarray
    rivals: np.ndarray

    def direction(self) -> np.ndarray:
        return self.agreeing.mean(0) - self.rivals.mean(0)

    def doubt(self, embeddings: np.ndarray) -> np.ndarray:
        """By how much the best rival wins in each picture, or 0."""
        return np.maximum((embeddings @ self.rivals.T).max(1) - (embeddings @ self.agreeing.T).max(1), 0)


class Description:
    """One sentence, read by one model. With `checks_outfit`, a picture with its colours swapped is marked down."""

    def __init__(self, sentence: str, model: Reader, phrases: Phrases, checks_outfit: bool) -> None:
        self.phrases, understood = phrases, understand(sentence)
        self.text = model.embed_texts([understood.wanted])
        self.vector = self.text["embedding"][0]
        length = max(sum(word.text.isalnum() for word in words_of(understood.wanted)), 1)

        ruled_out = {phrase: self._ruled_out(phrase, model) for phrase in understood.unwanted}
        honoured = {phrase: part for phrase, part in ruled_out.items() if part}
        left_out = (*understood.left_out, *(f"not {phrase}" for phrase in ruled_out if phrase not in honoured))
        self.understood = understood._replace(unwanted=tuple(honoured), left_out=left_out)
        self.away = np.zeros_like(self.vector)  # from what is ruled out
        for part in honoured.values():
            self.away += NEGATION_WEIGHT / length**0.5 / len(honoured) * part.direction()

        claims = {claim.question: claim for claim in claims_of(understood.wanted)}
        self._parts = [*filter(None, map(self._claimed, claims.values())), *honoured.values()]
        self._is_full = says_more(understood.wanted) or len(claims) >= CLAIMS_OF_A_FULL_SENTENCE
        self._least_standing = LEAST_STANDING_OF_A_STUDENT if model.is_student else LEAST_STANDING
        outfit = self._outfit(claims) if checks_outfit else None
        self.outfit = None if outfit is None else OUTFIT_WEIGHT / length * outfit

    def _sides(self, claim: Claim) -> tuple[np.ndarray, np.ndarray]:
        agreeing = self.phrases.answers(claim.question, lambda answer: answer in claim.answers)
        rivals = self.phrases.answers(claim.question, lambda answer: answer not in claim.answers)
        return agreeing, rivals if len(rivals) else self.phrases.of([PLAIN_PERSON])

    def _claimed(self, claim: Claim) -> _Part | None:
        agreeing, rivals = self._sides(claim)
        if claim.question == "bottom colour":
            top_agreeing, top_rivals = self._sides(claim._replace(question="top colour"))
            if (len(top_agreeing), len(top_rivals)) == (len(agreeing), len(rivals)):
                agreeing, rivals = agreeing - TOP_IN_BOTTOM * top_agreeing, rivals - TOP_IN_BOTTOM * top_rivals
        return _Part(claim.words, agreeing, rivals) if len(agreeing) and len(rivals) else None

    def _ruled_out(self, phrase: str, model: Reader) -> _Part | None:
        """None if the model does not know its words."""
        if (claim := only_claim(phrase)) and (part := self._claimed(claim)):
            return _Part(f"NOT {phrase}", part.rivals, part.agreeing)
        having = f"a person {phrase}." if phrase.split()[0].endswith("ing") else f"a person with {phrase}."
        if model.unknown_words(having):
            return None
        return _Part(f"NOT {phrase}", self.phrases.of([PLAIN_PERSON]), model.embed_texts([having])["embedding"])

    def _outfit(self, claims: dict[str, Claim]) -> np.ndarray | None:
        """The direction from the swapped outfit to the described one."""
        top, bottom = claims.get("top colour"), claims.get("bottom colour")
        if not top or not bottom or top.answers[0] in bottom.answers or bottom.answers[0] in top.answers:
            return None
        stated, swapped = (
            self.phrases.of(QUESTIONS["top colour"][upper] + QUESTIONS["bottom colour"][lower])
            for upper, lower in ((top.answers[0], bottom.answers[0]), (bottom.answers[0], top.answers[0]))
        )
        return stated.sum(0) - swapped.sum(0) if len(stated) == len(swapped) == 2 else None

    def correction(self, embeddings: np.ndarray) -> np.ndarray:
        """What a search adds to the model's score of each picture, for the negations and for a swapped outfit."""
        swapped = 0 if self.outfit is None else np.minimum(embeddings @ self.outfit, 0)
        return embeddings @ self.away + swapped

    def verdicts(self, embeddings: np.ndarray) -> list[Verdict]:
        """For each picture. It depends on no other picture, so it is the same in any index."""
        if len(self.phrases.vectors) < LEAST_PHRASES:
            return [Verdict()] * len(embeddings)
        usual = embeddings @ self.phrases.vectors.T
        unit = usual.std(1) + 1e-9
        doubts = np.array([part.doubt(embeddings) / unit for part in self._parts]).reshape(-1, len(embeddings)).T
        doubt = np.linalg.norm(doubts, axis=1)
        fitting = doubt <= BRIEF_DOUBT
        if self._is_full:  # it has to suit the picture far better than the phrases do, and that excuses some doubt
            surplus = (embeddings @ self.vector - usual.mean(1)) / unit - self._least_standing
            fitting = (surplus >= 0) & (doubt <= np.minimum(FULL_DOUBT + surplus, MOST_DOUBT))
        return [Verdict() if fits else self._misfit(own) for fits, own in zip(fitting, doubts, strict=True)]

    def _misfit(self, doubts: np.ndarray) -> Verdict:
        worst_first = [self._parts[one].words for one in np.argsort(-doubts) if doubts[one] > NAMED_DOUBT]
        return Verdict(False, tuple(dict.fromkeys(worst_first)))
