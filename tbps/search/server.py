"""The search page and its JSON API."""

import os
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Annotated, Any, Literal

from fastapi import FastAPI, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.trustedhost import TrustedHostMiddleware
from fastapi.responses import JSONResponse
from fastapi.staticfiles import StaticFiles

from tbps import limits
from tbps.datasets.images import jpeg
from tbps.errors import UnreadableImage, UserError
from tbps.search.searcher import Searcher

LOOPBACK = ("127.0.0.1", "localhost", "::1", "[::1]")
BOXES = {"small": (256, 512), "large": (1600, 1600)}
HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-cache",  # a number can pass to another image when the index is updated
}


def _error(status: int, message: str) -> JSONResponse:
    return JSONResponse({"error": message}, status)


def create_app(index: Searcher, host: str = "127.0.0.1") -> FastAPI:
    """The web application that searches `index`. `host` is the address that it will listen on."""
    app = FastAPI(title="tbps", docs_url=None, redoc_url=None)  # those pages load scripts from elsewhere
    if host in LOOPBACK:  # or another site could reach it through a name that resolves to this machine
        app.add_middleware(TrustedHostMiddleware, allowed_hosts=LOOPBACK)

    @app.middleware("http")
    async def add_headers(request: Request, respond: Callable[[Request], Awaitable[Response]]) -> Response:
        response = await respond(request)
        response.headers.update(HEADERS)
        return response

    @app.exception_handler(UserError)
    def refuse(request: Request, error: UserError) -> JSONResponse:
        return _error(400, str(error))

    @app.exception_handler(RequestValidationError)
    def refuse_parameter(request: Request, error: RequestValidationError) -> JSONResponse:
        fault = error.errors()[0]
        return _error(400, f"{fault['loc'][-1]}: {fault['msg']}.")

    @app.get("/api/index")
    def about() -> dict[str, int]:
        return {"images": len(index), "max_query_length": limits.QUERY_CHARACTERS, "max_top_k": limits.SERVED_TOP_K}

    @app.get("/api/search")
    def search(q: str = "", top_k: Annotated[int, Query(ge=1, le=limits.SERVED_TOP_K)] = 30) -> dict[str, Any]:
        results = [
            {
                "number": match.number,
                "name": os.fsencode(Path(match.path).relative_to(index.image_folder)).decode(errors="replace"),
                "score": match.score,
                "url": f"/api/images/{match.number}",
            }
            for match in index.search(q, top_k)
        ]
        return {"query": q, "results": results, "warning": index.cut_warning(q)}

    @app.get("/api/images/{number}")
    def image(number: int, size: Literal["small", "large"] = "small") -> Response:
        if not (path := index.path(number)):
            return _error(404, f"The index has no image {number}.")
        try:
            return Response(jpeg(path, BOXES[size]), media_type="image/jpeg")
        except UnreadableImage:
            return _error(404, f"Image {number} can no longer be read. Bring the index up to date.")

    app.mount("/", StaticFiles(directory=Path(__file__).parent / "page", html=True))
    return app
