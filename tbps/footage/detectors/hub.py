"""A person detector from the hub: any model that transformers opens for object detection."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from tbps.footage.detection import FRAME_SIZE, LoadableDetector, nms
from tbps.models.kernels import packed_linear
from tbps.models.pretrained import load_with_processor
from tbps.settings import Settings
from tbps.utils.devices import autocast, choose_devices, compute_dtype, send

SOFTMAX_THRESHOLDS = {"detr": 0.9, "yolos": 0.9}  # these are sure of nearly everything. Sigmoids are more modest
SIGMOID_THRESHOLD = 0.5
NMS_IOU = 0.7
LEAST_SCALE = 0.6  # a small frame is enlarged to this share of the size that the detector was trained at
GPU_BATCH = 8
# Which convolution feeds each norm, by their names within a block of timm's or transformers' backbones
CONVOLUTIONS = {"bn1": "conv1", "bn2": "conv2", "bn3": "conv3", "1": "0", "normalization": "convolution"}


class HubDetector(LoadableDetector):
    """A `Detector` that runs a model of transformers."""

    largest_side = 2048  # a larger picture is searched in tiles
    least_size = (480, 320)  # in a smaller picture, DETR's boxes lose their precision

    @torch.no_grad()
    def __init__(self, name: str, threshold: float | None, machine: Settings) -> None:
        self.name = str(Path(name).resolve()) if Path(name).is_dir() else name
        self.device = choose_devices(machine.device, machine.gpus)[0]
        self.precision = machine.precision
        self.batch_size = GPU_BATCH if self.device.type == "cuda" else 1
        fix = 'Give --detector the hub id or folder of an object detector. Some need `pip install ".[footage]"`.'
        self.processor, self.model = load_with_processor(
            name, "AutoImageProcessor", "AutoModelForObjectDetection", torch.float32, fix
        )
        self.classes = self.person_classes(self.model.config.id2label)
        self.threshold = threshold or SOFTMAX_THRESHOLDS.get(self.model.config.model_type, SIGMOID_THRESHOLD)
        _fold_frozen_norms(self.model.eval())
        self.model.to(self.device, memory_format=torch.channels_last)
        for layer in self.model.modules():  # autocast would convert these weights again for every frame
            if type(layer) in (nn.Conv2d, nn.Linear):
                layer.to(compute_dtype(self.precision, self.device))
            if type(layer) is nn.Linear:
                layer.forward = packed_linear(layer.weight, layer.bias)  # type: ignore[method-assign, assignment]

    def _inputs(self, pictures: list[Image.Image], **options: object) -> dict[str, Tensor]:
        """Prepares pictures. A model that takes any size gets their own, since enlarging shows nothing new."""
        size = self.processor.size
        if size.shortest_edge and size.longest_edge:
            zoom = max(1, LEAST_SCALE * size.shortest_edge / min(pictures[0].info.get(FRAME_SIZE, pictures[0].size)))
            side = min(size.shortest_edge, round(zoom * min(pictures[0].size)))
            options["size"] = {"shortest_edge": side, "longest_edge": size.longest_edge}
        return dict(self.processor(pictures, return_tensors="pt", **options))

    @torch.no_grad()
    def detect(self, pictures: Sequence[Image.Image]) -> list[np.ndarray]:
        """For each picture, an array [people, 5] of left, top, right, bottom and confidence."""
        if len({picture.size for picture in pictures}) > 1:  # padding would change what is found
            return [rows for picture in pictures for rows in self.detect([picture])]
        inputs = {name: send(tensor, self.device) for name, tensor in self._inputs(list(pictures)).items()}
        inputs["pixel_values"] = inputs["pixel_values"].contiguous(memory_format=torch.channels_last)
        with autocast(self.precision, self.device):
            outputs = self.model(**inputs)
        outputs.logits = outputs.logits.float().cpu()
        outputs.pred_boxes = outputs.pred_boxes.float().cpu()
        # Boxes are shares of the network's input, and so of any padding too.
        size = np.array(pictures[0].size[::-1], float)
        if getattr(self.processor, "pad_size", None):
            unpadded = self._inputs([pictures[0]], do_pad=False)["pixel_values"]
            size *= np.divide(inputs["pixel_values"].shape[2:], unpadded.shape[2:])
        sizes = [size.tolist()] * len(pictures)
        found = []
        for one in self.processor.post_process_object_detection(outputs, threshold=self.threshold, target_sizes=sizes):
            rows = torch.cat([one["boxes"], one["scores"][:, None]], dim=1)
            found.append(nms(rows.numpy()[np.isin(one["labels"], self.classes)], NMS_IOU))
        return found


def _fold_frozen_norms(model: nn.Module) -> None:
    """Folds each frozen BatchNorm into the convolution before it, which spares two passes over every feature map."""
    for name, norm in list(model.named_modules()):
        block, _, own_name = name.rpartition(".")
        convolution = getattr(model.get_submodule(block), CONVOLUTIONS.get(own_name, ""), None)
        if "FrozenBatchNorm2d" in type(norm).__name__ and type(convolution) is nn.Conv2d:
            frozen = (norm.running_mean, norm.running_var, 1e-5, norm.weight, norm.bias)  # all have this epsilon
            convolution.weight, convolution.bias = nn.utils.fuse_conv_bn_weights(
                convolution.weight, convolution.bias, *frozen
            )
            model.set_submodule(name, nn.Identity())
