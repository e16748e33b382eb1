"""Zhu et al., ACM MM 2021."""

from tbps.datasets.sources import Source

SOURCE = Source(
    name="RSTPReid",
    annotation_files=("data_captions.json",),
    counts={"train": (3701, 18505, 37010), "val": (200, 1000, 2000), "test": (200, 1000, 2000)},
)
