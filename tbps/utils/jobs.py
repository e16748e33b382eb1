"""Lets a long command go on where it was stopped. `crop`, `caption`, `adapt` and `distil` all do it this way."""

import heapq
import json
import shutil
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Generic, TypeVar

from tbps.utils.directory import read_json, write_json, write_text
from tbps.utils.errors import UserError

FORMAT_VERSION = 1

Record = TypeVar("Record")


class Job(Generic[Record]):
    """The work towards one `--out`. Its `folder` holds the options that it began with, and all that is finished.

    A large step leaves a file or a folder there. Small steps each add a record to a journal, which is a file of JSON
    lines. Every process has a journal of its own.
    """

    def __init__(self, out: Path, folder: Path) -> None:
        self.out = out
        self.folder = folder
        self.options_file = folder / "options.json"

    def check_out_folder(self, *results: Path) -> None:
        """Refuses an `out` that holds anything but this job's own work, or that has one of its `results` already."""
        is_own = self.options_file.is_file() and not any(path.exists() for path in results)
        if self.out.is_file() or (not is_own and any(path.is_file() for path in self.out.rglob("[!.]*"))):
            raise UserError(f"--out {self.out} already holds something. Choose a new or empty folder.")

    def begin(self, options: Mapping[str, object], free: Collection[str] = ()) -> None:
        """Notes the options. Once some work is finished, only the `free` ones may change, or kinds would be mixed."""
        options = {"format_version": FORMAT_VERSION, **options}
        if self.options_file.is_file() and set(self.folder.glob("[!.]*")) != {self.options_file}:
            earlier = read_json(self.options_file)
            if changed := [name for name in options if name not in free and options[name] != earlier.get(name)]:
                value = str(earlier.get(changed[0])) or "''"
                raise UserError(f"{self.out} was begun with the {changed[0]} {value}. Repeat that, or change --out.")
        write_json(options, self.options_file)

    def add(self, record: Record, process: int = 0) -> None:
        """Notes a finished step. It starts a new line, in case a kill has cut the last one short."""
        with (self.folder / f"{process}.jsonl").open("a") as file:
            file.write(f"\n{json.dumps(record)}")

    def replace_records(self, records: list[Record]) -> None:
        """Writes the journal of a job with one process anew."""
        write_text(self.folder / "0.jsonl", "\n".join(map(json.dumps, records)))

    def records(self) -> Iterable[Record]:
        """Reads the records one at a time. Those of several processes are merged in sorted order."""
        return heapq.merge(*map(read_journal, self.folder.glob("*.jsonl")))

    def delete(self) -> None:
        """Deletes the job's folder, once its output is whole."""
        shutil.rmtree(self.folder, ignore_errors=True)


def read_journal(path: Path) -> Iterator[Any]:
    """Gives the whole records in one journal."""
    with path.open("rb") as file:
        for line in file:
            with suppress(ValueError):  # an empty line, or one that was cut short
                yield json.loads(line)
