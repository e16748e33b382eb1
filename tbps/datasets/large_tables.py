"""Turns large annotation files into a table on disk, once. Later starts only map that table into memory."""

import hashlib
import json
import logging
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tbps import limits
from tbps.datasets.large_files import SUFFIXES, Irregular, read_large_file
from tbps.datasets.layout import Layout
from tbps.datasets.parquet import damaged, open_parquet
from tbps.datasets.record_table import PER_IMAGE, SPLIT_CODES, RecordTable, inverse, number_identities, order_pairs
from tbps.datasets.records import Fault, read_records
from tbps.datasets.strings import PackedStrings, StringFile
from tbps.errors import UserError, first_line
from tbps.utils.cache import cache_entry
from tbps.utils.directory import read_json, write_json

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
LARGE_BYTES = 32 * 1024**2  # of text files
LARGE_ROWS = 100_000  # of Parquet files
MOST_FAULTS = 1000  # reading stops after so many
ABOUT = "about.json"  # is written last, so a folder that has it is whole


def is_large(layout: Layout) -> bool:
    """Whether these files are better read by columns."""
    if layout.source or not all(file.suffix.lower() in SUFFIXES for file in layout.files):
        return False
    rows = sum(open_parquet(file).metadata.num_rows for file in layout.files if file.suffix.lower() == ".parquet")
    return rows >= LARGE_ROWS or sum(file.stat().st_size for file in layout.files) >= LARGE_BYTES


def read_large_table(
    layout: Layout, columns: Mapping[str, str], notes: list[str], faults: list[Fault], warnings: list[Fault]
) -> RecordTable | None:
    """The table of the layout's files. None if they have to be read row by row."""
    files = [(str(file.resolve()), split, layout.image_prefix(file)) for file, split in layout.files.items()]
    versions = [[status.st_size, status.st_mtime_ns, status.st_ctime_ns] for status in map(Path.stat, layout.files)]
    with cache_entry("tables", (FORMAT_VERSION, files, sorted(columns.items()))) as folder:
        about = read_json(folder / ABOUT) if (folder / ABOUT).is_file() else {}
        if about.get("versions") != versions:
            log.info("Preparing a table of the annotations in %s. This is done once", folder)
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            about = {"versions": versions, "stamp": _stamp(layout, columns), "notes": [], "warnings": []}
            found: list[Fault] = []
            try:
                _prepare(folder, layout, columns, about, found)
            except Irregular as reason:
                log.warning("The annotations are read row by row, which needs much more memory, because %s", reason)
                shutil.rmtree(folder)
                return None
            pa.default_memory_pool().release_unused()
            faults += found
            if not found:
                write_json(about, folder / ABOUT)
        notes += about["notes"]
        warnings += [Fault(*warning) for warning in about["warnings"]]
        return _mapped(folder, about["stamp"]) if (folder / "identities.npy").exists() else RecordTable.of([])


def _stamp(layout: Layout, columns: Mapping[str, str]) -> str:
    digest = hashlib.sha256(json.dumps([*layout.files.values(), sorted(columns.items())]).encode())
    for path in layout.files:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def _prepare(
    folder: Path, layout: Layout, columns: Mapping[str, str], about: dict[str, Any], faults: list[Fault]
) -> None:
    """The strings go to the disk in the files' order. Only numbers are sorted."""
    strings = {name: StringFile(folder / name) for name in ("path", "identity", "captions")}
    numbers: dict[str, list[np.ndarray]] = {"split": [], "model_labelled": [], "count": [], "file": []}
    pairs = 0
    for number, (path, split) in enumerate(layout.files.items()):
        prefix = layout.image_prefix(path)
        try:
            for rows in read_large_file(path, split, prefix, columns, about["notes"], faults, about["warnings"]):
                if len(faults) >= MOST_FAULTS:
                    return
                if (pairs := pairs + len(captions := rows["captions"].flatten())) > limits.PAIRS:
                    raise UserError(f"{path} brings the captions past the limit of {limits.PAIRS:,}. Use fewer.")
                for name, file in strings.items():
                    file.append(captions if name == "captions" else rows[name])
                for name in ("split", "model_labelled"):
                    numbers[name].append(rows[name].to_numpy(False).copy())
                numbers["count"].append(pc.list_value_length(rows["captions"]).to_numpy().copy())
                numbers["file"].append(np.full(len(rows), number, np.int32))
        except (pa.ArrowException, UnicodeError) as error:
            is_parquet = path.suffix.lower() == ".parquet"
            raise damaged(path, error) if is_parquet else Irregular(f"of this: {first_line(error)}") from None
    if pairs:
        joined = {name: np.concatenate(numbers.pop(name)) for name in list(numbers)}
        for name, array in _index(strings, joined, list(layout.files), faults).items():
            np.save(folder / name, array)


