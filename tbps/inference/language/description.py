"""A sentence as a search takes it: how it changes the model's scores, and whether a picture fits it.

docs/sentences.md explains the method. The weights were chosen on Market-1501's training people.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from tbps.datasets.claims import PLAIN_PERSON, QUESTIONS, Claim, claims_of, only_claim, says_more
from tbps.datasets.words import COLOURS, words_of
from tbps.inference.encoder import Arrays, BaseEncoder
from tbps.inference.language.negation import understand

ANSWERS = sorted({prompt for answers in QUESTIONS.values() for prompts in answers.values() for prompt in prompts})
PROMPTS = [*ANSWERS, "a black and white photo.", "a colour photo."]
LEAST_PROMPTS = 10  # a model that knows fewer cannot judge

# The more words a sentence has, the less one part of it counts.
NEGATION_WEIGHT = 4.0  # is divided by the root of their number
OUTFIT_WEIGHT = 48.0  # is divided by their number, and fades faster in a full description
FULL_LENGTH = 12  # in words, of a description that is meant to tell one person from all others
TOP_IN_BOTTOM = 0.5  # this share of a top's colour shows in the scores for trousers of that colour

# A part's margin is by how much a rival prompt beats it, in standard deviations of the picture's scores for `ANSWERS`.
NAMED_MARGIN = 0.4  # a part with less is never named as a misfit


class Limits(NamedTuple):
    """Where a model's verdicts are reliable. The defaults are cautious ones, for a model that has none fitted."""

    margin: float = 2.2  # a brief sentence fails by a part with more, and fits if all win by a third of this
    # A full description is judged by a weighted sum of the picture's `evidence`.
    weights: Sequence[float] = (0, 0, 1, -1)
    fits_above: float = 1e9
    fails_below: float = 0


class Prompts:
    """A model's vectors for those of the `PROMPTS` whose words it knows. With these, a query encodes only itself."""

    def __init__(self, model: BaseEncoder, cached: Sequence[Sequence[float]] = ()) -> None:
        vectors = np.array(cached, np.float32) if cached else model.embed_texts(PROMPTS)["embedding"]
        self.greyness = vectors[-2] - vectors[-1]
        self._known = {
            prompt: vectors[row] for row, prompt in enumerate(ANSWERS) if not model.tokenizer.unknown_words(prompt)
        }
        self.vectors = self.of(ANSWERS)  # [prompts, width]

    def of(self, prompts: Collection[str]) -> np.ndarray:
        """The vectors of those of these prompts that the model knows."""
        return np.array([self._known[prompt] for prompt in prompts if prompt in self._known])

    def sides(self, claim: Claim) -> tuple[np.ndarray, np.ndarray]:
        """The vectors of the prompts that agree with a claim, and of their rivals."""
        answers = QUESTIONS[claim.question].items()
        agreeing = self.of([prompt for answer, own in answers if answer in claim.answers for prompt in own])
        return agreeing, self.of([prompt for answer, own in answers if answer not in claim.answers for prompt in own])


class Verdict(NamedTuple):
    """Whether a picture fits a description."""

    fits: bool | None = None  # None if the model cannot tell
    misfits: tuple[str, ...] = ()  # the parts that fail, the worst first


class _Part(NamedTuple):
    """One part of a description: the vectors of prompts that agree with it, and of their rivals."""

    words: str
    agreeing: np.ndarray
    rivals: np.ndarray

    def margin(self, embeddings: np.ndarray) -> np.ndarray:
        """By how much the best rival wins in each picture. It is negative where it loses."""
        return (embeddings @ self.rivals.T).max(1) - (embeddings @ self.agreeing.T).max(1)


