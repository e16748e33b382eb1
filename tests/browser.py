import base64
import csv
import io
import os
import shutil
import socket
import threading
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest
import uvicorn
from PIL import Image
from selenium import webdriver
from selenium.webdriver import Keys
from selenium.webdriver.support.expected_conditions import alert_is_present
from selenium.webdriver.support.ui import WebDriverWait

from tbps.search.server.app import create_app
from tests.videos import colour_of

PASSWORD = "a long password"
PIXELS = """
const image = arguments[0], canvas = document.createElement("canvas");
[canvas.width, canvas.height] = [image.naturalWidth, image.naturalHeight];
canvas.getContext("2d").drawImage(image, 0, 0);
return canvas.toDataURL().split(",")[1];
"""


def needs_browser(test):
    is_there = os.environ.get("CI") or (shutil.which("chromium") and shutil.which("chromedriver"))
    skip = pytest.mark.skipif(not is_there, reason="chromium and chromedriver are not on PATH")
    return pytest.mark.browser(skip(test))


def chromium():
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    quiet = ("--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic")
    for flag in ("--headless", "--disable-gpu", "--no-first-run", "--disable-dev-shm-usage", *quiet):
        options.add_argument(flag)
    if hasattr(os, "geteuid") and os.geteuid() == 0:  # Chromium does not start as root otherwise
        options.add_argument("--no-sandbox")
    return webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver")))


@contextmanager
def serving(index, auth=None, token=""):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(create_app(index, auth, token), log_level="error"))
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
        browser.execute_cdp_cmd("Page.setDownloadBehavior", {"behavior": "allow", "downloadPath": str(Path.cwd())})

    def all(self, selector):
        return self.browser.find_elements("css selector", selector)

    def click(self, selector, place=0):
        self.all(selector)[place].click()

    def says(self, selector, text):
        self.wait(
            lambda _: text in self.run("return document.querySelector(arguments[0])?.textContent ?? ''", selector)
        )

    def texts(self, selector):
        return [element.text for element in self.all(selector)]

    def log_in(self, name):
        self.wait(lambda _: self.all("[name=name]"))[0].send_keys(name, Keys.TAB, PASSWORD, Keys.ENTER)

    def answer(self, question, *, agree):
        alert = self.wait(alert_is_present())
        assert question in alert.text
        alert.accept() if agree else alert.dismiss()

    def saved_rows(self):
        """Saves the list as a table, and reads that."""
        self.click("#show-chosen"), self.click("[data-form]")
        self.wait(lambda _: Path("matches.csv").exists() and Path("matches.csv").stat().st_size)
        self.close()
        rows = list(csv.DictReader(Path("matches.csv").read_text("utf-8-sig").splitlines()))
        Path("matches.csv").unlink()
        return rows

    def close(self):
        """Closes the dialog, and waits until its entry has left the history."""
        self.click("dialog[open] .close")
        self.wait(lambda _: not self.run("return history.state.dialog"))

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
