"""RDE's token selection and its division of the pairs."""

import torch
import torch.nn.functional as F

from tbps.methods import rde
from tests import tiny


def test_rde_selects_the_most_attended_words_and_averages_two_cosines(models, data):
    stepper, batch = tiny.build(tiny.flags_for("rde", models, data))
    model, head = stepper.model.eval(), stepper.model.text_selection
    batch["length"][0] = 4
    features, output = model(batch), model.language_model(batch["tokens"], batch["length"], True)
    for row, length in enumerate(batch["length"]):
        x = F.normalize(output.tokens[row, output.attention[row, : length - 1].argsort(descending=True)[:9]])
        torch.testing.assert_close(features["text_selected"][row], (head.linear(x) + head.mlp(x)).amax(0))
    cosines = [F.normalize(features[f"text{k}"]) @ F.normalize(features[f"image{k}"]).T for k in ("", "_selected")]
    torch.testing.assert_close(model.score(model.index_text(features), model.index_image(features)), sum(cosines) / 2)
    assert stepper.gradients(batch | {"weight": torch.zeros(8)}, 0, 0, stepper.settings)["tal"] == 0


def test_rdes_division_finds_the_pairs_with_high_losses():
    torch.manual_seed(0)
    pair_losses = torch.cat([0.1 * torch.rand(80), 1 + 0.2 * torch.rand(20)])
    assert rde.clean_pairs(pair_losses, False, 0).tolist() == [True] * 80 + [False] * 20
