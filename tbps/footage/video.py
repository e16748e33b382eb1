"""Decodes a video into frames with their true times, as a player shows them, and finds any such frame again."""

import io
import math
import re
import threading
import zlib
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from difflib import get_close_matches
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from PIL import Image

from tbps.footage.tracks import FrameRef
from tbps.utils import UnreadableVideo, first_line, limits, require

if TYPE_CHECKING:
    from av import VideoFrame
    from av.filter import Graph

SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".3gp", ".avi", ".mkv", ".webm", ".ts", ".mts", ".m2ts", ".mpg", ".mpeg", ".wmv"),
    *(".asf", ".flv", ".dav", ".h264", ".264", ".h265", ".265", ".hevc", ".mjpeg", ".mjpg", ".m4s", ".cmfv"),
)
# FFmpeg also opens playlists, which could name other files or hosts.
FORMATS = "mov,avi,matroska,mpegts,mpeg,mpegvideo,asf,flv,dhav,h264,hevc,m4v,mjpeg,mpjpeg,jpeg_pipe"
BROADCAST_FORMATS = ("mpegts", "mpeg")  # their timestamps may jump, and their length is only an estimate
RAW_FORMATS = ("h264", "hevc", "m4v", "mjpeg", "mpjpeg", "jpeg_pipe")  # their frames have no timestamps
FRAGMENT_BOXES = (b"styp", b"sidx", b"moof", b"emsg", b"prft")  # an MP4 that begins with one needs its init segment
LONGEST_GAP = 10  # seconds. In those formats, FFmpeg plays on across a longer one as if it were not there
LOOK_AHEAD = 16  # frames, to tell a few stray timestamps from a jump that lasts
SEEK_MARGINS = (0, 3, 30)  # seconds. In some formats a seek lands after the key frame that is needed
HDR_CURVES = (16, 18)  # FFmpeg's numbers for PQ and HLG
WIDE_PRIMARIES = (9, 11, 12)  # BT.2020 and the two kinds of P3
WIDEST_PIXEL = 4.0
# With more, a process that is forked later, such as a loader's worker, hangs when it frees FFmpeg's threads.
THREADS = 1

Filters = tuple[tuple[str, str], ...]  # FFmpeg's, each with its arguments

_filtering = threading.Lock()  # a graph of filters takes one frame at a time


class TimedFrame(NamedTuple):
    """A decoded frame with its number and time. It has not been converted yet, since most are passed over."""

    number: int
    time: float
    decoded: "VideoFrame"


