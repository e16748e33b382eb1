"""Words a person's attributes in many ways, since varied captions teach more than one pattern does."""

import random
from collections.abc import Mapping
from typing import NamedTuple

WORDINGS = {
    "t-shirt": ("t-shirt", "tee", "short-sleeved top"),
    "tank top": ("tank top", "sleeveless top"),
    "pants": ("pants", "trousers"),
    "shoes": ("shoes", "sneakers"),
    "backpack": ("backpack", "backpack", "rucksack"),
    "handbag": ("handbag", "purse"),
    "plaid": ("plaid", "checked"),
    "gray": ("gray", "grey"),
    "dark": ("dark", "black"),
}
PLURALS = ("pants", "jeans", "shorts", "shoes", "sandals")
SUBJECTS = ("a person", "the person", "this person", "someone", "a pedestrian")
# Each has a form for someone with things to mention besides their clothes, and one for someone without.
PATTERNS = (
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
    """One part of a person. Whatever the model is not sure of is ""."""

    kind: str = ""
    colour: str = ""


def compose(seen: Mapping[str, Seen], generator: random.Random) -> str:
    """One caption, or "" if too little is known of the clothes."""

    def words(*parts: str) -> str:
        return " ".join(generator.choice(WORDINGS.get(part, (part,))) for part in parts if part)

    def item(*parts: str) -> str:
        text = words(*parts)
        return text if parts[-1] in PLURALS else f"{'an' if text[0] in 'aeiou' else 'a'} {text}"

    def mentions(part: str) -> bool:
        return any(seen[part]) and generator.random() >= LEFT_OUT

    top, bottom, shoes, hair, bag = (seen[part] for part in ("top", "bottom", "shoes", "hair", "bag"))
    clothes = [item(top.colour, seen["pattern"].kind, top.kind or "top")] if any(top) else []
    if top.kind != "dress" and any(bottom):
        clothes.append(item(bottom.colour, bottom.kind) if bottom.kind else words(bottom.colour, "bottoms"))
    if not clothes:
        return ""
    if generator.random() < LEFT_OUT:
        clothes.reverse()
    if shoes.colour and mentions("shoes"):
        clothes.append(item(shoes.colour, shoes.kind or "shoes"))
    things = [words(hair.kind, hair.colour, "hair")] if mentions("hair") else []
    things += [item(bag.colour, bag.kind or "bag")] if mentions("bag") else []
    generator.shuffle(things)
    pattern = generator.choice(PATTERNS)[0 if things else 1]
    text = pattern.format(who=generator.choice(SUBJECTS), clothes=_listed(clothes), things=_listed(things))
    return text[0].upper() + text[1:]


def _listed(items: list[str]) -> str:
    return f"{', '.join(items[:-1])} and {items[-1]}" if len(items) > 1 else "".join(items)
