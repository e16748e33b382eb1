"""`tbps compare`: which runs share a row, and what tells the rows apart."""

import csv
import shutil
import statistics
from pathlib import Path

from tbps import compare, train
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
