"""The heads that are fitted again after the last epoch, and the smaller pictures that training may use."""

import shutil
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tbps import UserError, load_model, train
from tbps.datasets.annotations import load_annotations
from tbps.datasets.pedes import PairDataset
from tbps.methods.attributes import LABEL_SMOOTHING, RIDGE, SIZES
from tbps.models.identity_head import SHRINKAGE, IdentityHead
from tbps.settings import Settings
from tbps.training.scored_features import images_for_refitting
from tests import tiny
from tests.helpers import load


@pytest.fixture(scope="module")
def run(models, data, tmp_path_factory):
    """Its people have four pictures each, so the refit takes them all."""
    flags = tiny.flags_for("attributes", models, data, select_on="last", save_every=1, ema_decay=0.5)
    train(**flags, checkpoint_dir=(folder := tmp_path_factory.mktemp("refitted")))
    return SimpleNamespace(folder=folder, flags=flags)


@pytest.fixture(scope="module")
def scored(run):
    """The scored model's heads, and what they read of each training picture."""
    encoder, folder = load_model(run.folder), run.flags["image_dir"]
    dataset = PairDataset(folder, None, "train", 8, annotations=load_annotations(str(folder)))
    pixels = torch.stack([torch.as_tensor(encoder.pixels(dataset.image_root / path)) for path in dataset.paths])
    with torch.no_grad():
        parts = encoder.model.image_features(encoder.model.normalise(pixels))["parts"]
    return encoder.model.heads, parts, dataset


def test_the_attribute_head_is_the_best_one_for_the_scored_tower(run, scored):
    heads, parts, dataset = scored

    def slope():
        logits = heads(parts)["attribute_logits"].split(SIZES, dim=1)
        loss = RIDGE * heads.attributes.weight.square().sum()
        for own, labels in zip(logits, dataset.attributes.T, strict=True):
            loss = loss + F.cross_entropy(own, labels, label_smoothing=LABEL_SMOOTHING)
        return torch.nn.utils.get_total_norm(torch.autograd.grad(loss, list(heads.attributes.parameters())))

    refitted, trained = slope(), load(run.folder / "last.pth.tar")["network"]
    heads.attributes.load_state_dict({name: trained[f"heads.attributes.{name}"] for name in ("weight", "bias")})
    assert refitted < 0.01 * slope()


def test_the_identity_head_is_whitened_within_people(run, scored):
    heads, parts, dataset = scored
    saved = load(run.folder / "last.pth.tar")
    x = heads.standardise(parts).double().numpy() @ saved["average"]["heads.identity.0.weight"].double().numpy().T
    x = (x - x.mean(0)) / x.std(0)
    within = np.stack(
        [row - x[dataset.image_labels == label].mean(0) for row, label in zip(x, dataset.image_labels, strict=True)]
    )
    covariance = within.T @ within / len(x)
    metric = np.linalg.inv(np.eye(len(covariance)) + covariance / (SHRINKAGE * covariance.diagonal().mean()))
    found, expected = heads(parts)["identity"].detach().numpy(), x @ metric @ x.T
    np.testing.assert_allclose(found @ found.T, expected, atol=0.005 * expected.max())


def test_people_with_one_picture_each_leave_the_identity_head_finite():
    head = IdentityHead(SimpleNamespace(token_width=3), 4)
    for count in (1, 5):
        refitted = head.refitted({"parts": torch.randn(count, head.parts), "label": torch.arange(count)})
        assert all(tensor.isfinite().all() for tensor in refitted.values())


def test_only_the_last_epoch_is_refitted_and_training_never_sees_it(run):
    assert not load(run.folder / "0.pth.tar")["refitted"] and load(run.folder / "1.pth.tar")["refitted"]
    shutil.copytree(run.folder, "with")
    saved = load("with/last.pth.tar")
    Path("without").mkdir()
    torch.save(saved | {"refitted": {}}, "without/last.pth.tar")
    for folder in ("with", "without"):
        train(**run.flags | {"num_epoches": 4}, checkpoint_dir=folder, resume=True)
    one, other = load("with/last.pth.tar"), load("without/last.pth.tar")
    for part in ("network", "average", "refitted"):
        torch.testing.assert_close(one[part], other[part], rtol=0, atol=0)
    assert not load("with/2.pth.tar")["refitted"]
    assert not torch.equal(one["refitted"]["heads.attributes.weight"], saved["refitted"]["heads.attributes.weight"])


def test_a_checkpoint_from_before_the_refit_is_scored_as_it_was(run):
    saved = load(run.folder / "last.pth.tar")
    del saved["refitted"], saved["settings"]["refit_images"], saved["settings"]["training_scale"]
    torch.save(saved | {"format_version": 3}, "old.pth.tar")
    model = load_model("old.pth.tar").model
    assert (model.settings.refit_images, model.settings.training_scale) == (0, 1)
    torch.testing.assert_close(model.state_dict(), saved["network"] | saved["average"], rtol=0, atol=0)


@pytest.mark.parametrize(("wanted", "counts"), [(0, {}), (3, {0: 1, 1: 3, 2: 3}), (9, {0: 1, 1: 3, 2: 7})])
def test_the_refit_takes_so_many_pictures_of_each_person(wanted, counts):
    labels = np.random.default_rng(0).permutation(np.repeat([0, 1, 2], [1, 3, 7]))
    images = images_for_refitting(SimpleNamespace(refit_images=wanted), SimpleNamespace(image_labels=labels), 0)
    assert Counter(labels[images]) == counts and len(set(images)) == len(images)


@pytest.mark.parametrize(
    ("size", "scale", "expected"),
    [("224x112", 0.86, (192, 96)), ("100x50", 1, (100, 50)), ("110x46", 0.99, (110, 46)), ("64x32", 0.01, (16, 16))],
)
def test_a_training_size_is_rounded_and_never_grows(size, scale, expected):
    assert Settings(image_size=size, training_scale=scale).training_size == expected


@pytest.mark.parametrize("method", ["tbps_clip", "nafs"])
def test_every_training_view_is_smaller_and_scoring_is_not(method, models, data):
    stepper, batch = tiny.build(tiny.flags_for(method, models, data, image_size="128x64", training_scale=0.5))
    assert {tuple(rows.shape[2:]) for name, rows in batch.items() if name.endswith("pixels")} == {(64, 32)}
    assert stepper.model.settings.image_size == (128, 64)


def test_training_pictures_need_room_for_the_stripes(models, data):
    with pytest.raises(UserError, match="1 rows to cut"):
        tiny.build(tiny.flags_for("nafs", models, data, training_scale=0.25))
