"""A generated data set: drawn figures, and captions that describe their clothes and bags."""

import itertools
import random
from pathlib import Path
from typing import NamedTuple

from PIL import Image, ImageDraw

from tbps.datasets.sentences import a_or_an
from tbps.utils import PathLike, UserError, limits, makedir, write_json

COLOURS = {
    "red": (205, 40, 40),
    "orange": (240, 140, 30),
    "yellow": (240, 220, 60),
    "green": (45, 150, 70),
    "blue": (45, 85, 205),
    "purple": (130, 60, 170),
    "pink": (245, 160, 195),
    "white": (245, 245, 245),
    "black": (25, 25, 28),
}
HAIR = {"dark": (45, 32, 25), "blond": (225, 195, 120)}
SKIN = [(245, 205, 175), (205, 155, 115), (140, 95, 65)]
BAGS = [("", "")] * 4 + [(kind, colour) for kind in ("backpack", "handbag") for colour in ("red", "blue", "black")]
DEFAULT_IDENTITIES = 300
IMAGES_EACH = 2


class Figure(NamedTuple):
    """How one drawn figure looks."""

    top_colour: str
    bottom_colour: str
    top: str
    bottom: str
    hair: str
    bag: tuple[str, str]


def sample(folder: PathLike, identities: int = DEFAULT_IDENTITIES) -> Path:
    """Draws a data set in CUHK-PEDES's layout, as `tbps sample` does, and returns its folder."""
    folder = Path(folder)
    if (folder / "reid_raw.json").exists() or (folder / "imgs").exists():
        raise UserError(f"{folder} already holds a data set. Choose a new folder.")
    write_sample(folder, identities)
    return folder


def write_sample(folder: Path, identities: int = DEFAULT_IDENTITIES) -> None:
    """Writes CUHK-PEDES's layout: 70% of the identities to train on, and 15% each for val and test."""
    if not 3 <= identities <= limits.SAMPLE_IDENTITIES:
        raise UserError(f"--identities {identities}: give a number from 3 to {limits.SAMPLE_IDENTITIES:,}.")
    generator = random.Random(0)
    outfits = list(itertools.product(COLOURS, COLOURS, ("t-shirt", "jacket"), ("trousers", "shorts", "skirt")))
    generator.shuffle(outfits)
    held_out = max(1, round(0.15 * identities))
    splits = ["train"] * (identities - 2 * held_out) + ["val"] * held_out + ["test"] * held_out
    records = []
    for identity, (split, outfit) in enumerate(zip(splits, itertools.cycle(outfits)), 1):
        person = Figure(*outfit, generator.choice(list(HAIR)), generator.choice(BAGS))
        skin = generator.choice(SKIN)
        for camera in range(IMAGES_EACH):
            path = f"camera_{camera + 1}/{identity:05}.png"
            makedir((folder / "imgs" / path).parent)
            draw_figure(person, skin, generator).save(folder / "imgs" / path)
            captions = _describe(person, generator)
            records.append({"id": identity, "split": split, "file_path": path, "captions": captions})
    write_json(records, folder / "reid_raw.json")


def _describe(person: Figure, generator: random.Random) -> list[str]:
    top = a_or_an(f"{person.top_colour} {person.top}")
    bottom = f"{person.bottom_colour} {person.bottom}"
    bottom = a_or_an(bottom) if person.bottom == "skirt" else bottom
    kind, colour = person.bag
    bag = f"a {colour} {kind}" if kind else "no bag"
    captions = [
        f"A person with {person.hair} hair wears {top} and {bottom}, and carries {bag}.",
        f"Someone in {top} and {bottom}. They have {person.hair} hair and {bag}.",
        f"This pedestrian has {bag}, and is dressed in {bottom} with {top}.",
        f"A person in {top} and {bottom}, with {bag}.",
    ]
    return generator.sample(captions, 2)


def draw_figure(person: Figure, skin: tuple[int, ...], generator: random.Random) -> Image.Image:
    """Draws on a 96 x 256 canvas, with its own place, light and background, then halves it to smooth the edges."""
    light = generator.uniform(0.85, 1.05)
    grey = generator.randint(125, 185)
    image = Image.new("RGB", (96, 256), tuple(grey + generator.randint(-12, 12) for _ in range(3)))
    pen = ImageDraw.Draw(image)
    pen.rectangle((0, generator.randint(170, 225), 96, 256), (grey - 25,) * 3)
    x, y = 48 + generator.randint(-5, 5), generator.randint(4, 14)
    side = generator.choice((-1, 1))

    def box(left: int, top: int, right: int, bottom: int, colour: tuple[int, ...], radius: int = 4) -> None:
        low, high = sorted((x + side * left, x + side * right))
        pen.rounded_rectangle((low, y + top, high, y + bottom), radius, colour)

    top = COLOURS[person.top_colour]
    bottom = COLOURS[person.bottom_colour]
    kind, bag_colour = person.bag
    if kind == "backpack":
        box(10, 44, 42, 102, COLOURS[bag_colour], 9)
    for sign in (-1, 1):
        box(3 * sign, 120, 17 * sign, 226, skin)
        if person.bottom != "skirt":
            box(0, 116, 19 * sign, 222 if person.bottom == "trousers" else 165, bottom)
        box(2 * sign, 222, 21 * sign, 233, (60, 50, 45))
        box(20 * sign, 46, 29 * sign, 128, skin)
        box(18 * sign, 42, 30 * sign, 118 if person.top == "jacket" else 72, top)
    if person.bottom == "skirt":
        pen.polygon([(x - 18, y + 116), (x + 18, y + 116), (x + 29, y + 180), (x - 29, y + 180)], bottom)
    box(-20, 40, 20, 120, top, 7)
    box(-14, 0, 14, 30, HAIR[person.hair], 13)
    box(-11, 12, 11, 40, skin, 11)
    if kind == "handbag":
        box(20, 126, 42, 156, COLOURS[bag_colour])
    return image.reduce(2).point(lambda value: min(255, round(value * light)))