class Video(ExitStack):
    """An open video file, to use in a `with` block."""

    _container: Any  # PyAV's. Its annotations allow None in too many places where an open file has a value
    _stream: Any

    def __init__(self, path: Path) -> None:
        require("Reading videos", "av")
        super().__init__()
        self.path = path
        self.length = 0.0  # in seconds, of what `frames` has given so far
        self._filters: Filters | None = None  # the first frame that is converted decides them
        self._stream_ends: dict[int, float] = {}  # how far each stream's timestamps have come
        self._open()

        container = self._container
        stream = self._stream
        self._format: str = container.format.name
        self._start: float = (container.start_time or 0) / 1e6
        # FFmpeg shortens the duration of a truncated AVI file, but not its count of frames.
        ticks = stream.frames if self._format == "avi" and stream.frames else stream.duration
        if ticks and "mp4" in self._format and not stream.frames:  # fragments state their end, and not their length
            ticks = max(0, ticks - (stream.start_time or 0))
        self._stream_duration = float(ticks * stream.time_base) if ticks else None
        self.duration: float | None = self._stream_duration or (container.duration or 0) / 1e6 or None  # as it claims
        self.step = 1 / float(stream.guessed_rate or stream.average_rate or 25)  # the usual time between two frames
        self.is_rate_guessed = self._format in RAW_FORMATS and not stream.codec_context.framerate
        tags = {} if self._is_fragment else stream.metadata | container.metadata  # those tell of the whole recording
        self.tags: dict[str, str] = {key.lower(): text for key, text in tags.items()}
        # Dahua's timestamps are the camera's clock, in seconds since 1970 as if its zone were UTC.
        self.frame_clock = self._start if self._format == "dhav" else None

    def frames(self, start: FrameRef | None = None) -> Iterator[TimedFrame]:
        """Gives every frame, or those from `start` on."""
        if self.length:
            self._open()
        found = self._frames_from(start) if start else None
        for frame in found or self._all_frames():
            self.length = frame.time + (float((frame.decoded.duration or 0) * self._stream.time_base) or self.step)
            if not start or frame.number >= start.frame:
                yield frame

    def picture(self, frame: TimedFrame, *, as_played: bool = True) -> tuple[Image.Image, FrameRef]:
        """Converts a frame to the picture that a player shows, or else only turns it upright."""
        filters = self._player_filters(frame) if as_played else _turning_filters(frame.decoded)
        if frame.decoded.interlaced_frame:  # one field is enough, and needs no neighbouring frame after a seek
            filters = (("field", "top"), ("scale", f"iw:{frame.decoded.height}:threads={THREADS}"), *filters)
        pixels = self._pixels(frame.decoded)
        image = Image.fromarray(self._pixels(frame.decoded, filters) if filters else pixels)
        return image, FrameRef(frame.number, frame.time, frame.decoded.pts, _checksum(pixels), as_played)

    def frame_before(self, ref: FrameRef, time: float) -> FrameRef | None:
        """Finds the last frame at or before `time`, by counting back from the later `ref`. None if no seek finds it."""
        if ref.timestamp is None:
            return None
        time_base = self._stream.time_base
        wanted = ref.timestamp - round((ref.time - time) / time_base)
        for frames in self._seeks(wanted):
            found = None
            later: list[int] = []  # the timestamps from there up to `ref`
            for decoded in frames:
                if decoded.pts is None or decoded.pts > ref.timestamp:
                    break
                if decoded.pts <= wanted:
                    found = decoded
                    own_time = round(ref.time - float((ref.timestamp - decoded.pts) * time_base), 6)
                else:
                    later.append(decoded.pts)
            is_bridged = later[-1:] == [ref.timestamp] and len(later) <= ref.frame
            # `frames` may leave a longer gap out of its times, so counting back across one would miss.
            if found and is_bridged and np.diff([found.pts, *later]).max() <= LONGEST_GAP / time_base:
                return FrameRef(ref.frame - len(later), own_time, found.pts, _checksum(self._pixels(found)))
        return None

    def is_only_turned(self) -> bool:
        """Whether a player does nothing to its frames but turn them upright."""
        first = next(self.frames())
        return self._player_filters(first) == _turning_filters(first.decoded)

    def damage(self) -> str:
        """Says why some of the file was not read, once `frames` has come to its end. It is "" if all was."""
        from av.stream import Disposition

        reasons = []
        if self._fatal_error:
            reasons.append(f"it cannot be read past {timecode(self.length)} ({self._fatal_error})")
        elif self.duration and self._is_shorter_than(self.duration):
            reasons.append(f"it ends at {timecode(self.length)}, but claims a length of {timecode(self.duration)}")
        if self._bad_packets:
            reasons.append(f"{self._bad_packets:,} of its frames cannot be decoded")
        streams = [one for one in self._container.streams.video if Disposition.attached_pic not in one.disposition]
        if len(streams) > 1:
            reasons.append(
                f"it has {len(streams)} video streams, and only stream {self._stream.index} was read. "
                "Copy each of the others into a file of its own"
            )
        return "; ".join(reasons)

    def _is_shorter_than(self, claimed: float) -> bool:
        if self._stream_duration:
            start = float((self._stream.start_time or 0) * self._stream.time_base)
            reached = self._stream_ends.get(self._stream.index, 0) - start
        else:  # the length of a whole file may be that of its sound, so every stream counts
            reached = max(self._stream_ends.values(), default=0)
        slack = 1 + 2 * self.step + (0.1 * claimed if self._format in BROADCAST_FORMATS else 0)
        return claimed - max(reached, self.length) > slack

    def _open(self) -> None:
        """Opens the file at its start, which is the one place that every format can return to."""
        import av

        self.close()
        self._bad_packets = 0
        self._fatal_error = ""  # why the rest of the file cannot be read
        try:
            file = self.enter_context(self.path.open("rb"))
            self._is_fragment = file.peek(8)[4:8] in FRAGMENT_BOXES
            whole = io.BytesIO(self._init_segment() + file.read()) if self._is_fragment else file
            self._container = self.enter_context(av.open(whole, "r", container_options={"format_whitelist": FORMATS}))
        except (OSError, av.FFmpegError) as error:
            raise self._unreadable(_reason(error)) from None
        self._stream = self._container.streams.best("video")
        if self._stream is None or (decoder := self._stream.codec_context) is None:
            raise self._unreadable("it holds no video that can be decoded")
        if decoder.width * decoder.height > limits.IMAGE_PIXELS:
            raise self._unreadable(f"its frames exceed the limit of {limits.IMAGE_PIXELS:,} pixels")
        decoder.thread_count = THREADS

    def _init_segment(self) -> bytes:
        """Reads the header of a fragment. Where a folder holds several streams, it is the one with the closest name."""
        names = [path.name for path in self.path.parent.glob("*[iI][nN][iI][tT]*") if is_init_segment(path)]
        if closest := get_close_matches(re.sub(r"\d+$", "", self.path.stem), names, n=1, cutoff=0):
            return self.path.with_name(closest[0]).read_bytes()
        raise self._unreadable("it is a fragment of an MP4, and no init segment, such as init.mp4, lies beside it")

    def _unreadable(self, reason: str) -> UnreadableVideo:
        self.close()
        return UnreadableVideo(f"Cannot read the video {self.path}: {reason}. Replace the file, or leave it out.")

    def _decode(self) -> Iterator["VideoFrame"]:
        """Decodes from the present place on. A damaged packet costs only its own frames."""
        import av

        bytes_read = 0
        try:
            for packet in self._container.demux():
                bytes_read = (packet.pos or bytes_read) + packet.size
                index = packet.stream.index
                if (stamp := packet.dts if packet.pts is None else packet.pts) is not None:
                    end = float((stamp + (packet.duration or 0)) * packet.time_base)
                    self._stream_ends[index] = max(end, self._stream_ends.get(index, end))
                try:
                    yield from packet.decode() if index == self._stream.index else ()
                except av.FFmpegError:
                    self._bad_packets += 1
        except (OSError, av.FFmpegError) as error:
            # Multipart MJPEG ends with a boundary, which FFmpeg takes for the start of a damaged frame.
            if self._format != "mpjpeg" or self._container.size - bytes_read > 200:
                self._fatal_error = _reason(error)

    def _seeks(self, timestamp: int) -> Iterator[Iterator["VideoFrame"]]:
        """Decodes from ever earlier key frames before a timestamp. After the last, the file is back at its start."""
        import av

        for margin in SEEK_MARGINS:
            with suppress(av.FFmpegError):
                self._container.seek(timestamp - round(margin / self._stream.time_base), stream=self._stream)
                yield self._decode()
        self._open()

    def _all_frames(self) -> Iterator[TimedFrame]:
        decoded = self._decode()
        if (first := next(decoded, None)) is None:
            raise self._unreadable(self._fatal_error or "none of its frames can be decoded")
        delay = (first.time or 0) - self._start  # as when the sound begins earlier
        is_plausible = len(self._container.streams) > 1 and 0 < delay < (self.duration or 0)
        return self._with_times(TimedFrame(0, round(delay, 6) if is_plausible else 0.0, first), decoded)

    def _frames_from(self, ref: FrameRef) -> Iterator[TimedFrame] | None:
        """Seeks to a frame. If no seek finds it, the frames have to be counted from the start."""
        if ref.timestamp is None:
            return None
        too_late = ref.timestamp + round(1 / self._stream.time_base)
        for decoded in self._seeks(ref.timestamp):
            for candidate in decoded:
                if candidate.pts == ref.timestamp and _checksum(self._pixels(candidate)) == ref.checksum:
                    self._bad_packets = 0  # a seek can land in the middle of a packet
                    self._fatal_error = ""
                    return self._with_times(TimedFrame(ref.frame, ref.time, candidate), decoded)
                if candidate.pts is None or candidate.pts > too_late:
                    break
        return None

    def _with_times(self, frame: TimedFrame, later: Iterator["VideoFrame"]) -> Iterator[TimedFrame]:
        """Numbers the frames from this one on. Their times always rise, whatever the file's timestamps do."""
        trusted = frame.decoded.time or 0.0  # the last timestamp that was believed, in seconds
        offset = frame.time - trusted  # from a timestamp to a time
        longest_gap = LONGEST_GAP + 2 * self.step
        ahead = deque["VideoFrame"]()
        yield frame
        while (decoded := ahead.popleft() if ahead else next(later, None)) is not None:
            time = frame.time + self.step  # unless its timestamp knows better
            stamp: float | None = decoded.time
            if stamp is not None and abs(jump := stamp - trusted) > 1:
                ahead.extend(islice(later, LOOK_AHEAD - len(ahead)))
                is_stray = _go_back(ahead, trusted, stamp) if ahead else abs(jump) > longest_gap
                if is_stray:
                    stamp = None
                elif jump < 0 or (self._format in BROADCAST_FORMATS and jump > longest_gap):
                    offset = time - stamp  # the recorder's clock started again
            if stamp is not None:
                trusted = stamp
                time = stamp + offset if round(stamp + offset, 6) > frame.time else time
            frame = TimedFrame(frame.number + 1, round(time, 6), decoded)
            yield frame

    def _player_filters(self, frame: TimedFrame) -> Filters:
        if self._filters is None:
            self._filters = _display_filters(frame.decoded, float(self._stream.sample_aspect_ratio or 1))
        return self._filters

    def _pixels(self, decoded: "VideoFrame", filters: Filters = ()) -> np.ndarray:
        """The frame's RGB pixels after these filters, [height, width, 3]."""
        import av

        # Stored checksums are of fields converted apart. PyAV mixes their colours, and FFmpeg needs even heights.
        if not filters and decoded.interlaced_frame and all(plane.height % 2 == 0 for plane in decoded.planes):
            filters = (("scale", f"interl=1:flags=bilinear:threads={THREADS}"),)
        try:
            if not filters:
                return decoded.to_ndarray(format="rgb24", threads=THREADS)
            # The colours are part of the cache's key, or an untagged frame would get those of an earlier video.
            colours = f"pix_fmt={decoded.format.name}:colorspace={decoded.colorspace}:range={decoded.color_range}"
            source = f"video_size={decoded.width}x{decoded.height}:time_base=1/1:{colours}"
            with _filtering:
                graph = _filter_graph((("buffer", source), *filters, ("format", "rgb24"), ("buffersink", "")))
                graph.push(decoded)
                return graph.pull().to_ndarray()
        except av.FFmpegError as error:
            raise self._unreadable(f"its colours cannot be converted ({_reason(error)})") from None


