"""`tbps users`"""

import sys
from argparse import Namespace
from getpass import getpass
from pathlib import Path

from tbps.settings import Flags
from tbps.utils.errors import UserError, require


def run(options: Namespace, flags: Flags) -> None:
    require("`tbps users`", "argon2")

    from tbps.search.server.accounts import Accounts

    accounts = Accounts(Path(options.file))
    if options.action == "add":
        accounts.add(options.name, _password)
    else:
        accounts.remove(options.name)
    print(f"{options.file} lets in: {', '.join(accounts.hashes()) or 'nobody'}")


def _password() -> str:
    if not sys.stdin.isatty():
        return sys.stdin.readline().rstrip("\r\n")
    if (password := getpass("Password: ")) != getpass("The same again: "):
        raise UserError("The two passwords differ. Nothing was changed.")
    return password
