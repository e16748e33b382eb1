"""Cuts a track out of its recordings, with its box drawn, as an MP4 that any browser plays."""

import io
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime
from fractions import Fraction
from itertools import chain, groupby, takewhile
from pathlib import Path

import numpy as np
from PIL import Image

from tbps.footage.clocks import local_time
from tbps.footage.detection import as_box
from tbps.footage.tracks import Box
from tbps.footage.video import THREADS, Video
from tbps.search.pictures import check_file, shrink_and_mark
from tbps.search.records import Match
from tbps.search.stores.store import Store
from tbps.utils import UnreadableVideo, UserError, check_writable, write_bytes

LEAD_SECONDS = 2  # before the person appears, and after they have gone
LONGEST_SECONDS = 60
LARGEST_SIZE = (1280, 1280)
MOST_FPS = 15
BOX_SECONDS = 0.25  # how long a box stays before and after the frames in which it is known
TICK = Fraction(1, 1000)
# Without tags, each player guesses the colours from the frame's size.
COLOUR_TAGS = {"colorspace": "bt709", "color_primaries": "bt709", "color_trc": "bt709", "color_range": "tv"}


def _span(match: Match) -> tuple[float, float]:
    """Says when a clip begins and ends, in seconds since 1970. Of a long track, it is the part around the match."""
    if not match.seen_from or not match.seen_to:
        raise UserError(f"Match {match.number} is a still picture, so it has no clip.")
    first = match.seen_from.timestamp() - LEAD_SECONDS
    last = match.seen_to.timestamp() + LEAD_SECONDS
    first = max(first, min(match.taken.timestamp() - LONGEST_SECONDS / 2, last - LONGEST_SECONDS))
    return first, min(last, first + LONGEST_SECONDS)


def write_clip(store: Store, match: Match, out: Path) -> None:
    """Writes a match's clip. It never replaces a file, which could be a recording."""
    if out.exists():
        raise UserError(f"{out} exists already. Choose another name for the clip.")
    check_writable(out, "The clip", (".mp4",))
    write_bytes(out, clip_of(match, store.track_of(match.number))[0])


def clip_of(
    match: Match, track: Sequence[Match], is_dropped: Callable[[], bool] = lambda: False
) -> tuple[bytes, float]:
    """Encodes a match's clip, and gives its first frame's time. `track` is all its sightings, in the order of time."""
    import av

    frames = takewhile(lambda _: not is_dropped(), _frames(track, *_span(match)))
    buffer = io.BytesIO()
    start, first = _first(frames, match)
    width, height = (side // 2 * 2 for side in first.size)  # yuv420p, PyAV's default, needs even sides
    with av.open(buffer, "w", "mp4") as container:
        container.metadata["creation_time"] = datetime.fromtimestamp(start, UTC).isoformat()
        options = {"preset": "veryfast", "crf": "21", "threads": str(THREADS), **COLOUR_TAGS}
        stream = container.add_stream("libx264", MOST_FPS, options, width=width, height=height, time_base=TICK)
        for time, image in chain([(start, first)], frames):
            frame = av.VideoFrame.from_image(image).reformat(
                width, height, "yuv420p", dst_colorspace="ITU709", dst_color_range="MPEG", threads=THREADS
            )
            frame.pts = round((time - start) / TICK)
            frame.time_base = TICK
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return buffer.getvalue(), start


def frame_at(time: float, match: Match, track: Sequence[Match]) -> Image.Image:
    """Returns the first frame from this time on, with the track's box. The time has to lie within the track."""
    if not match.seen_from or not match.seen_to or not match.seen_from <= local_time(time) <= match.seen_to:
        raise UserError(f"Match {match.number} was not seen at that time.")
    return _first(_frames(track, time, time + LONGEST_SECONDS), match)[1]


def _first(frames: Iterator[tuple[float, Image.Image]], match: Match) -> tuple[float, Image.Image]:
    if not (found := next(frames, None)):
        raise UnreadableVideo(f"The video {match.path} has no frame at that time.")
    return found


def _frames(track: Sequence[Match], first: float, last: float) -> Iterator[tuple[float, Image.Image]]:
    """Yields the frames between two times, each with its own. A walk may go on across a recorder's files."""
    steps = np.array([(one.file.taken + time, *box) for one in track for time, *box in one.sighting.trajectory])
    latest = -np.inf  # the time of the last frame that was taken
    for path, group in groupby(track, lambda match: match.path):
        own = list(group)
        began = own[0].file.taken
        length = own[0].file.length or np.inf
        if began > last or began + length < first:
            continue
        check_file(own[0])
        refs = [match.sighting.frame_ref for match in own if match.sighting.frame_ref]
        start = first - began  # in this file
        nearest = min(refs, key=lambda ref: abs(ref.time - start))
        with Video(Path(path)) as video:
            for frame in video.frames(nearest if nearest.time <= start else video.frame_before(nearest, start)):
                if (time := began + frame.time) > last + TICK:
                    break
                if time >= max(first - TICK, latest + 0.9 / MOST_FPS):
                    image = video.picture(frame, as_played=refs[0].as_played)[0]
                    latest = time
                    shrink_and_mark(image, LARGEST_SIZE, _box_at(time, steps, own), Image.Resampling.BILINEAR)
                    yield time, image


def _box_at(time: float, steps: np.ndarray, sightings: Sequence[Match]) -> Box | None:
    """Interpolates the box. An earlier release's index has no `steps`, and knows it only at its sightings."""
    if not len(steps):
        return next((one.box for one in sightings if abs(one.taken.timestamp() - time) <= BOX_SECONDS), None)
    if not steps[0, 0] - BOX_SECONDS <= time <= steps[-1, 0] + BOX_SECONDS:
        return None
    return as_box([np.interp(time, steps[:, 0], side) for side in steps[:, 1:].T])
