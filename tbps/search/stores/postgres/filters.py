"""A search's filter as a condition on the sightings."""

from tbps.search.filters import Filter, relative_name, unknown_place
from tbps.search.stores.postgres.database import Connection, column
from tbps.search.stores.postgres.sources import roots_of, sites_of

Condition = tuple[str, list[object]]  # SQL, and the values of its placeholders


def cameras(connection: Connection) -> list[str]:
    """They are named as by `Match.camera`."""
    sites, found = sites_of(connection), connection.execute("SELECT DISTINCT source, camera FROM folders").fetchall()
    return sorted({f"{sites.get(source, '')}/{camera}".strip("/") for source, camera in found} - {""})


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
    roots, (site, _, rest) = roots_of(connection), given.partition("/")
    if named := {source: roots[source] for source, name in sites_of(connection).items() if name == site}:
        roots = named
    for source, root in roots.items():
        name = relative_name(root, str(root / rest) if named else given)
        query = "SELECT id, position(%s IN '/' || name || '/') FROM folders WHERE source = %s"
        places = connection.execute(query, [b"/" + name + b"/", source]).fetchall()
        folders += [folder for folder, place in places if place == 1 or not name]
        inner += [folder for folder, place in places if place > 1]
        files += column(connection, "SELECT id FROM files WHERE source = %s AND name = %s", source, name)
    if files:
        return "(folder = ANY(%s) OR file = ANY(%s))", [folders, files]
    if not folders and not inner:
        raise unknown_place(given, cameras(connection))
    return "folder = ANY(%s)", [folders or inner]
