"""Writes sentences that state a person's attributes: those that Market-1501 labels, or those that a model has seen.

The order of the draws is fixed: seeded captions are part of a data set's fingerprint, which a resumed run checks.
"""

import random
from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from typing import NamedTuple

from tbps.datasets.words import (
    AGES,
    ATTRIBUTES,
    BOTTOMS,
    OTHER,
    PEOPLE,
    SYNONYMS,
    THINGS,
    TOPS,
    WITHOUT_ARTICLE,
    Person,
)

Choose = Callable[[Sequence[str]], str]

PATTERNS = (
    "{a_person}{with_hair} wears {clothes}{and_has_things}.",
    "the {person}{with_hair} is wearing {clothes}{and_has_things}.",
    "{a_person} in {clothes}{with_details}",
    "{person} wearing {clothes}{with_details}",
    "this {person} is dressed in {clothes}.{they_have_details}",
    "{a_person} walks by in {clothes}.{they_have_details}",
    "{clothes} on {a_person}{with_details}.",
    "{person}, {everything}",
)
# In these, a pronoun alone gives the gender, and nothing gives the age.
PRONOUN_PATTERNS = (
    "{he} is wearing {clothes}{with_details}.",
    "{he} wears {clothes}{with_details}.",
    "a person in {clothes}{with_details}. {he} is walking.",
    "someone wears {clothes}{with_details}, and has {his} back to us.",
)
PRONOUNS = {"male": {"he": "he", "his": "his"}, "female": {"he": "she", "his": "her"}}
# What descriptions often say, and no label covers.
ASIDES = ("{} shoes", "{} sneakers", "{} socks", "a {} scarf", "a {} umbrella", "a {} logo", "{} stripes", "glasses")
INVENTED_SHADES = ("", "", "", "dark", "light", "pale", "bright", "plain", "loose")
INVENTED_COLOURS = ("", *ATTRIBUTES["bottom_colour"][:-1], "red", "dark")
PARTIAL_SHARE = 0.75  # of the training sentences

# For the attributes that a model has seen:
SUBJECTS = ("a person", "the person", "this person", "someone", "a pedestrian")
# Each has a form for someone with things to mention besides their clothes, and one for someone without.
CAPTION_PATTERNS = (
    ("{who} is wearing {clothes}, and has {things}.", "{who} is wearing {clothes}."),
    ("{who} with {things} wears {clothes}.", "{who} wears {clothes}."),
    ("{who} in {clothes}, with {things}.", "{who} in {clothes}."),
    ("{who} has {things}. They are dressed in {clothes}.", "{who} is dressed in {clothes}."),
    ("Wearing {clothes}, {who} has {things}.", "{who} walks by in {clothes}."),
    ("{clothes} on {who} with {things}.", "{clothes} on {who}."),
    ("{clothes}, {things}", "{who} wearing {clothes}"),
)
LEFT_OUT = 0.2  # the chance that a caption omits a detail, as people do


class Seen(NamedTuple):
    """What a model has seen of one part of a person. Whatever it is not sure of is ""."""

    kind: str = ""
    colour: str = ""


def fixed_sentence(person: Person) -> str:
    """Writes the query for a category. It states every attribute, always in the same words."""
    return _sentence(person, None)


def training_sentence(person: Person, generator: random.Random) -> str:
    """Draws one of many wordings that are true of this person. Most leave something out."""
    return _sentence(_some_of(person, generator), generator)


def invented_sentence(generator: random.Random) -> tuple[str, Person]:
    """Draws a sentence about nobody in particular, and gives the attributes that it states.

    No picture has to fit it, so it can also mention what the labels do not know, such as the colour of a bag.
    """
    stated = _some_of({name: generator.choice(values) for name, values in ATTRIBUTES.items()}, generator)
    return _sentence(stated, generator, invents=generator.random() < 0.5), stated


def _some_of(person: Person, generator: random.Random) -> Person:
    """Draws the attributes that a sentence states. What someone lacks is mostly left out, and a colour seldom."""
    if generator.random() >= PARTIAL_SHARE:
        return person
    omitted = generator.uniform(0, 0.5)

    def is_omitted(name: str, value: str) -> bool:
        if name == "bottom" or (name == "bottom_length" and person["bottom"] == "trousers"):
            return False  # the garment's name gives these away
        chance = 0.7 if value in ("no", OTHER) else omitted / 2 if name.endswith("colour") else omitted
        return generator.random() < chance

    return {name: value for name, value in person.items() if not is_omitted(name, value)}


