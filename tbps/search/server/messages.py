"""What the API takes and gives."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveInt

from tbps.footage.clocks import local_time
from tbps.search.filters import Filter
from tbps.search.output import SHEET_IMAGES, shown_name
from tbps.search.records import Match
from tbps.utils import limits
from tbps.utils.directory import Plain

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


def described(match: Match) -> Plain:
    """A sighting."""
    key = f"{match.number}/{match.token}"
    found = {"number": match.number, "name": shown_name(match), "url": f"/api/images/{key}"}
    return found | {"key": key, "when": match.when(), "where": match.where()} | match.details()


def judged(match: Match, wanted: Filter) -> Plain:
    """A sighting that a search has found. If only its track reaches into the span, `in_span` is a time at which."""
    found = described(match) | {"score": match.score, "fits": match.fits, "misfits": match.misfits}
    if match.seen_from and match.seen_to and not any(a <= match.taken.timestamp() < b for a, b in wanted.spans):
        first, last = match.seen_from.timestamp(), match.seen_to.timestamp()
        for after, before in wanted.spans:
            if (start := max(after, first)) <= (end := min(before, last)):
                found["in_span"] = local_time((start + end) / 2).isoformat()
    return found | {"misfit": match.misfit()}
