"""Spares a process of the tests the work that hundreds of tiny runs would repeat. None of it changes a result."""

import gc
import os
from copy import deepcopy
from functools import lru_cache

import jinja2
import torch

from tbps import cli
from tbps.evaluation.report import Chart
from tbps.models import two_branch
from tbps.settings import registry


def take_shortcuts():
    """They last as long as the process does."""
    gc.freeze()  # the libraries' million objects would be searched for garbage again and again
    os.fsync = lambda _: None  # no test cuts the power, and a tiny run would wait for a dozen files
    two_branch._tiny_resnet = _once_for_each_random_state(two_branch._tiny_resnet)
    cli.build_parser = _once_for_each_help(cli.build_parser)
    jinja2.Environment.compile = _once_for_each_page(jinja2.Environment.compile)


def blank_chart(title, *_):
    """Stands in for `report.draw`, which takes longer than a tiny run trains."""
    return Chart(title, "data:,", "data:,", [])


def _once_for_each_random_state(build):
    """The tiny ResNet draws ten million numbers. A copy has the same weights, and leaves the generator the same."""

    @lru_cache(64)
    def built_from(_state):
        return build(), torch.get_rng_state()

    def copy():
        network, state = built_from(torch.get_rng_state().numpy().tobytes())
        torch.set_rng_state(state)
        return deepcopy(network)

    return copy


def _once_for_each_help(build):
    parsers = {}

    def parser(**options):
        if any(entry.from_plugin for entry in registry.ENTRIES.values()) or registry.PLUGIN_SETTINGS:
            return build(**options)
        if (key := repr(options)) not in parsers:
            parsers[key] = build(**options)
        return parsers[key]

    return parser


def _once_for_each_page(compile_page):
    pages = {}

    def compiled(environment, source, name=None, *more, **options):
        key = source, name, environment.autoescape
        if not name or key not in pages:  # a chat template has no name
            pages[key] = compile_page(environment, source, name, *more, **options)
        return pages[key]

    return compiled