class Description:
    """One sentence, read by one model. With `checks_outfit`, a picture with its colours swapped is marked down."""

    def __init__(
        self, sentence: str, model: BaseEncoder, prompts: Prompts, checks_outfit: bool, text: Arrays | None = None
    ) -> None:
        """`text` are the features of the sentence as it was typed, if the caller has them."""
        self.prompts = prompts
        self.limits = Limits(**model.verdict_limits)
        understood = understand(sentence)
        self.text = text if text and understood.wanted == sentence else model.embed_texts([understood.wanted])
        self.vector = self.text["embedding"][0]
        length = max(sum(word.text.isalnum() for word in words_of(understood.wanted)), 1)

        claims = {claim.question: claim for claim in claims_of(understood.wanted)}
        ruled_out = {phrase: self._ruled_out(phrase, claims, model) for phrase in understood.unwanted}
        honoured = {phrase: part for phrase, part in ruled_out.items() if part}
        left_out = (*understood.left_out, *(f"not {phrase}" for phrase in ruled_out if phrase not in honoured))
        self.understood = understood._replace(unwanted=tuple(honoured), left_out=left_out)
        self.negation_offset = np.zeros_like(self.vector)  # points away from what is ruled out
        for part in honoured.values():
            direction = part.agreeing.mean(0) - part.rivals.mean(0)
            self.negation_offset += NEGATION_WEIGHT / length**0.5 / len(honoured) * direction

        self._parts = [*filter(None, map(self._claimed, claims.values())), *honoured.values()]
        has_other_words = says_more(understood.wanted)
        self.is_full = length >= FULL_LENGTH and has_other_words
        self._is_covered = self._parts and not (
            has_other_words or left_out or model.tokenizer.unknown_words(understood.wanted)
        )
        self.has_colours = any(word.text in COLOURS for word in words_of(" ".join([understood.wanted, *honoured])))
        outfit = self._outfit(claims) if checks_outfit else None
        self.outfit = None if outfit is None else OUTFIT_WEIGHT / length * min(FULL_LENGTH / length, 1) * outfit

    def _claimed(self, claim: Claim) -> _Part | None:
        """Makes the part for a claim, or gives None if it allows every answer, or the model lacks the words."""
        agreeing, rivals = self.prompts.sides(claim)
        if claim.question == "bottom colour":
            top_agreeing, top_rivals = self.prompts.sides(claim._replace(question="top colour"))
            if (len(top_agreeing), len(top_rivals)) == (len(agreeing), len(rivals)):
                agreeing = agreeing - TOP_IN_BOTTOM * top_agreeing
                rivals = rivals - TOP_IN_BOTTOM * top_rivals
        return _Part(claim.words, agreeing, rivals) if len(agreeing) and len(rivals) else None

    def _ruled_out(self, phrase: str, wanted: dict[str, Claim], model: BaseEncoder) -> _Part | None:
        """Makes the part for a phrase that is ruled out.

        It gives None if the model lacks its words, or the prompts take it for what is wanted: "a skirt, not a dress".
        """
        if (claim := only_claim(phrase)) and (part := self._claimed(claim)):
            is_wanted = claim.question in wanted and wanted[claim.question].answers[0] in claim.answers
            return None if is_wanted else _Part(f"NOT {phrase}", part.rivals, part.agreeing)
        having = f"a person with {phrase}."
        if model.tokenizer.unknown_words(having):
            return None
        return _Part(f"NOT {phrase}", self.prompts.of([PLAIN_PERSON]), model.embed_texts([having])["embedding"])

    def _outfit(self, claims: dict[str, Claim]) -> np.ndarray | None:
        """The direction from the swapped outfit to the described one."""
        top = claims.get("top colour")
        bottom = claims.get("bottom colour")
        if not top or not bottom or top.answers[0] in bottom.answers or bottom.answers[0] in top.answers:
            return None
        stated, swapped = (
            self.prompts.of(QUESTIONS["top colour"][upper] + QUESTIONS["bottom colour"][lower])
            for upper, lower in ((top.answers[0], bottom.answers[0]), (bottom.answers[0], top.answers[0]))
        )
        return stated.sum(0) - swapped.sum(0) if len(stated) == len(swapped) == 2 else None

    def correction(self, embeddings: np.ndarray) -> np.ndarray:
        """What a search adds to the model's score of each picture, for the negations and for a swapped outfit."""
        swapped = 0 if self.outfit is None else np.minimum(embeddings @ self.outfit, 0)
        return embeddings @ self.negation_offset + swapped

    def evidence(self, embeddings: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Gives each picture's margins, [pictures, parts], and its evidence on the whole sentence, [pictures, 4]."""
        prompt_scores = embeddings @ self.prompts.vectors.T
        usual = prompt_scores.mean(1)
        unit = prompt_scores.std(1) + 1e-9
        margins = np.array([part.margin(embeddings) / unit for part in self._parts]).reshape(-1, len(embeddings)).T
        score = embeddings @ self.vector
        return margins, np.stack([score, usual, (score - usual) / unit, np.linalg.norm(margins.clip(0), axis=1)], 1)

    def verdicts(self, embeddings: np.ndarray) -> list[Verdict]:
        """Judges whether each picture fits. That depends on no other picture, so it is the same in any index."""
        if len(self.prompts.vectors) < LEAST_PROMPTS or self.understood.unread:
            return [Verdict()] * len(embeddings)
        margins, evidence = self.evidence(embeddings)
        return list(map(self._verdict, margins, evidence @ self.limits.weights))

    def _verdict(self, margins: np.ndarray, whole: float) -> Verdict:
        limits = self.limits
        worst = margins.max(initial=-np.inf)
        if worst > NAMED_MARGIN and (whole < limits.fails_below if self.is_full else worst > limits.margin):
            failing = [part for part in np.argsort(-margins) if margins[part] > min(worst, limits.margin) / 2]
            return Verdict(False, tuple(dict.fromkeys(self._parts[part].words for part in failing)))
        fits = whole > limits.fits_above if self.is_full else self._is_covered and worst < -limits.margin / 3
        return Verdict(True) if fits and worst <= limits.margin else Verdict()
