"""Released indexes give the same matches, take updates, and keep out whoever was erased."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest

from tbps import Index, load_model
from tbps.search import query
from tests.database import running_server
from tests.release import interface
from tests.videos import Blobs, everything_in

first_release = pytest.mark.parametrize("release", ["09b2e41"])
server = pytest.fixture(scope="module")(running_server)


@first_release
@pytest.mark.parametrize("method", ["nafs", "best"])
def test_an_index_of_format_1_gives_its_matches_and_is_updated(method, tbps, restore):
    restore(f"indexes/{method}*", f"runs/{method}", "data")
    released = json.loads(Path(f"indexes/{method}.json").read_text())
    matches = Index(f"indexes/{method}").search(released["query"], 24)
    found = {Path(path).relative_to(Path.cwd()).as_posix(): score for path, score, _ in matches}
    assert found == pytest.approx(released["matches"], abs=1e-5)
    model = f"runs/{method}/last.pth.tar"
    assert "0 dropped" in tbps("index", "data/imgs", model_path=model, out=f"indexes/{method}").out


def in_catalogue(folder, statement):
    with closing(sqlite3.connect(folder / "catalogue.sqlite")) as database, database:
        return database.execute(statement).fetchone()


def two_searches(index):
    return index.search("red", 99), index.search("red", 99, like=5, within="camera_1", after="2001-01-01")


@first_release
def test_an_index_of_format_1_is_searched_unchanged_and_migrates_whole_or_not_at_all(tbps, refused, restore):
    restore("indexes/best", "runs/best", "data")
    folder = Path("indexes/best")
    catalogue = folder / "catalogue.sqlite"
    # The header is written last, after the old table has been dropped.
    in_catalogue(folder, "CREATE TRIGGER failing BEFORE UPDATE ON about BEGIN SELECT RAISE(ABORT, 'late failure'); END")
    original = catalogue.read_bytes()
    index = Index(folder)
    before = two_searches(index)
    assert list(map(len, before)) == [24, 12] and catalogue.read_bytes() == original
    assert "late failure" in refused("forget", folder, before="1990-01-01")
    assert catalogue.read_bytes() == original

    in_catalogue(folder, "DROP TRIGGER failing")
    tbps("forget", folder, before="1990-01-01")  # it erases nobody
    assert b'"format_version": 4' in catalogue.read_bytes() and two_searches(index) == before


@first_release
def test_what_an_index_of_format_1_dropped_stays_out_and_loses_its_traces(tbps, restore):
    restore("indexes/best", "runs/best", "data")
    folder = Path("indexes/best")
    (dropped,) = in_catalogue(folder, "SELECT name FROM images WHERE row = 3")
    in_catalogue(folder, "UPDATE images SET name = NULL WHERE row = 3")  # as the release dropped an image
    stale = np.fromfile(folder / "embedding.f32", "<f4").reshape(24, -1)[3].tobytes()
    index = Index(folder)
    plain, by_example = two_searches(index)
    assert (len(plain), len(by_example)) == (23, 11)
    tbps("forget", folder, before="1990-01-01")
    assert index.search("red", 99) == plain
    tbps("forget", folder, 20)
    content = everything_in(folder)
    assert dropped not in content and stale not in content
    tbps("index", "data/imgs", model_path="runs/best/last.pth.tar", out=folder)
    numbers = {match.number for match in index.search("red", 99)}
    assert len(numbers) == 23 and numbers.isdisjoint([3, 20])


@pytest.mark.parametrize("release", ["640e7c2"])
@pytest.mark.parametrize("name", ["crops", "footage"])
def test_an_index_of_format_2_keeps_its_matches_and_its_erasures_through_an_update(name, restore):
    restore(f"indexes/{name}*", "runs/best", "exports/onnx", "data", "clips")
    released = json.loads(Path(f"indexes/{name}.json").read_text())
    folder = f"indexes/{name}"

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
        assert_same_matches(Index.build("clips", folder, load_model("runs/best/last.pth.tar"), detector=Blobs()))
    shutil.rmtree("runs")
    assert_same_matches(Index(folder))


def assert_same_answers(index, source, released, tolerance):
    with patch.multiple(query, LIKE_WEIGHT=0.3, _whitened=lambda example, _: example):  # as the release weighed a like
        found = interface.answers(index, source)
    assert not [match for match in found["every sighting"].values() if "out_" in match["file"]]
    for search, matches in released.items():
        expected = {n: match | {"score": pytest.approx(match["score"], abs=tolerance)} for n, match in matches.items()}
        assert found[search] == expected, search


def assert_same_through_an_update(place, name, record, tolerance):
    """The update brings copies of the erased people, and some files that are really new."""
    released = json.loads(Path(record).read_text())
    source = f"sources/{name}"
    assert_same_answers(Index(place), source, released["before"], tolerance)
    detector = None if name == "crops" else Blobs()
    if name != "recorder":  # there, an update would finish the interrupted scan
        assert_same_answers(Index.build(source, place, detector=detector), source, released["before"], tolerance)
    shutil.copytree(f"later/{name}", source, dirs_exist_ok=True)
    assert_same_answers(Index.build(source, place, detector=detector), source, released["after"], tolerance)
    assert not detector or detector.seen <= released["frames_detected"]


@pytest.mark.parametrize("name", ["crops", "footage", "recorder"])
def test_an_index_of_format_3_keeps_its_matches_and_its_erasures_through_an_update(name, restore):
    restore(f"indexes/{name}", f"indexes/{name}.json", f"sources/{name}", f"later/{name}")
    assert_same_through_an_update(f"indexes/{name}", name, f"indexes/{name}.json", 1e-4)


@pytest.mark.database
@pytest.mark.parametrize("name", ["crops", "footage"])
def test_a_released_database_keeps_its_matches_and_its_erasures_through_an_update(name, server, restore):
    restore(f"indexes/{name}.sql", f"indexes/{name}_in_database.json", f"sources/{name}", f"later/{name}")
    url = server.new_database()
    server.sql(Path(f"indexes/{name}.sql").read_text(), url)
    assert_same_through_an_update(url, name, f"indexes/{name}_in_database.json", 1e-3)  # it holds half precision


def test_a_released_user_logs_in_and_the_audit_log_goes_on_in_its_form(restore):
    restore("team", "indexes/crops")
    log = Path("team/audit.jsonl")
    released = log.read_text().splitlines()
    with interface.served("indexes/crops", "team/users.json") as client:
        client.post("/login", data=interface.ANN)
        assert len(client.get("/api/search", params={"q": "a red jacket"}).json()["results"]) == 5
    lines = log.read_text().splitlines()
    assert lines[: len(released)] == released
    varying = {"time": None, "started": None}
    now = [json.loads(line) | varying for line in lines[len(released) :]]
    assert now == [json.loads(line) | varying for line in released]
