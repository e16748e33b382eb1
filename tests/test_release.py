"""What users stored with the release at commit 09b2e41, or wrote against it, keeps working."""

import json
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest

from tbps import Index
from tbps.search import catalogue
from tbps.search.store import Store
from tbps.settings import resolve
from tbps.settings.recipes import FIRST_RELEASED
from tests import tiny
from tests.helpers import ROOT, load, metrics
from tests.release import interface

RELEASED = json.loads((ROOT / "tests/release/interface.json").read_text())


@pytest.fixture
def stored():
    with tarfile.open(ROOT / "tests/release/files.tar.xz") as files:
        files.extractall(filter="data")
    return Path("runs")


@pytest.mark.parametrize("kind", ["flags", "routes"])
def test_every_flag_and_route_is_still_there(kind):
    now = getattr(interface, kind)()
    missing = {name: set(released) - set(now[name]) for name, released in RELEASED[kind].items()}
    assert not any(missing.values()), missing


@pytest.mark.parametrize("recipe", RELEASED["recipes"])
def test_every_recipe_and_default_keeps_its_values(recipe):
    now, released = resolve({"recipe": FIRST_RELEASED.get(recipe, recipe)}).stored(), RELEASED["recipes"][recipe]
    assert {name: now[name] for name in released} == released


@pytest.mark.parametrize("method", tiny.RELEASED_METHODS)
def test_a_released_checkpoint_gives_its_scores(method, stored, tbps):
    tbps("test", model_path=stored / method / "last.pth.tar", image_dir="data", json="now.json", save_scores="now.npy")
    np.testing.assert_allclose(np.load("now.npy"), np.load(stored / method / "scores.npy"), atol=1e-5)
    now, released = (json.loads(path.read_text()) for path in (Path("now.json"), stored / method / "test.json"))
    assert released.keys() <= now.keys()
    for key in ("t2i", "i2t"):
        assert now[key] == pytest.approx(released[key])
    assert "data test" in tbps("compare", stored / method).out


@pytest.mark.parametrize("method", tiny.RELEASED_METHODS)
def test_a_released_run_goes_on_by_its_own_command_to_the_same_losses(method, stored, tbps):
    run = stored / method
    assert "step 6" in tbps("train", *json.loads((run / "flags.json").read_text()), resume=True).out
    expected = json.loads((run / "metrics_when_finished.jsonl").read_text().splitlines()[-1])
    found = metrics(run)[-1]
    assert (found["step"], found["lr"]) == (expected["step"], pytest.approx(expected["lr"]))
    assert found["loss"] == pytest.approx(expected["loss"], rel=1e-3)


def test_a_released_run_of_a_recipe_that_builds_on_best_goes_on_too(stored, tbps):
    Path("mine.toml").write_text('base = "best"')
    flags = ["mine.toml" if flag == "best" else flag for flag in json.loads((stored / "best/flags.json").read_text())]
    assert "mine.toml" in flags and "step 6" in tbps("train", *flags, resume=True).out
    assert load(stored / "best/last.pth.tar")["settings"]["image_positions"] == "interpolated"


@pytest.mark.parametrize("method", [name for name in tiny.RELEASED_METHODS if name != "nafs"])  # its CNN's file is gone
def test_a_released_settings_toml_repeats_its_run(method, stored, tbps):
    tbps("train", recipe=stored / method / "settings.toml", checkpoint_dir="again")
    released, now = load(stored / method / "last.pth.tar"), load("again/last.pth.tar")
    assert released["settings"].items() <= now["settings"].items()
    assert now["history"][0]["loss"] == pytest.approx(released["history"][0]["loss"], rel=1e-3)


@pytest.mark.parametrize("method", ["nafs", "best"])
def test_a_released_index_gives_its_matches_and_is_updated(method, stored, tbps):
    released = json.loads(Path(f"indexes/{method}.json").read_text())
    matches = Index(f"indexes/{method}").search(released["query"], 24)
    found = {Path(path).relative_to(Path.cwd()).as_posix(): score for path, score, _ in matches}
    assert found == pytest.approx(released["matches"], abs=1e-5)
    model = stored / method / "last.pth.tar"
    assert "0 dropped" in tbps("index", "data/imgs", model_path=model, out=f"indexes/{method}").out


def test_a_released_index_is_searched_unchanged_and_migrates_whole_or_not_at_all(stored, tbps, monkeypatch):
    folder = Path("indexes/best")
    with closing(sqlite3.connect(folder / "catalogue.sqlite")) as old, old:  # as the release dropped an image
        (dropped,) = old.execute("SELECT name FROM images WHERE row = 3").fetchone()
        old.execute("UPDATE images SET name = NULL WHERE row = 3")
    stale = np.fromfile(folder / "embedding.f32", "<f4").reshape(24, -1)[3].tobytes()
    original, index = (folder / "catalogue.sqlite").read_bytes(), Index(folder)

    def answers():
        return index.search("red", 99), index.search("red", 99, like=5, within="camera_1", after="2001-01-01")

    before = answers()
    assert list(map(len, before)) == [23, 11] and (folder / "catalogue.sqlite").read_bytes() == original
    with monkeypatch.context() as patch:
        patch.setattr(catalogue, "read_about", Mock(side_effect=[index.store.about, KeyboardInterrupt]))
        with pytest.raises(KeyboardInterrupt):  # after the old table has been dropped
            Store(folder).update_about({})
    assert (folder / "catalogue.sqlite").read_bytes() == original

    Store(folder).update_about({})
    assert Store(folder).about["format_version"] == 2 and answers() == before
    tbps("forget", folder, 20)
    content = b"".join(file.read_bytes() for file in folder.iterdir())
    assert dropped not in content and stale not in content
    tbps("index", "data/imgs", model_path=stored / "best/last.pth.tar", out=folder)
    numbers = {match.number for match in index.search("red", 99)}
    assert len(numbers) == 23 and numbers.isdisjoint([3, 20])
