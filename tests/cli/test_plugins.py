"""Plug-ins in a folder outside the checkout, against the installed wheel. Each step is a process of its own."""

import csv
import json
import os
import runpy
import shutil
import subprocess
import sys
import zipfile
from importlib import import_module
from pathlib import Path

import pytest

from tbps import UserError, compare, export_model, load_model, sweep, train
from tbps.models.dual_encoder import DualEncoder
from tbps.models.model import method_class
from tbps.models.two_branch import TwoBranch
from tbps.settings import changed_settings, register_method, resolve
from tests import tiny
from tests.helpers import ROOT, TORCHRUN, as_flags, assert_same_run, forked, load, metrics, run_forked, run_python


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The unpacked wheel."""
    folder = tmp_path_factory.mktemp("wheel")
    source = shutil.copytree(
        ROOT, folder / "source", ignore=shutil.ignore_patterns(".*", "__pycache__", "runs", "build", "*.egg-info")
    )
    built = run_python("-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "-w", folder, source)
    assert built.returncode == 0, built.stderr
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        wheel.extractall(folder / "site")
    return folder / "site"


@pytest.fixture
def python(site, tmp_path):
    """Runs Python in a folder that holds only a copy of the examples."""
    shutil.copytree(ROOT / "examples", "mine")

    def run(*arguments):
        done = run_python(*arguments, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)})
        assert done.returncode == 0, done.stderr[-4000:]
        return done

    return run


def script(site, code):
    """Runs the code in a process that has only PyTorch and the other libraries imported, and takes tbps from `site`."""
    Path("script.py").write_text(f"import tbps\nassert tbps.__file__.startswith({str(site)!r})\n{code}")
    done = run_forked("script.py", path=[site])
    assert done.returncode == 0, done.stderr[-4000:]
    return done


def commands(site, *lines):
    """Runs these commands in one such process, which prints their exit statuses last."""
    lines = [list(map(str, line)) for line in lines]
    return script(site, f"from tbps.cli import main; print([main(line) for line in {lines!r}])")


def test_the_lora_example_trains_only_its_changes(models, data):
    flags = tiny.flags_for("best", models, data, lora_rank=2, lr=0.01, select_on="last", num_epoches=1)
    lines = ["train", "--method", "lora", *as_flags(flags)], ["test", "--model_path", "runs/best", "--image_dir", data]
    for line in lines:
        (process := forked(*line, "--plugin", ROOT / "examples/lora.py")).join()
        assert process.exitcode == 0
    start = load_model(backbone=models / "siglip").model.state_dict()
    trained = load("runs/best/last.pth.tar")["network"]
    assert all(trained[name].equal(weight) for name, weight in start.items())
    changes = [weight for name, weight in trained.items() if name.endswith(".lora.up")]
    assert len(changes) == 4 and all(weight.shape[1] == 2 and weight.any() for weight in changes)


PULL = """
import tbps
from tbps.methods.cmpm import Cmpm
from pull_parts.sizes import SIZE
tbps.register_loss("pull")(lambda batch: SIZE * batch.cosines.mean())
tbps.register_method("pulled")(type("Pulled", (Cmpm,), {}))
"""


@pytest.fixture
def pull(own_registry):
    """A plug-in that imports a module of the user's own, in a git repository."""
    Path("mine/pull_parts").mkdir(parents=True)
    Path("mine/pull.py").write_text(PULL)
    Path("mine/pull_parts/sizes.py").write_text("SIZE = 1")
    for line in ("init", "add .", "-c user.name=a -c user.email=a@example.org commit -m start"):
        subprocess.run(["git", "-C", "mine", *line.split()], check=True, capture_output=True)
    return Path("mine/pull.py")


