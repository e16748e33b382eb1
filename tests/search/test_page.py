"""The search page and its server, on footage and while the index changes."""

import base64
import csv
import io
import shutil
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from pathlib import Path
from unittest.mock import patch

import pytest
from argon2 import PasswordHasher
from PIL import Image
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.support.ui import Select

from tbps import Index, forget, load_model
from tbps.datasets.images import load_image
from tbps.footage.clocks import parse_time
from tbps.inference.language.description import Description, Verdict
from tbps.search import clips, contact_sheets, saving
from tbps.search.server import accounts, app
from tbps.search.server.accounts import Accounts
from tbps.search.server.security import AuthMiddleware
from tbps.utils import limits
from tests.browser import PASSWORD, Page, chromium, needs_browser, serving
from tests.videos import COLOURS, WALKERS, Blobs, box_of, colour_of, scene, scene_at, write_video, yellow_box

AWKWARD = """
const controls = [...document.querySelector(arguments[0]).querySelectorAll("button, select, summary, .choose")];
const isAwkward = ({ height, left, right }) => height && (height < 44 || left < 0 || right > arguments[1]);
return controls.filter((one) => isAwkward(one.getBoundingClientRect())).map((one) => one.outerHTML);
"""
DROP = """
const files = new DataTransfer();
files.items.add(new File([Uint8Array.from(atob(arguments[0]), (letter) => letter.charCodeAt(0))], "photo.png"));
document.body.dispatchEvent(new DragEvent("drop", { dataTransfer: files, bubbles: true }));
"""
STOP_POLLING = """
const original = fetch;
fetch = (url, options) => (url.startsWith("api/gone") ? new Promise(() => {}) : original(url, options));
"""
ASKS_BEFORE_LEAVING = "return !dispatchEvent(new Event('beforeunload', { cancelable: true }))"


@pytest.fixture(scope="module")
def opened():
    with chromium() as opened:
        yield opened


@pytest.fixture
def browser(opened):
    screen = {"width": 1200, "height": 800, "deviceScaleFactor": 1, "mobile": False}
    opened.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
    yield opened
    opened.get("about:blank")  # or the page would go on polling
    opened.execute_cdp_cmd("Network.clearBrowserCookies", {})


