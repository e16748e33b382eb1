"""Recipes that build on another, and flags that have no effect."""

from pathlib import Path

import torch

from tbps.settings import resolve
from tests.helpers import load, metrics


def test_a_recipes_base_stretches_as_the_flag_does(demo):
    Path("long.toml").write_text('base = "demo"\nnum_epoches = 30')
    assert resolve({"recipe": "long.toml"}).stored() == resolve({"recipe": "demo", "num_epoches": 30}).stored()
    assert resolve({"recipe": "long.toml"}).epoches_decay == (25,)


def test_a_run_that_the_release_started_from_such_a_recipe_goes_on_unstretched(tbps, signal_after, demo):
    Path("short.toml").write_text('base = "demo"\nnum_epoches = 2')
    del demo["num_epoches"]
    flags = demo | {"recipe": "short.toml", "resume": True}
    signal_after(2)
    tbps("train", **flags, epoches_decay=5, status=138)
    content = load("run/last.pth.tar")
    del content["settings"]["from_recipe"]
    torch.save(content | {"format_version": 1}, "run/last.pth.tar")
    signal_after(1)
    tbps("train", **flags, status=138)
    tbps("train", **flags)
    assert [line["lr"][0] for line in metrics(Path("run"))] == [2e-3, 2e-3]


def test_flags_that_do_nothing_are_named(tbps, demo, data):
    done = tbps("train", "--image_dir", "first", **demo, holdout=0.2, split_seed=1, back_translation=0.5)
    assert "no effect: --holdout, --split_seed" in done.out and "--back_translation has no effect" in done.out
    assert "first is ignored" in done.err and "plateau_patience" not in done.out
