"""Decodes a video into frames with their true times, as a player shows them, and finds any such frame again."""

import math
import threading
import zlib
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
from PIL import Image

from tbps.footage.tracks import Mark
from tbps.utils import limits
from tbps.utils.errors import UnreadableVideo, first_line, require

if TYPE_CHECKING:
    from av import VideoFrame
    from av.filter import Graph

Filters = tuple[tuple[str, str], ...]  # each with its arguments

HDR_CURVES = (16, 18)  # FFmpeg's numbers for PQ and HLG
WIDE_PRIMARIES = (9, 11, 12)  # BT.2020 and the two kinds of P3
WIDEST_PIXEL = 4.0
# With more, a process that is forked later, such as a loader's worker, hangs when it frees FFmpeg's threads.
THREADS = 1

_filtering = threading.Lock()  # a graph takes one frame at a time


def player_filters(frame: "VideoFrame", pixel_aspect: float) -> Filters:
    """What a player does to the frames of this one's video. Most videos need nothing."""
    filters = []
    if frame.color_trc in HDR_CURVES or frame.color_primaries in WIDE_PRIMARIES:
        filters += [("scale", f"out_transfer=iec61966-2-1:out_primaries=bt709:threads={THREADS}"), ("format", "rgb24")]
    width = round(frame.width * min(max(pixel_aspect, 1 / WIDEST_PIXEL), WIDEST_PIXEL))
    if width != frame.width:
        filters.append(("scale", f"{width}:ih:threads={THREADS}"))
    if matrix := frame.side_data.get("DISPLAYMATRIX"):
        a, b, _, c, d = np.frombuffer(matrix, np.int32)[:5].tolist()
        filters += _flips(a, b, c, d)
    return tuple(filters)


def turning_filters(frame: "VideoFrame") -> Filters:
    """Only the quarter turns of `player_filters`."""
    angle = math.radians(frame.rotation)
    return tuple(_flips(math.cos(angle), -math.sin(angle), math.sin(angle), math.cos(angle)))


def _flips(a: float, b: float, c: float, d: float) -> list[tuple[str, str]]:
    """A display matrix moves (x, y) to (a x + c y, b x + d y)."""
    is_turned = abs(b) > abs(a)
    across, down = (c, b) if is_turned else (a, d)
    steps = {("transpose", "cclock_flip"): is_turned, ("hflip", ""): across < 0, ("vflip", ""): down < 0}
    return [("format", "rgb24"), *(step for step in steps if steps[step])] if any(steps.values()) else []


def filtered(frame: "VideoFrame", filters: Filters) -> np.ndarray:
    """The frame's RGB pixels after these filters, [height, width, 3]."""
    with _filtering:
        graph = _graph(filters, frame.width, frame.height, frame.format.name)
        graph.push(frame)
        return graph.pull().to_ndarray()


@lru_cache(maxsize=8)  # the table for HDR takes over a second to make
def _graph(filters: Filters, width: int, height: int, pixel_format: str) -> "Graph":
    import av

    graph = av.filter.Graph()
    graph.threads = THREADS
    source = graph.add("buffer", video_size=f"{width}x{height}", pix_fmt=pixel_format, time_base="1/1")
    steps = [graph.add(name, arguments or None) for name, arguments in (*filters, ("format", "rgb24"))]
    graph.link_nodes(source, *steps, graph.add("buffersink")).configure()
    return graph


SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".3gp", ".avi", ".mkv", ".webm", ".ts", ".mts", ".m2ts", ".mpg", ".mpeg", ".wmv"),
    *(".asf", ".flv", ".dav", ".h264", ".264", ".h265", ".265", ".hevc", ".mjpeg", ".mjpg"),
)
# FFmpeg also opens playlists, which could name other files or hosts.
FORMATS = "mov,avi,matroska,mpegts,mpeg,mpegvideo,asf,flv,dhav,h264,hevc,m4v,mjpeg,mpjpeg,jpeg_pipe"
BROADCAST_FORMATS = ("mpegts", "mpeg")  # their timestamps may jump, and their length is only an estimate
LONGEST_GAP = 10  # seconds. In those formats, FFmpeg plays on across a longer one as if it were not there
LOOK_AHEAD = 16  # frames, to tell a few stray timestamps from a jump that lasts
SEEK_MARGINS = (0, 3, 30)  # seconds. In some formats a seek lands after the key frame that is needed


