"""Who may reach the routes, the headers of every answer, and one message for each bad request."""

import asyncio
import html
import secrets
import time
from collections.abc import Awaitable, Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from ipaddress import ip_address
from pathlib import Path
from string import Template
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, JSONResponse, RedirectResponse
from pydantic import ValidationError
from starlette.exceptions import HTTPException

from tbps.search.server.accounts import Accounts, write_audit
from tbps.search.stores.store import StoreError
from tbps.utils import PathLike, UserError, did_you_mean, limits, log

SESSION_SECONDS = 12 * 3600
COOKIE_SECONDS = 14 * 24 * 3600  # the cookie outlives its session, and so tells that one has ended
MOST_GUESSES = 10  # for one name from one address, within GUESS_SECONDS
GUESS_SECONDS = 300
FORM_BYTES = 2**16
FORM_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; form-action 'self'; frame-ancestors 'none'"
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
# The first two routes log the file that they give out. The last gives out nothing, and an open page polls it.
NOT_LOGGED_HERE = ("/api/images/", "/api/clips/", "/api/gone")
NO_TOKEN = "Open the address that `tbps serve` printed, with its token. Each start of the server makes a new one."
NO_FILES = "The server cannot read its users or write its audit log. Tell its operator."
SESSION_ENDED = "Your session has ended. Log in again: your search and this tab's list are kept."

Respond = Callable[[Request], Awaitable[Response]]  # hands a request on to its route


class HttpError(UserError):
    """A request is refused with this status. The `details` go into the answer, beside the message."""

    def __init__(self, status: int, message: str, **details: object) -> None:
        super().__init__(message)
        self.status = status
        self.details = details


def error_response(request: Request, status: int, message: str, **details: object) -> Response:
    """Makes the answer to a request that has failed. It is JSON, unless a browser would show that to its user."""
    message = message.encode(errors="replace").decode()
    if "text/html" in request.headers.get("Accept", ""):
        return _page(status, message, template="error.html")
    return JSONResponse({"error": message, **details}, status)


async def read_body(request: Request) -> bytes:
    """Reads a request's body into memory. It is never written to a disk."""
    limit = FORM_BYTES if request.scope["path"] == "/login" else limits.UPLOAD_BYTES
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


