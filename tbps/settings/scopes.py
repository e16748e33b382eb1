"""Which settings each public function takes, and with it its command. Training takes them all.

They stand here, apart from the functions, because --help lists them and must import nothing heavy.
"""

from collections.abc import Collection, Mapping

from tbps.settings.plugins import load_named_plugins
from tbps.settings.recipes import overlay
from tbps.settings.registry import PLUGIN_SETTINGS
from tbps.settings.resolved import Settings, validate
from tbps.utils import UserError, did_you_mean

DEFAULT_BACKBONE = "google/siglip2-base-patch16-224"
DEFAULT_IMAGE_SIZE = "224x160"  # where `index` is given no model. It is as accurate as 224x224, and quicker
DEFAULT_DETECTOR = "facebook/detr-resnet-50"
DEFAULT_FPS = 2.0
CROPS_EACH = 4  # of a track, for `crop` and `adapt`

MACHINE = ("device", "gpus", "precision")
SCORING = (
    *("model_path", "backbone", "language_model", "tokenizer", "image_size", "image_positions", "batch_size"),
    *("flip_test", *MACHINE, "num_workers", "focal_type", "lambda_softmax", "cosine_weight", "shortlist"),
    *("phrase_weight", "matcher_weight", "look_alikes", "check_outfits", "CMPM", "CMPC", "CONT"),
)
MODEL = (*SCORING, "losses", "micro_batch_size", "compile", "pixel_statistics", "plugin")  # in Python
TEST_DATA = ("image_dir", "anno_dir", "columns", "checkpoint_dir", "log_dir", "reranking", "rerank_weight")
NAFS_SHAPE = ("feature_size", "part2", "part3")  # `test` checks them against the checkpoint
NAFS_TRAINING_FLAGS = (  # NAFS's scripts pass these to its test.py too
    *("pretrained", "resume", "num_epoches", "ckpt_steps", "lambda_cont", "constraints_images", "constraints_text"),
    *("num_classes", "cnn_dropout_keep", "optimizer", "lr", "wd", "adam_alpha", "adam_beta", "epsilon", "nsave"),
    *("epoches_decay", "lr_decay_ratio", "lr_decay_type", "end_lr"),
)
TEST = (*MODEL, *TEST_DATA, *NAFS_SHAPE, *NAFS_TRAINING_FLAGS)
CAPTION = ("batch_size", "seed", *MACHINE, "image_size", "image_positions", "flip_test", "tokenizer")
ADAPT = (
    *("init_from", "backbone", "validate_on", "num_epoches", "batch_size", "micro_batch_size", "lr", "initial_share"),
    *("frozen_layers", "image_size", "skip_unreadable", "seed", *MACHINE, "num_workers"),
)
DISTIL = (*(name for name in ADAPT if name not in ("initial_share", "frozen_layers")), "student_layers")


def check_keywords(function: str, given: Mapping[str, object], taken: Collection[str] = MODEL) -> Settings:
    """Loads the plug-ins that are named, and refuses a keyword that is wrong, or that the function would ignore."""
    load_named_plugins(given)
    if unknown := [name for name in given if name not in {*taken, *PLUGIN_SETTINGS, "plugin"}]:
        raise UserError(f"tbps.{function} does not take {unknown[0]}.{did_you_mean(unknown[0], taken)}")
    return validate(overlay({}, {name: value for name, value in given.items() if value is not None}))
