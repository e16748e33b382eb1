"""`tbps serve`"""

from argparse import Namespace

from tbps.api.serving import listen, serve_on
from tbps.commands import Flags
from tbps.commands.search import open_index


def run(options: Namespace, flags: Flags) -> None:
    with listen(options.host, options.port) as listener:
        serve_on(listener, options.host, open_index(options, flags))
