"""Who may reach the routes, the headers of every answer, and one message for each bad request."""

import asyncio
import html
import logging
import secrets
import time
from collections.abc import Awaitable, Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from ipaddress import ip_address
from pathlib import Path
from string import Template
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import parse_qsl

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, JSONResponse, RedirectResponse
from starlette.middleware import Middleware
from starlette.types import ASGIApp, Receive, Scope, Send

from tbps.search.stores.store import StoreError
from tbps.utils import limits
from tbps.utils.directory import PathLike
from tbps.utils.errors import UserError, did_you_mean, require

if TYPE_CHECKING:  # only a server with a login needs its library
    from tbps.search.server.accounts import Accounts

log = logging.getLogger(__name__)

SESSION_SECONDS = 12 * 3600
MOST_GUESSES = 10  # for one name from one address, within GUESS_SECONDS
GUESS_SECONDS = 300
FORM_BYTES = 2**16
LOGIN_POLICY = (
    "default-src 'none'; style-src 'unsafe-inline'; img-src data:; form-action 'self'; frame-ancestors 'none'"
)
HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' data: blob:; media-src blob:; form-action 'self'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",  # someone who is forgotten must not stay in a browser's cache
}
PROXY_HEADERS = ("Forwarded", "X-Forwarded-For", "X-Forwarded-Host", "X-Forwarded-Proto", "X-Real-IP", "Via")


class HttpError(UserError):
    """A request is refused with this status. The `details` go into the answer, beside the message."""

    def __init__(self, status: int, message: str, **details: object) -> None:
        super().__init__(message)
        self.status = status
        self.details = details


def error_response(status: int, message: str, **details: object) -> JSONResponse:
    """Makes the answer to a request that has failed."""
    return JSONResponse({"error": message.encode(errors="replace").decode(), **details}, status)


async def read_body(request: Request, limit: int = limits.UPLOAD_BYTES) -> bytes:
    """Reads a request's body into memory. It is never written to a disk."""
    body = bytearray()
    async for part in request.stream():
        body += part
        if len(body) > limit:
            raise HttpError(413, f"That is more than the limit of {limit / 2**20:.2g} MiB. Crop or shrink it.")
    return bytes(body)


def _is_local(request: Request) -> bool:
    """Tells whether a request was made on this machine.

    Another site could reach it through a name that resolves to it, and anyone could through a proxy.
    """
    with suppress(ValueError):
        host = request.url.hostname or ""
        is_proxied = any(map(request.headers.get, PROXY_HEADERS))
        return not is_proxied and (host == "localhost" or ip_address(host).is_loopback)
    return False


def add_security(app: FastAPI, parameters: Collection[str], *, has_login: bool) -> None:
    """Adds the headers, the check of who asks, and the errors' handlers. Call it after adding any other middleware.

    `parameters` are the names to suggest for a misspelt one.
    """

    @app.middleware("http")
    async def guard(request: Request, respond: Callable[[Request], Awaitable[Response]]) -> Response:
        if has_login or _is_local(request):
            response = await respond(request)
        else:
            response = error_response(400, "Without a login, tbps answers only on its own machine. Give it --users.")
        for name, value in HEADERS.items():
            response.headers.setdefault(name, value)
        return response

    @app.exception_handler(UserError)
    async def refuse(request: Request, error: UserError) -> JSONResponse:
        if isinstance(error, HttpError):
            return error_response(error.status, str(error), **error.details)
        return error_response(503 if isinstance(error, StoreError) else 400, str(error))

    @app.exception_handler(OSError)
    async def refuse_path(request: Request, error: OSError) -> JSONResponse:
        return error_response(400, f"A file or folder cannot be read: {error.strerror}.")

    @app.exception_handler(RequestValidationError)
    async def refuse_parameter(request: Request, error: RequestValidationError) -> JSONResponse:
        fault = error.errors()[0]
        name = next((part for part in reversed(fault["loc"]) if isinstance(part, str)), "request")
        if fault["type"] == "extra_forbidden":
            return error_response(400, f"There is no parameter {name}.{did_you_mean(name, parameters)}")
        return error_response(400, f"{name}: {fault['msg']}.")


class _Login(NamedTuple):
    user: str
    hashed: str  # the password's, so that changing that ends the session
    end: float


class _Guess(NamedTuple):
    time: float
    address: str
    name: str


