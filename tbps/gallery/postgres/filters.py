"""A search's filter as a condition on the sightings."""

import os

from tbps.gallery.filters import Filter, relative_name, unknown_place
from tbps.gallery.postgres.database import Connection, column
from tbps.gallery.postgres.sources import roots_of

Condition = tuple[str, list[object]]  # SQL, and the values of its placeholders


def cameras(connection: Connection) -> list[str]:
    """Where there are several sources, the files at the top of one count as a camera of its folder's name."""
    roots, found = roots_of(connection), connection.execute("SELECT DISTINCT source, camera FROM folders").fetchall()
    has_several = len({source for source, _ in found}) > 1
    names = {camera or (os.fsencode(roots[one].name).decode(errors="replace") * has_several) for one, camera in found}
    return sorted(names - {""})


def condition_of(connection: Connection, wanted: Filter, source: int | None) -> Condition:
    """A track counts if it overlaps a span. Where it has sightings within the span, only those stand for it."""
    place, own = _within(connection, wanted.within) if wanted.within else ("true", [])
    if source:
        place, own = f"{place} AND folder IN (SELECT id FROM folders WHERE source = %s)", [*own, source]
    inside = "seen >= %s AND seen < %s"
    others = f"SELECT FROM sightings other WHERE other.track = sightings.track AND {inside} AND {place}"
    in_span = f"(seen_to >= %s AND seen_from < %s AND ({inside} OR NOT EXISTS ({others})))"
    spans = [one for span in wanted.spans for one in (*span, *span, *span, *own)]
    return f"{place} AND ({' OR '.join([in_span] * len(wanted.spans)) or 'true'})", [*own, *spans]


def _within(connection: Connection, given: str) -> Condition:
    folders, files, inner = list[int](), list[int](), list[int]()
    for source, root in roots_of(connection).items():
        name = relative_name(root, given)
        query = "SELECT id, position(%s IN '/' || name || '/') FROM folders WHERE source = %s"
        places = connection.execute(query, [b"/" + name + b"/", source]).fetchall()
        is_whole = not name or (name == os.fsencode(root.name) and all(place != 1 for _, place in places))
        folders += [folder for folder, place in places if place == 1 or is_whole]
        inner += [folder for folder, place in places if place > 1]
        files += column(connection, "SELECT id FROM files WHERE source = %s AND name = %s", source, name)
    if files:
        return "(folder = ANY(%s) OR file = ANY(%s))", [folders, files]
    if not folders and not inner:
        raise unknown_place(given, cameras(connection))
    return "folder = ANY(%s)", [folders or inner]
