"""The search page and its server, on footage and while the index changes."""

import base64
import csv
import io
import shutil
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx
import numpy as np
import pytest
import uvicorn
from PIL import Image
from selenium.webdriver import Keys
from selenium.webdriver.support.ui import Select, WebDriverWait

from tbps import Index, forget, limits, load_model
from tbps.datasets.images import load_image
from tbps.language.description import Description, Verdict
from tbps.server import thumbnails
from tbps.server.app import create_app
from tests.browser import chromium, needs_browser
from tests.footage import COLOURS, Blobs, box_of, colour_of, scene, scene_at, write_video

PIXELS = """
const image = arguments[0], canvas = document.createElement("canvas");
[canvas.width, canvas.height] = [image.naturalWidth, image.naturalHeight];
canvas.getContext("2d").drawImage(image, 0, 0);
return canvas.toDataURL().split(",")[1];
"""
DROP = """
const files = new DataTransfer();
files.items.add(new File([Uint8Array.from(atob(arguments[0]), (letter) => letter.charCodeAt(0))], "photo.png"));
document.body.dispatchEvent(new DragEvent("drop", { dataTransfer: files, bubbles: true }));
"""


@contextmanager
def serving(index):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(create_app(index), log_level="error"))
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        try:
            address = f"http://127.0.0.1:{listener.getsockname()[1]}"
            with httpx.Client(base_url=address, timeout=30, trust_env=False) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join()


class Page:
    def __init__(self, browser):
        self.browser, self.run = browser, browser.execute_script
        self.wait = WebDriverWait(browser, 30, 0.05).until

    def all(self, selector):
        return self.browser.find_elements("css selector", selector)

    def press(self, *keys):
        for key in keys:
            self.browser.switch_to.active_element.send_keys(key)

    def pictures(self, selector, count):
        loaded = f"return [...document.querySelectorAll('{selector}')].filter(i => i.naturalWidth && i.complete).length"
        self.wait(lambda _: self.run(loaded) == count)
        return [Image.open(io.BytesIO(base64.b64decode(self.run(PIXELS, image)))) for image in self.all(selector)]

    def cards(self, count):
        return [colour_of(picture) for picture in self.pictures("#results img", count)]

    def has_focus(self, element):
        self.wait(lambda _: self.browser.switch_to.active_element == element)


@pytest.fixture(scope="module")
def browser():
    with chromium() as opened:
        opened.set_window_size(1200, 1000)
        yield opened


@pytest.fixture
def footage(trained):
    write_video("clips/gate/a.mp4", started="2026-03-01T14:02:10Z")
    write_video("clips/yard/b.mp4", who=["blue"])
    return Index.build("clips", "index", load_model(trained("cmpm")), detect=True, detector=Blobs())


def write_crops(*colours):
    Path("crops").mkdir(exist_ok=True)
    for path in Path("crops").iterdir():
        path.unlink()
    for number, colour in enumerate(colours):
        scene({colour: (0, 0, 20, 56)}).crop((0, 0, 20, 56)).save(f"crops/{number}.bmp")


@needs_browser
def test_from_a_sentence_to_the_frame_with_its_box(browser, footage):
    page, matches = Page(browser), footage.search("a red jacket")
    with serving(footage) as client:
        browser.get(f"{client.base_url}?top_k=3")
        page.wait(lambda _: "12 sightings" in page.all("#status")[0].text)
        page.press("a red jacket", Keys.ENTER, Keys.ENTER)
        page.cards(3)
        page.all("#more")[0].click()
        assert page.cards(4) == [colour_of(footage.picture(match)) for match in matches]
        assert not page.all("#more")[0].is_displayed()

        page.all(".open")[0].click()
        frame = np.asarray(page.pictures("#frame img", 1)[0].convert("RGB"), int)
        rows, columns = np.nonzero((frame[..., :2].min(2) > 170) & (frame[..., 2] < 130))  # the yellow line
        assert frame.shape == (160, 320, 3) and matches[0].when() in page.all("#span")[0].text
        assert (columns.min(), rows.min(), columns.max(), rows.max()) == pytest.approx(matches[0].box, abs=3)
        assert {colour_of(one) for one in page.pictures("#sightings img", 3)} == {page.cards(4)[0]}
        page.press(*[Keys.TAB] * 7)
        assert page.run("return document.querySelector('dialog').contains(document.activeElement)")
        # The last person's picture is gone in the same moment as their caption.
        assert page.run("const old = document.querySelector('#frame img'); next.click(); return !old.isConnected")
        page.press(Keys.ARROW_RIGHT, Keys.ESCAPE)
        page.has_focus(page.all(".open")[2])

        page.press(Keys.ENTER)
        browser.back()  # once, although the search was sent twice
        page.has_focus(page.all("[name=q]")[0])
        assert not page.all("dialog[open]") and "q=" not in browser.current_url


