"""The search page and its JSON API."""

from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any, Literal

from fastapi import FastAPI, Request, Response
from fastapi import Query as InUrl
from fastapi.concurrency import run_in_threadpool
from fastapi.exceptions import RequestValidationError
from fastapi.staticfiles import StaticFiles
from PIL import Image
from pydantic import ValidationError
from starlette.middleware import Middleware

from tbps.datasets.images import as_jpeg, decode_image
from tbps.footage.clocks import local_time, parse_time
from tbps.search.clips import clip_of, frame_at
from tbps.search.filters import Filter
from tbps.search.output import Ranked, contact_sheet, describe_query, matches_csv
from tbps.search.pictures import read_picture
from tbps.search.records import Match, nobody_fits
from tbps.search.searcher import Example, Query, Searcher
from tbps.search.server.guards import Refusal, add_guards, read_body
from tbps.search.server.messages import Chosen, Judgement, Search, Size, described, judged
from tbps.search.server.thumbnails import Thumbnails
from tbps.search.stores.store import sighting_of
from tbps.utils import limits
from tbps.utils.directory import Plain
from tbps.utils.errors import UnreadableImage, UnreadableVideo

BOXES = {"small": (256, 512), "large": (1600, 1600), "frame": (1600, 1600)}


def create_app(index: Searcher, door: Middleware | None = None) -> FastAPI:
    """The web application that searches `index`. Without a `door`, it answers only on its own machine."""
    # The pages of its docs load scripts from elsewhere, and its traces would hand the queries to any collector.
    silent: Any = {"tracing": False, "metrics": False, "logs": False}
    app = FastAPI(title="tbps", docs_url=None, redoc_url=None, telemetry=silent, middleware=[door] if door else [])
    add_guards(app, has_login=bool(door))
    thumbnails = Thumbnails()

    def item(key: str) -> Match:
        number, _, token = key.partition("/")
        found = sighting_of(index.store, int(number))
        if not found or token not in ("", found.token):
            raise Refusal(404, f"The index has no image {number}, or has changed since then. Search again.", gone=key)
        return found

    async def readable(number: int, token: str) -> Match:
        match = await run_in_threadpool(item, f"{number}/{token}")
        if problem := await thumbnails.problem(match):
            raise Refusal(404, f"The file of image {number} {problem}. Bring the index up to date.")
        return match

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
            "results": [judged(match, query.filter) for match in matches[asked.offset : end]],
            "more": len(matches) > end and end < limits.SERVED_MATCHES,
            "warning": " ".join(warnings) or None,
            "revision": revision,
        }

    def still_there(chosen: Chosen) -> list[Ranked]:
        matches = []
        for one in chosen.matches:
            key, score, rank, title = one if len(one) == 4 else (*one, None, chosen.title)
            said = chosen.judgements.get(key, Judgement())
            with suppress(Refusal):
                match = replace(item(key), score=score, fits=said.fits, misfits=said.misfits)
                matches.append(Ranked(title, rank, match, said.understood))
        if not matches:
            raise Refusal(404, "None of the chosen matches is in the index any more.")
        titles = list(dict.fromkeys(one.query for one in matches))
        return sorted(matches, key=lambda one: (titles.index(one.query), one.rank or 0, -one.match.score))

    @app.get("/api/index")
    def about(request: Request) -> Plain:
        return {
            "user": getattr(request.state, "user", None),
            "zone": datetime.now().astimezone().tzname(),
            "images": len(index),
            "footage": bool(index.store.about().detection),
            "folders": index.store.cameras(),
            "max_query_length": limits.QUERY_CHARACTERS,
            "max_top_k": limits.SERVED_TOP_K,
            "max_upload_bytes": limits.UPLOAD_BYTES,
        }

    @app.get("/api/clock")
    def clock(time: str) -> Plain:
        return {"time": local_time(parse_time(time)[0]).isoformat(timespec="seconds")}

    @app.get("/api/search")
    def search(asked: Annotated[Search, InUrl()]) -> Plain:
        return answer(asked, None)

    @app.post("/api/search")
    async def search_by_photo(asked: Annotated[Search, InUrl()], request: Request) -> Plain:
        content = await read_body(request)
        return await run_in_threadpool(answer, asked, await thumbnails.decode(lambda: decode_image(content)))

    @app.get("/api/sightings/{number}/{token}")
    def sightings(number: int, token: str) -> list[Plain]:
        return [described(one) for one in index.store.get(item(f"{number}/{token}").number)]

    @app.get("/api/images/{number}")
    async def image(number: int, size: Size = "small") -> Response:
        return await unchanging_image(number, "", size)

    @app.get("/api/images/{number}/{token}")
    async def unchanging_image(number: int, token: str, size: Size = "small", at: str = "") -> Response:
        def picture() -> bytes:
            if at and size == "frame" and match.track is not None:
                return as_jpeg(frame_at(parse_time(at)[0], match, index.store.get(number)))
            return as_jpeg(read_picture(match, BOXES[size], whole_frame=size == "frame"))

        match = await readable(number, token)
        try:
            content = await thumbnails.decode(picture)
        except (UnreadableImage, UnreadableVideo):
            raise Refusal(404, f"Image {number} can no longer be read. Bring the index up to date.") from None
        return Response(content, media_type="image/jpeg")

    @app.get("/api/clips/{number}/{token}")
    async def clip(number: int, token: str) -> Response:
        match = await readable(number, token)
        return Response(await thumbnails.cut(lambda: clip_of(match, index.store.get(number))), media_type="video/mp4")

    @app.post("/api/save/{form}")
    async def save(form: Literal["csv", "sheet"], request: Request) -> Response:
        try:
            chosen = Chosen.model_validate_json(await read_body(request))
        except ValidationError as error:
            raise RequestValidationError(error.errors()) from None
        matches = await run_in_threadpool(still_there, chosen)
        if door:
            request.state.audit(saved=[one.match.number for one in matches])
        headers = {"Left-Out": str(len(chosen.matches) - len(matches))}
        if form == "csv":
            return Response(matches_csv(matches), 200, headers, "text/csv")
        return Response(await thumbnails.decode(lambda: contact_sheet(matches)), 200, headers, "image/png")

    app.mount("/", StaticFiles(directory=Path(__file__).parent / "page", html=True))
    return app
