"""The field's usual benchmarks."""

from tbps.datasets.sources import Source

# Li et al., CVPR 2017.
CUHK_PEDES = Source(
    name="CUHK-PEDES",
    annotation_files=("reid_raw.json",),
    counts={"train": (11003, 34054, 68126), "val": (1000, 3078, 6158), "test": (1000, 3074, 6156)},
    unsplit_file="caption_all.json",
    last_ids={"train": 11003, "val": 12003, "test": 13003},
)

# Ding et al., 2021. Its README and its loaders spell the file differently.
ICFG_PEDES = Source(
    name="ICFG-PEDES",
    annotation_files=("ICFG-PEDES.json", "ICFG_PEDES.json"),
    counts={"train": (3102, 34674, 34674), "test": (1000, 19848, 19848)},
)

# Zhu et al., ACM MM 2021.
RSTPREID = Source(
    name="RSTPReid",
    annotation_files=("data_captions.json",),
    counts={"train": (3701, 18505, 37010), "val": (200, 1000, 2000), "test": (200, 1000, 2000)},
)

# Zuo et al., CVPR 2024.
UFINE6926 = Source(
    name="UFine6926",
    annotation_files=("UFine6926_Annotations.json",),
    counts={"train": (4926, 18577, 37154), "test": (2000, 7629, 15258)},
)
