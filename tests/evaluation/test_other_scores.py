"""Paired differences between runs, and a matrix of scores from other code."""

import json
from pathlib import Path

import numpy as np
import pytest

from tbps.evaluation.api import test as score
from tbps.evaluation.compare import paired_difference


@pytest.mark.parametrize("gain", [0, 0.05])
@pytest.mark.parametrize(
    ("seeds", "luck_of_seeds", "same_seeds"), [(1, 0, True), (3, 0.02, True), (5, 0.03, True), (5, 0.02, False)]
)
def test_the_interval_misses_the_true_difference_one_time_in_twenty(gain, seeds, luck_of_seeds, same_seeds):
    generator, misses, trials = np.random.default_rng(0), 0, 1500
    for _ in range(trials):
        queries, easiness = generator.integers(2, 7, 150), generator.uniform(0.35, 0.6, 150)
        chances = (
            easiness + 0.07 * generator.normal(size=(2, 1, 150)) + luck_of_seeds * generator.normal(size=(2, seeds, 1))
        )
        variant, baseline = generator.binomial(queries, (chances + np.array([[[gain]], [[0]]])).clip(0, 1))
        found = paired_difference(variant, baseline, queries, same_seeds=same_seeds)
        low, high = found["interval" if seeds > 1 else "over_identities"]
        misses += not low <= 100 * gain <= high
    assert 0.025 < misses / trials < 0.075


def test_a_matrix_has_the_files_order_even_if_an_images_captions_lie_apart(data):
    images = [str(path) for path in sorted(Path(data).rglob("*.png"))[:3]]
    rows = [f"{image},caption {turn} of {person},{person}" for turn in (1, 2) for person, image in enumerate(images)]
    Path("rows.csv").write_text("\n".join(["image,caption,id", *rows]))
    np.save("perfect.npy", np.vstack([np.eye(3)] * 2))
    assert score(scores="perfect.npy", image_dir=data, anno_dir="rows.csv")["t2i"]["rank1"] == 100


def test_anyones_matrix_is_scored_as_ours_is(tbps, refused, trained, data):
    ours = score(trained("nafs"), image_dir=data, split="val", save_scores="s.npy")
    tbps("test", scores="s.npy", image_dir=data, split="val", json="r.json", report=True)
    theirs = json.loads(Path("r.json").read_text())
    del ours["intervals"]["i2i"]  # a matrix of captions by images says nothing of the search by photo
    assert all(theirs[key] == ours[key] for key in ("t2i", "i2t", "intervals", "per_identity", "data_digest"))
    assert theirs["seen_in_training"] is None and "Sample queries" in Path("report.html").read_text()
    np.save("turned.npy", np.load("s.npy").T)
    np.save("nan.npy", np.load("s.npy") * np.nan)
    np.save("code.npy", np.array([Path()]))
    for name, message in (
        ("turned", "Transpose"),
        ("nan", "not finite"),
        ("code", "Cannot read"),
        ("absent", "Cannot read"),
    ):
        assert message in refused("test", scores=f"{name}.npy", image_dir=data)
    assert "--model_path" in refused("test", scores="s.npy", image_dir=data, model_path=trained("nafs"))
