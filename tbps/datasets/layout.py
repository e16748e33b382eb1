"""Finds a data set's annotation files and the folder that its image paths start from."""

import re
from dataclasses import dataclass
from pathlib import Path

from tbps.datasets.records import Record
from tbps.datasets.sources import Source, known_sources
from tbps.datasets.tables import SUFFIXES
from tbps.errors import UserError

SPLIT_FILE = re.compile(r"(train|val|test)(_reid)?")


@dataclass(frozen=True)
class Layout:
    """Where a data set's annotations are."""

    folder: Path  # the data set's own
    files: dict[Path, str]  # each annotation file, and the split that its name implies
    source: Source | None


def check_paths(image_dir: str, anno_dir: str) -> None:
    """Refuses folders that do not exist."""
    if not image_dir:
        raise UserError("--image_dir is missing. Give the data set's folder, or try `tbps train --recipe demo`.")
    if not Path(image_dir).is_dir():
        raise UserError(f"--image_dir {image_dir} is not a folder. Give the data set's folder or its imgs/.")
    if anno_dir and not Path(anno_dir).exists():
        raise UserError(f"--anno_dir {anno_dir} does not exist. Give the annotation file or its folder.")


def find_layout(image_dir: str, anno_dir: str) -> Layout:
    """Finds the annotation files, in `anno_dir` or else around `image_dir`."""
    check_paths(image_dir, anno_dir)
    given, sources = Path(image_dir).absolute(), known_sources()
    children = {child.name.lower(): child for child in given.iterdir()}
    nested = [children[source.name.lower()] for source in sources if source.name.lower() in children]
    folders = [given, *nested, *([given.parent] if given.name.lower() in ("imgs", "images") else [])]
    if Path(anno_dir).is_file():
        files = {Path(anno_dir).absolute(): ""}
    else:
        places = [Path(anno_dir).absolute()] if anno_dir else folders
        files = _annotation_files([place / inner for place in places for inner in ("", "processed_data")], sources)
    first = next(iter(files))
    source = next((source for source in sources if first.name.lower() in map(str.lower, source.annotation_files)), None)
    named = [folder for folder in nested if not source or folder.name.lower() == source.name.lower()]
    holders = [folder for folder in folders if folder in (first.parent, first.parent.parent)]
    folder = max(holders, key=lambda path: len(path.parts)) if holders else (named or folders[-1:])[0]
    if folder == given and named and not (given / "imgs").is_dir():
        folder = named[0]
    source = source or next((source for source in sources if source.name.lower() == folder.name.lower()), None)
    return Layout(folder, files, source)


def _annotation_files(places: list[Path], sources: list[Source]) -> dict[Path, str]:
    """In order of trust: an official name, one file a split, or a folder's only table."""
    listings = [
        sorted(path for path in place.iterdir() if not path.name.startswith((".", "~$")))
        for place in places
        if place.is_dir()
    ]
    official = {name.lower() for source in sources for name in source.annotation_files}
    for listing in listings:
        if files := [path for path in listing if path.name.lower() in official]:
            return {files[0]: ""}
    tables = [[path for path in listing if path.suffix.lower() in SUFFIXES] for listing in listings]
    for listing in tables:
        splits = {path: match[1] for path in listing if (match := SPLIT_FILE.fullmatch(path.stem.lower()))}
        if splits and len(set(splits.values())) == len(splits):
            return splits
    for listing in filter(None, tables):
        if len(listing) > 1:
            names = ", ".join(path.name for path in listing[:10])
            raise UserError(f"{listing[0].parent} has several annotation files ({names}). Choose one with --anno_dir.")
        return {listing[0]: ""}
    raise UserError(
        f"There is no annotation file (such as reid_raw.json, or any JSON, JSONL, CSV or TSV file) in {places[0]}. "
        "Name it with --anno_dir."
    )


def find_image_root(image_dir: str, layout: Layout, records: list[Record]) -> Path:
    """The candidate under which most of a sample of the paths exist."""
    folders = (Path(image_dir).absolute(), layout.folder)
    roots = [root for folder in folders for root in (folder / "imgs", folder) if root.is_dir()]
    sample = records[:: len(records) // 200 + 1]
    return max(roots, key=lambda root: sum((root / record.path).exists() for record in sample))
