"""The checkpoints of IRRA and RDE."""

import gzip
import json
import os
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from PIL import Image

from tbps import Index, load_model
from tests import irra_fixture
from tests.helpers import load, reference

EXPECTED = reference("irra")
VIPER = Path(os.environ.get("TBPS_VIPER", "no such folder"))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Both checkpoints, and CLIP's tokenizer, from the vocabulary that OpenCLIP ships."""
    folder = tmp_path_factory.mktemp("theirs")
    vocabulary = Path(find_spec("open_clip").origin).with_name("bpe_simple_vocab_16e6.txt.gz")
    merges = [tuple(line.split()) for line in gzip.decompress(vocabulary.read_bytes()).decode().split("\n")[1:48895]]
    symbols = [chr(code) for code in (*range(33, 127), *range(161, 173), *range(174, 324))]
    names = [
        *symbols,
        *(f"{symbol}</w>" for symbol in symbols),
        *map("".join, merges),
        "<|startoftext|>",
        "<|endoftext|>",
    ]
    transformers.CLIPTokenizer({name: i for i, name in enumerate(names)}, merges).save_pretrained(folder / "tokenizer")
    for method in ("irra", "rde"):
        torch.save(irra_fixture.make_checkpoint(method), folder / f"{method}.pth")
    return folder


def opened(files, name, **settings):
    return load_model(files / name, tokenizer=files / "tokenizer", precision="fp32", **settings)


@pytest.mark.parametrize("method", ["irra", "rde"])
def test_the_text_side_is_the_originals(method, files):
    model = opened(files, f"{method}.pth").model
    cases = [*zip(EXPECTED["captions"], EXPECTED["token_ids"], strict=True)]
    for text, ids in cases + [(case["text"], case["token_ids"]) for case in EXPECTED["tokenizer_cases"]]:
        assert model.inputs.text(text)["tokens"].tolist() == ids + [0] * (77 - len(ids))
    features = model.text_features(torch.utils.data.default_collate([model.inputs.text(text) for text, _ in cases]))
    torch.testing.assert_close(
        features["text"][:, :4], torch.tensor(EXPECTED[method]["text_features_first4"]), atol=1e-4, rtol=0
    )


@pytest.mark.skipif(not VIPER.is_dir(), reason="set TBPS_VIPER to VIPeR's folder")
@pytest.mark.parametrize("method", ["irra", "rde"])
def test_the_scores_on_photographs_are_the_originals(method, files):
    content = load(files / f"{method}.pth")
    torch.save({"model": {f"module.{key}": tensor for key, tensor in content["model"].items()}}, files / "wrapped.pth")
    for name in (f"{method}.pth", "wrapped.pth"):
        model = opened(files, name)
        images = model.encode_images([VIPER / "imgs" / path for path in EXPECTED["images"]])
        scores = model.score(model.encode_texts(EXPECTED["captions"]), images)
        np.testing.assert_allclose(scores, EXPECTED[method]["scores"], atol=1e-4, rtol=0)


def plain_image_tokens(saved, pixels):
    """OpenAI's vision transformer, straight from the saved tensors. Also the class token's last attention."""
    w = {key.removeprefix("base_model.visual."): tensor.float() for key, tensor in saved.items()}

    def layer(function, x, name, *shape):
        return function(x, *shape, w[f"{name}.weight"], w[f"{name}.bias"])

    patches = F.conv2d(pixels, w["conv1.weight"], stride=16)
    grid = F.interpolate(
        w["positional_embedding"][1:].view(1, 24, 8, -1).permute(0, 3, 1, 2), patches.shape[2:], mode="bilinear"
    )
    x = torch.cat([(w["class_embedding"] + w["positional_embedding"][0])[None], (patches + grid)[0].flatten(1).T])
    x = layer(F.layer_norm, x, "ln_pre", [192])
    for block in ("transformer.resblocks.0", "transformer.resblocks.1"):
        attention = torch.nn.MultiheadAttention(192, 3)
        attention.load_state_dict({key: w[f"{block}.attn.{key}"] for key in attention.state_dict()})
        mixed, weights = attention(*[layer(F.layer_norm, x, f"{block}.ln_1", [192])] * 3)
        hidden = layer(F.linear, layer(F.layer_norm, x + mixed, f"{block}.ln_2", [192]), f"{block}.mlp.c_fc")
        x = x + mixed + layer(F.linear, hidden * torch.sigmoid(1.702 * hidden), f"{block}.mlp.c_proj")
    return layer(F.layer_norm, x, "ln_post", [192]) @ w["proj"], weights[0], w


