"""A whole run: what it leaves, selects and refuses."""

import json
import shutil
import tarfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from tbps.datasets.loaders import EpochSampler, HardNegatives
from tbps.datasets.sample import write_sample
from tbps.evaluation.api import test as score
from tbps.evaluation.compare import compare
from tbps.settings import RECIPES, Settings, resolve
from tests import tiny
from tests.helpers import assert_same_run, curves, load, metrics


def test_a_run_leaves_what_the_manual_lists(tbps, demo, data):
    tbps("train", **demo | {"num_epoches": 4, "save_every": 2, "log_dir": "logs", "tensorboard": True})
    assert {path.name for path in Path("run").rglob("*.tar")} == {f"{n}.pth.tar" for n in (1, 3, "last", "best_model")}
    lines = metrics(Path("logs"))
    assert [(line["epoch"], line["step"], len(line["lr"])) for line in lines] == [(e, 4 * e + 4, 3) for e in range(4)]
    assert lines[-1]["loss"]["total"] < lines[0]["loss"]["total"]
    assert lines[0]["loss"]["total"] == pytest.approx(lines[0]["loss"]["cmpm"] + lines[0]["loss"]["cmpc"])
    best = max(lines, key=lambda line: (line["val"]["t2i"]["rank1"], line["val"]["t2i"]["mAP"]))
    assert (load("run/model_best/best_model.pth.tar")["epoch"], load("run/last.pth.tar")["epoch"]) == (best["epoch"], 3)
    tbps("test", model_path="run", image_dir=data, epoch_start=1, json="all.json")
    assert [result["epoch"] for result in json.loads(Path("all.json").read_text())] == [1, 3]
    assert "so its best model is scored" in tbps("test", model_path="run", image_dir=data, epoch_start=10).out

    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator("logs/tensorboard").Reload().Scalars("loss/total")
    assert [event.value for event in events] == pytest.approx([line["loss"]["total"] for line in lines])
    events = EventAccumulator("logs/tensorboard").Reload().Scalars("lr/text")
    assert [event.value for event in events] == pytest.approx([line["lr"][2] for line in lines])
    log = Path("logs/train.log").read_text()
    assert "learning rate 0.002; " in log
    assert log.split("Best so far: ")[-1].startswith(
        f"Rank-1 {best['val']['t2i']['rank1']:.2f}, in epoch {best['epoch']}"
    )
    steps = [json.loads(line) for line in Path("logs/steps.jsonl").read_text().splitlines()]
    events = EventAccumulator("logs/tensorboard").Reload().Scalars("step/gradient_norm")
    assert [event.value for event in events] == pytest.approx([line["gradient_norm"] for line in steps])
    assert np.mean([line["loss"]["total"] for line in steps[4:8]]) == pytest.approx(lines[1]["loss"]["total"])


def test_settings_toml_repeats_the_run(tbps, trained):
    tbps("train", recipe=trained("best") / "settings.toml", checkpoint_dir="again")
    assert_same_run(trained("best"), Path("again"))


@pytest.mark.parametrize("method", tiny.METHODS)
def test_a_moved_checkpoint_alone_gives_the_logged_score(method, tbps, trained, models, data):
    shutil.copy(trained(method) / "last.pth.tar", "moved.pth.tar")
    hidden = models.rename(models.with_name("hidden"))
    try:
        tbps("test", model_path="moved.pth.tar", image_dir=tiny.data_for(method, data), split="val", json="result.json")
    finally:
        hidden.rename(models)
    result, logged = json.loads(Path("result.json").read_text()), metrics(trained(method))[-1]["val"]
    assert all(result[direction] == logged[direction] for direction in ("t2i", "i2t", "i2i"))


def test_caption_noise_and_consensus_change_an_rde_run(tbps, trained, models, data):
    for name, change in (("clean", {"caption_noise": 0}), ("undivided", {"consensus": False})):
        tbps("train", **tiny.flags_for("rde", models, data, checkpoint_dir=name, **change))
        assert metrics(Path(name))[0]["loss"] != metrics(trained("rde"))[0]["loss"]