@needs_browser
def test_the_page_says_first_that_nobody_fits(browser, footage, monkeypatch):
    monkeypatch.setattr(Description, "verdicts", lambda _, rows: [Verdict(False, ("<b>red</b>",))] * len(rows))
    page = Page(browser)
    with serving(footage) as client:
        browser.get(f"{client.base_url}?q=a red jacket and no backpack")
        page.cards(4)
        said = page.all("#status")[0].text
        assert said.startswith("None of these matches fits") and "Understood as: a red jacket; " in said
        assert [part.text for part in page.all(".misfit")] == ["does not fit: <b>red</b>"] * 4


def test_a_photo_is_dropped_refined_filtered_and_saved(browser, footage):
    page = Page(browser)
    scene_at(2).crop(box_of("blue", 2)).save(photo := io.BytesIO(), "PNG")
    browser.execute_cdp_cmd("Page.setDownloadBehavior", {"behavior": "allow", "downloadPath": str(Path.cwd())})
    with serving(footage) as client:
        browser.get(str(client.base_url))
        page.wait(lambda _: "20 MiB" in page.all("#status")[0].text)
        page.run(DROP, base64.b64encode(photo.getvalue()).decode())
        assert page.cards(4)[:2] == ["blue", "blue"]
        Select(page.all("select")[0]).select_by_value("gate")
        assert page.cards(3)[0] == "blue"
        page.all(".unlike")[0].click()
        others = page.cards(2)
        page.all("#examples button")[0].click()
        page.wait(lambda _: "Describe a person" in page.all("#status")[0].text)
        browser.back()
        assert page.cards(2) == others and sorted(others) == ["green", "red"]
        page.all(".like")[1].click()
        page.wait(lambda _: len(page.all("#examples li")) == 3)
        chosen = page.cards(2)[1]
        page.all("#results input")[1].click()
        for button in page.all("[data-form]"):
            button.click()
        page.wait(lambda _: Path("matches.csv").exists() and Path("matches.png").exists())
    (row,) = csv.DictReader(Path("matches.csv").read_text().splitlines())
    assert row["rank"] == "2"
    assert colour_of(footage.picture(int(row["number"]))) == chosen and "like a photo" in row["query"]


@needs_browser
def test_each_card_shows_its_own_file_after_an_update_or_a_rebuild(browser, trained):
    page, colours = Page(browser), list(COLOURS)
    write_crops(*colours)
    with serving(Index.build("crops", "index", load_model(trained("cmpm")))) as client:
        browser.get(f"{client.base_url}?q=red")
        page.cards(4)
        shown = {(url := image.get_attribute("src")): client.get(url).content for image in page.all("#results img")}
        for method in (None, "cmpm", "nafs"):
            write_crops(*(colours := [*colours[1:], colours[0]]))
            assert {client.get(url).status_code for url in shown} == {404}
            if method:
                shutil.rmtree("index")
            fresh = Index.build("crops", "index", method and load_model(trained(method)))
            for url, picture in shown.items():  # an update follows each picture to its new name
                assert (answer := client.get(url)).content == picture or (method and answer.status_code == 404)
            page.press(Keys.ENTER)
            cards, names = page.cards(4), [name.text for name in page.all(".name")]
            assert cards == [colours[int(name[0])] for name in names]
            assert names == [Path(match.path).name for match in fresh.search("red")]
        Path("crops/0.bmp").unlink()
        page.press(Keys.ENTER)
        page.wait(lambda _: "is gone" in page.run("return document.querySelector('.missing')?.textContent ?? ''"))


