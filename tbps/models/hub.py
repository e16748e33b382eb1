"""Everything that comes from the Hugging Face hub or a model folder, and the copy that a checkpoint keeps of it."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from tbps.datasets.annotations import load_annotations
from tbps.datasets.vocabulary import build_vocabulary, read_vocabulary
from tbps.errors import UserError, first_line
from tbps.models.tokenizer import Tokenizer
from tbps.settings import Settings

CLEANING = {"clip": "clip", "siglip": "lower", "siglip2": "lower"}  # as each family's training text was


@contextmanager
def fetching(name: str, fix: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # the hub's client, the parsers and the file formats share no error class
        raise UserError(f"Cannot download or open {name}: {first_line(error).rstrip('.')}. {fix}") from None


def _transformers() -> Any:
    import transformers  # takes seconds, and the Bi-LSTM does without

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


class Parts:
    """Hands a model its third-party parts. `state` then builds them again, without weights, files or a network."""

    def __init__(
        self, settings: Settings, state: dict[str, Any] | None = None, captions: Sequence[str] | None = None
    ) -> None:
        self.settings, self.state, self._captions = settings, dict(state or {}), captions
        self.name = settings.backbone or settings.language_model
        self.pretrained = settings.pretrained and state is None
        self._weights_follow = state is not None
        self._flag = "--backbone" if settings.backbone else "--language_model"
        self._fix = f"Check the name and the connection, or give {self._flag} a folder that holds the model."

    def _once(self, key: str, make: Callable[[], Any]) -> Any:
        if key not in self.state:
            with fetching(self.name, self._fix):
                self.state[key] = make()
        return self.state[key]

    def _config(self) -> dict[str, Any]:
        def fetch() -> str:
            return _transformers().AutoConfig.from_pretrained(self.name).to_json_string(use_diff=False)

        return json.loads(self._once("config", fetch))

    def first_position(self) -> int:
        """RoBERTa counts its positions from past the padding id."""
        config = self._config()
        return config["pad_token_id"] + 1 if "roberta" in config["model_type"] else 0

    def text_length(self) -> int:
        """Tokens kept of a caption: `max_length`, or as many as the text model has positions."""
        if self.name == "bilstm":
            return self.settings.max_length
        config = self._config()
        positions = config.get("text_config", config).get("max_position_embeddings", self.settings.max_length)
        return min(self.settings.max_length, positions - self.first_position())

    def transformer(self, kinds: Sequence[str]) -> Any:
        library, values = _transformers(), self._config()
        if (kind := values.pop("model_type")) not in kinds:
            raise UserError(f"{self._flag} {self.name} is a {kind} model. Choose one of the kinds {', '.join(kinds)}.")
        if not self.pretrained:
            from transformers.initialization import no_init_weights

            config = library.AutoConfig.for_model(kind, **values)
            # Drawing random weights for a large model takes longer than reading the saved ones.
            with no_init_weights() if self._weights_follow else nullcontext():
                return library.AutoModel.from_config(config, dtype=torch.float32)
        with fetching(self.name, self._fix):
            return library.AutoModel.from_pretrained(self.name, dtype=torch.float32).train()

    def tokenizer(self) -> Tokenizer:
        def describe() -> dict[str, Any]:
            if self.name != "bilstm":
                cleaning = CLEANING.get(self._config()["model_type"], "none")
                return Tokenizer.describe(_transformers().AutoTokenizer.from_pretrained(self.name), cleaning)
            if self.settings.vocab_path:
                return Tokenizer.describe_words(read_vocabulary(self.settings.vocab_path))
            return Tokenizer.describe_words(build_vocabulary(self._training_captions(), self.settings.min_word_count))

        return Tokenizer(self._once("tokenizer", describe))

    def word_ids(self, tokenizer: Tokenizer) -> list[int]:
        """The ordinary token ids that occur in the training captions."""

        def collect() -> list[int]:
            seen = {token for caption in self._training_captions() for token in tokenizer.encode(caption)}
            return sorted(seen - tokenizer.special_ids) or [tokenizer.mask_id]

        return self._once("word_ids", collect)

    def _training_captions(self) -> Sequence[str]:
        if self._captions is None:
            records = load_annotations(self.settings.image_dir, self.settings.anno_dir).split("train")
            self._captions = [caption for record in records for caption in record.captions]
        return self._captions
