"""Describes what the imported tbps offers and answers, as plain data. The recorder and the tests both use this."""

import argparse
import inspect
import os
import pkgutil
import socket
import time
from contextlib import contextmanager, suppress
from importlib import import_module

import httpx

import tbps
from tests.helpers import forked, load

QUERY = "a person in a red jacket and blue trousers"
ANN = {"name": "ann", "password": "a long pässword"}
NAMED_IN_THE_MANUAL = {
    "tbps:Index": "build search picture clip",
    "tbps:Run": "test model",
    "tbps.config": "data_config get_image_unique network_config lr_scheduler log_config dir_config",
    "tbps.datasets.pedes": "CuhkPedes",
    "tbps.utils.directory": "makedir write_json check_exists check_file",
    "tbps.models.model:Model": "build forward image_features text_features own_losses loss index_image index_text "
    "score parameter_groups loss_parameters pair_weights refitted import_checkpoint unstored",
    "tbps.models.dual_encoder:DualEncoder": "inputs_class rate_factor",
    "tbps.models.two_branch": "TwoBranch",
    "tbps.models.inputs": "Inputs",
    "tbps.models.objective:Batch": "pair cosines logits",
}


def flags():
    from tbps.cli import build_parser

    commands = next(action for action in build_parser()._actions if isinstance(action, argparse._SubParsersAction))
    return {name: sorted(parser._option_string_actions) for name, parser in commands.choices.items()}


def routes():
    from tbps.search.server.app import create_app

    return {
        f"{verb.upper()} {path}": sorted(parameter["name"] for parameter in route.get("parameters", []))
        for path, verbs in create_app(None).openapi()["paths"].items()
        for verb, route in verbs.items()
    }


def public_names():
    """What docs/python.md calls public, in the form that `pkgutil.resolve_name` takes."""
    from tbps.models.model import Model

    names = [f"tbps:{name}" for name in tbps.__all__]
    names += [f"tbps.utils.metric:{name}" for name in vars(import_module("tbps.utils.metric")) if name[0] != "_"]
    names += _defined_in("tbps.losses", inspect.isfunction)
    for module in pkgutil.iter_modules(import_module("tbps.methods").__path__, "tbps.methods."):
        names += _defined_in(module.name, lambda value: inspect.isclass(value) and issubclass(value, Model))
    for place, members in NAMED_IN_THE_MANUAL.items():
        separator = "." if ":" in place else ":"
        names += [place + separator + member for member in members.split()]
    return names


def _defined_in(module, is_wanted):
    members = inspect.getmembers(import_module(module), is_wanted)
    return [f"{module}:{name}" for name, value in members if value.__module__ == module and not name.startswith("_")]


def parameters(name):
    """The parameters by which a public function, or `Index`, can be called. Other things have none."""
    value = pkgutil.resolve_name(name)
    if not (inspect.isfunction(value) or inspect.ismethod(value)) and value is not tbps.Index:
        return []
    found = inspect.signature(value).parameters.values()
    return [one.name for one in found if one.kind in (one.POSITIONAL_OR_KEYWORD, one.KEYWORD_ONLY)]


def weights(run):
    """Every tensor of the model in a run's last checkpoint."""
    checkpoint = load(run / "last.pth.tar")
    parts = {part: checkpoint.get(part) or {} for part in ("network", "average", "refitted")}
    return {f"{part}.{name}": tensor for part, tensors in parts.items() for name, tensor in tensors.items()}


def answers(index, source):
    """What several searches find in an index of the folder `source`, by each match's number."""
    example = min(match.number for match in index.search(QUERY, 99))
    searches = {
        "plain": {},
        "every sighting": {"every_sighting": True},
        "by example": {"like": example},
        "filtered": {"within": "gate", "after": "2026-03-01T13:00:06Z"},
    }
    return {
        name: {str(match.number): _details(match, source) for match in index.search(QUERY, 99, **keywords)}
        for name, keywords in searches.items()
    }


def _details(match, source):
    details = {"file": os.fspath(match.path).rpartition(f"{source}/")[2], "box": match.box and list(match.box)}
    details |= {name: getattr(match, name) for name in ("score", "camera", "frame", "time", "track", "start", "end")}
    times = {name: getattr(match, name) for name in ("taken", "seen_from", "seen_to")}
    return details | {name: moment and moment.timestamp() for name, moment in times.items()}


@contextmanager
def served(index, users):
    """A client of `tbps serve`, which has not logged in yet."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    server = forked("serve", index, "--users", users, "--port", port)
    try:
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False) as client:
            while server.is_alive():
                with suppress(httpx.ConnectError):
                    client.get("/login")
                    break
                time.sleep(0.02)
            yield client
    finally:
        server.kill()
        server.join()


class Numbering:
    """A captioner whose captions give away their seeds. It is interrupted after `batches` batches."""

    name = "numbering"
    batch_size = 5

    def __init__(self, batches=99):
        self.batches_left = batches
        self.images_seen = 0

    def describe(self, images, count, seed):
        if not self.batches_left:
            raise KeyboardInterrupt
        self.batches_left -= 1
        self.images_seen += len(images)
        return [[f"A person in coat {seed + i}, style {n}." for n in range(count)] for i in range(len(images))]
