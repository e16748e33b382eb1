"""The real commands and scripts."""

import json
import os
import re
import subprocess
import sys

import pytest

from tbps.cli import main
from tbps.cli.parser import build_parser
from tbps.settings import ABOUT
from tests.helpers import ROOT, run_python


def run_script(name, *arguments, cwd, **environment):
    line = ["bash", ROOT / "scripts" / name, *map(str, arguments)]
    done = subprocess.run(line, cwd=cwd, env=os.environ | environment, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr[-4000:]
    return done


@pytest.fixture(scope="module")
def demo_script(tmp_path_factory):
    """The demo's folder and its process. Python lists on stderr what each of its commands imports."""
    folder = tmp_path_factory.mktemp("demo")
    environment = {"PYTHON": sys.executable, "PYTHONPROFILEIMPORTTIME": "1"}
    return folder / "demo run", run_script("demo.sh", folder / "demo run", cwd=folder, **environment)


@pytest.mark.slow
def test_the_demo_learns_searches_and_reports(demo_script):
    folder, done = demo_script
    result = json.loads((folder / "test.json").read_text())
    assert result["t2i"]["rank1"] >= 10 * 100 * 2 / result["images"]  # each person has two images
    *_, match, report = filter(None, done.stdout.splitlines())
    assert match.endswith(".png") and report.endswith("demo run/report.html")


@pytest.mark.slow
def test_training_loads_no_module_of_search_or_footage(demo_script):
    processes = demo_script[1].stderr.split("import time: self [us]")
    training = next(imports for imports in processes if "tbps.training.trainer" in imports)
    assert not re.findall(r"tbps\.(?:search|footage)\b.*", training)


def test_a_sweep_trains_tests_and_compares_each_seed(data, tmp_path, tbps):
    """The script only lists its commands, and they then run here, so that PyTorch is not imported for each."""
    listed = run_script(
        "sweep.sh", "demo", data, tmp_path, "3 4", "--num_epoches", 1, cwd=tmp_path, PYTHON="echo"
    ).stdout
    output = "".join(tbps(*line.removeprefix("-m tbps").split()).out for line in listed.splitlines())
    assert (tmp_path / "seed_4/test.json").exists() and output.count("±") > 10


@pytest.mark.parametrize(("arguments", "status"), [("--help", 0), ("--lr=fast", 2), ("--image_dir=nowhere", 2)])
def test_help_and_flag_errors_do_not_wait_for_pytorch(arguments, status):
    done = run_python("-X", "importtime", "train.py", arguments)
    assert done.returncode == status and "tbps.cli" in done.stderr
    assert not re.search("torch|pyarrow", done.stderr) and "Traceback" not in done.stderr


def test_help_shows_the_common_flags_and_help_all_shows_every_one(capsys):
    def flags_in(arguments):
        with pytest.raises(SystemExit):
            main(["train", *arguments])
        return set(re.findall(r"^  (--[\w-]+)", capsys.readouterr().out, re.MULTILINE))

    common, every = flags_in(["--help"]), flags_in(["--help-all"])
    assert {"--image_dir", "--epoches_decay", "--help-all"} <= common < every and len(common) <= 50
    assert {f"--{name}" for name, about in ABOUT.items() if about.flag} <= every


def test_help_shows_the_defaults_of_the_recipe(capsys):
    for arguments, rate in (([], "0.0002"), (["--recipe", "irra"], "1e-05"), (["--method", "irra"], "1e-05")):
        with pytest.raises(SystemExit):
            main(["train", *arguments, "--help"])
        assert f"with --backbone (default: {rate})" in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("weight_decay", "wd"),
        ("data", "image_dir"),
        ("learning-rate", "lr"),
        ("epochs", "num_epoches"),
        ("sed", "seed"),
    ],
)
def test_a_flag_of_another_code_base_gets_the_right_hint(typed, meant, refused):
    assert f"Did you mean --{meant}?" in refused("train", f"--{typed}", "1")


def test_sample_does_not_replace_a_data_set(tbps, refused):
    tbps("sample", "set", identities=3)
    assert "already holds" in refused("sample", "set")


@pytest.mark.parametrize("typed", ["12 13 --yes", "--yes 12 13", "12 --yes 13"])
def test_a_flag_may_stand_among_the_other_arguments(typed):
    parse = build_parser().parse_command
    assert parse(["forget", "index", *typed.split()]) == parse(["forget", "--yes", "index", "12", "13"])
