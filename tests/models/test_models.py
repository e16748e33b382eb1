import io
import re
import shutil
from pathlib import Path

import pytest
import sentencepiece
import torch
import torch.nn.functional as F
import transformers
from PIL import Image

from benchmarks import plain
from tbps import load_model
from tbps.methods import rde
from tbps.methods.nafs import Nafs
from tbps.models.model import Model
from tbps.models.tokenizer import Tokenizer
from tbps.models.two_branch import BERT_KINDS, BiLstm
from tbps.settings import resolve
from tbps.utils.seeds import seeded
from tests import tiny
from tests.helpers import assert_same_gradients, load, reference

CAPTION = "A person with Dark hair wears a red jacket, and no bag."


@pytest.mark.parametrize("kind", BERT_KINDS)
def test_nafs_has_the_plain_versions_loss_and_gradients(kind, models, data, tmp_path):
    tiny.write_bert(tmp_path / kind, kind)
    stepper, batch = tiny.build(tiny.flags_for("nafs", models, data, language_model=tmp_path / kind))
    model = stepper.model.eval().double()
    slow = plain.Nafs(model).eval()
    (expected := slow(batch)).backward()
    (loss := sum(model.losses(model(batch) | {"label": batch["label"]}, stepper.settings, 0).values())).backward()
    torch.testing.assert_close(loss, expected)
    found, wanted = (
        {n: p.grad for n, p in m.named_parameters() if p.requires_grad} for m in (stepper.model, slow.model)
    )
    assert_same_gradients(found, wanted)


def test_nafs_cuts_captions_and_sub_sentences(models, data):
    inputs = tiny.build(tiny.flags_for("nafs", models, data, max_length=6))[0].model.inputs
    red, blue = inputs.tokenizer.encode("red blue")
    text = inputs.text("red red red red red red")
    assert text["tokens"].tolist() == [2, *[red] * 5] and text["sentence_lengths"].tolist() == [6, 3]
    assert text["sentences"][1, :3].tolist() == [2, 0, 3]
    assert inputs.text("; blue. red")["sentences"][:, :3].tolist() == [[2, 3, 0], [2, blue, 3]]
    assert 3 not in inputs.tokenizer.encode("[SEP]")


def test_shuffled_stripes_return_to_their_places(models, data):
    cnn = tiny.build(tiny.flags_for("nafs", models, data))[0].model.image_model.eval()
    images = torch.randn(2, 3, 96, 32)
    in_order, cnn.training = cnn(images), True
    assert any(not torch.equal(cnn(images, seed), in_order) for seed in range(3))
    rows = torch.arange(6.0).view(1, 1, 6, 1)
    for seed in range(6):
        assert torch.cat(cnn._branch(rows, 3, torch.Generator().manual_seed(seed))).tolist() == [[0.5], [2.5], [4.5]]


def test_the_bilstm_is_pytorchs_on_packed_captions():
    ours, theirs = BiLstm(9, 4), torch.nn.LSTM(4, 4, batch_first=True, bidirectional=True)
    theirs.load_state_dict(
        ours.forwards.state_dict() | {f"{k}_reverse": v for k, v in ours.backwards.state_dict().items()}
    )
    tokens = torch.randint(9, (2, 7))
    torch.testing.assert_close(ours(tokens, torch.tensor([7, 3]))[1, :3], theirs(ours.embedding(tokens[1, :3]))[0])


def write_nafs_file(ours, path):
    """Our NAFS checkpoint under the original's names, in its pre-zip format."""
    names = {"language_model.encoder": "language_model.textExtractor", "image_head.0": "conv_images"}
    names |= {"image_head.1": "bottleneck_image", "text_head.0": "conv_text", "text_head.1": "bottleneck_text"}
    stripes = ["fc_p2_list%s.0", "fc_p2_list%s.1", "fc_p2_list%s.2", "fc_p3_list%s.0", "fc_p3_list%s.1"]
    names |= {f"stripe_heads.{i}": name % "" for i, name in enumerate(stripes)}
    for ours_name, word in (("image_queries", "query"), ("image_values", "value")):
        names |= {f"{ours_name}.{i}": n % f"_{word}" for i, n in enumerate(["global_image%s", *stripes])}
    for word in ("key", "value"):
        names |= {f"text_{word}s.0": f"local_fc_text_{word}", f"text_{word}s.1": f"local_bottleneck_text_{word}"}
    network = {"module.language_model.textExtractor.pooler.dense.bias": torch.zeros(32)}
    for key, tensor in ours.items():
        key = re.sub("|".join(map(re.escape, names)), lambda match: names[match[0]], key, count=1)
        network[f"module.{key}"] = tensor[..., None, None] if re.match(r"conv_\w+.weight", key) else tensor
    content = {"network": network, "W": torch.nn.Parameter(network.pop("module.objective.W")), "epoch": 0}
    torch.save(content | {"optimizer": {"state": {}, "param_groups": []}}, path, _use_new_zipfile_serialization=False)