class AuthMiddleware:
    """Puts every route behind a login, and logs each use of the API with who asked.

    The signed cookie holds only a random key, so a logout or a restart really ends a session.
    """

    def __init__(self, app: ASGIApp, accounts: "Accounts", audit: Callable[..., None], cookie: str) -> None:
        from starlette.middleware.sessions import SessionMiddleware

        self._app = app
        self._accounts = accounts
        self._audit = audit
        self._sessions: dict[str, _Login] = {}
        self._guesses: list[_Guess] = []  # the recent wrong ones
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
        except HttpError as error:
            answer = error_response(error.status, str(error))
        except (UserError, OSError) as error:  # the cause names files, and is not for strangers
            log.error("%s", error)
            answer = error_response(503, "The server cannot read its users or write its audit log. Tell its operator.")
        await (answer or self._app)(scope, receive, send)

    async def _own_answer(self, request: Request) -> Response | None:
        """Answers a login, a logout or a stranger. It returns None if the request may pass."""
        path = request.scope["path"]
        address = request.client.host if request.client else ""
        if path == "/login":
            return await self._log_in(request, address) if request.method == "POST" else _login_page(200)
        key = request.session.get("key", "")
        session = self._sessions.get(key)
        if not session or session.end < time.time() or self._accounts.hashes().get(session.user) != session.hashed:
            is_page = path in ("/", "/logout")
            return _login_page(401, search=request.url.query) if is_page else error_response(401, "Log in first.")

        def audit(**details: object) -> None:
            self._audit(user=session.user, address=address, request=f"{request.method} {path}", **details)

        if (request.method, path) == ("POST", "/logout"):
            del self._sessions[key]
            request.session.clear()
            audit()
            return RedirectResponse("./", 303)
        if path.startswith("/api/"):
            audit(parameters={name: request.query_params.getlist(name) for name in request.query_params})
        request.state.user = session.user
        request.state.audit = audit
        return None

    async def _log_in(self, request: Request, address: str) -> Response:
        if request.headers.get("Sec-Fetch-Site", "none") not in ("none", "same-origin"):
            return _login_page(403, "Log in on this page, and not through another site.")
        fields = dict(parse_qsl((await read_body(request, FORM_BYTES)).decode(errors="replace")))
        name = self._accounts.normalised(fields.get("name", "")[:200])
        search = fields.get("search", "")
        self._guesses = [guess for guess in self._guesses if guess.time > time.time() - GUESS_SECONDS]
        if sum(guess.address == address and guess.name == name for guess in self._guesses) >= MOST_GUESSES:
            return _login_page(429, f"There were too many wrong passwords. Wait {GUESS_SECONDS // 60} minutes.", search)
        guess = _Guess(time.time(), address, name)
        self._guesses.append(guess)  # before it is checked, or many could come at once
        checked = self._verifier.submit(self._accounts.verify, name, fields.get("password", ""))
        hashed = await asyncio.wrap_future(checked)
        user = name if name in self._accounts.hashes() else None  # any other may be a password in the wrong field
        self._audit(user=user, address=address, request="POST /login", admitted=bool(hashed))
        if not hashed:
            return _login_page(401, "The name or the password is wrong.", search)
        self._guesses = [one for one in self._guesses if one is not guess]
        self._sessions = {key: one for key, one in self._sessions.items() if one.end > time.time()}
        request.session["key"] = key = secrets.token_hex()
        self._sessions[key] = _Login(name, hashed, time.time() + SESSION_SECONDS)
        return RedirectResponse(f"./?{search}" if search else "./", 303)


def _login_page(status: int, message: str = "", search: str = "") -> Response:
    """Makes the login form. `search` is the address's query, with which the search page opens afterwards."""
    page = Template((Path(__file__).parent / "page/login.html").read_text("utf-8"))
    content = page.substitute(message=html.escape(message), search=html.escape(search))
    return HTMLResponse(content, status, {"Content-Security-Policy": LOGIN_POLICY})


def auth_middleware(users: Path, audit_log: PathLike | None, port: int) -> Middleware:
    """Checks a login's files, and makes its middleware. Ports share cookies, so the port names this one."""
    require("A login", "argon2", "itsdangerous")

    from tbps.search.server.accounts import Accounts, write_audit

    accounts = Accounts(users)
    audit_log = Path(audit_log or users.with_name("audit.jsonl"))
    if not accounts.hashes():
        raise UserError(f"{users} lets nobody in. Run `tbps users {users} add NAME`.")
    if audit_log.exists() and audit_log.samefile(users):
        raise UserError(f"The audit log would be written into {users}. Give another --audit_log.")
    write_audit(audit_log, started=port)
    return Middleware(AuthMiddleware, accounts, partial(write_audit, audit_log), f"tbps_{port}")
