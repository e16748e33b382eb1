"""The figures of chosen queries. test_learning.py checks the heat maps of trained models."""

import json
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure

from tbps.datasets.images import load_image
from tbps.evaluation.figures import without


@pytest.fixture
def drawn(monkeypatch):
    """A list that gains each figure that is saved."""
    figures = []
    save = Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda one, *file, **how: figures.append(one) or save(one, *file, **how))
    return figures


def test_two_models_best_images_are_framed_as_right_or_wrong(tbps, trained, data, drawn):
    records = [record for record in json.loads((data / "reid_raw.json").read_text()) if record["split"] == "test"]
    caption = records[2]["captions"][1]
    for name in ("cmpm", "clip"):  # as a sweep lays them out
        Path(name).mkdir()
        Path(name, "seed_0").symlink_to(trained(name))
    figure = {"figure": "top.pdf", "query": caption, "beside": "clip/seed_0"}
    tbps("test", model_path="cmpm/seed_0", image_dir=data, save_scores="cmpm.npy", **figure)
    tbps("test", model_path=trained("clip"), image_dir=data, save_scores="clip.npy")
    assert Path("top.pdf").read_bytes().startswith(b"%PDF") and b"/Type3" not in Path("top.pdf").read_bytes()
    assert " ".join(drawn[0].subfigs[0].get_suptitle().split()).replace("- ", "-") == caption
    for name, (described, *panels) in zip(("cmpm", "clip"), np.reshape(drawn[0].axes, (2, 5)), strict=True):
        assert described.get_ylabel() == name
        for axes, image in zip(panels, np.argsort(-np.load(f"{name}.npy")[5]), strict=True):
            assert np.array_equal(axes.images[0].get_array(), load_image(data / "imgs" / records[image]["file_path"]))
            is_right = records[image]["id"] == records[2]["id"]
            assert ("✓" in axes.get_title()) == (axes.spines["left"].get_linestyle() == "solid") == is_right


def test_words_get_heat_maps_and_wrong_requests_an_error(tbps, refused, trained, data, drawn):
    place = {"model_path": trained("nafs"), "image_dir": data}
    tbps("test", **place, figure="heat.svg", query=0, word="AND")
    assert [(axes.get_title(), len(axes.images)) for axes in drawn[0].axes] == [("described", 1), ("AND", 2)]
    assert without("red", "A coloured, RED coat") == "A coloured, coat"
    assert "from 0 to 7" in refused("test", **place, figure="f.pdf", query=8)
    assert "in none of the queries" in refused("test", **place, figure="f.pdf", query=0, word="umbrella")
    assert ".pdf" in refused("test", **place, figure="f.html", query=0)
    assert "--figure" in refused("test", **place, query=0)
    assert not list(Path().glob("f.*"))
