"""The page about a run or a test."""

import base64
import json
import re
import shutil
import zlib
from pathlib import Path

import pytest

from tbps import test as score
from tbps import train
from tbps.evaluation.report import INK
from tests.browser import chromium, needs_browser

pytestmark = pytest.mark.usefixtures("real_charts")


def test_the_report_stands_alone_and_keeps_captions_as_text(tbps, trained, data):
    assert 'alt="Validation scores (%)"' in (trained("nafs") / "report.html").read_text()
    records = json.loads((data / "reid_raw.json").read_text())
    marked = [record | {"split": "test", "captions": f"<script>{record['captions'][0]}"} for record in records]
    Path("a.json").write_text(json.dumps(marked))
    tbps("test", model_path=trained("nafs"), image_dir=data, anno_dir="a.json", report="page.html")
    page = Path("page.html").read_text()
    assert "<script" not in page and "&lt;script&gt;" in page
    assert all(source.startswith("data:") for source in re.findall(r'(?:src|href)="([^"]*)', page))
    for part in ("Training loss", "Learning rate", "CMC curve", "worst failures", "✓", "✗", "patch stripe 3 of 3"):
        assert part in page


def test_the_report_names_its_run_and_its_curves_after_one_epoch(tbps, demo):
    tbps("train", **demo, branch_lr_factor=0.5)
    page = Path("run/report.html").read_text()
    for part in (
        "<dd>demo</dd>",
        "<dd>people</dd>",
        "epoch 0, selected on val",
        "this model",
        "</b> image; text",
        "Gradient norm",
        "Pairs a second",
    ):
        assert part in page
    chart = base64.b64decode(re.search(r'src="[^"]*,([^"]*)" alt="Validation scores', page)[1]).decode()
    assert re.findall(r'id="xtick_\d+".*?>([^<>]+)</text>', chart, re.DOTALL) == ["4"]


@pytest.mark.browser
@needs_browser
def test_the_report_on_a_phone_on_paper_and_in_the_dark(tbps, trained, data):
    records = json.loads((data / "reid_raw.json").read_text())
    odd = [
        r | {"split": "test", "captions": f"\u05d0\u05d9\u05e9 red red \u202e{'x' * 90} {r['captions'][0]}"}
        for r in records
    ]
    Path("a.json").write_text(json.dumps(odd))
    tbps("test", model_path=trained("nafs"), image_dir=data, anno_dir="a.json", report="page.html", reranking=True)
    with chromium() as browser:

        def each(selector, expression):
            return browser.execute_script(f"return [...document.querySelectorAll('{selector}')].map(e => {expression})")

        def emulate(width, media, scheme):
            screen = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
            browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
            features = [{"name": "prefers-color-scheme", "value": scheme}]
            browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"media": media, "features": features})
            browser.get(Path("page.html").resolve().as_uri())
            assert max(each("body *", "e.getBoundingClientRect().right")) <= width
            assert all(each("img", "e.naturalWidth > 0"))
            assert not any(each("th, td", "e.scrollWidth > e.clientWidth"))
            return each("body", "getComputedStyle(e).backgroundColor")[0], each(".charts img", "e.checkVisibility()")

        light, dark = emulate(390, "screen", "light"), emulate(390, "screen", "dark")
        assert light[0] == "rgb(255, 255, 255)" != dark[0] and light[1] != dark[1]
        assert min(each(".legend span", "parseFloat(getComputedStyle(e).fontSize)")) >= 12
        assert set(each(".caption", "getComputedStyle(e).direction")) == {"rtl"} and "\u202e" not in browser.page_source

        browser.execute_cdp_cmd(
            "Emulation.setEmulatedMedia", {"features": [{"name": "prefers-color-scheme", "value": "dark"}]}
        )
        streams = re.findall(rb"stream\n(x.*?)\nendstream", base64.b64decode(browser.print_page()), re.DOTALL)
        strokes = set(re.findall(rb"([.\d]+) [.\d]+ [.\d]+ RG", b"".join(map(zlib.decompress, streams))))
        assert {round(255 * float(red)) for red in strokes} & {int(ink[1:3], 16) for ink in INK.values()} == {0x1C}

        assert emulate(700, "print", "dark") == light
        assert each(".attention, .settings", "e.checkVisibility()") == [True] * 13
        assert set(each("article", "getComputedStyle(e).breakInside")) == {"avoid"}
        assert max(each("article", "e.offsetHeight")) < 900  # so each fits on a page
        bands = each("article:first-of-type .band", "Math.round(4 * e.offsetTop / e.parentNode.offsetHeight)")
        assert bands == [0, 0, 1, 2, 0, 2]
        failures = each("article", "e.querySelector('img').alt")[6:]
        assert len({Path(name).name for name in failures}) == 6 and "of the 24 queries" in browser.page_source


def test_a_report_draws_no_other_runs_curves(demo, data, trained):
    train(**demo)
    shutil.copytree(trained("nafs"), "logs")
    score("run", image_dir=data, log_dir="logs", report="page.html")
    assert "</b> cmpc" in Path("page.html").read_text() and "</b> cont" not in Path("page.html").read_text()