def test_a_sweep_does_not_show_the_results_of_code_that_has_changed(pull, data):
    Path("s.toml").write_text(f"recipe = 'demo'\nplugin = '{pull}'\nseeds = [0]\n[grid]\nlosses = ['cmpm', 'pull']")
    flags = {"image_dir": data, "num_epoches": 1, "batch_size": 32, "in_process": True}
    sweep("s.toml", "out", **flags)
    first, untouched = metrics(Path("out/losses=pull/seed_0")), Path("out/losses=cmpm/seed_0/train.log").read_text()
    assert len(sweep("s.toml", "out", **flags).finished) == 2
    Path("mine/pull_parts/sizes.py").write_text("SIZE = 10")
    with pytest.raises(UserError, match=r"losses=pull.*the plug-ins' code: was"):
        sweep("s.toml", "out", **flags)
    shutil.rmtree("out/losses=pull")
    sweep("s.toml", "out", **flags)
    assert metrics(Path("out/losses=pull/seed_0"))[0]["loss"]["pull"] == pytest.approx(10 * first[0]["loss"]["pull"])
    assert Path("out/losses=cmpm/seed_0/train.log").read_text() == untouched


def test_a_plugin_that_is_named_as_a_module_records_its_own_commit(pull, demo, tbps, monkeypatch):
    monkeypatch.syspath_prepend(pull.parent.resolve())
    tbps("train", **demo | {"plugin": "pull", "losses": "pull"})
    commit = subprocess.check_output(["git", "-C", "mine", "rev-parse", "HEAD"], text=True).strip()
    assert json.loads(Path("run/run.json").read_text())["environment"]["commit of pull.py"] == commit


def test_a_run_keeps_its_code_and_goes_on_with_that_alone(pull, demo, tbps, refused, signal_after, tmp_path):
    flags = demo | {"plugin": pull.resolve(), "method": "pulled", "losses": "pull", "resume": True}
    signal_after(1)
    tbps("train", **flags, status=138)
    commit = subprocess.check_output(["git", "-C", "mine", "rev-parse", "HEAD"], text=True).strip()
    assert json.loads(Path("run/run.json").read_text())["environment"]["commit of pull.py"] == commit
    said = [Path("run", name).read_text() for name in ("settings.toml", "train.log")]
    for text in (*said, str(load("run/last.pth.tar")["settings"])):
        assert "plugins/pull.py" in text and str(tmp_path / "mine") not in text
    pull.write_text(PULL.replace("SIZE *", "-SIZE *"))
    assert "the plug-ins' code: was" in refused("train", **flags)

    shutil.rmtree("mine")  # as on another machine
    for name in ("pull", "pull_parts", "pull_parts.sizes"):
        del sys.modules[name]
    shutil.move("run", "copied")
    assert len(train("copied/settings.toml", resume=True).history) == 1
    assert "from the plug-in `pull`" in (export_model("copied", "bundle") / "README.md").read_text()
    shutil.copytree("copied", "other")
    Path("other/plugins/pull.py").write_text(PULL + "# another version")
    assert "same name as the module" in refused("train", recipe="other/settings.toml")


def test_the_loss_of_a_script_counts_as_code_but_not_the_script(own_registry):
    def digest(script):
        Path("script.py").write_text(f"import tbps\n@tbps.register_loss('own')\ndef own(batch):\n    {script}")
        runpy.run_path("script.py", run_name="__main__")
        return resolve({"losses": "own"}).plugin_digest

    assert digest("return 1") == digest("return 1\nepochs = 9") != digest("return 22")


NOTEBOOK = """
import tbps, torch
from tbps.methods.cmpm import Cmpm
MARGIN, seed = 0.2, 0
SCALES, SHIFT, calls = {"rows": [7]}, torch.tensor([5]), {"sizes": []}
SCALES["all"] = SCALES
class Sizes(tbps.Options): own_size: int = 4
def soften(x, power=2):
    calls["sizes"].append(Sizes().own_size)
    return x.clamp(min=MARGIN) ** power * SCALES["rows"][0] + SHIFT
class Base(Cmpm):
    own_losses = ("near",)
    @property
    def rescores(self): return False
@tbps.register_method("own")
class Own(Base):
    @torch.no_grad()
    def score(self, texts, images, seed=0):  # a remark
        return [soften(row) for row in Own.__base__.score(self, texts, images) * self.settings.seed]
"""


