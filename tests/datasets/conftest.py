"""The fixtures of this folder."""

import json

import pytest


@pytest.fixture
def records(data):
    return json.loads((data / "reid_raw.json").read_text())
