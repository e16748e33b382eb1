from argparse import Namespace
from importlib.util import find_spec
from typing import Any

from tbps.datasets.layout import check_paths
from tbps.errors import UserError
from tbps.recipe import resolve
from tbps.run_folder import refuse_to_replace


def run(options: Namespace, flags: dict[str, Any]) -> None:
    if flags.get("init_from"):
        from tbps.training.run import inherit

        settings = inherit(flags)
    else:
        settings = resolve(flags)
    if settings.image_dir or not settings.generate_sample:
        check_paths(settings.image_dir, settings.anno_dir)
    if not settings.resume:
        refuse_to_replace(settings)
    if settings.tensorboard and not find_spec("tensorboard"):
        raise UserError('--tensorboard needs an optional extra. In the clone, run: pip install ".[tensorboard]"')

    from tbps.training.run import train

    train(settings)
