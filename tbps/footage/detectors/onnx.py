"""A person detector in one ONNX file, as YOLOX and Ultralytics export them. It needs no PyTorch."""

import ast
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from tbps.footage.detection import LoadableDetector, nms
from tbps.inference.onnx import execution_provider, open_session
from tbps.settings import Settings
from tbps.utils import UserError, refusing

NANO_URL = "https://github.com/Megvii-BaseDetection/YOLOX/releases/download/0.1.1rc0/yolox_nano.onnx"
# The strides of the feature maps: the usual ones, and those of the P2, P6 and tiny models
STRIDES = ((8, 16, 32), (4, 8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32, 64), (16, 32))
USUAL_SIZE = (640, 640)  # for a file that takes any size, and states none
GREY = 114  # pads a picture, as in these models' training
FIX = "Give --detector an ONNX export of YOLOX or Ultralytics."
THRESHOLD = 0.3
NMS_IOU = 0.45
LEAST_SCALE = 0.5  # a picture that would have to shrink more is searched in tiles


class OnnxDetector(LoadableDetector):
    """A `Detector` that runs an ONNX file. The file's metadata and the shape of its output say who exported it:

    [1, cells, 5 + classes]       YOLOX: a box relative to its cell, then an objectness. Pixels are BGR, up to 255
    [1, 4 + classes, cells]       Ultralytics: a box's centre and size. Here and below, pixels are RGB, up to 1
    [1, 3 * cells, 5 + classes]   its YOLOv5: a box's centre and size, then an objectness
    [1, boxes, 6]                 its end-to-end models: a box's corners, a confidence and a class
    [1, boxes, 6 or 4 + classes]  its RT-DETR: a box's centre and size, in shares of a picture that is stretched to fit
    """

    batch_size = 1

    def __init__(self, path: Path, threshold: float | None, machine: Settings) -> None:
        self.name = str(path.resolve())
        self.threshold = threshold or THRESHOLD
        provider = execution_provider("cpu", ())
        with suppress(UserError):  # the search model may have a GPU that ONNX Runtime cannot use
            provider = execution_provider(machine.device, machine.gpus)
        if not path.is_file():
            raise UserError(f"There is no file {path}. Check --detector, or download a small one from {NANO_URL}")
        with refusing(f"{self.name} is no detector: it cannot be run on one picture", FIX):
            self._session = open_session(path, provider)
            (self._input,) = self._session.get_inputs()
            self._metadata = self._session.get_modelmeta().custom_metadata_map
            sides = zip(self._input.shape, (1, 3, *np.broadcast_to(self._stated("imgsz", USUAL_SIZE), 2)), strict=True)
            self._batch, _, height, width = (side if isinstance(side, int) and side else usual for side, usual in sides)
            self._size = (int(width), int(height))
            blank = self._run(np.full((height, width, 3), GREY))
        self.least_size = self._size
        self.largest_side = round(max(self._size) / LEAST_SCALE)
        names = self._stated("names", ["person"])  # where there are none, a person is the first class, as in COCO
        self._classes = self.person_classes(names if isinstance(names, dict) else dict(enumerate(names)))
        self._layout = self._layout_of(blank, *self._size)

    def _stated(self, key: str, default: object) -> Any:
        """Reads a value of the metadata, which Ultralytics writes as Python does."""
        with suppress(ValueError, SyntaxError):
            return ast.literal_eval(self._metadata.get(key, ""))
        return default

    def _run(self, pixels: np.ndarray) -> np.ndarray:
        planes = pixels.transpose(2, 0, 1)[None].repeat(self._batch, 0)
        typed = planes.astype(np.float16 if "float16" in self._input.type else np.float32, order="C")
        return self._session.run(None, {self._input.name: typed})[0][0].astype(np.float32)

    def _layout_of(self, blank: np.ndarray, width: int, height: int) -> str:
        """Tells who exported the file, by its metadata and its output for a blank picture."""
        if (task := self._metadata.get("task") or "detect") != "detect":
            raise UserError(f"{self.name} is no detector: it was exported for the task {task}. {FIX}")
        rows, columns = blank.shape if blank.ndim == 2 else (0, 0)
        maker = self._metadata.get("head") or self._metadata.get("description", "")
        if "rtdetr" in maker.lower().replace("-", "") and columns > 4:  # older exports give a score for each class
            return "end to end rtdetr" if columns == 6 and not (blank[:, 5] % 1).any() else "rtdetr"
        for strides in STRIDES:
            # The column, the row and the stride of each cell of the feature maps, [cells, 3]
            self._cells = np.array([(x, y, one) for one in strides for y, x in np.ndindex(height // one, width // one)])
            if rows == len(self._cells) and columns > 5:  # it may have been exported with its boxes decoded
                return "decoded yolox" if blank[:, 0].max() > width / 2 else "yolox"
            if rows == 3 * len(self._cells) and columns > 5:
                return "yolov5"
            if columns == len(self._cells) and rows > 4:
                return "ultralytics"
        if columns == 6 and not 0 < blank[:, :4].max(initial=0) < 2:  # such small numbers are no pixels
            return "end to end"
        raise UserError(
            f"{self.name} is no detector: its output has the shape {[1, *blank.shape]}, "
            f"and a layout that is not known. {FIX}"
        )

    def detect(self, pictures: Sequence[Image.Image]) -> list[np.ndarray]:
        """For each picture, an array [people, 5] of left, top, right, bottom and confidence."""
        return [self._people(picture) for picture in pictures]

    def _people(self, picture: Image.Image) -> np.ndarray:
        scales = np.divide(self._size, picture.size)  # across and down
        if not self._layout.endswith("rtdetr"):
            scales[:] = scales.min()
        fitted = (max(1, round(scales[0] * picture.width)), max(1, round(scales[1] * picture.height)))
        canvas = Image.new("RGB", self._size, (GREY,) * 3)
        canvas.paste(picture.resize(fitted, Image.Resampling.BILINEAR))
        pixels = np.asarray(canvas)
        rows = self._boxes(self._run(pixels[..., ::-1] if self._layout.endswith("yolox") else pixels / np.float32(255)))
        rows = nms(rows[rows[:, 4] >= self.threshold], NMS_IOU)
        rows[:, :4] /= np.tile(scales, 2)
        return rows

    def _boxes(self, output: np.ndarray) -> np.ndarray:
        """Decodes the file's output into corners and a person's confidence, [boxes, 5]."""
        if self._layout == "end to end":
            return output[np.isin(output[:, 5], self._classes), :5]
        output = output.T if self._layout == "ultralytics" else output
        if self._layout == "end to end rtdetr":
            confidence = output[:, 4] * np.isin(output[:, 5], self._classes)
        elif self._layout in ("ultralytics", "rtdetr"):
            confidence = output[:, 4:][:, self._classes].max(1)
        else:
            confidence = output[:, 4] * output[:, 5:][:, self._classes].max(1)
        centres, sizes = np.hsplit(output[:, :4] * (np.tile(self._size, 2) if "rtdetr" in self._layout else 1), 2)
        if self._layout == "yolox":
            places, strides = np.hsplit(self._cells, [2])
            centres = (centres + places) * strides
            sizes = np.exp(sizes) * strides
        return np.column_stack([centres - sizes / 2, centres + sizes / 2, confidence])
