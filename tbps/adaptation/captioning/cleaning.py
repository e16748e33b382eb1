"""Tidies a generated answer, and tells a caption from an answer that is none."""

import re
from collections.abc import Iterable

LEAST_WORDS, MOST_WORDS = 4, 80
PREAMBLE = re.compile(
    r"^((assistant|answer|caption|description)\s*:|(in )?(the|this) (image|picture|photo)"
    r"( shows| depicts| features| is of|,)( there is| we can see| i can see)?)\s*",
    re.IGNORECASE,
)
REFUSAL = re.compile(
    r"\b(sorry|as an ai|unanswerable|can ?not|can['\u2019]t|unable to|i don['\u2019]t|unclear|indiscernible"
    r"|(not|\w+n['\u2019]t) (\w+ )?(possible|visible|clear|discernible|shown|enough)|(difficult|hard|impossible) to"
    r"|too (blurr\w+|dark|small|low|pixel\w+|grainy|far)|no (\w+ )+(is|are) visible"
    r"|there (is|are) no (person|people|one))\b",
    re.IGNORECASE,
)
# No whole answer ends in one of these.
UNFINISHED = re.compile(
    r"(,|\b(an?|the|and|or|but|with|in|of|over|his|her|their|is|are|has|wears|wearing|carries|carrying|holding"
    r"|dark|light|long|short))$",
    re.IGNORECASE,
)
VISIBLE = re.compile(
    r"\b(wear|wore|dress|cloth|outfit|carr[yi]|hold|hair|bald|t-?shirt|shirt|top|blouse|sweat|hood|jacket|coat|suit|vest"
    r"|trousers|pants|jeans|shorts|skirt|leggings|shoe|sneaker|boot|sandal|bag|backpack|handbag|hat|cap)",
    re.IGNORECASE,
)


def whole_part(text: str) -> str:
    """A text that was cut off, up to the end of its last whole sentence, or else of its last whole phrase."""
    if sentences := re.match(r".*[.!?](?=\s|$)", text, re.DOTALL):
        return sentences[0]
    phrases = re.match(r"(.*[^,\s]),?(,| and | with |\n)", text, re.DOTALL)
    return f"{phrases[1]}." if phrases else ""


def tidy(answer: str) -> str:
    """One line, without a chat's preamble and markup, and without the parts that decline or were cut short."""
    text = " ".join(re.sub(r"[*#`]|^\s*(-|\d+\.)\s", " ", answer, flags=re.MULTILINE).split())
    text = PREAMBLE.sub("", text).strip("\"' ").lstrip("=+-@ ")
    if UNFINISHED.search(text) or re.search(r"[.!?]\s", text):
        text = whole_part(text)
    return " ".join(filter(None, map(_describing_part, re.split(r"(?<=[.!?])\s", text))))


def _describing_part(sentence: str) -> str:
    clauses = re.split(r"(?:[,;]? (?:but|although|though|however,?)|;) ", sentence)
    if REFUSAL.search(sentence):
        kept = [clause.rstrip(".") for clause in clauses if VISIBLE.search(clause) and not REFUSAL.search(clause)]
        sentence = f"{'; '.join(kept)}." if kept else ""
    return sentence[:1].upper() + sentence[1:]


def is_caption(text: str) -> bool:
    """False for an answer that is too short or long, repeats itself, or says nothing of anyone's looks."""
    words = re.findall(r"\w+", text.lower())
    triples = list(zip(words, words[1:], words[2:], strict=False))
    repeats_itself = len(set(triples)) < 0.7 * len(triples) or len(set(words)) < 3
    is_template = re.search(r"\[.*\]|<.*>|\?$", text)  # the prompt's own pattern, or a question
    is_sound = LEAST_WORDS <= len(words) <= MOST_WORDS and not (repeats_itself or is_template)
    return is_sound and bool(VISIBLE.search(text))


def usable(answers: Iterable[str]) -> list[str]:
    """The distinct captions among these answers."""
    return list({text.lower(): text for text in map(tidy, answers) if is_caption(text)}.values())