def test_uploads_have_a_limit_and_bad_requests_get_a_message(footage):
    with serving(footage) as client:
        key = client.get("/api/search?q=red").json()["results"][0]["key"]
        for response, status, message in (
            (client.post("/api/search", content=bytes(limits.UPLOAD_BYTES + 1)), 413, "20 MiB"),
            (client.post("/api/search", content=b"not a photo"), 400, "JPEG"),
            (client.get("/api/search?like=clips/gate/a.mp4"), 400, "like"),
            (client.get(f"/api/search?like={key}0"), 404, "Search again"),
            (client.get("/api/search?q=red&after=noon"), 400, "year first"),
            (client.get(f"/api/search?q=red&within={'x' * 300}"), 400, "too long"),
            (client.get("/api/search?q=red&topk=3"), 400, "Did you mean top_k"),
            (client.post("/api/save/csv", content=b"{"), 400, "JSON"),
        ):
            assert response.status_code == status and message in response.json()["error"]
        saved = client.post("/api/save/csv", json={"title": "red", "matches": [(key, 0.5), (f"{key}0", 0.4)]})
        assert saved.headers["Left-Out"] == "1" and len(saved.text.splitlines()) == 2
        assert next(csv.DictReader(saved.text.splitlines()))["rank"] == ""


@needs_browser
def test_each_saved_row_has_its_own_search_and_rank_and_show_more_notices_an_update(browser, footage):
    page = Page(browser)
    browser.execute_cdp_cmd("Page.setDownloadBehavior", {"behavior": "allow", "downloadPath": str(Path.cwd())})
    with serving(footage) as client:
        browser.get(f"{client.base_url}?q=red&from=a_mail")
        page.cards(4)
        for place in (3, 0, 1):
            page.all("#results input")[place].click()
        page.all(".unlike")[1].click()
        page.cards(3)
        free = next(place for place, box in enumerate(page.all("#results input")) if not box.is_selected())
        page.all("#results input")[free].click()
        page.all("[data-form]")[0].click()
        page.wait(lambda _: Path("matches.csv").exists())
        rows = [
            (row["query"][:11], row["rank"]) for row in csv.DictReader(Path("matches.csv").read_text().splitlines())
        ]
        assert rows == [("red", "1"), ("red", "4"), ("red; unlike", str(free + 1))]

        browser.get(f"{client.base_url}?q=red&top_k=2")
        page.cards(2)
        forget("index", footage.search("red")[0].number)
        page.all("#more")[0].click()
        page.wait(lambda _: "The index has changed" in page.all("#status")[0].text)
        assert len(page.all("#results li")) == 2


def test_a_stalled_file_holds_up_nothing_else(footage, monkeypatch):
    released, original, stalled = threading.Event(), thumbnails.file_problem, []

    def stall(match):
        if match.path.endswith("b.mp4"):
            stalled.append(match)
            released.wait(30)
        return original(match)

    monkeypatch.setattr(thumbnails, "file_problem", stall)
    with serving(footage) as client, ThreadPoolExecutor(50) as pool:
        urls = {match["name"]: match["url"] for match in client.get("/api/search?q=red").json()["results"]}
        waiting = [pool.submit(client.get, urls["yard/b.mp4"]) for _ in range(50)]
        for _ in range(5):
            assert client.get("/api/search?q=red").status_code == client.get(urls["gate/a.mp4"]).status_code == 200
        assert len(stalled) == 1 and not any(future.done() for future in waiting)
        released.set()
        assert {future.result().status_code for future in waiting} == {200}


def test_a_large_photograph_is_decoded_small_for_a_thumbnail():
    Image.new("RGB", (4800, 3200), COLOURS["red"]).save("large.jpg")
    small = load_image(Path("large.jpg"), enough=(256, 512))
    assert small.size == (1200, 800) and colour_of(small) == "red"
