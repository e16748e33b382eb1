"""Drawn figures who walk through generated videos, and detectors that need no download."""

import re
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import torch
import transformers
from PIL import Image, ImageDraw
from scipy import ndimage

from tbps import Index, forget

SIZE, FIGURE, GROUND = (320, 160), (20, 56), (128, 128, 128)
COLOURS = {"red": (220, 30, 30), "blue": (30, 30, 220), "green": (20, 200, 20), "white": (250, 250, 250)}
# Each walker's first and last second, left side at second 0, pixels a second, and top. Red and blue pass each other.
WALKERS = {"red": (0, 5, 10, 50, 10), "blue": (0, 5, 280, -50, 70), "green": (8, 11, -280, 45, 40)}
SHORT = np.arange(20) / 10  # the frames' times in a video of two seconds
IS_FIGURE = [255 * (abs(level - ground) > 50) for ground in GROUND for level in range(256)]  # for `Image.point`
ENCODED = {}  # the bytes of each video that has been written, since many tests ask for the same one


def box_of(name, seconds):
    first, last, left, speed, top = WALKERS[name]
    left = 2 * round((left + speed * seconds) / 2)
    return (left, top, left + FIGURE[0], top + FIGURE[1]) if first <= seconds <= last else None


def scene(boxes):
    image = Image.new("RGB", SIZE, GROUND)
    pen = ImageDraw.Draw(image)
    for name, (left, top, right, bottom) in boxes.items():
        pen.ellipse((left + 4, top, right - 5, top + 12), (60, 40, 20))
        pen.rectangle((left, top + 10, right - 1, top + 36), COLOURS[name])
        for leg in (left + 1, right - 9):
            pen.rectangle((leg, top + 36, leg + 7, bottom - 1), (10, 10, 10))
    return image


def scene_at(seconds, who=WALKERS):
    return scene({name: box for name in who if (box := box_of(name, seconds))})


def write_video(path, times=None, *, who=WALKERS, codec="mpeg4", turn=0, started=None, since=0, size=SIZE, **options):
    """`times` are the frames' seconds. With `turn`, the frames are stored on their side, as a phone's are.

    The video begins at the scene's second `since`.
    """
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    walks = [(name, WALKERS[name]) for name in who]
    key = repr((Path(path).suffix, times is None or list(times), walks, codec, turn, started, since, size, options))
    if key in ENCODED:
        Path(path).write_bytes(ENCODED[key])
        return Path(path)
    with av.open(str(path), "w") as container:
        container.metadata.update({"creation_time": started} if started else {})
        rate = 10 if times is None else 100
        stream = container.add_stream(codec, rate, {"g": "12", "qmax": "3", **options})
        encoder = stream.codec_context
        encoder.width, encoder.height = size[::-1] if turn % 180 else size
        encoder.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        encoder.thread_count = 1
        if turn:
            stream.set_display_rotation(turn)
        for seconds in np.arange(120) / 10 if times is None else times:
            frame = av.VideoFrame.from_image(scene_at(since + seconds, who).resize(size).rotate(-turn, expand=True))
            frame = frame.reformat(format=encoder.pix_fmt, threads=1)
            frame.pts, frame.time_base = round(seconds * rate), Fraction(1, rate)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    ENCODED[key] = Path(path).read_bytes()
    return Path(path)


def remux(source, target, *, shift=lambda number: 0, sound=0, streams=1, tags=None, **options):
    """`shift` gives the seconds by which each frame's timestamp is moved. `sound` is that many seconds of silence."""
    with av.open(str(source)) as original, av.open(str(target), "w", **options) as copy:
        copy.metadata.update(tags or {})
        videos = [copy.add_stream_from_template(original.streams.video[0]) for _ in range(streams)]
        audio = copy.add_stream("mp2", 32000, layout="mono") if sound else None
        for number in range(round(sound * 32000 / 1152)):
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 1152), np.int16), "s16", "mono")
            silence.sample_rate, silence.pts = 32000, 1152 * number
            copy.mux(audio.encode(silence))
        for number, packet in enumerate(packet for packet in original.demux(video=0) if packet.size):
            for stream in videos:
                moved, by = av.Packet(bytes(packet)), round(shift(number) / packet.time_base)
                moved.stream, moved.time_base, moved.is_keyframe = stream, packet.time_base, packet.is_keyframe
                moved.pts, moved.dts = packet.pts + by, packet.dts + round(shift(-1) / packet.time_base)
                copy.mux(moved)
    return Path(target)


