"""Zuo et al., CVPR 2024."""

from tbps.datasets.sources import Source

SOURCE = Source(
    name="UFine6926",
    annotation_files=("UFine6926_Annotations.json",),
    counts={"train": (4926, 18577, 37154), "test": (2000, 7629, 15258)},
)
