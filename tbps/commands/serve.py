"""`tbps serve`"""

import socket
from argparse import Namespace
from importlib.util import find_spec
from typing import Any

from tbps.errors import UserError


def run(options: Namespace, flags: dict[str, Any]) -> None:
    if not (find_spec("fastapi") and find_spec("uvicorn")):
        raise UserError('`tbps serve` needs an optional extra. In the clone, run: pip install ".[serve]"')
    ipv6 = ":" in options.host
    try:
        listener = socket.create_server(
            (options.host, options.port), family=socket.AF_INET6 if ipv6 else socket.AF_INET
        )
    except (OSError, OverflowError) as error:
        raise UserError(f"Cannot listen on {options.host}, port {options.port}: {error}. Try another --port.") from None

    import uvicorn

    from tbps.commands.search import open_index
    from tbps.search.server import LOOPBACK, create_app

    with listener:
        index = open_index(options, flags)
        host = f"[{options.host}]" if ipv6 else options.host
        kind = "sightings" if index.store.about.get("detection") else "images"
        print(f"Searching {len(index):,} {kind} at http://{host}:{listener.getsockname()[1]}/", flush=True)
        if options.host not in LOOPBACK:
            print("There is no login: anyone who can reach this address can see the images.", flush=True)
        uvicorn.Server(uvicorn.Config(create_app(index, options.host), log_level="warning")).run([listener])
