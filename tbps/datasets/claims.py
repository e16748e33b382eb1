"""What a description claims about a person, as answers to a few questions that any model can be asked."""

import re
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from tbps.datasets.words import (
    ADJECTIVES,
    ARTICLES,
    BASIC_COLOURS,
    BE,
    COLOURS,
    GENDERS,
    KINDS_OF_TROUSERS,
    LENGTHS,
    LOWER_GARMENTS,
    NOUNS,
    SHADES,
    WEARING,
    Word,
    word_set,
    words_of,
)

PLAIN_PERSON = "a person."
BACKPACK = "a person with a backpack."
SHOULDER_BAG = "a person with a shoulder bag."
HANDBAG = "a person with a handbag."
HAT = "a person with a hat."
# A model cannot be asked for "no backpack". Phrases of the same form about other things take its place.
OTHER_THINGS = (HAT, "a person with a phone.", "a person with an umbrella.")
HAIR: dict[str, tuple[str, ...]] = {length: (f"a person with {length} hair.",) for length in ("long", "short")}
# For each question, the phrases that stand for each answer.
QUESTIONS: dict[str, dict[str, tuple[str, ...]]] = {
    "top colour": {colour: (f"a person in a {colour} shirt.",) for colour in BASIC_COLOURS},
    "bottom colour": {colour: (f"a person in {colour} trousers.",) for colour in BASIC_COLOURS},
    "bottom": {
        "trousers": ("a person in long trousers.",),
        "shorts": ("a person in shorts.",),
        "skirt": ("a person in a skirt.", "a person in a dress."),
    },
    "gender": {"man": ("a man.",), "woman": ("a woman.",)},
    "hair": HAIR,
    "sleeves": {length: (f"a person in a {length}-sleeved top.",) for length in ("long", "short")},
    "backpack": {"yes": (BACKPACK,), "no": (SHOULDER_BAG, HANDBAG, *OTHER_THINGS)},
    "shoulder bag": {"yes": (SHOULDER_BAG,), "no": (BACKPACK, *OTHER_THINGS)},
    "handbag": {"yes": (HANDBAG,), "no": (BACKPACK, *OTHER_THINGS)},
    "bag": {"yes": (SHOULDER_BAG, HANDBAG), "no": OTHER_THINGS},  # a backpack may or may not count as one
    "hat": {"yes": (HAT,), "no": (*HAIR["long"], *HAIR["short"], PLAIN_PERSON)},
}
BETWEEN_NOUNS = BE | WEARING | ARTICLES | word_set("and or but on over under of who while")
# A colour with no garment stands between these two, as in "a man in red, with a bag". It is taken for the top's.
WORN = re.compile(r"(?i)(^|\b(in|wearing|wears|all) )$")
BARE_COLOUR = re.compile(r"(?i) *($|[.;]|,? ?(clothes|clothing|with|who|carrying|holding|walking|and (an?|has|is))\b)")
EVERYDAY = BETWEEN_NOUNS | word_set("person pedestrian someone he she they this t shoulder all clothes top shirt one")


class Claim(NamedTuple):
    """What a sentence says on one of the `QUESTIONS`: that one of these answers is right."""

    question: str
    answers: tuple[str, ...]  # the likeliest comes first
    words: str  # the part of the sentence that says so


def claims_of(sentence: str) -> list[Claim]:
    """Lists what a sentence without negations claims, with at most one claim for each question."""
    found: dict[str, Claim] = {}
    for claim, _ in _all_claims(sentence):
        earlier = found.setdefault(claim.question, claim)
        # "A blue jacket over a white shirt" shows either colour.
        found[claim.question] = earlier._replace(answers=tuple(dict.fromkeys(earlier.answers + claim.answers)))
    return list(found.values())


def only_claim(phrase: str) -> Claim | None:
    """Finds the one claim that says all that a phrase says. "A red shirt" has one, but "a red backpack" has none."""
    words = {word.text for word in words_of(phrase)}
    claims = claims_of(phrase)
    if words & COLOURS.keys():
        claims = [claim._replace(answers=claim.answers[:1]) for claim in claims if claim.question.endswith("colour")]
    elif words & SHADES.keys() or words & KINDS_OF_TROUSERS:
        return None
    return claims[0] if claims and not says_more(phrase) else None


def says_more(sentence: str) -> bool:
    """Whether a sentence has words that no question covers, such as "firefighter", or the colour of a hat."""
    said = {word for word in words_of(sentence) if word.text.isalnum() and word.text not in EVERYDAY}
    for claim, phrase in _all_claims(sentence):
        known = ADJECTIVES if claim.question.endswith("colour") else LENGTHS
        said -= {word for word in phrase if word.text in known | NOUNS.keys() | GENDERS.keys()}
    return bool(said)


