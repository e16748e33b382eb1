"""A person detector from the hub: any model that transformers opens for object detection."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torchvision.ops import nms

from tbps.footage.detection import PERSON_CLASSES
from tbps.models.pretrained import quiet_transformers
from tbps.utils.devices import autocast, send
from tbps.utils.downloads import fetching, split_revision
from tbps.utils.errors import UserError

# These take a softmax over the classes, and are sure of nearly everything. The others' sigmoids are more modest.
SOFTMAX_MODELS, SOFTMAX_THRESHOLD, SIGMOID_THRESHOLD = ("detr", "yolos"), 0.9, 0.5
SAME_PERSON = 0.7  # of two boxes that overlap more than this, only the more confident is kept
LEAST_SCALE = 0.6  # a small frame is enlarged to this share of the size that the detector was trained at
LARGEST_SIDE = 2048  # a larger picture is searched in parts
GPU_BATCH = 8
PROBE_SIDE = 256  # a detector with two stages needs more cells than it has queries


class HubDetector:
    """See `footage.detection.Detector`."""

    def __init__(self, name: str, threshold: float | None, device: torch.device, precision: str = "auto") -> None:
        from transformers import AutoImageProcessor, AutoModelForObjectDetection

        repository, revision = split_revision(name)
        fix = 'Give --detector the hub id or folder of an object detector. Some need `pip install ".[footage]"`.'
        with fetching(name, fix), quiet_transformers():
            options = {"revision": revision, "trust_remote_code": False}
            self.processor = AutoImageProcessor.from_pretrained(repository, **options)
            self.model, loaded = AutoModelForObjectDetection.from_pretrained(
                repository, output_loading_info=True, dtype=torch.float32, use_kernels=False, **options
            )
        if missing := sorted(loaded["missing_keys"]):
            raise UserError(f"{name} has no weights for {missing[0]}, so it is not a trained detector. {fix}")
        labels = self.model.config.id2label
        self.classes = [int(number) for number, label in labels.items() if label.lower() in PERSON_CLASSES]
        if not self.classes:
            raise UserError(f"The detector {name} has no class named {' or '.join(PERSON_CLASSES)}. Choose another.")
        usual = SOFTMAX_THRESHOLD if self.model.config.model_type in SOFTMAX_MODELS else SIGMOID_THRESHOLD
        self.name = str(Path(name).resolve()) if Path(name).is_dir() else name
        self.threshold, self.device, self.precision = threshold or usual, device, precision
        self.largest_side = LARGEST_SIDE
        self.batch_size = GPU_BATCH if device.type == "cuda" else 1
        _fold_frozen_norms(self.model.eval(), self._inputs([Image.new("RGB", (32, 32))], shortest=PROBE_SIDE))
        self.model.to(device, memory_format=torch.channels_last)

    def _inputs(self, pictures: list[Image.Image], shortest: int = 0, **options: object) -> dict[str, Tensor]:
        """A detector that takes any size gets the frame's own. Enlarging it would cost time and show nothing new."""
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
        outputs.logits, outputs.pred_boxes = outputs.logits.float().cpu(), outputs.pred_boxes.float().cpu()
        # Boxes are shares of the network's input, and so of any padding too.
        size = np.array(pictures[0].size[::-1], float)
        if getattr(self.processor, "pad_size", None):
            unpadded = self._inputs([pictures[0]], do_pad=False)["pixel_values"]
            size *= np.divide(inputs["pixel_values"].shape[2:], unpadded.shape[2:])
        sizes, found = [size.tolist()] * len(pictures), []
        for one in self.processor.post_process_object_detection(outputs, threshold=self.threshold, target_sizes=sizes):
            rows = torch.cat([one["boxes"], one["scores"][:, None]], dim=1)
            rows = rows[torch.isin(one["labels"], torch.tensor(self.classes))]
            found.append(rows[nms(rows[:, :4], rows[:, 4], SAME_PERSON)].numpy())
        return found


@torch.no_grad()
def _fold_frozen_norms(model: nn.Module, inputs: dict[str, Tensor]) -> None:
    """Folds each frozen BatchNorm into the convolution before it, which spares two passes over every feature map.

    One small picture is run through the model to see which convolution feeds which norm.
    """
    latest: dict[str, Any] = {}
    pairs: dict[Any, Any] = {}

    def note_convolution(module: nn.Module, _: object, output: Tensor) -> None:
        latest.update(module=module, output=output)

    def note_norm(module: nn.Module, arguments: tuple[Tensor, ...], _: Tensor) -> None:
        if arguments[0] is latest.get("output"):
            pairs[module] = latest["module"]

    norms = {name: module for name, module in model.named_modules() if "FrozenBatchNorm2d" in type(module).__name__}
    hooks = [module.register_forward_hook(note_norm) for module in norms.values()]
    hooks += [one.register_forward_hook(note_convolution) for one in model.modules() if type(one) is nn.Conv2d]
    if norms:
        model(**inputs)
    for hook in hooks:
        hook.remove()
    for name, norm in norms.items():
        if convolution := pairs.get(norm):
            # The norm is x * scale + shift, so its values at 0 and 1 give both, whatever its epsilon is.
            shift, at_one = (norm(torch.full((1, convolution.out_channels, 1, 1), x).double()) for x in (0.0, 1.0))
            scale, shift = (at_one - shift).flatten().float(), shift.flatten().float()
            convolution.weight.mul_(scale[:, None, None, None])
            convolution.bias = nn.Parameter(shift if convolution.bias is None else shift + scale * convolution.bias)
            model.set_submodule(name, nn.Identity())
