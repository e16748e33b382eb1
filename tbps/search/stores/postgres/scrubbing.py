"""Removes the traces of erased rows. A deleted row stays in its page even after a vacuum, so its table is rewritten."""

import time

from tbps.search.stores.postgres import cells
from tbps.search.stores.postgres.database import Connection, Database, rewrite, value
from tbps.search.stores.store import StoreError

PATIENCE_SECONDS = 60
# A rewritten table keeps the deleted rows that an older transaction can still see, be it a standby's.
OLDER_TRANSACTIONS = """
SELECT count(*) FROM (
    SELECT backend_xid FROM pg_stat_activity WHERE usesysid IS NOT NULL
    UNION ALL SELECT backend_xmin FROM pg_stat_activity WHERE pid != pg_backend_pid() AND usesysid IS NOT NULL
        AND coalesce(datname = current_database(), true)
    UNION ALL SELECT xmin FROM pg_replication_slots
    UNION ALL SELECT transaction FROM pg_prepared_xacts
) held (oldest) WHERE age(oldest) >= age(%s::xid)
"""


def scrub(database: Database) -> None:
    """It is marked as done only at the end, so a later command finishes one that was interrupted."""
    with database.session() as connection:
        with database.writing():
            erased = value(connection, "SELECT erased FROM header")
            blocks = connection.execute("SELECT block, changed FROM blocks WHERE changed > scrubbed").fetchall()
            for block, _ in blocks:
                cells.find_centres(connection, block)
            connection.execute("DELETE FROM folders WHERE NOT EXISTS (SELECT FROM files WHERE folder = folders.id)")
            transaction = value(connection, "SELECT pg_current_xact_id()::xid::text")
        _wait_for_older(database, connection, transaction)
        for block, changed in blocks:
            cells.rewrite_block(connection, block)
            connection.execute("UPDATE blocks SET scrubbed = %s WHERE block = %s", [changed, block])
        for table in ("cells", "files", "folders"):
            rewrite(connection, table, f"{table}_pkey")
        connection.execute("UPDATE header SET scrubbed = greatest(scrubbed, %s)", [erased])


def _wait_for_older(database: Database, connection: Connection, transaction: str) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while value(connection, OLDER_TRANSACTIONS, transaction):
        if time.monotonic() > deadline:
            raise StoreError(f"An older transaction on {database}, such as a backup, still holds the erased rows")
        time.sleep(0.05)
