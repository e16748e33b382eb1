"""The settings of the built-in losses and methods. They stand apart because --help must not import PyTorch."""

from typing import Literal

from tbps.settings.core import CoreSettings, loss
from tbps.settings.registry import ENTRIES, Condition, Options, add_settings, parts_of, setting_group, when, with_loss


def _uses_temperature(settings: CoreSettings) -> object:
    if settings.method == "tbps_clip":  # it learns its own
        return False
    any_plugin = any(ENTRIES[part].from_plugin for part in parts_of(settings) if part in ENTRIES)
    with_softmax = with_loss("infonce", "identity_nce", "sdm", "r_itc", "binding", "keeping", "imitation")
    return any_plugin or with_softmax(settings)


def _builds_on(*methods: str) -> Condition:
    """Returns the condition that the run's method is one of these, or a subclass of one."""

    def used(settings: CoreSettings) -> bool:
        own = ENTRIES.get(f"method {settings.method}")
        # A method is registered as soon as a subclass has imported it.
        bases = tuple(base.value for method in methods if (base := ENTRIES.get(f"method {method}")))
        return settings.method in methods or bool(own and issubclass(own.value, bases))

    return used


nafs = setting_group("method nafs", used=with_loss("cont"))
cmpm = setting_group("method cmpm", shape=True, used=_builds_on("cmpm"))
irra = setting_group("method irra", used=with_loss("mlm"))
phrases = setting_group("method phrases", used=_builds_on("phrases"))
nam = setting_group("method nam", used=_builds_on("nam"))
attributes = setting_group("method attributes", used=_builds_on("attributes"))
cross_encoder = setting_group("method cross_encoder", used=_builds_on("cross_encoder"))
student = setting_group("method student", used=_builds_on("student"))
rde = setting_group("method rde", used=_builds_on("rde"))


class BuiltInOptions(Options):
    """The settings of the losses, and then those of each method."""

    temperature: float = loss(0.02, "divides the cosines in the softmax losses", gt=0, used=_uses_temperature)
    view_temperature: float = loss(
        0.1, "divides the cosines between images", gt=0, used=with_loss("ss", "image_nce", "centre_nce")
    )
    margin: float = loss(0.1, "margin of the triplet alignment loss", ge=0, used=with_loss("tal"))
    tal_temperature: float = loss(0.015, "temperature of the triplet alignment loss", gt=0, used=with_loss("tal"))

    # The second stage that reads words and patches together.
    matcher_layers: int = cross_encoder(2, "blocks of the cross-encoder", ge=1, shape=True)
    matcher_width: int = cross_encoder(256, "their width", ge=32, multiple_of=32, shape=True)
    matcher_weight: float = cross_encoder(0.005, "weight of its logit, beside the first stage's score", gt=0)
    train_towers: bool = cross_encoder(False, "train the first stage too")

    # The head that predicts a picture's phrases.
    phrase_weight: float = phrases(0.0, "weight of the phrase head's score, beside the towers' cosine", ge=0)
    refit_images: int = phrases(
        0,
        "after the last epoch, fit the heads on this many images of each person",
        ge=0,
        used=_builds_on("phrases", "attributes"),
    )

    # How a model that learns attributes scores a sentence.
    cosine_weight: float = attributes(15.0, "weight of the towers' cosine, beside the attributes' log-likelihood", gt=0)

    # NAFS's stripes and its local score.
    part2: int = nafs(3, "number of patch stripes", ge=1, shape=True)
    part3: int = nafs(2, "number of region stripes", ge=1, shape=True)
    staircase_stages: int = nafs(4, "ResNet stages to keep", ge=3, le=4, shape=True, used=_builds_on("nafs"))
    focal_type: Literal["none", "equal", "prob"] = nafs("none", "which words a stripe attends to")
    lambda_softmax: float = nafs(20.0, "sharpness of the local attention, and scale of the local loss's logits", gt=0)
    lambda_cont: float = nafs(
        0.2, "weight of the local loss. To switch the local score off as well, leave cont out of --losses", ge=0
    )

    # How the baseline pools each branch.
    cnn_stages: int = cmpm(
        4, "ResNet stages to keep", ge=1, le=4, used=lambda s: _builds_on("cmpm")(s) and "resnet" in s.image_model
    )
    text_pooling: Literal["max", "mean"] = cmpm("max", "how a caption's tokens become one feature")
    pool_stripes: int = cmpm(1, "horizontal bands that are pooled separately", ge=1)
    lstm_size: int = cmpm(512, "width of word vectors and LSTM directions", ge=1, used=when("language_model", "bilstm"))

    # IRRA's masked word prediction.
    masked_retrieval: bool = irra(True, "the retrieval losses see the masked caption, as in the published run")

    # RDE's handling of noisy pairs.
    consensus: bool = rde(True, "divide clean from noisy pairs before each epoch")
    head_batch_statistics: bool = rde(False, "the heads train BatchNorm's statistics, unlike the published run")

    # Noise-aware masking.
    masked_share: float = nam(0.15, "share of a training caption's tokens that are masked, on average", ge=0, lt=1)

    # The size of a distilled image tower.
    student_layers: int = student(8, "how many of the teacher's blocks it keeps", ge=1, shape=True)


add_settings(BuiltInOptions)
