"""TBPS-CLIP's losses."""

import pytest
import torch
import torch.nn.functional as F

from tests import tiny


def test_tbps_clips_sibling_loss_and_capped_scale(models, data):
    stepper, batch = tiny.build(tiny.flags_for("tbps_clip", models, data))
    model = stepper.model.eval()
    model.objective.log_scale.data.fill_(5)
    found = stepper.gradients(batch, 0, 0, stepper.settings)
    assert model.logit_scale(stepper.settings).item() == pytest.approx(100) and model.objective.log_scale.grad != 0
    views = F.normalize(model(batch)["strong_views"].flatten(0, 1))
    expected = F.cross_entropy((views @ views.T / 0.1).fill_diagonal_(-torch.inf), torch.arange(16) ^ 1)
    assert found["ss"] == pytest.approx(0.4 * expected.item(), rel=1e-5)
