"""The fixtures that every test can use."""

import logging
import os
import re
import sys
import tempfile
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import torch

from tbps import cli, load_detector
from tbps.cli import main
from tbps.datasets.sample import write_sample
from tbps.evaluation import report
from tbps.settings import registry
from tests import tiny
from tests.helpers import as_flags, make_forking_safe, signal_after_updates
from tests.shortcuts import blank_chart, take_shortcuts
from tests.videos import Blobs, write_detector

make_forking_safe()
take_shortcuts()


@pytest.fixture(scope="session", autouse=True)
def caches(tmp_path_factory):
    """Gives the folder for the tests' caches. The fixtures that outlive a test share one more."""
    os.environ["TBPS_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    return tmp_path_factory.mktemp("caches")


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """8 training identities (32 pairs), 2 for val and 2 for test."""
    folder = tmp_path_factory.mktemp("sets") / "people"
    write_sample(folder, 12)
    return folder


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """A folder of tiny stand-ins for pretrained models, each under its kind's name."""
    folder = tmp_path_factory.mktemp("models")
    tiny.write_bert(folder / "bert")
    for kind in ("clip", "siglip", "siglip2"):
        tiny.write_backbone(folder / kind, kind)
    for kind in ("llava", "qwen", "blip"):
        tiny.write_captioner(folder / kind, kind)
    write_detector(folder / "detr")
    return folder


@pytest.fixture(scope="session")
def trained(tmp_path_factory, models, data):
    """Gives the folder of a finished run of a method. Tests leave it as it is."""
    folder = tmp_path_factory.mktemp("runs")

    def run_of(method):
        if not (folder / method).exists():
            assert main(["train", *as_flags(tiny.flags_for(method, models, data, checkpoint_dir=folder / method))]) == 0
        return folder / method

    return run_of


@pytest.fixture(autouse=True)
def own_folder_and_log(tmp_path, caches, monkeypatch):
    """Each test runs in an empty folder with an empty cache and the same seed, and leaves no log open."""
    torch.default_generator.manual_seed(0)
    monkeypatch.setenv("TBPS_CACHE", tempfile.mkdtemp(dir=caches))
    monkeypatch.chdir(tmp_path)
    yield
    root = logging.getLogger()
    for handler in [handler for handler in root.handlers if handler.name == "tbps"]:
        root.removeHandler(handler)
        handler.close()


@pytest.fixture
def own_registry(monkeypatch, tmp_path):
    """Gives the registry's entries, and afterwards forgets the plug-ins that the test has loaded."""
    monkeypatch.setattr("sys.path", list(sys.path))
    yield registry.ENTRIES
    for key in [key for key, entry in registry.ENTRIES.items() if entry.from_plugin]:
        del registry.ENTRIES[key]
        if key.startswith("method "):
            registry.METHODS.remove(key.removeprefix("method "))
    while registry.PLUGIN_SETTINGS:
        name = registry.PLUGIN_SETTINGS.pop()
        del registry.ABOUT[name], registry.FIELDS[name], registry.OWNERS[name]
    for name in [name for name, module in sys.modules.items() if str(tmp_path) in str(vars(module).get("__file__"))]:
        del sys.modules[name]


@pytest.fixture
def real_charts():
    """A test that looks at a report's charts asks for this. The others get blank ones."""


@pytest.fixture(autouse=True)
def blank_charts(request, monkeypatch):
    if "real_charts" not in request.fixturenames:
        monkeypatch.setattr(report, "draw", blank_chart)


@pytest.fixture
def tbps(capsys):
    """Runs a command in this process. Keywords become flags."""

    def run(*arguments, status=0, **flags):
        capsys.readouterr()
        found = main([*map(str, arguments), *as_flags(flags)])
        out, err = capsys.readouterr()
        assert found == status, err
        return SimpleNamespace(out=out, err=err)

    return run


@pytest.fixture
def refused(tbps):
    """Runs a command that must fail with one message, and returns it. Each flag that it names must exist."""

    def run(*arguments, **flags):
        message = tbps(*arguments, status=2, **flags).err
        assert message.startswith("error: ") and message.count("error: ") == 1 and "Traceback" not in message
        if not re.search("`tbps|torchrun", message):  # those hints say which command they mean
            named = set(re.findall(r"(?<![\w-])--\w+", message)) - {*map(str, arguments), *as_flags(flags)}
            assert named <= set(cli.build_parser().flags_of(arguments[0])), message
        return message

    return run


@pytest.fixture
def signal_after():
    """Sends this process a signal after that many more updates."""
    with ExitStack() as armed:
        yield lambda *arguments: armed.enter_context(signal_after_updates(*arguments))


@pytest.fixture
def blobs(monkeypatch):
    """The detector that every command gets."""
    detector = Blobs()
    monkeypatch.setattr(f"{load_detector.__module__}.load_detector", lambda *_, **__: detector)
    return detector


@pytest.fixture
def demo(data):
    """The flags of the quickest run."""
    return {"recipe": "demo", "image_dir": data, "batch_size": 8, "num_epoches": 1, "checkpoint_dir": "run"}


@pytest.fixture
def before(monkeypatch):
    """Runs an event once, just before the next call of a function whose arguments pass `when`."""

    def arm(owner, name, event, when=lambda *_: True):
        original = getattr(owner, name)

        def overtaken(*arguments, **options):
            if when(*arguments):
                monkeypatch.setattr(owner, name, original)
                event()
            return original(*arguments, **options)

        monkeypatch.setattr(owner, name, overtaken)

    return arm
