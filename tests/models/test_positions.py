"""Selected position embeddings, and the patches that training leaves out."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from tbps import Index, load_model
from tbps.models.model import Model
from tbps.models.towers import find_registers, select_positions
from tbps.settings import resolve
from tests import tiny
from tests.helpers import load

REGISTER = 6


@pytest.fixture(scope="module")
def with_a_register(tmp_path_factory):
    """Tiny backbones with 5 x 5 positions, of which one has a long embedding."""
    folder = tmp_path_factory.mktemp("registers")
    for kind in ("clip", "siglip"):
        tiny.write_backbone(folder / kind, kind)
        config = transformers.AutoConfig.from_pretrained(folder / kind)
        config.vision_config.image_size = 80
        model = transformers.AutoModel.from_config(config)
        table = model.vision_model.embeddings.position_embedding.weight.data
        table /= table.norm(dim=1, keepdim=True)
        table[REGISTER + (kind == "clip")] *= 2
        model.save_pretrained(folder / kind)
    return folder


def test_a_register_has_a_long_embedding_or_a_long_token_for_every_image():
    embeddings, tokens = torch.ones(40, 4), torch.ones(2, 40, 4)
    embeddings[3] *= 1.5
    tokens[:, 7] *= 30
    tokens[0, 9] *= 30
    assert find_registers(embeddings, [torch.ones(2, 40, 4), tokens]) == [3, 7]
    embeddings[10:20] *= 2
    assert find_registers(embeddings, [tokens]) == []


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(st.integers(4, 30), st.integers(3, 20), st.sets(st.integers(0, 195), max_size=6))
def test_each_register_is_kept_once_and_other_cells_stay_near_their_place(rows, columns, registers):
    chosen = select_positions(14, rows, columns, tuple(sorted(registers)))
    assert len(chosen) == rows * columns and all(chosen.count(register) == 1 for register in registers)
    for cell, position in enumerate(chosen):
        if position not in registers:
            assert abs(position // 14 + 0.5 - (cell // columns + 0.5) * 14 / rows) <= 2.5
            assert abs(position % 14 + 0.5 - (cell % columns + 0.5) * 14 / columns) <= 2.5
    assert select_positions(14, 14, 14, tuple(sorted(registers))) == tuple(range(196))


@pytest.mark.parametrize("kind", ["clip", "siglip"])
def test_selection_changes_nothing_at_the_native_size(kind, with_a_register):
    image = Image.effect_noise((40, 90), 60).convert("RGB")

    def features(size, positions):
        model = load_model(backbone=str(with_a_register / kind), image_size=size, image_positions=positions)
        assert model.model.image_model.registers == ((REGISTER,) if positions == "selected" else None)
        return model.encode_images([image])["embedding"]

    torch.testing.assert_close(features("native", "selected"), features("native", "interpolated"))
    assert not torch.equal(features("96x48", "selected"), features("96x48", "interpolated"))


@pytest.mark.parametrize("kind", ["clip", "siglip"])
def test_training_leaves_out_patches_but_no_register(kind, with_a_register):
    flags = {"image_size": "96x48", "image_positions": "selected", "patch_dropout": 0.5}
    tower = Model(resolve(flags | {"backbone": with_a_register / kind})).image_model
    images, inputs = torch.randn(8, 3, 96, 48), []
    tower.layers[0].register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0]))
    tower.eval()(images), tower.train()(images)
    whole, kept = inputs
    places = torch.cdist(kept, whole).argmin(2).tolist()
    register = tower.first_patch + select_positions(5, 6, 3, (REGISTER,)).index(REGISTER)
    assert whole.shape[1] == tower.first_patch + 18 and len(set(map(frozenset, places))) > 1
    for row in places:
        assert len(set(row)) == tower.first_patch + 1 + 8 and register in row and (kind != "clip" or row[0] == 0)


def test_a_model_keeps_the_positions_that_it_was_trained_with(with_a_register, tbps, refused, data):
    flags = tiny.flags_for("best", with_a_register, data, num_epoches=1)
    tbps("train", **flags, image_positions="selected", checkpoint_dir="selected")
    tbps("test", model_path="selected", image_dir=data, split="val", json="val.json")
    result, saved = json.loads(Path("val.json").read_text()), load("selected/last.pth.tar")
    assert saved["parts"]["registers"] == [REGISTER] and result["t2i"] == saved["history"][0]["val"]["t2i"]
    assert result["scored_with"]["image_positions"] == "selected"
    assert "contradicts" in refused("test", model_path="selected", image_dir=data, image_positions="interpolated")

    tbps("train", **flags, image_positions="interpolated", checkpoint_dir="interpolated")
    tbps("train", recipe="best", init_from="interpolated", image_dir=data, batch_size=8, num_epoches=1, nsave="next")
    assert load("runs/next/last.pth.tar")["settings"]["image_positions"] == "interpolated"


def test_siglip_gets_selected_positions_by_default_and_a_stored_index_keeps_its_own(with_a_register, tbps, data):
    models = {kind: {"backbone": with_a_register / kind, "image_size": "96x48"} for kind in ("clip", "siglip")}
    assert [load_model(**one).settings.image_positions for one in models.values()] == ["interpolated", "selected"]
    tbps("index", data / "imgs", **models["siglip"], image_positions="interpolated", out="index")
    shutil.rmtree("index/model.0")  # earlier releases kept no copy
    assert "24 unchanged" in tbps("index", data / "imgs", **models["siglip"], out="index").out


def test_an_index_remembers_an_untuned_backbones_positions(with_a_register, tbps, refused, data):
    model = {"backbone": with_a_register / "siglip", "image_size": "96x48"}
    tbps("index", data / "imgs", **model, image_positions="selected", out="index")
    assert Index("index").search("red")
    assert "different model" in refused("index", data / "imgs", **model, image_positions="interpolated", out="index")
