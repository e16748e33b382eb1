"""Takes a port, and answers on it."""

import socket
from collections.abc import Callable
from ipaddress import ip_address
from pathlib import Path
from typing import TYPE_CHECKING

from tbps.search.searcher import Searcher
from tbps.utils.directory import PathLike
from tbps.utils.errors import UserError, require

if TYPE_CHECKING:
    from starlette.middleware import Middleware


def serve_index(
    open_index: Callable[[], Searcher], host: str, port: int, users: PathLike | None, audit_log: PathLike | None
) -> None:
    """Prints the page's address, and answers until it is interrupted. All is checked before a model is loaded."""
    require("`tbps serve`", "fastapi", "uvicorn")

    import uvicorn

    from tbps.search.server.app import create_app

    if audit_log and not users:
        raise UserError("--audit_log records who asked, so it needs --users.")
    with _listen(host, port) as listener:
        bound, port = listener.getsockname()[:2]
        is_local = ip_address(bound).is_loopback
        if not is_local and not users:
            raise UserError(
                f"Other machines could reach --host {host}, so it needs a login. Run `tbps users users.json add NAME`, "
                "and give --users users.json."
            )
        door, index = make_door(Path(users), audit_log, port) if users else None, open_index()
        kind = "sightings" if index.store.about().detection else "images"
        print(f"Searching {len(index):,} {kind} at http://{f'[{host}]' if ':' in host else host}:{port}/", flush=True)
        if not is_local:
            print("Passwords and pictures travel unencrypted, unless a proxy in front supplies TLS.", flush=True)
        uvicorn.Server(uvicorn.Config(create_app(index, door), log_level="warning")).run([listener])


def _listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise UserError(f"Cannot listen on {host}, port {port}: {error}. Try another --port.") from None


def make_door(users: Path, audit_log: PathLike | None, port: int) -> "Middleware":
    """The port names the cookie, since browsers share cookies between a machine's ports."""
    require("A login", "argon2", "itsdangerous")

    from starlette.middleware import Middleware

    from tbps.search.server.accounts import Accounts
    from tbps.search.server.audit import AuditLog
    from tbps.search.server.door import Door

    accounts, audit = Accounts(users), AuditLog(Path(audit_log or users.with_name("audit.jsonl")))
    if not accounts.hashes():
        raise UserError(f"{users} lets nobody in. Run `tbps users {users} add NAME`.")
    if audit.file.exists() and audit.file.samefile(users):
        raise UserError(f"The audit log would be written into {users}. Give another --audit_log.")
    audit.write(started=port)
    return Middleware(Door, accounts, audit, f"tbps_{port}")
