"""The captioners that write text or choose attributes, and the tidying of their answers."""

import random

import numpy as np
import pytest
import torch
from PIL import Image

from tbps.adaptation import captioners
from tbps.adaptation.captioners import usable
from tbps.datasets.sentences import Seen, caption_from


@pytest.mark.parametrize(
    ("answer", "kept"),
    [
        (" The image shows a man in a **red** coat. He is walk", "A man in a red coat."),
        ("Assistant: - blue jeans\n- white shirt", "Blue jeans white shirt"),
        ("=a person with a black backpack", "A person with a black backpack"),
        ("", None),
        ("Shirt.", None),
        ("A red shirt and a red shirt and a red shirt and a red shirt and a red shirt.", None),
        ("I'm sorry, I cannot describe this person's clothes.", None),
        ("The person wears [colour] [clothing].", None),
        ("What is this person wearing?", None),
        ("A blurry street with some trees.", None),
        ("The image is too blurry to determine the person's clothing", None),
        ("It is difficult to tell what they wear. The jacket isn't visible.", None),
        ("A man in blue jeans. I cannot see the shoes.", "A man in blue jeans."),
        ("She wears a red coat, but her shoes are not visible.", "She wears a red coat."),
        ("A man in a red jacket and blue jeans, carrying a", "A man in a red jacket and blue jeans."),
    ],
)
def test_answers_are_tidied_or_dropped(answer, kept):
    assert usable([answer, answer]) == ([kept] if kept else [])


def test_an_answer_that_reaches_the_limit_of_tokens_loses_its_unfinished_end(models, monkeypatch):
    captioner = captioners.GenerativeCaptioner(str(models / "blip"), torch.device("cpu"))
    ids = captioner.processor.tokenizer("a person in a red jacket and blue", add_special_tokens=False).input_ids
    monkeypatch.setattr(captioners, "NEW_TOKENS", len(ids))
    monkeypatch.setattr(captioner.model, "generate", lambda **_: torch.tensor([[*ids, ids[-1]], [*ids, 3]]))
    found = captioner.describe([Image.new("RGB", (8, 16))] * 2, 1, 0)
    assert found == [["a person in a red jacket."], ["a person in a red jacket and blue"]]


def test_a_gpu_with_no_bf16_holds_a_captioner_in_fp16():
    kinds = [captioners.weights_dtype(precision, torch.device("mps")) for precision in ("auto", "fp32")]
    assert kinds == [torch.float16, torch.float32]


def test_only_sure_attributes_are_written_down():
    class Knowing:
        batch_size = 1
        encode_texts = encode_images = staticmethod(list)
        unstored = ()

        def score(self, texts, images):
            liked = ("red jacket", "blue jeans", "black jeans", "long dark hair", "empty hands", "plain top")
            return np.array([[any(words in text for words in liked)] for text in texts], float)

    captioner = captioners.AttributeCaptioner(Knowing(), "knowing")
    (seen,) = captioner.attributes([Image.new("RGB", (4, 8))])
    assert {part: found for part, found in seen.items() if any(found)} == {
        "top": Seen("jacket", "red"),
        "bottom": Seen("jeans", ""),
        "hair": Seen("long", "dark"),
    }
    (captions,) = captioner.describe([Image.new("RGB", (4, 8))], 20, 0)
    assert len(usable(captions)) > 12
    assert all("red jacket" in text and "jeans" in text.lower() for text in captions)
    assert not any(word in text for text in captions for word in ("blue", "bag", "shoes"))
    assert caption_from(dict.fromkeys(seen, Seen()), random.Random(0)) == ""


def test_the_colour_of_the_top_does_not_spread_to_the_rest():
    class Dazzled:
        """It gives everything the colour of the image's first pixel."""

        batch_size = 1
        encode_texts = encode_images = staticmethod(list)
        unstored = ()

        def score(self, texts, images):
            colour = "red" if images[0].getpixel((0, 0)) == (255, 0, 0) else "blue"
            liked = [f"{colour} {kind}" for kind in ("dress", "shorts", "shoes", "backpack")]
            return np.array([[any(words in text for words in liked)] for text in texts], float)

    captioner, image = captioners.AttributeCaptioner(Dazzled(), "dazzled"), Image.new("RGB", (4, 8), "red")
    assert captioner.attributes([image])[0]["top"] == Seen("dress", "red")
    image.paste("blue", (0, 4, 4, 8))
    (seen,) = captioner.attributes([image])
    assert [seen[part] for part in ("top", "bottom", "shoes", "bag")] == [
        Seen("", "red"),
        Seen("shorts", "blue"),
        Seen("shoes", "blue"),
        Seen("backpack", ""),
    ]
