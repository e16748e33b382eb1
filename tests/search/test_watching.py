"""Growing recordings, the watcher, and updates that have nothing to do."""

import logging
import os
import random
import re
import shutil
import signal
import sqlite3
import time
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest

from tbps import Index, forget
from tbps.footage import scanning
from tbps.footage.files import FoundFile, changed_paths
from tbps.search import indexing
from tbps.search.indexing import updating
from tbps.search.records import File
from tbps.search.stores.folder import FolderStore
from tbps.search.stores.store import StoreAway
from tbps.utils import logs
from tests.helpers import forked
from tests.videos import SHORT, Blobs, everything_in, scene_at, vectors_of, write_video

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
    while not (Path("index/catalogue.sqlite").is_file() and people_in("index") == people_in("at_once")):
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


@pytest.fixture
def watch(tbps, trained, blobs, monkeypatch):
    """Runs a watcher. One of the events happens in each of its pauses, and then it is stopped."""

    def run(*events, **flags):
        left = iter([*events, lambda: signal.default_int_handler(0, None)])
        # The clock stands still, since the watcher updates all files every ten minutes.
        monkeypatch.setattr(indexing, "time", Mock(sleep=lambda _: next(left)(), monotonic=lambda: 0))
        flags |= {"watch": True, "detect": True, "model_path": trained("cmpm")}
        return tbps("index", "clips", out="index", status=130, **flags).out

    return run


def wait():
    """An event in which nothing happens."""


def film(name, who="red"):
    return write_video(Path("clips", name), SHORT, who=[who])


def files_in_index():
    return [os.fsdecode(file.name) for file in FolderStore(Path("index")).files()]


def test_a_watcher_keeps_a_camera_whose_drive_has_gone_and_goes_on_with_the_others(watch, blobs):
    film("gate/1.mp4"), film("yard/1.mp4", "blue"), film("2026-03-01/1.mp4", "green")

    def lose_a_drive():
        Path("clips/gate").rename("away")
        Path("clips/gate").mkdir()
        shutil.rmtree("clips/2026-03-01")  # as a recorder does

    def mount_it_again():
        assert files_in_index() == ["gate/1.mp4", "yard/1.mp4", "yard/2.mp4"]
        Path("away").replace("clips/gate")
        blobs.seen = 0

    out = watch(lose_a_drive, lambda: film("yard/2.mp4", "blue"), wait, mount_it_again)
    assert out.count("Check that the drive is mounted") == 1 and not blobs.seen and len(people_in("index")) == 3


def test_a_watcher_reads_only_what_has_changed_and_a_deletion_rewrites_little(watch, update, monkeypatch):
    for name in "abcd":
        film(f"gate/{name}.mp4", "blue" if name == "a" else "red")
    update()
    index = Index("index")
    vectors = vectors_of(index, index.search("red", within="gate/a.mp4", every_sighting=True))
    compared, statements = [], []
    compare, connect = updating.Listing.compare, sqlite3.connect

    def traced(*arguments, **options):
        (database := connect(*arguments, **options)).set_trace_callback(statements.append)
        return database

    monkeypatch.setattr(
        updating.Listing, "compare", lambda own, *rest: compared.append(own.present) or compare(own, *rest)
    )
    monkeypatch.setattr(sqlite3, "connect", traced)
    monkeypatch.setattr("tbps.search.stores.folder.VACUUM_BYTES", 0)  # as if the catalogue were large
    rename = partial(Path("clips/gate/b.mp4").rename, "clips/gate/e.mp4")
    watch(wait, Path("clips/gate/a.mp4").unlink, wait, rename, wait, lambda: film("gate/c.mp4", "green"))
    assert compared == [4, 0, 1, 1] and "VACUUM" not in statements
    assert files_in_index() == ["gate/c.mp4", "gate/d.mp4", "gate/e.mp4"]
    assert vectors and not any(vector in everything_in("index") for vector in vectors)


@pytest.mark.parametrize("is_large", [True, False])
def test_a_deleted_files_name_leaves_the_catalogues_pages(is_large, watch, update, monkeypatch):
    if is_large:
        monkeypatch.setattr("tbps.search.stores.folder.VACUUM_BYTES", 0)
    film("a.mp4"), update()
    numbers = random.Random(2).sample(range(1000), 1000)
    paths = [Path("clips", f"{number:04}_{'x' * 100}.ts") for number in numbers]
    for path in paths:
        path.touch()
    with (store := FolderStore(Path("index"))).changing():  # with so many, SQLite moves rows between its pages
        store.add({File(*FoundFile.of(path.name.encode(), path.stat()), 1, 1e9): () for path in paths}, {})

    for path in paths[:450]:
        path.unlink()
    update()

    def an_hour_later():
        os.utime("index/.unvacuumed", (time.time() - 3601,) * 2)
        Path("clips/a.mp4").touch()

    if is_large:
        watch(an_hour_later)
    left = re.findall(rb"(\d{4})_xx", everything_in("index"))
    assert set(map(int, left)) == set(numbers[450:])


