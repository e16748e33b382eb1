"""The average of the weights that is scored."""

import torch

from tbps import load_model, train
from tbps.training.optimizer import WeightAverage
from tests import tiny
from tests.helpers import load


def test_the_average_of_the_weights_is_what_is_scored(trained):
    saved, key = load(trained("best") / "last.pth.tar"), "image_model.last_norm.bias"
    scored = load_model(trained("best") / "last.pth.tar").model.state_dict()[key]
    assert torch.equal(scored, saved["average"][key]) and not torch.equal(scored, saved["network"][key])


def test_the_scored_towers_mix_in_their_initial_weights_and_the_heads_do_not(models, data):
    flags = tiny.flags_for("irra", models, data, num_epoches=1, initial_share=0.25, lr=1e-2, checkpoint_dir="mixed")
    train(**flags)
    saved, scored = load("mixed/last.pth.tar"), load_model("mixed").model.state_dict()
    untuned = load_model(backbone=models / "clip").model.state_dict()
    trained = {name: value for name, value in saved["network"].items() if value.is_floating_point()}
    towers = [name for name in trained if name.startswith(("image_model.", "language_model."))]
    assert len(towers) < len(trained) and sum(not torch.equal(trained[name], untuned[name]) for name in towers) > 10
    for name, value in trained.items():
        torch.testing.assert_close(scored[name], 0.75 * value + 0.25 * untuned[name] if name in towers else value)


def test_a_mix_without_a_moving_average_keeps_only_the_initial_weights():
    model = torch.nn.ModuleDict({"image_model": torch.nn.Linear(2, 2)})
    average = WeightAverage(model, 0, 0.25)
    weight = model["image_model"].weight
    initial = weight.detach().clone()
    weight.data += 4
    average.update(0)
    assert not average.moving
    with average.applied():
        torch.testing.assert_close(weight.data, initial + 3)
    torch.testing.assert_close(weight.data, initial + 4)
    torch.testing.assert_close(average.state_dict()["image_model.weight"], initial + 3)
