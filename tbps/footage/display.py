"""Turns a decoded frame into the picture that a player shows, with FFmpeg's filters."""

import math
import threading
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np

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
