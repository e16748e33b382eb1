"""The words for clothes, colours and people that the search knows. The model itself reads every other word."""

import re
from typing import NamedTuple


def word_set(text: str) -> frozenset[str]:
    """The words of a text that has spaces between them."""
    return frozenset(text.split())


def _each(words: str, meaning: str) -> dict[str, str]:
    return dict.fromkeys(words.split(), meaning)


BASIC_COLOURS = ("black", "white", "gray", "red", "pink", "orange", "yellow", "green", "blue", "purple", "brown")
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
GENDERS = _each("man male boy guy gentleman", "man") | _each("woman female girl lady", "woman")

ARTICLES = word_set("a an the any some his her their")
BE = word_set("is are was were be being been he's she's who's that's it's they're")
WEARING = word_set(
    "wear wears wearing wore worn carry carries carrying carried hold holds holding held has have having had dressed "
    "with in"
)

QUOTATION, WORD, SIGN = r"""(?<=\s)(?:"[^"]*"|'[^']*'(?!\w))""", r"[wW]/[oO]\b|\w+(?:'\w+)?", r"(?<!\w)-|[^\w\s-]|\n"


class Word(NamedTuple):
    """A word or a sign, in lower case, and its place in the sentence."""

    text: str
    start: int
    end: int


def words_of(sentence: str) -> list[Word]:
    """Hyphens within words are dropped, so that "short-sleeved" is "short sleeved". A quotation is one word."""
    sentence = sentence.translate(str.maketrans("\u2019\u2018\u201c\u201d", "''\"\""))
    found = re.finditer(f"{QUOTATION}|{WORD}|{SIGN}", sentence)
    return [Word(one.group().lower(), *one.span()) for one in found]


def words_with_letters(text: str) -> list[str]:
    """In lower case. These are what a model may or may not know."""
    return [word for word in re.findall(r"\w+", text.lower()) if any(map(str.isalpha, word))]
