"""Reads the checkpoints that NAFS's own code wrote."""

import re

from torch import Tensor

from tbps.models.model import ImportedModel
from tbps.utils import Plain

PREFIXES = {
    "language_model.textExtractor.": "language_model.encoder.",
    "conv_images.": "image_head.0.",
    "bottleneck_image.": "image_head.1.",
    "conv_text.": "text_head.0.",
    "bottleneck_text.": "text_head.1.",
    "local_fc_text_key.": "text_keys.0.",
    "local_bottleneck_text_key.": "text_keys.1.",
    "local_fc_text_value.": "text_values.0.",
    "local_bottleneck_text_value.": "text_values.1.",
    "global_image_query.": "image_queries.0.",
    "global_image_value.": "image_values.0.",
}
STRIPE_LISTS = {"": ("stripe_heads", 0), "_query": ("image_queries", 1), "_value": ("image_values", 1)}


def convert(content: Plain) -> ImportedModel | None:
    """Gives the weights under our names, and the settings that their shapes imply. Another file gives None."""
    network = content.get("network")
    if not isinstance(network, dict) or not any(str(key).endswith("local_fc_text_key.weight") for key in network):
        return None
    old = {key.removeprefix("module."): tensor for key, tensor in network.items()}
    part2, part3 = (sum(bool(re.fullmatch(rf"fc_p{n}_list\.\d+\.weight", key)) for key in old) for n in (2, 3))
    weights = {}
    for key, tensor in old.items():
        if ".pooler." in key or key.endswith("position_ids"):
            continue
        if stripe := re.fullmatch(r"fc_p([23])_list(|_query|_value)\.(\d+)\.(\w+)", key):
            name, first = STRIPE_LISTS[stripe[2]]
            if stripe[1] == "3":  # the region stripes follow the patch stripes
                first += part2
            key = f"{name}.{first + int(stripe[3])}.{stripe[4]}"
        elif key.startswith("conv_") and tensor.ndim == 4:
            tensor = tensor.flatten(1)  # a 1x1 convolution of a pooled feature is a linear map
        prefix = next((prefix for prefix in PREFIXES if key.startswith(prefix)), "")
        weights[PREFIXES.get(prefix, "") + key.removeprefix(prefix)] = tensor
    if isinstance(content.get("W"), Tensor):
        weights["objective.W"] = content["W"].detach()
    units, width = old["local_bottleneck_text_key.weight"].shape
    settings = {
        "method": "nafs",
        "image_model": "resnet50" if "image_model.layer1.0.conv3.weight" in old else "resnet18",
        "feature_size": width,
        "max_length": units - 1,
        "part2": part2,
        "part3": part3,
    }
    return ImportedModel("NAFS", weights, settings)