class Frame(NamedTuple):
    """A decoded frame that has not been converted yet, since most are passed over."""

    number: int
    time: float
    decoded: "VideoFrame"


def is_video(name: str) -> bool:
    """Whether a file of this name is taken for a video."""
    return name.lower().endswith(SUFFIXES)


def timecode(seconds: float) -> str:
    """A place within a video, such as 2:05.5 or 1:02:05.0."""
    minutes, tenths = divmod(math.floor(10 * seconds + 1e-6), 600)
    return (f"{minutes // 60}:{minutes % 60:02}" if minutes >= 60 else str(minutes)) + f":{tenths / 10:04.1f}"


def damage_message(path: Path, damage: str) -> str:
    """What to tell the user of a video's `damage`."""
    return f"The video {path} was read only in part: {damage}."


class Video:
    """An open video file, to use in a `with` block."""

    _container: Any
    _stream: Any

    def __init__(self, path: Path) -> None:
        require("Reading videos", "av")
        self.path, self._opened = path, ExitStack()
        self._bad_packets, self._failure = 0, ""
        self._filters: Filters | None = None
        self._ends: dict[int, float] = {}  # how far each stream's timestamps have come
        self.length = 0.0  # in seconds, of what `frames` has given so far
        self._open()
        container, stream = self._container, self._stream
        self.step = 1 / float(stream.guessed_rate or stream.average_rate or 25)  # the usual time between two frames
        self._own_duration = float(stream.duration * stream.time_base) if stream.duration else None
        if container.format.name == "avi" and stream.frames:  # FFmpeg shortens the duration of a truncated one
            self._own_duration = float(stream.frames * stream.time_base)
        self.duration: float | None = self._own_duration or (container.duration or 0) / 1e6 or None  # as it claims
        self.tags: dict[str, str] = {key.lower(): text for key, text in (stream.metadata | container.metadata).items()}
        self._start: float = (container.start_time or 0) / 1e6
        # Dahua's timestamps are the camera's clock, in seconds since 1970 as if its zone were UTC.
        self.frame_clock = self._start if container.format.name == "dhav" else None

    def _open(self) -> None:
        import av

        self._opened.close()
        try:
            file, options = self._opened.enter_context(self.path.open("rb")), {"format_whitelist": FORMATS}
            container = av.open(file, "r", container_options=options, metadata_errors="replace")
            self._container = self._opened.enter_context(container)
        except (OSError, av.FFmpegError) as error:
            raise self._unreadable(_reason(error)) from None
        self._stream = self._container.streams.best("video")
        if self._stream is None or self._stream.codec_context is None:
            raise self._unreadable("it holds no video that can be decoded")
        if self._stream.width * self._stream.height > limits.IMAGE_PIXELS:
            raise self._unreadable(f"its frames exceed the limit of {limits.IMAGE_PIXELS:,} pixels")
        self._stream.codec_context.thread_count = THREADS

    def _unreadable(self, reason: str) -> UnreadableVideo:
        self._opened.close()
        return UnreadableVideo(f"Cannot read the video {self.path}: {reason}. Replace the file, or leave it out.")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._opened.close()

    def _decoded(self) -> Iterator["VideoFrame"]:
        """The frames from the present place on. A damaged packet costs only its own frames."""
        import av

        reached = 0  # in bytes
        try:
            for packet in self._container.demux():
                reached = (packet.pos or reached) + packet.size
                index, stamp = packet.stream.index, packet.dts if packet.pts is None else packet.pts
                if stamp is not None:
                    end = float((stamp + (packet.duration or 0)) * packet.time_base)
                    self._ends[index] = max(end, self._ends.get(index, end))
                try:
                    yield from packet.decode() if index == self._stream.index else ()
                except av.FFmpegError:
                    self._bad_packets += 1
        except (OSError, av.FFmpegError) as error:
            # Multipart MJPEG ends with a boundary, which FFmpeg takes for the start of a damaged frame.
            if self._container.format.name != "mpjpeg" or self._container.size - reached > 200:
                self._failure = _reason(error)

    def _timed(self, decoded: Iterator["VideoFrame"], first: Frame) -> Iterator[Frame]:
        """Numbers the frames after `first`. Their times always rise, whatever the file's timestamps do."""
        frame, stamp = first, first.decoded.time or 0.0  # the latter is the last timestamp that was trusted
        offset, ahead = first.time - stamp, deque["VideoFrame"]()
        closes_gaps = self._container.format.name in BROADCAST_FORMATS
        yield frame
        while (following := ahead.popleft() if ahead else next(decoded, None)) is not None:
            time, is_trusted = frame.time + self.step, following.time is not None
            if is_trusted and abs(jump := following.time - stamp) > 1:
                ahead.extend(islice(decoded, LOOK_AHEAD - len(ahead)))
                is_trusted = not self._is_stray(stamp, following.time, ahead)
                if is_trusted and (jump < 0 or (closes_gaps and jump > LONGEST_GAP + 2 * self.step)):
                    offset = time - following.time  # the recorder's clock started again
            if is_trusted:
                stamp = following.time
                time = stamp + offset if round(stamp + offset, 6) > frame.time else time
            frame = Frame(frame.number + 1, round(time, 6), following)
            yield frame

    def _is_stray(self, before: float, stamp: float, later: Sequence["VideoFrame"]) -> bool:
        """Whether the frames that follow a jump go back to where it came from."""
        if not later:
            return abs(stamp - before) > LONGEST_GAP + 2 * self.step
        return any(one.time is not None and abs(one.time - before) < abs(one.time - stamp) for one in later)

    def frames(self, start: Mark | None = None) -> Iterator[Frame]:
        """Every frame, or those from `start` on."""
        if self.length:
            self._open()
        found = self._seek(start) if start and start.frame else None
        for frame in found or self._from_the_start():
            self.length = frame.time + (float((frame.decoded.duration or 0) * self._stream.time_base) or self.step)
            if not start or frame.number >= start.frame:
                yield frame

    def _from_the_start(self) -> Iterator[Frame]:
        decoded = self._decoded()
        if (first := next(decoded, None)) is None:
            raise self._unreadable(self._failure or "none of its frames can be decoded")
        delay = (first.time or 0) - self._start  # as when the sound begins earlier
        is_plausible = len(self._container.streams) > 1 and 0 < delay < (self.duration or 0)
        return self._timed(decoded, Frame(0, round(delay, 6) if is_plausible else 0.0, first))

    def _seek(self, mark: Mark) -> Iterator[Frame] | None:
        """The frames from `mark` on. If no seek finds it, the file is opened again, to be counted from its start."""
        import av

        if mark.timestamp is None:
            return None
        second = round(1 / self._stream.time_base)
        for margin in SEEK_MARGINS:
            with suppress(av.FFmpegError):
                self._container.seek(mark.timestamp - margin * second, stream=self._stream)
                for candidate in (decoded := self._decoded()):
                    if candidate.pts == mark.timestamp and zlib.crc32(_pixels(candidate).tobytes()) == mark.checksum:
                        self._bad_packets, self._failure = 0, ""  # a seek can land in the middle of a packet
                        return self._timed(decoded, Frame(mark.frame, mark.time, candidate))
                    if candidate.pts is None or candidate.pts > mark.timestamp + second:
                        break
        self._bad_packets, self._failure = 0, ""
        self._open()
        return None

    def mark_before(self, mark: Mark, time: float) -> Mark | None:
        """The last frame at or before `time`, which is before `mark`. None if no seek finds it."""
        import av

        if mark.timestamp is None:
            return None
        base, known = self._stream.time_base, mark.timestamp
        wanted = known - round((mark.time - time) / base)
        for margin in SEEK_MARGINS:
            with suppress(av.FFmpegError):
                self._container.seek(wanted - round(margin / base), stream=self._stream)
                found, later = None, list[int]()
                for decoded in self._decoded():
                    if decoded.pts is None or decoded.pts > known:
                        break
                    if decoded.pts <= wanted:
                        found, stamp = decoded, decoded.pts
                    else:
                        later.append(decoded.pts)
                if found and later[-1:] == [known] and len(later) <= mark.frame:
                    own_time = round(mark.time - float((known - stamp) * base), 6)
                    return Mark(mark.frame - len(later), own_time, stamp, zlib.crc32(_pixels(found).tobytes()))
        self._open()
        return None

    def picture(self, frame: Frame, *, as_played: bool = True) -> tuple[Image.Image, Mark]:
        """The frame as a player shows it, and its mark."""
        import av

        filters = self._player_filters(frame) if as_played else turning_filters(frame.decoded)
        try:
            pixels = _pixels(frame.decoded)
            image = Image.fromarray(filtered(frame.decoded, filters) if filters else pixels)
        except av.FFmpegError as error:
            raise self._unreadable(f"its colours cannot be converted ({_reason(error)})") from None
        return image, Mark(frame.number, frame.time, frame.decoded.pts, zlib.crc32(pixels.tobytes()), as_played)

    def _player_filters(self, frame: Frame) -> Filters:
        if self._filters is None:
            self._filters = player_filters(frame.decoded, float(self._stream.sample_aspect_ratio or 1))
        return self._filters

    def is_only_turned(self) -> bool:
        """Whether a player does nothing to its frames but turn them upright."""
        first = next(self.frames())
        return self._player_filters(first) == turning_filters(first.decoded)

    def damage(self) -> str:
        """Why some of the file was not read, once `frames` has come to its end. "" if all was."""
        from av.stream import Disposition

        found = [f"it cannot be read past {timecode(self.length)} ({self._failure})" if self._failure else self._cut()]
        if self._bad_packets:
            found.append(f"{self._bad_packets:,} of its frames cannot be decoded")
        streams = [one for one in self._container.streams.video if Disposition.attached_pic not in one.disposition]
        if len(streams) > 1:
            found.append(
                f"it has {len(streams)} video streams, and only stream {self._stream.index} was read. "
                "Copy each of the others into a file of its own"
            )
        return "; ".join(filter(None, found))

    def _cut(self) -> str:
        """The length of a whole file may be that of its sound, so there every stream counts."""
        if self._own_duration:
            start = float((self._stream.start_time or 0) * self._stream.time_base)
            reached = self._ends.get(self._stream.index, 0) - start
        else:
            reached = max(self._ends.values(), default=0)
        claimed = self.duration or 0
        slack = 1 + 2 * self.step + (0.1 * claimed if self._container.format.name in BROADCAST_FORMATS else 0)
        is_cut = claimed - max(reached, self.length) > slack
        return f"it ends at {timecode(self.length)}, but claims a length of {timecode(claimed)}" if is_cut else ""


def _pixels(decoded: "VideoFrame") -> np.ndarray:
    return decoded.to_ndarray(format="rgb24", threads=THREADS)


def _reason(error: Exception) -> str:
    return getattr(error, "strerror", None) or first_line(error)


def has_frames(path: Path, marks: Sequence[Mark]) -> bool:
    """Whether the video still has these frames, as a recording does that has only grown."""
    with suppress(UnreadableVideo), Video(path) as video:
        frames = ((next(video.frames(mark), None), mark) for mark in marks)
        return all(frame and video.picture(frame)[1].checksum == mark.checksum for frame, mark in frames)
    return False


def read_frame(path: Path, mark: Mark) -> Image.Image:
    """The picture of one frame."""
    with Video(path) as video:
        if frame := next(video.frames(mark), None):
            return video.picture(frame, as_played=mark.as_played)[0]
    raise UnreadableVideo(f"The video {path} no longer has a frame {mark.frame}.")
