"""A drawn folder in Market-1501's layout, with a label file like the released one."""

import random

import numpy as np
import scipy.io

from tbps.datasets.sample import SKIN, Figure, draw_figure

TOPS = ("black", "white", "red", "purple", "yellow", "gray", "blue", "green")
BOTTOMS = ("black", "white", "pink", "purple", "yellow", "gray", "blue", "green", "brown")


def labels_of(person):
    """The 27 labels, by the released file's names and numbers. Orange is a colour that it does not have."""
    return {
        "age": 2,
        "gender": 1 + (person.bottom == "skirt"),
        "hair": 1 + (person.hair == "blond"),
        "up": 1 + (person.top == "t-shirt"),
        "down": 1 + (person.bottom != "trousers"),
        "clothes": 1 + (person.bottom != "skirt"),
        "hat": 1,
        "backpack": 1 + (person.bag[0] == "backpack"),
        "bag": 1,
        "handbag": 1 + (person.bag[0] == "handbag"),
        **{f"up{colour}": 1 + (person.top_colour == colour) for colour in TOPS},
        **{f"down{colour}": 1 + (person.bottom_colour == colour) for colour in BOTTOMS},
    }


def write_labels(path, labels):
    """`labels` has each split's people by number. As released, the two splits order their fields differently."""
    content = {}
    for split, people in labels.items():
        names = sorted(next(iter(people.values())), reverse=split == "test")
        content[split] = {name: np.array([own[name] for own in people.values()], np.uint8) for name in names}
        content[split]["image_index"] = np.array([f"{number:04}" for number in people], object)
    scipy.io.savemat(path, {"market_attribute": content})


def write_market(folder, train=12, test=8):
    """Returns the labels. Two test people share a category, and a third has that of a training person."""
    generator = random.Random(0)

    def someone():
        choices = (
            ("red", "blue", "green", "white", "orange"),
            ("black", "yellow", "pink", "blue", "orange"),
            ("t-shirt", "jacket"),
            ("trousers", "shorts", "skirt"),
            ("dark", "blond"),
            (("", ""), ("backpack", "black"), ("handbag", "red")),
        )
        return Figure(*map(generator.choice, choices))

    def draw(part, number, camera, person, ending=".jpg"):
        (folder / part).mkdir(parents=True, exist_ok=True)
        name = f"{number}_c{camera}s1_{generator.randrange(10**6):06}_00{ending}"
        draw_figure(person, SKIN[0], generator).save(folder / part / name)

    people = {number: someone() for number in range(1, train + test + 1)}
    people[train + 2], people[train + 3] = people[train + 1], people[1]
    for number, person in people.items():
        for camera in (1, 2, 3) + (1,) * (number % 3):
            ending = ".jpg.jpg" if number % 5 == 0 else ".jpg"
            draw(
                "bounding_box_train" if number <= train else "bounding_box_test", f"{number:04}", camera, person, ending
            )
        for camera in (1, 4) if number > train else ():
            draw("query", f"{number:04}", camera, person)
    for number in ("0000", "-1"):  # they look like test people, so that a wrong treatment changes the scores
        for other in range(train + 1, train + test + 1):
            draw("bounding_box_test", number, 2, people[other])
    for part in folder.iterdir():
        (part / "Thumbs.db").write_bytes(b"\xd0\xcf\x11\xe0")
    labels = {"train": {}, "test": {}}
    for number, person in people.items():
        labels["train" if number <= train else "test"][number] = labels_of(person)
    write_labels(folder / "market_attribute.mat", labels)
    return labels
