"""Detectors from ONNX files and from the hub, and large frames."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import torch
import transformers
from onnx import helper, numpy_helper
from PIL import Image

from tbps import UserError, load_detector
from tbps.footage.detection import MOTION_MARGIN, _lines_near, box_iou, find_moving_people, find_people
from tests import videos
from tests.videos import GROUND, SIZE, Blobs, scene

SIDE, CELLS = 64, 8 * 8 + 4 * 4 + 2 * 2


BOX, CELL = (20, 12, 36, 44), 3 * 8 + 3  # in the network's input, and the cell of stride 8 that its centre is in


def write_detector(path, layout, names=None):
    """It finds a cat, and one person twice. The confidence is the top left pixel's red, in its own range and order."""
    rows, is_yolox = np.zeros(({"yolov5": 3 * CELLS, "end to end": 300}.get(layout, CELLS), 7), "f"), "yolox" in layout
    rows[:, :4] = (0, 0, 0, 0) if layout == "yolox" else (60, 60, 2, 2)
    person, cat = (6, 5) if names else (5, 6)
    boxes = [(0.5, 0.5, np.log(2), np.log(4)), (-0.4, 0.5, np.log(2), np.log(4)), (0, 0, 0, 0)]
    rows[CELL : CELL + 3, :4] = boxes if layout == "yolox" else [(28, 28, 16, 32), (29, 28, 16, 32), (50, 50, 9, 9)]
    rows[CELL : CELL + 3, 4], rows[CELL + 1, person], rows[CELL + 2, cat] = 1, 0.5, 1
    varying = np.zeros_like(rows)
    varying[CELL, person] = 1 / 255 if is_yolox else 1
    if layout == "ultralytics":
        rows, varying = (np.delete(table, 4, 1).T for table in (rows, varying))
    elif layout == "end to end":
        rows = np.array([(*BOX, 0, person - 5), (1, 1, 9, 30, 1, cat - 5)], "f")
        varying = np.array([(0, 0, 0, 0, 1, 0), (0,) * 6], "f")
    constants = {"rows": rows[None], "varying": varying, "red": np.array([[0, 2 * is_yolox, 0, 0]])}
    nodes = [("GatherND", ["images", "red"], "level"), ("Mul", ["level", "varying"], "x"), ("Add", ["x", "rows"], "y")]
    return write_graph(path, nodes, constants, names)


