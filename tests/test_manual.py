"""The manual's examples run, and its generated page is current."""

import pkgutil
import re
import shlex
import tomllib
from itertools import takewhile
from pathlib import Path

import pytest

from benchmarks import run
from tbps.cli import build_parser
from tbps.settings import resolve
from tbps.settings.registry import ABOUT
from tests.helpers import ROOT, run_forked, run_python

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.slow
def test_the_python_examples_run(tmp_path):
    """In one process of their own, since they register plug-ins. Each page starts in an empty folder."""
    script = ["import os"]
    for page in PAGES:
        if code := "\n".join(blocks(page, "python")):
            (tmp_path / page.stem).mkdir()
            script += [f"os.chdir({str(tmp_path / page.stem)!r})", code]
    Path("examples.py").write_text("\n".join(script))
    done = run_forked(tmp_path / "examples.py")
    assert done.returncode == 0, done.stderr[-4000:]
    assert len(script) > 3 and (tmp_path / "python/runs/demo/report.html").exists()
    tracked = next(tmp_path.glob("training/wandb/offline-run-*/*.wandb")).read_bytes()
    assert b"learning_rate" in tracked and b"mINP" in tracked


@pytest.mark.slow
def test_the_tutorials_commands_print_what_it_shows(tbps):
    """Numbers vary with the processor, and so do the matches. The words must not."""

    def words(text):
        return " ".join(re.sub(r"\S*[/\d]\S*|-{2,}", " ", text).split())

    sessions = [step for block in blocks(ROOT / "docs/tutorial.md", "console") for step in block.split("$ ")[1:]]
    for session in sessions:
        line, *shown = session.splitlines()
        printed = words(tbps(*shlex.split(line)[1:]).out.replace("bfloat16", "float32"))
        assert [text for text in shown if text != "..." and words(text) not in printed] == [], line
    assert len(sessions) >= 6


def commands(page):
    """The words of each command in a page's shell blocks."""
    lines = [line for block in blocks(page, "sh") for line in block.replace("\\\n", " ").splitlines()]
    return list(filter(None, (shlex.split(line, comments=True) for line in lines)))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_command_is_accepted(page):
    """Most need real data and a large model, so each goes as far as its checked settings."""
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    for words in commands(page):
        match words[2:] if words[0] == "torchrun" else words:
            case ["tbps", *arguments]:
                accept(arguments)
            case [_, "train.py" | "test.py" as script, *arguments]:
                accept([script.removesuffix(".py"), *arguments])
            case ["python", "benchmarks/run.py", *arguments]:
                names = {benchmark.__name__ for benchmark in (*run.COMPARISONS, *run.FURTHER, *run.ON_A_VIDEO)}
                assert set(takewhile(lambda word: word[0] != "-", arguments)) <= names
            case ["bash" | "python", script, *_] if not script.startswith("-"):
                assert (ROOT / script).is_file()
            case ["pip", "install", package]:
                folder, _, named = package.rstrip("]").partition("[")
                assert (ROOT / folder / "pyproject.toml").is_file() and {*named.split(",")} <= {*extras, ""}
            case _:
                assert words[:3] == ["python", "-m", "venv"] or words[0] == "source", words


def accept(arguments):
    command, options = build_parser().parse_command(arguments)
    flags = {name: value for name, value in options.items() if name in ABOUT and value is not None}
    assert not resolve(flags).idle_flags() or command != "train", arguments


def test_every_flag_and_name_in_the_text_exists():
    parser, text = build_parser(), "\n".join(page.read_text() for page in PAGES if page.stem != "coming-from")
    flags = {
        flag for command in re.findall(r"^    (\w+) ", parser.format_help(), re.M) for flag in parser.flags_of(command)
    }
    scripts = "".join(path.read_text() for name in ("scripts", "benchmarks") for path in (ROOT / name).glob("*.*"))
    assert {flag for flag in re.findall(r"`(--\w+)", text) if flag not in flags and flag not in scripts} == set()
    names = set(re.findall(r"`(tbps\.(?!json|plugins)[\w.]+)", text))
    assert len(names) > 20 and all(pkgutil.resolve_name(name) for name in names)


def test_the_page_of_settings_is_current():
    assert run_python("scripts/settings_reference.py").stdout == (ROOT / "docs/settings.md").read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]
