"""Growing recordings, the watcher, and updates that have nothing to do."""

import logging
import os
import random
import signal
import time
from pathlib import Path

import numpy as np
import pytest

from tbps import Index
from tbps.footage import scanning
from tbps.search import indexing
from tbps.search.stores.folder import FolderStore
from tbps.utils import logs
from tests.helpers import forked
from tests.videos import Blobs, write_video

NAME = "gate/gate_20260301_140000.ts"


@pytest.fixture
def update(tbps, trained, blobs):
    return lambda source="clips", out="index": tbps("index", source, detect=True, model_path=trained("cmpm"), out=out)


def people_in(folder):
    store, tracks = FolderStore(Path(folder)), {}
    for match in store.sightings_in([file.name for file in store.files()]):
        tracks.setdefault(match.track_key, []).append((match.file.name, match.frame, match.box, match.start, match.end))
    return sorted(tracks.values())


def test_only_the_new_part_of_a_growing_recording_is_scanned(recording, update, blobs):
    for share in (0.2, 0.45, 0.5, 0.8, 0.9, 1):
        Path("clips", NAME).write_bytes(recording[: int(share * len(recording))])
        blobs.seen = 0
        update()
    last_part, blobs.seen = blobs.seen, 0
    update(out="at_once")
    assert people_in("index") == people_in("at_once") and len(people_in("index")) == 3
    assert 0 < last_part < blobs.seen / 2
    update()
    assert [file.digest for file in FolderStore(Path("index")).files()] == [
        next(FolderStore(Path("at_once")).files()).digest
    ]


def test_a_longer_file_of_the_same_name_is_read_anew_if_it_is_another_recording(recording, update):
    write_video(Path("clips", NAME), np.arange(40) / 10, who=["blue"])
    update()
    write_video(Path("clips", NAME), np.arange(100) / 10, who=["red", "green"])
    update(), update(out="at_once")
    assert people_in("index") == people_in("at_once")


def test_a_watcher_that_is_killed_at_random_ends_with_the_people_of_one_run(trained, update, monkeypatch):
    monkeypatch.setattr(scanning, "SEGMENT_SECONDS", 0)
    monkeypatch.setattr(indexing, "PAUSE_SECONDS", (0.01, 0.01))
    generator, arguments = random.Random(0), ("clips", "--watch", "--detect", "--model_path", trained("cmpm"))
    files = {  # red and blue walk on from one into the other
        Path(f"clips/gate_20260301_14000{since}.ts"): write_video(f"{since}.ts", np.arange(n) / 10, since=since)
        for since, n in ((0, 30), (3, 90))
    }
    Path("clips").mkdir()
    for path, whole in files.items():
        for piece in np.array_split(np.fromfile(whole, np.uint8), 5):
            watcher = forked("index", *arguments, "--out", "index")
            time.sleep(generator.uniform(0.1, 0.3))
            with path.open("ab") as file:
                file.write(piece.tobytes())
            time.sleep(generator.uniform(0, 0.3))
            assert watcher.is_alive()
            os.killpg(watcher.pid, signal.SIGKILL)
            watcher.join()
    watcher, deadline = forked("index", *arguments, "--out", "index"), time.monotonic() + 60
    update(out="at_once")
    while not (FolderStore.exists(Path("index")) and people_in("index") == people_in("at_once")):
        assert time.monotonic() < deadline and watcher.is_alive()
        time.sleep(0.1)
    os.killpg(watcher.pid, signal.SIGKILL)
    assert len(people_in("index")) == 3


def test_a_watcher_outlasts_a_missing_drive_and_says_so_once(recording, tbps, trained, blobs, monkeypatch):
    away, back = lambda: Path("clips").rename("away"), lambda: Path("away").rename("clips")
    arrive, wait = lambda name: lambda: Path("clips", name).write_bytes(recording), lambda: None
    events = iter(
        [arrive(NAME), away, wait, wait, back, arrive("yard.ts"), lambda: signal.default_int_handler(0, None)]
    )
    monkeypatch.setattr(indexing.time, "sleep", lambda _: next(events)())
    out = tbps("index", "clips", watch=True, detect=True, model_path=trained("cmpm"), out="index", status=130).out
    assert out.count("1 files scanned with 3 people") == 2 and out.count("Trying again") == 1
    assert len(people_in("index")) == 6


def test_a_watcher_takes_up_the_indexs_new_model(recording, tbps, trained, blobs, monkeypatch):
    def change_the_model():
        Index.build("clips", "index", model_path=trained("nafs"), new_model=True)
        Path("clips/yard.ts").write_bytes(recording)

    Path("clips", NAME).write_bytes(recording)
    events = iter([change_the_model, lambda: signal.default_int_handler(0, None)])
    monkeypatch.setattr(indexing.time, "sleep", lambda _: next(events)())
    tbps("index", "clips", watch=True, detect=True, model_path=trained("cmpm"), out="index", status=130)
    assert len(people_in("index")) == 6 and Index("index").model.rescores


def test_an_update_with_nothing_new_loads_no_model_and_changes_nothing(recording, update, tbps, monkeypatch):
    Path("clips", NAME).write_bytes(recording)
    Path("clips/unfinished.mp4").write_bytes(b"no index yet")
    update()
    revision = FolderStore(Path("index")).revision()
    for name in ("models.load_model", "models.load_recorded", "load_detection"):
        monkeypatch.setattr(f"tbps.search.indexing.{name}", None)
    assert "1 unchanged" in tbps("index", "clips", out="index").out and "1 unchanged" in update().out
    assert FolderStore(Path("index")).revision() == revision


def test_a_detector_object_is_asked_for_and_not_downloaded(recording, trained, refused):
    Path("clips", NAME).write_bytes(recording)
    Index.build("clips", "index", detect=True, detector=Blobs(), model_path=trained("cmpm"))
    Path("clips/yard.ts").write_bytes(recording)
    assert "a detector of your own called 'blobs'" in refused("index", "clips", out="index")
    assert len(Index.build("clips", "index", detector=Blobs()).search("a person")) == 6


def test_progress_is_logged_where_there_is_no_terminal(recording, trained, blobs, monkeypatch, caplog):
    monkeypatch.setattr(logs, "LOGGED_SECONDS", 0)
    Path("clips", NAME).write_bytes(recording)
    with caplog.at_level(logging.INFO):
        Index.build("clips", "index", detect=True, model_path=trained("cmpm"))
    assert "gate_20260301_140000.ts: 5 of 12 s" in caplog.text and "Indexing: 1 of 1 files" in caplog.text
