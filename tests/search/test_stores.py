"""What both stores have to do, and then what only a database does."""

import multiprocessing
import os
import shutil
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, product
from pathlib import Path

import numpy as np
import psycopg
import pytest
from fastapi.testclient import TestClient
from PIL import Image

from tbps import Index, UserError, crop, forget, load_model
from tbps.footage.files import FoundFile
from tbps.footage.tracks import Sighting, Track
from tbps.inference.encoder import ModelRecord
from tbps.search.records import File, Filter, IndexInfo
from tbps.search.server.app import create_app
from tbps.search.stores import create_store, open_store, store_to_update
from tbps.search.stores.postgres import Database, PostgresStore, blocks
from tbps.search.stores.postgres.database import Connection
from tbps.utils import file_digest
from tests import tiny
from tests.database import running_server
from tests.helpers import as_flags, forked
from tests.videos import colour_of, everything_in, write_video

server = pytest.fixture(scope="module")(running_server)
SECRET = "hunter2secret"
A_CROP = (Track((Sighting(),)),)


@pytest.fixture
def url(server):
    return server.new_database()


@pytest.fixture(params=["folder", pytest.param("postgres", marks=pytest.mark.database)])
def place(request):
    return "index" if request.param == "folder" else request.getfixturevalue("url")


@pytest.fixture
def traces(request, place):
    """Which of these vectors are on the disk, in the form that the store gives them."""

    def found(vectors):
        if place == "index":
            content, kind = everything_in(place), "<f4"
        else:
            content, kind = request.getfixturevalue("server").everything_in(place), "<f2"
        return [vector.astype(kind).tobytes() in content for vector in vectors]

    return found


@pytest.fixture
def update(tbps, trained, blobs, place):
    return lambda source="clips", **flags: tbps(
        "index", source, **{"model_path": trained("cmpm"), "out": place} | flags
    )


@pytest.fixture
def small_blocks(monkeypatch):
    for name, value in {"BLOCK": 1024, "CELL_SIZE": 16, "MOST_UNSORTED": 200}.items():
        monkeypatch.setattr(blocks, name, value)


def everyone(place):
    found = [match for part in open_store(place).parts() for match in part.sightings_in([f.name for f in part.files()])]
    return sorted(found, key=lambda match: (match.path, match.frame, match.box))


def embeddings(place, matches):
    return open_store(place).features([match.number for match in matches])["embedding"]


def filled(place, count):
    """Clustered unit vectors, of four cameras in turn, one a second."""
    generator = np.random.default_rng(0)
    vectors = (
        generator.normal(size=(60, 32))[generator.integers(60, size=count)] + generator.normal(size=(count, 32)) / 2
    )
    vectors = (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float16).astype(np.float32)
    Path("clips").mkdir()
    store = create_store(
        place, Path("clips"), IndexInfo(str(Path("clips").resolve()), ModelRecord({}, "", "", {"embedding": [32]}, {}))
    )
    with store.changing():
        for rows in np.array_split(np.arange(count), 7):
            files = [File(b"cam%d/%d.jpg" % (n % 4, n), 1 + n, 0, 0, n, 1e9 + n, "name") for n in rows.tolist()]
            store.add(dict.fromkeys(files, A_CROP), {"embedding": vectors[rows]})
    return open_store(place), vectors


def test_a_camera_that_joins_after_thousands_of_dated_folders_is_listed(place):
    store, vectors = filled(place, 7)
    names = [
        f"2026-{month:02}-{day:02}/{hour:02}/gate/a.jpg" for month, day, hour in product(*[range(1, 13)] * 2, range(24))
    ]
    files = [
        File(name.encode(), 1, 0, 0, n, 1e9, "name") for n, name in enumerate([*names, "2027-01-01/00/yard/a.jpg"])
    ]
    (part,) = store.parts()
    with part.changing():
        part.add(dict.fromkeys(files, A_CROP), {"embedding": vectors[[0] * len(files)]})
    assert store.cameras() == ["cam0", "cam1", "cam2", "cam3", "gate", "yard"]


