"""Everything that comes from the Hugging Face hub or a model folder, and the copy that a checkpoint keeps of it."""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypedDict

import numpy as np
import torch

from tbps.datasets.annotations import load_annotations
from tbps.datasets.transforms import Statistics
from tbps.datasets.vocabulary import build_vocabulary, read_vocabulary
from tbps.models import open_clip_towers, towers
from tbps.models.tokenizer import Tokenizer, TokenizerRecord
from tbps.settings import Settings
from tbps.utils import Plain, UserError, fetching, log, model_file, package_version, read_json, split_revision
from tbps.utils.cache import remembered

if TYPE_CHECKING:
    from open_clip import CustomTextCLIP
    from transformers import PreTrainedModel


CLEANING = {"clip": "clip", "siglip": "lower", "siglip2": "lower"}  # as each family's training text was
NO_CONVERSION = "DISABLE_SAFETENSORS_CONVERSION"  # or a repository with only .bin weights is downloaded twice


@contextmanager
def quiet_transformers() -> Iterator[ModuleType]:
    """Yields the library, silent but for its download bars. Its global settings are put back afterwards."""
    import transformers  # takes seconds, and the Bi-LSTM does without

    with ExitStack() as undo:
        undo.callback(transformers.logging.set_verbosity, transformers.logging.get_verbosity())
        transformers.logging.set_verbosity_error()
        hook = transformers.logging.set_tqdm_hook(lambda bar, args, options: bar(*args, **options | {"disable": True}))
        undo.callback(transformers.logging.set_tqdm_hook, hook)
        if NO_CONVERSION not in os.environ:
            os.environ[NO_CONVERSION] = "1"
            undo.callback(os.environ.pop, NO_CONVERSION)
        yield transformers


def load_with_processor(name: str, processor: str, model: str, dtype: torch.dtype, fix: str) -> tuple[Any, Any]:
    """Opens a processor and a trained model with transformers' classes of these names. An error ends with `fix`."""
    repository, revision = split_revision(name)
    options = {"revision": revision, "trust_remote_code": False}
    with fetching(name, fix), quiet_transformers() as library:
        network, report = getattr(library, model).from_pretrained(
            repository, output_loading_info=True, dtype=dtype, use_kernels=False, **options
        )
        if missing := sorted(report["missing_keys"]):
            raise UserError(f"{name} has no weights for {missing[0]}, so it was not trained for this task. {fix}")
        return getattr(library, processor).from_pretrained(repository, **options), network


class PartsRecord(TypedDict, total=False):
    """What a checkpoint keeps in order to build its pretrained parts again, with no download."""

    config: str  # the configuration of the transformers model, as JSON
    tokenizer: TokenizerRecord
    word_ids: list[int]
    verdict_limits: Plain  # see `description.Limits`
    logit_scale: float  # the backbone's own, as a logarithm
    logit_bias: float  # SigLIP's; only an export to transformers uses it
    position_grid: list[int]  # rows and columns of the image positions, where they are not a square
    pixel_statistics: list[list[float]]  # mean and deviation, where they are not the usual ones of its family
    preprocessing_of: str  # the method that the run started from, if it goes on with that one's preprocessing
    registers: list[int]  # see `towers.find_registers`
    revisions: dict[str, str]  # the commit of each hub repository that was used


