"""A person detector from the hub: any model that transformers opens for object detection."""

from collections.abc import Sequence
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torchvision.ops import nms

from tbps.footage.detection import LoadableDetector
from tbps.models.pretrained import quiet_transformers
from tbps.settings import Settings
from tbps.utils.devices import autocast, choose_devices, send
from tbps.utils.downloads import fetching, split_revision
from tbps.utils.errors import UserError

SOFTMAX_MODELS = ("detr", "yolos")  # these are sure of nearly everything. The others' sigmoids are more modest
SOFTMAX_THRESHOLD = 0.9
SIGMOID_THRESHOLD = 0.5
NMS_IOU = 0.7
LEAST_SCALE = 0.6  # a small frame is enlarged to this share of the size that the detector was trained at
LARGEST_SIDE = 2048  # a larger picture is searched in tiles
GPU_BATCH = 8
PROBE_SIDE = 256  # a detector with two stages needs more cells than it has queries


class HubDetector(LoadableDetector):
    """A `Detector` that runs a model of transformers."""

    largest_side = LARGEST_SIDE

    def __init__(self, name: str, threshold: float | None, machine: Settings) -> None:
        self.name = str(Path(name).resolve()) if Path(name).is_dir() else name
        self.device = choose_devices(machine.device, machine.gpus)[0]
        self.precision = machine.precision
        self.batch_size = GPU_BATCH if self.device.type == "cuda" else 1
        repository, revision = split_revision(name)
        fix = 'Give --detector the hub id or folder of an object detector. Some need `pip install ".[footage]"`.'
        with fetching(name, fix), quiet_transformers() as library:
            options = {"revision": revision, "trust_remote_code": False}
            self.processor = library.AutoImageProcessor.from_pretrained(repository, **options)
            self.model, loaded = library.AutoModelForObjectDetection.from_pretrained(
                repository, output_loading_info=True, dtype=torch.float32, use_kernels=False, **options
            )
        if missing := sorted(loaded["missing_keys"]):
            raise UserError(f"{name} has no weights for {missing[0]}, so it is not a trained detector. {fix}")
        self.classes = self.person_classes(self.model.config.id2label)
        is_softmax = self.model.config.model_type in SOFTMAX_MODELS
        self.threshold = threshold or (SOFTMAX_THRESHOLD if is_softmax else SIGMOID_THRESHOLD)
        _fold_frozen_norms(self.model.eval(), self._inputs([Image.new("RGB", (32, 32))], shortest=PROBE_SIDE))
        self.model.to(self.device, memory_format=torch.channels_last)

    def _inputs(self, pictures: list[Image.Image], shortest: int = 0, **options: object) -> dict[str, Tensor]:
        """Prepares pictures. A model that takes any size gets their own, since enlarging shows nothing new."""
        size = self.processor.size
        if size.shortest_edge and size.longest_edge:
            side = min(size.shortest_edge, max(min(pictures[0].size), round(LEAST_SCALE * size.shortest_edge)))
            options["size"] = {"shortest_edge": shortest or side, "longest_edge": size.longest_edge}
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
            rows = rows[torch.isin(one["labels"], torch.tensor(self.classes))]
            found.append(rows[nms(rows[:, :4], rows[:, 4], NMS_IOU)].numpy())
        return found


@torch.no_grad()
def _fold_frozen_norms(model: nn.Module, inputs: dict[str, Tensor]) -> None:
    """Folds each frozen BatchNorm into the convolution before it, which spares two passes over every feature map.

    One small picture is run through the model to see which convolution feeds which norm.
    """
    names = {module: name for name, module in model.named_modules() if "FrozenBatchNorm2d" in type(module).__name__}
    if not names:
        return
    calls = []  # in the order of running: each a module, its arguments and its output
    with ExitStack() as hooks:
        for module in model.modules():
            if module in names or type(module) is nn.Conv2d:
                hooks.enter_context(module.register_forward_hook(lambda *call: calls.append(call)))
        model(**inputs)
    feeding = {later: one for (one, _, output), (later, arguments, _) in pairwise(calls) if arguments[0] is output}
    for norm, name in names.items():
        if isinstance(convolution := feeding.get(norm), nn.Conv2d):
            # The norm is x * scale + shift, so its values at 0 and 1 give both, whatever its epsilon is.
            shift, at_one = (norm(torch.full((1, convolution.out_channels, 1, 1), x).double()) for x in (0.0, 1.0))
            scale = (at_one - shift).flatten().float()
            shift = shift.flatten().float()
            convolution.weight.mul_(scale[:, None, None, None])
            convolution.bias = nn.Parameter(shift if convolution.bias is None else shift + scale * convolution.bias)
            model.set_submodule(name, nn.Identity())
