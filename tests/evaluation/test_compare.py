"""`tbps compare`: which runs share a row, and what tells the rows apart."""

import csv
import json
import shutil
import statistics
from pathlib import Path

import pytest

from tbps import compare, sweep, train
from tbps import test as score
from tbps.datasets.sample import write_sample
from tests.helpers import metrics


def test_compare_joins_seeds_and_shows_what_differs(tbps, refused, demo, data):
    for name, flags in (("a", {"seed": 1}), ("b", {"seed": 2}), ("=1+1|", {"lr": 0.01})):
        tbps("train", **demo | flags | {"checkpoint_dir": name})
    tbps("test", model_path="a", image_dir=data, json="a/test.json")
    seeds, tested, other = csv.DictReader(tbps("compare", "a", "b", "=1+1|", format="csv").out.splitlines())
    values = [metrics(Path(name))[0]["val"]["t2i"]["mAP"] for name in "ab"]
    assert seeds["mAP"] == f"{statistics.mean(values):.2f} ± {statistics.stdev(values):.2f}"
    assert (seeds["lr"], other["lr"], seeds["checkpoint"]) == ("0.002", "0.01", "selected on val")
    assert "wd" not in seeds and other["runs"] == "'=1+1|" and "±" not in other["Rank-1"]
    assert tested["scored on"] == "people test"
    assert r"| =1+1\|" in tbps("compare", "=1+1|", format="markdown").out
    assert "settings.toml" in refused("compare", data)
    tbps("train", **demo | {"checkpoint_dir": "a"}, overwrite=True, anno_dir=data)
    table = tbps("compare", "a", "b").out
    assert "NOT OF THIS RUN" in table and "anno_dir" in table


def test_compare_averages_only_seeds(demo, data, caplog):
    for seed in range(3):
        train(**demo | {"checkpoint_dir": f"r{seed}"}, seed=seed).test(json=f"r{seed}/test.json")
    score("r2", image_dir=data, image_size="48x16", json="r2/test.json")
    shutil.copytree("r0", "copy")
    write_sample(Path("elsewhere/people"), 13)
    train(**demo | {"checkpoint_dir": "namesake", "image_dir": "elsewhere/people"}, seed=5)
    train(**demo | {"checkpoint_dir": "idle"}, seed=6, margin=0.5)
    rows = compare("r0", "r1", "r2", "copy", "namesake", "idle")
    assert [(row["split"], row["runs"]) for row in rows] == [
        ("val", ["r0", "r1", "r2"]),
        ("test", ["r0", "r1"]),
        ("test", ["r2"]),
        ("val", ["namesake"]),
        ("val", ["idle"]),
    ]
    assert rows[2]["differs_in"]["scored with image_size"] == "48x16" and rows[4]["differs_in"]["margin"] == "0.5"
    assert "copy repeats r0" in caplog.text


def test_a_test_is_kept_in_its_run_and_replaces_only_itself(tbps, demo, data):
    tbps("train", **demo)
    report = Path("run/report.html").read_bytes()
    for flags in ({}, {"report": True}, {"reranking": True}, {"json": "run/mine.json"}, {"image_size": "48x16"}):
        tbps("test", model_path="run", image_dir=data, **flags)
    assert len(list(Path("run").glob("test_people_*.json"))) == 3
    rows = compare("run", split="test")
    assert sorted(row["differs_in"]["scored with image_size"] for row in rows) == ["48x16", "96x32"]
    assert "run (scored with image\\_size=48x16) & 1 & 0.4 & " in rows.format("latex")
    assert Path("run/report.html").read_bytes() == report and Path("run/report_people_test.html").exists()


