"""IRRA's masking, losses and rates."""

import pytest
import torch
import torch.nn.functional as F

from benchmarks import plain
from tbps.utils.seeds import seeded
from tests import tiny

CAPTION = "A person with Dark hair wears a red jacket, and no bag."


def test_irra_masks_at_the_published_rates(models, data):
    inputs = tiny.build(tiny.flags_for("irra", models, data))[0].model.inputs
    with seeded(0):
        texts = [inputs.training_text(CAPTION) for _ in range(500)]
        assert all((inputs.training_text("a")["targets"] >= 0).sum() == 1 for _ in range(20))
    clean, masked, targets = (
        torch.stack([text[key] for text in texts]) for key in ("tokens", "masked_tokens", "targets")
    )
    chosen = targets >= 0
    assert chosen.sum() / torch.isin(clean, torch.tensor(inputs.word_ids)).sum() == pytest.approx(0.15, abs=0.01)
    assert (masked[chosen] == inputs.tokenizer.mask_id).float().mean() == pytest.approx(0.8, abs=0.03)
    assert torch.equal(masked[~chosen], clean[~chosen])
    assert torch.equal(torch.tensor(inputs.word_ids)[targets[chosen]], clean[chosen])


@pytest.mark.parametrize("masked_retrieval", [True, False])
def test_irras_losses_match_their_formulas(masked_retrieval, models, data):
    stepper, batch = tiny.build(tiny.flags_for("irra", models, data, masked_retrieval=masked_retrieval))
    model, found = stepper.model, stepper.gradients(batch, 0, 0, stepper.settings)
    image = model.image_model(model.normalise(batch["pixels"]), True)
    words = model.language_model(batch["masked_tokens"], batch["length"], True).tokens
    logits = model.word_head(model.reasoning(words, image.tokens))
    assert found["mlm"] == pytest.approx(F.cross_entropy(logits.mT, batch["targets"]).item(), rel=1e-5)
    text = model.language_model(batch["masked_tokens" if masked_retrieval else "tokens"], batch["length"]).pooled
    torch.testing.assert_close(model(batch)["text"], text)
    both = [F.cross_entropy(model.objective.classifier(x), batch["label"]).item() for x in (image.pooled, text)]
    assert found["id"] == pytest.approx(sum(both) / 2, rel=1e-5)


def test_irra_has_the_plain_versions_loss(models, data):
    stepper, batch = tiny.build(tiny.flags_for("irra", models, data))
    found = stepper.gradients(batch, 0, 0, stepper.settings)["total"]
    assert found == pytest.approx(plain.Irra(stepper.model)(batch).item(), rel=1e-5)


def groups_of(method, models, data, **changes):
    stepper, _ = tiny.build(tiny.flags_for(method, models, data, **changes))
    rule = {p: (round(g["lr"], 12), g["weight_decay"]) for g in stepper.optimizer.param_groups for p in g["params"]}
    return {name: rule.get(parameter) for name, parameter in stepper.model.named_parameters()}


def test_parameter_groups_are_the_published_ones(models, data):
    irra = groups_of("irra", models, data)
    assert irra["image_model.layers.0.layer_norm1.weight"] == irra["reasoning.text_norm.weight"] == (1e-5, 4e-5)
    assert irra["image_model.layers.0.mlp.fc1.bias"] == irra["reasoning.cross_attention.in_proj_bias"] == (2e-5, 0)
    assert irra["reasoning.blocks.0.norm1.weight"] == irra["objective.classifier.weight"] == (5e-5, 4e-5)
    assert irra["word_head.0.bias"] == (5e-5, 0)
    assert groups_of("rde", models, data)["text_selection.linear.bias"] == (1e-3, 0)
    tbps_clip = groups_of("tbps_clip", models, data)
    assert tbps_clip["objective.log_scale"] == tbps_clip["image_model.embeddings.class_embedding"] == (1e-4, 0)
    assert tbps_clip["image_model.embeddings.patch_embedding.weight"] is None
    best = groups_of("best", models, data, lr=1, layer_decay=0.5, wd=0.1)
    assert best["language_model.embeddings.token_embedding.weight"] is best["image_model.layers.0.mlp.fc1.bias"] is None
    assert (best["image_model.layers.1.mlp.fc1.weight"], best["image_model.last_norm.weight"]) == ((0.5, 0.1), (1, 0))