def test_a_copy_that_states_no_time_expires_with_its_original(place, update):
    write_video("clips/gate_20260301_140000.mp4", np.arange(40) / 10)
    shutil.copy("clips/gate_20260301_140000.mp4", "clips/copy.mp4")
    update(detect=True)
    with pytest.raises(UserError, match="add --yes"):
        forget(place, before="30d")
    assert len(forget(place, before="30d", yes=True).files) == 2 and not everyone(place)


def test_the_nearest_are_those_of_an_exact_scan_under_any_filter(place, small_blocks):
    store, vectors = filled(place, 5000)
    rows, generator = np.arange(5000), np.random.default_rng(1)
    for wanted, passes, least in (
        (Filter(), rows >= 0, 0.95),
        (Filter("cam1"), rows % 4 == 1, 0.95),
        (Filter("cam2", ((1e9 + 1000, 1e9 + 1400),)), (rows % 4 == 2) & (rows >= 1000) & (rows < 1400), 1),
        (Filter("cam3/7.jpg"), rows == 7, 1),
    ):
        shares = []
        for query in generator.normal(size=(30, 32)).astype(np.float32):
            found, exact = store.nearest(query, 20, wanted), rows[passes][np.argsort(-vectors[passes] @ query)[:20]]
            numbers = [match.number for match in found]
            assert passes[numbers].all() and len(numbers) == len(exact)
            assert [match.score for match in found] == pytest.approx(vectors[numbers] @ query, abs=5e-3)
            shares.append(np.isin(exact, numbers).mean())
        assert np.mean(shares) >= (1 if place == "index" else least)
    assert store.count() == 5000 and store.cameras() == ["cam0", "cam1", "cam2", "cam3"]
    assert len(store.nearest(vectors[0], 9000, Filter("cam1"))) == 1250
    with pytest.raises(UserError, match="Did you mean cam"):
        store.nearest(vectors[0], 1, Filter("cam9"))


