"""Takes the negations out of a sentence. A model that reads "no backpack" finds backpacks.

There are two rules: only what can be seen on a person is ruled out, and whatever is not understood is reported.
Each word gets a tag of one letter, so the grammar is a regular expression whose positions are the words' numbers.
"""

import re
from difflib import get_close_matches
from itertools import pairwise
from typing import NamedTuple

from tbps.datasets import words as vocabulary
from tbps.datasets.words import ADJECTIVES, BASIC_COLOURS, CARRIED, COLOURS, GENDERS, NOUNS, word_set, words_of

SHORTHAND = (
    "blk=black, wht=white, gry=gray, grn=green, brn=brown, blu=blue, ylw=yellow, pnk=pink, dk=dark, lt=light, "
    "jkt=jacket, t -shirt=t-shirt, n/a=unknown, w/o=without, w/out=without, bareheaded=no hat, other than=except, "
    "rather than=not, instead of=not, anything but=not, anyone but=not"
)
# After "except", these always say whom or what to leave out: "except those with a bag", "a top other than red".
EXCLUDED = rf"(?:for )?(?:the one|those|with)|(?:dark |light )?(?:{'|'.join(COLOURS)}) *(?:[,.;]|$|or\b|with\b)"
# These put other wordings into the words that the grammar knows.
REWORDINGS = {rf"\b{short}\b": word for short, word in (pair.split("=") for pair in SHORTHAND.split(", "))} | {
    r"\bw/": "with ",
    r"(^|[.;] *)nor\b": r"\1not",
    r"\b(hat|cap|bag|backpack|beard)[- ]?less\b": r"no \1",
    r"\b(?:(no)thing|anything) on \w+ head\b": r"\1 hat",
    r"\b(?:(no)thing|anything) on \w+ back\b": r"\1 backpack",
    r"\b(?:(no)thing|anything) in \w+ hands\b": r"\1 bag",
    r"\b(carr\w+|hold\w*) (?:(no)thing|anything)\b(?! in| on| but| else)": r"\1 \2 bag or backpack",
    r"([:=][^:=,;.\n]*?\w) +(?=(?:shoulder |long |short )?\w+ ?[:=])": r"\1, ",  # between the fields of a form
    r" ?[:=] *(?:yes|y|true)\b": "",
    r" ?[:=] *(?:n|false)\b": ": no",
    # An exception to a negation is wanted, as in "no luggage except a backpack".
    r"(\b(?:no|not|without|\w+n['\u2019]t)\b(?: \w+ing)?(?:(?!\b(?:and|any|every|but\b|in\b|wear))[^.,;])*?),? except"
    rf"(?! (?:{EXCLUDED}))(?: for)?\b": r"\1, with",
    # An exception to a colour is wanted, as in "all in black, except for his shoes".
    rf"(\b(?:{'|'.join(COLOURS | vocabulary.SHADES)})\b(?:(?!any|every)[^.])*?)\bexcept(?! (?:{EXCLUDED}))(?: for)?\b"
    r"(?! (?:for )?(?:an? )?(?:bag|backpack|hat))": r"\1with",
}
GARMENT = rf"(?:(?:{'|'.join(ADJECTIVES)}) )+(?:{'|'.join(NOUNS)})\b"
MINUS = re.compile(rf'(?<![^\s,;(])-(?:["“] *(\w[^"”]*)["”]|({GARMENT}|[^\W\d][^\s,;.)]*))', re.IGNORECASE)
OTHER_SCRIPT = r"[^\W\0-\u024f][^\sa-z,;.]*(?: [^\W\0-\u024f][^\sa-z,;.]*)*"
NOT_A_NEGATION = r"no (\. )?\d|no doubt|not (only|just)|nothing but"
SEVERAL_PEOPLE = r"\b(?:two|three|four|[234]|several|group of) (?:\w+ )?(?:people|persons|men|women|boys|girls|guys)\b"