def write_fragments(init, pieces, **options):
    """Cuts a video into an init segment and fragments of two seconds each, as HLS and DASH do."""
    source = write_video("whole.mp4", np.arange(20 * len(pieces)) / 10, g="20", sc_threshold="1000000000", **options)
    flags = {"movflags": "frag_keyframe+empty_moov+default_base_moof+skip_trailer"}
    content = remux(
        source, "fragmented.mp4", tags={"creation_time": "2026-01-01T00:00:00Z"}, options=flags
    ).read_bytes()
    for name, part in zip([init, *pieces], re.split(b"(?s)(?=....moof)", content), strict=True):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(part)


def everything_in(folder):
    return b"".join(file.read_bytes() for file in Path(folder).rglob("*") if file.is_file())


def vectors_of(index, matches):
    return [row.tobytes() for rows in index.store.features([m.number for m in matches]).values() for row in rows]


def colour_of(image):
    """Whose coat a crop shows."""
    coat = np.asarray(image.convert("RGB").resize((5, 5)))[2, 2].astype(int)
    return min(COLOURS, key=lambda name: np.abs(coat - COLOURS[name]).sum())


def yellow_box(image):
    """The box that has been drawn, or None."""
    pixels = np.asarray(image.convert("RGB"), int)
    rows, columns = np.nonzero((pixels[..., :2].min(2) > 170) & (pixels[..., 2] < 130))
    return (columns.min(), rows.min(), columns.max(), rows.max()) if len(rows) else None


class Blobs:
    """Takes whatever differs from the ground for a person."""

    name, threshold = "blobs", 0.5

    def __init__(self, batch_size=1, stop_after=None):
        self.batch_size, self.stop_after, self.seen = batch_size, stop_after, 0

    def detect(self, pictures):
        self.seen += len(pictures)
        if self.stop_after is not None and self.seen > self.stop_after:
            raise KeyboardInterrupt
        masks = (np.asarray(picture.point(IS_FIGURE).convert("L")) > 0 for picture in pictures)
        return [
            np.array([(x.start, y.start, x.stop, y.stop, 1) for y, x in ndimage.find_objects(ndimage.label(mask)[0])])
            for mask in masks
        ]


def write_detector(folder, labels=("cat", "Person")):
    """A real DETR with random weights, which takes each of its queries for the last class."""
    backbone = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], layer_type="basic")
    sizes = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16}
    config = transformers.DetrConfig(backbone_config=backbone, num_queries=3, id2label=dict(enumerate(labels)), **sizes)
    torch.manual_seed(0)
    model = transformers.AutoModelForObjectDetection.from_config(config)
    with torch.no_grad():
        for name, buffer in model.named_buffers():
            if "normalization" in name:
                buffer.uniform_(0.5, 1.5)
        for weight in model.bbox_predictor.parameters():
            weight.normal_(0, 0.2)
        model.class_labels_classifier.bias[len(labels) - 1] = 20
    model.save_pretrained(folder)
    transformers.DetrImageProcessor(size={"shortest_edge": 64, "longest_edge": 128}).save_pretrained(folder)
    return Path(folder)


def people():
    index = Index("index")
    return sorted(colour_of(index.picture(match)) for match in index.search("a person", 99))


def forget_red():
    index = Index("index")
    forget("index", next(m.number for m in index.search("a person", 99) if colour_of(index.picture(m)) == "red"))