def test_the_keys_that_nafs_really_saves_fill_every_tensor_of_ours(models, tmp_path):
    """Shapes alone, so that the full-size networks take no memory."""
    transformers.BertConfig().save_pretrained(shutil.copytree(models / "bert", tmp_path / "base"))
    with torch.device("meta"):
        imported = Nafs.import_checkpoint(
            {"network": {key: torch.empty(n) for key, n in reference("nafs_keys").items()}}
        )
        ours = Model(resolve(imported.settings | {"language_model": tmp_path / "base", "pretrained": False}))
    expected = {key: tensor.shape for key, tensor in ours.state_dict().items() if key != "objective.W"}
    assert {key: tensor.shape for key, tensor in imported.weights.items()} == expected


def test_a_file_that_nafs_wrote_is_tested_resumed_and_searched(tbps, models, data):
    flags = tiny.flags_for("nafs", models, data, image_model="resnet18", num_classes=8)
    weights = tiny.build(flags | {"pretrained": False})[0].model.state_dict()
    Path("theirs").mkdir()
    write_nafs_file(weights, "theirs/best_model.pth.tar")
    own = {"language_model": models / "bert", "image_size": "64x32"}
    opened = load_model("theirs", **own).model.state_dict()
    assert all(torch.equal(opened[key], weights[key]) for key in weights if key != "objective.W")
    assert "written by NAFS" in tbps("test", model_path="theirs", image_dir=data, **own).out
    tbps("index", data / "imgs", out="index", model_path="theirs", **own)
    assert len(tbps("search", "index", "red jacket").out.splitlines()) == 10
    log = tbps("train", **flags, lr=1e-12, resume=True, model_path="theirs/best_model.pth.tar", log_dir="run").out
    assert "fresh optimizer" in log and "Epoch 1" in log and "Epoch 0" not in log
    torch.testing.assert_close(load("run/last.pth.tar")["network"]["objective.W"], weights["objective.W"])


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
    assert inputs.text("red " * 99)["tokens"][-1:].tolist() == inputs.tokenizer.suffix and inputs.cuts("red " * 99)


def test_the_first_siglips_sentencepiece_tokenizer_is_reproduced(tmp_path):
    model, lines = io.BytesIO(), iter([" ".join(tiny.WORDS)] * 9)
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=lines, model_writer=model, vocab_size=50, minloglevel=2)
    (tmp_path / "spiece.model").write_bytes(model.getvalue())
    theirs = transformers.SiglipTokenizer(str(tmp_path / "spiece.model"))
    ours = Tokenizer(Tokenizer.describe(theirs, "lower"))
    assert ours.encode(CAPTION) + ours.suffix == theirs(CAPTION).input_ids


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


def test_tbps_clips_sibling_loss_and_capped_scale(models, data):
    stepper, batch = tiny.build(tiny.flags_for("tbps_clip", models, data))
    model = stepper.model.eval()
    model.objective.log_scale.data.fill_(5)
    found = stepper.gradients(batch, 0, 0, stepper.settings)
    assert model.logit_scale(stepper.settings).item() == pytest.approx(100) and model.objective.log_scale.grad != 0
    views = F.normalize(model(batch)["strong_views"].flatten(0, 1))
    expected = F.cross_entropy((views @ views.T / 0.1).fill_diagonal_(-torch.inf), torch.arange(16) ^ 1)
    assert found["ss"] == pytest.approx(0.4 * expected.item(), rel=1e-5)


def test_the_cmpm_recipe_builds_mobilenet(data):
    model = Model(resolve({"recipe": "cmpm", "pretrained": False, "image_dir": str(data)}))
    assert model.image_features(torch.randn(2, 3, 64, 32))["image"].shape == (2, 512)


@pytest.mark.parametrize("pooling", ["max", "mean"])
def test_the_baseline_pools_a_caption_without_its_padding(pooling, models, data):
    stepper, batch = tiny.build(
        tiny.flags_for("cmpm", models, data, language_model=models / "bert", text_pooling=pooling)
    )
    model = stepper.model.eval()
    assert len(batch["length"].unique()) > 1
    for found, tokens, length in zip(model.text_features(batch)["text"], batch["tokens"], batch["length"], strict=True):
        hidden = model.language_model(tokens[None, :length], length[None])[0]
        pooled = hidden.mean(0) if pooling == "mean" else hidden.amax(0)
        torch.testing.assert_close(found, model.text_projection(pooled))


@pytest.mark.parametrize(("stages", "shape"), [(1, (16, 16, 8)), (3, (64, 4, 2)), (4, (128, 2, 1))])
def test_the_baseline_keeps_the_first_stages_of_its_resnet(stages, shape, models, data):
    stepper, _ = tiny.build(tiny.flags_for("cmpm", models, data, cnn_stages=stages))
    cnn = stepper.model.image_model
    assert cnn(torch.zeros(2, 3, 64, 32)).shape[1:] == shape
    assert (cnn.width, len(cnn.blocks())) == (shape[0], stages)
