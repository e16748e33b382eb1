"""What a subclass of any method can rely on."""

import pytest
import torch

from tbps.methods.nafs.local_scoring import plain_local_score
from tbps.models.model import method_class
from tbps.settings import resolve
from tbps.settings.registry import ENTRIES, Entry
from tests import tiny


@pytest.fixture
def extended(monkeypatch, models, data):
    """Builds a subclass of a method with these members, and gives its stepper and a batch."""

    def build(name, **members):
        flags = tiny.flags_for(name, models, data, num_classes=20)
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


def test_a_subclass_replaces_the_local_score_in_the_loss_and_in_scoring(extended):
    stepper, batch = extended("nafs", local_score=lambda self, units: -plain_local_score(units))
    model = stepper.model.eval()
    features = model(batch) | {"label": batch["label"]}
    texts, images = model.index_text(features), model.index_image(model.forward_images(batch))
    own = model.score(texts, images), model.losses(features, model.settings, 0)["cont"]
    del type(model).local_score
    torch.testing.assert_close((own[0] + model.score(texts, images)) / 2, texts["embedding"] @ images["embedding"].T)
    assert own[1] != model.losses(features, model.settings, 0)["cont"]