def test_a_notebooks_class_counts_as_code_with_all_that_it_uses_there(own_registry):
    def digest(old="", new=""):
        exec(NOTEBOOK.replace(old, new), {"__name__": "__main__"})
        return resolve({"recipe": "demo", "method": "own"}).plugin_digest

    edits = [("* self", "/ self"), ("0.2", "0.3"), ("min=", "max="), ("=2", "=3"), ("near", "far"), ("False", "True")]
    edits += [("[7]", "[8]"), ("[5]", "[6]")]
    assert len({digest(), *(digest(*edit) for edit in edits)}) == 1 + len(edits)
    assert digest() == digest("0.2, 0", "0.2, 1") == digest("a remark", "another") == digest("MARGIN,", "\nMARGIN,")


def test_what_a_notebooks_code_collects_is_no_change_but_an_edit_in_place_is(own_registry):
    exec(NOTEBOOK, names := {"__name__": "__main__"})
    before = resolve({"recipe": "demo", "method": "own"}).plugin_digest
    names["soften"](names["SHIFT"])
    assert names["calls"]["sizes"] and resolve({"recipe": "demo", "method": "own"}).plugin_digest == before
    names["SCALES"]["rows"][0] = 8
    assert resolve({"recipe": "demo", "method": "own"}).plugin_digest != before


def test_a_module_that_the_user_imported_is_run_as_it_is_recorded(pull, demo):
    sys.path.append(str(pull.parent.resolve()))
    import_module("pull")
    flags = demo | {"losses": "pull", "batch_size": 32}
    first = train(**flags).history[0]["loss"]["pull"]
    Path("mine/pull_parts/sizes.py").write_text("SIZE = 10")
    assert train(**flags, overwrite=True).history[0]["loss"]["pull"] == pytest.approx(10 * first)


def test_a_score_by_other_code_than_the_methods_own_is_marked_and_kept_apart(pull, demo, data, tbps):
    train(**demo, plugin=pull, method="pulled")
    flags = {"model_path": "run", "image_dir": data}
    assert "changed" not in tbps("test", **flags, plugin="run/plugins/pull.py").out
    pull.write_text(PULL.replace("{}", "{'score': lambda *given: -Cmpm.score(*given)}"))
    said = tbps("test", **flags, plugin=pull).out
    assert "has changed since" in said and "changed_code=" in said
    rows = compare("run", split="test")
    assert sorted(row["checkpoint"] for row in rows) == ["selected on val", "selected on val, CHANGED CODE"]


def test_an_index_refuses_other_code_than_it_was_encoded_with(pull, demo, data, tbps):
    train(**demo, plugin=pull, method="pulled")
    tbps("index", data / "imgs", model_path="run", plugin=pull, out="index")
    original = tbps("search", "index", "red", plugin=pull).out
    pull.write_text(PULL.replace("{}", "{'index_text': lambda *given: Cmpm.index_text(*given)}"))
    assert "--new_model" in tbps("search", "index", "red", plugin=pull, status=2).err
    tbps("index", data / "imgs", "--new_model", plugin=pull, out="index")
    assert tbps("search", "index", "red", plugin=pull).out == original
    pull.write_text(PULL)
    assert "--new_model" in tbps("search", "index", "red", plugin=pull, status=2).err


@pytest.mark.parametrize("base", ["nafs", "cmpm", "irra", "phrases", "nam", "attributes", "TwoBranch", "DualEncoder"])
def test_a_method_starts_from_the_recipe_of_its_base_class(base, own_registry):
    recipes = {"phrases": "best", "attributes": "market", "TwoBranch": "cmpm", "DualEncoder": "clip"}
    parent = {"TwoBranch": TwoBranch, "DualEncoder": DualEncoder}.get(base) or method_class(base)
    register_method("own")(type("Own", (parent,), {}))
    assert resolve({"method": "own"}).from_recipe == recipes.get(base, base)
    register_method("own")(type("Own", (parent,), {"default_recipe": "light"}))
    assert resolve({"method": "own"}).from_recipe == "light"


def test_a_plugin_that_is_left_out_is_a_change_and_an_older_run_says_that_it_cannot_tell(own_registry, caplog):
    Path("patches.py").write_text("VALUE = 1")
    patched = resolve({"plugin": "patches.py"})
    assert changed_settings(patched, resolve({})) == [f"the plug-ins' code: was {patched.plugin_digest}, is now "]
    assert not changed_settings(patched, patched) and not caplog.text
    assert not changed_settings(patched.replace(plugin_digest=""), patched) and "cannot tell" in caplog.text


