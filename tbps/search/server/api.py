"""`tbps.serve`"""

from tbps.search.api import Index
from tbps.search.server.listening import serve_index
from tbps.utils.directory import PathLike


def serve(
    index: Index | PathLike,
    host: str = "127.0.0.1",
    port: int = 8000,
    *,
    users: PathLike | None = None,
    audit_log: PathLike | None = None,
) -> None:
    """Serves the search page until it is interrupted, as `tbps serve` does. `index` is an open one, or its place."""
    serve_index(lambda: index if isinstance(index, Index) else Index(index), host, port, users, audit_log)
