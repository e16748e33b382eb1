import pytest

from benchmarks import indexing
from benchmarks.common import agreement, caption_lengths


@pytest.mark.parametrize("tuned", [1.1, float("nan")])
def test_sides_that_disagree_fail_the_benchmark(tuned):
    with pytest.raises(SystemExit, match="differ"):
        agreement([1.0], [tuned], 1e-3)


def test_captions_have_the_lengths_of_cuhk_pedes():
    lengths = caption_lengths(10_000)
    assert (min(lengths), round(sum(lengths) / len(lengths)), max(lengths) <= 90) == (10, 24, True)


def test_the_stand_in_for_a_model_can_be_searched_and_indexed(monkeypatch):
    monkeypatch.setattr(indexing, "ITEMS", 200)
    monkeypatch.setattr(indexing, "BLOCK", 100)
    assert len(indexing.search({}, 1)) == 5 and "seconds_with_no_change" in indexing.update_peak(10)
