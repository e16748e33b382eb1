"""The sightings lie in blocks of consecutive numbers, so that erasing one rewrites only its own block.

Each block is divided into k-means cells, which form an inverted file: a search scores only the nearest cells.
pgvector's own indexes would have to be built again after each `forget`, and they search to a fixed depth. Sentences lie
far from pictures, so no one depth suits every query. Here a search goes on until it finds nothing better.
"""

import math
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import psycopg
from pgvector import HalfVector

from tbps.search.stores.postgres.database import LOCK_SPACE, SORTING, Connection, Database
from tbps.search.stores.store import StoreError
from tbps.utils import chunks

BLOCK = 2**17
CELL_SIZE = 128
UNSORTED = 0  # the cell of a new sighting, which every search scores
MOST_UNSORTED = 8192
ITERATIONS = 4  # of k-means
ROWS_AT_ONCE = 8192
FIRST_SHARE = 0.01  # of the cells, for a search's first round
LEAST_CELLS = 64
WATCHED = 20  # a search ends when a round adds at most a NEGLIGIBLE share to its best so many
NEGLIGIBLE = 0.05
LEAST_ROWS = 200  # a round with fewer, as under a narrow filter, says too little
REWRITE_WAIT = 5  # seconds, for a table's lock
PATIENCE_SECONDS = 60  # for older transactions to end
# A sighting repeats its file's folder and clock times, so that the first of these indexes can apply a filter alone.
# A block is attached in a second step, since that does not wait for a backup.
BLOCK_TABLE = """
CREATE TABLE sightings_{block} (LIKE sightings INCLUDING ALL, PRIMARY KEY (number));
ALTER TABLE sightings ATTACH PARTITION sightings_{block} FOR VALUES FROM ({block} * {size}) TO (({block} + 1) * {size});
CREATE INDEX sightings_{block}_by_cell ON sightings_{block} (cell, folder, seen_to, seen_from);
CREATE INDEX ON sightings_{block} (file);
CREATE INDEX ON sightings_{block} (track) WHERE track IS NOT NULL;
ALTER TABLE sightings_{block} ALTER embedding SET STATISTICS 0, ALTER place SET STATISTICS 0,
    ALTER other_features SET STATISTICS 0, OWNER TO {owner};
"""
# A rewritten table keeps the deleted rows that an older transaction can still see, be it a standby's.
NONE_OLDER = """
SELECT count(*) = 0 FROM (
    SELECT backend_xid FROM pg_stat_activity WHERE usesysid IS NOT NULL
    UNION ALL SELECT backend_xmin FROM pg_stat_activity WHERE pid != pg_backend_pid() AND usesysid IS NOT NULL
        AND coalesce(datname = current_database(), true)
    UNION ALL SELECT xmin FROM pg_replication_slots
    UNION ALL SELECT transaction FROM pg_prepared_xacts
) held (oldest) WHERE age(oldest) >= age(?::xid)
"""