def _index(
    strings: dict[str, StringFile], rows: dict[str, np.ndarray], files: list[Path], faults: list[Fault]
) -> dict[str, np.ndarray]:
    """Joins the rows of each image, and gives the arrays that `_mapped` needs."""
    paths, identities = strings["path"].mapped(), strings["identity"].mapped()
    ranks, first_of_rank = paths.ranks()
    has_ids = pc.max(pc.binary_length(identities.array())).as_py() > 0
    names, people = number_identities(identities) if has_ids else number_identities(paths, (ranks, first_of_rank))
    suspects = _contradicting_rows(first_of_rank[ranks], people, rows["split"], names[0] == "")
    faults += _explained(suspects, paths, identities, rows, files)

    by_appearance = np.argsort(first_of_rank)
    first_rows, image_of_rank = first_of_rank[by_appearance], inverse(by_appearance)
    rank_of_pair = np.repeat(ranks, rows["count"])
    caption_rows = np.argsort(image_of_rank[rank_of_pair], kind="stable").astype(np.int32)
    return {
        "path_rows": first_rows,
        "name_rows": names.rows,
        "has_ids": np.array(has_ids),
        "splits": rows["split"][first_rows],
        "model_labelled": (np.bincount(ranks, rows["model_labelled"]) > 0)[by_appearance],
        "has_paraphrases": np.zeros(len(first_rows), bool),
        "caption_counts": np.bincount(rank_of_pair)[by_appearance].astype(np.int32),
        "caption_rows": caption_rows,
        "sorted_images": image_of_rank,
        "sorted_pairs": inverse(caption_rows)[order_pairs(rank_of_pair, strings["captions"].mapped())],
        "identities": people[first_rows],
    }


def _contradicting_rows(
    first_rows: np.ndarray, people: np.ndarray, splits: np.ndarray, some_lack_ids: bool
) -> list[int]:
    """Some rows that break a rule of `read_records`, with those that they contradict."""
    first_of_person = np.full(people.max() + 1, len(people), np.int32)
    np.minimum.at(first_of_person, people, np.arange(len(people), dtype=np.int32))
    found: list[int] = []
    for others in (first_rows, first_of_person[people]):
        differing = np.flatnonzero((people != people[others]) | (splits != splits[others]))[:MOST_FAULTS]
        found += [*differing.tolist(), *others[differing].tolist()]
    for is_blank in (splits == SPLIT_CODES.index(""), (people == 0) & some_lack_ids):
        if is_blank.any() and not is_blank.all():
            found += [*np.flatnonzero(is_blank)[:MOST_FAULTS].tolist(), int(is_blank.argmin())]
    return sorted(set(found))


def _explained(
    suspects: list[int], paths: PackedStrings, identities: PackedStrings, rows: dict[str, np.ndarray], files: list[Path]
) -> list[Fault]:
    """What `read_records` says about these rows."""
    faults: list[Fault] = []

    def alone(row: int) -> tuple[Path, str, list[tuple[str, Any]]]:
        number = row - np.searchsorted(rows["file"], rows["file"][row]) + 1
        values = {"image": paths[row], "id": identities[row], "split": SPLIT_CODES[rows["split"][row]], "caption": "-"}
        return files[rows["file"][row]], "", [(f"record {number}", values)]

    read_records(map(alone, suspects), faults)
    return faults


def _mapped(folder: Path, stamp: str) -> RecordTable:
    arrays: dict[str, Any] = {path.stem: np.asarray(np.load(path, "r")) for path in folder.glob("*.npy")}

    def strings(name: str, rows: str) -> PackedStrings:
        return PackedStrings(StringFile(folder / name).mapped().array(), arrays[rows])

    return RecordTable(
        paths=strings("path", "path_rows"),
        names=strings("identity" if arrays["has_ids"] else "path", "name_rows"),
        captions=strings("captions", "caption_rows"),
        stamp=stamp,
        sorted_order=(arrays["sorted_images"], arrays["sorted_pairs"]),
        **{name: arrays[name] for name in PER_IMAGE},
    )
