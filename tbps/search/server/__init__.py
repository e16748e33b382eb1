"""Serves the search page: takes a port, and answers on it. The libraries of the extra are imported only then."""

import os
import re
import secrets
import socket
from ipaddress import ip_address
from pathlib import Path
from typing import Any

from tbps.search.index import Index
from tbps.settings.scopes import check_keywords
from tbps.utils import PathLike, UserError, refusing, require, stop_heartbeat


def serve(
    index: Index | PathLike,
    host: str = "127.0.0.1",
    port: int = 8000,
    *,
    users: PathLike | None = None,
    audit_log: PathLike | None = None,
    **settings: Any,
) -> None:
    """Serves the search page until it is interrupted, as `tbps serve` does. All is checked before a model is loaded.

    `index` is an open one, or else its place, and then the other keywords go to `Index`.
    """
    require("`tbps serve`", "argon2", "fastapi", "uvicorn")

    import uvicorn

    from tbps.search.server.app import create_app
    from tbps.search.server.security import AuthMiddleware

    if isinstance(index, Index):
        check_keywords("serve", settings, ())
    if audit_log and not users:
        raise UserError("--audit_log records who asked, so it needs --users.")
    token = "" if users else os.environ.get("TBPS_TOKEN") or secrets.token_hex(24)
    if token and not re.fullmatch(r"[\w-]{16,}", token, re.ASCII):
        raise UserError("TBPS_TOKEN needs at least 16 letters, digits or hyphens. Change it, or unset it.")
    with refusing(f"Cannot listen on {host}, port {port}", "Try another --port.", OSError, OverflowError):
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    with listener:
        # Connections inherit this. Without it, an answer's body waits 40 ms for its headers to be acknowledged.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        bound, port = listener.getsockname()[:2]
        is_local = ip_address(bound).is_loopback
        if not is_local and not users:
            raise UserError(
                f"Other machines could reach --host {host}, so it needs a login. Run `tbps users users.json add NAME`, "
                "and give --users users.json."
            )
        auth = AuthMiddleware(Path(users), audit_log, port) if users else None
        index = index if isinstance(index, Index) else Index(index, lazily=True, **settings)
        kind = "sightings" if index.store.info().detection else "images"
        url_host = f"[{host}]" if ":" in host else host
        stop_heartbeat()
        print(f"Searching {len(index):,} {kind} at http://{url_host}:{port}/{token and f'?token={token}'}", flush=True)
        if not is_local:
            print("Passwords and pictures travel unencrypted, unless a proxy in front supplies TLS.", flush=True)
        uvicorn.Server(uvicorn.Config(create_app(index, auth, token), log_level="warning")).run([listener])