def _sentence(stated: Person, generator: random.Random | None, *, invents: bool = False) -> str:
    """Words these attributes. Without a generator, it takes the first of all wordings, and shuffles nothing."""
    choose: Choose = generator.choice if generator else itemgetter(0)

    def invented(words: Sequence[str]) -> str:
        return choose(words) if invents else ""

    def garment(colour: str | None, names: Sequence[str]) -> str:
        return _joined(invented(INVENTED_SHADES), _reworded(choose, colour or ""), choose(names))

    person = _joined(choose(AGES[stated.get("age")]), choose(PEOPLE[stated.get("gender")]))
    top = garment(stated.get("top_colour"), TOPS[stated.get("sleeves")])
    bottom = garment(stated.get("bottom_colour"), BOTTOMS[stated["bottom"], stated.get("bottom_length")])
    clothes = [a_or_an(top), a_or_an(bottom) if stated["bottom"] == "dress" else bottom]
    hair = [_joined(stated.get("hair", ""), invented(INVENTED_COLOURS), "hair")] if "hair" in stated or invents else []
    things = [
        a_or_an(_joined(invented(INVENTED_COLOURS), choose(names))) if stated[name] == "yes" else f"no {choose(names)}"
        for name, names in THINGS.items()
        if name in stated
    ]
    if invents:
        clothes.append(_joined(*choose(ASIDES).format(invented(INVENTED_COLOURS)).split()))
    if generator:
        generator.shuffle(things)
        if generator.random() < 0.2:
            generator.shuffle(clothes)
    pronouns = PRONOUNS[stated["gender"]] if invents and "gender" in stated and "age" not in stated else {}
    return choose(PATTERNS + 2 * PRONOUN_PATTERNS if pronouns else PATTERNS).format(
        **pronouns,
        person=person,
        a_person=a_or_an(person),
        clothes=_listed(clothes),
        with_hair=_listed(hair, " with {}"),
        and_has_things=_listed(things, ", and has {}"),
        with_details=_listed(hair + things, ", with {}"),
        they_have_details=_listed(hair + things, " They have {}."),
        everything=", ".join(clothes + hair + things),
    )


def caption_from(seen: Mapping[str, Seen], generator: random.Random) -> str:
    """Draws one caption from what a model has seen of each part. It is "" if too little is known of the clothes."""

    def item(*words: str) -> str:
        text = _reworded(generator.choice, *words)
        return text if words[-1] in WITHOUT_ARTICLE else a_or_an(text)

    def is_mentioned(part: Seen) -> bool:
        return any(part) and generator.random() >= LEFT_OUT

    top, bottom, shoes, hair, bag = (seen[part] for part in ("top", "bottom", "shoes", "hair", "bag"))
    clothes = [item(top.colour, seen["pattern"].kind, top.kind or "top")] if any(top) else []
    if top.kind != "dress" and any(bottom):
        clothes.append(item(bottom.colour, bottom.kind or "bottoms"))
    if not clothes:
        return ""
    if generator.random() < LEFT_OUT:
        clothes.reverse()
    if shoes.colour and is_mentioned(shoes):
        clothes.append(item(shoes.colour, shoes.kind or "shoes"))
    things = [item(hair.kind, hair.colour, "hair")] if is_mentioned(hair) else []
    things += [item(bag.colour, bag.kind or "bag")] if is_mentioned(bag) else []
    generator.shuffle(things)
    pattern = generator.choice(CAPTION_PATTERNS)[0 if things else 1]
    text = pattern.format(who=generator.choice(SUBJECTS), clothes=_listed(clothes), things=_listed(things))
    return text[0].upper() + text[1:]


def _reworded(choose: Choose, *words: str) -> str:
    """Joins the words that are not empty, and chooses a synonym for each."""
    return " ".join(choose(SYNONYMS.get(word, (word,))) for word in words if word)


def _joined(*words: str) -> str:
    return " ".join(filter(None, words))


def a_or_an(words: str) -> str:
    """Puts "a" or "an" before the words."""
    return f"{'an' if words[0] in 'aeiou' else 'a'} {words}"


def _listed(items: Sequence[str], frame: str = "{}") -> str:
    """Lists the items as "x, y and z" within `frame`, or gives nothing at all if there are none."""
    return frame.format(" and ".join(filter(None, [", ".join(items[:-1]), items[-1]]))) if items else ""