def write_graph(path, nodes, constants, names=None, sides=(SIDE, SIDE), **metadata):
    graph = helper.make_graph(
        [helper.make_node(kind, inputs, [output]) for kind, inputs, output in nodes],
        "detector",
        [helper.make_tensor_value_info("images", onnx.TensorProto.FLOAT, [1, 3, *sides])],
        [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None)],
        [numpy_helper.from_array(np.ascontiguousarray(value), name) for name, value in constants.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    helper.set_model_props(model, metadata | ({"names": str(names)} if names else {}))
    onnx.save(model, path)
    return path


@pytest.mark.parametrize("names", [None, {0: "cat", 1: "Person"}])
@pytest.mark.parametrize("layout", ["yolox", "decoded yolox", "ultralytics", "yolov5", "end to end"])
def test_each_kind_of_export_gives_the_box_in_the_pictures_own_pixels(layout, names):
    detector = load_detector(write_detector("people.ONNX", layout, names))
    (found,) = detector.detect([Image.new("RGB", (128, 96), (204, 0, 51))])
    np.testing.assert_allclose(found, [[*(2 * side for side in BOX), 0.8]], atol=1e-4)


def write_constant(path, rows, **options):
    return write_graph(path, [("Identity", ["rows"], "y")], {"rows": np.array([rows], "f")}, **options)


@pytest.mark.parametrize(
    ("endings", "metadata"),
    [
        ([(0.8, 1), (0.9, 0)], {"head": "RTDETRDecoder"}),
        ([(0.1, 0.8), (0.9, 0.1)], {"description": "Ultralytics rtdetr-l model"}),
        ([(0.1, 0.8, 0), (0.9, 0.1, 0)], {"description": "Ultralytics RT-DETR-x model"}),
    ],
)
def test_rt_detrs_boxes_are_shares_of_the_stretched_picture(endings, metadata):
    rows = [(0.5, 0.75, 0.25, 0.5, *endings[0]), (0.1, 0.1, 0.1, 0.1, *endings[1])]
    detector = load_detector(write_constant("a.onnx", rows, names={0: "cat", 1: "person"}, **metadata))
    np.testing.assert_allclose(detector.detect([Image.new("RGB", (128, 96))])[0], [[48, 48, 80, 96, 0.8]], atol=1e-4)


@pytest.mark.parametrize("strides", [(8, 16, 32), (4, 8, 16, 32), (8, 16, 32, 64)])
@pytest.mark.parametrize("anchors", [1, 3])
def test_a_dynamic_export_runs_at_its_stated_size_with_any_strides(strides, anchors):
    rows = np.zeros((anchors * sum(128 * 256 // stride**2 for stride in strides), 6))
    rows[0] = (28, 28, 16, 32, 1, 1)
    file = write_constant("a.onnx", rows if anchors == 3 else rows.T, sides=("height", "width"), imgsz="[128, 256]")
    assert load_detector(file).detect([Image.new("RGB", (256, 128))])[0].tolist() == [[*BOX, 1]]


@pytest.mark.parametrize("device", ["cuda", "cuda:1", "mps"])
def test_an_onnx_detector_leaves_the_gpu_to_the_search_model(device):
    detector = load_detector(write_detector("a.onnx", "yolox"), device=device)
    assert len(detector.detect([Image.new("RGB", (64, 64), "red")])[0]) == 1


def test_a_file_that_is_no_detector_is_refused_before_anything_is_made(refused, data):
    Path("text.onnx").write_text("hello")
    Path("yolo.pt").write_bytes(b"PK\x03\x04\xff")
    files = {
        "text.onnx": "is no detector: it cannot be run",
        write_graph("other.onnx", [("Relu", ["images"], "y")], {}): "its output has the shape [1, 3, 64, 64]",
        write_detector("pets.onnx", "ultralytics", {0: "cat", 1: "dog"}): "has no class named person",
        "yolo.pt": "not an ONNX one",
        write_constant("shares.onnx", [(0.5, 0.5, 0.1, 0.1, 0.9, 0)]): "a layout that is not known",
        write_constant("pose.onnx", [(9, 9, 20, 40, 0.9, 0)], task="pose"): "for the task pose",
        "gone.onnx": "download a small one from https://",
    }
    for file, cause in files.items():
        assert cause in refused("index", data / "imgs", detect=True, detector=file, backbone="x/y", out="index")
    assert not Path("index").exists()


class NearSighted(Blobs):
    """It misses whoever is smaller than a tenth of the picture."""

    largest_side = 400

    def detect(self, pictures):
        (picture,), (rows,) = pictures, super().detect(pictures)
        return [[row for row in rows if row[3] - row[1] > max(picture.size) / 10]]


def test_small_people_in_a_large_frame_are_found_once_wherever_they_stand():
    frame, figure = Image.new("RGB", (1100, 700), GROUND), scene({"red": (0, 0, 20, 56)}).crop((0, 0, 20, 56))
    places = [(left, top) for left in range(0, 900, 37) for top in range(left % 60, 640, 131)]
    for place in places:
        frame.paste(figure, place)
    frame.paste(figure.resize((150, 500)), (940, 100))
    expected = np.array([(left, top, left + 20, top + 56) for left, top in places] + [(940, 100, 1090, 600)])
    assert len(NearSighted().detect([frame])[0]) == 1
    (found,) = find_people(NearSighted(), [frame])
    assert len(found) == len(expected) and (box_iou(expected, found).max(1) > 0.9).all()


def test_a_hub_detector_finds_what_transformers_finds():
    detector = load_detector(folder := videos.write_detector("detr"), precision="fp32")
    assert not any("FrozenBatchNorm" in type(module).__name__ for module in detector.model.modules())
    pictures = [scene({"red": (40, 20, 60, 76)}), Image.effect_noise(SIZE, 90).convert("RGB").resize((200, 160))]
    model, processor = transformers.AutoModelForObjectDetection, transformers.AutoImageProcessor.from_pretrained(folder)
    for picture, found in zip(pictures, detector.detect(pictures), strict=True):
        with torch.no_grad():
            outputs = model.from_pretrained(folder)(**processor(picture, return_tensors="pt"))
        boxes = processor.post_process_object_detection(outputs, 0.9, [picture.size[::-1]])[0]["boxes"].numpy()
        assert len(found) and all(np.abs(boxes - row[:4]).max(1).min() < 0.01 for row in found)


def test_a_part_of_a_frame_is_enlarged_only_as_much_as_the_frame():
    folder = videos.write_detector("detr")
    transformers.DetrImageProcessor(size={"shortest_edge": 800, "longest_edge": 1333}).save_pretrained(folder)
    detector, shapes = load_detector(folder), []
    detector.model.model.input_projection.register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape))
    for width, height in ((768, 576), (640, 360)):
        moving = np.zeros((height, width), bool)
        find_moving_people(detector, Image.new("RGB", (width, height)), moving, [(10, 10, 30, 60)])
    assert [(8 * shape[3], 8 * shape[2]) for shape in shapes] == [(480, 320), (640, 432)]


def test_the_lines_that_the_detector_gets_are_those_nearest_to_the_motion():
    for seed in range(20):
        marked = np.random.default_rng(seed).random(700) < 0.005
        marked[seed * 35] = True
        distances = np.abs(np.arange(700)[:, None] - np.flatnonzero(marked)).min(1)
        is_taken = np.isin(np.arange(700), _lines_near(marked, 64))
        assert is_taken[distances <= MOTION_MARGIN].all() and is_taken.sum() % 32 == 0
        assert distances[is_taken].max() <= distances[~is_taken].min()


def test_the_boxes_of_a_detector_that_pads_are_shares_of_the_padded_picture():
    folder, square = videos.write_detector("detr"), {"height": 128, "width": 128}
    size = {"max_height": 128, "max_width": 128}
    transformers.DetrImageProcessor(size=size, do_pad=True, pad_size=square).save_pretrained(folder)
    detector = load_detector(folder)
    detector.model = lambda **_: SimpleNamespace(
        logits=torch.tensor([[[0.0, 20, 0]]]), pred_boxes=torch.tensor([[[0.5, 0.25, 0.25, 0.25]]])
    )
    assert detector.detect([scene({})])[0][0, :4] == pytest.approx([120, 40, 200, 120], abs=0.5)


def test_a_detector_with_two_stages_opens():
    backbone = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], layer_type="basic")
    sizes = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16}
    stages = {"two_stage": True, "with_box_refine": True, "num_feature_levels": 1, "id2label": {0: "person"}}
    config = transformers.DeformableDetrConfig(backbone_config=backbone, **sizes, **stages)
    transformers.AutoModelForObjectDetection.from_config(config).save_pretrained("two")
    transformers.DeformableDetrImageProcessor(size={"shortest_edge": 160, "longest_edge": 320}).save_pretrained("two")
    assert load_detector("two").detect([scene({})])[0].shape[1] == 5


def test_a_model_that_finds_no_people_is_refused(models):
    for folder, message in (
        (videos.write_detector("pets", ("cat", "dog")), "no class named"),
        (models / "bert", "--detector"),
    ):
        with pytest.raises(UserError, match=message):
            load_detector(folder)
