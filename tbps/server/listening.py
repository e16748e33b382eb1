"""Takes a port, and answers on it."""

import socket

from tbps.errors import UserError, require
from tbps.gallery.searcher import Searcher


def listen(host: str, port: int) -> socket.socket:
    """Takes the port, so that a busy one is reported before a model is loaded."""
    require("`tbps serve`", "fastapi", "uvicorn")
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise UserError(f"Cannot listen on {host}, port {port}: {error}. Try another --port.") from None


def serve_on(listener: socket.socket, host: str, index: Searcher) -> None:
    """Prints the page's address, and answers requests until it is interrupted."""
    import uvicorn

    from tbps.server.app import LOOPBACK, create_app

    address = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}/"
    kind = "sightings" if index.store.about().detection else "images"
    print(f"Searching {len(index):,} {kind} at {address}", flush=True)
    if host not in LOOPBACK:
        print("There is no login: anyone who can reach this address can see the images.", flush=True)
    uvicorn.Server(uvicorn.Config(create_app(index, host), log_level="warning")).run([listener])
