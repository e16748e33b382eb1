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


@pytest.fixture(scope="session")
def whole_recording(tmp_path_factory):
    return write_video(tmp_path_factory.mktemp("recording") / "whole.ts", bf="2").read_bytes()


@pytest.fixture
def recording(whole_recording):
    """The bytes of a finished recording, whose folder is still empty."""
    Path("clips/gate").mkdir(parents=True)
    return whole_recording
