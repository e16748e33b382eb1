"""The login. Every other route lies behind it, and each use of the API is logged with who asked."""

import asyncio
import html
import logging
import secrets
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from string import Template
from typing import NamedTuple
from urllib.parse import parse_qsl

from fastapi import Request, Response
from fastapi.responses import HTMLResponse, RedirectResponse
from starlette.middleware.sessions import SessionMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from tbps.search.server.accounts import Accounts, plain_name
from tbps.search.server.audit import AuditLog
from tbps.search.server.guards import Refusal, error_response, read_body
from tbps.utils.errors import UserError

log = logging.getLogger(__name__)

SESSION_SECONDS = 12 * 3600
MOST_GUESSES, GUESS_SECONDS = 10, 300  # for one name from one address
FORM_BYTES = 2**16
LOGIN_POLICY = (
    "default-src 'none'; style-src 'unsafe-inline'; img-src data:; form-action 'self'; frame-ancestors 'none'"
)


class _Session(NamedTuple):
    user: str
    hashed: str  # the password's, so that changing that ends the session
    end: float


class Door:
    """Middleware. The signed cookie holds only a random key, so a logout or a restart really ends a session."""

    def __init__(self, app: ASGIApp, accounts: Accounts, audit: AuditLog, cookie: str) -> None:
        self._app, self._accounts, self._audit = app, accounts, audit
        self._sessions: dict[str, _Session] = {}
        self._guesses: list[tuple[float, str, str]] = []  # the time, address and name of each recent wrong one
        self._verifier = ThreadPoolExecutor(1)  # a hash takes 64 MiB
        secret = secrets.token_hex()
        self._with_session = {
            scheme: SessionMiddleware(self._admit, secret, cookie, SESSION_SECONDS, https_only=scheme == "https")
            for scheme in ("http", "https")
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
        elif scope["type"] == "http":
            await self._with_session[scope["scheme"]](scope, receive, send)

    async def _admit(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            answer = await self._own_answer(Request(scope, receive))
        except Refusal as error:
            answer = error_response(error.status, str(error))
        except (UserError, OSError) as error:  # the cause names files, and is not for strangers
            log.error("%s", error)
            answer = error_response(503, "The server cannot read its users or write its audit log. Tell its operator.")
        await (answer or self._app)(scope, receive, send)

    async def _own_answer(self, request: Request) -> Response | None:
        """None if the request may pass."""
        path, address = request.scope["path"], request.client.host if request.client else ""
        if path == "/login":
            return await self._log_in(request, address) if request.method == "POST" else _form(200)
        session = self._sessions.get(key := request.session.get("key", ""))
        if not session or session.end < time.time() or self._accounts.hashes().get(session.user) != session.hashed:
            is_page = path in ("/", "/logout")
            return _form(401, search=request.url.query) if is_page else error_response(401, "Log in first.")

        def audit(**details: object) -> None:
            self._audit.write(user=session.user, address=address, request=f"{request.method} {path}", **details)

        if (request.method, path) == ("POST", "/logout"):
            del self._sessions[key]
            request.session.clear()
            audit()
            return RedirectResponse("./", 303)
        if path.startswith("/api/"):
            audit(parameters={name: request.query_params.getlist(name) for name in request.query_params})
        request.state.user, request.state.audit = session.user, audit
        return None

    async def _log_in(self, request: Request, address: str) -> Response:
        if request.headers.get("Sec-Fetch-Site", "none") not in ("none", "same-origin"):
            return _form(403, "Log in on this page, and not through another site.")
        fields = dict(parse_qsl((await read_body(request, FORM_BYTES)).decode(errors="replace")))
        name, search = plain_name(fields.get("name", "")[:200]), fields.get("search", "")
        self._guesses = [guess for guess in self._guesses if guess[0] > time.time() - GUESS_SECONDS]
        if sum(guess[1:] == (address, name) for guess in self._guesses) >= MOST_GUESSES:
            return _form(429, f"There were too many wrong passwords. Wait {GUESS_SECONDS // 60} minutes.", search)
        self._guesses.append(guess := (time.time(), address, name))  # before it is checked, or many could come at once
        checked = self._verifier.submit(self._accounts.verified, name, fields.get("password", ""))
        hashed = await asyncio.wrap_future(checked)
        user = name if name in self._accounts.hashes() else None  # any other may be a password in the wrong field
        self._audit.write(user=user, address=address, request="POST /login", admitted=bool(hashed))
        if not hashed:
            return _form(401, "The name or the password is wrong.", search)
        self._guesses = [one for one in self._guesses if one is not guess]
        self._sessions = {key: one for key, one in self._sessions.items() if one.end > time.time()}
        request.session["key"] = key = secrets.token_hex()
        self._sessions[key] = _Session(name, hashed, time.time() + SESSION_SECONDS)
        return RedirectResponse(f"./?{search}" if search else "./", 303)


def _form(status: int, message: str = "", search: str = "") -> Response:
    """`search` is the address's query, with which the page opens afterwards."""
    page = Template((Path(__file__).parent / "page/login.html").read_text("utf-8"))
    content = page.substitute(message=html.escape(message), search=html.escape(search))
    return HTMLResponse(content, status, {"Content-Security-Policy": LOGIN_POLICY})
