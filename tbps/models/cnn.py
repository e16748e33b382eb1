"""The CNNs of the two-branch methods, and their ImageNet weights."""

import logging
from pathlib import Path

import torch
import torchvision
from torch import Tensor, nn
from torchvision.models.resnet import BasicBlock, ResNet

from tbps.models.kernels import run_block
from tbps.settings import Settings
from tbps.utils.downloads import download, fetching, split_revision
from tbps.utils.errors import UserError
from tbps.utils.tensor_files import read_tensor_file

log = logging.getLogger(__name__)

HUB_WEIGHTS = {"resnet50": "timm/resnet50.a1_in1k", "resnet18": "timm/resnet18.a1_in1k"}
TORCHVISION_HUB_WEIGHTS = {"resnet50": "timm/resnet50.tv_in1k", "resnet18": "timm/resnet18.tv_in1k"}
BRANCH_PREFIXES = ("", "branch2_", "branch3_")


def _tiny_resnet() -> tuple[ResNet, int]:
    """One block a stage, at a quarter of ResNet-18's width: for the demo and for tests."""
    network = ResNet(BasicBlock, [1, 1, 1, 1], num_classes=1)
    network.conv1, network.bn1, network.inplanes = nn.Conv2d(3, 16, 7, 2, 3, bias=False), nn.BatchNorm2d(16), 16
    for stage, width in enumerate((16, 32, 64, 128), 1):
        setattr(network, f"layer{stage}", network._make_layer(BasicBlock, width, 1, stride=min(stage, 2)))
    return network, 128


class Cnn(nn.Module):
    """A torchvision network without its classifier, under torchvision's key names. Gives a map [B, width, h, w]."""

    def __init__(self, settings: Settings, resnet_stages: int = 4) -> None:
        super().__init__()
        self.recompute = settings.activation_checkpointing
        if settings.image_model == "resnet_tiny":
            network, self.width = _tiny_resnet()
        else:
            network = torchvision.models.get_model(settings.image_model)
            self.width = network.last_channel if settings.image_model == "mobilenet_v2" else network.fc.in_features
        self.stages = [name for name, _ in network.named_children() if name not in ("avgpool", "fc", "classifier")]
        if isinstance(network, ResNet):
            for _ in range(4 - resnet_stages):  # each stage doubles the width
                self.stages.pop()
                self.width //= 2
        for name in self.stages:
            self.add_module(name, getattr(network, name))

    def run(self, x: Tensor, *stages: str) -> Tensor:
        for stage in map(self.get_submodule, stages):
            if isinstance(stage, nn.Sequential):
                for block in stage:
                    x = run_block(block, self.recompute)(x)
            else:
                x = stage(x)
        return x

    def forward(self, images: Tensor) -> Tensor:
        return self.run(images, *self.stages)

    def blocks(self) -> list[nn.Module]:
        return [block for stage in self.children() if isinstance(stage, nn.Sequential) for block in stage]

    def load_pretrained(self, settings: Settings) -> dict[str, str]:
        """Returns the hub repository and commit that the weights came from, if they did."""
        default = {"a1": HUB_WEIGHTS, "tv": TORCHVISION_HUB_WEIGHTS}[settings.imagenet_weights]
        name = settings.model_path or default.get(settings.image_model, "")
        if not settings.model_path and (not settings.pretrained or settings.image_model == "resnet_tiny"):
            return {}
        weights, revisions = _read_weights(name)
        name = name or "torchvision's MobileNetV2"
        own = self.state_dict()
        filled, left = remap(weights, own)
        if not filled:
            hint = "--resume or --init_from" if "network" in weights else f"weights of {settings.image_model}"
            raise UserError(f"--model_path {name} fills no tensor of {settings.image_model}. Give it {hint}.")
        if unfit := [key for key, tensor in filled.items() if tensor.shape != own[key].shape]:
            raise UserError(
                f"--model_path {name} is not a {settings.image_model}: {unfit[0]} has another shape. "
                "Name its architecture with --image_model."
            )
        self.load_state_dict(filled, strict=False)
        log.info(
            "Filled %d of the CNN's %d tensors from %s. Keys left: %s", len(filled), len(own), name, left or "none"
        )
        return revisions


def remap(weights: dict[str, Tensor], own: dict[str, Tensor]) -> tuple[dict[str, Tensor], str]:
    """A plain network's key fills its namesake in every branch. Also returns the keys that fill nothing."""
    filled, left = {}, []
    for key, tensor in weights.items():
        targets = [name for prefix in BRANCH_PREFIXES if (name := prefix + str(key).removeprefix("module.")) in own]
        if targets and isinstance(tensor, Tensor):
            filled.update(dict.fromkeys(targets, tensor))
        else:
            left.append(str(key))
    return filled, ", ".join(left)


def _read_weights(name: str) -> tuple[dict[str, Tensor], dict[str, str]]:
    fix = "Check the connection, give --model_path a weights file, or start from random weights with --no_pretrained."
    if not name:
        url = torchvision.models.MobileNet_V2_Weights.DEFAULT.url
        with fetching(url, fix):
            return torch.hub.load_state_dict_from_url(url, check_hash=True, weights_only=True), {}
    path, revisions = Path(name), {}
    if not path.exists():
        repository = split_revision(name)[0]
        if repository.count("/") != 1 or path.suffix in (".pth", ".pt", ".tar", ".bin", ".safetensors"):
            raise UserError(f"--model_path {name} does not exist. Give a weights file or a hub id.")
        with fetching(name, fix):
            path, commit = download(name, "model.safetensors")
        revisions[repository] = commit
        log.info("Using %s@%s", repository, commit)
    weights = read_tensor_file(path / "model.safetensors" if path.is_dir() else path)
    return weights.get("state_dict", weights), revisions
