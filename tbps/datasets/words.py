"""The one vocabulary of a person's attributes: their values, and the words for them. The model reads all other words.

`sentences` writes with it, and `claims` reads with it.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple

# The attributes.

BASIC_COLOURS = ("black", "white", "gray", "red", "pink", "orange", "yellow", "green", "blue", "purple", "brown")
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


def numbered(person: Person) -> list[int]:
    """Gives each attribute's value as its place in `ATTRIBUTES`, or as `UNSTATED`."""
    return [values.index(person[name]) if name in person else UNSTATED for name, values in ATTRIBUTES.items()]


class Part(NamedTuple):
    """One part of a person, as a captioner asks a model about it: with a phrase for each kind in each colour."""

    phrase: str
    kinds: tuple[str, ...]
    colours: tuple[str, ...] = ("",)
    otherwise: tuple[str, ...] = ()  # phrases that say that there is none
    is_low: bool = False  # its colour is judged in the lower half of the image, or the model would repeat the top's


PARTS = {
    "top": Part(
        "a person wearing a {colour} {kind}", ("t-shirt", "shirt", "jacket", "tank top", "dress"), BASIC_COLOURS
    ),
    "pattern": Part("a person wearing a {kind} top", ("striped", "plaid", "printed"), otherwise=("a plain top",)),
    "bottom": Part(
        "a person wearing {colour} {kind}", ("pants", "jeans", "shorts", "skirt"), BASIC_COLOURS, is_low=True
    ),
    "shoes": Part(
        "a person wearing {colour} {kind}",
        ("shoes", "sandals"),
        ("black", "white", "gray", "brown", "red", "blue"),
        is_low=True,
    ),
    "hair": Part("a person with {kind} {colour} hair", ("short", "long"), ("dark", "blond", "gray")),
    "bag": Part(
        "a person carrying a {colour} {kind}",
        ("backpack", "shoulder bag", "handbag"),
        ("black", "white", "red", "blue", "brown"),
        otherwise=("empty hands", "arms at their sides"),
    ),
}


# The words that are written for them. Seeded captions are drawn from these lists, and are part of a data set's
# fingerprint, so any change here keeps earlier runs from resuming.
# The first entry of each list makes the fixed sentence. None stands for an attribute that is left out.

PEOPLE = {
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
SYNONYMS = {
    "gray": ("gray", "grey"),
    "dark": ("dark", "black"),
    OTHER: ("multicolored", "colorful"),
    "plaid": ("plaid", "checked"),
    "t-shirt": ("t-shirt", "tee", "short-sleeved top"),
    "tank top": ("tank top", "sleeveless top"),
    "pants": ("pants", "trousers"),
    "shoes": ("shoes", "sneakers"),
    "backpack": THINGS["backpack"],
    "handbag": ("handbag", "purse"),
}
WITHOUT_ARTICLE = ("pants", "jeans", "shorts", "bottoms", "shoes", "sandals", "hair")


# The words that are understood.


def word_set(text: str) -> frozenset[str]:
    """Makes a set of the words that a text lists with spaces between them."""
    return frozenset(text.split())


def _each(words: str, meaning: str) -> dict[str, str]:
    return dict.fromkeys(words.split(), meaning)


# Each word's basic colours, the nearest first.
COLOURS: dict[str, tuple[str, ...]] = {colour: (colour,) for colour in BASIC_COLOURS} | {
    word: tuple(basic.split())
    for words, basic in {
        "grey silver": "gray",
        "charcoal": "gray black",
        "navy": "blue black",
        "teal turquoise cyan aqua": "blue green",
        "mint lime": "green yellow white",
        "olive": "green brown gray",
        "beige khaki tan": "brown white gray yellow",
        "cream ivory": "white yellow",
        "maroon burgundy crimson": "red purple brown",
        "violet lilac lavender": "purple pink",
        "magenta fuchsia": "pink purple red",
        "peach coral salmon": "pink orange",
        "gold mustard": "yellow brown",
    }.items()
    for word in words.split()
}
SHADES = {"dark": ("black",), "deep": ("black",), "light": ("white",), "pale": ("white",), "bright": ()}
LENGTHS = word_set("long short")
ADJECTIVES = LENGTHS | COLOURS.keys() | SHADES.keys()

KINDS_OF_TROUSERS = word_set("jeans leggings slacks chinos joggers sweatpants")
# What each noun names.
NOUNS = (
    _each("top shirt tshirt tee blouse polo jacket coat raincoat parka blazer cardigan sweater jumper", "top")
    | _each("pullover hoodie sweatshirt jersey vest tunic", "top")
    | dict.fromkeys(["trousers", "pants", *KINDS_OF_TROUSERS], "trousers")
    | {"shorts": "shorts", "skirt": "skirt", "miniskirt": "skirt", "dress": "dress", "bottoms": "bottoms"}
    | _each("backpack backpacks rucksack knapsack schoolbag", "backpack")
    | _each("bag bags handbag purse satchel tote", "bag")
    | _each("hat hats cap beanie", "hat")
    | _each("glasses sunglasses spectacles mask umbrella scarf gloves helmet beard tie suitcase phone", "accessory")
    | _each("shoes sneakers trainers sandals boots heels socks", "shoes")
    | {"hair": "hair", "haired": "hair", "sleeve": "sleeves", "sleeves": "sleeves", "sleeved": "sleeves"}
)
LOWER_GARMENTS = word_set("trousers shorts skirt bottoms")
CARRIED = word_set("backpack bag hat accessory")
GENDERS = dict.fromkeys([*PEOPLE["male"], "gentleman"], "man") | dict.fromkeys(PEOPLE["female"], "woman")

ARTICLES = word_set("a an the any some his her their")
BE = word_set("is are was were be being been he's she's who's that's it's they're")
WEARING = word_set(
    "wear wears wearing wore worn carry carries carrying carried hold holds holding held has have having had dressed "
    "with in"
)

QUOTATION = r"""(?<=\s)(?:"[^"]*"|'[^']*'(?!\w))"""
WORD = r"[wW]/[oO]\b|\w+(?:'\w+)?"
SIGN = r"(?<!\w)-|[^\w\s-]|\n"


class Word(NamedTuple):
    """A word or a sign, in lower case, and its place in the sentence."""

    text: str
    start: int
    end: int


def words_of(sentence: str) -> list[Word]:
    """Splits a sentence into words and signs. "Short-sleeved" is two words, and a quotation is one."""
    sentence = sentence.translate(str.maketrans("\u2019\u2018\u201c\u201d", "''\"\""))
    found = re.finditer(f"{QUOTATION}|{WORD}|{SIGN}", sentence)
    return [Word(one.group().lower(), *one.span()) for one in found]


def words_with_letters(text: str) -> list[str]:
    """Lists the words that a model may or may not know, in lower case: all but numbers and signs."""
    return [word for word in re.findall(r"\w+", text.lower()) if any(map(str.isalpha, word))]