def is_video(name: str) -> bool:
    """Whether a file of this name is taken for a video."""
    return name.lower().endswith(SUFFIXES)


def is_init_segment(path: Path) -> bool:
    """Whether this is the header that HLS and DASH write beside the fragments of an MP4. It holds no frames."""
    if "init" in path.name.lower() and path.is_file():
        with suppress(OSError), path.open("rb") as file:
            return b"mvex" in (start := file.read(2**16)) and b"mdat" not in start
    return False


def read_frame(path: Path, ref: FrameRef) -> Image.Image:
    """Reads the picture of one frame."""
    with Video(path) as video:
        if frame := next(video.frames(ref), None):
            return video.picture(frame, as_played=ref.as_played)[0]
    raise UnreadableVideo(f"The video {path} no longer has a frame {ref.frame}.")


def has_frames(path: Path, refs: Sequence[FrameRef]) -> bool:
    """Whether the video still has these frames, as a recording does that has only grown."""
    with suppress(UnreadableVideo), Video(path) as video:
        frames = ((next(video.frames(ref), None), ref) for ref in refs)
        return all(frame and video.picture(frame)[1].checksum == ref.checksum for frame, ref in frames)
    return False


def timecode(seconds: float) -> str:
    """Writes a place within a video, such as 2:05.5 or 1:02:05.0."""
    minutes, tenths = divmod(math.floor(10 * seconds + 1e-6), 600)
    return (f"{minutes // 60}:{minutes % 60:02}" if minutes >= 60 else str(minutes)) + f":{tenths / 10:04.1f}"


