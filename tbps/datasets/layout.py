"""Finds a data set's annotation files and the folder that its image paths start from."""

import glob
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from tbps.datasets import check_paths, market
from tbps.datasets.columns import SPLIT_NAMES
from tbps.datasets.formats import SUFFIXES, WORKBOOK_SUFFIXES, AnnotationFile
from tbps.datasets.sources import Source, known_sources
from tbps.utils import UserError

CROP_TABLE = "captions.csv"  # as `tbps crop` writes it
ANY_TABLE = (*SUFFIXES, *WORKBOOK_SUFFIXES)
SPLIT_FILE = re.compile(r"(train|val|test)(_reid)?")
PART_FILE = re.compile(r"(.*[\W_])?((part|shard|chunk)[\W_]?\d+|\d+-of-\d+)")


@dataclass(frozen=True)
class Layout:
    """Where a data set's annotations are."""

    folder: Path  # the data set's own
    files: dict[Path, str]  # each annotation file, and the split that its name implies
    source: Source | None
    ignored: list[Path] = field(default_factory=list)  # other tables beside those

    def image_prefix(self, file: Path) -> str:
        """Gives the folder that this file's image paths start from, where each split has a folder of its own."""
        if file.stem.lower() == "metadata" and file.parent.parent == self.folder and self.files[file]:  # Hugging Face's
            return file.parent.name
        coco = re.fullmatch(r"captions_((train|val|test)\d{4})", file.stem)
        return coco[1] if coco and (self.folder / coco[1]).is_dir() else ""


def find_layout(image_dir: str, anno_dir: str) -> Layout:
    """Finds the annotation files, in `anno_dir` or else around `image_dir`."""
    check_paths(image_dir, anno_dir)
    given = Path(image_dir).absolute()
    sources = known_sources()
    if found := _market_layout(given, anno_dir):
        return found
    children = {child.name.lower(): child for child in given.iterdir()}
    nested = [children[source.name.lower()] for source in sources if source.name.lower() in children]
    above = [given.parent] if given.name.lower() in ("imgs", "images") else []
    folders = [given, *nested, *above]  # any of them may be the data set's own
    files, ignored = _find_files(anno_dir, folders, sources)

    first = next(iter(files))
    source = next((source for source in sources if first.name.lower() in map(str.lower, source.annotation_files)), None)
    named = [folder for folder in nested if not source or folder.name.lower() == source.name.lower()]
    holders = [folder for folder in folders if folder in (first.parent, first.parent.parent)]
    folder = max(holders, key=lambda path: len(path.parts)) if holders else (named or folders[-1:])[0]
    if folder == given and named and not (given / "imgs").is_dir():  # the file lies beside the set's folder
        folder = named[0]
    # Without its official file, a public set is known by its folder's name, or by a file that has no splits.
    source = source or next((source for source in sources if source.name.lower() == folder.name.lower()), None)
    source = source or next((source for source in sources if first.name.lower() == source.unsplit_file), None)
    return Layout(folder, files, source, ignored)


def _find_files(anno_dir: str, folders: list[Path], sources: list[Source]) -> tuple[dict[Path, str], list[Path]]:
    """Gives the annotation files with their splits, and the other tables that were passed over."""
    place = Path(anno_dir).absolute()
    if place.is_file():
        return {place: ""}, []
    if not place.exists():  # a pattern, such as "labels/*.json"
        matched = [Path(name).absolute() for name in sorted(glob.glob(anno_dir))]  # noqa: PTH207
        return {path: _split_in(path.stem) if len(matched) > 1 else "" for path in matched}, []
    files = _annotation_files([place] if anno_dir else folders, sources)
    return files, [path for path in _tables(next(iter(files)).parent, ANY_TABLE) if path not in files]


def _market_layout(given: Path, anno_dir: str) -> Layout | None:
    """Recognises Market-1501's folder, or the one above it, unless the user has added a table of their own."""
    place = Path(anno_dir).absolute() if anno_dir else given
    is_named = place.suffix.lower() == ".mat" and place.is_file()
    folder = next(filter(market.is_market, [given, *given.glob(f"{market.NAME}*")]), None)
    if is_named and not folder:
        raise UserError(f"--image_dir {given} has no {market.TRAIN}. Give {market.NAME}'s folder, as released.")
    if not folder or (not is_named and (not place.is_dir() or _has_other_annotations(place))):
        return None
    candidates = [place] if is_named else [inner / market.LABEL_FILE for inner in (place, folder)]
    file = next(filter(Path.is_file, candidates), place / market.LABEL_FILE if anno_dir else candidates[-1])
    return Layout(folder, {file: ""}, None)


def _has_other_annotations(folder: Path) -> bool:
    """Says whether a data set's folder lies here, or a table of captions."""
    names = {source.name.lower() for source in known_sources()}
    places = [folder / inner for inner in ("", "processed_data", "annotations", "annotation")]
    tables = [table for place in places for table in _tables(place, ANY_TABLE)]
    return any(path.name.lower() in names for path in _listing(folder)) or any(map(_has_records, tables))


def _listing(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not path.name.startswith((".", "~$"))) if folder.is_dir() else []


def _tables(folder: Path, suffixes: tuple[str, ...]) -> list[Path]:
    return [path for path in _listing(folder) if path.suffix.lower() in suffixes]