def test_a_sample_is_spread_over_the_index_and_holds_nothing_erased(place, small_blocks):
    store, vectors = filled(place, 3000)
    forget(place, "cam0")
    numbers = (store.sample(100) @ vectors.T).argmax(1)
    assert 50 <= len(set(numbers)) == len(numbers) <= 100 and (numbers % 4).all()
    assert np.bincount(numbers // 1000).min() > len(numbers) / 4


def test_a_sample_stays_as_large_when_most_of_the_index_has_been_erased(place, small_blocks):
    store, vectors = filled(place, 3000)
    with store.changing():
        store.erase((), range(2850))
        store.scrub()
    numbers = (store.sample(100) @ vectors.T).argmax(1)
    assert 50 <= len(set(numbers)) <= 100 and numbers.min() >= 2850


def test_erased_vectors_are_in_none_of_the_files(place, small_blocks, traces):
    store, vectors = filled(place, 3000)
    gone, kept = [0, 1, 2, 5, 1500, 2999], [6, 1501, 2998]
    assert all(traces(vectors[gone + kept]))
    forget(place, 5, 1500, "cam3/2999.jpg", before="2001-09-09T01:46:43Z")
    assert traces(vectors[gone + kept]) == [False] * 6 + [True] * 3 and store.count() == 2994
    assert not store.track_of(5) and not store.features([5])["embedding"].any()


def test_crops_are_added_changed_moved_and_dropped(place, update, data, trained):
    shutil.copytree(data / "imgs", "clips")
    Path("clips/camera_1/00001.png").rename(os.fsdecode(b"clips/odd \xff\n'%s.PNG"))
    assert "24 images encoded" in update(model_path=trained("nafs")).out
    number = Index(place).search("red", within="camera_1/00002.png")[0].number
    Path("clips/camera_1/00002.png").rename("clips/camera_2/moved.png")
    Image.new("RGB", (8, 16), "red").save("clips/camera_1/00003.png")
    Path("clips/camera_1/00004.png").unlink()
    assert "1 images encoded, 22 unchanged, 1 dropped" in update(model_path=trained("nafs")).out
    revision = open_store(place).revision()
    assert "23 unchanged" in update(model_path=trained("nafs")).out and open_store(place).revision() == revision
    index, fresh = Index(place), Index.build("clips", "fresh", load_model(trained("nafs")))
    assert index.match(number).path.endswith("moved.png")
    for query in (
        {"text": "a red jacket"},
        {"text": "red", "within": "camera_2"},
        {"like": "clips/camera_2/moved.png"},
    ):
        found, expected = ({m.path: m.score for m in one.search(top_k=99, **query)} for one in (index, fresh))
        assert found == pytest.approx(expected, abs=2e-3)


def test_a_growing_recording_and_a_walk_across_files(place, update):
    whole = write_video("whole.ts", np.arange(90) / 10, since=3).read_bytes()
    write_video("clips/gate/gate_20260301_140000.ts", np.arange(30) / 10)
    for share in (0.3, 0.7, 1):
        Path("clips/gate/gate_20260301_140003.ts").write_bytes(whole[: int(share * len(whole))])
        update(detect=True)
    update(detect=True, out="at_once")
    found, expected = ([m.details() | {"track": 0} for m in everyone(one)] for one in (place, "at_once"))
    assert found == expected
    index = Index(place)
    for span, colours in (({}, "blue green red"), ({"after": "2026-03-01 14:00:06"}, "green")):
        assert sorted(colour_of(index.picture(match)) for match in index.search("red", **span)) == colours.split()


def test_a_forgotten_track_stays_out_and_a_new_model_keeps_the_numbers(place, update, trained, traces):
    write_video("clips/a.mp4")
    update(detect=True)
    index, before = Index(place), everyone(place)
    vectors, is_red = embeddings(place, before), [colour_of(index.picture(match)) == "red" for match in before]
    assert forget(place, before[is_red.index(True)].number).items == 3
    assert traces(vectors) == [not red for red in is_red]
    write_video("clips/a.mp4", codec="libx264")
    assert "1 people who were forgotten" in update().err
    before = everyone(place)
    vectors = embeddings(place, before)
    update(model_path=trained("nafs"), new_model=True)
    assert everyone(place) == before and not any(traces(vectors))
    assert sorted(colour_of(index.picture(match)) for match in index.search("red")) == ["blue", "green"]
    assert index.model.rescores


def write_camera(name, count):
    Path(name).mkdir(parents=True)
    for number, pixels in enumerate(np.random.default_rng(list(name.encode())).integers(256, size=(count, 16, 8, 3))):
        Image.fromarray(pixels.astype(np.uint8)).save(f"{name}/{number}.png")
    return [str(Path(f"{name}/{number}.png").resolve()) for number in range(count)]


def test_a_camera_is_searched_in_its_own_folder_and_in_those_of_dates(place, update):
    for folder in ("gate", "2026-03-01/gate", "2026-03-01/yard/gate", "1st_floor/gate", "yard/gate"):
        write_camera(f"clips/{folder}", 2)
    update()
    assert [match.camera for match in Index(place).search("red", within="gate")] == ["gate"] * 4


@pytest.mark.database
def test_the_next_command_names_no_url_that_lacks_its_options(url, tbps, trained):
    write_camera("gate", 2)
    assert "Next: tbps search URL " in tbps("index", "gate", model_path=trained("cmpm"), out=url).err


@pytest.mark.database
def test_indexed_folders_of_one_name_keep_their_cameras_apart(url, tbps, trained):
    for site, count in (("north", 2), ("south", 3)):
        write_camera(f"{site}/recordings/gate", count)
        tbps("index", f"{site}/recordings", model_path=trained("cmpm"), out=url)
    index = Index(url)
    found = {camera: len(index.search("red", within=camera)) for camera in index.store.cameras()}
    assert found == {"recordings@1/gate": 2, "recordings@2/gate": 3}


def indexer(folder, url, model):
    return forked("index", folder, "--model_path", model, "--batch_size", 8, "--out", url)


@pytest.mark.database
def test_two_indexers_and_thirty_clients_lose_and_double_nothing(url, trained, small_blocks, monkeypatch):
    paths = [*write_camera("first", 4), *write_camera("gate", 300), *write_camera("yard", 300)]
    index = Index.build("first", url, load_model(trained("cmpm")))
    # The indexers wait after their first batch until a client has seen it, or they might finish before any has asked.
    overlapped = multiprocessing.Event()
    add = PostgresStore.add
    monkeypatch.setattr(PostgresStore, "add", lambda *arguments: (add(*arguments), overlapped.wait(60)))
    indexers = [indexer(name, url, trained("cmpm")) for name in ("gate", "yard")]

    def client(_):
        counts = []
        while not counts or any(one.is_alive() for one in indexers):
            answer = page.get("/api/search?q=red&top_k=20")
            keys = [one["key"] for one in answer.json()["results"]]
            assert len(keys) == len(set(keys)) >= 4 and page.get(f"/api/images/{keys[0]}").status_code == 200
            counts.append(page.get("/api/index").json()["images"])
            if counts[-1] > 4:
                overlapped.set()
            time.sleep(0.5)
        return counts

    with TestClient(create_app(index), "http://127.0.0.1") as page, ThreadPoolExecutor(30) as pool:
        seen = list(pool.map(client, range(30)))
    assert all(counts == sorted(counts) for counts in seen) and any(4 < n < 604 for counts in seen for n in counts)
    assert [match.path for match in everyone(url)] == sorted(paths) and len(index) == 604
    assert index.store.cameras() == ["first", "gate", "yard"]
    assert {match.camera for match in index.search("red", 50, within="yard")} == {"yard"}


@pytest.mark.database
def test_a_killed_indexer_and_a_restarted_database_end_whole(url, server, trained, tbps, refused, monkeypatch):
    paths = write_camera("gate", 200)
    model, put, pauses = trained("cmpm"), PostgresStore._put_files, iter([0, 600])
    with monkeypatch.context() as patch:  # it stalls within its second transaction, or it might finish before the kill
        patch.setattr(PostgresStore, "_put_files", lambda *arguments: (put(*arguments), time.sleep(next(pauses)))[0])
        running = indexer("gate", url, model)
    while not (Database(url).has_index() and open_store(url).count()):
        assert running.is_alive()
        time.sleep(0.01)
    os.killpg(running.pid, signal.SIGKILL)
    running.join()
    index, original = Index(url), PostgresStore.add
    assert (count := len(index)) < 190

    def add_and_stop(*arguments):
        original(*arguments)
        server.run("stop")

    with monkeypatch.context() as patch:
        patch.setattr(PostgresStore, "add", add_and_stop)
        patch.setattr("tbps.search.indexing.updating.RETRY_SECONDS", ())
        assert "Check that the server is running" in refused("index", "gate", out=url, batch_size=4)
    answer = TestClient(create_app(index), "http://127.0.0.1").get("/api/search?q=red")
    assert answer.status_code == 503 and "Check that the server is running" in answer.json()["error"]
    server.run("start")
    assert count < len(index) < 200
    tbps("index", "gate", out=url)
    assert [match.path for match in everyone(url)] == sorted(paths) and len(index.search("red", 300)) == 200


@pytest.mark.database
def test_an_update_outlasts_a_restart_and_mends_a_doubled_folder(url, server, trained, tbps, monkeypatch):
    paths = write_camera("gate", 8)
    original = PostgresStore.add

    def add_and_restart(*arguments):
        monkeypatch.setattr(PostgresStore, "add", original)
        original(*arguments)
        server.run("stop"), server.run("start")

    monkeypatch.setattr(PostgresStore, "add", add_and_restart)
    tbps("index", "gate", model_path=trained("cmpm"), out=url, batch_size=4)
    assert [match.path for match in everyone(url)] == paths

    forget(url, "gate/7.png")
    server.sql("UPDATE tbps.sources SET host = 'old'", url)
    server.sql(f"INSERT INTO tbps.sources (host, root) SELECT '{socket.gethostname()}', root FROM tbps.sources", url)
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("tbps.search.stores.postgres.twins_of", lambda *_: [])
        tbps("index", "gate", out=url)
    assert len(everyone(url)) == 14
    Path(write_camera("other", 1)[0]).replace(paths.pop())  # only the first part knows that this name is forgotten
    Path(paths.pop(0)).unlink()
    for host in (socket.gethostname(), "old"):
        monkeypatch.setattr("socket.gethostname", lambda host=host: host)
        assert "0 images encoded" in tbps("index", "gate", out=url).out
        assert [match.path for match in everyone(url)] == paths


@pytest.mark.database
def test_machines_keep_to_their_own_files_and_share_the_model(url, trained, tbps, refused, monkeypatch):
    write_camera("site/gate", 3), write_camera("yard", 2)
    tbps("index", "site", model_path=shutil.copytree(trained("cmpm"), "run"), out=url)
    shutil.rmtree("run")
    assert "would add some files twice" in refused("index", "site/gate", out=url)
    monkeypatch.setattr("socket.gethostname", lambda: "another")
    assert "a different model" in refused("index", "yard", model_path=trained("nafs"), out=url)
    assert "2 images encoded, 0 unchanged, 0 dropped" in tbps("index", "yard", out=url).out
    assert "0 images encoded, 3 unchanged" in tbps("index", Path("site").rename("mounted"), out=url).out
    shutil.copy("yard/0.png", "mounted/copy.png")
    tbps("index", "mounted", out=url)
    assert forget(url, Path("yard/0.png").resolve()).files == ["0.png", "copy.png"] and len(Index(url)) == 4

    monkeypatch.setattr("socket.gethostname", lambda: "a third")
    Path("case/gate").mkdir(parents=True)
    shutil.copy("mounted/gate/1.png", "case/gate")
    assert "1 images encoded, 0 unchanged, 0 dropped" in tbps("index", "case", out=url).out
    assert "would add some files twice" in refused("index", "mounted/gate", out=url)
    index = Index(url)
    assert index.store.cameras() == ["case/gate", "mounted/gate", "yard"]
    assert [len(index.search("red", within=name)) for name in ("gate", "mounted/gate", "case", "yard")] == [4, 3, 1, 1]
    assert forget(url, Path("yard").resolve()).items == 1 and len(index) == 4


@pytest.mark.database
def test_a_backup_holds_up_no_indexer_and_forget_rewrites_one_block(url, server, small_blocks, monkeypatch):
    monkeypatch.setattr(blocks, "REWRITE_WAIT", 0.05)
    store, vectors = filled(url, 1500)
    files = "SELECT relfilenode FROM pg_class WHERE relname ~ '^sightings_[0-9]+$' ORDER BY relname"
    with psycopg.connect(url) as backup, (part := store.parts()[0]).changing():
        backup.execute("LOCK TABLE tbps.sightings IN ACCESS SHARE MODE")
        part.add({File(b"%d.jpg" % n, 1, 0, 0, 0, 1e9): A_CROP for n in range(700)}, {"embedding": vectors[:700]})
        assert store.nearest(vectors[900], 1, Filter())[0].number == 900
    before = server.sql(files, url)
    monkeypatch.setattr(blocks, "REWRITE_WAIT", 5)  # autovacuum may have the table for a moment
    forget(url, 1400)
    assert [old != new for old, new in zip(before, server.sql(files, url), strict=True)] == [False, True, False]


@pytest.mark.database
def test_forget_says_so_if_an_older_transaction_holds_the_rows(url, server, monkeypatch):
    _, vectors = filled(url, 20)
    monkeypatch.setattr(blocks, "PATIENCE_SECONDS", 0.2)
    with psycopg.connect(url) as backup:
        backup.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        with pytest.raises(UserError, match=r"such as a backup.*Repeat the command"):
            forget(url, 3)
    forget(url, 3)
    assert vectors[3].astype("<f2").tobytes() not in server.everything_in(url)


def recorded(url, folder, names):
    """Adds these files with no model, as if taken one a second. It writes those that are not there."""
    info = IndexInfo(folder, ModelRecord({}, "", "", {"embedding": [2]}, {}))
    files = {}
    for second, name in enumerate(names):
        (path := Path(folder, name)).parent.mkdir(parents=True, exist_ok=True)
        if not path.exists():
            path.write_bytes(os.urandom(8))
        files[File(*FoundFile.of(name.encode(), path.stat()), file_digest(path), 1e9 + second)] = A_CROP
    with (store := create_store(url, Path(folder), info)).changing():
        store.add(files, {"embedding": np.ones((len(files), 2))})


@pytest.mark.database
def test_a_folder_is_known_under_a_new_host_name_by_its_newest_files(url, monkeypatch):
    def files_known(folder, host):
        monkeypatch.setattr("socket.gethostname", lambda: host)
        return store_to_update(url, Path(folder)).count()

    recorded(url, "site", [f"{second}.jpg" for second in range(50)])
    for second in range(47):
        Path(f"site/{second}.jpg").unlink()
    assert files_known("site", "a new container") == 50
    assert files_known(Path("site").rename("mounted"), "one with another mount") == 50
    assert files_known(shutil.copytree("mounted", "evidence"), "a colleague's") == 0
    shutil.copytree(Path("mounted").rename("backup"), "mounted")
    assert files_known("mounted", "one with a restored volume") == 50
    for path in Path("mounted").iterdir():
        path.write_bytes(os.urandom(8))
    assert files_known("mounted", "one with other cameras") == 0
    shutil.copy("backup/49.jpg", "mounted")  # one file in common makes no doubled folder
    assert files_known("mounted", "one with other cameras") == 0 and open_store(url).count() == 50


@pytest.mark.database
def test_a_path_is_forgotten_from_a_folder_that_was_indexed_twice_but_not_from_two_machines(url, server, monkeypatch):
    def index_under(host, names):
        monkeypatch.setattr("socket.gethostname", lambda: host)
        server.sql(f"INSERT INTO tbps.sources (host, root) VALUES ('{host}', '{Path('site').resolve()}')", url)
        with monkeypatch.context() as earlier_release:
            earlier_release.setattr("tbps.search.stores.postgres.twins_of", lambda *_: [])
            recorded(url, "site", names)

    recorded(url, "site", ["gate/old.jpg", "gate/both.jpg", "yard/both.jpg"])
    Path("site/gate/old.jpg").unlink()
    index_under("a new container", ["gate/both.jpg", "yard/both.jpg", "yard/new.jpg"])
    assert forget(url, "site/yard/new.jpg").items == 1
    assert forget(url, "site/gate").items == 3
    Path("site/yard/both.jpg").write_text("what another machine saw")
    index_under("another machine", ["yard/both.jpg"])
    with pytest.raises(UserError, match="could lie in"):
        forget(url, "site/yard/both.jpg")


@pytest.mark.database
def test_forget_goes_before_a_waiting_watcher_and_neither_holds_up_the_others_scrub(url, server, monkeypatch):
    monkeypatch.setattr(blocks, "PATIENCE_SECONDS", 5)
    _, vectors = filled(url, 20)
    Path("yard").mkdir()
    running, waiting = (store_to_update(url, Path(name)) for name in ("clips", "yard"))

    def update():
        with waiting.changing():
            return open_store(url).count()

    def both_wait():
        return server.sql("SELECT count(*) >= 2 FROM pg_stat_activity WHERE query ~ '^SELECT pg_(try_)?advisory'")[0][0]

    def until(condition):
        deadline = time.monotonic() + 30
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.05)

    with ThreadPoolExecutor(2) as pool, running.changing():
        assert not running.is_wanted()
        forgetting = pool.submit(forget, url, 3)
        until(running.is_wanted)
        updating = pool.submit(update)
        until(both_wait)
        running.erase([b"cam0/0.jpg"])
        running.scrub()
    assert forgetting.result().items == 1 and updating.result() == 18
    content = server.everything_in(url)
    assert [vectors[number].astype("<f2").tobytes() in content for number in (0, 3, 4)] == [False, False, True]