class PretrainedParts:
    """Gives a model its transformer and tokenizer: from the hub or a folder, or else from a checkpoint's `state`."""

    def __init__(
        self, settings: Settings, state: PartsRecord | None = None, captions: Sequence[str] | None = None
    ) -> None:
        self.settings = settings
        self._captions = captions
        self.state = state.copy() if state else PartsRecord()
        self.name = settings.backbone or settings.language_model
        self.pretrained = settings.pretrained and state is None
        self._weights_follow = state is not None
        self._flag = "--backbone" if settings.backbone else "--language_model"
        self._fix = f"Check the name and the connection, or give {self._flag} a folder that holds the model."

    def _pinned(self, model: str = "") -> tuple[str, str | None]:
        """Gives the repository of the main model or of another, and its commit, once `state` records one."""
        repository = split_revision(model or self.name)[0]
        return repository, self.state.get("revisions", {}).get(repository)

    def _from_pretrained(self, auto_class: str, name: str = "", **options: object) -> Any:
        """Loads from the folder, or from one commit of the hub repository, which `state` records."""
        if not self._pinned(name)[1]:
            self.file("tokenizer_config.json" if name else "config.json", name)
        repository, revision = self._pinned(name)
        with quiet_transformers() as library:
            return getattr(library, auto_class).from_pretrained(repository, revision=revision, **options)

    def _config(self) -> Plain:
        if "config" not in self.state:
            with fetching(self.name, self._fix):
                own = self._open_clip_config() if self.settings.backbone else ""
                self.state["config"] = own or self._from_pretrained("AutoConfig").to_json_string(use_diff=False)
        return json.loads(self.state["config"])

    def once(self, what: object, compute: Callable[[], Any]) -> Any:
        """Computes a fact of the pretrained model. Those of a commit on the hub never change, and so are cached."""
        _, commit = self._pinned()
        is_fixed = commit and self.pretrained and not self.settings.tokenizer
        key = (commit, what, package_version("transformers"))
        return remembered("backbones", key, compute) if is_fixed else compute()

    def file(self, name: str, model: str = "") -> Path | None:
        """Finds a file in the model's folder or repository, if it is there. The first one pins the commit."""
        repository, commit = self._pinned(model)
        file = model_file(f"{repository}@{commit}" if commit else model or self.name, name)
        if file and not commit and not Path(repository).exists():
            self.state.setdefault("revisions", {})[repository] = file.parent.name
            log.info("Using %s@%s", repository, file.parent.name)
        return file

    def _open_clip_config(self) -> str:
        """Gives open_clip's configuration, or "" if the model is not open_clip's or transformers has it too."""
        usual = self.file("config.json")
        if (usual and "model_type" in read_json(usual)) or not (file := self.file(open_clip_towers.CONFIG)):
            return ""
        return json.dumps(open_clip_towers.described(read_json(file), self.name))

    def is_open_clip(self) -> bool:
        """Whether the model comes from `open_clip`, and not from `transformer`."""
        return self._config()["model_type"] == open_clip_towers.KIND

    def kind(self, kinds: Sequence[str]) -> str:
        """Gives the type of the transformers model, and refuses one that is not among these `kinds`."""
        if (kind := self._config()["model_type"]) not in kinds:
            raise UserError(f"{self._flag} {self.name} is a {kind} model. Choose one of the kinds {', '.join(kinds)}.")
        return kind

    def native_side(self) -> int:
        """The side of the square images that the backbone was trained on."""
        if not self.is_open_clip():
            return towers.native_side(self.kind(towers.KINDS), self._config()["vision_config"])
        size = self._config()["model_cfg"]["vision_cfg"].get("image_size", 224)
        return size if isinstance(size, int) else size[0]

    def open_clip(self) -> "CustomTextCLIP":
        """Builds the backbone with open_clip."""
        with fetching(self.name, self._fix):
            weights = next(filter(None, map(self.file, open_clip_towers.WEIGHTS)), None) if self.pretrained else None
            if self.pretrained and not weights:
                raise UserError(f"{self.name} has no weights: neither {' nor '.join(open_clip_towers.WEIGHTS)}.")
            return open_clip_towers.build_open_clip(self._config(), weights)

    def first_position(self) -> int:
        """The position id of a caption's first token. RoBERTa counts from past the padding id."""
        config = self._config()
        return config["pad_token_id"] + 1 if "roberta" in config["model_type"] else 0

    def text_length(self) -> int:
        """Tokens kept of a caption: `max_length`, or as many as the text model has positions."""
        if self.name == "bilstm":
            return self.settings.max_length
        config = self._config()
        positions = config.get("text_config", config).get("max_position_embeddings", self.settings.max_length)
        return min(self.settings.max_length, positions - self.first_position())

    def transformer(self, kinds: Sequence[str]) -> "PreTrainedModel":
        """Builds the transformers model, which must be of one of these `kinds`."""
        self.kind(kinds)
        if not self.pretrained:
            from transformers.initialization import no_init_weights

            # Drawing random weights for a large model takes longer than reading the saved ones.
            with quiet_transformers() as library, no_init_weights() if self._weights_follow else nullcontext():
                return library.AutoModel.from_config(
                    library.AutoConfig.for_model(**self._config()), dtype=torch.float32
                )
        with fetching(self.name, self._fix):
            model, report = self._from_pretrained(
                "AutoModel",
                dtype=torch.float32,
                use_kernels=False,  # or a GPU would download and run code from the hub
                output_loading_info=True,
                ignore_mismatched_sizes=True,  # they are refused below, by name
            )
        unfilled = [*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]
        if unfilled := sorted(key for key in unfilled if not key.startswith("pooler.")):  # BERT's pooler is not used
            raise UserError(
                f"{self._flag} {self.name} has no weights that fit {unfilled[0]} ({len(unfilled)} tensors in all), so "
                "they would stay random. Give a model that transformers saved whole, or add --no_pretrained."
            )
        if self.settings.backbone and (unused := sorted(report["unexpected_keys"])):  # a BERT's are pretraining heads
            raise UserError(f"--backbone {self.name} holds {unused[0]}, which would be ignored. Merge it or remove it.")
        return model.train()

    def pixel_statistics(self, usual: Statistics) -> Statistics:
        """The mean and deviation that the backbone was trained with. One with no processor has the `usual` ones."""
        if self.pretrained and self.settings.pixel_statistics == "processor":
            stated = self._processor_config()
            own = [np.broadcast_to(stated.get(f"image_{name}") or one, 3) for name, one in usual._asdict().items()]
            if not np.allclose(own, usual):
                self.state["pixel_statistics"] = np.array(own, float).tolist()
        return Statistics._make(map(tuple, self.state.get("pixel_statistics", usual)))

    def _processor_config(self) -> Plain:
        if self.is_open_clip():
            return {f"image_{key}": value for key, value in self._config()["preprocess_cfg"].items()}
        repository, revision = self._pinned()
        with suppress(OSError), quiet_transformers() as library:
            return library.ImageProcessingMixin.get_image_processor_dict(repository, revision=revision)[0]
        return {}

    def tokenizer(self) -> Tokenizer:
        """The text model's own tokenizer. For the Bi-LSTM, one over the words of the training captions."""
        if "tokenizer" not in self.state:
            fix = self._fix
            if self.settings.tokenizer or "position_grid" in self.state:  # an imported model, which is whole otherwise
                fix = "The model needs its tokenizer. Check the connection, or give --tokenizer a hub id or a folder."
            with fetching(self.settings.tokenizer or self.name, fix):
                self.state["tokenizer"] = self.once("tokenizer", self._describe_tokenizer)
        return Tokenizer(self.state["tokenizer"])

    def _describe_tokenizer(self) -> TokenizerRecord:
        if self.name == "bilstm":
            if self.settings.vocab_path:
                return Tokenizer.describe_words(read_vocabulary(self.settings.vocab_path))
            return Tokenizer.describe_words(build_vocabulary(self._training_captions(), self.settings.min_word_count))
        config = self._config()
        cleaning = CLEANING.get(config["model_type"], "none")
        if self.is_open_clip():
            text = config["model_cfg"]["text_cfg"]
            if not text.get("hf_tokenizer_name"):
                with quiet_transformers() as library:
                    return Tokenizer.describe(library.CLIPTokenizer(*open_clip_towers.clip_vocabulary()), "clip")
            cleaning = open_clip_towers.CLEANING[text.get("tokenizer_kwargs", {}).get("clean", "whitespace")]
        source = self._from_pretrained("AutoTokenizer", self.settings.tokenizer)
        known = config.get("text_config", config).get("vocab_size", len(source))
        if self.settings.tokenizer and (len(source) > known or (cleaning == "clip" and len(source) != known)):
            raise UserError(
                f"--tokenizer {self.settings.tokenizer} has {len(source):,} tokens, but the model was made for "
                f"{known:,}. Give the model's own tokenizer."
            )
        record = Tokenizer.describe(source, cleaning)
        if self.is_open_clip() and text.get("tokenizer_kwargs", {}).get("strip_sep_token"):  # as CLIPA was trained
            record["suffix"] = [record["pad"] if token == source.sep_token_id else token for token in record["suffix"]]
        return record

    def word_ids(self, tokenizer: Tokenizer) -> list[int]:
        """The ordinary token ids that occur in the training captions."""
        if "word_ids" not in self.state:
            seen = {token for caption in self._training_captions() for token in tokenizer.encode(caption)}
            self.state["word_ids"] = sorted(seen - tokenizer.special_ids) or [tokenizer.mask_id]
        return self.state["word_ids"]

    def _training_captions(self) -> Sequence[str]:
        if self._captions is not None:  # training passes them in, but NAFS's `Model(args)` has only the data's folder
            return self._captions
        return load_annotations(self.settings.image_dir, self.settings.anno_dir).table_of("train").captions