def _words(name: str) -> list[str]:
    """Lists a name's words. `TestData`, `testset` and `trainval` each give just the name of their split."""
    return re.findall("[a-z]+", re.sub(r"(?<=train)val|(train|val|test)(?:set|data)", r"\1", name.lower()))


def _split_in(name: str) -> str:
    """Gives the one split that a name such as `cuhk_train` or `validation` mentions, or ""."""
    splits = {SPLIT_NAMES[word] for word in _words(name) if word in SPLIT_NAMES}
    return splits.pop() if len(splits) == 1 else ""


def _by_split(tables: list[Path]) -> dict[Path, str]:
    """Gives the files with their splits, if each name has one, and they differ in nothing else but a part's number."""
    splits = {path: _split_in(path.stem) for path in tables}
    stems = {tuple(word for word in _words(path.name) if word not in SPLIT_NAMES) for path in tables}
    one_each = len(set(splits.values())) == len(tables) or all(PART_FILE.fullmatch(p.stem.lower()) for p in tables)
    return splits if len(tables) > 1 and all(splits.values()) and len(stems) == 1 and one_each else {}


def _has_records(path: Path) -> bool:
    with suppress(UserError):
        return any(AnnotationFile(path, faults=[]).parts())
    return False


def awaits_captions(path: Path) -> bool:
    """Says whether this is a table as `tbps crop` wrote it, in which no caption has been filled in."""
    captions = (text for raw in AnnotationFile(path).parts() for key in raw.roles["caption"] for text in raw.texts(key))
    with suppress(UserError):
        return path.name == CROP_TABLE and not any(captions)
    return False


def _several(tables: list[Path]) -> UserError:
    pattern = tables[0].with_stem("*")
    return UserError(
        f"{tables[0].parent} has several annotation files ({', '.join(path.name for path in tables[:10])}). Choose one "
        f'with --anno_dir. If they are parts of one set, give it a pattern, such as "{pattern}".'
    )


def _split_files(tables: list[Path]) -> dict[Path, str]:
    """Finds the files that are named just after their splits, such as train.json and validation.json."""
    splits = {path: match[1] for path in tables if (match := SPLIT_FILE.fullmatch(path.stem.lower()))}
    if splits:
        named = {path: SPLIT_NAMES.get(path.stem.lower()) for path in tables}
        splits |= {path: split for path, split in named.items() if split and split not in splits.values()}
    if len(set(splits.values())) < len(splits):
        return {}
    if len(splits) == 1 and (others := [path for path in tables if path not in splits and _has_records(path)]):
        raise _several([*splits, *others])  # one stray test.json must not hide the real file
    return splits


def _whole_set(tables: list[Path]) -> dict[Path, str]:
    """Finds a folder's only table, or the tables that together make one set."""
    tables = [path for path in tables if len(tables) == 1 or not awaits_captions(path)]
    if splits := _by_split(tables) or _by_split([path for path in tables if path.name.startswith("captions_")]):
        return splits
    parts = [PART_FILE.fullmatch(path.stem.lower()) for path in tables]
    if len(tables) > 1 and not (all(parts) and len({re.sub(r"\d+", "", path.name) for path in tables}) == 1):
        raise _several(tables)
    return dict.fromkeys(tables, "")


def _annotation_files(folders: list[Path], sources: list[Source]) -> dict[Path, str]:
    """Finds the annotation files in these folders.

    In order of trust: an official name, one file a split, a folder's tables, its workbook, or a folder a split.
    """
    places = [folder / inner for folder in folders for inner in ("", "processed_data")]
    official = {name.lower() for source in sources for name in source.annotation_files}
    for place in places:
        if files := [path for path in _listing(place) if path.name.lower() in official]:
            return {files[0]: ""}
    for place in places:
        if splits := _split_files(_tables(place, SUFFIXES)):
            return splits
    places += [folder / inner for folder in folders for inner in ("annotations", "annotation")]
    for suffixes in (SUFFIXES, WORKBOOK_SUFFIXES):
        for tables in filter(None, (_tables(place, suffixes) for place in places)):
            return _split_files(tables) or _whole_set(tables)
    for folder in folders:  # Hugging Face's imagefolder
        inner = [child for child in _listing(folder) if child.name.lower() in SPLIT_NAMES]
        if files := [path for child in inner for path in _tables(child, SUFFIXES) if path.stem == "metadata"]:
            return {path: SPLIT_NAMES[path.parent.name.lower()] for path in files}
    raise UserError(
        f"There is no annotation file (such as reid_raw.json, or any JSON, JSONL, CSV, TSV, XLSX or Parquet file) in "
        f"{folders[0]}. Name it with --anno_dir."
    )


def find_image_root(image_dir: str, layout: Layout, paths: Sequence[str]) -> Path:
    """Finds the folder that the paths start from: the one under which most of a sample of them exist."""
    folders = (Path(image_dir).absolute(), layout.folder)
    roots = [root for folder in folders for root in (folder / "imgs", folder) if root.is_dir()]
    sample = [paths[row] for row in range(0, len(paths), len(paths) // 200 + 1)]
    return max(roots, key=lambda root: sum(os.path.lexists(root / path) for path in sample))  # no name makes it raise
