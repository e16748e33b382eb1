"""The method nam, which masks the words that a picture does not show."""

import pytest
import torch

from tbps import load_model
from tbps.methods.nam import masking_chances
from tbps.settings import resolve
from tests import tiny


def test_a_word_that_no_patch_resembles_is_masked_more_often():
    patches, words = torch.eye(3)[None, :2], torch.tensor([[[2.0, 0, 0], [0.0, 0.8, 0.6], [0, 0.6, 0.8], [0, 0, 1]]])
    chances = masking_chances(words, patches, torch.tensor([[True, True, True, False]]), 0.15)
    torch.testing.assert_close(chances, torch.tensor([[0, 0.15, 0.35, 0]]))  # r is 0, 0.2 and 0.4


@pytest.mark.parametrize("kind", ["clip", "siglip"])
def test_training_masks_the_stated_share_of_the_words_and_nothing_else(kind, models, data):
    stepper, batch = tiny.build(tiny.recipe_flags("nam", models, data, backbone=models / kind, masked_share=0.4))
    model, read = stepper.model, []
    model.language_model.register_forward_pre_hook(lambda _, inputs: read.append(inputs[0]))
    model(batch), model.eval()(batch)
    clean, masked, scored = read
    changed = masked != clean[:, : masked.shape[1]]
    assert torch.equal(scored, batch["tokens"]) and (masked[changed] == model.inputs.tokenizer.mask_id).all()
    assert 0.25 < changed.sum() / batch["length"].sum() < 0.45
    assert not (changed & (torch.arange(masked.shape[1]) >= batch["length"][:, None] - 1)).any()


def test_a_patch_is_projected_as_if_it_were_pooled_alone(models):
    tower = load_model(backbone=str(models / "siglip"), image_size="16x16").model.image_model
    outputs = []
    tower.layers[-1].register_forward_hook(lambda _, inputs, output: outputs.append(output))
    pooled = tower(torch.randn(2, 3, 16, 16)).pooled
    torch.testing.assert_close(tower.project_patches(outputs[0])[:, 0], pooled)


def test_the_method_nam_is_pretraining_with_masks_and_is_no_longer_offered(refused):
    masked = resolve({"method": "nam"}).stored()
    assert masked == resolve({"recipe": "pretrain"}).stored() | {"method": "nam", "from_recipe": "nam"}
    offered = refused("train", recipe="unknown").split("one of: ")[1].rstrip(".\n").split(", ")
    assert "pretrain" in offered and {"nam", "rerank"}.isdisjoint(offered)
