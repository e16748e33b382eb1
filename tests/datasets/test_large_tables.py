"""Large files are read in parts and kept in the cache, with the same result as small ones."""

import ast
import csv
import json
import os
import posixpath
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tbps.datasets import formats, loaders
from tbps.datasets.annotations import load_annotations, read_annotations
from tbps.datasets.records import Record, RecordTable
from tbps.utils import limits
from tests.helpers import assert_same_run
from tests.videos import everything_in

PROPERTY = settings(
    derandomize=True, max_examples=25, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
SOUND_PATHS = st.sampled_from(["a.png", "b/c.png", " é.png", "b\\d.png", "./e.png", "b//f.png", "/g.png", "10.png"])
CAPTIONS = st.sampled_from(["red coat", ' Blue, "hat" ', "zoë\u00a0x", "['one', 'two']", "[sic] a", "b", "a"])
SHORT = st.lists(st.sampled_from("\x00 019Aazé人\uffff🙂"), max_size=3).map("".join)


def write(path, rows):
    Path(path).parent.mkdir(exist_ok=True)
    with Path(path).open("w", newline="", encoding="utf-8") as file:
        if path.endswith(".parquet"):
            pq.write_table(pa.Table.from_pylist(rows), path)
        elif path.endswith(".csv"):
            writer = csv.DictWriter(file, rows[0], delimiter=";")
            writer.writeheader()
            writer.writerows(rows)
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows)
    return path


def as_large(monkeypatch, at_once=5):
    monkeypatch.setattr(formats, "LARGE_BYTES", 0)
    monkeypatch.setattr(formats, "LINES_AT_ONCE", at_once)
    monkeypatch.setattr(formats, "PARQUET_ROWS_AT_ONCE", at_once)


def row_by_row(rows):
    """The slow and obvious way."""
    records = {}
    for row in rows:
        path = posixpath.normpath(row["File name"].strip().replace("\\", "/"))
        identity = str(row.get("Person ID", row.get("id", path))).strip().removesuffix(".0")
        split = row.get("Split", "").lower().replace("valid", "val")
        texts = row.get("captions") or [row[key] for key in ("caption", "Caption 1", "Caption 2") if key in row]
        if row.get("caption", "").startswith("['"):
            texts = ast.literal_eval(row["caption"])
        captions = [text.strip().replace("\u00a0", " ") for text in texts if text]
        records.setdefault(path, Record(path, identity, split, [])).captions.extend(captions)
    return list(records.values())


def read_both_ways(path, at_once=5):
    faults = [[], []]
    small = read_annotations(".", path, faults[0])
    with pytest.MonkeyPatch.context() as patch:
        as_large(patch, at_once)
        return small, read_annotations(".", path, faults[1]), faults


@pytest.fixture
def rows(data):
    records = json.loads((data / "reid_raw.json").read_text())
    return [{name: record[name] for name in ("file_path", "captions", "id", "split")} for record in records]


@pytest.mark.parametrize("suffix", [".parquet", ".jsonl", ".csv"])
@PROPERTY
@given(st.lists(st.tuples(SOUND_PATHS, CAPTIONS, CAPTIONS), min_size=1, max_size=30), st.integers(0, 5))
def test_columns_give_the_records_that_rows_give(suffix, cells, shape):
    rows = []
    for path, caption, second in cells:
        person = len(path) % 3
        captions = [{"caption": caption}, {"Caption 1": caption, "Caption 2": second}, {"captions": [caption, ""]}]
        more = [{}, {"Person ID": person * 5, "Split": ["Train", "valid", "test"][person]}, {"id": f" {person}.0"}]
        source = {"caption_source": "Model-labelled" if person else "a person"}
        rows.append({"File name": path} | captions[shape % 3] | more[shape // 2] | source)
    small, large, faults = read_both_ways(write(f"set/labels{suffix}", rows))
    assert faults == [[], []] and large.records.stamp and not small.records.stamp
    assert list(small.records) == row_by_row(rows)
    assert list(large.records) == list(small.records) and [*large.sorted().records] == [*small.sorted().records]
    assert list(large.records.names) == list(small.records.names) and large.describe() == small.describe()
    assert large.records.model_labelled.tolist() == small.records.model_labelled.tolist()
    assert len(large.warnings) == len(small.warnings)


@pytest.mark.parametrize(
    "change",
    [
        {"captions": [" "]},
        {"split": "dev"},
        {"split": "test"},
        {"split": None},
        {"id": None},
        {"file_path": None},
        {"file_path": "camera_1/00001.png"},
        {"captions": ["x" * 10_001]},
    ],
)
def test_columns_find_the_faults_that_rows_find(change, rows):
    rows[7] |= change
    *_, (of_rows, of_columns) = read_both_ways(write("labels.parquet", rows))
    assert of_rows and of_columns == of_rows
    assert read_both_ways("labels.parquet")[2][1] == of_rows  # a table with faults is not remembered


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", 'image,caption\na.png, "red, blue"\nb.png,green\n'),
        ("a.csv", "image,caption\na.png,red\nimage,caption\nb.png,green\n"),
        ("a.csv", 'image,caption\na.png,"red\nb.png,"green"\n'),
        ("a.csv", "My people\n\nimage;caption;id\n;;\na.png;red;007\n\nb.png;green;7\n"),
        ("a.jsonl", '{"image": "a.png", "caption": "red"}\n{"image": "b.png", "caption": ["green"]}\n'),
        ("a.jsonl", '{"image": "a.png", "caption": "red"}\n{"image": "b.png", "caption": "tan", "id": "2"}\n'),
        ("a.jsonl", '{"image": "a.png", "caption": "red"}\n{"image": "b.png",\n "caption": "b", "captions_bt": "c"}\n'),
        ("a.jsonl", '{"image": "a.png", "caption": "red"}\n{broken\n{"image": "b.png", "caption": "half \\ud83d"}\n'),
    ],
)
def test_an_untidy_large_file_is_read_as_a_small_one_is(name, text):
    Path(name).write_text(text)
    small, large, (of_rows, of_columns) = read_both_ways(name, 1)
    assert list(large.records) == list(small.records) and of_columns == of_rows


