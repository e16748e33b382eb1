"""From files, tracks and features to rows, and back."""

import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import fields

import numpy as np
from pgvector import HalfVector

from tbps.footage.names import camera_of
from tbps.footage.times import local_time
from tbps.footage.tracks import Sighting
from tbps.inference.protocol import Arrays
from tbps.search.records import Entry, File, Match
from tbps.search.stores.postgres import schema
from tbps.search.stores.postgres.database import Connection, column, value
from tbps.search.stores.postgres.sources import roots_of, sites_of
from tbps.utils import limits
from tbps.utils.aliases import Plain
from tbps.utils.errors import UserError

FILE = ", ".join(field.name for field in fields(File))
FILE_TYPES = ("bytea", *["bigint"] * 4, "float8", "text", "float8", "text", "text", "text", "bool")
SIGHTING_TYPES = {
    **dict.fromkeys(("number", "file", "track"), "bigint"),
    **dict.fromkeys(("time", "start", "stop", "seen", "seen_from", "seen_to"), "float8"),
    **{"folder": "int4", "place": "text", "embedding": "halfvec", "other_features": "bytea"},
}
FROM_ITS_FILE = "(f.folder, taken + coalesce(time, 0), taken + coalesce(start, 0), taken + coalesce(stop, 0))"


def packed(features: Arrays, shapes: Plain) -> Iterator[tuple[HalfVector, bytes | None]]:
    """For each row, its embedding, and any other features as little-endian fp32 in the order of their names."""
    others = [np.asarray(features[name]) for name in sorted(shapes) if name != "embedding" and name in features]
    for row, embedding in enumerate(features.get("embedding", ())):
        yield HalfVector(embedding), b"".join(array[row].astype("<f4").tobytes() for array in others) or None


def features_of(connection: Connection, numbers: Sequence[int], shapes: Plain) -> Arrays:
    """See `Store.features`."""
    features = {name: np.zeros((len(numbers), *shape), np.float32) for name, shape in shapes.items()}
    query = "SELECT number, embedding, other_features FROM sightings WHERE number = ANY(%s)"
    found = {number: own for number, *own in connection.execute(query, [list(map(int, numbers))], binary=True)}
    for row, number in enumerate(numbers):
        if number in found:
            embedding, others = found[number]
            features["embedding"][row], rest = embedding.to_numpy(), np.frombuffer(others or b"", "<f4")
            for name in sorted(shapes.keys() - {"embedding"}):
                own, rest = np.split(rest, [math.prod(shapes[name])])
                features[name][row] = own.reshape(shapes[name])
    return features


def matches_where(connection: Connection, condition: str, *values: object) -> list[Match]:
    """The sightings that meet the condition, in the order of their numbers."""
    query = f"SELECT number, track, place, start, stop, source, {FILE} FROM sightings JOIN files ON file = id"
    found = connection.execute(f"{query} WHERE {condition} ORDER BY number", values).fetchall()
    query = "SELECT track, min(seen_from), max(seen_to) FROM sightings WHERE track = ANY(%s) GROUP BY track"
    tracks = list({track for _, track, *_ in found} - {None})
    spans = connection.execute(query, [tracks]).fetchall() if tracks else []
    seen = {track: (local_time(first), local_time(last)) for track, first, last in spans}
    roots, sites, matches = roots_of(connection), sites_of(connection), []
    for number, track, place, start, stop, source, *record in found:
        file = File(*record)
        path, sighting = str(roots[source] / os.fsdecode(file.name)), Sighting.from_text(place)
        first, last = seen.get(track, (None, None))
        matches.append(Match(path, 0.0, number, file, sighting, track, start, stop, first, last, sites.get(source, "")))
    return matches


