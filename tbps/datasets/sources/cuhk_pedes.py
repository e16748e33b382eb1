"""Li et al., CVPR 2017."""

from tbps.datasets.sources import Source

SOURCE = Source(
    name="CUHK-PEDES",
    annotation_files=("reid_raw.json",),
    counts={"train": (11003, 34054, 68126), "val": (1000, 3078, 6158), "test": (1000, 3074, 6156)},
    unsplit_file="caption_all.json",
    last_ids={"train": 11003, "val": 12003, "test": 13003},
)