@pytest.fixture(scope="module")
def indexed(trained, tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    write_video(folder / "clips/gate/a.mp4", started="2026-03-01T14:02:10Z")
    with patch.dict(WALKERS, blue=(0, 5, 280, -50, 102)):  # on the same path, `forget` would take it for a copy
        write_video(folder / "clips/yard/b.mp4", who=["blue"])
    model = load_model(trained("cmpm"))
    Index.build(folder / "clips", folder / "index", model, detect=True, detector=Blobs())
    return folder / "index", model


@pytest.fixture
def footage(indexed):
    """A copy of the index, which the test may change."""
    folder, model = indexed
    return Index(shutil.copytree(folder, "index"), model)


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
        browser.get(f"{client.base_url}?top_k=3&order=score")
        page.wait(lambda _: "12 sightings" in page.all("#status")[0].text)
        page.press("a red jacket", Keys.ENTER, Keys.ENTER)
        page.cards(3)
        page.all("#more")[0].click()
        assert page.cards(4) == [colour_of(footage.picture(match)) for match in matches]
        assert not page.all("#more")[0].is_displayed()

        ActionChains(browser, 0).double_click(page.all(".open")[0]).perform()  # its second half hits the backdrop
        (frame,) = page.pictures("#frame img", 1)
        assert frame.size == (320, 160) and matches[0].when() in page.all("#span")[0].text
        assert yellow_box(frame) == pytest.approx(matches[0].box, abs=3)
        assert {colour_of(one) for one in page.pictures("#sightings img", 3)} == {page.cards(4)[0]}
        assert f"This frame: {matches[0].taken:%Y-%m-%d %H:%M:%S}" in page.all("#span")[0].text
        other = next(one for one in footage.store.track_of(matches[0].number) if one.number != matches[0].number)
        page.click('#sightings [aria-pressed="false"]')
        assert page.all("#caption")[0].text == f"Rank 1, another sighting, number {other.number}"
        # The last person's picture is gone in the same moment as their caption.
        assert page.run("const old = document.querySelector('#frame img'); next.click(); return !old.isConnected")
        page.press(Keys.ARROW_RIGHT, Keys.ESCAPE)
        page.has_focus(page.all(".open")[2])

        page.press(Keys.ENTER)
        page.wait(lambda _: page.all("dialog[open]"))
        browser.back()
        page.has_focus(page.all(".open")[2])
        assert not page.all("dialog[open]") and len(page.all(".card")) == 4
        page.press(Keys.ARROW_LEFT, Keys.ARROW_LEFT, Keys.TAB, Keys.SPACE, Keys.TAB)
        page.has_focus(page.all("#show-chosen")[0])
        browser.back()  # once, although the search was sent twice
        page.says("#status", "Describe a person")


@needs_browser
def test_the_page_says_first_that_nobody_fits(browser, footage, monkeypatch):
    monkeypatch.setattr(Description, "verdicts", lambda _, rows: [Verdict(False, ("<b>red</b>",))] * len(rows))
    page = Page(browser)
    with serving(footage) as client:
        browser.get(f"{client.base_url}?q=a red jacket and no backpack")
        page.cards(4)
        said = page.all("#status")[0].text
        assert said.startswith("None of these matches fits") and "Understood as: a red jacket; " in said
        assert page.texts(".card .verdict") == ["likely does not fit: <b>red</b>"] * 4


@needs_browser
def test_a_photo_is_dropped_refined_filtered_and_saved(browser, footage):
    page = Page(browser)
    scene_at(2).crop(box_of("blue", 2)).save(photo := io.BytesIO(), "PNG")
    with serving(footage) as client:
        browser.get(f"{client.base_url}?order=score")
        page.wait(lambda _: "20 MiB" in page.all("#status")[0].text)
        page.run(DROP, base64.b64encode(photo.getvalue()).decode())
        assert page.cards(4)[:2] == ["blue", "blue"]
        Select(page.all("[name=within]")[0]).select_by_value("gate")
        assert page.cards(3)[0] == "blue"
        page.click(".open"), page.click("#unlike")
        others = page.cards(2)
        page.all("#examples button")[0].click()
        page.has_focus(page.all("#examples button")[0])
        page.wait(lambda _: "Describe a person" in page.all("#status")[0].text)
        browser.back()
        assert page.cards(2) == others and sorted(others) == ["green", "red"]
        page.click(".open", 1), page.click("#like")
        page.wait(lambda _: len(page.all("#examples li")) == 3)
        chosen = page.cards(2)[1]
        page.click("#results input", 1), page.click("#show-chosen")
        for button in page.all("[data-form]"):
            button.click()
        page.wait(lambda _: Path("matches.csv").exists() and Path("matches.png").exists())
        page.close()
        assert not page.all("#weights")[0].is_displayed()
        page.all("[name=q]")[0].send_keys("red", Keys.ENTER)
        page.wait(lambda _: page.all("#weights")[0].is_displayed())
        page.click("#weights button")
        page.wait(lambda _: "q=" not in browser.current_url)
        forget("index", footage.search("red", 1, like=scene_at(2).crop(box_of("blue", 2)), within="gate")[0].number)
        browser.refresh()
        page.says("#status", "An example is no longer in the index, so it was dropped.")
        assert len(page.all("#examples li")) == 1 and len(page.cards(2)) == 2
        page.run(DROP, base64.b64encode(photo.getvalue()).decode())
        page.wait(lambda _: len(page.all("#examples li")) == 2)
        browser.refresh()
        page.says("#status", "Your photo is not kept across a reload.")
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
        saved = client.post("/api/save/csv", json={"matches": [(key, 0.5, 3, "red"), (f"{key}0", 0.4, 4, "red")]})
        assert saved.headers["Left-Out"] == "1" and len(saved.text.splitlines()) == 2
        assert next(csv.DictReader(saved.text.splitlines()))["rank"] == "3"


@needs_browser
def test_each_saved_row_has_its_own_search_and_rank_and_show_more_follows_an_update(browser, footage, monkeypatch):
    page = Page(browser)
    with serving(footage) as client:
        browser.get(f"{client.base_url}?q=red&order=score&from=a_mail")
        page.cards(4)
        for place in (3, 0, 1):
            page.all("#results input")[place].click()
        page.click(".open", 1), page.click("#unlike")
        page.cards(3)
        free = next(place for place, box in enumerate(page.all("#results input")) if not box.is_selected())
        page.says("#status", "That match has left your list.")
        browser.back()
        page.cards(4), page.says("#show-chosen", "3 chosen")
        browser.forward()
        page.cards(3), page.says("#show-chosen", "2 chosen")
        page.all("#results input")[free].click()
        rows = [(row["query"][:11], row["rank"]) for row in page.saved_rows()]
        assert rows == [("red", "1"), ("red", "4"), ("red; unlike", str(free + 1))]
        page.click("#examples button")
        page.says("#show-chosen", "4 chosen"), page.has_focus(page.all("[name=q]")[0])
        page.click("#show-chosen"), page.click("#clear"), page.answer("Take 4 matches off", agree=False)
        assert len(page.all("#chosen li")) == 4
        page.click("#clear"), page.answer("Take 4 matches off", agree=True)
        page.wait(
            lambda _: not page.all("dialog[open], #results :checked") and not page.run("return history.state.dialog")
        )

        browser.get(f"{client.base_url}?q=red&top_k=2&order=score")
        page.cards(2), page.click("#results input", 1)
        forget("index", footage.search("red")[0].number)
        page.all("#more")[0].click()
        assert page.cards(3) == [colour_of(footage.picture(match)) for match in footage.search("red")]
        page.click("#results input", 1)
        assert [(row["query"], row["rank"]) for row in page.saved_rows()] == [(f"red; search {n}", "2") for n in (1, 2)]
        monkeypatch.setattr(footage, "answer", lambda *_: parse_time("noon"))
        page.run("more.click()")
        page.says("#more-status", "not a date")


@needs_browser
def test_times_are_the_servers_in_any_browser_and_a_half_typed_one_stays(browser, footage):
    page, start = Page(browser), datetime(2026, 3, 1, 14, 2, 10, tzinfo=UTC)
    times = sorted(one.time for one in footage.search("red", 99, within="gate", every_sighting=True))
    second = next(n for n in (8, 9, 10) if not any(n <= time < n + 1 for time in times))  # green is not sighted in it
    after, before = (start + timedelta(seconds=second + n) for n in (0, 1))
    browser.execute_cdp_cmd("Emulation.setTimezoneOverride", {"timezoneId": "Pacific/Chatham"})
    with serving(footage) as client:
        browser.get(f"{client.base_url}?q=red&after={after:%FT%TZ}&before={before:%FT%TZ}")
        assert page.cards(1) == ["green"] and page.all(".zone")[0].text == f"({datetime.now().astimezone():%Z})"
        assert page.all("[name=before]")[0].get_property("value") == f"{before.astimezone():%FT%T}"
        page.click(".open")
        page.says("#span", f"This frame: {after.astimezone():%F %T}")
        assert yellow_box(page.pictures("#frame img", 1)[0]) == pytest.approx(box_of("green", second + 0.5), abs=4)
        page.close()
        page.all("[name=after]")[0].send_keys(Keys.BACKSPACE)
        Select(page.all("[name=within]")[0]).select_by_value("gate")
        page.says("#status", "Finish that date and time")
        assert page.run("return query.after.validity.badInput")
        page.run("query.after.value = ''; query.after.dispatchEvent(new Event('input'))")
        page.cards(3)


@needs_browser
def test_not_this_back_and_a_reload_keep_the_place_on_the_page(browser, trained, data):
    page = Page(browser)
    with serving(Index.build(data / "imgs", "index", load_model(trained("cmpm")))) as client:
        browser.get(f"{client.base_url}?q=red&top_k=12")
        page.cards(12), page.click("#more"), page.cards(24)
        page.click(".open", 22)
        scrolled = page.run("return scrollY")
        page.click("#unlike")
        page.cards(23)
        page.has_focus(page.all(".open")[22])
        assert page.run("return scrollY") >= scrolled > 0
        page.wait(lambda _: page.run("return history.state.scroll === scrollY"))
        browser.refresh()
        page.cards(23), page.wait(lambda _: page.run("return scrollY") >= scrolled)
        browser.back()
        page.cards(24)
        assert all(name.startswith("camera_") and name.endswith(".png") for name in page.texts(".name"))


@needs_browser
@pytest.mark.parametrize("width", [360, 1200])
def test_log_in_search_play_group_choose_and_save(width, browser, footage):
    Accounts(Path("users.json")).add("ann", lambda: PASSWORD)
    page, screen = Page(browser), {"width": width, "height": 700, "deviceScaleFactor": 1, "mobile": width < 600}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
    with serving(footage, AuthMiddleware(Path("users.json"), None, 0)) as client:
        browser.get(f"{client.base_url}?q=blue")
        assert "ended" not in browser.page_source
        page.log_in("Ann ")
        page.cards(4)
        assert [colour_of(one) for one in page.pictures(".visits img", 2)] == ["blue", "blue"]
        assert page.texts(".visits .camera") == ["gate", "yard"]
        assert not page.run(AWKWARD, "body", width) and page.all("[name=q]")[0].size["width"] > 220

        page.click(".visits .open"), page.click("#play")
        page.wait(lambda _: page.run("return document.querySelector('video')?.currentTime > 0.2"))
        page.run("const video = document.querySelector('video'); video.pause(); video.currentTime = 6.5")
        start = datetime(2026, 3, 1, 14, 2, 10, tzinfo=UTC).astimezone()
        page.says("#span", f"This frame: {start + timedelta(seconds=6):%F %T}")
        assert not page.run(AWKWARD, "#viewer", width)
        page.click("#choose"), page.click("#save-clip"), page.close()
        page.click(".visits input", 1)
        browser.get(f"{client.base_url}?q=red&order=time&every_sighting=true")
        assert len(page.cards(12)) == 12 and len(page.all("#results :checked")) == 6
        assert (times := page.texts(".when")) == sorted(times)
        assert f"{start:%F\n%T} to {start + timedelta(seconds=5):%T}" in times and "(a guess)" in times[-1]
        page.click("#show-chosen")
        assert [colour_of(one) for one in page.pictures("#chosen img", 2)] == ["blue", "blue"]
        assert not page.run(AWKWARD, "#chosen", width)
        page.click("[data-form]")
        page.wait(lambda _: Path("matches.csv").exists() and list(Path().glob(f"match_*_gate_{start:%F_%H-%M-%S}.mp4")))
        page.close(), page.click("#account button")
        page.wait(lambda _: page.all("[name=password]"))
    assert {row["camera"] for row in csv.DictReader(Path("matches.csv").read_text().splitlines())} == {"gate", "yard"}
    (logged,) = (line for line in Path("audit.jsonl").read_text().splitlines() if '"GET /api/clips/' in line)
    assert "gate/a.mp4" in logged and f'"taken": "{start:%FT%H:%M}' in logged


@needs_browser
def test_each_user_has_their_own_list_which_outlives_a_session(browser, footage, monkeypatch):
    monkeypatch.setattr(accounts, "_hasher", PasswordHasher(time_cost=1, memory_cost=64))
    users, page = Accounts(Path("users.json")), Page(browser)
    for name in ("änn", "bo"):
        users.add(name, lambda: PASSWORD)
    with serving(footage, AuthMiddleware(users.file, None, 0)) as client:
        browser.get(f"{client.base_url}?q=red")
        page.log_in("änn"), page.cards(4)
        assert not page.run(ASKS_BEFORE_LEAVING)
        page.click("#results input")
        assert page.run(ASKS_BEFORE_LEAVING)
        page.click("#account button"), page.answer("empties your list of 1 match", agree=False)

        page.run(STOP_POLLING), page.click("#show-chosen")
        users.add("änn", lambda: PASSWORD)  # which ends her session
        page.click("[data-form]")
        page.says(
            "form [role=alert]", "Your session has ended. Log in again: your search and this tab's list are kept."
        )
        page.log_in("änn")
        page.says("#status", "Your session ended before the file was saved."), page.says("#show-chosen", "1 chosen")
        assert browser.current_url.endswith("/?q=red")

        page.run(STOP_POLLING)
        first = browser.current_window_handle
        browser.switch_to.new_window("tab")
        browser.get(f"{client.base_url}/login")
        page.log_in("bo"), page.says("#account span", "bo")
        browser.close(), browser.switch_to.window(first)
        page.click("#show-chosen"), page.click("[data-form]")
        page.says("#account span", "bo")
        assert not page.all("#show-chosen")[0].is_displayed() and "red" not in browser.current_url

        client.post("/login", data={"name": "änn", "password": PASSWORD})
        browser.add_cookie({"name": "tbps_0", "value": client.cookies["tbps_0"]})
        page.says("#account span", "änn"), page.says("#show-chosen", "1 chosen")  # with no click: the page polls
    log = Path("audit.jsonl").read_text()
    assert not Path("matches.csv").exists() and "/api/save" not in log and "/api/gone" not in log


@needs_browser
def test_a_forgotten_match_leaves_the_page_and_its_clip_is_not_saved(browser, footage):
    page, (first, second, *_) = Page(browser), footage.search("red")
    with serving(footage) as client:
        browser.get(f"{client.base_url}?q=red&order=score")
        page.cards(4)
        for place in range(3):
            page.click("#results input", place)
        page.click(".open")
        forget("index", first.number)
        page.says("#notice", "1 match left the results. 1 match left your list.")
        assert not page.all("dialog[open]") and page.texts(".rank") == ["2", "3", "4"]
        assert first.token not in page.run("return JSON.stringify(sessionStorage)") + browser.page_source

        page.wait(lambda _: not page.run("return history.state.dialog"))
        page.run(STOP_POLLING), page.click(".open"), page.click("#play")
        page.wait(lambda _: page.all("video"))
        forget("index", second.number)
        page.click("#save-clip")
        page.says("#viewer-status", "The clip was not saved. The index has no image")
        browser.refresh()
        page.says("#show-chosen", "1 chosen")
    assert not list(Path().glob("*.mp4"))


@needs_browser
def test_next_cancels_a_clip_that_was_to_be_played_and_delivers_one_that_was_to_be_saved(browser, footage, monkeypatch):
    page, (_, second, *_) = Page(browser), footage.search("red")
    begun, released, dropped = threading.Semaphore(0), threading.Event(), []

    def slow(match, track, is_dropped):
        begun.release()
        while not is_dropped() and not released.wait(0.02):
            pass
        dropped.append(is_dropped())
        return b"a clip", match.taken.timestamp()

    monkeypatch.setattr(app, "clip_of", slow)
    with serving(footage) as client:
        browser.get(f"{client.base_url}?q=red&order=score")
        page.cards(4), page.click(".open")
        try:
            for button in ("#play", "#save-clip"):
                page.click(button)
                assert begun.acquire(timeout=20)
                page.click("#next")
        finally:
            released.set()
        page.says("#notice", f"Saved as match_{second.number}_{second.camera}_")
        page.wait(lambda _: [file.read_bytes() for file in Path().glob("match_*.mp4")] == [b"a clip"])
    assert dropped == [True, False]


@needs_browser
def test_each_saved_row_is_what_was_seen(browser, footage, monkeypatch):
    def verdicts(_, rows, *more):
        return [Verdict(True, ()), Verdict(None, ()), *[Verdict(False, ("red",))] * len(rows)][: len(rows)]

    monkeypatch.setattr(Description, "verdicts", verdicts)
    monkeypatch.setattr(footage, "_warnings", lambda *_: ["Not understood: ohne."])
    page, found = Page(browser), footage.search("red")
    with serving(footage) as client:
        browser.get(f"{client.base_url}?q=red&order=score")
        page.cards(4)
        assert page.texts(".card .verdict") == ["likely fits", "", *["likely does not fit: red"] * 2]
        assert page.texts("#status .warning") == ["Not understood: ohne."]
        page.click("#results input", 2), page.click("#results input", 3)
        assert {(row["fits"], row["misfits"], row["note"]) for row in page.saved_rows()} == {
            ("unlikely", "red", "Not understood: ohne.")
        }
        page.click("#results input", 0), page.click("#results input", 1), page.click(".open", 1)
        page.says("#verdict", "cannot tell"), page.pictures("#sightings img", 3)
        page.click('#sightings [aria-pressed="false"]', 1)
        number = page.texts("#caption")[0].split()[-1]
        page.says("#choose", "Choose this sighting instead"), page.click("#choose"), page.close()
        Select(page.all("[name=order]")[0]).select_by_value("time")
        assert [mark[:19] for mark in page.texts(".visit") if mark] == ["Likely visit 1 of 2", "Likely visit 2 of 2"]

        monkeypatch.setattr(saving, "file_problem", lambda match: "has changed" * (match.number == found[0].number))
        rows = page.saved_rows()
        assert [row["fits"] for row in rows] == ["likely", "cannot tell", "unlikely", "unlikely"]
        assert [row["likely_same_as"] for row in rows] == [str(m.likely_same_as).replace("None", "") for m in found]
        assert rows[0]["note"].endswith("Its file has changed.") and "another sighting" in rows[1]["note"]
        assert (rows[1]["number"], rows[1]["rank"], rows[1]["score"]) == (number, "2", "")

        page.run("sessionStorage.clear()"), browser.get(f"{client.base_url}?order=score")
        for colour in ("red", "blue"):
            scene_at(2).crop(box_of(colour, 2)).save(photo := io.BytesIO(), "PNG")
            page.run(DROP, base64.b64encode(photo.getvalue()).decode())
            page.cards(4), page.click("#results input")
        one, other = page.saved_rows()
        assert one["rank"] == other["rank"] == "1" and one["query"] != other["query"] and "photo.png" in one["query"]


@needs_browser
def test_the_token_leaves_the_address_and_errors_are_sentences(browser, footage):
    page = Page(browser)
    with serving(footage, token="secret") as client:
        browser.get(str(client.base_url))
        assert page.texts("[role=alert]")[0].startswith("Open the address that `tbps serve` printed")
        browser.get(f"{client.base_url}?token=secret&like=me")
        page.says("#status", "The parameter like cannot be 'me'. Check the address.")
        assert browser.current_url.endswith("/?like=me")
        for path, message in (("/absent", "There is no GET /absent here."), ("/api/images/99", "has no image 99")):
            browser.get(f"{client.base_url}{path}")
            assert message in page.texts("[role=alert]")[0]


def test_an_abandoned_clip_is_cut_no_further(footage, monkeypatch):
    begun, stopped = threading.Event(), threading.Event()

    def endless(*_):
        begun.set()
        for number in range(3000):
            try:
                yield number / 10, scene_at(0)
            except GeneratorExit:
                return stopped.set()
            time.sleep(0.01)

    with serving(footage) as client:
        path = f"/api/clips/0/{footage.match(0).token}"
        with monkeypatch.context() as patch, socket.create_connection(("127.0.0.1", client.base_url.port)) as leaver:
            patch.setattr(clips, "_frames", endless)
            leaver.sendall(f"GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
            assert begun.wait(30)
        assert stopped.wait(20)
        assert datetime.fromisoformat(client.get(path).headers["Clip-Start"]) == footage.match(0).seen_from


def test_a_stalled_file_holds_up_nothing_else(footage, monkeypatch):
    released, original, stalled = threading.Event(), app.file_problem, []

    def stall(match):
        if match.path.endswith("b.mp4"):
            stalled.append(match)
            released.wait(30)
        return original(match)

    monkeypatch.setattr(app, "file_problem", stall)
    with serving(footage) as client, ThreadPoolExecutor(50) as pool:
        urls = {match["name"]: match["url"] for match in client.get("/api/search?q=red").json()["results"]}
        waiting = [pool.submit(client.get, urls["yard/b.mp4"]) for _ in range(50)]
        for _ in range(5):
            assert client.get("/api/search?q=red").status_code == client.get(urls["gate/a.mp4"]).status_code == 200
        assert len(stalled) == 1 and not any(future.done() for future in waiting)
        released.set()
        assert {future.result().status_code for future in waiting} == {200}


def test_a_sheet_breaks_lines_between_words():
    assert contact_sheets.wrapped("likely does not fit: red jacket", 150) == ["likely does not fit: red", "jacket"]


def test_a_large_photograph_is_decoded_small_for_a_thumbnail():
    Image.new("RGB", (4800, 3200), COLOURS["red"]).save("large.jpg")
    small = load_image(Path("large.jpg"), enough=(256, 512))
    assert small.size == (1200, 800) and colour_of(small) == "red"
