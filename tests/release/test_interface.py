"""The flags, routes, recipes and public names of earlier releases are all still there."""

import json
from pathlib import Path

import pytest

from tbps.settings import resolve
from tests.release import interface

RENAMED_RECIPES = {  # as the changelog says
    "09b2e41": {"best": {"recipe": "best_v1"}},
    "dd64ac5": {
        "pretrain": {"recipe": "nam"},
        "best": {"recipe": "best_v2"},
        "fast": {"recipe": "best_v2", "image_size": "192x96", "num_epoches": 2},
    },
}
each_release = pytest.mark.parametrize("release", RENAMED_RECIPES)


@pytest.fixture
def offered(release, unpacked):
    folder = Path(__file__).parent if release == "09b2e41" else unpacked(release)
    return json.loads((folder / "interface.json").read_text())


@each_release
@pytest.mark.parametrize("kind", ["flags", "routes"])
def test_every_flag_and_route_is_still_there(kind, offered):
    now = getattr(interface, kind)()
    missing = {name: set(released) - set(now[name]) for name, released in offered[kind].items()}
    assert not any(missing.values()), missing


@each_release
def test_every_recipe_and_default_keeps_its_values(release, offered):
    for recipe, released in offered["recipes"].items():
        now = resolve(RENAMED_RECIPES[release].get(recipe, {"recipe": recipe})).stored()
        released.pop("from_recipe", None)
        assert {name: now[name] for name in released} == released, recipe


def test_every_public_name_is_still_there_with_its_parameters_in_their_order(offered):
    now = {name: interface.parameters(name)[: len(released)] for name, released in offered["names"].items()}
    assert now == offered["names"]