def put_files(connection: Connection, source: int, files: dict[bytes, File]) -> dict[bytes, tuple[int, int]]:
    """Adds the files, or replaces those of these names. Gives the ids of each and its folder, by its new name."""
    query = "DELETE FROM files WHERE source = %s AND name = ANY(%s) RETURNING name, id"
    earlier = dict[bytes, int](connection.execute(query, [source, list(files)]).fetchall())
    folders = _folders(connection, source, {file.name.rpartition(b"/")[0] for file in files.values()})
    columns = [
        [earlier.get(name) for name in files],
        [folders[file.name.rpartition(b"/")[0]] for file in files.values()],
        *(
            [float(one) if kind == "float8" and one is not None else one for one in values]
            for kind, *values in zip(FILE_TYPES, *(vars(file).values() for file in files.values()), strict=True)
        ),
    ]
    arrays = ", ".join(f"%s::{kind}[]" for kind in ("bigint", "int", *FILE_TYPES))
    query = (
        f"INSERT INTO files SELECT coalesce(id, nextval('files_id_seq')), %s, folder, {FILE}"
        f" FROM unnest({arrays}) u (id, folder, {FILE}) RETURNING name, id, folder"
    )
    ids = {name: (file, folder) for name, file, folder in connection.execute(query, [source, *columns])}
    if earlier:
        query = (
            f"UPDATE sightings s SET (folder, seen, seen_from, seen_to) = {FROM_ITS_FILE} FROM files f"
            f" WHERE file = f.id AND file = ANY(%s) AND (s.folder, seen, seen_from, seen_to) != {FROM_ITS_FILE}"
        )
        connection.execute(query, [list(earlier.values())])
    return ids


def _folders(connection: Connection, source: int, names: set[bytes]) -> dict[bytes, int]:
    query = "SELECT name, id FROM folders WHERE source = %s AND name = ANY(%s)"
    ids = dict[bytes, int](connection.execute(query, [source, list(names)]).fetchall())
    for name in names - ids.keys():
        query = "INSERT INTO folders (source, name, camera) VALUES (%s, %s, %s) RETURNING id"
        ids[name] = value(connection, query, source, name, camera_of(name + b"/file" if name else b""))
    return ids


def add_entries(connection: Connection, source: int, entries: Sequence[Entry], features: Arrays, shapes: Plain) -> None:
    """Numbers the sightings, and stores them with their files."""
    count = sum(len(track.sightings) for entry in entries for track in entry.tracks)
    query = "UPDATE header SET next = next + %s, items = items + %s RETURNING next - %s"
    number = value(connection, query, count, count, count)
    if value(connection, "SELECT items FROM header") > limits.DATABASE_IMAGES:
        raise UserError(f"The index has reached the limit of {limits.DATABASE_IMAGES:,} items. Use a second database.")
    schema.make_blocks(connection, range(number, number + count))
    ids, vectors = put_files(connection, source, {file.name: file for file, _ in entries}), packed(features, shapes)
    with connection.cursor().copy(f"COPY sightings ({', '.join(SIGHTING_TYPES)}) FROM STDIN (FORMAT BINARY)") as copy:
        copy.set_types(list(SIGHTING_TYPES.values()))
        for file, tracks in entries:
            file_id, folder = ids[file.name]
            for track in tracks:
                first = number if track.continues is None else track.continues
                for one in track.sightings:
                    times = (one.time, track.start, track.end) if one.mark else (None,) * 3
                    seen = (file.taken + (seconds or 0) for seconds in times)
                    row = (number, file_id, first if one.mark else None, *times, *seen, folder, one.as_text())
                    copy.write_row((*row, *next(vectors)))
                    number += 1


def remove_sightings(connection: Connection, condition: str, *values: object) -> list[int]:
    """Gives the file of each sighting that was removed."""
    removed = connection.execute(f"DELETE FROM sightings WHERE {condition} RETURNING number, file", values).fetchall()
    schema.note_removals(connection, (number for number, _ in removed))
    connection.execute("UPDATE header SET items = items - %s", [len(removed)])
    return [file for _, file in removed]


def remove_files(connection: Connection, condition: str, *values: object) -> None:
    """With their sightings."""
    files = column(connection, f"DELETE FROM files WHERE {condition} RETURNING id", *values)
    remove_sightings(connection, "file = ANY(%s)", files)
