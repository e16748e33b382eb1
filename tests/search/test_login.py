"""The login, the audit log, and the manual's proxy."""

import io
import json
import os
import re
import shutil
import socket
import ssl
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import httpx
import pytest
from argon2 import PasswordHasher
from fastapi.testclient import TestClient

from tbps import Index, load_model
from tbps.search.server import accounts, security
from tbps.search.server.app import create_app
from tbps.search.server.security import AuthMiddleware
from tests.browser import serving
from tests.helpers import ROOT

ANN = {"name": "ann", "password": "a long pässword"}
ONLY_ON_THIS_MACHINE = """{
    admin off
    skip_install_trust
    auto_https disable_redirects
    default_bind 127.0.0.1
    storage file_system data
}"""


@pytest.fixture
def users(tbps, monkeypatch):
    monkeypatch.setattr(accounts, "_hasher", PasswordHasher(time_cost=1, memory_cost=64))  # test_page has the real one

    def change(action, name, password="", **options):
        monkeypatch.setattr("sys.stdin", io.StringIO(password + "\r\n"))
        return tbps("users", "users.json", action, name, **options)

    change("add", "Ann", ANN["password"])
    return change


@pytest.fixture(scope="module")
def index(trained, data, tmp_path_factory):
    return Index.build(data / "imgs", tmp_path_factory.mktemp("login") / "index", load_model(trained("cmpm")))


@pytest.fixture
def client(index, users):
    return TestClient(create_app(index, AuthMiddleware(Path("users.json"), None, 0)), "http://search.example")


def audited():
    return [json.loads(line) for line in Path("audit.jsonl").read_text().splitlines()][1:]


def test_without_a_login_every_route_but_the_logins_refuses(client, index):
    key = f"0/{index.match(0).token}"
    paths = [re.sub(r"\{.*", "csv" if "save" in path else key, path) for path in client.app.openapi()["paths"]]
    paths += [f"/{file.name}" for file in (ROOT / "tbps/search/server/page").iterdir()]
    assert len(paths) > 15
    for cookie in ("", "tbps_0=eyJrZXkiOiAiIn0=.a.b"):
        for path in (*paths, "/", "/openapi.json", "/logout", "/login/", "/login/%2e%2e/api/index", "/absent"):
            for method in ("GET", "POST", "HEAD", "OPTIONS"):
                assert client.request(method, path, headers={"Cookie": cookie}).status_code == 401, path
    assert client.get("/login").status_code == 200 and "<b>" not in client.get("/?q=%22><b>").text and not audited()
    assert client.post("/login", data=ANN).status_code == client.get(f"/api/images/{key}").status_code == 200


def test_each_search_and_download_is_logged_with_who_asked(client, index):
    client.post("/login", data={"name": ANN["password"], "password": "x"})
    assert client.post("/login", data=ANN | {"search": "q=red"}).url == "http://search.example/?q=red"
    found = client.get("/api/search", params={"q": "red\n{}"}).json()["results"][0]
    client.get(found["url"]), client.post("/api/save/csv", json={"matches": [[found["key"], 0.5, 1, "red"]]})
    wrong, right, search, image, _, saved = audited()
    assert (wrong["user"], wrong["admitted"], right["admitted"]) == (None, False, True)
    assert (search["user"], search["parameters"]) == ("ann", {"q": ["red\n{}"]})
    assert image["request"] == f"GET {found['url']}" and saved["saved"] == [found["number"]]
    match = index.match(found["number"])
    assert (
        image["files"]
        == saved["files"]
        == [{"number": match.number, "path": match.path, "taken": match.taken.isoformat()}]
    )
    for file in (Path("audit.jsonl"), Path("users.json")):
        assert "a long" not in file.read_text() and file.stat().st_mode & 0o777 == 0o600
    Path("audit.jsonl").unlink(), Path("audit.jsonl").mkdir()
    assert client.get(found["url"]).status_code == 503


