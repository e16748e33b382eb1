"""What an unfinished `tbps caption` has done so far."""

import json
import shutil
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from tbps.utils.aliases import Plain
from tbps.utils.directory import makedir, read_json, write_json
from tbps.utils.errors import UserError

FORMAT_VERSION = 1


class Described(NamedTuple):
    """What came of one image."""

    name: str
    captions: list[str]
    dropped: int  # answers that were no captions, or that repeated another
    problem: str = ""  # why it could not be read


class Journal:
    """A hidden folder beside the output. Each process adds a line to a file of its own for each of its batches."""

    def __init__(self, out: Path) -> None:
        self.out, self.folder = out, out.with_name(f".{out.name}.unfinished")

    def begin(self, options: Plain) -> None:
        """Refuses to go on with other options, which would mix two kinds of caption."""
        makedir(self.folder)
        file, options = self.folder / "options.json", {"format_version": FORMAT_VERSION, **options}
        earlier = read_json(file) if file.exists() and any(self.folder.glob("*.jsonl")) else options
        if changed := [name for name in options if options[name] != earlier.get(name)]:
            raise UserError(
                f"{self.out} was begun with the {changed[0]} {earlier.get(changed[0])}. Repeat that, or change --out."
            )
        write_json(options, file)

    def add(self, process: int, batch: list[Described]) -> None:
        """Records a finished batch. It starts a new line, in case a kill has cut the last one short."""
        with (self.folder / f"{process}.jsonl").open("a") as file:
            file.write(f"\n{json.dumps(batch)}")

    def places(self) -> dict[str, tuple[Path, int]]:
        """For each image that is done, the file and the position of its batch. The captions stay on the disk."""
        found: dict[str, tuple[Path, int]] = {}
        for path in sorted(self.folder.glob("*.jsonl")):
            with path.open("rb") as file:
                position = 0
                for line in file:
                    found |= dict.fromkeys(_batch(line), (path, position))
                    position += len(line)
        return found

    def read(self, names: list[str]) -> Iterator[Described]:
        """What came of each of these images."""
        places, batch = self.places(), dict[str, Described]()
        with ExitStack() as stack:
            files = {path: stack.enter_context(path.open("rb")) for path in self.folder.glob("*.jsonl")}
            for name in names:
                if name not in batch:
                    if name not in places:
                        raise UserError(f"{self.folder} lacks {name}. Every process has to see that same folder.")
                    path, position = places[name]
                    files[path].seek(position)
                    batch = _batch(files[path].readline())
                yield batch[name]

    def delete(self) -> None:
        """Once the output is whole."""
        shutil.rmtree(self.folder, ignore_errors=True)


def _batch(line: bytes) -> dict[str, Described]:
    try:
        return {values[0]: Described(*values) for values in json.loads(line)}
    except ValueError:  # an empty line, or one that was cut short
        return {}
