"""Every method learns: from random weights, it finds drawn people whom it never saw."""

import json
import re
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from tbps import load_model
from tbps.datasets import pedes
from tbps.datasets.images import load_image
from tbps.datasets.sample import write_sample
from tbps.evaluation.figures import heat_maps
from tests import tiny

FROM_SCRATCH = {"scheduler": "annealed_cosine_lr", "warmup_epochs": 0.5, "augment": "", "batch_size": 32, "lr": 2e-3}
TOWERS = {
    "image_size": "64x16",
    "batch_size": 16,
    "temperature": 0.2,
    "epsilon": 1e-8,
    "head_lr_factor": 1,
    "num_epoches": 6,
}
CHANGES = {
    "nafs": {"branch_lr_factor": 1, "num_epoches": 4, "staircase_stages": 3, "language_model": "bert"},
    "cmpm": {"num_epoches": 2, "batch_size": 16},
    "clip": TOWERS | {"num_epoches": 10},
    "irra": TOWERS | {"temperature": 0.1, "masked_retrieval": False, "lr": 1e-3},
    "rde": TOWERS
    | {"caption_noise": 0, "tal_temperature": 0.1, "image_size": "48x16", "batch_size": 32, "num_epoches": 10},
    "tbps_clip": TOWERS | {"word_dropout": 0, "num_epoches": 5},
    "best": TOWERS | {"frozen_layers": 0, "lr": 1e-3, "word_dropout": 0, "layer_decay": 1, "initial_share": 0},
    "nam": TOWERS | {"lr": 1e-3, "layer_decay": 1, "initial_share": 0},
}


@pytest.fixture(scope="module")
def people(tmp_path_factory):
    folder = tmp_path_factory.mktemp("many") / "people"
    write_sample(folder, 200)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("method", CHANGES)  # the other methods have files of their own
def test_a_method_learns_to_well_above_chance(method, people, tbps, models, monkeypatch):
    monkeypatch.setattr(pedes, "load_image", cache(pedes.load_image))  # every epoch would decode each picture twice
    # In a random BERT, dropout would drown the little that the start token, which NAFS reads, knows of the words.
    tiny.write_bert("bert", hidden_dropout_prob=0, attention_probs_dropout_prob=0, initializer_range=0.1)
    backbone = {"backbone": models / "siglip"} if "head_lr_factor" in CHANGES[method] else {}
    flags = tiny.flags_for(method, models, people, **FROM_SCRATCH | CHANGES[method] | backbone)
    tbps("train", **flags, checkpoint_dir="run")
    tbps("test", model_path="run", image_dir=people, json="test.json")
    result = json.loads(Path("test.json").read_text())
    chance = 100 * 2 / result["images"]  # each person has two images
    print(method, chance, result["t2i"])
    assert result["t2i"]["rank1"] >= 5 * chance
    if method in ("nafs", "clip"):
        assert_colours_look_at_their_garments(load_model("run"), people)


def assert_colours_look_at_their_garments(model, people):
    """A drawn top fills rows 3 to 7 of a heat map's 16, and trousers rows 8 to 13. Both lie in columns 1 to 4 of 6."""
    shares = []
    for record in json.loads((people / "reid_raw.json").read_text())[-60:]:  # the test split
        caption = record["captions"][0]
        colours = [re.search(rf"(\w+) ({garment})", caption) for garment in ("t-shirt|jacket", "trousers")]
        if all(colour and caption.count(colour[1]) == 1 for colour in colours):
            image = load_image(people / "imgs" / record["file_path"])
            top, trousers = heat_maps(model, image, caption, [colour[1] for colour in colours])
            shares.append([top[3:8, 1:5].sum() / top.sum(), trousers[8:14, 1:5].sum() / trousers.sum()])
    print(len(shares), np.mean(shares, 0))
    assert len(shares) >= 8 and np.mean(shares, 0).min() > 0.5  # an even map would have 0.21 and 0.25
