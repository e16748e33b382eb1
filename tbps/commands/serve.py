"""`tbps serve`"""

from argparse import Namespace

from tbps.aliases import Flags
from tbps.commands.search import open_index
from tbps.server.listening import serve_index


def run(options: Namespace, flags: Flags) -> None:
    serve_index(lambda: open_index(options, flags), options.host, options.port, options.users, options.audit_log)
