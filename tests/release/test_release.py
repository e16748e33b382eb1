"""What users stored with the releases at commits 09b2e41 and 640e7c2, or wrote against them, keeps working."""

import json
import shutil
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest

from tbps import Index, load_model
from tbps.search.stores.catalogue import Catalogue
from tbps.search.stores.folder_store import FolderStore
from tbps.settings import resolve
from tbps.training.sweeps.sweeping import sweep
from tests import tiny
from tests.helpers import ROOT, load, metrics
from tests.release import interface
from tests.videos import Blobs, everything_in

RELEASED = json.loads((ROOT / "tests/release/interface.json").read_text())
RUNS = [("09b2e41", method) for method in tiny.RELEASED_METHODS] + [("640e7c2", m) for m in ("cmpm", "best", "nam")]
first_release, second_release = (pytest.mark.parametrize("release", [commit]) for commit in ("09b2e41", "640e7c2"))


@pytest.fixture
def stored(release):
    with tarfile.open(ROOT / f"tests/release/{release}.tar.xz") as files:
        files.extractall(filter="data")
    return Path("runs")


@pytest.mark.parametrize("kind", ["flags", "routes"])
def test_every_flag_and_route_is_still_there(kind):
    now = getattr(interface, kind)()
    missing = {name: set(released) - set(now[name]) for name, released in RELEASED[kind].items()}
    assert not any(missing.values()), missing


@pytest.mark.parametrize("recipe", RELEASED["recipes"])
def test_every_recipe_and_default_keeps_its_values(recipe):
    now, released = resolve({"recipe": {"best": "best_v1"}.get(recipe, recipe)}).stored(), RELEASED["recipes"][recipe]
    assert {name: now[name] for name in released} == released


@pytest.mark.parametrize(("release", "method"), RUNS)
def test_a_released_checkpoint_gives_its_scores(method, stored, tbps):
    tbps("test", model_path=stored / method / "last.pth.tar", image_dir="data", json="now.json", save_scores="now.npy")
    np.testing.assert_allclose(np.load("now.npy"), np.load(stored / method / "scores.npy"), atol=1e-5)
    now, released = (json.loads(path.read_text()) for path in (Path("now.json"), stored / method / "test.json"))
    assert released.keys() <= now.keys()
    for key in ("t2i", "i2t"):
        assert now[key] == pytest.approx(released[key])
    assert "data test" in tbps("compare", stored / method).out


@pytest.mark.parametrize(("release", "method"), RUNS)
def test_a_released_run_goes_on_by_its_own_command_to_the_same_losses(method, stored, tbps):
    run = stored / method
    assert "step 6" in tbps("train", *json.loads((run / "flags.json").read_text()), resume=True).out
    expected = json.loads((run / "metrics_when_finished.jsonl").read_text().splitlines()[-1])
    found = metrics(run)[-1]
    assert (found["step"], found["lr"]) == (expected["step"], pytest.approx(expected["lr"]))
    assert found["loss"] == pytest.approx(expected["loss"], rel=1e-3)


@first_release
def test_a_released_run_of_a_recipe_that_builds_on_best_goes_on_too(stored, tbps):
    Path("mine.toml").write_text('base = "best"')
    flags = ["mine.toml" if flag == "best" else flag for flag in json.loads((stored / "best/flags.json").read_text())]
    assert "mine.toml" in flags and "step 6" in tbps("train", *flags, resume=True).out
    assert load(stored / "best/last.pth.tar")["settings"]["image_positions"] == "interpolated"


@pytest.mark.parametrize(("release", "method"), [run for run in RUNS if "nafs" not in run])  # its CNN's file is gone
def test_a_released_settings_toml_repeats_its_run(method, stored, tbps):
    tbps("train", recipe=stored / method / "settings.toml", checkpoint_dir="again")
    released, now = load(stored / method / "last.pth.tar"), load("again/last.pth.tar")
    assert released["settings"].items() <= now["settings"].items()
    assert now["history"][0]["loss"] == pytest.approx(released["history"][0]["loss"], rel=1e-3)


@pytest.mark.parametrize("method", ["nafs", "best"])
@first_release
def test_a_released_index_gives_its_matches_and_is_updated(method, stored, tbps):
    released = json.loads(Path(f"indexes/{method}.json").read_text())
    matches = Index(f"indexes/{method}").search(released["query"], 24)
    found = {Path(path).relative_to(Path.cwd()).as_posix(): score for path, score, _ in matches}
    assert found == pytest.approx(released["matches"], abs=1e-5)
    model = stored / method / "last.pth.tar"
    assert "0 dropped" in tbps("index", "data/imgs", model_path=model, out=f"indexes/{method}").out


@first_release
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
        patch.setattr(Catalogue, "write_header", Mock(side_effect=KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):  # after the old table has been dropped
            FolderStore(folder).describe(index.store.about())
    assert (folder / "catalogue.sqlite").read_bytes() == original

    FolderStore(folder).describe(index.store.about())
    assert b'"format_version": 3' in (folder / "catalogue.sqlite").read_bytes() and answers() == before
    tbps("forget", folder, 20)
    content = everything_in(folder)
    assert dropped not in content and stale not in content
    tbps("index", "data/imgs", model_path=stored / "best/last.pth.tar", out=folder)
    numbers = {match.number for match in index.search("red", 99)}
    assert len(numbers) == 23 and numbers.isdisjoint([3, 20])


@second_release
@pytest.mark.parametrize("form", ["bundle", "onnx"])
def test_a_released_export_gives_its_scores(form, stored, tbps):
    tbps("test", model_path=f"exports/{form}", image_dir="data", json="now.json", save_scores="now.npy")
    np.testing.assert_allclose(np.load("now.npy"), np.load(stored / "best/scores.npy"), atol=1e-4)
    assert json.loads(Path("now.json").read_text())["seen_in_training"] == {"images": 0, "identities": 0}


@second_release
@pytest.mark.parametrize("name", ["crops", "footage"])
def test_a_released_index_keeps_its_matches_and_its_erasures_through_an_update(name, stored):
    released, folder = json.loads(Path(f"indexes/{name}.json").read_text()), f"indexes/{name}"

    def assert_same_matches(index):
        for match, expected in zip(index.search(released["query"], 99), released["matches"], strict=True):
            assert Path(match.path).samefile(expected["path"])
            assert match.score == pytest.approx(expected["score"], abs=1e-5)
            assert list(match.box or []) == (expected["box"] or [])
            assert all(getattr(match, key) == expected[key] for key in ("number", "frame", "start", "end"))

    assert_same_matches(Index(folder))
    if name == "crops":
        assert_same_matches(Index.build("data/imgs", folder))
    else:
        assert_same_matches(Index.build("clips", folder, load_model(stored / "best/last.pth.tar"), detector=Blobs()))
    shutil.rmtree(stored)
    assert_same_matches(Index(folder))


@second_release
def test_a_released_sweep_is_finished_and_grows_by_a_seed(stored, tbps, monkeypatch):
    monkeypatch.setattr("tbps.utils.devices.has_fast_bf16", lambda _: False)  # as where it was made
    assert "of which 2 are finished" in tbps("sweep", "sweep.toml", out="sweep").out
    Path("sweep.toml").write_text(Path("sweep.toml").read_text().replace("[0, 1]", "[0, 1, 2]"))
    sweep("sweep.toml", "sweep", in_process=True)
    (row,) = json.loads(tbps("compare", "sweep", split="test", format="json").out)
    assert row["seeds"] == [0, 1, 2]
