"""A command's inputs change while it runs. Each test changes them at an exact moment."""

import shutil
from pathlib import Path

import pytest

from tbps import UserError, caption, crop, train
from tbps.datasets import formats
from tbps.datasets.annotations import load_annotations
from tbps.datasets.grouping import RecordReader
from tbps.footage import cropping
from tbps.models.checkpoint import open_checkpoint
from tbps.models.run_folder import BEST, LAST
from tbps.training import launch
from tbps.training.sweep import sweep
from tbps.training.sweep_plan import SweepRun
from tbps.utils import copy_file
from tests.adaptation.test_captions import Counting
from tests.videos import write_video


@pytest.fixture(scope="module")
def save(data, tmp_path_factory):
    """Puts one epoch's checkpoint into the folder `live`, as a run that is still training does."""
    folder = tmp_path_factory.mktemp("epochs")
    train("demo", image_dir=data, batch_size=8, num_epoches=2, save_every=1, checkpoint_dir=folder)
    return lambda epoch, name: copy_file(folder / f"{epoch}.pth.tar", "live" / name)


def test_the_seeds_of_a_sweep_start_from_the_same_weights(save, before, data):
    save(0, BEST)
    Path("sweep.toml").write_text('seeds = [0, 1]\n[settings]\ninit_from = "live"\nnum_epoches = 1')
    before(SweepRun, "run", lambda: save(1, BEST), lambda run: run.name.endswith("seed_1"))
    failed = sweep("sweep.toml", "out", image_dir=data, in_process=True).failed
    assert list(failed) == ["default/seed_1"] and "weights have changed" in failed["default/seed_1"]


def test_a_run_that_branches_off_a_live_one_keeps_its_best_model(save, before, data):
    save(0, BEST), save(0, LAST)
    before(launch, "take_over_run", lambda: save(1, LAST))
    brought = []
    flags = {"image_dir": data, "batch_size": 8, "num_epoches": 2, "resume": True, "model_path": "live"}
    train("demo", **flags, checkpoint_dir="own", on_step=lambda _: brought.append(open_checkpoint("own").epoch))
    assert brought[0] == 0


def test_captions_that_are_typed_while_a_captioner_runs_are_kept(blobs, before):
    table = crop(write_video("a.mp4"), "set").table
    typed = table.read_text().replace(".jpg,,", ".jpg,typed by me,")
    before(Counting, "describe", lambda: table.write_text(typed))
    with pytest.raises(UserError, match="may hold your work"):
        caption("set", table, captioner=Counting())
    assert table.read_text() == typed
    Path("set/.captions.csv.unfinished").rename("set/.model.csv.unfinished")  # as the message says
    before(Counting, "describe", lambda: pytest.fail("It began again"))
    caption("set", "set/model.csv", captioner=Counting())
    assert "id" in Path("set/model.csv").read_text().partition("\n")[0].split(",")


def test_crops_are_not_captioned_without_their_ids_while_crop_still_runs(blobs, before):
    def caption_them():
        with pytest.raises(UserError, match="`tbps crop` has not finished"):
            caption("set", "labels.csv", captioner=Counting())

    before(cropping, "write_bytes", caption_them)
    crop(write_video("a.mp4"), "set")
    assert not Path("labels.csv").exists()
    caption("set", "labels.csv", captioner=Counting())


def test_a_large_table_that_is_edited_while_it_is_prepared_has_another_fingerprint(data, monkeypatch, before):
    monkeypatch.setattr(formats, "LARGE_BYTES", 0)
    shutil.copytree(data / "imgs/camera_1", "set")
    table = Path("set/a.csv")
    table.write_text("image,caption,id,split\n00001.png,a red coat,1,train\n")
    before(RecordReader, "_group", lambda: table.write_text(table.read_text().replace("red", "blue")))
    first, second = load_annotations("set"), load_annotations("set")
    assert list(first.records.captions) != list(second.records.captions)
    assert first.fingerprint("train") != second.fingerprint("train")
