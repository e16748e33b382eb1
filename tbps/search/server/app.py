"""The search page's JSON API: what it takes and gives, and its routes."""

import hashlib
import math
from asyncio import ensure_future, shield, wait_for, wrap_future
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any, Literal

from fastapi import Depends, FastAPI, Request, Response
from fastapi import Query as InUrl
from fastapi.concurrency import run_in_threadpool
from fastapi.staticfiles import StaticFiles
from PIL import Image
from pydantic import BaseModel, ConfigDict, Field, PositiveInt, TypeAdapter

from tbps.datasets.images import as_jpeg, load_image
from tbps.footage.clocks import local_time, parse_time
from tbps.search.clips import clip_of, frame_at
from tbps.search.contact_sheets import SHEET_IMAGES, contact_sheet
from tbps.search.index import Index
from tbps.search.pictures import file_problem, read_picture
from tbps.search.query import Exemplar, Query
from tbps.search.records import Filter, Match
from tbps.search.saving import Ranked, describe_query, matches_csv, shown_name
from tbps.search.server.security import NO_FILES, AuthMiddleware, HttpError, add_security, read_body
from tbps.utils import UnreadableImage, UnreadableVideo, UserError, limits

DECODERS = 2  # each may hold a whole photograph
CHECKERS = 16
CHECK_SECONDS = 20
PICTURE_SIZES = {"small": (256, 512), "large": (1600, 1600), "frame": (1600, 1600)}

JsonObject = dict[str, object]
Size = Literal["small", "large", "frame"]
Key = Annotated[str, Field(pattern=r"^[0-9]{1,19}(/[0-9a-f]+)?$")]  # a number, or NUMBER/TOKEN
Title = Annotated[str, Field(min_length=1, max_length=8 * limits.QUERY_CHARACTERS)]
Upload = Annotated[bytes, Depends(read_body)]
KEYS: TypeAdapter[list[str]] = TypeAdapter(Annotated[list[Key], Field(max_length=2 * limits.SERVED_MATCHES)])


class SearchRequest(BaseModel):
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
    photo_name: str = Field("", max_length=255)
    token: str = ""


class SavedVerdict(BaseModel):
    """What a search said of a match."""

    fits: bool | None = None
    misfits: tuple[Title, ...] = ()
    likely_same_as: int | None = None
    note: Title | Literal[""] = ""


class SaveRequest(BaseModel):
    """Matches to save. Each has its score, and then its rank and the title of the search that found it.

    Another sighting of a ranked track has that rank, and no score.
    """

    matches: list[tuple[Key, float | None, PositiveInt, Title]] = Field(min_length=1, max_length=SHEET_IMAGES)
    judgements: dict[Key, SavedVerdict] = {}


def _sighting_json(match: Match) -> JsonObject:
    """Describes a sighting for the page."""
    key = f"{match.number}/{match.token}"
    return {
        "number": match.number,
        "name": shown_name(match),
        "url": f"/api/images/{key}",
        "key": key,
        "when": match.when(),
        "where": match.where(),
        **match.details(),
    }


def _match_json(match: Match, wanted: Filter) -> JsonObject:
    """Describes a search's match. If only its track reaches into the wanted span, `in_span` is a time in both."""
    found = _sighting_json(match) | {"score": match.score, "fits": match.fits, "misfits": match.misfits}
    is_within = any(after <= match.taken.timestamp() < before for after, before in wanted.spans)
    if match.seen_from and match.seen_to and not is_within:
        for after, before in wanted.spans:
            start = max(after, match.seen_from.timestamp())
            end = min(before, match.seen_to.timestamp())
            if start <= end:
                found["in_span"] = local_time((start + end) / 2).isoformat()
    return found | {"verdict": match.verdict()}


