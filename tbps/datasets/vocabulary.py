"""The word vocabulary that the Bi-LSTM reads with."""

import io
import json
import pickle
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import regex

from tbps.utils import UserError, refusing

WORD = regex.compile(r"\w+|[^\w\s]+")  # `re` would cut a word at a combining accent
# Thai, Lao, Burmese, Khmer, Japanese and Chinese have no spaces between words, so each character counts as one.
UNSPACED = regex.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\U00020000-\U0003ffff]")


def split_words(text: str) -> list[str]:
    """Splits a text into its words and punctuation marks, in lower case, as NLTK's `wordpunct_tokenize` does."""
    return WORD.findall(text.lower())


def build_vocabulary(captions: Iterable[str], min_word_count: int = 0) -> dict[str, int]:
    """Numbers the words that occur often enough, in alphabetical order."""
    counts = Counter(word for caption in captions for word in split_words(UNSPACED.sub(r" \g<0> ", caption)))
    if not (words := sorted(word for word, count in counts.items() if count >= min_word_count)):
        raise UserError(f"No word occurs --min_word_count {min_word_count} times in the training split. Lower it.")
    return {word: index for index, word in enumerate(words)}


class _PlainData(pickle.Unpickler):
    """Reads a pickle of plain data, and refuses one that would run code."""

    def find_class(self, module: str, name: str) -> object:
        raise pickle.UnpicklingError(f"it would run {module}.{name}")


def read_vocabulary(path: str) -> dict[str, int]:
    """Reads a JSON object of word to index, or NAFS's pickle of the same dict."""
    fix = "Give a JSON object of word to index, or a pickle of such a dict."
    with refusing(f"Cannot read --vocab_path {path}", fix):
        content = Path(path).read_bytes()
        is_json = content.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{")
        vocabulary = json.loads(content) if is_json else _PlainData(io.BytesIO(content)).load()
    if not (
        isinstance(vocabulary, dict)
        and vocabulary
        and all(isinstance(word, str) and isinstance(i, int) and 0 <= i < 10**7 for word, i in vocabulary.items())
    ):
        raise UserError(f"--vocab_path {path} is not a vocabulary. {fix}")
    return vocabulary
