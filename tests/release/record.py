"""Records what a release stores. Run it in a checkout of that release, so that its own code writes every file.

python -m tests.release.record tests/release/COMMIT.tar.xz

interface.json   its flags, routes, recipes and public names
runs/            a run of each method, stopped within its second epoch, with its scores and what it went on to reach
finished/        two whole runs, with their scores; exports/ and sweep/ are what their names say
indexes/         indexes in folders and dumps of databases, with their answers before and after an update
sources/         what was indexed; later/ has the files that arrive before that update
jobs/            `adapt`, `distil`, `caption` and `crop`, each interrupted, with what it went on to give
team/            a file of users and an audit log
"""

import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from contextlib import chdir, contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

os.environ.update(HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="", ORT_DISABLE_TELEMETRY="1")

import numpy as np
import torch
from PIL import Image, ImageOps

import tbps
from tbps.cli import main
from tbps.models.two_branch import _tiny_resnet
from tbps.settings import resolve
from tests import tiny
from tests.database import running_server
from tests.helpers import ROOT, as_flags, signal_after_updates
from tests.release import interface
from tests.videos import Blobs, scene, write_video

SIZES = {"hidden_size": 8, "intermediate_size": 12}  # trained weights do not compress
CHANGES = {
    "nafs": {"model_path": "models/cnn.pth", "staircase_stages": 3, "feature_size": 8},
    "cmpm": {"model_path": "models/cnn.pth", "cnn_stages": 2, "lstm_size": 8, "feature_size": 8},
}
KEPT_WHOLE = ("best", "attributes")  # these have hubs and refitted heads only once they are finished
MODEL = "finished/best"
TWO_PM = 1772370000  # on 2026-03-01, in Berlin
TEN_YEARS_AGO = TWO_PM - 3652 * 86400
SWEEP = """format_version = 1
recipe = "best"
seeds = [0, 1]
[settings]
backbone = "models/siglip"
image_dir = "data"
image_size = "64x32"
frozen_layers = 2
batch_size = 8
num_epoches = 1
[variants.only]
"""


def run(*arguments, status=0, **flags):
    assert main([*map(str, arguments), *as_flags(flags)]) == status


