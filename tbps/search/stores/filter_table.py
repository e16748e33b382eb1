"""How a folder index applies a filter. SQLite needs seconds to list a million rows, so it works on an array."""

import os
from pathlib import Path

import numpy as np

from tbps.footage.names import camera_folder, camera_of
from tbps.search.filters import Filter, relative_name, unknown_place
from tbps.search.stores.catalogue import Catalogue
from tbps.search.stores.store import below, exactly
from tbps.utils.directory import atomic_file

COLUMNS = [("row", "<i8"), ("file", "<i8"), ("person", "<i8"), ("time", "<f8"), ("start", "<f8"), ("end", "<f8")]
LISTED_FOLDERS = 2000  # that are looked at for cameras


def _saved(folder: Path, catalogue: Catalogue) -> Path:
    return folder / f".filters_{catalogue.header['id']}_{catalogue.revision}"


def save_filter_table(folder: Path, catalogue: Catalogue) -> None:
    """Writes the array, unless that has been done since the catalogue's last change. Earlier ones are deleted."""
    saved = _saved(folder, catalogue)
    for earlier in set(folder.glob(".*filters_*")) - {saved}:
        earlier.unlink()
    if not saved.exists():
        with atomic_file(saved) as file:
            rows = catalogue.times()
            while part := rows.fetchmany(20_000):
                file.write(np.array(part, COLUMNS).tobytes())


def cameras(catalogue: Catalogue) -> list[str]:
    """See `Store.cameras`."""
    found, (after, end) = dict[str, None](), below(b"")
    for _ in range(LISTED_FOLDERS):
        if not (name := catalogue.first_in_a_folder((after, end))):
            break
        found[camera_of(name)], after = None, below(camera_folder(name))[1]
    return sorted(found)


class FilterTable:
    """The array for one revision of a catalogue. If none was saved, it is made in memory."""

    def __init__(self, folder: Path, catalogue: Catalogue) -> None:
        try:
            self._table = np.asarray(np.memmap(_saved(folder, catalogue), COLUMNS, "r"))
        except (OSError, ValueError):  # there is none, or it is empty
            self._table = np.fromiter(catalogue.times(), COLUMNS)
        self._inner_folder, self._inner_rows = b"", self._table  # the last one that was asked for

    def rows(self, catalogue: Catalogue, root: Path, wanted: Filter) -> np.ndarray:
        """The rows that pass the filter."""
        within = relative_name(root, wanted.within) if wanted.within else b""
        table = self._within(catalogue, within) if within else self._table
        if not wanted.spans:
            return table["row"]
        return table["row"][np.any([_in_time(table, *span) for span in wanted.spans], axis=0)]

    def _within(self, catalogue: Catalogue, name: bytes) -> np.ndarray:
        files = self._table["file"]
        for bounds in (below(name), exactly(name)):  # the table is in the order of the names, so these are ranges
            if catalogue.files(bounds, 1):
                places = [np.flatnonzero(files == file) for file in catalogue.outer_files(bounds)]
                return self._table[places[0][0] : places[1][-1] + 1] if places else self._table[:0]
        if name != self._inner_folder:
            if not (inner := catalogue.files_below_any(name)):
                raise unknown_place(os.fsdecode(name), cameras(catalogue))
            self._inner_folder, self._inner_rows = name, self._table[np.isin(files, inner)]
        return self._inner_rows


def _in_time(table: np.ndarray, after: float, before: float) -> np.ndarray:
    """A track counts if it overlaps the span. Where it has sightings within the span, only those stand for it."""
    inside = (after <= table["time"]) & (table["time"] < before)
    others = np.flatnonzero(~inside & (after <= table["end"]) & (table["start"] < before))
    if len(others):
        inside[others[~np.isin(table["person"][others], table["person"][inside])]] = True
    return inside