def test_the_wheel_holds_only_tbps(site):
    assert {path.name.split("-")[0] for path in site.iterdir()} == {"tbps"}
    assert (site / "tbps/search/server/page/search.js").exists()
    assert (site / "tbps/evaluation/report.html").exists()


@pytest.mark.slow
def test_the_example_trains_resumes_and_is_tested_indexed_and_compared(python, site, models, data):
    flags = tiny.flags_for("best", models, data, recipe="mine/gated.toml", gate_width=8, num_workers=0)
    flags["patch_dropout"] = 0  # its draws depend on how a batch is divided among processes
    code = f"""
import signal
if __name__ == "__main__":
    flags = { {name: str(value) for name, value in flags.items()}!r}
    tbps.train(**flags, checkpoint_dir="whole")
    tbps.train(**flags, checkpoint_dir="wide", hinge_margin=0.5)
    try:
        stop = lambda line: line["step"] == 5 and signal.raise_signal(signal.SIGINT)
        tbps.train(**flags, checkpoint_dir="cut", on_step=stop)
    except tbps.Interrupted:
        pass
"""
    script(site, code)
    saved = load("cut/last.pth.tar")
    assert saved["step"] == 5 and saved["settings"]["hinge_margin"] == 0.1
    assert (
        saved["network"]["gate.0.weight"].shape[0] == 8
        and saved["network"]["objective.loss_center.centres"].shape[0] == 8
    )

    test = ("test", "--model_path", "cut", "--image_dir", data, "--split", "val", "--json", "val.json")
    index, plugin = ("index", data / "imgs", "--model_path", "cut", "--out", "index"), ("--plugin", "mine/hinge.py")
    resume = ("train", "--recipe", "cut/settings.toml", "--resume")
    done = commands(site, test, index, resume, (*test, *plugin), (*index, *plugin), ("search", "index", "red", *plugin))
    assert done.stdout.splitlines()[-1] == "[2, 2, 0, 0, 0, 0]" and done.stderr.count("with --plugin") == 2
    assert_same_run(Path("whole"), Path("cut"))
    assert json.loads(Path("val.json").read_text())["t2i"] in [line["val"]["t2i"] for line in metrics(Path("cut"))]
    assert not load("cut/last.pth.tar")["network"]["objective.loss_center.centres"].equal(
        saved["network"]["objective.loss_center.centres"]
    )

    table = python("-m", "tbps", "compare", "whole", "wide", "--format", "csv").stdout
    assert [row["hinge_margin"] for row in csv.DictReader(table.splitlines())] == ["0.1", "0.5"]

    python(*TORCHRUN, 2, "-m", "tbps", "train", *as_flags(flags), "--checkpoint_dir", "two")
    for one, two in zip(metrics(Path("whole")), metrics(Path("two")), strict=True):
        assert two["loss"] == pytest.approx(one["loss"], rel=1e-4) and one["loss"]["hinge"] > 0


@pytest.mark.slow
def test_a_model_is_used_without_the_plugin_of_its_loss(python, site, demo, data):
    flags = as_flags(demo | {"losses": "hinge,center", "hinge_margin": 0.3})
    assert not python("-m", "tbps", "train", *flags, "--plugin", "mine/hinge.py").stderr
    Path("mine/hinge.py").write_text("raise SystemExit('a checkpoint must never import anything')")
    done = commands(
        site,
        ("test", "--model_path", "run", "--image_dir", data),
        ("index", data / "imgs", "--model_path", "run", "--out", "index"),
        ("search", "index", "red"),
        ("compare", "run"),
        ("train", "--init_from", "run", "--image_dir", data),
    )
    assert done.stdout.splitlines()[-1] == "[0, 0, 0, 0, 2]" and "The loss 'hinge' comes from a plug-in" in done.stderr


SECOND_STAGE = """
import tbps
from tbps.methods.cmpm import Cmpm
from tbps.models.inputs import Inputs

class Shouting(Inputs):
    def training_text(self, caption):
        return super().training_text(caption.upper())

@tbps.register_method("contrary")
class Contrary(Cmpm):
    inputs_class = Shouting

    def score(self, texts, images):
        return -super().score(texts, images)

@tbps.register_dataset("Lines", files="people.txt")
def read(path):
    for line in path.read_text().splitlines():
        yield dict(zip(("image", "id", "split", "caption"), line.split("~")))
"""


