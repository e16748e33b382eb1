"""Takes the negations out of a sentence. A model that reads "no backpack" finds backpacks."""

import re
from collections.abc import Container
from typing import NamedTuple

from tbps.datasets.words import ADJECTIVES, ARTICLES, BE, CARRIED, COLOURS, GENDERS, NOUNS, WEARING, word_set, words_of

ANYONE = "a person"
NEGATIONS = word_set(
    "no not without w/o neither nor never none nothing non lacks lacking except excluding cannot "
    "isnt arent wasnt werent doesnt dont didnt hasnt havent hadnt cant couldnt"
)
TWO_WORD_NEGATIONS = {("other", "than"), ("rather", "than"), ("instead", "of"), ("anything", "but")}
WITHOUT = {"hatless": "a hat", "bareheaded": "a hat", "capless": "a cap", "bagless": "a bag", "beardless": "a beard"}
NOTHING_ON = {"head": ["a hat"], "back": ["a backpack"], "hand": ["a bag"], "hands": ["a bag"]}

# After a negation, these say that the witness does not know, or compare. Such a clause rules nothing out.
DOUBTS = word_set("sure certain clear know tell remember recall idea say make more less older younger taller shorter")
NOT_A_NEGATION = word_set("only just doubt")
# These stand between a negation and what it rules out, as in "does not appear to be wearing a hat".
LINKS = (
    BE
    | WEARING
    | word_set("appear appears seem seems to got even really longer see think he she they sign of visible seen present")
)
STAND_INS = word_set("one someone anyone person kind sort type")
# These lead up to a negation, and go with it, as in "and who is not".
LEAD_INS = BE | WEARING | word_set("and but who that which he she they there i does do did can could also definitely")
# These start something else.
PHRASE_ENDS = (
    BE
    | WEARING
    | ARTICLES
    | word_set("and or but while who that which he she they on at by near over under across around behind from to as")
    | word_set("walks walking walked stands standing runs running sits sitting rides riding visible either though")
)
PLACES = word_set("on in over across around")
BODY = word_set("head back hand hands shoulder shoulders face arm arms neck feet chest him her them")


class Understood(NamedTuple):
    """How a sentence was read."""

    wanted: str  # the sentence without its negations. If it has none, the sentence itself
    unwanted: tuple[str, ...] = ()  # what they rule out, such as "a backpack"
    left_out: tuple[str, ...] = ()  # the negations that cannot be honoured, as they were typed

    def __str__(self) -> str:
        parts = [self.wanted.rstrip(". "), *(f"NOT {phrase}" for phrase in self.unwanted)]
        return "; ".join([*parts, *(f"IGNORED {phrase}" for phrase in self.left_out)])


def understand(sentence: str) -> Understood:
    """Splits a sentence into what it asks for and what it rules out."""
    return _NegationParser(sentence).read()


