"""Odd input to any command gets one message, and so do --version and --help."""

import shutil
from pathlib import Path

import pytest

from tbps import Index, load_model
from tbps.inference.pytorch import TorchEncoder


def test_other_failures_are_one_message(tbps, refused, demo, trained, data):
    Path("deep.toml").write_text("lr = " + "[" * 100_000)
    assert "deep.toml" in refused("train", recipe="deep.toml")
    Index.build(data / "imgs", "index", TorchEncoder(load_model(trained("cmpm")).model))
    assert tbps("search", "index", "red").out
    shutil.rmtree("index/model.0")
    assert "had no file" in refused("search", "index", "red")
    assert tbps("search", "index", "red", model_path=trained("cmpm")).out
    assert "--image_dir" not in refused("search", "index", "red", image="a.png")
    assert "Did you mean --top_k?" in refused("search", "index", "red", "--topk=3")
    tbps("train", **demo)
    assert "no checkpoint run/lsat" in refused("train", **demo, resume=True, model_path="run/lsat")
    Path("run/deep.json").write_text("[" * 100_000)
    assert "deep.json" in refused("compare", "run")


def test_version_and_help(tbps, capsys):
    for arguments, expected in ((["--version"], "tbps 0."), (["test", "--help"], "the model: a checkpoint")):
        with pytest.raises(SystemExit):
            tbps(*arguments)
        assert expected in capsys.readouterr().out


def test_a_flag_of_irra_points_to_the_table_that_translates_it(refused):
    assert "docs/coming-from.md" in refused("train", loss_names="sdm+id+mlm")
