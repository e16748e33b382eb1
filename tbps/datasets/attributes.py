"""A person's attributes, as Market-1501 labels them, and the sentences that state them."""

import random
from collections.abc import Callable, Mapping, Sequence

OTHER = "other"  # a garment that has none of the labelled colours
# Market-1501's 27 labels, with each garment's yes-or-no colours joined into one attribute.
ATTRIBUTES = {
    "gender": ("male", "female"),
    "age": ("young", "teenager", "adult", "old"),
    "hair": ("short", "long"),
    "sleeves": ("long", "short"),
    "top_colour": ("black", "white", "red", "purple", "yellow", "gray", "blue", "green", OTHER),
    "bottom": ("dress", "trousers"),
    "bottom_length": ("long", "short"),
    "bottom_colour": ("black", "white", "pink", "purple", "yellow", "gray", "blue", "green", "brown", OTHER),
    "hat": ("no", "yes"),
    "backpack": ("no", "yes"),
    "bag": ("no", "yes"),
    "handbag": ("no", "yes"),
}
UNSTATED = -1

Person = Mapping[str, str]  # a value for each attribute, or for just those that a sentence states
Choose = Callable[[Sequence[str]], str]

# The first entry of each list makes the fixed sentence. None stands for an attribute that is left out.
GENDERS = {
    "male": ("man", "man", "guy", "male", "boy"),
    "female": ("woman", "woman", "lady", "female", "girl"),
    None: ("person", "pedestrian"),
}
AGES = {
    "young": ("school-age", "little"),
    "teenager": ("young", "young", "teenage"),
    "adult": ("adult", "middle-aged"),
    "old": ("old", "elderly"),
    None: ("",),
}
TOPS = {
    "long": ("long-sleeved top", "long sleeve shirt", "shirt with long sleeves", "jacket", "sweater", "coat", "hoodie"),
    "short": ("short-sleeved top", "short sleeve shirt", "shirt with short sleeves", "t-shirt", "t shirt", "tee"),
    None: ("top", "shirt"),
}
BOTTOMS = {
    ("trousers", "long"): ("long trousers", "trousers", "pants", "long pants", "jeans"),
    ("trousers", "short"): ("shorts", "shorts", "short pants"),
    ("dress", "long"): ("long skirt", "long dress"),
    ("dress", "short"): ("short skirt", "short dress"),
    ("dress", None): ("skirt", "dress"),
}
THINGS = {
    "backpack": ("backpack", "backpack", "rucksack"),
    "bag": ("shoulder bag", "bag", "messenger bag"),
    "handbag": ("handbag", "handbag", "purse"),
    "hat": ("hat", "cap"),
}
COLOURS = {"gray": ("gray", "grey"), OTHER: ("multicolored", "colorful")}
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
SHADES = ("", "", "", "dark", "light", "pale", "bright", "plain", "loose")
PARTIAL_SHARE = 0.75  # of the training sentences


def numbered(person: Person) -> list[int]:
    """Each attribute's value as its place in `ATTRIBUTES`, or `UNSTATED`."""
    return [values.index(person[name]) if name in person else UNSTATED for name, values in ATTRIBUTES.items()]


def fixed_sentence(person: Person) -> str:
    """The query for a category. It states every attribute, always in the same words."""
    return _sentence(person, lambda words: words[0])


def training_sentence(person: Person, generator: random.Random) -> str:
    """One of many wordings that are true of this person. Most leave something out."""
    return _sentence(_some_of(person, generator), generator.choice, generator)


def invented_sentence(generator: random.Random) -> tuple[str, Person]:
    """A sentence about nobody in particular, and the attributes that it states.

    No picture has to fit it, so it can also mention what the labels do not know, such as the colour of a bag.
    """
    stated = _some_of({name: generator.choice(values) for name, values in ATTRIBUTES.items()}, generator)
    return _sentence(stated, generator.choice, generator, invents=generator.random() < 0.5), stated


def _some_of(person: Person, generator: random.Random) -> Person:
    if generator.random() >= PARTIAL_SHARE:
        return person
    omitted = generator.uniform(0, 0.5)

    def is_omitted(name: str, value: str) -> bool:
        if name == "bottom" or (name == "bottom_length" and person["bottom"] == "trousers"):
            return False  # the garment's name gives these away
        chance = 0.7 if value in ("no", OTHER) else omitted / 2 if name.endswith("colour") else omitted
        return generator.random() < chance

    return {name: value for name, value in person.items() if not is_omitted(name, value)}


def _sentence(stated: Person, choose: Choose, order: random.Random | None = None, *, invents: bool = False) -> str:
    """`order` shuffles the phrases."""

    def invented_colour() -> str:
        return choose(("", *ATTRIBUTES["bottom_colour"][:-1], "red", "dark")) if invents else ""

    def garment(colour: str | None, names: Sequence[str]) -> str:
        shade = choose(SHADES) if invents else ""
        return _joined(shade, choose(COLOURS.get(colour, (colour,))) if colour else "", choose(names))

    person = _joined(choose(AGES[stated.get("age")]), choose(GENDERS[stated.get("gender")]))
    top = garment(stated.get("top_colour"), TOPS[stated.get("sleeves")])
    bottom = garment(stated.get("bottom_colour"), BOTTOMS[stated["bottom"], stated.get("bottom_length")])
    clothes = [_a(top), _a(bottom) if stated["bottom"] == "dress" else bottom]
    has_hair = "hair" in stated or invents
    hair = [_joined(stated.get("hair", ""), invented_colour(), "hair")] if has_hair else []
    things = [
        _a(_joined(invented_colour(), choose(names))) if stated[name] == "yes" else f"no {choose(names)}"
        for name, names in THINGS.items()
        if name in stated
    ]
    if invents:
        clothes.append(_joined(*choose(ASIDES).format(invented_colour()).split()))
    if order:
        order.shuffle(things)
        if order.random() < 0.2:
            order.shuffle(clothes)
    pronouns = PRONOUNS[stated["gender"]] if invents and "gender" in stated and "age" not in stated else {}
    return choose(PATTERNS + 2 * PRONOUN_PATTERNS if pronouns else PATTERNS).format(
        **pronouns,
        person=person,
        a_person=_a(person),
        clothes=_listed(clothes),
        with_hair=_listed(hair, " with {}"),
        and_has_things=_listed(things, ", and has {}"),
        with_details=_listed(hair + things, ", with {}"),
        they_have_details=_listed(hair + things, " They have {}."),
        everything=", ".join(clothes + hair + things),
    )


def _joined(*words: str) -> str:
    return " ".join(filter(None, words))


def _a(words: str) -> str:
    return f"{'an' if words[0] in 'aeiou' else 'a'} {words}"


def _listed(items: Sequence[str], frame: str = "{}") -> str:
    """The items as "x, y and z" within `frame`, or nothing at all if there are none."""
    return frame.format(" and ".join(filter(None, [", ".join(items[:-1]), items[-1]]))) if items else ""
