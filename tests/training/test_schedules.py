import io
import math
from argparse import Namespace
from pathlib import Path

import pytest
import torch
from torch.optim.lr_scheduler import MultiStepLR, StepLR

from tbps.config import lr_scheduler
from tbps.settings import resolve
from tbps.training.plan import departures
from tbps.training.schedules import SettingOnPlateau
from tests.helpers import metrics, reference

CASES = reference("schedules")


def flags_of(family, case):
    if family == "epoches_decay":
        return {"epoches_decay": case["epoches_decay"]}
    if family == "nafs":
        warmup = {name: case[name] for name in ("warmup_epochs", "warmup_factor")}
        return warmup | {"epoches_decay": case["milestones"], "lr_decay_ratio": case["gamma"]}
    if family == "plateau":
        named = {f"plateau_{name}": case[name] for name in ("patience", "threshold", "threshold_mode", "cooldown")}
        named["plateau_metric"] = "loss" if case["mode"] == "min" else "mAP"
        return named | {"scheduler": "plateau", "lr_decay_ratio": case["decay_rate"], "end_lr": case["min_lr"]}
    flags = {"scheduler": case["kind"], "num_epoches": case["epochs"], "warmup_epochs": case["warmup_epochs"]}
    flags["warmup_type"] = case["warmup"]
    if family == "per_epoch":
        flags["warmup_lr"] = case["constant_lr" if case["warmup"] == "constant" else "first_lr"]
        flags["epoches_decay"] = case["stepsize"] or None
        return flags | {"lr_decay_ratio": case["gamma"], "warmup_recount": case["recount"]}
    flags |= {name: case[name] for name in ("warmup_factor", "cycle_epochs", "steps_per_epoch")}
    return flags | {"end_lr": 0.1 * case["floor_fraction"], "lr_decay_ratio": case["cycle_rate"]}


def make(flags):
    optimizer = torch.optim.SGD([{"params": [torch.zeros(1)], "lr": rate} for rate in (0.1, 0.01)])
    optimizer.step()
    return optimizer, lr_scheduler(optimizer, Namespace(lr=0.1, **flags))


def stored(state):
    torch.save(state, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)


def rates(flags, count, watched=None, break_at=None, rebuild=False):
    optimizer, scheduler = make(flags)
    found = []
    for time in range(count):
        if time == break_at:
            states = stored([optimizer.state_dict(), scheduler.state_dict()])
            optimizer, scheduler = make(flags)
            optimizer.load_state_dict(states[0])
            if rebuild:  # as the training loop does
                scheduler = lr_scheduler(optimizer, Namespace(lr=0.1, start_epoch=time, **flags), step=time)
            if watched or not rebuild:
                scheduler.load_state_dict(states[1])
        found.append([group["lr"] for group in optimizer.param_groups])
        scheduler.step(*([watched[time]] if watched else []))
    return [*found, [group["lr"] for group in optimizer.param_groups]]


@pytest.mark.parametrize(
    ("family", "case"),
    [
        (family, case)
        for family in ("epoches_decay", "per_epoch", "per_step", "plateau", "nafs")
        for case in CASES[family]
    ],
)
def test_rates_match_the_originals_and_survive_a_restart(family, case):
    flags, watched = flags_of(family, case), case.get("metric")
    first = case["group0_after_each_metric" if watched else "group0"]
    whole = rates(flags, len(first), watched)
    found = whole[1:] if watched else whole[:-1]
    assert [pair[0] for pair in found] == pytest.approx(first, rel=1e-8)
    assert [pair[1] for pair in found] == pytest.approx(case.get("group1", [rate / 10 for rate in first]), rel=1e-8)
    for time in range(len(first)):
        for rebuild in (False, True):
            assert rates(flags, len(first), watched, time, rebuild) == whole


@pytest.mark.parametrize("case", CASES["parameter"])
def test_a_loss_setting_moves_as_the_original_and_survives_restarts(case):
    flags = {f"adapt_{name}": case[name] for name in ("factor", "threshold", "patience", "cooldown")}
    flags |= {"adapt_setting": "lambda_cont", "lambda_cont": case["start"], "adapt_change": case["schedule_mode"]}
    flags |= {"adapt_range": case["change_range"], "adapt_metric": "loss" if case["optimize_mode"] == "min" else "mAP"}
    settings = resolve(flags)
    state = SettingOnPlateau(settings).state_dict()
    for metric, expected in zip(case["metric"], case["value_after_each_metric"], strict=True):
        adapted = SettingOnPlateau(settings)
        adapted.load_state_dict(stored(state))
        adapted.step(metric)
        assert adapted.value == pytest.approx(expected)
        state = adapted.state_dict()


def test_epoches_decay_gives_pytorchs_own_classes():
    kinds = [type(make({"epoches_decay": decay})[1]) for decay in ("20", "20_40", "20,40")]
    assert kinds == [StepLR, MultiStepLR, MultiStepLR]