def damage_message(path: Path, damage: str) -> str:
    """What to tell the user of a video's `damage`."""
    return f"The video {path} was read only in part: {damage}."


def _go_back(frames: Sequence["VideoFrame"], before: float, after: float) -> bool:
    """Whether the frames that follow a jump of the timestamps go back to where it came from."""
    return any(one.time is not None and abs(one.time - before) < abs(one.time - after) for one in frames)


def _reason(error: Exception) -> str:
    return getattr(error, "strerror", None) or first_line(error)


def _checksum(pixels: np.ndarray) -> int:
    return zlib.crc32(pixels.tobytes())


def _display_filters(frame: "VideoFrame", pixel_aspect: float) -> Filters:
    """Lists what a player does to this frame: maps its colours, stretches it and turns it. Most need nothing."""
    filters: Filters = ()
    if frame.color_trc in HDR_CURVES or frame.color_primaries in WIDE_PRIMARIES:
        filters += (("scale", f"out_transfer=iec61966-2-1:out_primaries=bt709:threads={THREADS}"), ("format", "rgb24"))
    width = round(frame.width * min(max(pixel_aspect, 1 / WIDEST_PIXEL), WIDEST_PIXEL))
    if width != frame.width:
        filters += (("scale", f"{width}:ih:threads={THREADS}"),)
    if matrix := frame.side_data.get("DISPLAYMATRIX"):
        a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
        filters += _flips(a, b, c, d)
    return filters


def _turning_filters(frame: "VideoFrame") -> Filters:
    """Lists only the quarter turns that make a frame upright."""
    angle = math.radians(frame.rotation)
    return _flips(math.cos(angle), -math.sin(angle), math.sin(angle), math.cos(angle))


def _flips(a: float, b: float, c: float, d: float) -> Filters:
    """Lists the filters for a display matrix, which moves (x, y) to (a x + c y, b x + d y)."""
    is_turned = abs(b) > abs(a)
    across, down = (c, b) if is_turned else (a, d)
    steps = {("transpose", "cclock_flip"): is_turned, ("hflip", ""): across < 0, ("vflip", ""): down < 0}
    return (("format", "rgb24"), *(step for step in steps if steps[step])) if any(steps.values()) else ()


@lru_cache(maxsize=8)  # the table for HDR takes over a second to make
def _filter_graph(filters: Filters) -> "Graph":
    import av

    graph = av.filter.Graph()
    graph.threads = THREADS
    graph.link_nodes(*(graph.add(name, arguments or None) for name, arguments in filters)).configure()
    return graph
