import os
import shutil

import pytest
from selenium import webdriver

needs_browser = pytest.mark.skipif(
    not (os.environ.get("CI") or (shutil.which("chromium") and shutil.which("chromedriver"))),
    reason="chromium and chromedriver are not on PATH",
)


def chromium():
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    quiet = ("--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic")
    for flag in ("--headless", "--disable-gpu", "--no-first-run", "--disable-dev-shm-usage", *quiet):
        options.add_argument(flag)
    if hasattr(os, "geteuid") and os.geteuid() == 0:  # Chromium does not start as root otherwise
        options.add_argument("--no-sandbox")
    return webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver")))
