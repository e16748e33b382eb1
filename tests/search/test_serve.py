import os
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout
from types import SimpleNamespace

import httpx
import pytest
from fastapi.testclient import TestClient
from selenium.webdriver import Keys
from selenium.webdriver.support.ui import WebDriverWait

from tbps import Index, UserError, load_model, serve
from tests.browser import chromium, needs_browser
from tests.helpers import forked
from tests.tiny import WORDS

ODD_NAME = "Côté <b>1.PNG"


@pytest.fixture(scope="module")
def served(trained, data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    crops = shutil.copytree(data / "imgs", folder / "crops")
    (crops / "camera_1/00001.png").rename(crops / ODD_NAME)
    index = Index.build(crops, folder / "index", load_model(trained("nafs")))
    reader, writer = os.pipe()
    with os.fdopen(writer, "w") as pipe, redirect_stdout(pipe):
        server = forked("serve", folder / "index", "--port", 0)
    try:
        with os.fdopen(reader) as printed:
            url = printed.readline().split()[-1]
        assert url.startswith("http://127.0.0.1:")
        root = url.partition("?")[0]
        with httpx.Client(base_url=root, timeout=60, trust_env=False) as client:
            client.get(url)  # which sets the token's cookie
            yield SimpleNamespace(url=url, root=root, get=client.get, index=index)
    finally:
        server.terminate()
        server.join()


def test_twenty_requests_at_once_each_get_their_own_answer(served):
    queries = [f"a {word} jacket" for word in WORDS[-20:]]
    with ThreadPoolExecutor(20) as pool:
        answers = list(pool.map(lambda q: served.get("/api/search", params={"q": q, "top_k": 5}).json(), queries))
    for query, answer in zip(queries, answers, strict=True):
        expected = [(match.number, pytest.approx(match.score)) for match in served.index.search(query, 5)]
        assert [(result["number"], result["score"]) for result in answer["results"]] == expected


def test_python_serves_an_open_index_and_names_a_busy_port(served, monkeypatch, capsys):
    with pytest.raises(UserError, match="Cannot listen"):
        serve("nowhere", port=httpx.URL(served.url).port)
    with pytest.raises(UserError, match="serve does not take user"):
        serve(served.index, port=0, user="users.json")
    answers = []

    def run(server, sockets):
        client = TestClient(server.config.app, "http://127.0.0.1")
        answers.append(client.get("/api/search", params={"q": "red", "token": "a-token-of-my-own"}).json())
        with socket.create_connection(sockets[0].getsockname()), sockets[0].accept()[0] as connection:
            assert connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)

    monkeypatch.setenv("TBPS_TOKEN", "a-token-of-my-own")
    monkeypatch.setattr("uvicorn.Server.run", run)
    serve(served.index, port=0)
    assert "Searching 24 images at http://127.0.0.1:" in capsys.readouterr().out
    assert answers[0]["results"][0]["number"] == served.index.search("red")[0].number


def test_without_users_every_route_needs_the_printed_token(served):
    token = httpx.URL(served.url).params["token"]
    with httpx.Client(base_url=served.root, trust_env=False) as stranger:  # as from a proxy that adds no header
        for path in ("/", "/search.js", "/openapi.json", "/api/index", "/api/search?q=red", "/api/images/0"):
            assert stranger.get(path).status_code == 403
        for wrong in ("", token[:-1], "é"):
            answer = stranger.get("/api/index", params={"token": wrong})
            assert "with its token" in answer.json()["error"] and not answer.cookies
        assert stranger.get("/api/search", params={"q": "red", "token": token}).json()["results"]


def test_the_api_keeps_its_limits_and_serves_only_indexed_images(served):
    for parameters in ({"q": " "}, {"q": "x" * 2001}, {"q": "red", "top_k": 201}, {"q": "red", "top_k": "many"}):
        response = served.get("/api/search", params=parameters)
        assert response.status_code == 400 and response.json()["error"]
    assert served.get("/api/images/0").headers["content-type"] == "image/jpeg"
    for name in (24, -1, 10**30, "camera_2/00001.png", "..%2Findex%2Fcatalogue.sqlite"):
        assert served.get(f"/api/images/{name}").status_code in (400, 404)
    assert served.get("/", headers={"Host": "elsewhere.example"}).status_code == 400


@needs_browser
def test_the_page_in_a_browser(served):
    with chromium() as browser:
        wait, run = WebDriverWait(browser, 60, 0.05).until, browser.execute_script

        def status():
            return browser.find_element("id", "status").text

        browser.get(served.url)
        wait(lambda _: "24 images" in status())
        browser.switch_to.active_element.send_keys("a <i>red</i> jacket", Keys.ENTER)
        wait(lambda _: run("return [...document.querySelectorAll('li img')].filter(i => i.naturalWidth).length") == 24)
        assert ODD_NAME in [name.text for name in browser.find_elements("class name", "name")]
        assert not browser.find_elements("css selector", "b, i") and "q=a+%3Ci%3Ered" in browser.current_url
        browser.find_element("class name", "open").click()
        browser.switch_to.active_element.send_keys(Keys.ARROW_RIGHT)
        assert browser.find_element("id", "caption").text.startswith("Rank 2, ")
        browser.switch_to.active_element.send_keys(Keys.ESCAPE)
        assert not run("return document.querySelector('dialog').open")
        assert all(
            name.startswith(served.root)
            for name in run("return performance.getEntriesByType('resource').map(e => e.name)")
        )
        browser.get(f"{served.root}?q=red&top_k=500")
        wait(lambda _: "The 24 best" in status())
