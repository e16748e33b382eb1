"""One tokenizer class for words and word pieces, made from plain data that a checkpoint can hold.

Search with an ONNX export uses it too, so it must not import PyTorch.
"""

import hashlib
import html
import json
import re
import string
from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING, Any, NotRequired, TypedDict

import tokenizers

from tbps.datasets.vocabulary import UNSPACED, split_words
from tbps.datasets.words import words_with_letters
from tbps.utils import UserError, refusing
from tbps.utils.cache import remembered

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

PROBE = "A Woman in a red T-shirt, carrying two backpacks."
DROPPED_PUNCTUATION = r'[.!"()*#:;~]'


def clean_caption(caption: str) -> str:
    """Prepares a caption as TBPS-CLIP does: in lower case, without most punctuation, and cut to 77 words."""
    return " ".join(re.sub(DROPPED_PUNCTUATION, " ", caption.lower()).split()[:77])


class TokenizerRecord(TypedDict):
    """A tokenizer as plain data. It has either `words` or `pieces`."""

    words: NotRequired[str]  # a JSON object of word to id
    pieces: NotRequired[str]  # the JSON of the tokenizers library
    prefix: list[int]
    suffix: list[int]
    pad: int
    mask: int
    special: list[int]
    cleaning: str  # clip, canonical, whitespace, lower or none; for words, spaced or none


class Tokenizer:
    """Turns text into ids, in the same way in training, testing and search."""

    def __init__(self, state: TokenizerRecord) -> None:
        self.state = state
        self.prefix = state["prefix"]  # the start token, if any
        self.suffix = state["suffix"]  # the end token, if any
        self.pad_id = state["pad"]
        self.mask_id = state["mask"]
        self.special_ids = frozenset(state["special"])
        if "words" in state:
            self._ids: dict[str, int] = json.loads(state["words"])

    @cached_property
    def size(self) -> int:
        """One more than the highest id."""
        return max(self._ids.values()) + 1 if "words" in self.state else self._pieces.get_vocab_size()

    @cached_property
    def _pieces(self) -> tokenizers.Tokenizer:
        with refusing("Cannot open the model's tokenizer", "It is damaged: copy the model again."):
            pieces = tokenizers.Tokenizer.from_str(self.state["pieces"])
        pieces.no_padding()
        pieces.no_truncation()
        pieces.encode_special_tokens = True  # "[SEP]" in a caption is text
        return pieces

    @cached_property
    def _ascii_pieces(self) -> tokenizers.Tokenizer:
        """Gives the same ids for ASCII text. SigLIP 2's, which knows every script, then loads in half the time."""
        whole = self.state["pieces"]
        if self.state["cleaning"] != "lower" or '"byte_fallback":true' not in whole or '"merges":[[' not in whole:
            return self._pieces
        pieces = remembered("backbones", hashlib.sha256(whole.encode()).digest(), lambda: _for_ascii(whole))
        return Tokenizer({**self.state, "pieces": pieces})._pieces

    def __reduce__(self) -> tuple[type, tuple[TokenizerRecord]]:
        return Tokenizer, (self.state,)

    @staticmethod
    def describe_words(vocabulary: dict[str, int]) -> TokenizerRecord:
        """Makes the record of a tokenizer of whole words. Id 0 pads and 1 is unknown, so an id is the index plus 2."""
        words = json.dumps({word: index + 2 for word, index in vocabulary.items()})
        # A vocabulary that has Chinese words, and not only characters, is for captions that come split already.
        form = "spaced" if {len(word) for word in vocabulary if UNSPACED.search(word)} == {1} else "none"
        return {"words": words, "prefix": [], "suffix": [], "pad": 0, "mask": 1, "special": [0, 1], "cleaning": form}

    @staticmethod
    def describe(source: "PreTrainedTokenizerBase", cleaning: str) -> TokenizerRecord:
        """Makes the record of a tokenizer of the transformers library."""
        if len(source) <= len(source.all_special_ids):
            raise UserError(f"{source.name_or_path} has no tokenizer files. Save its tokenizer into that folder too.")
        framed = source("a").input_ids
        bare = source("a", add_special_tokens=False).input_ids
        start = next(i for i in range(len(framed)) if framed[i : i + len(bare)] == bare)
        pad = 0 if cleaning == "clip" else source.pad_token_id or 0  # as OpenAI's CLIP pads
        pieces = source.backend_tokenizer if source.is_fast else _from_sentencepiece(source.sp_model)
        return {
            "pieces": pieces.to_str(),
            "prefix": framed[:start],
            "suffix": framed[start + len(bare) :],
            "pad": pad,
            "mask": next(i for i in (source.mask_token_id, source.unk_token_id, pad) if i is not None),
            "special": sorted({*source.all_special_ids, pad}),
            "cleaning": cleaning,
        }

    def _clean(self, text: str) -> str:
        text = text.encode(errors="replace").decode()  # half an emoji is not text that tokenizers accepts
        if (cleaning := self.state["cleaning"]) == "none":
            return text
        if cleaning != "lower":
            import ftfy

            text = html.unescape(ftfy.fix_text(text))
        if cleaning == "canonical":
            text = text.replace("_", " ").translate(str.maketrans("", "", string.punctuation))
        return " ".join((text if cleaning == "whitespace" else text.lower()).split())

    def _spaced(self, text: str) -> str:
        return UNSPACED.sub(r" \g<0> ", text) if self.state["cleaning"] == "spaced" else text

    def encode(self, text: str) -> list[int]:
        """Turns text into ids, without start and end tokens."""
        if "words" in self.state:
            return [self._ids.get(word, self.mask_id) for word in split_words(self._spaced(text))] or [self.mask_id]
        pieces = self._ascii_pieces if text.isascii() and "_pieces" not in vars(self) else self._pieces
        return pieces.encode(self._clean(text), add_special_tokens=False).ids

    def pieces(self, text: str) -> list[str]:
        """The text of each of `encode`'s ids."""
        text = self._clean(text)
        return [text[start:end] for start, end in self._pieces.encode(text, add_special_tokens=False).offsets]

    def unknown_words(self, text: str) -> list[str]:
        """The words that become the unknown token, or that have to be spelled in bytes."""
        words = {word: self.encode(word) for word in words_with_letters(self._spaced(text))}
        unknown = self.special_ids - {self.pad_id}  # CLIP pads with an ordinary token
        return [word for word, ids in words.items() if not unknown.isdisjoint(ids) or len(ids) > len(word) + 1]

    @cached_property
    def digest(self) -> str:
        """A hash of the vocabulary and of how it is applied, whichever version saved the tokenizer."""
        vocabulary = self._ids if "words" in self.state else self._pieces.get_vocab()
        described = sorted(vocabulary.items()), self.padded(self.encode(PROBE), 100)
        return hashlib.sha256(json.dumps(described).encode()).hexdigest()[:32]

    def room(self, length: int) -> int:
        """How many of `length` positions the start and end tokens leave for the text."""
        return length - len(self.prefix) - len(self.suffix)

    def count_cut(self, texts: Iterable[str], length: int) -> int:
        """Counts the texts that are too long for `length` positions."""
        return sum(len(self.encode(text)) > self.room(length) for text in texts)

    def padded(self, ids: list[int], length: int, *, keep_end: bool = True) -> tuple[list[int], int]:
        """Adds start and end tokens, and cuts or pads to `length`. Also returns the count before padding."""
        framed = (self.prefix + (ids[: self.room(length)] if keep_end else ids) + self.suffix)[:length]
        return framed + [self.pad_id] * (length - len(framed)), len(framed)


