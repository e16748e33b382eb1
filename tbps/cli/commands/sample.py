"""`tbps sample`"""

from argparse import Namespace

from tbps.datasets.api import sample
from tbps.datasets.sample import DEFAULT_IDENTITIES
from tbps.settings import Flags


def run(options: Namespace, flags: Flags) -> None:
    identities = DEFAULT_IDENTITIES if options.identities is None else options.identities
    print(f"Wrote {identities} people to {sample(options.folder, identities)}")
