"""The towers and tokenizers of CLIP and SigLIP."""

import io
from collections import Counter

import pytest
import sentencepiece
import torch
import transformers
from PIL import Image

from tbps import load_model
from tbps.models.tokenizer import Tokenizer
from tbps.models.towers import SENTENCES_AT_ONCE, TowerOutput
from tests import tiny
from tests.helpers import assert_same_gradients

CAPTION = "A person with Dark hair wears a red jacket, and no bag."


@pytest.mark.parametrize("size", ["native", "64x32"])
@pytest.mark.parametrize("kind", ["clip", "siglip", "siglip2"])
def test_towers_compute_what_transformers_does(kind, size, models):
    ours = load_model(backbone=str(models / kind), image_size=size, image_positions="interpolated", precision="fp32")
    theirs, tokenizer = (
        auto.from_pretrained(models / kind) for auto in (transformers.AutoModel, transformers.AutoTokenizer)
    )
    image, texts = Image.effect_noise((40, 90), 60).convert("RGB"), [CAPTION, "Blue skirt"]
    height, width = (32, 32) if size == "native" else (64, 32)
    resized = image.resize((width, height), Image.Resampling.BILINEAR)
    if kind == "siglip2":
        inputs = transformers.Siglip2ImageProcessor(do_resize=False, max_num_patches=8)(resized, return_tensors="pt")
    else:
        processor = transformers.CLIPImageProcessor if kind == "clip" else transformers.SiglipImageProcessor
        inputs = {
            **processor(do_resize=False, do_center_crop=False)(resized, return_tensors="pt"),
            "interpolate_pos_encoding": True,
        }
    length = theirs.config.text_config.max_position_embeddings
    ids = tokenizer(
        [text.lower() for text in texts],
        padding="max_length",
        padding_side="right",
        max_length=length,
        return_tensors="pt",
    ).input_ids
    expected = theirs(input_ids=ids, **inputs)
    torch.testing.assert_close(ours.encode_images([image])["embedding"], expected.image_embeds)
    torch.testing.assert_close(ours.encode_texts(texts)["embedding"], expected.text_embeds)


def test_the_attention_row_is_transformers(models):
    ours = load_model(backbone=str(models / "clip")).model
    theirs = transformers.AutoModel.from_pretrained(models / "clip", attn_implementation="eager")
    text, pixels = ours.inputs.text("red bag"), torch.randn(1, 3, 32, 32)
    expected = (
        theirs.text_model(text["tokens"][None], output_attentions=True).attentions[-1].mean(1)[:, text["length"] - 1]
    )
    torch.testing.assert_close(
        ours.language_model(text["tokens"][None], text["length"][None], True).attention, expected
    )
    expected = theirs.vision_model(pixels, output_attentions=True).attentions[-1].mean(1)[:, 0]
    torch.testing.assert_close(ours.image_model(pixels, True).attention, expected)


def test_clip_cleans_text_and_keeps_the_end_token(models):
    inputs = load_model(backbone=str(models / "clip")).model.inputs
    assert inputs.tokenizer.encode("Red  &amp;amp; BLUE") == inputs.tokenizer.encode("red & blue")
    assert inputs.text("red " * 99)["tokens"][-1:].tolist() == inputs.tokenizer.suffix
    assert inputs.tokenizer.count_cut(["red " * 99, "red"], inputs.length) == 1


def test_the_first_siglips_sentencepiece_tokenizer_is_reproduced(tmp_path):
    model, lines = io.BytesIO(), iter([" ".join(tiny.WORDS)] * 9)
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=lines, model_writer=model, vocab_size=50, minloglevel=2)
    (tmp_path / "spiece.model").write_bytes(model.getvalue())
    theirs = transformers.SiglipTokenizer(str(tmp_path / "spiece.model"))
    ours = Tokenizer(Tokenizer.describe(theirs, "lower"))
    assert ours.encode(CAPTION) + ours.suffix == theirs(CAPTION).input_ids


@pytest.fixture
def model(models):
    return {"backbone": models / "clip", "image_size": "64x32"}


@pytest.mark.parametrize("kind", ["clip", "siglip"])
def test_remembered_sentences_give_the_same_gradients_and_are_read_once(kind, models, data):
    flags = tiny.flags_for("clip", models, data, backbone=models / kind, frozen_text_layers=1)
    found = []
    for remembers in (True, False):
        stepper, batch = tiny.build(flags)
        tower, reads = stepper.model.language_model, Counter()
        tower.remembered_blocks *= remembers
        tower.layers[0].register_forward_hook(lambda _, inputs, output, reads=reads: reads.update(rows=len(output)))
        batch = {name: rows[[0, 1, 2, 3, 4, 5, 0, 0]] for name, rows in batch.items()}
        for step in range(2):
            stepper.gradients(batch, step, 0, stepper.settings)
        assert reads["rows"] == (SENTENCES_AT_ONCE if remembers else 16)  # the 6 sentences fill one group
        found.append({name: p.grad for name, p in stepper.model.named_parameters() if p.requires_grad})
    assert_same_gradients(*found)
    assert {name.split(".")[0] for name in found[0] if ".layers.0." in name} == {"image_model"}


@pytest.mark.parametrize("word_dropout", [0.0, 0.1])
def test_sentences_are_remembered_only_if_they_will_come_again(word_dropout, models, data):
    stepper, batch = tiny.build(tiny.flags_for("best", models, data, word_dropout=word_dropout))
    stepper.gradients(batch, 0, 0, stepper.settings)
    assert bool(stepper.model.language_model._remembered) == (not word_dropout)


def test_an_adapter_in_a_frozen_block_learns_at_every_step(models, data):
    stepper, batch = tiny.build(tiny.flags_for("best", models, data, word_dropout=0.0))
    adapter = stepper.model.language_model.layers[0].mlp.fc1.bias.requires_grad_()
    for step in range(2):
        adapter.grad = None
        stepper.gradients(batch, step, 0, stepper.settings)
        assert adapter.grad.any()


def test_a_stripe_is_the_mean_of_its_patches_that_were_kept(model):
    tower = load_model(**model).model.image_model
    tokens = torch.arange(9.0)[None, :, None]  # the class token, then four rows of two patches
    whole = TowerOutput(tokens, tokens, tokens)
    assert tower.stripes(whole, (64, 32), 2).flatten().tolist() == [2.5, 6.5]
    places = torch.tensor([[0, 8, 1, 5]])
    some = whole._replace(tokens=tokens[:, places[0]], places=places)
    assert tower.stripes(some, (64, 32), 4).flatten().tolist() == [1, 0, 5, 8]
