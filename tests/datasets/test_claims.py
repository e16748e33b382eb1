"""What a sentence claims about a person, and swapping its colours."""

import pytest

from tbps.datasets.claims import claims_of, only_claim, says_more, with_colours_swapped


@pytest.mark.parametrize(
    ("sentence", "top", "bottom"),
    [
        ("white top, black trousers", ("white",), ("black",)),
        ("black hair white short-sleeved polo shirt blue denim shorts red shoes", ("white",), ("blue",)),
        ("His shirt is dark blue and his trousers are white", ("blue", "black"), ("white",)),
        ("a red and white striped T-shirt with a green logo, and jeans", ("red", "white"), None),
        ("a blue jacket over a grey shirt, pink sneakers and shorts", ("blue", "gray"), None),
        ("a yellow dress", ("yellow",), ("yellow",)),
        ("a blue or a red shirt", ("blue", "red"), None),
        ("black shoes or a red shirt", None, None),
        ("her coat is green or grey", ("green", "gray"), None),
        ("a person in yellow", ("yellow",), None),
        ("a man dressed in dark green, with black shorts", ("green", "black"), ("black",)),
        ("a man in black and white shoes, whose bag is red", None, None),
    ],
)
def test_a_colour_goes_with_its_own_garment(sentence, top, bottom):
    found = {claim.question: claim.answers for claim in claims_of(sentence)}
    assert (found.get("top colour"), found.get("bottom colour")) == (top, bottom)


def test_each_alternative_counts():
    assert [claim.answers for claim in claims_of("a man or woman")] == [("man", "woman")]
    assert [claim.question for claim in claims_of("a man with a hat or a backpack")] == ["gender"]


def test_a_sentence_says_more_if_no_question_covers_a_word():
    assert not any(map(says_more, ["a woman in a red jacket and blue jeans", "a person in yellow", "a man or woman"]))
    assert all(map(says_more, ["a man in a yellow hat", "a bald man", "a black shirt, a black bag", "a striped top"]))


def test_a_negation_rules_out_no_more_than_it_says():
    assert only_claim("a backpack").question == "backpack" and only_claim("a red shirt").answers == ("red",)
    assert not any(map(only_claim, ["a red backpack", "jeans", "a safety vest", "a dark bag"]))


@pytest.mark.parametrize(
    ("caption", "swapped"),
    [
        ("A man in a light blue polo shirt and Black jeans.", "A man in a Black polo shirt and light blue jeans."),
        ("Her skirt is red, with a gray and white top", "Her skirt is gray and white, with a red top"),
        ("a green bag, a white coat, pink shorts", "a green bag, a pink coat, white shorts"),
        ("a navy jacket and blue jeans", None),
        ("a red dress and black shoes", None),
        ("a white shirt and dark trousers", None),
    ],
)
def test_colours_are_swapped_only_where_that_makes_the_caption_wrong(caption, swapped):
    assert with_colours_swapped(caption) == swapped