def test_fixed_holds_the_rate_and_a_floor_keeps_the_groups_ratio():
    assert rates({"epoches_decay": "1", "lr_decay_type": "fixed"}, 3)[-1] == [0.1, 0.01]
    assert rates({"epoches_decay": "1", "end_lr": 0.004}, 3)[-1] == pytest.approx([0.004, 0.0004])


def test_annealed_cosines_are_irras_and_tbps_clips():
    irra = rates({"scheduler": "annealed_cosine", "num_epoches": 60, "warmup_epochs": 5, "warmup_factor": 0.1}, 59)
    expected = [0.1 + 0.9 * e / 5 if e < 5 else (1 + math.cos(math.pi * (e - 5) / 55)) / 2 for e in range(60)]
    assert [pair[0] / 0.1 for pair in irra] == pytest.approx(expected)
    flags = {"scheduler": "annealed_cosine_lr", "warmup_iters": 10, "max_iters": 50, "steps_per_epoch": 7}
    curve = [pair[0] for pair in rates(flags | {"warmup_factor": 0.01, "end_lr": 0.005}, 50)]
    assert [curve[step] for step in (0, 10, 30, 50)] == pytest.approx([0.001, 0.1, 0.0525, 0.005])


def test_a_recipes_schedule_stretches_and_a_flag_does_not():
    short = resolve({"recipe": "nafs", "num_epoches": 12})
    assert (short.epoches_decay, short.warmup_epochs) == ((4, 5, 7), 2)
    assert resolve({"recipe": "nafs", "num_epoches": 12, "warmup_epochs": 30}).warmup_epochs == 30
    assert resolve({"recipe": "tbps_clip", "num_epoches": 1}).warmup_epochs == pytest.approx(0.2)
    assert resolve({"num_epoches": 2}).epoches_decay == (50, 100)


@pytest.mark.parametrize(
    ("recipe", "flags", "implied"),
    [
        ("nafs", {"epoches_decay": [20, 40]}, {}),
        ("nafs", {"scheduler": "annealed_cosine"}, {}),
        ("nafs", {"lr_decay_type": "fixed"}, {}),
        ("tbps_clip", {"scheduler": "cosine"}, {}),
        ("irra", {"epoches_decay": [20, 40]}, {"scheduler": "step"}),  # its own has no milestones
        ("light", {"lr_decay_type": "fixed"}, {"scheduler": "step"}),
        ("rerank", {"scheduler": "plateau"}, {"warmup_epochs": 1}),  # it moves once an epoch
    ],
)
def test_a_schedule_flag_changes_only_what_it_names(recipe, flags, implied):
    assert resolve({"recipe": recipe} | flags).stored() == resolve({"recipe": recipe}).stored() | flags | implied


def test_the_log_gives_the_plan_and_every_departure_from_the_paper(tbps, signal_after, models, data):
    flags = {"image_model": "resnet_tiny", "language_model": models / "bert", "image_size": "64x32", "image_dir": data}
    signal_after(1)
    said = tbps("train", **flags, epoches_decay="20_100", temperature=1 / 12, status=138).out
    assert "Plan: 100 epochs, batch size 16, learning rate 0.0002, scheduler=step, epoches_decay=20,100" in said
    assert "ends before epoch 100" in said and "temperature=0.0833333\n" in said
    ours, theirs = said.partition("This run has ")[2].splitlines()[0].split("The published nafs run has")
    assert all(part in ours for part in ("num_epoches=100", "batch_size=16", "lr=0.0002", "warmup_epochs=0"))
    assert all(part in theirs for part in ("num_epoches=60", "batch_size=64", "lr=0.0011", "lambda_cont=0.1"))
    assert not departures(resolve({"recipe": "irra", "image_dir": data, "num_workers": 1}), 1)


def test_the_loop_steps_each_kind_of_schedule(tbps, demo):
    for folder, flags, factors in (
        ("epochs", {"epoches_decay": "1_2"}, [1, 0.1, 0.01]),
        ("steps", {"scheduler": "warmup_cosine_lr"}, [1, 0.75, 0.25]),
        ("plateau", {"scheduler": "plateau", "plateau_patience": 0, "plateau_threshold": 1000}, [1, 1, 0.1]),
    ):
        tbps("train", **demo | flags | {"num_epoches": 3, "lr": 0.001, "checkpoint_dir": folder})
        assert [line["lr"][0] / 0.001 for line in metrics(Path(folder))] == pytest.approx(factors)


def test_a_moved_setting_changes_the_loss_and_is_logged(tbps, models, data):
    from tests.tiny import flags_for

    flags = flags_for("nafs", models, data, num_epoches=3, lambda_cont=0.2, adapt_setting="lambda_cont")
    tbps("train", **flags, adapt_patience=0, adapt_threshold=1000, adapt_factor=0.2, checkpoint_dir="run")
    lines = metrics(Path("run"))
    assert [line["lambda_cont"] for line in lines] == [0.2, 0.2, 0]
    assert lines[1]["loss"]["cont"] > 0 == lines[2]["loss"]["cont"]
