"""What the tests of indexing, forgetting and watching share."""

import shutil
from pathlib import Path

import pytest

from tbps import Index
from tests.videos import write_video


@pytest.fixture
def update(tbps, trained, blobs):
    """Indexes `clips` with these flags."""
    return lambda **flags: tbps("index", "clips", **{"model_path": trained("cmpm"), "out": "index"} | flags)


@pytest.fixture
def crops(data, update):
    shutil.copytree(data / "imgs", "clips")
    update()
    return Index("index")


@pytest.fixture
def recording():
    """The bytes of a finished recording, whose folder is still empty."""
    Path("clips/gate").mkdir(parents=True)
    return write_video("whole.ts", bf="2").read_bytes()
