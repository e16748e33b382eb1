"""What holds for every route: its headers, who may reach it without a login, and one message for each bad request."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from ipaddress import ip_address

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse

from tbps.search.server.messages import Search
from tbps.search.stores.store import StoreError
from tbps.utils import limits
from tbps.utils.errors import UserError, did_you_mean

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


class Refusal(UserError):
    """`details` go into the answer, beside the message."""

    def __init__(self, status: int, message: str, **details: object) -> None:
        super().__init__(message)
        self.status, self.details = status, details


def error_response(status: int, message: str, **details: object) -> JSONResponse:
    """The form of every error."""
    return JSONResponse({"error": message.encode(errors="replace").decode(), **details}, status)


async def read_body(request: Request, limit: int = limits.UPLOAD_BYTES) -> bytes:
    """It is read into memory, and never written to a disk."""
    body = bytearray()
    async for part in request.stream():
        body += part
        if len(body) > limit:
            raise Refusal(413, f"That is more than the limit of {limit / 2**20:.2g} MiB. Crop or shrink it.")
    return bytes(body)


def _is_local(request: Request) -> bool:
    """Another site could reach this machine through a name that resolves to it, and anyone through a proxy."""
    with suppress(ValueError):
        host = request.url.hostname or ""
        return (host == "localhost" or ip_address(host).is_loopback) and not any(
            map(request.headers.get, PROXY_HEADERS)
        )
    return False


def add_guards(app: FastAPI, *, has_login: bool) -> None:
    """Call it after any other middleware has been added."""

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
        if isinstance(error, Refusal):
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
            return error_response(400, f"There is no parameter {name}.{did_you_mean(name, Search.model_fields)}")
        return error_response(400, f"{name}: {fault['msg']}.")