def test_the_index_is_counted_once_however_many_cameras_have_lost_files(update, monkeypatch):
    for name in ("a/1", "a/2", "b/1", "b/2"):
        film(f"{name}.mp4")
    update()
    for path in Path("clips").glob("*/1.mp4"):
        path.unlink()
    monkeypatch.setattr(FolderStore, "count", counting := Mock(return_value=12))
    assert "2 dropped" in update().out and counting.call_count == 1


def test_of_the_files_that_stay_only_the_latest_are_looked_at(monkeypatch):
    monkeypatch.setattr("tbps.footage.files.LATEST_FILES", 1)
    Path("clips").mkdir()
    Path("clips/old").touch()
    looks = changed_paths(Path("clips"))
    assert next(looks) == {"clips/old"} and not next(looks)
    time.sleep(0.02)
    Path("clips/new").touch()
    assert next(looks) == {"clips/new"}
    for name in ("old", "new"):
        Path("clips", name).write_text("longer")
    assert next(looks) == {"clips/new"}
    Path("clips/old").unlink()
    assert next(looks) == {"clips/old"} and not next(looks)


def test_a_watcher_tells_at_once_of_a_wrong_clock_and_follows_a_longer_period(watch):
    film("gate/a.mp4")
    reset = partial(film, "gate/gate_20000101_000000.mp4", "blue")
    out = watch(lambda: forget("index", before="30d"), reset, lambda: forget("index", before="1999-01-01"))
    assert out.count("dated 2000-01 by gate") == 1 and len(people_in("index")) == 2


def test_a_watcher_leaves_a_clock_as_another_command_has_corrected_it(watch, tbps):
    def times():
        return [file.taken for file in FolderStore(Path("index")).files()]

    def correct_the_clock():
        before.extend(times())
        tbps("index", "clips", out="index", clock_offset="gate=-30")

    before = []
    film("gate/gate_20260301_140000.mp4")
    watch(correct_the_clock, wait, clock_offset="gate=-90")
    assert abs(times()[0] - before[0]) == 60


def test_a_new_model_waits_for_a_camera_whose_drive_has_gone(update, refused, trained):
    film("gate/1.mp4"), film("yard/1.mp4", "blue"), film("yard/2.mp4", "blue")
    update()
    Path("clips/gate").rename("away")
    assert "drive is mounted" in refused("index", "clips", out="index", new_model=True, model_path=trained("nafs"))
    assert len(people_in("index")) == 3


def test_an_update_does_not_read_a_forgotten_folder(update, monkeypatch):
    film("gate/1.mp4"), film("yard/1.mp4", "blue")
    update()
    forget("index", "gate")
    film("gate/2.mp4", "green")
    monkeypatch.setattr("tbps.search.indexing.adding.file_digest", None)
    assert "2.mp4: its folder was forgotten" in update().err and files_in_index() == ["yard/1.mp4"]


@pytest.mark.parametrize("is_watching", [True, False])
def test_an_update_outlasts_a_deleted_file_and_a_restarted_database(is_watching, watch, update, blobs, monkeypatch):
    film("a.mp4"), film("b.mp4"), film("c.mp4", "blue")
    detect, add, failures = blobs.detect, FolderStore.add, [StoreAway("It is restarting.")] * (2 if is_watching else 1)

    def add_or_fail(*arguments):
        if failures:
            raise failures.pop()
        add(*arguments)

    monkeypatch.setattr(blobs, "detect", lambda pictures: Path("clips/a.mp4").unlink(True) or detect(pictures))
    monkeypatch.setattr(FolderStore, "add", add_or_fail)
    monkeypatch.setattr(updating, "RETRY_SECONDS", (0,))
    watch(wait, wait) if is_watching else update()
    assert files_in_index() == ["b.mp4", "c.mp4"]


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


def test_a_forgotten_still_is_no_reason_to_load_the_detector(update, tbps, monkeypatch):
    Path("clips").mkdir()
    scene_at(1).save("clips/a.png")
    update()
    tbps("forget", "index", "clips/a.png", yes=True)
    monkeypatch.setattr("tbps.search.indexing.load_detection", None)
    assert "files that were forgotten" in tbps("index", "clips", out="index").err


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
