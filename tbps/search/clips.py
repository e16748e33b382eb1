"""Cuts a track out of its recordings, with its box drawn, as an MP4 that any browser plays."""

import io
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from fractions import Fraction
from itertools import chain, groupby
from pathlib import Path

import numpy as np
from PIL import Image

from tbps.footage.clocks import local_time
from tbps.footage.detection import as_box
from tbps.footage.tracks import Box, Mark
from tbps.footage.video import THREADS, Video
from tbps.search.pictures import check_file, draw_box
from tbps.search.records import Match
from tbps.search.stores.store import Store
from tbps.utils.directory import check_writable, write_bytes
from tbps.utils.errors import UnreadableVideo, UserError

LEAD_SECONDS = 2  # before the person appears, and after they have gone
LONGEST_SECONDS = 60
LARGEST_SIDE, MOST_FPS = 1280, 15
BOX_SECONDS = 0.25  # how long a box stays before and after the frames in which it is known
TICK = Fraction(1, 1000)


def _span(match: Match) -> tuple[float, float]:
    """When its clip begins and ends, in seconds since 1970. Of a long track, it is the part around the match."""
    if not match.seen_from or not match.seen_to:
        raise UserError(f"Match {match.number} is a still picture, so it has no clip.")
    first, last = match.seen_from.timestamp() - LEAD_SECONDS, match.seen_to.timestamp() + LEAD_SECONDS
    first = max(first, min(match.taken.timestamp() - LONGEST_SECONDS / 2, last - LONGEST_SECONDS))
    return first, min(last, first + LONGEST_SECONDS)


def write_clip(store: Store, match: Match, out: Path) -> None:
    """It never replaces a file, which could be a recording."""
    if out.suffix.lower() != ".mp4":
        raise UserError(f"A clip is an MP4 file, so end the name {out} with .mp4.")
    if out.exists():
        raise UserError(f"{out} exists already. Choose another name for the clip.")
    check_writable(out, "The clip")
    write_bytes(out, clip_of(match, store.get(match.number)))


def clip_of(match: Match, track: Sequence[Match]) -> bytes:
    """`track` is all its sightings, in the order of time."""
    import av

    frames, buffer = _frames(track, *_span(match)), io.BytesIO()
    start, first = _first(frames, match)
    with av.open(buffer, "w", "mp4") as container:
        container.metadata["creation_time"] = datetime.fromtimestamp(start, UTC).isoformat()
        stream = container.add_stream("libx264", MOST_FPS, {"preset": "veryfast", "crf": "21"})
        stream.width, stream.height, stream.pix_fmt = first.width // 2 * 2, first.height // 2 * 2, "yuv420p"
        stream.codec_context.time_base, stream.codec_context.thread_count = TICK, THREADS
        for time, image in chain([(start, first)], frames):
            frame = av.VideoFrame.from_image(image).reformat(stream.width, stream.height, "yuv420p", threads=THREADS)
            frame.pts, frame.time_base = round((time - start) / TICK), TICK
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return buffer.getvalue()


def frame_at(time: float, match: Match, track: Sequence[Match]) -> Image.Image:
    """The first frame from this time on, with the track's box. The time has to lie within the track."""
    if not match.seen_from or not match.seen_to or not match.seen_from <= local_time(time) <= match.seen_to:
        raise UserError(f"Match {match.number} was not seen at that time.")
    return _first(_frames(track, time, time + LONGEST_SECONDS), match)[1]


def _first(frames: Iterator[tuple[float, Image.Image]], match: Match) -> tuple[float, Image.Image]:
    if not (found := next(frames, None)):
        raise UnreadableVideo(f"The video {match.path} has no frame at that time.")
    return found


def _frames(track: Sequence[Match], first: float, last: float) -> Iterator[tuple[float, Image.Image]]:
    """Each with its time. A walk may go on across a recorder's files."""
    steps = np.array([(one.file.taken + time, *box) for one in track for time, *box in one.sighting.way])
    latest = -np.inf
    for path, group in groupby(track, lambda match: match.path):
        own = list(group)
        began, length = own[0].file.taken, own[0].file.length or np.inf
        if began > last or began + length < first:
            continue
        check_file(own[0])
        marks = [match.sighting.mark for match in own if match.sighting.mark]
        with Video(Path(path)) as video:
            for frame in video.frames(_start(video, marks, first - began)):
                if (time := began + frame.time) > last + TICK:
                    break
                if time >= max(first - TICK, latest + 0.9 / MOST_FPS):
                    image = video.picture(frame, as_played=marks[0].as_played)[0]
                    width, latest = image.width, time
                    image.thumbnail((LARGEST_SIDE, LARGEST_SIDE), Image.Resampling.BILINEAR)
                    if box := _box_at(time, steps, own):
                        draw_box(image, box, image.width / width)
                    yield time, image


def _start(video: Video, marks: Sequence[Mark], time: float) -> Mark | None:
    nearest = min(marks, key=lambda mark: abs(mark.time - time))
    return nearest if nearest.time <= time else video.mark_before(nearest, time)


def _box_at(time: float, steps: np.ndarray, sightings: Sequence[Match]) -> Box | None:
    """An index of an earlier release has no `steps`, and so knows the box only at its sightings."""
    if not len(steps):
        return next((one.box for one in sightings if abs(one.taken.timestamp() - time) <= BOX_SECONDS), None)
    if not steps[0, 0] - BOX_SECONDS <= time <= steps[-1, 0] + BOX_SECONDS:
        return None
    return as_box([np.interp(time, steps[:, 0], side) for side in steps[:, 1:].T])
