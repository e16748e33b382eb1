"""Gives the matches of one or more searches their ranks, and saves them as a table."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tbps.search.pictures import file_problem
from tbps.search.query import Answer, Order
from tbps.search.records import Match
from tbps.utils import csv_bytes

CSV_DETAILS = ("taken", "seen_from", "seen_to", "track", "frame", "time", "start", "end")
FITS = {True: "likely", False: "unlikely", None: "cannot tell"}


class Ranked(NamedTuple):
    """A match, with the search that found it."""

    query: str  # see `describe_query`
    rank: int  # in that search, counted from 1
    match: Match  # its score is NaN if it is another sighting of the track that has this rank
    note: str = ""  # on the whole search, of which only some matches may be saved. See `Answer.note`


def ranked(query: str, answer: Answer, order: Order = "score") -> list[Ranked]:
    """Gives each match of a search its rank, and lists them in this `order`."""
    note = answer.note()
    found = [Ranked(query, rank, match, note) for rank, match in enumerate(answer.matches, 1)]
    return sorted(found, key=lambda one: one.match.first_seen()) if order == "time" else found


def shown_name(match: Match) -> str:
    """Names the match's file, from the indexed folder on."""
    return (match.site and f"{match.site}/") + match.file.name.decode(errors="replace")


def describe_query(text: str, like: Sequence[object], unlike: Sequence[object], **filters: object) -> str:
    """Puts a query into one line, for a table or a sheet."""
    parts = [text.strip(), *(f"like {one}" for one in like), *(f"unlike {one}" for one in unlike)]
    return "; ".join(filter(None, [*parts, *(f"{name} {value}" for name, value in filters.items() if value)]))


def matches_csv(found: Sequence[Ranked]) -> bytes:
    """Makes a CSV file with a row for each match."""
    sides = ("left", "top", "right", "bottom")
    header = ("query", "rank", "number", "score", "path", *CSV_DETAILS, *sides, "time_source")
    rows: list[Sequence[object]] = [(*header, "fits", "misfits", "note", "camera", "likely_same_as")]
    for query, rank, match, note in found:
        details = map(match.details().get, CSV_DETAILS)
        box = match.box or [None] * 4
        score = None if math.isnan(match.score) else round(match.score, 6)
        if score is None:
            note += " This is another sighting of the track that has this rank."
        if problem := file_problem(match):
            note += f" Its file {problem}."
        row = (query, rank, match.number, score, match.path, *details, *box, match.time_source, FITS[match.fits])
        rows.append((*row, "; ".join(match.misfits), note.strip(), match.camera, match.likely_same_as))
    return csv_bytes(rows)