class MediaWorkers:
    """The threads that make pictures and clips, within bounded memory, and without holding up a search.

    A file is first touched in one pool of threads, and only then decoded in another. A file on a drive that has
    stopped answering thus holds one thread of the first, however often it is asked for.
    """

    def __init__(self) -> None:
        self._checkers = ThreadPoolExecutor(CHECKERS)
        self.decoders = ThreadPoolExecutor(DECODERS)
        self._cutter = ThreadPoolExecutor(1)  # a clip takes so long that no picture may wait for it
        self._checking: dict[tuple[str, object], Future[str]] = {}

    async def problem(self, match: Match) -> str:
        """Says why the match's file cannot be shown, or returns ""."""
        key = match.path, match.file
        if (check := self._checking.get(key)) is None:
            check = self._checking[key] = self._checkers.submit(file_problem, match)
            check.add_done_callback(lambda _: self._checking.pop(key))
        try:
            return await wait_for(shield(wrap_future(check)), CHECK_SECONDS)
        except TimeoutError:
            return "does not answer"

    async def clip(self, match: Match, track: list[Match], request: Request) -> tuple[bytes, float]:
        """Cuts a clip as `clip_of` does, but stops if the client leaves, since the next clip has to wait for it."""
        await request.body()
        leaving = ensure_future(request.receive())  # after the body, the only message is that the connection has ended
        return await wrap_future(self._cutter.submit(clip_of, match, track, leaving.done))


def _look_up(index: Index, key: str) -> Match | None:
    """Looks up the sighting of a `Key`."""
    number, _, token = key.partition("/")
    return index.store.sighting(int(number), token)


def _find(index: Index, key: str) -> Match:
    if not (found := _look_up(index, key)):
        raise HttpError(404, f"The index has no image {key.partition('/')[0]} any more. Search again.", gone=key)
    return found


def _search(index: Index, asked: SearchRequest, photo: Image.Image | None) -> JsonObject:
    """Answers with one page of a search's matches."""
    like: list[Exemplar] = [_find(index, key) for key in asked.like]
    like_names = [key.partition("/")[0] for key in asked.like]
    if photo:
        like.append(photo)
        like_names.append(f"a photo ({asked.photo_name})")
    unlike = [_find(index, key) for key in asked.unlike]
    filters = {"within": asked.within, "after": asked.after, "before": asked.before}
    query = Query(asked.q, like, unlike, Filter.parse(**filters), asked.every_sighting)
    end = min(asked.offset + asked.top_k, limits.SERVED_MATCHES)
    revision = index.store.revision()
    answer = index.answer(query, end + 1)  # one more tells whether there is a next page
    shown = answer._replace(matches=answer.matches[:end])
    filters["every"] = "sighting" if asked.every_sighting else ""
    note = shown.note()
    return {
        "query": asked.q,
        "title": describe_query(asked.q, like_names, [match.number for match in unlike], **filters),
        "nobody_fits": shown.nobody_fits() or None,
        "understood": answer.understood or None,
        "results": [_match_json(match, query.filter) | {"note": note} for match in shown.matches[asked.offset :]],
        "more": len(answer.matches) > end and end < limits.SERVED_MATCHES,
        "warning": " ".join(answer.warnings) or None,
        "revision": revision,
    }


def _still_indexed(index: Index, chosen: SaveRequest) -> list[Ranked]:
    """Lists the chosen matches that the index still has, by search and then by rank."""
    matches = []
    for key, score, rank, title in chosen.matches:
        said = chosen.judgements.get(key, SavedVerdict())
        if found := _look_up(index, key):
            match = replace(found, score=math.nan if score is None else score, **said.model_dump(exclude={"note"}))
            matches.append(Ranked(title, rank, match, said.note))
    if not matches:
        raise HttpError(404, "None of the chosen matches is in the index any more.")
    titles = list(dict.fromkeys(one.query for one in matches))
    return sorted(matches, key=lambda one: (titles.index(one.query), one.rank, -one.match.score))


def _audit(request: Request, matches: list[Match], **details: object) -> None:
    """Logs, if there is a login, the files and times that are given out. A number means nothing once it is erased."""
    files = [{"number": one.number, "path": one.path, "taken": one.taken.isoformat()} for one in matches]
    try:
        if hasattr(request.state, "audit"):
            request.state.audit(files=files, **details)
    except UserError:
        raise HttpError(503, NO_FILES) from None


