"""Finds the best vectors without scoring them all: an inverted file over the k-means cells of each block.

pgvector's own indexes would have to be built again after each `forget`, and they search to a fixed depth. Sentences lie
far from pictures, so no one depth suits every query. Here a search goes on until it finds nothing better.
"""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from pgvector import HalfVector

from tbps.search.stores.postgres import schema
from tbps.search.stores.postgres.database import LOCK_SPACE, Connection, Database, column, lock, rewrite, value
from tbps.search.stores.store import StoreError

UNSORTED = 0  # the cell of a new sighting, which every search scores
MOST_UNSORTED, CELL_SIZE = 8192, 128
ITERATIONS, ROWS_AT_ONCE = 4, 8192
FIRST_SHARE, LEAST_CELLS = 0.01, 64  # of a search's first round
WATCHED, NEGLIGIBLE = 20, 0.05  # a search ends when a round adds at most this share to its best so many
LEAST_ROWS = 200  # a round with fewer, as under a narrow filter, says too little


def best_numbers(
    connection: Connection, vector: np.ndarray, count: int, condition: str, values: Sequence[object]
) -> dict[int, float]:
    """The scores of the best sightings that meet the condition, best first. Each round doubles the cells so far."""
    query, watched = HalfVector(vector), max(count, WATCHED)
    cells = value(connection, "SELECT ARRAY(SELECT id FROM cells ORDER BY centre <#> %b)", query)
    select = (
        f"SELECT embedding <#> %b, number FROM sightings WHERE cell = ANY(%s) AND {condition} ORDER BY 1, 2 LIMIT %s"
    )
    best, done, end = list[tuple[float, int]](), 0, max(LEAST_CELLS, round(FIRST_SHARE * len(cells)))
    while True:
        probed = cells[done:end] if done else [UNSORTED, *cells[:end]]
        found = connection.execute(select, [query, probed, *values, max(watched, LEAST_ROWS)]).fetchall()
        best = sorted([*best, *found])[:watched]
        is_settled = len(found) >= LEAST_ROWS and len(set(best) & set(found)) <= NEGLIGIBLE * watched
        if is_settled or end >= len(cells):
            return {number: -distance for distance, number in best[:count]}
        done, end = end, 2 * end


def sort_new(database: Database) -> None:
    """Divides each block into cells anew, if it has many new sightings, or is full and has any."""
    with database.reading() as connection:
        query = (
            "SELECT number / %s AS block FROM sightings WHERE cell = %s GROUP BY 1"
            " HAVING count(*) >= %s OR max(number) / %s < (SELECT next / %s FROM header)"
        )
        due = column(connection, query, schema.BLOCK, UNSORTED, MOST_UNSORTED, schema.BLOCK, schema.BLOCK)
    for block in due:
        with database.session() as connection:
            lock(connection, schema.SORTING, 0)
            _sort(database, connection, block)
            connection.execute("SELECT pg_advisory_unlock(%s::int, %s::int)", [LOCK_SPACE, schema.SORTING])


def _sort(database: Database, connection: Connection, block: int) -> None:
    table = schema.block_table(block)
    if not value(connection, f"SELECT EXISTS (SELECT FROM {table} WHERE cell = %s)", UNSORTED):
        return  # another indexer was first
    rows = connection.cursor(binary=True).stream(f"SELECT number, embedding FROM {table}")
    numbers, vectors = zip(*sorted((number, vector.to_numpy()) for number, vector in rows), strict=True)
    cells = _first_cell(block) + k_means(vectors, -(-len(vectors) // CELL_SIZE))
    with database.writing():
        query = f"UPDATE {table} SET cell = new FROM unnest(%s::bigint[], %s::int[]) u (own, new) WHERE number = own"
        connection.execute(query, [list(numbers), cells.tolist()])
        find_centres(connection, block)
    with suppress(StoreError):  # searches are then only slower, until the block's next turn
        rewrite_block(connection, block)


def _first_cell(block: int) -> int:
    return 1 + block * -(-schema.BLOCK // CELL_SIZE)


def find_centres(connection: Connection, block: int) -> None:
    """Sets each centre to the mean of its cell, so that it owes nothing to a sighting that has been erased."""
    connection.execute("DELETE FROM cells WHERE id >= %s AND id < %s", [_first_cell(block), _first_cell(block + 1)])
    means = f"SELECT cell, avg(embedding) FROM {schema.block_table(block)} WHERE cell != %s GROUP BY cell"
    connection.execute(f"INSERT INTO cells {means}", [UNSORTED])


def rewrite_block(connection: Connection, block: int) -> None:
    """Writes the block's living rows into new files, with each cell's side by side."""
    table = schema.block_table(block)
    rewrite(connection, table, f"{table}_by_cell")
    connection.execute(f"ANALYZE {table}")


def k_means(vectors: Sequence[np.ndarray], count: int) -> np.ndarray:
    """Each vector's cell. Only a few vectors are held in fp32 at once."""
    chosen = np.random.default_rng(0).choice(len(vectors), count, replace=False)
    centres, cells = np.array([vectors[row] for row in chosen], np.float32), np.zeros(len(vectors), int)
    for _ in range(ITERATIONS):
        sums, halves = np.zeros_like(centres), np.square(centres).sum(1) / 2
        for start in range(0, len(vectors), ROWS_AT_ONCE):
            part = np.array(vectors[start : start + ROWS_AT_ONCE], np.float32)
            own = cells[start : start + ROWS_AT_ONCE] = (part @ centres.T - halves).argmax(1)
            for cell, vector in zip(own, part, strict=True):
                sums[cell] += vector
        sizes = np.bincount(cells, minlength=count)
        centres[sizes > 0] = sums[sizes > 0] / sizes[sizes > 0, None]
    return cells
