"""`tbps serve`"""

from argparse import Namespace

from tbps.aliases import Flags
from tbps.commands.search import open_index
from tbps.server.listening import listen, serve_on


def run(options: Namespace, flags: Flags) -> None:
    with listen(options.host, options.port) as listener:
        serve_on(listener, options.host, open_index(options, flags))
