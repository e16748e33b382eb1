"""A sentence as a search takes it: how it changes the model's scores, and whether a picture fits it.

docs/sentences.md explains the method. The weights and limits were chosen on Market-1501's training people.
"""

from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple, Self

import numpy as np

from tbps.datasets.claims import PLAIN_PERSON, QUESTIONS, Claim, claims_of, only_claim, says_more
from tbps.datasets.words import words_of
from tbps.inference.encoder import BaseEncoder
from tbps.inference.language.negation import understand
from tbps.utils.cache import cache_entry
from tbps.utils.directory import atomic_file
from tbps.utils.errors import UserError

# A cache keeps the phrases' vectors in this order.
PHRASES = sorted({phrase for answers in QUESTIONS.values() for phrases in answers.values() for phrase in phrases})
LEAST_PHRASES = 10  # a model that knows fewer cannot judge

# The more words a sentence has, the less one part of it counts.
NEGATION_WEIGHT = 4.0  # is divided by the root of their number
OUTFIT_WEIGHT = 48.0  # is divided by their number
TOP_IN_BOTTOM = 0.5  # this share of a top's colour shows in the scores for trousers of that colour

# A verdict's unit is the standard deviation of a picture's scores over all the phrases. A part's margin is by how much
# a rival phrase beats it, and a sentence's z-score is how far it stands above the phrases' mean.
BRIEF_MARGIN = 1.0  # the most for a brief sentence
FULL_MARGIN = 0.7  # the most for a full one. Any z-score that it has to spare is added,
LARGEST_MARGIN = 1.8  # up to this
NAMED_MARGIN = 0.5  # a part with more is named as a misfit
LEAST_Z_SCORE = 2.4
LEAST_Z_SCORE_OF_A_STUDENT = 1.2  # it blurs the details that set a sentence above the phrases
CLAIMS_OF_A_FULL_SENTENCE = 4


class Phrases:
    """A model's vectors for those of the `PHRASES` whose words it knows. With these, a query encodes only itself."""

    def __init__(self, model: BaseEncoder, vectors: np.ndarray | None = None) -> None:
        self.all_vectors = model.embed_texts(PHRASES)["embedding"] if vectors is None else vectors
        known = [not model.unknown_words(phrase) for phrase in PHRASES]
        self.vectors = self.all_vectors[known]  # [phrases, width]
        self._rows = {phrase: row for row, phrase in enumerate(np.array(PHRASES)[known].tolist())}

    @classmethod
    def cached(cls, model: BaseEncoder, key: object) -> Self:
        """Takes the vectors from the cache, where `key` stands for the model, or else encodes and keeps them."""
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

    def sides(self, claim: Claim) -> tuple[np.ndarray, np.ndarray]:
        """The vectors of the phrases that agree with a claim, and of their rivals."""
        answers = QUESTIONS[claim.question].items()
        agreeing = self.of([phrase for answer, own in answers if answer in claim.answers for phrase in own])
        rivals = self.of([phrase for answer, own in answers if answer not in claim.answers for phrase in own])
        return agreeing, rivals if len(rivals) else self.of([PLAIN_PERSON])


class Verdict(NamedTuple):
    """Whether a picture fits a description."""

    fits: bool = True
    misfits: tuple[str, ...] = ()  # the parts that it does not fit, where they can be told


class _Part(NamedTuple):
    """One part of a description: the vectors of phrases that agree with it, and of their rivals."""

    words: str
    agreeing: np.ndarray
    rivals: np.ndarray

    def margin(self, embeddings: np.ndarray) -> np.ndarray:
        """By how much the best rival wins in each picture, or 0."""
        return np.maximum((embeddings @ self.rivals.T).max(1) - (embeddings @ self.agreeing.T).max(1), 0)