@pytest.mark.slow
def test_a_reader_a_spawned_worker_and_an_overridden_score(python, data):
    Path("mine/contrary.py").write_text(SECOND_STAGE)
    records = json.loads((data / "reid_raw.json").read_text())
    shutil.copytree(data / "imgs", "set/imgs")
    Path("set/people.txt").write_text(
        "\n".join(f"{r['file_path']}~{r['id']}~train~{r['captions'][0]}" for r in records)
    )
    code = """
import multiprocessing, tbps
multiprocessing.set_start_method("spawn")
flags = {"plugin": "mine/contrary.py", "method": "contrary", "num_epoches": 1, "num_workers": 1, "select_on": "last"}
run = tbps.train("demo", image_dir="set", **flags)
model = run.model(num_workers=0)
match = tbps.Index.build("set/imgs", "index", model).search("red", 1)[0]
cosine = model.encode_texts("red")["embedding"] @ model.encode_images(match.path)["embedding"].T
assert abs(match.score + cosine.item()) < 1e-5, (match, cosine)
"""
    python("-c", code)
    assert "recognised as Lines" in Path("runs/demo/train.log").read_text()


LOSS = """
import tbps
class {0}Options(tbps.Options):
    {0}_steps: tuple[int, ...] = tbps.setting((1, 2), "how {0} steps")
tbps.register_loss("{0}", options={0}Options)(lambda batch: batch.cosines.sum())
"""


@pytest.mark.slow
def test_entry_points_modules_and_files_in_the_methods_folder_are_found(site, demo):
    copy = shutil.copytree(site, "site")
    Path("site/other-1.dist-info").mkdir()
    Path("site/other-1.dist-info/METADATA").write_text("Name: other\nVersion: 1\n")
    Path("site/other-1.dist-info/entry_points.txt").write_text("[tbps.plugins]\nother = installed\n")
    for name, path in (("installed", "site/installed.py"), ("named", "named.py")):
        Path(path).write_text(LOSS.format(name))
    dropped = (
        "import tbps\nfrom tbps.methods.cmpm import Cmpm\n@tbps.register_method('dropped')\nclass Dropped(Cmpm): ..."
    )
    Path("site/tbps/methods/dropped.py").write_text(dropped)
    flags = demo | {
        "method": "dropped",
        "losses": "named",
        "plugin": "named",
        "named_steps": "3,4",
        "installed_steps": 1,
    }
    done = commands(Path(copy).resolve(), ("train", *as_flags(flags)), ("train", "--help"))
    assert "how installed steps" in done.stdout and "no effect: --installed_steps" in done.stdout
    settings = load("run/last.pth.tar")["settings"]
    assert settings["named_steps"] == [3, 4] and settings["method"] == "dropped" and "installed_steps" not in settings


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("typo.py", "import tbps\n1 / 0", "ZeroDivisionError at line 2"),
        ("json.py", "", "same name as the module"),
        ("taken.py", "import tbps\ntbps.register_loss('sdm')(lambda batch: 0)", "loss 'sdm' exists already"),
        ("stolen.py", "import tbps\ntbps.register_method('nafs')(type('A', (), {}))", "method 'nafs' exists already"),
        ("bare.py", "import tbps\n@tbps.register_loss\ndef f(batch): ...", "needs a name"),
        (
            "clash.py",
            "import tbps\nclass A(tbps.Options):\n lr: int = 1\ntbps.register_loss('a', options=A)(len)",
            "'lr'",
        ),
        (
            "unset.py",
            "import tbps\nclass A(tbps.Options):\n a: int\ntbps.register_loss('a', options=A)(len)",
            "no default",
        ),
    ],
)
def test_a_faulty_plugin_gets_one_message(name, text, message, refused, monkeypatch):
    monkeypatch.setattr("sys.path", list(sys.path))
    Path(name).write_text(text)
    assert message in refused("compare", "run", plugin=name)
    assert "no plug-in file" in refused("train", plugin="absent.py")