def test_the_identity_sampler_gives_groups_of_distinct_identities():
    labels = np.repeat(np.arange(9), [1, 2, 4, 4, 5, 8, 8, 9, 12])
    sampler = EpochSampler(labels, 12, 0, pairs_per_identity=4)
    for batch in labels[sampler.batches].reshape(-1, 3, 4):
        assert (batch == batch[:, :1]).all() and len(set(batch[:, 0])) == 3
    enough = sampler.batches[labels[sampler.batches] > 1]
    assert len(set(enough)) == len(enough)
    first = list(sampler)
    sampler.set_epoch(1)
    assert list(sampler) != first
    sampler.set_epoch(0, first_batch=2)
    assert list(sampler) == first[2:]


def test_hard_negatives_put_those_who_are_described_alike_into_one_batch():
    labels = np.arange(96) // 4
    outfits = np.array(["a red coat and blue jeans", "a blue coat and red jeans", "Green Dress!"])[labels % 3]
    captions = [f"person {pair} in {outfit}" for pair, outfit in enumerate(outfits)]
    sampler = EpochSampler(labels, 8, 0, pairs_per_identity=2, hard_negatives=HardNegatives(captions, labels, 1))
    assert len(set(sampler.batches.ravel())) == sampler.batches.size >= 88
    assert all(len(set(batch)) == 4 for batch in labels[sampler.batches])
    early = outfits[sampler.batches[:6]].reshape(-1, 4)  # later on, an outfit may have nobody left
    assert (early == early[:, :1]).all() and len(set(early[:, 0])) == 3
    assert list(sampler) == list(replace(sampler)) != list(replace(sampler, hard_negatives=None))


def test_a_shortened_epoch_is_the_start_of_the_whole_one_and_a_feature_pass_still_sees_every_pair():
    labels = np.arange(40) // 4
    short = EpochSampler(labels, 4, 0, most_batches=3)
    assert list(short) == list(EpochSampler(labels, 4, 0))[:3]
    short.set_epoch(1, feature_pass=True)
    assert set(short.batches.flatten()) == set(range(40))


def test_every_recipe_is_valid_and_no_recipe_means_nafs_defaults():
    assert {resolve({"recipe": name}).method for name in RECIPES} == set(tiny.METHODS) - {"best"} | {"phrases"}
    assert resolve({}).stored() == Settings().stored()
    assert list(resolve({"recipe": "nafs", "CMPC": True}).losses) == ["cmpc"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"image_dir": "nowhere"}, "--image_dir nowhere"),
        ({"recipe": "nope"}, "no recipe 'nope'"),
        ({"recipe": "typo.toml"}, "'batchsize'. Did you mean batch_size?"),
        ({"batchsize": 3}, "Did you mean --batch_size?"),
        ({"epoches_decay": "40_20"}, "--epoches_decay 40_20"),
        ({"epoches_decay": "abc"}, "--epoches_decay 'abc'"),
        ({"lr": "nan"}, "--lr 'nan'"),
        ({"batch_size": 33}, "32 pairs"),
        ({"micro_batch_size": 1}, "BatchNorm"),
        ({"num_classes": 7}, "8 training identities"),
        ({"scheduler": "cosine", "epoches_decay": 5}, "contradicts"),
        ({"scheduler": "cosine", "lr_decay_type": "fixed"}, "contradicts"),
        ({"scheduler": "cosine", "warmup_iters": 5}, "once an epoch"),
        ({"adapt_setting": "lambda_cont"}, "no effect"),
        ({"CONT": True}, "no loss 'cont'"),
        ({"method": "nafs"}, "bilstm"),
        ({"method": "nafs", "language_model": "x", "image_model": "mobilenet_v2"}, "mobilenet_v2"),
        ({"backbone": "x"}, "not --backbone"),
        ({"recipe": "clip", "image_model": "resnet18"}, "--image_model does not apply"),
        ({"recipe": "clip", "backbone": "nobody/nothing"}, "Cannot download or open nobody/nothing"),
        ({"model_path": "nobody/nothing"}, "--no_pretrained"),
        ({"model_path": "missing.pth"}, "does not exist"),
        ({"lr": 1e30}, "not finite"),
    ],
)
def test_bad_input_gets_one_message(flags, message, refused, demo):
    Path("typo.toml").write_text("batchsize = 3")
    assert message in refused("train", **demo | flags)
    assert not list(Path().rglob("*.pth.tar"))