@pytest.mark.parametrize("end", ["logout", "removal", "new password", "time"])
def test_a_session_ends(end, client, users, monkeypatch):
    client.post("/login", data=ANN)
    copied = {"Cookie": f"tbps_0={client.cookies['tbps_0']}"}
    assert client.get("/api/index", headers=copied).json()["user"] == "ann"
    if end == "logout":
        client.post("/logout")
    elif end == "time":
        later = time.time() + security.SESSION_SECONDS + 1
        monkeypatch.setattr(time, "time", lambda: later)
    else:
        users("remove" if end == "removal" else "add", "ann", "another password")
    assert client.get("/api/index", headers=copied).status_code == 401
    assert "Your session has ended" in client.get("/", headers=copied).text


def test_guessing_is_slowed_and_another_site_cannot_log_in(client, users, monkeypatch):
    monkeypatch.setattr(security, "MOST_GUESSES", 2)
    users("add", "bo", ANN["password"])
    assert client.post("/login", data=ANN, headers={"Sec-Fetch-Site": "cross-site"}).status_code == 403
    assert [client.post("/login", data=ANN | {"password": "x"}).status_code for _ in range(3)] == [401, 401, 429]
    assert client.post("/login", data=ANN).status_code == 429
    assert [(line["user"], line.get("locked_out")) for line in audited()] == [("ann", None)] * 2 + [("ann", True)] * 2
    assert client.post("/login", data=ANN | {"name": "bo"}).status_code == 200
    monkeypatch.setattr(security, "GUESS_SECONDS", 0)
    assert client.post("/login", data=ANN).status_code == 200


def test_nothing_is_served_to_other_machines_without_users(index, refused, monkeypatch):
    page = TestClient(create_app(index), "http://127.0.0.1")
    for headers in ({"Host": "search.example"}, {"X-Forwarded-For": "192.0.2.1"}):
        assert "--users" in page.get("/api/index", headers=headers).json()["error"]
    assert "needs --users" in refused("serve", "index", audit_log="log")
    assert "no file of users" in refused("serve", "index", users="absent.json", port=0)
    with monkeypatch.context() as patch:
        patch.setenv("TBPS_TOKEN", "short")
        assert "at least 16" in refused("serve", "index", port=0)
    monkeypatch.setattr(socket.socket, "getsockname", lambda _: ("0.0.0.0", 80))
    assert "needs a login" in refused("serve", "index", port=0)


def test_users_refuses_bad_input_and_keeps_the_file(users, refused):
    before = Path("users.json").read_bytes()
    assert "from 10" in users("add", "bo", "short", status=2).err
    assert "cannot be a name" in users("add", "bo\x1b", ANN["password"], status=2).err
    assert "It has: ann" in users("remove", "bo", status=2).err
    Path("other.json").write_text("[1]")
    assert "no file of `tbps users`" in refused("users", "other.json", "add", "bo")
    assert Path("users.json").read_bytes() == before and Path("other.json").read_text() == "[1]"


@pytest.mark.browser
@pytest.mark.skipif(not (os.environ.get("CI") or shutil.which("caddy")), reason="caddy is not on PATH")
def test_the_manuals_proxy_supplies_tls(index, users):
    (example,) = re.findall(r"```caddyfile\n(.*?)```", (ROOT / "docs/team.md").read_text(), re.DOTALL)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with serving(index, AuthMiddleware(Path("users.json"), None, 0)) as direct:
        site = example.replace("search.example.org", f"localhost:{port}").replace("8000", str(direct.base_url.port))
        Path("Caddyfile").write_text(f"{ONLY_ON_THIS_MACHINE}\n{site}")
        at_home = os.environ | dict.fromkeys(("HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME"), str(Path.cwd()))
        with subprocess.Popen(["caddy", "run"], env=at_home) as proxy:
            try:
                for _ in range(300):
                    with suppress(OSError, httpx.ConnectError):
                        trusted = ssl.create_default_context(cafile="data/pki/authorities/local/root.crt")
                        client = httpx.Client(base_url=f"https://localhost:{port}", verify=trusted, trust_env=False)
                        assert client.get("/api/index").status_code == 401
                        break
                    time.sleep(0.1)
                answer = client.post("/login", data=ANN)
                assert answer.headers["Location"] == "./" and "Secure" in answer.headers["Set-Cookie"]
                assert len(client.get("/api/search?q=red").json()["results"]) == 24
                assert audited()[-1]["user"] == "ann"
                client.close()
            finally:
                proxy.kill()