def test_an_empty_file_among_large_ones_gets_a_message(refused, demo, monkeypatch):
    as_large(monkeypatch)
    Path("a.csv").touch()
    assert "a.csv is empty" in refused("train", **demo, anno_dir="a.csv")


@PROPERTY
@given(st.lists(st.tuples(SHORT, st.lists(SHORT, min_size=1), st.booleans()), max_size=9))
def test_a_table_reads_and_sorts_like_its_list(values):
    records = [
        Record(f"{identity}\ud83d{number}", identity, "val", captions, captions[::-1] if reworded else None)
        for number, (identity, captions, reworded) in enumerate(values)
    ]
    table = RecordTable.of(records)
    assert list(table) == records and list(table.take(np.arange(len(table))[1::2])) == records[1::2]
    assert list(table.names) == sorted({record.identity for record in records}, key=lambda name: (len(name), name))
    assert [(r.path, r.captions) for r in table.sorted()] == sorted((r.path, sorted(r.captions)) for r in records)


def test_a_large_table_is_prepared_once_and_trains_and_resumes_to_the_same_weights(
    rows, demo, data, tbps, refused, signal_after, monkeypatch
):
    shutil.copytree(data / "imgs", "set/imgs")
    write("set/train-00000-of-00002.parquet", rows[:9][::-1])
    write("set/train-00001-of-00002.parquet", rows[9:])
    tbps("train", **demo | {"checkpoint_dir": "small"})
    as_large(monkeypatch)
    signal_after(1)
    flags = demo | {"image_dir": "set"}
    assert "Preparing a table" in tbps("train", **flags, status=138).out
    assert "Preparing a table" not in tbps("train", **flags, resume=True).out
    assert_same_run(Path("small"), Path("run"))
    write("set/train-00001-of-00002.parquet", [rows[9] | {"captions": ["Another."]}, *rows[10:]])
    assert "the data's train split" in refused("train", **flags | {"num_epoches": 2}, resume=True)


def test_a_damaged_or_unsuitable_parquet_file_gets_one_message(rows, refused, demo, monkeypatch):
    whole = Path(write("cut.parquet", rows)).read_bytes()
    Path("cut.parquet").write_bytes(whole[:-20])
    assert "Cannot read the Parquet file" in refused("train", **demo, anno_dir="cut.parquet")
    write("inside.parquet", [{"image": {"bytes": b"", "path": "a.png"}, "caption": "red"}])
    assert "holds the images themselves" in refused("train", **demo, anno_dir="inside.parquet")
    as_large(monkeypatch)
    monkeypatch.setattr(limits, "PAIRS", 10)
    assert "limit of 10" in refused("train", **demo, anno_dir=write("many.parquet", rows))


def test_the_sampler_for_millions_draws_whole_groups_of_each_person(monkeypatch):
    monkeypatch.setattr(loaders, "MANY_PAIRS", 0)
    labels = np.random.default_rng(0).permutation(np.repeat(np.arange(8), [1, 2, 3, 4, 5, 6, 2, 2]))
    drawn = loaders.EpochSampler(labels, 4, 0, 2)
    groups = drawn.batches.reshape(-1, 2)
    assert (labels[groups[:, 0]] == labels[groups[:, 1]]).all() and len(np.unique(groups)) == groups.size - 1
    assert np.bincount(labels[groups[:, 0]]).tolist() == [1, 1, 1, 2, 2, 3, 1, 1]
    drawn.set_epoch(1)
    assert not np.array_equal(drawn.batches.reshape(-1, 2), groups)


def test_the_cache_is_private_and_forgets_a_data_set_that_is_gone(rows, tbps, monkeypatch):
    as_large(monkeypatch)
    cache = Path(os.environ["TBPS_CACHE"])
    for name in ("gone", "kept", "unused"):
        load_annotations(".", write(f"{name}.jsonl", [row | {"captions": [f"a {name} secret"]} for row in rows]))
    assert (cache / "tables").stat().st_mode & 0o077 == 0 and b"gone secret" in everything_in(cache)
    Path("gone.jsonl").unlink()
    os.utime(next(path for path in cache.rglob("*.sources") if "unused.jsonl" in path.read_text()), (0, 0))
    tbps("sample", "any command", identities=3)
    assert [f"{name} secret".encode() in everything_in(cache) for name in ("gone", "kept", "unused")] == [
        False,
        True,
        False,
    ]
