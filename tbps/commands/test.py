from argparse import Namespace
from typing import Any

from tbps.datasets.layout import check_paths
from tbps.recipe import overlay, validate


def run(options: Namespace, flags: dict[str, Any]) -> None:
    given = validate(overlay({}, flags))
    check_paths(given.image_dir, given.anno_dir)

    from tbps.evaluation.run import test

    test(options, flags)
