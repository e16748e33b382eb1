"""What a subclass of any method can rely on."""

import random

import numpy as np
import pytest
import torch

import tbps
from tbps.methods.nafs.local_scoring import plain_local_score
from tbps.models.model import method_class
from tbps.settings import resolve
from tbps.settings.registry import ENTRIES, Entry
from tests import tiny
from tests.helpers import load


@pytest.fixture
def extended(monkeypatch, models, data):
    """Builds a subclass of a method with these members, and gives its stepper and a batch."""

    def build(name, changes=(), **members):
        flags = tiny.flags_for(name, models, data, num_classes=20, **dict(changes))
        method = resolve({"recipe": flags["recipe"]}).method
        monkeypatch.setitem(ENTRIES, f"method {method}", Entry(type("Own", (method_class(method),), members), None))
        return tiny.build(flags)

    return build


@pytest.mark.parametrize("name", [name for name in tiny.METHODS if name != "clip"])
def test_tokens_come_from_the_pass_that_gives_the_features(name, extended):
    model = (built := extended(name, keeps_tokens=True))[0].model
    batch = built[1]
    passes = []
    model.image_model.register_forward_hook(lambda *_: passes.append(1))
    features = model(batch) if name not in ("tracks", "student") else model(batch) | model.text_features(batch)
    assert len(passes) == (3 if name == "tbps_clip" else 1)  # which has further views
    assert features["image_tokens"].shape[::2] == (8, model.image_model.token_width)
    assert features["text_tokens"].shape == (8, model.inputs.length, model.language_model.token_width)
    assert features["text_mask"].sum(1).tolist() == batch["length"].tolist()
    assert "image_tokens" not in model.eval().index_image(model.forward_images(batch))

    kept = model(batch)
    type(model).keeps_tokens = False
    plain = model(batch)
    torch.testing.assert_close({name: kept[name] for name in plain}, plain)


@pytest.mark.parametrize("name", ["cmpm", "nafs"])
def test_every_method_uses_its_inputs_class(name, extended):
    class Marked(method_class(name).inputs_class):
        def training_text(self, caption):
            return super().training_text(caption) | {"letters": torch.tensor(len(caption))}

    assert extended(name, inputs_class=Marked)[1]["letters"].min() > 10


@pytest.mark.parametrize("name", ["irra", "nam"])
def test_training_uses_the_image_features_of_a_subclass(name, extended):
    stepper, batch = extended(name, image_features=lambda self, images, seed: {"image": torch.ones(8, self.width)})
    assert stepper.model(batch)["image"].eq(1).all()


def test_a_micro_batch_draws_the_same_from_numpy_and_python_when_it_is_repeated(extended):
    draws = []

    def forward(self, batch, seed=0):
        draws.append((np.random.rand(), random.random()))
        return method_class("cmpm").__base__.forward(self, batch, seed)

    stepper, batch = extended("cmpm", {"micro_batch_size": 4}, forward=forward)
    before = random.getstate(), np.random.get_state()[1].tolist()
    stepper.gradients(batch, 3, 0.5, stepper.settings)
    assert len(draws) == 3 and draws[0] == draws[2] != draws[1]
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before  # the caller's draws go on


def test_a_head_with_two_names_is_scored_and_exported_as_it_was_validated(own_registry, demo, data):
    class Shared(method_class("cmpm")):
        def build(self, parts):
            super().build(parts)
            self.first = self.second = torch.nn.Linear(self.width, self.width)

        def image_features(self, images, seed=0):
            return {"image": self.second(super().image_features(images, seed)["image"])}

    tbps.register_method("shared")(Shared)
    tbps.train(**demo | {"method": "shared", "ema_decay": 0.9, "select_on": "last"})
    saved = load("run/last.pth.tar")
    tbps.export_model("run", "bundle")
    for place in ("run", "bundle"):
        weight = tbps.load_model(place).model.second.weight
        assert weight.equal(saved["average"]["first.weight"]) and not weight.equal(saved["network"]["first.weight"])


def test_starting_from_a_plugins_run_warns_of_the_weights_that_are_lost(own_registry, demo, caplog):
    class Gated(method_class("cmpm")):
        def build(self, parts):
            super().build(parts)
            self.register_buffer("gate", torch.ones(1))

    tbps.register_method("gated")(Gated)
    tbps.train(**demo | {"method": "gated"})
    tbps.train(**demo | {"init_from": "run", "checkpoint_dir": "plain"})
    assert "1 tensors that this method leaves out, such as gate" in caplog.text


def test_a_subclass_replaces_the_local_score_in_the_loss_and_in_scoring(extended):
    stepper, batch = extended("nafs", local_score=lambda self, units: -plain_local_score(units))
    model = stepper.model.eval()
    features = model(batch) | {"label": batch["label"]}
    texts, images = model.index_text(features), model.index_image(model.forward_images(batch))
    own = model.score(texts, images), model.losses(features, model.settings, 0)["cont"]
    del type(model).local_score
    torch.testing.assert_close((own[0] + model.score(texts, images)) / 2, texts["embedding"] @ images["embedding"].T)
    assert own[1] != model.losses(features, model.settings, 0)["cont"]