class Description:
    """One sentence, read by one model. With `checks_outfit`, a picture with its colours swapped is marked down."""

    def __init__(self, sentence: str, model: BaseEncoder, phrases: Phrases, checks_outfit: bool) -> None:
        self.phrases = phrases
        understood = understand(sentence)
        self.text = model.embed_texts([understood.wanted])
        self.vector = self.text["embedding"][0]
        length = max(sum(word.text.isalnum() for word in words_of(understood.wanted)), 1)

        ruled_out = {phrase: self._ruled_out(phrase, model) for phrase in understood.unwanted}
        honoured = {phrase: part for phrase, part in ruled_out.items() if part}
        left_out = (*understood.left_out, *(f"not {phrase}" for phrase in ruled_out if phrase not in honoured))
        self.understood = understood._replace(unwanted=tuple(honoured), left_out=left_out)
        self.negation_offset = np.zeros_like(self.vector)  # points away from what is ruled out
        for part in honoured.values():
            direction = part.agreeing.mean(0) - part.rivals.mean(0)
            self.negation_offset += NEGATION_WEIGHT / length**0.5 / len(honoured) * direction

        claims = {claim.question: claim for claim in claims_of(understood.wanted)}
        self._parts = [*filter(None, map(self._claimed, claims.values())), *honoured.values()]
        self._is_full = says_more(understood.wanted) or len(claims) >= CLAIMS_OF_A_FULL_SENTENCE
        self._least_z_score = LEAST_Z_SCORE_OF_A_STUDENT if model.is_student else LEAST_Z_SCORE
        outfit = self._outfit(claims) if checks_outfit else None
        self.outfit = None if outfit is None else OUTFIT_WEIGHT / length * outfit

    def _claimed(self, claim: Claim) -> _Part | None:
        """Makes the part for a claim, or gives None if the model does not know the words for it."""
        agreeing, rivals = self.phrases.sides(claim)
        if claim.question == "bottom colour":
            top_agreeing, top_rivals = self.phrases.sides(claim._replace(question="top colour"))
            if (len(top_agreeing), len(top_rivals)) == (len(agreeing), len(rivals)):
                agreeing = agreeing - TOP_IN_BOTTOM * top_agreeing
                rivals = rivals - TOP_IN_BOTTOM * top_rivals
        return _Part(claim.words, agreeing, rivals) if len(agreeing) and len(rivals) else None

    def _ruled_out(self, phrase: str, model: BaseEncoder) -> _Part | None:
        """Makes the part for a phrase that is ruled out, or gives None if the model does not know its words."""
        if (claim := only_claim(phrase)) and (part := self._claimed(claim)):
            return _Part(f"NOT {phrase}", part.rivals, part.agreeing)
        having = f"a person {phrase}." if phrase.split()[0].endswith("ing") else f"a person with {phrase}."
        if model.unknown_words(having):
            return None
        return _Part(f"NOT {phrase}", self.phrases.of([PLAIN_PERSON]), model.embed_texts([having])["embedding"])

    def _outfit(self, claims: dict[str, Claim]) -> np.ndarray | None:
        """The direction from the swapped outfit to the described one."""
        top = claims.get("top colour")
        bottom = claims.get("bottom colour")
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
        return embeddings @ self.negation_offset + swapped

    def verdicts(self, embeddings: np.ndarray) -> list[Verdict]:
        """Judges whether each picture fits. That depends on no other picture, so it is the same in any index."""
        if len(self.phrases.vectors) < LEAST_PHRASES:
            return [Verdict()] * len(embeddings)
        phrase_scores = embeddings @ self.phrases.vectors.T
        unit = phrase_scores.std(1) + 1e-9
        margins = np.array([part.margin(embeddings) / unit for part in self._parts])
        margins = margins.reshape(-1, len(embeddings)).T  # [pictures, parts]
        margin = np.linalg.norm(margins, axis=1)
        fitting = margin <= BRIEF_MARGIN
        if self._is_full:  # it has to suit the picture far better than the phrases do, and that excuses some margin
            z_score = (embeddings @ self.vector - phrase_scores.mean(1)) / unit
            surplus = z_score - self._least_z_score
            fitting = (surplus >= 0) & (margin <= np.minimum(FULL_MARGIN + surplus, LARGEST_MARGIN))
        return [Verdict() if fits else self._misfit(own) for fits, own in zip(fitting, margins, strict=True)]

    def _misfit(self, margins: np.ndarray) -> Verdict:
        worst_first = [self._parts[part].words for part in np.argsort(-margins) if margins[part] > NAMED_MARGIN]
        return Verdict(False, tuple(dict.fromkeys(worst_first)))