def test_the_table_has_a_row_for_each_method_and_columns_for_each_data_set(data):
    write_sample(Path("other"), 14)
    grid = f"[grid]\nimage_dir = ['{data}', 'other']"
    Path("s.toml").write_text(f"recipe = 'demo'\nseeds = [0]\n[variants.base]\n[variants.ours]\nlr = 1e-3\n{grid}")
    sweep("s.toml", "out", num_epoches=1, in_process=True)
    score(next(Path("out").glob("base*people/seed_0")), image_dir="other")
    rows = compare("out", baseline="base", split="test")
    found = {(row["name"], row["trained_on"], row["scored_on"]): row["scores"]["mAP"]["mean"] for row in rows}
    header, _, *lines = ([cell.strip() for cell in line.split("|")] for line in rows.format("markdown").splitlines())
    table = {line[1].partition(" (other test: SEEN")[0]: dict(zip(header, line, strict=True)) for line in lines}
    assert list(table) == ["base", "base (trained on people)", "ours"] and table["ours"]["Params (M)"] == "0.4"
    for name in ("people", "other"):
        ours, base = (found[method, name, f"{name} test"] for method in ("ours", "base"))
        assert table["ours"][f"{name} test: mAP"] == f"{ours:.2f}"
        assert float(table["ours"][f"{name} test: Δ mAP"]) == pytest.approx(ours - base, abs=0.006)
    assert table["base (trained on people)"]["people test: mAP"] == ""
    for run in Path("out").glob("ours*"):  # runs that were started by hand
        shutil.copytree(run, Path("mine/ours", "other" if run.name.endswith("other") else "people"))
    assert [row["name"] for row in compare("mine", split="test")] == ["ours", "ours"]
    for run in Path("out").glob("ours*"):  # a grid with no named variants
        shutil.copytree(run, Path("grid", run.name.removeprefix("ours,")))
    assert [row["name"] for row in compare("grid", split="test")] == ["default", "default"]
    longer_name = [row | {"scored_on": "people2 test"} for row in rows if row["scored_on"] == "people test"]
    assert "ours (trained on people)" in type(rows)(longer_name).format("latex")
    two_words = [row | {"scored_on": "people at night test"} for row in longer_name]
    assert "ours (trained on people)" in type(rows)(two_words).format("latex")
    latex = rows.format("latex")
    assert r"& \multicolumn{7}{c}{people test} & \multicolumn{7}{c}{other test} \\" in latex
    assert r"\cmidrule(lr){5-11}\cmidrule(lr){12-18}" in latex and latex.isascii()


def test_a_row_is_paired_with_the_baseline_that_was_trained_on_the_same_data():
    write_sample(data := Path("people"), 30)
    records = json.loads((data / "reid_raw.json").read_text())
    Path("whole.json").write_text(json.dumps(records))
    Path("part.json").write_text(json.dumps([row for row in records if row["id"] > 10]))
    grid = f"[grid]\nanno_dir = {[str(Path(name).resolve()) for name in ('part.json', 'whole.json')]}"
    Path("s.toml").write_text(f"recipe = 'demo'\nseeds = [0]\n[variants.base]\n[variants.ours]\nlr = 1e-3\n{grid}")
    sweep("s.toml", "out", image_dir=data, num_epoches=1, in_process=True)
    bases = [row for row in compare("out", baseline="base", split="test") if row["name"] == "base"]
    assert len({row["scores"]["mAP"]["mean"] for row in bases}) == 2
    assert [row["difference"]["mAP"]["mean"] for row in bases] == [0, 0]


def test_an_unfinished_runs_test_is_not_averaged_with_finished_ones(tbps, signal_after, demo, data):
    flags = demo | {"num_epoches": 2, "epoch_steps": 2}
    tbps("train", **flags | {"checkpoint_dir": "a/seed_0"}, seed=0)
    signal_after(3)
    tbps("train", **flags | {"checkpoint_dir": "a/seed_1"}, seed=1, status=138)
    for run in Path("a").iterdir():
        score(run, image_dir=data)
    assert [row["checkpoint"] for row in compare("a", split="test")] == [
        "selected on val",
        "selected on val, 1 of 2 epochs",
    ]


def test_a_row_is_paired_with_the_baseline_that_was_scored_most_like_it(demo):
    write_sample(data := Path("people"), 30)
    for name, size in (("full", "96x32"), ("small", "48x16")):
        run = train(**demo | {"checkpoint_dir": f"a/{name}", "image_dir": data, "image_size": size})
        run.test(), run.test(flip_test=True)
    rows = compare("a", baseline="full", split="test")
    scores = {(row["name"], row["differs_in"]["scored with flip_test"]): row["scores"]["mAP"]["mean"] for row in rows}
    assert len(set(scores.values())) == 4
    for row, ((_, flip), own) in zip(rows, scores.items(), strict=True):
        assert row["difference"]["mAP"]["mean"] == pytest.approx(own - scores["full", flip], abs=1e-3)
