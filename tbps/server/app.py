"""The search page and its JSON API."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

from fastapi import FastAPI, Request, Response
from fastapi import Query as InUrl
from fastapi.concurrency import run_in_threadpool
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.trustedhost import TrustedHostMiddleware
from fastapi.responses import JSONResponse
from fastapi.staticfiles import StaticFiles
from PIL import Image
from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError

from tbps import limits
from tbps.aliases import Plain
from tbps.datasets.images import as_jpeg, decode_image
from tbps.errors import UnreadableImage, UnreadableVideo, UserError, did_you_mean
from tbps.gallery.filters import Filter
from tbps.gallery.output import SHEET_IMAGES, Ranked, contact_sheet, describe_query, matches_csv, shown_name
from tbps.gallery.pictures import read_picture
from tbps.gallery.records import Match, nobody_fits
from tbps.gallery.searcher import Example, Query, Searcher
from tbps.server.thumbnails import Thumbnails

LOOPBACK = ("127.0.0.1", "localhost", "::1", "[::1]")
BOXES = {"small": (256, 512), "large": (1600, 1600), "frame": (1600, 1600)}
HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data: blob:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-store",  # someone who is forgotten must not stay in a browser's cache
}

Size = Literal["small", "large", "frame"]
Key = Annotated[str, Field(pattern=r"^[0-9]{1,19}(/[0-9a-f]+)?$")]  # a number, or NUMBER/TOKEN
Title = Annotated[str, Field(min_length=1, max_length=4 * limits.QUERY_CHARACTERS)]


class Search(BaseModel):
    """The parameters of a search."""

    model_config = ConfigDict(extra="forbid")

    q: str = ""
    top_k: int = Field(30, ge=1, le=limits.SERVED_TOP_K)
    offset: int = Field(0, ge=0, lt=limits.SERVED_MATCHES)
    like: list[Key] = Field([], max_length=limits.QUERY_EXAMPLES)
    unlike: list[Key] = Field([], max_length=limits.QUERY_EXAMPLES)
    within: str = Field("", max_length=4096, pattern=r"^[^\x00]*$")
    after: str = ""
    before: str = ""
    every_sighting: bool = False


class Judgement(BaseModel):
    """What a search said of a match."""

    fits: bool = True
    misfits: tuple[Title, ...] = ()
    understood: Title | Literal[""] = ""


class Chosen(BaseModel):
    """Matches to save. Each has its score, and then its rank and the title of the search that found it.

    For a match with only a score, the search is `title`, and the rank is left blank.
    """

    title: Title = "unknown"
    matches: list[tuple[Key, float, PositiveInt, Title] | tuple[Key, float]] = Field(
        min_length=1, max_length=SHEET_IMAGES
    )
    judgements: dict[Key, Judgement] = {}


class _Refusal(UserError):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def _error(status: int, message: str) -> JSONResponse:
    return JSONResponse({"error": message.encode(errors="replace").decode()}, status)


def _described(match: Match) -> Plain:
    key = f"{match.number}/{match.token}"
    found = {"number": match.number, "name": shown_name(match), "score": match.score, "url": f"/api/images/{key}"}
    return found | {"key": key, "when": match.when(), "where": match.where()} | match.details()


def _judged(match: Match) -> Plain:
    return {"fits": match.fits, "misfits": match.misfits, "misfit": match.misfit()}


async def _body(request: Request) -> bytes:
    """It is read into memory, and never written to a disk."""
    body = bytearray()
    async for part in request.stream():
        body += part
        if len(body) > limits.UPLOAD_BYTES:
            raise _Refusal(413, f"That is more than the limit of {limits.UPLOAD_BYTES >> 20} MiB. Crop or shrink it.")
    return bytes(body)


def create_app(index: Searcher, host: str = "127.0.0.1") -> FastAPI:
    """The web application that searches `index`. `host` is the address that it will listen on."""
    # The pages of its docs load scripts from elsewhere, and its traces would hand the queries to any collector.
    silent: Any = {"tracing": False, "metrics": False, "logs": False}
    app = FastAPI(title="tbps", docs_url=None, redoc_url=None, telemetry=silent)
    _add_guards(app, host)
    thumbnails = Thumbnails()

    def item(key: str) -> Match:
        number, _, token = key.partition("/")
        found = next((match for match in index.store.get(int(number)) if match.number == int(number)), None)
        if not found or token not in ("", found.token):
            raise _Refusal(404, f"The index has no image {number}, or has changed since then. Search again.")
        return found

    def answer(asked: Search, photo: Image.Image | None) -> Plain:
        like: list[Example] = [*map(item, asked.like), *([photo] if photo else [])]
        filters = {"within": asked.within, "after": asked.after, "before": asked.before}
        query = Query(asked.q, like, [*map(item, asked.unlike)], Filter.parse(**filters), asked.every_sighting)
        end = min(asked.offset + asked.top_k, limits.SERVED_MATCHES)
        revision = index.store.revision()
        matches, warnings, understood = index.answer(query, end + 1)
        numbers = [[key.partition("/")[0] for key in keys] for keys in (asked.like, asked.unlike)]
        return {
            "query": asked.q,
            "title": describe_query(asked.q, numbers[0] + (["a photo"] if photo else []), numbers[1], **filters),
            "nobody_fits": nobody_fits(matches[:end]) or None,
            "understood": understood or None,
            "results": [_described(match) | _judged(match) for match in matches[asked.offset : end]],
            "more": len(matches) > end and end < limits.SERVED_MATCHES,
            "warning": " ".join(warnings) or None,
            "revision": revision,
        }

    def still_there(chosen: Chosen) -> list[Ranked]:
        matches = []
        for one in chosen.matches:
            key, score, rank, title = one if len(one) == 4 else (*one, None, chosen.title)
            said = chosen.judgements.get(key, Judgement())
            with suppress(_Refusal):
                match = replace(item(key), score=score, fits=said.fits, misfits=said.misfits)
                matches.append(Ranked(title, rank, match, said.understood))
        if not matches:
            raise _Refusal(404, "None of the chosen matches is in the index any more.")
        titles = list(dict.fromkeys(one.query for one in matches))
        return sorted(matches, key=lambda one: (titles.index(one.query), one.rank or 0, -one.match.score))

    @app.get("/api/index")
    def about() -> Plain:
        return {
            "images": len(index),
            "footage": bool(index.store.about().detection),
            "folders": index.store.cameras(),
            "max_query_length": limits.QUERY_CHARACTERS,
            "max_top_k": limits.SERVED_TOP_K,
            "max_upload_bytes": limits.UPLOAD_BYTES,
        }

    @app.get("/api/search")
    def search(asked: Annotated[Search, InUrl()]) -> Plain:
        return answer(asked, None)

    @app.post("/api/search")
    async def search_by_photo(asked: Annotated[Search, InUrl()], request: Request) -> Plain:
        content = await _body(request)
        return await run_in_threadpool(answer, asked, await thumbnails.decode(lambda: decode_image(content)))

    @app.get("/api/sightings/{number}/{token}")
    def sightings(number: int, token: str) -> list[Plain]:
        found = index.store.get(item(f"{number}/{token}").number)
        return [{name: value for name, value in _described(one).items() if name != "score"} for one in found]

    @app.get("/api/images/{number}")
    async def image(number: int, size: Size = "small") -> Response:
        return await unchanging_image(number, "", size)

    @app.get("/api/images/{number}/{token}")
    async def unchanging_image(number: int, token: str, size: Size = "small") -> Response:
        match = await run_in_threadpool(item, f"{number}/{token}")
        if problem := await thumbnails.problem(match):
            raise _Refusal(404, f"The file of image {number} {problem}. Bring the index up to date.")
        try:
            content = await thumbnails.decode(
                lambda: as_jpeg(read_picture(match, BOXES[size], whole_frame=size == "frame"))
            )
        except (UnreadableImage, UnreadableVideo):
            raise _Refusal(404, f"Image {number} can no longer be read. Bring the index up to date.") from None
        return Response(content, media_type="image/jpeg")

    @app.post("/api/save/{form}")
    async def save(form: Literal["csv", "sheet"], request: Request) -> Response:
        try:
            chosen = Chosen.model_validate_json(await _body(request))
        except ValidationError as error:
            raise RequestValidationError(error.errors()) from None
        matches = await run_in_threadpool(still_there, chosen)
        headers = {"Left-Out": str(len(chosen.matches) - len(matches))}
        if form == "csv":
            return Response(matches_csv(matches), 200, headers, "text/csv")
        return Response(await thumbnails.decode(lambda: contact_sheet(matches)), 200, headers, "image/png")

    app.mount("/", StaticFiles(directory=Path(__file__).parent / "page", html=True))
    return app


def _add_guards(app: FastAPI, host: str) -> None:
    """The headers of every answer, and one message for each kind of bad request."""
    if host in LOOPBACK:  # or another site could reach it through a name that resolves to this machine
        app.add_middleware(TrustedHostMiddleware, allowed_hosts=LOOPBACK)

    @app.middleware("http")
    async def add_headers(request: Request, respond: Callable[[Request], Awaitable[Response]]) -> Response:
        response = await respond(request)
        response.headers.update(HEADERS)
        return response

    @app.exception_handler(UserError)
    async def refuse(request: Request, error: UserError) -> JSONResponse:
        return _error(getattr(error, "status", 400), str(error))

    @app.exception_handler(OSError)
    async def refuse_path(request: Request, error: OSError) -> JSONResponse:
        return _error(400, f"A file or folder cannot be read: {error.strerror}.")

    @app.exception_handler(RequestValidationError)
    async def refuse_parameter(request: Request, error: RequestValidationError) -> JSONResponse:
        fault = error.errors()[0]
        name = next((part for part in reversed(fault["loc"]) if isinstance(part, str)), "request")
        if fault["type"] == "extra_forbidden":
            return _error(400, f"There is no parameter {name}.{did_you_mean(name, Search.model_fields)}")
        return _error(400, f"{name}: {fault['msg']}.")
