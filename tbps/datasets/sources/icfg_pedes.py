"""Ding et al., 2021. Its README and its loaders spell the file differently."""

from tbps.datasets.sources import Source

SOURCE = Source(
    name="ICFG-PEDES",
    annotation_files=("ICFG-PEDES.json", "ICFG_PEDES.json"),
    counts={"train": (3102, 34674, 34674), "test": (1000, 19848, 19848)},
)
