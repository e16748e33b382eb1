"""An index survives an emptied folder, a truncated file and a full disk."""

import logging
import os
import shutil
from pathlib import Path

import pytest

from tbps import Index
from tbps.search.indexing import updating
from tbps.utils.logs import log_file
from tests.disk import full_disk


@pytest.fixture
def crops(tbps, trained, data):
    shutil.copytree(data / "imgs", "crops")
    tbps("index", "crops", model_path=trained("cmpm"), out="index")
    return {"model_path": trained("cmpm"), "out": "index"}


def test_an_emptied_folder_does_not_empty_its_index(tbps, refused, crops, monkeypatch):
    shutil.rmtree("crops/camera_1")
    next(Path("crops/camera_2").iterdir()).unlink()
    monkeypatch.setattr(updating, "MANY_LOST", 10)
    assert "13 of the 24" in refused("index", "crops", **crops)
    monkeypatch.setattr(updating, "MANY_LOST", 50)
    shutil.rmtree("crops/camera_2")
    assert "--drop_missing" in refused("index", "crops", **crops) and len(Index("index")) == 24
    assert "24 dropped" in tbps("index", "crops", **crops, drop_missing=True).out


def test_a_truncated_index_is_repaired(tbps, refused, crops):
    before = {match.path: match.score for match in Index("index").search("red", 99)}
    os.truncate("index/embedding.f32", 1000)
    assert "truncated" in refused("search", "index", "red")
    shutil.copy("crops/camera_1/00001.png", "crops/new.png")
    assert "22 images encoded, 3 unchanged" in tbps("index", "crops", **crops).out
    after = {match.path: match.score for match in Index("index").search("red", 99) if "new.png" not in match.path}
    assert after == pytest.approx(before, abs=1e-5)


def test_a_full_disk_is_one_message_for_a_new_index_and_for_the_log(refused, trained, data, capsys):
    model = trained("cmpm")
    with full_disk(1000):
        assert "free space" in refused("index", data / "imgs", model_path=model, out="index")
        with log_file(Path("a.log")):
            for _ in range(3):
                logging.getLogger("tbps").info("x" * 600)
    assert (
        capsys.readouterr().err
        == f"Cannot write the log {Path('a.log').resolve()}: File too large. It will be incomplete.\n"
    )