VISIBLE = word_set(
    "hood collar belt watch logo print pattern stripe pocket button zip zipper strap lanyard badge necklace jewelry "
    "jewellery earring bracelet headphone earphone headband headscarf hijab veil turban headwear headgear eyeglasses "
    "goggles moustache mustache tattoo ponytail braid bang fringe suit uniform apron gown robe tights stocking "
    "shoe boot glove footwear pack luggage briefcase box bottle cup book camera cane stick crutch wheelchair stroller "
    "pram trolley cart bicycle bike scooter skateboard dog child baby clothes clothing striped plaid denim bald blonde"
)
WORDS_BY_TAG = {
    "n": word_set("no none"),
    "N": word_set("not never nothing non cannot isnt arent wasnt werent doesnt dont didnt hasnt havent hadnt cant"),
    "m": word_set("without neither lacks lacking except excluding minus")
    | word_set("ohne kein keine keinen nicht sans pas sin sem senza zonder geen niet bez utan uden uten tanpa không"),
    "D": word_set("sure certain know known tell remember recall idea say unknown unsure uncertain unclear if whether"),
    "K": ADJECTIVES,
    "C": {word for word, kind in NOUNS.items() if kind in CARRIED},
    "T": NOUNS.keys() | GENDERS.keys() | VISIBLE | {f"{word}s" for word in VISIBLE},
    "W": word_set("with in has have having had got dressed for riding pushing pulling using currently actually"),
    "Y": vocabulary.WEARING,  # what is worn or carried can be seen, whatever its name
    "B": vocabulary.BE | word_set("do does did can could appear appears seem seems to think even really also longer"),
    "i": word_set("he she they it i i'm you we there who that which"),
    "e": word_set("one someone anyone person those kind sort type sign of single"),
    "V": {"see"},
    "v": word_set("visible seen present either"),
    "a": word_set("a an any some"),
    "s": word_set("the his her their"),
    "p": word_set("on over across around at from"),
    "b": word_set("head back hand hands shoulder shoulders face arm arms neck feet chest him them"),
    "x": word_set("while though by near as much anything walks walking stands standing runs running sits sitting"),
    "o": {"or", "nor", "/"},
    "&": {"and"},
    "+": {"but"},
    ",": {","},
    ":": {":", "="},
    "-": {"-", "?"},
}  # A word gets its first tag here. Any other word is `w`, and any other sign is a full stop.

LINKS = "(?:[BWYi]|V(?!s)|[as]?e)*"  # "appear to be wearing", "the one with", "any kind of"
THING = "[as]?(?:K+(?:&K+)?)?[wbv]{0,2}[CT]|[as]?K+e?(?![Kw])|(?<=Y)a?K*w{1,2}"  # "a red safety vest", "a red one"
# Commas only belong to a list that ends with "or", and that has only colours, garments or carried things.
MIDDLE = "(?<=aK)(?:,K)+|(?<=K)(?:,K)+(?=,?oK+[,.])|(?:,a?C|(?<=T),a?T|,a?T(?=,?oa?C))*"
LISTED = f"(?:{THING})(?:(?:{MIDDLE}),?o{LINKS}(?:{THING}))*"
WHERE = "(?:[pW]s?b|p(?=[,.]))?(?:B*v)?"  # "on his head", "is visible"
NEGATION = re.compile(
    rf"""(?:[&+]?[iBWY]*|a(?=N))(?:
      (?P<label>(?<!:)[Kb]?[CT])(?:[:-]?n(?=[,.])|(?<=C):n(?![CT]))  # "hat: no"
    | a?(?<![sKw])(?P<subject>C)[:-]?B*NB*v(?![wb])  # "a backpack is not visible"
    | [Kb]?(?:[CT][:-]?N?D|w:[Dn])(?=[,.])  # "hat: unknown"
    | (?:[Nn][Bw]?D|DD|N[BWY]*[nm])[^,.+]*  # "not sure if he had a hat", "not without a hat"
    | (?<=b)NY(?=s)  # "the hand not holding the phone" is about a hand, and there is a phone
    | (?:(?P<no>n)|m|N(?![wv])){LINKS}(?P<things>{LISTED}(?(no)|(?:&a?C)*)){WHERE}
    | [Nnm]{LINKS}(?:wa[Kw]*[CT]|V?[as]?K*[wvb]?(?:[aspe]*[wvb](?![CT]))?)  # the rest: "not quite visible"
    )""",
    re.VERBOSE,
)


