"""Decodes a video into upright frames with their true times, and finds any such frame again."""

import zlib
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple, Self

from PIL import Image

from tbps import limits
from tbps.errors import UnreadableVideo, UserError, first_line
from tbps.footage.times import clock, recorded_time

SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".3gp", ".avi", ".mkv", ".webm", ".ts", ".mts", ".m2ts", ".mpg", ".mpeg", ".wmv"),
    *(".asf", ".flv", ".dav", ".h264", ".264", ".h265", ".265", ".hevc", ".mjpeg", ".mjpg"),
)
# FFmpeg also opens playlists, which could name other files or hosts.
FORMATS = "mov,avi,matroska,mpegts,mpeg,mpegvideo,asf,flv,dhav,h264,hevc,m4v,mjpeg,jpeg_pipe"
# With more, a process that is forked later, such as a loader's worker, hangs when it frees FFmpeg's threads.
THREADS = 1
SEEK_MARGINS = (0, 3, 30)  # seconds. In some formats a seek lands after the key frame that is needed


class Mark(NamedTuple):
    """Where a frame is in its video."""

    frame: int  # counted from 0, as decoded
    time: float  # seconds since the first frame
    timestamp: int | None  # the file's own, for seeking
    checksum: int  # of its pixels, which proves that a seek has found it


class Frame(NamedTuple):
    """A decoded frame that has not been converted yet, since most are passed over."""

    number: int
    time: float
    decoded: Any

    def picture(self) -> tuple[Image.Image, Mark]:
        """The frame as a player shows it, and its mark."""
        pixels = self.decoded.to_ndarray(format="rgb24", threads=THREADS)
        image = Image.fromarray(pixels)
        if turns := round(self.decoded.rotation / 90) % 4:
            image = image.rotate(90 * turns, expand=True)
        return image, Mark(self.number, self.time, self.decoded.pts, zlib.crc32(pixels.tobytes()))


def is_video(name: str) -> bool:
    """Whether a file of this name is taken for a video."""
    return name.lower().endswith(SUFFIXES)


def damage_message(path: Path, damage: str) -> str:
    """What to tell the user of a video's `damage`."""
    return f"The video {path} is damaged: {damage}. The rest of it was read."


def require_pyav() -> None:
    """Refuses to go on if videos cannot be read."""
    if not find_spec("av"):
        raise UserError('Reading videos needs an optional extra. In the clone, run: pip install ".[footage]"')


class Video:
    """An open video file, to use in a `with` block."""

    _container: Any
    _stream: Any

    def __init__(self, path: Path) -> None:
        require_pyav()
        self.path, self._opened = path, ExitStack()
        self._bad_packets, self._failure, self._last_time = 0, "", -1.0
        self._open()
        container, stream = self._container, self._stream
        self.step = 1 / float(stream.guessed_rate or stream.average_rate or 25)  # the usual time between two frames
        # In seconds, as the file claims. The whole file's length may be that of a longer sound track.
        self.duration: float | None = float(stream.duration * stream.time_base) if stream.duration else None
        if not self.duration and container.duration and len(container.streams) == 1:
            self.duration = container.duration / 1e6
        if container.format.name == "avi" and stream.frames:  # FFmpeg shortens the duration of a truncated one
            self.duration = float(stream.frames * stream.time_base)
        tags = {name.lower(): value for name, value in (stream.metadata | container.metadata).items()}
        self.started = recorded_time(tags.get("creation_time", ""))

    def _open(self) -> None:
        import av

        self._opened.close()
        try:
            file, options = self._opened.enter_context(self.path.open("rb")), {"format_whitelist": FORMATS}
            container = av.open(file, "r", container_options=options, metadata_errors="replace")
            self._container = self._opened.enter_context(container)
        except (OSError, av.FFmpegError) as error:
            raise self._unreadable(getattr(error, "strerror", None) or first_line(error)) from None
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

    def _decoded(self) -> Iterator[Any]:
        """The frames from the present place on. A damaged packet costs only its own frames."""
        import av

        try:
            for packet in self._container.demux(self._stream):
                try:
                    yield from packet.decode()
                except av.FFmpegError:
                    self._bad_packets += 1
        except (OSError, av.FFmpegError) as error:
            self._failure = getattr(error, "strerror", None) or first_line(error)

    def _timed(self, decoded: Iterator[Any], first: Frame) -> Iterator[Frame]:
        """Numbers the frames after `first`. Their times always rise, whatever the file's timestamps do."""
        frame, offset = first, first.time - (first.decoded.time or 0)
        yield frame
        for following in decoded:
            time = frame.time + self.step if following.time is None else round(following.time + offset, 6)
            if time < frame.time - 1:  # the recorder's clock started again
                offset += frame.time + self.step - time
            frame = Frame(frame.number + 1, round(time if time > frame.time else frame.time + self.step, 6), following)
            yield frame

    def frames(self, start: Mark | None = None) -> Iterator[Frame]:
        """Every frame, or those from `start` on. Call it once."""
        found = self._seek(start) if start and start.frame else None
        if not found:
            decoded = self._decoded()
            if (first := next(decoded, None)) is None:
                raise self._unreadable(self._failure or "none of its frames can be decoded")
            found = self._timed(decoded, Frame(0, 0.0, first))
        for frame in found:
            self._last_time = frame.time + float((frame.decoded.duration or 0) * self._stream.time_base)
            if not start or frame.number >= start.frame:
                yield frame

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
                    frame = Frame(mark.frame, mark.time, candidate)
                    if candidate.pts == mark.timestamp and frame.picture()[1] == mark:
                        self._bad_packets, self._failure = 0, ""  # a seek can land in the middle of a packet
                        return self._timed(decoded, frame)
                    if candidate.pts is None or candidate.pts > mark.timestamp + second:
                        break
        self._bad_packets, self._failure = 0, ""
        self._open()
        return None

    def damage(self) -> str:
        """What is wrong with the file, once `frames` has come to its end. "" if nothing is."""
        if self._failure:
            return f"it cannot be read past {clock(self._last_time)} ({self._failure})"
        if self.duration and self.duration - self._last_time > 2 * self.step + max(1, 0.1 * self.duration):
            return f"it ends at {clock(self._last_time)}, but claims a length of {clock(self.duration)}"
        return f"{self._bad_packets:,} of its frames cannot be decoded" if self._bad_packets else ""


def read_frame(path: Path, mark: Mark) -> Image.Image:
    """The picture of one frame."""
    with Video(path) as video:
        if frame := next(video.frames(mark), None):
            return frame.picture()[0]
    raise UnreadableVideo(f"The video {path} no longer has a frame {mark.frame}.")
