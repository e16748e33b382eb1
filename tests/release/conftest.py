import shutil
import tarfile
from functools import cache
from pathlib import Path

import pytest

# An interrupted job goes on only with the folder that it began with, so these are told where that folder is now.
JOB_OPTIONS = ("jobs/*/data/options.json", "jobs/.*.unfinished/options.json", "jobs/*/.unfinished.jsonl")


@pytest.fixture(scope="session")
def unpacked(tmp_path_factory):
    """Gives the folder of a release's files. Tests leave it as it is."""

    @cache
    def folder_of(release):
        folder = tmp_path_factory.mktemp(release)
        with tarfile.open(Path(__file__).with_name(f"{release}.tar.xz")) as files:
            files.extractall(folder, filter="data")
        return folder

    return folder_of


@pytest.fixture
def release():
    """The latest, unless a test is parametrized with others."""
    return "dd64ac5"


@pytest.fixture
def restore(release, unpacked):
    """Copies those of the release's files and folders that match some patterns into the current folder."""
    folder = unpacked(release)

    def copy_matching(*patterns):
        for path in (path for pattern in patterns for path in folder.glob(pattern)):
            copy = path.relative_to(folder)
            copy.parent.mkdir(parents=True, exist_ok=True)
            (shutil.copytree if path.is_dir() else shutil.copy2)(path, copy)
        for file in (file for pattern in JOB_OPTIONS for file in Path().glob(pattern)):
            recorded_in = (folder / "recorded_in.txt").read_text()
            file.write_text(file.read_text().replace(recorded_in, str(Path.cwd())))

    return copy_matching