@pytest.mark.parametrize("size", [(384, 128), (160, 96)])
def test_the_image_side_is_the_plain_versions_at_any_size(size, files):
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(50, 20, 3), dtype=np.uint8))
    pixels = torch.tensor(np.asarray(image.resize(size[::-1], Image.Resampling.BILINEAR))) / 255
    pixels = (pixels - torch.tensor([0.48145466, 0.4578275, 0.40821073])) / torch.tensor(
        [0.26862954, 0.26130258, 0.27577711]
    )
    tokens, attention, w = plain_image_tokens(load(files / "rde.pth")["model"], pixels.permute(2, 0, 1)[None])

    def linear(x, name):
        return F.linear(x, w[f"visul_emb_layer.{name}.weight"], w[f"visul_emb_layer.{name}.bias"])

    x = F.normalize(tokens[1:][attention[1:].topk(int(0.3 * (len(tokens) - 1))).indices])
    norm = (w[f"visul_emb_layer.mlp.bns.0.{name}"] for name in ("running_mean", "running_var", "weight", "bias"))
    selected = (linear(x, "fc") + linear(F.batch_norm(linear(x, "mlp.layers.0"), *norm).relu(), "mlp.layers.1")).amax(0)
    expected = torch.cat([F.normalize(tokens[0], dim=0), F.normalize(selected, dim=0)]) / 2**0.5
    found = opened(files, "rde.pth", image_size=size).encode_images([image])["embedding"][0]
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize(("method", "recipe"), [("irra", {"recipe": "irra"}), ("rde", {})])
def test_a_file_is_tested_indexed_and_trained_on(method, recipe, files, tbps, refused, data):
    model = {"tokenizer": files / "tokenizer", "image_size": "64x32", "precision": "fp32"}
    path = files / f"{method}.pth"
    said = tbps(
        "test", model_path=path, **model, image_dir=data, json="r.json", save_scores="before.npy", report=True
    ).out
    assert f"written by {method.upper()}; selection unknown" in said
    assert json.loads(Path("r.json").read_text())["seen_in_training"] is None
    tbps("index", data / "imgs", model_path=path, **model, out="index")
    assert len(Index("index").search("red")) == 10

    flags = model | recipe | {"image_dir": data, "batch_size": 16, "num_epoches": 1, "checkpoint_dir": "run"}
    assert "--init_from" in refused("train", **flags | {"recipe": method}, model_path=path, resume=True)
    tbps("train", **flags, init_from=path, lr=1e-9)
    tbps("test", model_path="run", image_dir=data, save_scores="after.npy")
    np.testing.assert_allclose(np.load("after.npy"), np.load("before.npy"), atol=1e-3)
    assert load("run/last.pth.tar")["settings"]["method"] == method


def test_towers_alone_open_and_what_does_not_fit_is_named(files, refused, models, data):
    towers = {
        f"module.{key}": t for key, t in load(files / "irra.pth")["model"].items() if key.startswith("base_model.")
    }
    torch.save(towers, files / "towers.pth")
    assert opened(files, "towers.pth").fingerprint() == opened(files, "irra.pth").fingerprint()
    place = {"model_path": files / "towers.pth", "image_dir": data}
    assert "--tokenizer" in refused("test", **place)
    assert "49,408" in refused("test", **place, tokenizer=models / "clip")
    torch.save(towers | {"module.base_model.visual.positional_embedding": torch.zeros(311, 192)}, "strided.pth")
    assert "310 image positions" in refused("test", model_path="strided.pth", image_dir=data)


@pytest.mark.parametrize(
    ("method", "name"),
    [
        ("irra", "prompt_learner.ctx"),
        ("irra", "base_model.visual.transformer.resblocks.0.adapter_mlp.down.weight"),
        ("irra", "base_model.transformer.resblocks.1.attn.lora_A"),
        ("irra", "base_model.visual.prompts"),
        ("rde", "visul_emb_layer.gate.weight"),
    ],
)
def test_a_tensor_that_would_be_left_out_is_refused_by_name(method, name, files, refused, data):
    names = [*torch.load(files / f"{method}.pth", mmap=True)["model"], name]
    torch.save({"model": dict.fromkeys(names, torch.ones(1)), "epoch": 60}, "adapted.pth")
    assert f"holds {name.removeprefix('base_model.')} (1 " in refused("test", model_path="adapted.pth", image_dir=data)


def test_a_file_of_open_clip_is_not_taken_for_irras(refused, data):
    names = [name.replace("base_model.", "module.") for name in irra_fixture.towers(8)]
    torch.save({"state_dict": dict.fromkeys(names, torch.ones(1)), "epoch": 3}, "epoch_3.pt")
    assert "looks like open_clip's" in refused("test", model_path="epoch_3.pt", image_dir=data)


def test_transformers_gets_the_square_of_positions_that_gives_the_same_scores(files, tbps, data):
    tbps("export", files / "irra.pth", tokenizer=files / "tokenizer", format="transformers", out="out")
    theirs, processor = (auto.from_pretrained("out") for auto in (transformers.AutoModel, transformers.AutoProcessor))
    image, texts, ours = (
        Image.open(data / "imgs/camera_1/00001.png"),
        ["Red!  Jacket", "a man"],
        opened(files, "irra.pth"),
    )
    output = theirs(
        **processor(text=texts, images=image, padding=True, return_tensors="pt"), interpolate_pos_encoding=True
    )
    expected = ours.score(ours.encode_texts(texts), ours.encode_images([image]))
    torch.testing.assert_close(output.text_embeds @ output.image_embeds.T, expected, atol=1e-4, rtol=0)
