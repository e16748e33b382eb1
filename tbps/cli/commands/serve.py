"""`tbps serve`"""

from argparse import Namespace

from tbps.cli.commands.search import open_index
from tbps.search.server.listening import serve_index
from tbps.settings import Flags


def run(options: Namespace, flags: Flags) -> None:
    serve_index(lambda: open_index(options, flags), options.host, options.port, options.users, options.audit_log)
