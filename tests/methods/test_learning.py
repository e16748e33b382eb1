"""Every method learns: from random weights, it finds drawn people whom it never saw."""

import json
from functools import cache
from pathlib import Path

import pytest

from tbps.datasets import pedes
from tbps.datasets.sample import write_sample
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
    "clip": TOWERS | {"num_epoches": 4},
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
