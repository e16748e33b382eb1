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
    r"\b(sorry|as an ai|unanswerable|i (can ?not|can['\u2019]t|am unable|don['\u2019]t)|unable to|not possible to"
    r"|there (is|are) no (person|people|one))\b",
    re.IGNORECASE,
)
VISIBLE = re.compile(
    r"\b(wear|wore|dress|cloth|outfit|carr[yi]|hold|hair|bald|t-?shirt|shirt|top|blouse|sweat|hood|jacket|coat|suit|vest"
    r"|trousers|pants|jeans|shorts|skirt|leggings|shoe|sneaker|boot|sandal|bag|backpack|handbag|hat|cap)",
    re.IGNORECASE,
)


def tidy(answer: str) -> str:
    """One line, without a chat's preamble and markup, and without a last sentence that was cut short."""
    text = " ".join(re.sub(r"[*#`]|^\s*(-|\d+\.)\s", " ", answer, flags=re.MULTILINE).split())
    text = PREAMBLE.sub("", text).strip("\"' ").lstrip("=+-@ ")
    if whole := re.match(r".*[.!?](?=\s|$)", text):
        text = whole[0]
    return text[:1].upper() + text[1:]


def is_caption(text: str) -> bool:
    """False for an answer that is too short or long, repeats itself, declines, or says nothing of anyone's looks."""
    words = re.findall(r"\w+", text.lower())
    triples = list(zip(words, words[1:], words[2:], strict=False))
    repeats_itself = len(set(triples)) < 0.7 * len(triples) or len(set(words)) < 3
    is_template = re.search(r"\[.*\]|<.*>|\?$", text)  # the prompt's own pattern, or a question
    is_sound = LEAST_WORDS <= len(words) <= MOST_WORDS and not (repeats_itself or is_template or REFUSAL.search(text))
    return is_sound and bool(VISIBLE.search(text))


def usable(answers: Iterable[str]) -> list[str]:
    """The distinct captions among these answers."""
    return list({text.lower(): text for text in map(tidy, answers) if is_caption(text)}.values())