def add_security(app: FastAPI, parameters: Collection[str], token: str, auth: "AuthMiddleware | None") -> None:
    """Adds the headers, the check of who asks, and the errors' handlers.

    `parameters` are the names to suggest for a misspelt one. A `token` has to come in the address, or in the cookie
    which that sets. It keeps out this machine's other users, and a proxy that does not give itself away.
    """

    @app.middleware("http")
    async def guard(request: Request, respond: Respond) -> Response:
        cookie = f"tbps_token_{request.scope['server'][1]}"  # ports share cookies
        offered = request.query_params.get("token", ""), request.cookies.get(cookie, "")
        if not auth and not _is_local(request):
            response = error_response(request, 400, "Without --users, tbps answers only on its own machine.")
        elif token and not any(secrets.compare_digest(one.encode(), token.encode()) for one in offered):
            response = error_response(request, 403, NO_TOKEN)
        else:
            response = await (auth(request, respond) if auth else respond(request))
            if token:
                response.set_cookie(cookie, token, httponly=True)
        for name, value in HEADERS.items():
            response.headers.setdefault(name, value)
        return response

    @app.exception_handler(UserError)
    async def refuse(request: Request, error: UserError) -> Response:
        if isinstance(error, HttpError):
            return error_response(request, error.status, str(error), **error.details)
        return error_response(request, 503 if isinstance(error, StoreError) else 400, str(error))

    @app.exception_handler(OSError)
    async def refuse_path(request: Request, error: OSError) -> Response:
        return error_response(request, 400, f"A file or folder cannot be read: {error.strerror}.")

    @app.exception_handler(HTTPException)
    async def refuse_route(request: Request, error: HTTPException) -> Response:
        return error_response(request, error.status_code, f"There is no {request.method} {request.url.path} here.")

    @app.exception_handler(ValidationError)
    @app.exception_handler(RequestValidationError)
    async def refuse_parameter(request: Request, error: RequestValidationError | ValidationError) -> Response:
        fault = error.errors()[0]
        name = next((part for part in reversed(fault["loc"]) if isinstance(part, str)), "request")
        messages = {
            "extra_forbidden": f"There is no parameter {name}.{did_you_mean(name, parameters)}",
            "string_pattern_mismatch": f"The parameter {name} cannot be {fault['input']!r:.80}. Check the address.",
        }
        return error_response(request, 400, messages.get(fault["type"], f"{name}: {fault['msg']}."))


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

    The cookie holds only a random key, so a logout or a restart really ends a session.
    """

    def __init__(self, users: Path, audit_log: PathLike | None, port: int) -> None:
        self._accounts = Accounts(users)
        if not self._accounts.hashes():
            raise UserError(f"{users} lets nobody in. Run `tbps users {users} add NAME`.")
        audit_log = Path(audit_log or users.with_name("audit.jsonl"))
        if audit_log.exists() and audit_log.samefile(users):
            raise UserError(f"The audit log would be written into {users}. Give another --audit_log.")
        self._audit = partial(write_audit, audit_log)
        self._audit(started=port)
        self._sessions: dict[str, _Login] = {}
        self._guesses: list[_Guess] = []  # the recent wrong ones
        self._verifier = ThreadPoolExecutor(1)  # a hash takes 64 MiB
        self._cookie = f"tbps_{port}"  # a browser shares cookies between the ports of one host

    async def __call__(self, request: Request, respond: Respond) -> Response:
        try:
            answer = await self._own_answer(request)
        except HttpError as error:
            answer = error_response(request, error.status, str(error))
        except (UserError, OSError) as error:  # the cause names files, and is not for strangers
            log.error("%s", error)
            answer = error_response(request, 503, NO_FILES)
        return answer or await respond(request)

    async def _own_answer(self, request: Request) -> Response | None:
        """Answers a login, a logout or a stranger. It returns None if the request may pass."""
        path = request.scope["path"]
        address = request.client.host if request.client else ""
        if path == "/login":
            return await self._log_in(request, address) if request.method == "POST" else _page(200)
        key = request.cookies.get(self._cookie, "")
        session = self._sessions.get(key)
        if not session or session.end < time.time() or self._accounts.hashes().get(session.user) != session.hashed:
            if path not in ("/", "/logout"):
                raise HttpError(401, "Log in first.")
            has_ended = self._cookie in request.cookies or "ended" in request.query_params
            return _page(401, SESSION_ENDED if has_ended else "", request.url.query)
        if unquote(request.headers.get("Page-User", "")) not in ("", session.user):  # a browser's tabs share the cookie
            raise HttpError(409, "Someone else has logged in from this browser.")

        asked = {name: request.query_params.getlist(name) for name in request.query_params}
        audit = partial(self._audit, user=session.user, address=address, request=f"{request.method} {path}")
        if (request.method, path) == ("POST", "/logout"):
            del self._sessions[key]
            audit()
            return self._redirect(request, "./", "")
        request.state.user = session.user
        request.state.audit = partial(audit, parameters=asked)
        if path.startswith("/api/") and not path.startswith(NOT_LOGGED_HERE):
            request.state.audit()
        return None

    async def _log_in(self, request: Request, address: str) -> Response:
        if request.headers.get("Sec-Fetch-Site", "none") not in ("none", "same-origin"):
            return _page(403, "Log in on this page, and not through another site.")
        fields = dict(parse_qsl((await read_body(request)).decode(errors="replace")))
        name = self._accounts.normalised(fields.get("name", "")[:200])
        search = fields.get("search", "")
        user = name if name in self._accounts.hashes() else None  # any other may be a password in the wrong field
        audit = partial(self._audit, user=user, address=address, request="POST /login")
        self._guesses = [guess for guess in self._guesses if guess.time > time.time() - GUESS_SECONDS]
        if sum(guess.address == address and guess.name == name for guess in self._guesses) >= MOST_GUESSES:
            audit(admitted=False, locked_out=True)
            return _page(429, f"There were too many wrong passwords. Wait {GUESS_SECONDS // 60} minutes.", search)
        guess = _Guess(time.time(), address, name)
        self._guesses.append(guess)  # before it is checked, or many could come at once
        checked = self._verifier.submit(self._accounts.verify, name, fields.get("password", ""))
        hashed = await asyncio.wrap_future(checked)
        audit(admitted=bool(hashed))
        if not hashed:
            return _page(401, "The name or the password is wrong.", search)
        self._guesses = [one for one in self._guesses if one is not guess]
        self._sessions = {key: one for key, one in self._sessions.items() if one.end > time.time()}
        key = secrets.token_hex()
        self._sessions[key] = _Login(name, hashed, time.time() + SESSION_SECONDS)
        return self._redirect(request, f"./?{search}" if search else "./", key)

    def _redirect(self, request: Request, url: str, key: str) -> Response:
        response = RedirectResponse(url, 303)
        seconds = COOKIE_SECONDS if key else 0  # 0 deletes the cookie
        response.set_cookie(self._cookie, key, seconds, secure=request.url.scheme == "https", httponly=True)
        return response


def _page(status: int, message: str = "", search: str = "", template: str = "login.html") -> Response:
    """Makes the login form, or an error's page. `search` is the query with which the page opens after the login."""
    page = Template((Path(__file__).parent / "page" / template).read_text("utf-8"))
    content = page.substitute(message=html.escape(message), search=html.escape(search))
    return HTMLResponse(content, status, {"Content-Security-Policy": FORM_POLICY})