def make_blocks(connection: Connection, numbers: range) -> None:
    """Makes those blocks for these sightings that do not exist yet."""
    for block in sorted({number // BLOCK for number in numbers}):
        if connection.run("INSERT INTO blocks VALUES (?) ON CONFLICT DO NOTHING", block).rowcount:
            owner = connection.value("SELECT relowner::regrole::text FROM pg_class WHERE oid = 'sightings'::regclass")
            connection.execute(BLOCK_TABLE.format(block=block, size=BLOCK, owner=owner))


def top_k(
    connection: Connection, vector: np.ndarray, count: int, condition: str, values: Sequence[object]
) -> dict[int, float]:
    """Scores the best sightings that meet the condition, by number and best first. Each round doubles the cells."""
    query = HalfVector(vector)
    watched = max(count, WATCHED)
    cells = connection.value("SELECT ARRAY(SELECT id FROM cells ORDER BY centre <#> %b)", query)
    select = f"SELECT embedding <#> %b, number FROM sightings WHERE cell IN ? AND {condition} ORDER BY 1, 2 LIMIT ?"
    best: list[tuple[float, int]] = []
    end = max(LEAST_CELLS, round(FIRST_SHARE * len(cells)))
    probed = [UNSORTED, *cells[:end]]
    while True:
        found = connection.run(select, query, probed, *values, max(watched, LEAST_ROWS)).fetchall()
        best = sorted([*best, *found])[:watched]
        is_settled = len(found) >= LEAST_ROWS and len(set(best) & set(found)) <= NEGLIGIBLE * watched
        if (is_settled and len(best) == watched) or end >= len(cells):
            return {number: -distance for distance, number in best[:count]}
        probed = cells[end : 2 * end]
        end *= 2


def sort_new(database: Database) -> None:
    """Divides each block into cells anew, if it has many new sightings, or is full and has any."""
    with database.reading() as connection:
        is_due = "count(*) >= ? OR max(number) / ? < (SELECT next / ? FROM header)"
        query = f"SELECT number / ? AS block FROM sightings WHERE cell = ? GROUP BY 1 HAVING {is_due}"
        due = connection.column(query, BLOCK, UNSORTED, MOST_UNSORTED, BLOCK, BLOCK)
    for block in due:
        with database.session() as connection:
            connection.take_lock(SORTING)
            _sort(database, connection, block)
            connection.run("SELECT pg_advisory_unlock(?::int, ?::int)", LOCK_SPACE, SORTING)


def _sort(database: Database, connection: Connection, block: int) -> None:
    if not connection.value("SELECT count(*) FROM sightings WHERE cell = ? AND number / ? = ?", UNSORTED, BLOCK, block):
        return  # another indexer has sorted it, or dropped it
    rows = connection.cursor(binary=True).stream(f"SELECT number, embedding FROM sightings_{block}")
    numbers, vectors = zip(*sorted((number, vector.to_numpy()) for number, vector in rows), strict=True)
    cells = _first_cell(block) + k_means(vectors, math.ceil(len(vectors) / CELL_SIZE))
    with database.writing():
        query = f"UPDATE sightings_{block} SET cell = new FROM unnest(?::bigint[], ?::int[]) u (own, new)"
        connection.run(f"{query} WHERE number = own", list(numbers), cells.tolist())
        _find_centres(connection, block)
    with suppress(StoreError):  # searches are then only slower, until the block's next turn
        _rewrite_block(connection, block)


def _first_cell(block: int) -> int:
    return 1 + block * math.ceil(BLOCK / CELL_SIZE)


def k_means(vectors: Sequence[np.ndarray], count: int) -> np.ndarray:
    """Gives each vector one of `count` cells. Only a few vectors are held in fp32 at once."""
    from scipy.cluster.vq import vq

    chosen = np.random.default_rng(0).choice(len(vectors), count, replace=False)
    centres = np.array([vectors[row] for row in chosen], np.float32)
    for _ in range(ITERATIONS):
        cells = np.concatenate([vq(np.array(part, np.float32), centres)[0] for part in chunks(vectors, ROWS_AT_ONCE)])
        sums = np.zeros_like(centres)
        for cell, vector in zip(cells, vectors, strict=True):
            sums[cell] += vector
        sizes = np.bincount(cells, minlength=count)
        centres[sizes > 0] = sums[sizes > 0] / sizes[sizes > 0, None]
    return cells


def _find_centres(connection: Connection, block: int) -> None:
    """Sets each centre to the mean of its cell, so that it owes nothing to a sighting that has been erased."""
    connection.run("DELETE FROM cells WHERE id >= ? AND id < ?", _first_cell(block), _first_cell(block + 1))
    means = f"SELECT cell, avg(embedding) FROM sightings_{block} WHERE cell != ? GROUP BY cell"
    connection.run(f"INSERT INTO cells {means}", UNSORTED)


def scrub(database: Database) -> None:
    """Rewrites the tables that held erased rows, since a deleted row stays in its page even after a vacuum.

    It is marked as done only at the end, so a later command finishes one that was interrupted.
    """
    with database.session() as connection:
        with database.writing():
            erased = connection.value("SELECT erased FROM header")
            blocks = connection.run("SELECT block, changed FROM blocks WHERE changed > scrubbed").fetchall()
            for block, _ in blocks:
                _find_centres(connection, block)
            connection.run("DELETE FROM folders WHERE NOT EXISTS (SELECT FROM files WHERE folder = folders.id)")
            _drop_empty_blocks(connection)
            transaction = connection.value("SELECT pg_current_xact_id()::xid::text")
        held = StoreError(f"An older transaction on {database}, such as a backup, still holds the erased rows")
        connection.wait_until(NONE_OLDER, transaction, seconds=PATIENCE_SECONDS, otherwise=held)
        for block, changed in blocks:
            with suppress(psycopg.errors.UndefinedTable):  # it has been dropped
                _rewrite_block(connection, block)
            connection.run("UPDATE blocks SET scrubbed = ? WHERE block = ?", changed, block)
        for table in ("cells", "files", "folders"):
            _run_alone(connection, f"CLUSTER {table} USING {table}_pkey")
        connection.run("UPDATE header SET scrubbed = greatest(scrubbed, ?)", erased)


def _drop_empty_blocks(connection: Connection) -> None:
    """Drops the blocks that have no sightings left. While one is being sorted, that is left to the next `scrub`."""
    next_filled = f"SELECT min(number) / {BLOCK} FROM sightings WHERE number >= block::bigint * {BLOCK}"
    is_due = f"block IS DISTINCT FROM ({next_filled}) AND pg_try_advisory_xact_lock({LOCK_SPACE}, {SORTING})"
    for block in connection.column(f"DELETE FROM blocks WHERE {is_due} RETURNING block"):
        _run_alone(connection, f"DROP TABLE sightings_{block}")


def _rewrite_block(connection: Connection, block: int) -> None:
    """Writes a block's living rows into new files, with those of each cell side by side."""
    _run_alone(connection, f"CLUSTER sightings_{block} USING sightings_{block}_by_cell")
    connection.run(f"ANALYZE sightings_{block}")


def _run_alone(connection: Connection, statement: str) -> None:
    """Runs a statement that needs a table to itself. It does not wait long for its turn, as searches queue behind."""
    try:
        with connection.transaction():
            connection.execute(f"SET LOCAL lock_timeout = '{REWRITE_WAIT}s'; {statement}")
    except psycopg.errors.LockNotAvailable:
        raise StoreError("A long transaction, such as a backup, is using the database's tables") from None