class Understood(NamedTuple):
    """How a sentence was read."""

    wanted: str  # the sentence without its negations and its shorthand
    unwanted: tuple[str, ...] = ()  # what they rule out, such as "a backpack"
    left_out: tuple[str, ...] = ()  # the negations that were not understood
    unread: tuple[str, ...] = ()  # the parts of `wanted` that were not understood. The model still gets them

    def __str__(self) -> str:
        parts = [self.wanted.rstrip(". "), *(f"NOT {phrase}" for phrase in self.unwanted)]
        return "; ".join([*parts, *(f"IGNORED {phrase}" for phrase in self.left_out)])

    def warnings(self) -> list[str]:
        """Says which parts were not understood."""
        hint = "It reads English, about one person. In any language, a minus rules a word out, as in -backpack."
        return [f'The search did not understand "{part}". {hint}' for part in (*self.left_out, *self.unread)]


def understand(sentence: str) -> Understood:
    """Splits a sentence into what it asks for and what it rules out."""
    text = sentence
    for wording, plain in REWORDINGS.items():
        text = re.sub(wording, plain, text, flags=re.IGNORECASE)
    unwanted = [quoted or word for quoted, word in MINUS.findall(text)]
    text = MINUS.sub(",", text)
    words = words_of(text)
    tags = _tags(text)

    def typed(first: int, end: int) -> str:
        return text[words[first].start : words[end - 1].end] if end > first else ""

    kept, left_out = [], []
    done = 0
    for found in NEGATION.finditer(tags):
        kept.append(typed(done, found.start()))
        done = found.end()
        if not (group := next((name for name in ("label", "subject", "things") if found[name]), None)):
            left_out.append(typed(found.start() + found[0].startswith(("&", "+")), done))
            continue
        for thing in re.compile(THING).finditer(tags, *found.span(group)):
            phrase = typed(*thing.span())
            if thing[0].endswith(("K", "e")):  # a colour takes the nearest garment, unless it is "not dressed in red"
                around = [] if re.search("[Nnm].*[WY]", found[0]) else [*reversed(words[:done]), *words[done:][:2]]
                nouns = [word.text for word in [*words[thing.end() : done], *around]]
                phrase = f"{phrase.removesuffix(' one')} {next((one for one in nouns if one in NOUNS), 'clothes')}"
            unwanted.append(phrase)
    wanted = _tidied(" ".join([*kept, typed(done, len(words))])) if kept or text != sentence else sentence
    return Understood(wanted, tuple(dict.fromkeys(unwanted)), tuple(left_out), _unread(wanted))


def _tags(text: str) -> str:
    """Gives the tag of each word, and a last full stop."""
    words = [word.text for word in words_of(text)]
    tags = ""
    for place, (word, following) in enumerate(pairwise([*words, "."])):
        tag = next((tag for tag, own in WORDS_BY_TAG.items() if word in own), "w" if re.search(r"\w", word) else ".")
        is_compound = following in NOUNS and (word in ("sleeve", "sleeved") or NOUNS.get(word) == NOUNS[following])
        if is_compound or re.match(NOT_A_NEGATION, " ".join(words[place : place + 3])):
            tag = "w"  # as in "polo shirt" and "a no. 7 shirt"
        tags += "N" if word.endswith("n't") else tag
    return f"{tags}."


def _unread(wanted: str) -> tuple[str, ...]:
    """Finds another language, several people, and a misspelt colour before a garment."""
    tags = _tags(wanted)
    if re.fullmatch("w{4,}", re.sub("[,.:-]", "", tags)):
        return (wanted,)
    found = re.findall(f"{OTHER_SCRIPT}|{SEVERAL_PEOPLE}", wanted, re.IGNORECASE)
    words = words_of(wanted)
    unknown = [words[pair.start()].text for pair in re.finditer("w[CT]", tags)]
    found += [word for word in unknown if get_close_matches(word, BASIC_COLOURS, cutoff=0.75)]
    return tuple(dict.fromkeys(found))


def _tidied(text: str) -> str:
    """Removes the signs and the "and" that joined what has been taken out."""
    text = re.sub(r"\([\s,]*\)", "", text)
    text = re.sub(r"[\s,;]*([,;.])(?:\s*[,;.])*(?=\s|$)", r"\1", " ".join(text.split()))
    text = re.sub(r"(?i)^(?:[\s,;.]|and\b|but\b)+", "", text).rstrip(" ,;-")
    return text if re.search("[^iBWYas&+,.:-]", _tags(text)) else "a person"
