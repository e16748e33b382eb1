"""The manual's examples run, and its generated page is current."""

import re
import shlex
from pathlib import Path

import pytest

from tests.helpers import ROOT, run_python

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def test_the_python_examples_run(tmp_path):
    """In one process of their own, since they register plug-ins. Each page starts in an empty folder."""
    script = ["import os"]
    for page in PAGES:
        if code := "\n".join(blocks(page, "python")):
            (tmp_path / page.stem).mkdir()
            script += [f"os.chdir({str(tmp_path / page.stem)!r})", code]
    Path("examples.py").write_text("\n".join(script))
    done = run_python(tmp_path / "examples.py")
    assert done.returncode == 0, done.stderr[-4000:]
    assert len(script) > 3 and (tmp_path / "python/runs/demo/report.html").exists()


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


@pytest.mark.parametrize(
    ("script", "file"), [("settings_reference.py", "docs/settings.md"), ("keywords.py", "tbps/settings/keywords.py")]
)
def test_a_generated_file_is_current(script, file):
    assert run_python(f"scripts/{script}").stdout == (ROOT / file).read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]