def with_colours_swapped(sentence: str) -> str | None:
    """Gives the top and the lower garment each other's colours. None unless the sentence has two different ones."""
    words = words_of(sentence)
    coloured: dict[bool, list[Word]] = {}  # the words for each garment's colour, by whether it is the top
    for place, word in enumerate(words):
        if (noun := NOUNS.get(word.text)) in ("top", *LOWER_GARMENTS):
            own = [one for one in _noun_phrase(words, place) if one.text in COLOURS or one.text in SHADES]
            if any(one.text in COLOURS for one in own):
                coloured.setdefault(noun == "top", own)
    if len(coloured) < 2:
        return None
    colours = [{colour for one in own for colour in COLOURS.get(one.text, ())} for own in coloured.values()]
    first, second = (slice(own[0].start, own[-1].end) for own in coloured.values())
    if colours[0] & colours[1] or first.stop > second.start:
        return None
    between = sentence[first.stop : second.start]
    return sentence[: first.start] + sentence[second] + between + sentence[first] + sentence[second.stop :]


def _all_claims(sentence: str) -> Iterator[tuple[Claim, list[Word]]]:
    """Yields each claim, with its words. Neither side of "a hat or a bag" need hold, so they make none."""
    words = words_of(sentence)
    for place, (word, following) in enumerate(pairwise([*(one.text for one in words), "."])):
        noun = "top" if word in COLOURS and BARE_COLOUR.match(sentence, words[place].end) else NOUNS.get(word)
        if word in GENDERS:
            yield Claim("gender", (GENDERS[word],), sentence[words[place].start : words[place].end]), [words[place]]
        elif noun and not (NOUNS.get(following) in ("top", "shoes") and noun == "dress"):
            phrase = _noun_phrase(words, place)
            start, end = phrase[0].start, phrase[-1].end
            is_optional = re.search(r"(?i)\bor (an? )?\0|\0 or\b", f"{sentence[:start]}\0{sentence[end:]}")
            if not is_optional and (word in NOUNS or WORN.search(sentence[:start])):
                found = _answers(noun, [one.text for one in phrase]).items()
                yield from ((Claim(name, own, sentence[start:end]), phrase) for name, own in found if own)


def _noun_phrase(words: list[Word], noun: int) -> list[Word]:
    """Finds the words that describe a noun, with the noun: "dark blue polo shirt", or "shirt is dark blue"."""
    texts = [word.text for word in words] + [".", "."]
    first = noun
    while first and _joins_phrase(texts, first, noun):
        first -= 1
    end = noun + 1
    if texts[end] in BE | {":"} and texts[end + 1] in ADJECTIVES:
        end += 2
        while texts[end] in ADJECTIVES or (texts[end] in ("or", "/") and texts[end + 1] in ADJECTIVES):
            end += 1
    return words[first:end]


def _joins_phrase(texts: list[str], first: int, noun: int) -> bool:
    """Whether the word before `first` also describes the noun."""
    word = texts[first - 1]
    joins_colours = word in ("and", "or", "/") and texts[first - 2] in COLOURS and texts[first] in ADJECTIVES
    in_choice = any(texts[at] in COLOURS and texts[at + 1 : at + 3] == ["or", "a"] for at in (first - 3, first - 2))
    if word in ADJECTIVES or joins_colours or in_choice:  # that is, within "a blue or a red shirt"
        return True
    if COLOURS.keys() & texts[first : noun + 1]:  # nothing else stands before a colour
        return False
    if word in NOUNS:  # as in "short sleeve polo shirt" and "dress shirt"
        return NOUNS[word] in ("sleeves", "dress", NOUNS[texts[noun]])
    return word.isalnum() and word not in BETWEEN_NOUNS and word not in GENDERS


def _answers(noun: str, phrase: list[str]) -> dict[str, tuple[str, ...]]:
    """Gives the answers that a phrase with this kind of noun has for each question that it concerns."""
    colours = tuple(colour for word in phrase for colour in COLOURS.get(word, ()))
    colours += tuple(colour for word in phrase for colour in SHADES.get(word, ()) if colours)
    lengths = tuple(word for word in phrase if word in LENGTHS)
    if noun == "top":
        return {"top colour": colours}
    if noun == "dress":
        return {"top colour": colours, "bottom colour": colours, "bottom": ("skirt",)}
    if noun in LOWER_GARMENTS:
        kind = "shorts" if noun == "trousers" and "short" in lengths else noun
        return {"bottom colour": colours, "bottom": () if kind == "bottoms" else (kind,)}
    if noun in ("hair", "sleeves"):
        return {noun: lengths[-1:]}
    if noun == "bag":
        kind = "handbag" if {"handbag", "purse"} & set(phrase) else "shoulder bag" if "shoulder" in phrase else "bag"
        return {kind: ("yes",)}
    return {noun: ("yes",)} if noun in QUESTIONS else {}