def test_bad_checkpoints_get_one_message(refused, trained, data):
    whole = (trained("cmpm") / "last.pth.tar").read_bytes()
    Path("cut").write_bytes(whole[: len(whole) // 2])
    torch.save({"format_version": 99}, "newer")
    torch.save({"network": Path()}, "code")
    with tarfile.open("oldest", "w", format=tarfile.PAX_FORMAT) as archive:
        archive.add("newer", "storages")
    for name, message in (("cut", "truncated"), ("newer", "newer tbps"), ("code", "run code"), ("oldest", "0676ba61")):
        assert message in refused("test", model_path=name, image_dir=data)


def test_a_flag_without_effect_is_named(tbps, demo):
    assert "have no effect: --lambda_cont" in tbps("train", **demo, lambda_cont=0.3).out


def test_a_run_is_replaced_only_when_asked(tbps, refused, demo):
    del demo["checkpoint_dir"]
    tbps("train", **demo, nsave="mine", save_every=1)
    before = Path("runs/mine/last.pth.tar").read_bytes()
    assert "--overwrite" in refused("train", **demo, nsave="mine", seed=1)
    assert "--image_dir" in refused("train", **demo | {"image_dir": "nowhere"}, nsave="mine", overwrite=True)
    assert Path("runs/mine/last.pth.tar").read_bytes() == before
    tbps("train", **demo, nsave="mine", seed=1, overwrite=True)
    assert Path("runs/mine/last.pth.tar").read_bytes() != before and not Path("runs/mine/0.pth.tar").exists()


def test_further_sets_keep_their_identities_apart(tbps, refused, signal_after, demo, data):
    write_sample(Path("second"), 20)
    write_sample(Path("third"), 6)
    more = ("--also_train_on", "second", "--also_train_on", "third")
    tbps("train", *more, **demo | {"checkpoint_dir": "whole"})
    assert load("whole/last.pth.tar")["network"]["objective.W"].shape[1] == 8 + 14 + 4
    line = metrics(Path("whole"))[0]
    assert (line["step"], line["val"]["images"]) == (26 * 4 // 8, 4)
    assert score("whole", image_dir=data)["trained_on"] == "people + second + third"
    signal_after(3)
    tbps("train", *more, **demo, status=138)
    assert "set 3" in refused("train", *more[:2], **demo, resume=True)
    shutil.move("third", "moved")
    tbps("train", *more[:3], "moved", **demo, resume=True)
    assert_same_run(Path("whole"), Path("run"))
    assert "already has" in refused("train", **demo, also_train_on=data, overwrite=True)


def test_eval_steps_selects_within_an_epoch_and_resumes_exactly(tbps, signal_after, demo, data, monkeypatch):
    flags = demo | {"num_epoches": 2, "batch_size": 4, "ema_decay": 0.5, "cnn_dropout_keep": 0.8}
    tbps("train", **flags | {"checkpoint_dir": "plain"})
    scores = iter([1, 3, 2, 9, 4, 5, 2] * 2)  # of the validations in each of the two runs; a 2 is at an epoch's end
    monkeypatch.setattr("tbps.training.trainer.selection_score", lambda *_: [next(scores)])
    tbps("train", **flags | {"checkpoint_dir": "whole"}, eval_steps=3)
    for updates in (3, 6, 1):
        signal_after(updates)
        tbps("train", **flags, eval_steps=3, resume=True, status=138)
    tbps("train", **flags, eval_steps=3, resume=True)
    assert_same_run(Path("whole"), Path("run"))
    lines = metrics(Path("run"))
    assert [[found["step"] for found in line["val_steps"]] for line in lines] == [[3, 6], [9, 12, 15]]
    assert curves(Path("run")) == curves(Path("plain"))
    result = score("run", image_dir=data, split="val", json="run/val.json")
    assert (result["step"], result["epoch"], result["selected_on"]) == (9, 1, "val")
    assert [row["scores"]["mAP"]["mean"] for row in compare("run")] == [
        lines[1]["val_steps"][0]["val"]["t2i"]["mAP"]
    ] * 2
