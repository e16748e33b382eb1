"""`tbps.serve`"""

from tbps.api.index import Index
from tbps.server.listening import listen, serve_on
from tbps.utils.directory import PathLike


def serve(index: Index | PathLike, host: str = "127.0.0.1", port: int = 8000) -> None:
    """Serves the search page until it is interrupted, as `tbps serve` does. `index` is an open one, or its folder."""
    with listen(host, port) as listener:
        serve_on(listener, host, index if isinstance(index, Index) else Index(index))
