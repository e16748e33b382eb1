"""A person detector in one ONNX file, as YOLOX and Ultralytics export them. It needs no PyTorch."""

import ast
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from tbps.footage.detection import LoadableDetector, nms
from tbps.inference.onnx import execution_provider, session_options
from tbps.settings import Settings
from tbps.utils.errors import UserError, first_line, is_out_of_memory, require

STRIDES = (8, 16, 32)
USUAL_SHAPE = (1, 3, 640, 640)  # for a file that takes any size
GREY = 114  # pads a picture, as in these models' training
THRESHOLD = 0.3
NMS_IOU = 0.45
LEAST_SCALE = 0.5  # a picture that would have to shrink more is searched in tiles


class OnnxDetector(LoadableDetector):
    """A `Detector` that runs an ONNX file. The shape of the file's output says who exported it:

    [1, cells, 5 + classes]       YOLOX: a box relative to its cell, then an objectness. Pixels are BGR, up to 255
    [1, 4 + classes, cells]       Ultralytics: a box's centre and size. Here and below, pixels are RGB, up to 1
    [1, 3 * cells, 5 + classes]   its YOLOv5: a box's centre and size, then an objectness
    [1, boxes, 6]                 its end-to-end models: a box's corners, a confidence and a class
    """

    batch_size = 1

    def __init__(self, path: Path, threshold: float | None, machine: Settings) -> None:
        require("An ONNX detector", "onnxruntime")
        import onnxruntime

        self.name = str(path.resolve())
        self.threshold = threshold or THRESHOLD
        provider = execution_provider(machine.device, machine.gpus)
        if not path.is_file():
            raise UserError(f"There is no file {path}. Check --detector.")
        try:
            self._session = onnxruntime.InferenceSession(path, session_options(), [provider])
            (self._input,) = self._session.get_inputs()
            sides = zip(self._input.shape, USUAL_SHAPE, strict=True)
            self._batch, _, height, width = (side if isinstance(side, int) and side else usual for side, usual in sides)
            self._size = (width, height)
            blank = self._run(np.full((height, width, 3), GREY))
        except Exception as error:  # ONNX Runtime's errors share no class
            if is_out_of_memory(error):
                raise MemoryError from None
            raise self._no_detector(f"it cannot be run on one picture ({first_line(error)})") from None
        self.largest_side = round(max(self._size) / LEAST_SCALE)
        self._metadata = self._session.get_modelmeta().custom_metadata_map
        # The column, the row and the stride of each cell of the feature maps, [cells, 3]
        self._cells = np.array([(x, y, one) for one in STRIDES for y, x in np.ndindex(height // one, width // one)])
        self._layout = self._layout_of(blank)
        self._classes = self.person_classes(self._labels())

    def _no_detector(self, reason: str) -> UserError:
        return UserError(
            f"{self.name} is no detector: {reason}. Give --detector an ONNX export of YOLOX or Ultralytics."
        )

    def _run(self, pixels: np.ndarray) -> np.ndarray:
        planes = pixels.transpose(2, 0, 1)[None].repeat(self._batch, 0)
        typed = planes.astype(np.float16 if "float16" in self._input.type else np.float32, order="C")
        return self._session.run(None, {self._input.name: typed})[0][0].astype(np.float32)

    def _layout_of(self, blank: np.ndarray) -> str:
        """Tells who exported the file, by its output for a blank picture."""
        rows, columns = blank.shape if blank.ndim == 2 else (0, 0)
        if rows == len(self._cells) and columns > 5:  # it may have been exported with its boxes decoded
            return "decoded yolox" if blank[:, 0].max() > self._size[0] / 2 else "yolox"
        if rows == 3 * len(self._cells) and columns > 5:
            return "yolov5"
        if columns == len(self._cells) and rows > 4:
            if (task := self._metadata.get("task") or "detect") != "detect":
                raise self._no_detector(f"it was exported for the task {task}")
            return "ultralytics"
        if columns == 6:
            return "end to end"
        raise self._no_detector(f"its output has the shape {[1, *blank.shape]}")

    def _labels(self) -> dict[int, object]:
        """Reads the classes' names. In a file that has none, a person is the first class, as in COCO."""
        try:
            names = ast.literal_eval(self._metadata.get("names", ""))
        except (ValueError, SyntaxError):
            return {0: "person"}
        return names if isinstance(names, dict) else dict(enumerate(names))

    def detect(self, pictures: Sequence[Image.Image]) -> list[np.ndarray]:
        """For each picture, an array [people, 5] of left, top, right, bottom and confidence."""
        return [self._people(picture) for picture in pictures]

    def _people(self, picture: Image.Image) -> np.ndarray:
        scale = min(np.divide(self._size, picture.size))
        fitted = (max(1, round(scale * picture.width)), max(1, round(scale * picture.height)))
        canvas = Image.new("RGB", self._size, (GREY,) * 3)
        canvas.paste(picture.resize(fitted, Image.Resampling.BILINEAR))
        pixels = np.asarray(canvas)
        rows = self._boxes(self._run(pixels[..., ::-1] if self._layout.endswith("yolox") else pixels / np.float32(255)))
        rows = nms(rows[rows[:, 4] >= self.threshold], NMS_IOU)
        rows[:, :4] /= scale
        return rows

    def _boxes(self, output: np.ndarray) -> np.ndarray:
        """Decodes the file's output into corners and a person's confidence, [boxes, 5]."""
        if self._layout == "end to end":
            return output[np.isin(output[:, 5], self._classes), :5]
        if self._layout == "ultralytics":
            output = output.T
            confidence = output[:, 4:][:, self._classes].max(1)
        else:
            confidence = output[:, 4] * output[:, 5:][:, self._classes].max(1)
        centres, sizes = np.hsplit(output[:, :4], 2)
        if self._layout == "yolox":
            places, strides = np.hsplit(self._cells, [2])
            centres = (centres + places) * strides
            sizes = np.exp(sizes) * strides
        return np.column_stack([centres - sizes / 2, centres + sizes / 2, confidence])