def create_app(index: Index, auth: AuthMiddleware | None = None, token: str = "") -> FastAPI:
    """Makes the web application that searches `index`. Without `auth`, it answers only on its own machine."""
    # The pages of its docs load scripts from elsewhere, and its traces would hand the queries to any collector.
    silent: Any = {"tracing": False, "metrics": False, "logs": False}
    app = FastAPI(title="tbps", docs_url=None, redoc_url=None, telemetry=silent)
    add_security(app, SearchRequest.model_fields, token, auth)
    workers = MediaWorkers()

    async def readable(request: Request, number: int, token: str) -> Match:
        match = await run_in_threadpool(_find, index, f"{number}/{token}")
        if problem := await workers.problem(match):
            raise HttpError(404, f"The file of image {number} {problem}. Bring the index up to date.")
        _audit(request, [match])
        return match

    @app.get("/api/index")
    def about(request: Request) -> JsonObject:
        return {
            "user": getattr(request.state, "user", None),
            "zone": datetime.now().astimezone().tzname(),
            "images": len(index),
            "footage": bool(index.store.info().detection),
            "folders": index.store.cameras(),
            "max_query_length": limits.QUERY_CHARACTERS,
            "max_top_k": limits.SERVED_TOP_K,
            "max_upload_bytes": limits.UPLOAD_BYTES,
        }

    @app.get("/api/clock")
    def clock(time: str) -> JsonObject:
        return {"time": local_time(parse_time(time)[0]).isoformat(timespec="seconds")}

    @app.post("/api/gone")
    def gone(body: Upload, since: str = "") -> JsonObject:
        revision = index.store.revision()
        keys = KEYS.validate_json(body) if revision != since else []
        return {"revision": revision, "gone": [key for key in keys if not _look_up(index, key)]}

    @app.get("/api/search")
    def search(asked: Annotated[SearchRequest, InUrl()]) -> JsonObject:
        return _search(index, asked, None)

    @app.post("/api/search")
    async def search_by_photo(asked: Annotated[SearchRequest, InUrl()], content: Upload) -> JsonObject:
        photo = await wrap_future(
            workers.decoders.submit(
                load_image, Path("that was sent"), enough=(limits.INPUT_SIDE // 2,) * 2, content=content
            )
        )
        asked.photo_name = f"{asked.photo_name} {hashlib.sha256(content).hexdigest():.8}".strip()  # names may repeat
        return await run_in_threadpool(_search, index, asked, photo)

    @app.get("/api/sightings/{number}/{token}")
    def sightings(number: int, token: str) -> list[JsonObject]:
        return [_sighting_json(one) for one in index.store.track_of(_find(index, f"{number}/{token}").number)]

    @app.get("/api/images/{number}")
    async def image(request: Request, number: int, size: Size = "small") -> Response:
        return await keyed_image(request, number, "", size)

    @app.get("/api/images/{number}/{token}")
    async def keyed_image(request: Request, number: int, token: str, size: Size = "small", at: str = "") -> Response:
        def picture() -> bytes:
            if at and size == "frame" and match.track is not None:
                return as_jpeg(frame_at(parse_time(at)[0], match, index.store.track_of(number)))
            return as_jpeg(read_picture(match, PICTURE_SIZES[size], whole_frame=size == "frame"))

        match = await readable(request, number, token)
        try:
            return Response(await wrap_future(workers.decoders.submit(picture)), media_type="image/jpeg")
        except (UnreadableImage, UnreadableVideo):
            raise HttpError(404, f"Image {number} can no longer be read. Bring the index up to date.") from None

    @app.get("/api/clips/{number}/{token}")
    async def clip(request: Request, number: int, token: str) -> Response:
        match = await readable(request, number, token)
        content, start = await workers.clip(match, await run_in_threadpool(index.store.track_of, number), request)
        return Response(content, 200, {"Clip-Start": local_time(start).isoformat(timespec="milliseconds")}, "video/mp4")

    @app.post("/api/save/{form}")
    async def save(form: Literal["csv", "sheet"], body: Upload, request: Request) -> Response:
        chosen = SaveRequest.model_validate_json(body)
        matches = await run_in_threadpool(_still_indexed, index, chosen)
        _audit(request, [one.match for one in matches], saved=[one.match.number for one in matches])
        headers = {"Left-Out": str(len(chosen.matches) - len(matches))}
        if form == "csv":
            return Response(await run_in_threadpool(matches_csv, matches), 200, headers, "text/csv")
        return Response(await wrap_future(workers.decoders.submit(contact_sheet, matches)), 200, headers, "image/png")

    app.mount("/", StaticFiles(directory=Path(__file__).parent / "page", html=True))
    return app
