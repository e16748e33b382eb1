"""What a sentence claims about a person, and swapping its colours."""

import pytest

from tbps.datasets.claims import claims_of, only_claim, with_colours_swapped


@pytest.mark.parametrize(
    ("sentence", "top", "bottom"),
    [
        ("white top, black trousers", ("white",), ("black",)),
        ("black hair white short-sleeved polo shirt blue denim shorts red shoes", ("white",), ("blue",)),
        ("His shirt is dark blue and his trousers are white", ("blue", "black"), ("white",)),
        ("a red and white striped T-shirt with a green logo, and jeans", ("red", "white"), None),
        ("a blue jacket over a grey shirt, pink sneakers and shorts", ("blue", "gray"), None),
        ("a yellow dress", ("yellow",), ("yellow",)),
    ],
)
def test_a_colour_goes_with_its_own_garment(sentence, top, bottom):
    found = {claim.question: claim.answers for claim in claims_of(sentence)}
    assert (found.get("top colour"), found.get("bottom colour")) == (top, bottom)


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
