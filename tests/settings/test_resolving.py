"""From recipes, flags and stored runs to settings."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from tbps import train
from tbps.methods.cmpm import Cmpm
from tbps.settings import ABOUT, METHODS, RECIPES, Settings, read_recipe, resolve
from tbps.settings.legacy import BEFORE_IT_EXISTED
from tbps.settings.recipes import FOLDER, rules_of
from tbps.settings.registry import ENTRIES, Entry
from tbps.settings.resolved import inherited_settings
from tbps.training.api import training_settings
from tests.helpers import ROOT, load


def test_an_unknown_setting_is_refused():
    with pytest.raises(ValueError, match="no setting 'colour'"):
        Settings(colour=1)


def test_every_setting_since_the_release_has_a_value_for_older_files():
    released = json.loads((ROOT / "tests/release/interface.json").read_text())["recipes"][""]
    assert Settings().stored().keys() - released.keys() == BEFORE_IT_EXISTED.keys() <= ABOUT.keys()


def test_a_setting_that_this_version_does_not_know_is_named(refused, trained, data):
    content = load(trained("cmpm") / "last.pth.tar")
    content["settings"]["sparkle"] = 1
    torch.save(content, "newer.pth.tar")
    assert "'sparkle', which this version does not know" in refused("test", model_path="newer.pth.tar", image_dir=data)


def test_each_built_in_method_has_a_recipe_and_the_rules_name_settings(monkeypatch):
    monkeypatch.setattr("tbps.settings.recipes.ENTRIES", {})  # as before any method has been imported
    for method in {read_recipe(name)["method"] for name in RECIPES}:
        settings = resolve({"method": method})
        assert read_recipe(settings.from_recipe)["method"] == method if settings.from_recipe else method == "nafs"
    for rules in map(rules_of, RECIPES):
        assert {*rules.kept_of_init_from, *rules.applied_to_a_cnn} <= ABOUT.keys()


def test_a_recipe_keeps_what_it_says_of_the_starting_model():
    start = resolve({"recipe": "best", "image_size": "64x32"}).stored()
    Path("derived.toml").write_text('base = "rerank"')
    Path("copied.toml").write_text((FOLDER / "rerank.toml").read_text())
    sizes = {"rerank": (64, 32), "derived.toml": (64, 32), "copied.toml": (256, 128), "small": (128, 64)}
    assert {name: inherited_settings({"recipe": name, "init_from": "run"}, start).image_size for name in sizes} == sizes


def test_what_a_users_recipe_states_wins_over_the_starting_model():
    start = resolve({"recipe": "best", "image_size": "64x32", "hub_weight": 0.5}).stored()
    Path("mine.toml").write_text('base = "adapt"\nimage_size = "96x48"')
    settings = inherited_settings({"recipe": "mine.toml", "init_from": "run"}, start)
    assert settings.image_size == (96, 48) and settings.hub_weight == 0.5


def test_init_from_in_a_recipes_file_brings_the_shape_that_the_file_leaves_open(trained):
    start = str(trained("best"))
    Path("open.toml").write_text(f"base = 'clip'\ninit_from = {start!r}")
    Path("stated.toml").write_text("base = 'open.toml'\nmax_length = 9")
    by_flag = training_settings({"recipe": "clip", "init_from": start}).stored()
    assert by_flag["backbone"] != resolve({"recipe": "clip"}).backbone
    assert training_settings({"recipe": "open.toml"}).stored() == by_flag
    assert training_settings({"recipe": "stated.toml"}).stored() == by_flag | {"max_length": 9}


def test_a_run_from_a_recipes_init_from_resumes_once_that_model_is_deleted(trained, data):
    shutil.copytree(trained("clip"), "start")
    recipe = 'method = "clip"\nlosses = "infonce"\nimage_size = "32x32"\nbatch_size = 32'  # it names no backbone
    Path("mine.toml").write_text(f'{recipe}\ninit_from = "start"')
    train("mine.toml", image_dir=data, num_epoches=1)
    shutil.rmtree("start/model_best")
    assert len(train("mine.toml", image_dir=data, num_epoches=2, resume=True).history) == 2
    assert len(train("runs/mine/settings.toml", num_epoches=3, resume=True).history) == 3


def test_a_chain_of_the_users_recipes_stretches_its_warm_up_when_it_starts_from_a_model():
    Path("long.toml").write_text('base = "best"\nnum_epoches = 4\nwarmup_epochs = 0.5')
    Path("short.toml").write_text('base = "long.toml"\nnum_epoches = 2')
    start = resolve({"recipe": "best"}).stored()
    assert inherited_settings({"recipe": "short.toml", "init_from": "run"}, start).warmup_epochs == 0.25


@pytest.mark.parametrize("flag", ["word_dropout", "constraints_text"])
def test_the_flags_for_captions_are_idle_in_a_run_that_reads_none(flag):
    value = {"word_dropout": 0.1, "constraints_text": True}[flag]
    assert resolve({"recipe": "adapt", flag: value}).idle_flags() == [f"--{flag}"]
    assert resolve({"recipe": "best", flag: value}).idle_flags() == []


def test_fine_tuning_a_run_with_shuffled_captions_shuffles_none():
    assert inherited_settings({}, resolve({"recipe": "rde", "caption_noise": 0.5}).stored()).caption_noise == 0


def test_a_constant_rate_leaves_the_lengths_in_steps_idle():
    settings = resolve({"scheduler": "constant_lr", "warmup_iters": 5, "max_iters": 50})
    assert settings.idle_flags() == ["--warmup_iters", "--max_iters"]


def test_a_methods_settings_count_for_its_subclasses_and_not_for_its_namesakes(monkeypatch):
    monkeypatch.setattr("tbps.settings.core.METHODS", [*METHODS, "mine"])
    for bases, idle in (((Cmpm,), []), ((), ["--pool_stripes"])):
        monkeypatch.setitem(ENTRIES, "method mine", Entry(type("Cmpm", bases, {}), None))
        assert resolve({"recipe": "demo", "method": "mine", "pool_stripes": 2}).idle_flags() == idle