@pytest.mark.database
def test_emptied_blocks_are_dropped(url, server, small_blocks):
    store, vectors = filled(url, 2100)
    with (part := store.parts()[0]).changing():
        part.erase((), [*range(1030), *range(2048, 2100)])
        part.scrub()
        assert server.sql("SELECT tablename FROM pg_tables WHERE tablename ~ '^sightings_'", url) == [("sightings_1",)]
        assert server.sql("SELECT min(id) > 64 FROM tbps.cells", url) == [(True,)]
        assert vectors[0].astype("<f2").tobytes() not in server.everything_in(url)
        part.add({File(b"new.jpg", 1, 0, 0, 0, 2e9): A_CROP}, {"embedding": vectors[:1]})
    assert [store.nearest(vectors[row], 1, Filter())[0].number for row in (0, 1500)] == [2100, 1500]


@pytest.mark.database
def test_an_administrators_database_works_or_gives_its_reason(url, server, small_blocks):
    server.sql("CREATE ROLE ann LOGIN")
    as_ann = url.replace("tbps@", "ann@")
    for reason, mend in (
        ("permission denied to create extension.*Must be superuser", 'CREATE EXTENSION vector SCHEMA "Add-ons"'),
        ("permission denied for schema Add-ons.$", 'GRANT USAGE ON SCHEMA "Add-ons" TO ann'),
        ("permission denied for database test_[0-9]+.$", "CREATE SCHEMA tbps AUTHORIZATION ann"),
    ):
        with pytest.raises(UserError, match=reason):
            recorded(as_ann, "site", ["a.jpg"])
        server.sql(f'CREATE SCHEMA IF NOT EXISTS "Add-ons"; {mend}', url)
    server.sql("CREATE PUBLICATION everything FOR ALL TABLES", url)
    server.sql("ALTER ROLE ann SET default_transaction_isolation = 'repeatable read'")
    for limited in ("statement", "lock", "idle_in_transaction_session"):
        server.sql(f"ALTER ROLE ann SET {limited}_timeout = '1s'")
    store, vectors = filled(as_ann, 1100)
    other = open_store(as_ann)
    with ThreadPoolExecutor(1) as pool, store.database.writing():
        second_writer = pool.submit(other.erase, [b"cam0/0.jpg"])
        time.sleep(2)
    second_writer.result()
    assert forget(as_ann, 5).items == 1 and store.count() == 1098
    assert store.nearest(vectors[9], 1, Filter())[0].number == 9


