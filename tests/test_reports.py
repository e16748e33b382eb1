import csv
import json
import re
import statistics
from pathlib import Path

from tests.helpers import metrics


def test_the_report_stands_alone_and_keeps_captions_as_text(tbps, trained, data):
    assert 'alt="Validation scores (%)"' in (trained("nafs") / "report.html").read_text()
    records = json.loads((data / "reid_raw.json").read_text())
    marked = [record | {"split": "test", "captions": f"<script>{record['captions'][0]}"} for record in records]
    Path("a.json").write_text(json.dumps(marked))
    tbps("test", model_path=trained("nafs"), image_dir=data, anno_dir="a.json", report="page.html")
    page = Path("page.html").read_text()
    assert "<script" not in page and "&lt;script&gt;" in page
    assert all(source.startswith("data:") for source in re.findall(r'(?:src|href)="([^"]*)', page))
    for part in ("Training loss", "Learning rate", "CMC curve", "worst failures", "✓", "✗", "patch stripe 3 of 3"):
        assert part in page


def test_compare_joins_seeds_and_shows_what_differs(tbps, refused, demo, data):
    for name, flags in (("a", {"seed": 1}), ("b", {"seed": 2}), ("=1+1|", {"lr": 0.01})):
        tbps("train", **demo | flags | {"checkpoint_dir": name})
    tbps("test", model_path="a", image_dir=data, json="a/test.json")
    seeds, tested, other = csv.DictReader(tbps("compare", "a", "b", "=1+1|", format="csv").out.splitlines())
    values = [metrics(Path(name))[0]["val"]["t2i"]["mAP"] for name in "ab"]
    assert seeds["mAP"] == f"{statistics.mean(values):.2f} ± {statistics.stdev(values):.2f}"
    assert (seeds["lr"], other["lr"], seeds["checkpoint"]) == ("0.002", "0.01", "selected on val")
    assert "wd" not in seeds and other["runs"] == "'=1+1|" and "[" in other["Rank-1"]
    assert tested["scored on"] == "people test"
    assert r"| =1+1\|" in tbps("compare", "=1+1|", format="markdown").out
    assert "settings.toml" in refused("compare", data)
    tbps("train", **demo | {"checkpoint_dir": "a"}, overwrite=True, anno_dir=data)
    table = tbps("compare", "a", "b").out
    assert "NOT OF THIS RUN" in table and "anno_dir" in table