def write_json(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(json.dumps(content))


@contextmanager
def put_back(*folders):
    """Undoes whatever happens to these folders meanwhile."""
    with tempfile.TemporaryDirectory() as scratch:
        copies = {folder: shutil.copytree(folder, Path(scratch, folder)) for folder in folders}
        yield
        for folder, copy in copies.items():
            shutil.rmtree(folder)
            shutil.copytree(copy, folder)


def saving_progress_at_once():
    return patch("tbps.footage.scanning.SEGMENT_SECONDS", 0)


def record_interface():
    recipes = ["", *sorted(path.stem for path in (ROOT / "tbps/recipes").glob("*.toml"))]
    offered = {
        "flags": interface.flags(),
        "routes": interface.routes(),
        "recipes": {recipe: resolve({"recipe": recipe}).stored() for recipe in recipes},
        "names": {name: interface.parameters(name) for name in interface.public_names()},
    }
    write_json("interface.json", offered)


def write_models():
    with patch.dict(tiny.SIZES, SIZES):
        tiny.write_bert(Path("models/bert"))
        for kind in ("clip", "siglip"):
            tiny.write_backbone(Path("models", kind), kind)
    cnn = _tiny_resnet()[0].state_dict()
    for tensor in cnn.values():  # all channels but six are dead, and stay zero in training
        if tensor.ndim:
            tensor[6:] = 0
        if tensor.ndim > 1:
            tensor[:, 6:] = 0
    torch.save(cnn, "models/cnn.pth")


def record_scores(folder, data):
    outputs = {"json": folder / "test.json", "save_scores": folder / "scores.npy"}
    run("test", model_path=folder / "last.pth.tar", image_dir=data, **outputs)


def record_training(folder, arguments, updates, *more_to_resume, keep_in=None):
    """Stops a command after some updates, and notes what it reaches when it is repeated."""
    with signal_after_updates(updates):
        run(*arguments, status=138)
    write_json(folder / "flags.json", arguments[1:])
    with put_back(folder):
        run(*arguments, *more_to_resume)
        weights = interface.weights(folder)
        metrics = (folder / "metrics.jsonl").read_text()
        if keep_in:
            shutil.copytree(folder, keep_in)
    torch.save(weights, folder / "weights_when_finished.pt")
    (folder / "metrics_when_finished.jsonl").write_text(metrics)


def record_run(method):
    folder = Path("runs", method)
    finished = Path("finished", method) if method in KEPT_WHOLE else None
    flags = tiny.flags_for(method, Path("models"), Path("data"), checkpoint_dir=folder, **CHANGES.get(method, {}))
    record_training(folder, ["train", *as_flags(flags)], 6, "--resume", keep_in=finished)
    for one in filter(None, (folder, finished)):
        record_scores(one, flags["image_dir"])


def save(picture, path, taken=TWO_PM):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    picture.save(path, quality=95)
    os.utime(path, (taken, taken))


def film(path, *options, **keywords):
    os.utime(write_video(path, *options, **keywords), (TWO_PM, TWO_PM))


def write_crops():
    """Every file that has to stay out of the index has "out" in its name."""
    people = [Image.open(path) for path in sorted(Path("data/imgs/camera_1").iterdir())]
    for number, place in enumerate(["gate/0", "gate/1", "gate/2", "gate/3", "yard/4"]):
        save(people[number], f"sources/crops/{place}.png", TWO_PM + 5 * number)
    save(people[5], "sources/crops/gate/out_by_number.png")
    save(people[6], "sources/crops/gate/out_by_path.png")
    save(people[7], "sources/crops/out_by_folder/7.png")
    save(people[8], "sources/crops/yard/out_by_age.png", TEN_YEARS_AGO)

    save(people[5], "later/crops/yard/out_as_a_copy.png")
    save(people[5].resize((96, 256)), "later/crops/yard/out_though_resized.jpg")
    save(ImageOps.mirror(people[6]), "later/crops/yard/out_though_mirrored.png")
    save(people[9], "later/crops/gate/out_by_path.png")
    save(people[10], "later/crops/out_by_folder/10.png")
    save(people[11], "later/crops/yard/out_as_too_old.png", TEN_YEARS_AGO)
    save(Image.new("RGB", (48, 128), "green"), "later/crops/gate/new.png", TWO_PM + 60)


def erase_crops(place):
    found = tbps.Index(place).search(interface.QUERY, 99)
    (number,) = (match.number for match in found if "out_by_number" in match.path)
    tbps.forget(place, number, "gate/out_by_path.png", "out_by_folder", before="2020-01-01")


def write_footage():
    """As in `write_crops`. Besides, the red walker in gate/a.mp4 and the white figure in both.png have to stay out."""
    seconds = np.arange(30) / 10
    both = scene({"white": (40, 90, 60, 146), "green": (200, 100, 220, 156)})
    alone = scene({"white": (150, 4, 180, 88)})
    film("sources/footage/gate/a.mp4", who=["red", "blue"], started="2026-03-01T14:00:05Z")
    film("sources/footage/yard/out_by_path.mp4", seconds, who=["green"], since=8)
    film("sources/footage/out_by_folder/b.mp4", seconds, who=["blue"], size=(160, 160))
    film("sources/footage/yard/out_by_age.mp4", seconds, who=["blue"], size=(480, 160), started="2016-03-01T14:00:00Z")
    film("sources/footage/yard/c.mp4", seconds, who=["blue"], since=1, size=(240, 120))
    save(both, "sources/footage/yard/both.png")
    save(alone, "sources/footage/yard/out_by_path.png")

    film("later/footage/gate/a_trimmed.mp4", seconds, who=["red", "blue"], since=0.2, size=(640, 320))
    film("later/footage/yard/out_though_scaled.mp4", seconds, who=["green"], since=8, size=(480, 240))
    film("later/footage/out_by_folder/d.mp4", seconds, who=["blue"], size=(192, 160))
    film("later/footage/yard/out_though_renamed.mp4", seconds, who=["blue"], since=2, size=(400, 200))
    save(both, "later/footage/yard/both_saved_again.jpg")
    save(alone, "later/footage/yard/out_though_saved_again.bmp")
    save(scene({"blue": (100, 100, 120, 156)}), "later/footage/gate/new.png", TWO_PM + 60)


def erase_footage(place):
    found = tbps.Index(place).search(interface.QUERY, 99)
    (red,) = (match.number for match in found if match.path.endswith("a.mp4") and match.box[1] < 40)
    (white,) = (match.number for match in found if match.path.endswith("both.png") and match.box[0] < 100)
    never_indexed = Path("sources/footage/yard/out_before_it_was_indexed.mp4")
    never_indexed.write_bytes(Path("later/footage/yard/out_though_renamed.mp4").read_bytes() + bytes(8))
    paths = ["yard/out_by_path.mp4", "yard/out_by_path.png", f"yard/{never_indexed.name}", "out_by_folder"]
    tbps.forget(place, red, white, *paths, before="2020-01-01")
    never_indexed.unlink()


def write_recordings():
    """A walk that goes on in the recorder's next file, a recording that grows, and one whose scan is interrupted."""
    seconds = np.arange(20) / 10
    film("sources/recorder/gate/ch1_20260301140005.mp4", seconds)
    film("later/recorder/gate/ch1_20260301140007.mp4", seconds, since=2)
    growing = Path("later/recorder/hall/ch2_20260301140000.ts")
    film(growing, codec="libx264", bf="0")
    Path("sources/recorder/hall").mkdir()
    Path("sources/recorder/hall", growing.name).write_bytes(growing.read_bytes()[: growing.stat().st_size // 3])


def build_crops(place):
    tbps.Index.build("sources/crops", place, tbps.load_model("exports/onnx"))
    erase_crops(place)


def build_footage(place):
    clocks = {"time_zone": "Europe/Berlin", "clock_offset": {"yard": -90}}
    tbps.Index.build("sources/footage", place, tbps.load_model(MODEL), detect=True, detector=Blobs(), **clocks)
    erase_footage(place)


def build_recorder(place):
    model = tbps.load_model(MODEL)
    tbps.Index.build("sources/recorder", place, model, detect=True, detector=Blobs(), time_zone="Europe/Berlin")
    film("sources/recorder/yard/ch3_20260301140000.mp4")
    with saving_progress_at_once(), suppress(KeyboardInterrupt):
        tbps.Index.build("sources/recorder", place, model, detector=Blobs(stop_after=15))


def record_answers(name, place, file):
    """Updates the index at `place` with the files that arrive later."""
    source = f"sources/{name}"
    detector = None if name == "crops" else Blobs()
    before = interface.answers(tbps.Index(place), source)
    with put_back(source):
        shutil.copytree(f"later/{name}", source, dirs_exist_ok=True)
        after = interface.answers(tbps.Index.build(source, place, detector=detector), source)
    write_json(file, {"before": before, "after": after, "frames_detected": detector and detector.seen})


def dump(server, url):
    """The database as plain SQL, which needs no psql to restore it."""
    ((programs,),) = server.sql("SELECT setting FROM pg_config WHERE name = 'BINDIR'")
    lines = subprocess.check_output([f"{programs}/pg_dump", "--inserts", "--no-owner", url], text=True).splitlines()
    return "\n".join(line for line in lines if line and not line.startswith(("--", "\\", "SET ")))


def record_indexes():
    write_crops()
    write_footage()
    write_recordings()
    for name, build in {"crops": build_crops, "footage": build_footage, "recorder": build_recorder}.items():
        build(f"indexes/{name}")
        with put_back(f"indexes/{name}"):
            record_answers(name, f"indexes/{name}", f"indexes/{name}.json")

    as_if_large = patch.multiple("tbps.search.stores.postgres.blocks", MOST_UNSORTED=8, CELL_SIZE=4)
    with contextmanager(running_server)() as server, patch("socket.gethostname", lambda: "recorder"):
        for name, build in {"crops": build_crops, "footage": build_footage}.items():
            url = server.new_database()
            with as_if_large:
                build(url)
            Path(f"indexes/{name}.sql").write_text(dump(server, url))
            record_answers(name, url, f"indexes/{name}_in_database.json")


def record_jobs():
    for camera in ("gate", "yard"):
        film(f"clips/{camera}/a.mp4")
    training = {"init_from": MODEL, "batch_size": 8, "precision": "fp32", "num_workers": 0}
    flags = training | {"out": "jobs/adapt", "detect": True, "frozen_layers": 1, "validate_on": "data"}
    with patch(f"{tbps.load_detector.__module__}.load_detector", lambda *_, **__: Blobs()):
        record_training(Path("jobs/adapt"), ["adapt", "clips", *as_flags(flags)], 4)
    flags = training | {"out": "jobs/distil", "student_layers": 1, "image_size": "32x16"}
    record_training(Path("jobs/distil"), ["distil", "data/imgs", *as_flags(flags)], 4)

    tbps.caption("data/imgs", "jobs/captions_when_finished.jsonl", captioner=interface.Numbering(), per_image=2)
    with suppress(KeyboardInterrupt):
        tbps.caption("data/imgs", "jobs/captions.jsonl", captioner=interface.Numbering(3), per_image=2)

    with saving_progress_at_once(), suppress(KeyboardInterrupt):
        tbps.crop("clips", "jobs/crop", detector=Blobs(stop_after=26))
    with put_back("jobs/crop"):
        detector = Blobs()
        table = tbps.crop("clips", "jobs/crop", detector=detector).table.read_text()
    write_json("jobs/crop_when_finished.json", {"table": table, "frames_detected": detector.seen})


def record_team():
    Path("team").mkdir()
    with patch("sys.stdin", io.StringIO(interface.ANN["password"] + "\n")):
        run("users", "team/users.json", "add", "Ann")
    with interface.served("indexes/crops", "team/users.json") as client:
        client.post("/login", data=interface.ANN)
        client.get("/api/search", params={"q": "a red jacket"}).raise_for_status()


def record_files():
    record_interface()
    tbps.sample("data", identities=12)
    write_models()
    for method in tiny.METHODS:
        record_run(method)
    for form in ("bundle", "onnx"):
        run("export", f"{MODEL}/last.pth.tar", format=form, out=f"exports/{form}")
    Path("sweep.toml").write_text(SWEEP)
    with patch("tbps.utils.devices.has_fast_bf16", lambda _: False):
        tbps.sweep("sweep.toml", "sweep", in_process=True)
    record_indexes()
    record_jobs()
    record_team()
    Path("recorded_in.txt").write_text(str(Path.cwd()))
    shutil.rmtree("runs/attributes/model_best")  # it is the largest model by far, and resuming does not read it
    for unneeded in [*Path().rglob("*.log"), *Path().rglob("report.html")]:
        unneeded.unlink()


if __name__ == "__main__":
    archive = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryDirectory() as cache, chdir(scratch):
        os.environ["TBPS_CACHE"] = cache
        record_files()
        with tarfile.open(archive, "w:xz", preset=9) as files:
            for path in sorted(Path().iterdir()):
                files.add(path)