@pytest.mark.database
def test_only_the_owners_role_changes_an_index_and_it_owns_every_block(url, server, small_blocks):
    server.sql("CREATE ROLE eve LOGIN; CREATE ROLE bob LOGIN")
    server.sql("CREATE EXTENSION vector; CREATE SCHEMA tbps AUTHORIZATION eve", url)
    as_eve, as_bob = url.replace("tbps@", "eve@"), url.replace("tbps@", "bob@")
    _, vectors = filled(as_eve, 1000)
    server.sql("GRANT ALL ON SCHEMA tbps TO bob; GRANT ALL ON ALL TABLES IN SCHEMA tbps TO bob", url)
    store = open_store(as_bob)
    with pytest.raises(UserError, match="Connect as eve, or join that role"):
        forget(as_bob, 3)
    assert store.nearest(vectors[3], 1, Filter())[0].number == 3
    server.sql("GRANT eve TO bob")
    with (part := store.parts()[0]).changing():
        part.add({File(b"%d.jpg" % n, 1, 0, 0, n, 1e9): A_CROP for n in range(2000, 2050)}, {"embedding": vectors[:50]})
    assert forget(as_bob, 3).items == forget(as_eve, 1040).items == 1


@pytest.mark.database
def test_an_old_server_and_a_pooler_in_transaction_mode_are_refused(url, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(UserError, match="at least PostgreSQL 13"):
        patch.setattr(psycopg.ConnectionInfo, "server_version", 12_00_22)
        recorded(url, "site", ["a.jpg"])
    filled(url, 20)
    monkeypatch.setattr(psycopg.ConnectionInfo, "backend_pid", -1)  # as a pooler in session mode makes it up
    assert forget(url, 3).items == 1
    with psycopg.connect(url, autocommit=True) as first, psycopg.connect(url, autocommit=True) as second:
        for pool in (cycle([first]), cycle([first, second])):
            monkeypatch.setattr(Connection, "execute", lambda _, *query, pool=pool: next(pool).execute(*query))
            with pytest.raises(UserError, match="pooler in transaction mode"):
                forget(url, 4)
        assert "tbps" not in first.execute("SHOW search_path").fetchone()[0]


def test_a_misplaced_address_shows_no_password_and_makes_no_folder(tbps, trained, models, data, blobs):
    write_camera("gate", 2)
    model = {"model_path": trained("cmpm")}
    addresses = [
        f"postgress://ann:{SECRET}@db/search",
        f"postgress://ann:my {SECRET}@db/search",
        f"jdbc:postgresql://db/search?user=ann&password=a&{SECRET}",
        f"host=db password={SECRET}",
        f"host=db password = 'it\\'s {SECRET}' dbname=search",
    ]
    runs = [
        tbps("index", "gate", **model, out=place, status=2)
        for place in (*addresses, f"ann:{SECRET}@db/search", f"postgresql//ann:{SECRET}@db", "host=db dbname=search")
    ]
    assert all("postgresql://USER@HOST/DATABASE" in run.err for run in runs)
    runs += [tbps("crop", "gate", out=address, status=2) for address in addresses]
    address = addresses[0]
    runs += [
        tbps("export", trained("cmpm"), out=address, status=2),
        tbps("sample", address, status=2),
        tbps("search", f"password={SECRET} options={'x' * 300}", "red", status=2),  # too long for a file's name
        tbps("check", image_dir=data, json=address, status=2),
        tbps("train", *as_flags(tiny.flags_for("cmpm", models, data, checkpoint_dir=address)), status=2),
        tbps("test", "--image_dir", address, **model, image_dir=addresses[1], status=2),
    ]
    for call in (lambda: Index.build("gate", address), lambda: crop("gate", address), lambda: Index(Path(address))):
        with pytest.raises(UserError) as refusal:
            call()
        assert SECRET not in str(refusal.value)
    assert SECRET not in "".join(run.out + run.err for run in runs) and [*Path().iterdir()] == [Path("gate")]


@pytest.mark.database
def test_no_password_is_shown_or_saved(url, server, trained, tbps):
    write_camera("gate", 2)
    given = url.replace("tbps@", f"tbps:{SECRET}@")
    runs = [
        tbps("index", "gate", model_path=trained("cmpm"), out=given),
        tbps("search", given, "red", csv="found.csv"),
        tbps("forget", f"{url}&password={SECRET}", 0),
        tbps("forget", given, 77, status=2),
        tbps("search", given.replace("/test_", "/absent_"), "red", status=2),
        tbps("search", given.replace(SECRET, f"a@{SECRET}/b"), "red", status=2),
        tbps("search", given.replace(SECRET, f"%{SECRET}"), "red", status=2),
        tbps("search", given.replace("postgresql", "mysql"), "red", status=2),
        tbps("index", given, out="index", status=2),
        tbps("crop", "gate", given, out="crops", status=2),
    ]
    assert SECRET not in "".join(run.out + run.err for run in runs)
    assert SECRET.encode() not in everything_in(".") + everything_in(os.environ["TBPS_CACHE"]) + server.everything_in(
        url
    )