@refusing("Cannot open the model's tokenizer", "It is damaged: copy the model again.")
def _for_ascii(pieces: str) -> str:
    """Leaves out the tokens and merges that lower-case ASCII text cannot reach. A space is written as ▁."""
    model = (content := json.loads(pieces))["model"]
    model["vocab"] = {token: number for token, number in model["vocab"].items() if token.replace("▁", "").isascii()}
    model["merges"] = [f"{a} {b}" for a, b in model["merges"] if a + b in model["vocab"] and (a + b).lower() == a + b]
    return json.dumps(content, ensure_ascii=False)


def _from_sentencepiece(model: Any) -> tokenizers.Tokenizer:
    """Rebuilds the first SigLIP's tokenizer, which transformers has only in Python. It drops punctuation."""
    vocabulary = [(model.id_to_piece(i), model.get_score(i)) for i in range(model.get_piece_size())]
    pieces = tokenizers.Tokenizer(tokenizers.models.Unigram(vocabulary, model.unk_id()))
    normalizers = tokenizers.normalizers
    pieces.normalizer = normalizers.Sequence(
        [
            normalizers.Replace(tokenizers.Regex(f"[{re.escape(string.punctuation)}]"), ""),
            normalizers.NFKC(),
            normalizers.Replace(tokenizers.Regex(r"\s+"), " "),
            normalizers.Strip(),
        ]
    )
    pieces.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    return pieces