class _NegationParser:
    """Reads one sentence. A place is a word's number, and a span is its first place and the one after its last."""

    def __init__(self, sentence: str) -> None:
        self.sentence = sentence
        self.words = words_of(sentence)

    def word(self, place: int) -> str:
        """The word at a place. Beyond either end, that is a full stop."""
        return self.words[place].text if 0 <= place < len(self.words) else "."

    def typed(self, first: int, end: int) -> str:
        """A span as it was typed."""
        return self.sentence[self.words[first].start : self.words[end - 1].end] if end > first else ""

    def skip(self, place: int, words: Container[str]) -> int:
        """Steps over the word at a place, if it is one of these."""
        return place + 1 if self.word(place) in words else place

    def is_sign(self, place: int) -> bool:
        return not re.search(r"\w", self.word(place))

    def read(self) -> Understood:
        kept: list[str] = []
        unwanted: list[str] = []
        left_out: list[str] = []
        place = done = 0  # `done` is the end of the last negation
        while place < len(self.words):
            if not (length := self.negation_length(place)):
                place += 1
                continue
            first, end, phrases = self.negation(place, place + length, done)
            unwanted += phrases
            left_out += [] if phrases else [self.typed(first, end)]
            if self.word(first) == "non" and self.word(first - 1) in ARTICLES:
                first -= 1
            while first > done and self.word(first - 1) in LEAD_INS:
                first -= 1
            kept.append(self.typed(done, first))
            place = done = end
        if not kept:
            return Understood(self.sentence)
        wanted = _tidied(" ".join([*kept, self.typed(done, len(self.words))]))
        return Understood(wanted, tuple(dict.fromkeys(unwanted)), tuple(left_out))

    def negation_length(self, place: int) -> int:
        """How many words the negation at this place has: 0 if there is none."""
        word = self.word(place)
        following = self.word(place + 1)
        if (word, following) in TWO_WORD_NEGATIONS or (word in NOUNS and following == "less"):
            return 2
        is_number = word == "no" and self.word(self.skip(place + 1, ["."])).isdecimal()  # "a no. 7 shirt"
        if is_number or following in NOT_A_NEGATION or (word, following) == ("nothing", "but"):
            return 0
        return int(word in NEGATIONS or word in WITHOUT or word.endswith("n't"))

    def negation(self, first: int, place: int, earliest: int) -> tuple[int, int, list[str]]:
        """Finds the span of the negation whose own words are `first:place`, and what it rules out, if anything."""
        if self.word(first) in WITHOUT:
            return first, place, [WITHOUT[self.word(first)]]
        if self.word(first) in NOUNS:  # "backpack-less"
            return first, place, [self.word(first)]
        if self.word(first) != "nothing":
            place = self.past_links(place)
        if self.word(place) in DOUBTS or self.negation_length(place) or self.word(place) in ("if", "whether"):
            return self.clause_start(first, earliest), self.clause_end(place), []
        if "nothing" in (self.word(first), self.word(place)) or self.word(place) == "anything":
            end = self.past_place(self.skip(place, ("anything", "visible", "else")))
            return first, end, NOTHING_ON.get(self.word(end - 1), ["a bag", "a backpack"])

        spans = self.listed(place, self.word(first))
        if not spans:
            return self.negated_subject(first, place, earliest)
        end = self.past_place(spans[-1][1])
        while self.word(end) in BE | {"visible", "seen", "either"} and self.word(end + 1) not in WEARING | ARTICLES:
            end += 1
        return first, end, [self.with_noun(*span, first) for span in spans]

    def negated_subject(self, first: int, end: int, earliest: int) -> tuple[int, int, list[str]]:
        """Reads a negation that is about what came before it, as in "a backpack is not visible" and "hat: no"."""
        start = self.clause_start(first - (self.word(first - 1) in ":=-"), earliest)
        things = [place for place in range(start, first) if NOUNS.get(self.word(place)) in CARRIED]
        if len(things) != 1:
            return start, end, []
        with_article = things[0] - (self.word(things[0] - 1) in ARTICLES)
        return max(start, with_article), end, [self.word(things[0])]

    def past_links(self, place: int) -> int:
        """Skips the words before what is ruled out, such as "wearing", "any kind of" and "the one with"."""
        while True:
            word = self.skip(place, ARTICLES)
            following = self.word(word + 1)
            if self.word(word) in STAND_INS and (following in WEARING or following in ("of", "who")):
                place = word + 2
            elif self.word(word) == "single":
                place = word + 1
            elif self.word(place) in LINKS:
                place += 1
            else:
                return place

    def listed(self, place: int, negation: str) -> list[tuple[int, int]]:
        """Finds the spans of "a hat, a bag or a coat". Commas only belong to a list that ends with "or"."""
        spans: list[tuple[int, int]] = []
        certain = 1  # how many of them surely belong to the list
        while (end := self.phrase_end(place)) > place:
            spans.append((place, end))
            place = self.past_place(end)
            has_comma = self.word(place) == ","
            place += has_comma
            joint = self.word(place)
            if joint in ("or", "nor", "/") or (joint == "and" and negation != "no" and self.is_carried(place + 1)):
                place = self.past_links(place + 1)
                certain = len(spans) + 1
            elif not has_comma or not self.is_carried(place) or len(spans) >= certain > 1:
                break
        return spans[:certain]

    def is_carried(self, place: int) -> bool:
        """Whether a bare "hat" or "a hat" stands here, which goes on with "without a bag and"."""
        return NOUNS.get(self.word(self.skip(place, ARTICLES))) in CARRIED

    def phrase_end(self, start: int) -> int:
        """Finds where a phrase ends: with its noun, or, if the noun is not known, where something else starts."""
        place = body = self.skip(start, ARTICLES)
        while not self.is_sign(place) and not self.negation_length(place):
            word = self.word(place)
            following = self.word(place + 1)
            joins_colours = word == "and" and self.word(place - 1) in COLOURS and following in COLOURS
            if word in PHRASE_ENDS and not joins_colours and not (place == body and word.endswith("ing")):
                break
            place += 1
            goes_on = word.endswith(("sleeve", "sleeved")) or NOUNS.get(word) == NOUNS.get(following)  # "polo shirt"
            if (word in NOUNS and not (goes_on and following not in ADJECTIVES)) or word in GENDERS:
                break
        if place == body + 1 and self.word(body).endswith("ing") and self.word(place) in ARTICLES:
            return self.phrase_end(place)  # "riding a bicycle"
        return place if place > body else start

    def past_place(self, place: int) -> int:
        """Skips "on his head", and the "on" of "has no hat on"."""
        if self.word(place) not in PLACES:
            return place
        part = place + 1 + (self.word(place + 1) in ARTICLES and self.word(place + 2) in BODY)
        return part + 1 if self.word(part) in BODY else place + self.is_sign(place + 1)

    def with_noun(self, start: int, end: int, negation: int) -> str:
        """Completes a span that has no noun: the "red" of "a shirt that is not red" becomes "red shirt"."""
        phrase = self.typed(start, end)
        if not set(map(self.word, range(start, end))) <= ADJECTIVES | ARTICLES | {"and", "one"}:
            return phrase
        is_worn = self.word(start - 1) in WEARING  # "not dressed in red" is about no one garment
        before = [] if is_worn else list(range(negation - 1, -1, -1))
        if self.word(end) in ("or", "nor"):  # "not a red or blue shirt"
            places = [*range(end, self.phrase_end(end + 1)), *before]
        else:  # "a red, not blue, shirt"
            places = [*before, end + 1] if self.word(end) == "," else before
        noun = next((word for word in map(self.word, places) if word in NOUNS), "clothes")
        return f"{phrase.removesuffix(' one')} {noun}"

    def clause_start(self, place: int, earliest: int) -> int:
        while place > earliest and not self.is_sign(place - 1) and self.word(place - 1) not in ("and", "but"):
            if self.word(place - 1) in NOUNS and self.word(place) in ("i", "he", "she", "not"):
                break  # typed without a comma
            place -= 1
        return max(place, earliest)

    def clause_end(self, place: int) -> int:
        while not self.is_sign(place) and self.word(place) != "but":
            place += 1
        return min(place, len(self.words))


def _tidied(text: str) -> str:
    """Removes the signs and the "and" that joined what has been taken out."""
    text = re.sub(r"\(\s*\)", "", text)
    text = re.sub(r"[\s,;]*([,;.])(?:\s*[,;.])*(?=\s|$)", r"\1", " ".join(text.split()))
    text = re.sub(r"(?i)^(?:[\s,;.]|and\b|but\b)+", "", text).rstrip(" ,;-")
    has_content = any(word.text not in LEAD_INS | ARTICLES and word.text.isalnum() for word in words_of(text))
    return text if has_content else ANYONE
