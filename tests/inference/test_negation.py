"""How the negations are taken out of a sentence."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tbps.datasets.claims import claims_of
from tbps.inference.language import negation
from tbps.inference.language.negation import understand

READINGS = {
    "a cup in the hand not holding his bag": "a cup in the hand his bag; IGNORED not holding",
    "no backpack": "a person; NOT backpack",
    "A man without a safety vest": "A man; NOT a safety vest",
    "a woman in a red coat, no backpack, black trousers": "a woman in a red coat, black trousers; NOT backpack",
    "man no backpack red shirt": "man red shirt; NOT backpack",
    "a man who isn\u2019t wearing a hat or carrying a bag walks by": "a man walks by; NOT a hat; NOT a bag",
    "a man with neither hat nor bag in a white shirt": "a man in a white shirt; NOT hat; NOT bag",
    "without a hat, a bag or a backpack, in blue jeans": "in blue jeans; NOT a hat; NOT a bag; NOT a backpack",
    "no hat, red shirt, blue or black jeans": "red shirt, blue or black jeans; NOT hat",
    "a man with no backpack and a red shirt": "a man and a red shirt; NOT backpack",
    "a man without a hat and glasses": "a man; NOT a hat; NOT glasses",
    "a man with a backpack but no hat": "a man with a backpack; NOT hat",
    "a blue shirt, not a red one": "a blue shirt; NOT a red shirt",
    "a shirt that is neither red nor blue": "a shirt; NOT red shirt; NOT blue shirt",
    "not wearing a red or blue shirt": "a person; NOT a red shirt; NOT blue shirt",
    "a person without a black and white shirt": "a person; NOT a black and white shirt",
    "a person not in a long-sleeved top": "a person; NOT a long-sleeved top",
    "a woman in a skirt rather than trousers": "a woman in a skirt; NOT trousers",
    "a man not riding a bicycle, in a blue cap": "a man, in a blue cap; NOT a bicycle",
    "a woman (no bag) in a pink dress": "a woman in a pink dress; NOT bag",
    "A MAN WITH NO HAT ON": "A MAN; NOT HAT",
    "a man, but not the one with the backpack": "a man; NOT the backpack",
    "a boy who isn't carrying any kind of bag": "a boy; NOT bag",
    "a backpack-less man": "a man; NOT backpack",
    "a hatless man": "a man; NOT hat",
    "a tall man. He does not appear to have a bag on his shoulder.": "a tall man; NOT a bag",
    "a girl who is not carrying anything": "a girl; NOT bag; NOT backpack",
    "a boy, a backpack is not visible": "a boy; NOT backpack",
    "man, hat: no, red shirt": "man, red shirt; NOT hat",
    "A man. I'm not sure if he had a hat. Red shoes": "A man. Red shoes; IGNORED I'm not sure if he had a hat",
    "a woman, not without a hat": "a woman; IGNORED not without a hat",
    "a man not in red": "a man; NOT red clothes",
    "a red, not blue, shirt": "a red, shirt; NOT blue shirt",
    "a man with nothing on his head": "a man; NOT hat",
    "a man who is not wearing a poncho": "a man; NOT a poncho",
    "white jacket no hood black trousers": "white jacket black trousers; NOT hood",
    "green coat - no black bag": "green coat; NOT black bag",
    # An exception to a colour is wanted.
    "all in black, except for his white shoes": "all in black, with his white shoes",
    "dark all over other than pink boots": "dark all over with pink boots",
    "a red shirt, any trousers except jeans": "a red shirt, any trousers; NOT jeans",
    "men in red except the one with a hat": "men in red; NOT a hat",
    # Only what can be seen on a person is ruled out, and nothing that is wanted goes with the rest.
    "the bag is not quite visible": "the bag; IGNORED is not quite visible",
    "her arm is not fully raised": "her arm; IGNORED is not fully raised",
    "the hood is not up": "the hood; IGNORED is not up",
    "you can't see her face": "a person; IGNORED you can't see her face",
    "her shoes are not visible": "her shoes; IGNORED are not visible",
    "the gender cannot be determined": "the gender; IGNORED cannot be determined",
    "a young woman walks with someone who is not visible": (
        "a young woman walks with someone; IGNORED who is not visible"
    ),
    "jacket not zipped black trousers": "jacket black trousers; IGNORED not zipped",
    "a man without a red sombrero": "a man; IGNORED without a red sombrero",
    "unknown if he had a backpack": "a person; IGNORED unknown if he had a backpack",
    # Lists and exceptions
    "a man without a jacket, coat or sweater": "a man; NOT a jacket; NOT coat; NOT sweater",
    "a man not wearing red, blue or green": "a man; NOT red clothes; NOT blue clothes; NOT green clothes",
    "a man with no beard, mustache or glasses": "a man; NOT beard; NOT mustache; NOT glasses",
    "a man with no luggage except a backpack": "a man, with a backpack; NOT luggage",
    "a man in blue jeans and a top other than red": "a man in blue jeans and a top; NOT red top",
    "blue jeans and a top other than red or green": "blue jeans and a top; NOT red top; NOT green top",
    "men in a green t-shirt except those with a backpack": "men in a green t-shirt; NOT a backpack",
    "men without hats except the one with a bag": "men; NOT hats; NOT a bag",
    "a man with no hat wearing something other than jeans": "a man wearing something; NOT hat; NOT jeans",
    "his jacket is not black, blue or gray jeans": "his jacket, blue or gray jeans; NOT black jacket",
    # Forms and shorthand
    "Hat: no Backpack: yes": "Backpack; NOT Hat",
    "Shirt: red Pants: blue Hat: N Shoulder bag: no": "Shirt: red, Pants: blue; NOT Hat; NOT Shoulder bag",
    "backpack: N/A": "a person; IGNORED backpack: unknown",
    "red top, hat? not sure": "red top; IGNORED hat? not sure",
    "w/out backpack": "a person; NOT backpack",
    "man w/backpack w/o hat": "man with backpack; NOT hat",
    "blk shirt, wht shorts": "black shirt, white shorts",
    # A minus, and other languages
    "-backpack": "a person; NOT backpack",
    'man -red shirt -"safety vest" jeans': "man, jeans; NOT red shirt; NOT safety vest",
    "男人 -背包": "男人; NOT 背包",
    "eine Person ohne Rucksack": "eine Person; NOT Rucksack",
    "hombre sin mochila": "hombre; IGNORED sin mochila",
}


@pytest.mark.parametrize("sentence", READINGS)
def test_how_a_negation_is_read(sentence):
    assert str(understand(sentence)) == READINGS[sentence]


@pytest.mark.parametrize(
    "sentence",
    [
        "a no. 7 jersey",
        'a shirt that says "no fear"',
        "not only tall but thin",
        "a notebook,  and a knot. ",
        "an unknown man - dark-haired, tank top, at -5 degrees",
    ],
)
def test_a_sentence_with_no_negation_stays_as_it_is(sentence):
    assert understand(sentence) == (sentence, (), (), ())


@pytest.mark.parametrize(
    ("sentence", "part"),
    [
        ("没有背包的人", "没有背包的人"),
        ("a man без рюкзака", "без рюкзака"),
        ("mujer con chaqueta roja", "mujer con chaqueta roja"),
        ("two people, one in red, the other in green", "two people"),
        ("a prpl shirt", "prpl"),
        ("whtie shorts", "whtie"),
        ("a coat that is not buttoned", "that is not buttoned"),
    ],
)
def test_a_part_that_is_not_understood_is_named(sentence, part):
    (warning,) = understand(sentence).warnings()
    assert f'did not understand "{part}"' in warning and "minus" in warning


NEGATIONS = {word for tag in "Nnm" for word in negation.WORDS_BY_TAG[tag]}
VOCABULARY = sorted({word for own in negation.WORDS_BY_TAG.values() for word in sorted(own)[:6]} | {*".(", "odd"})


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from([*VOCABULARY, *["no", "not", "or", "and", ","] * 20]), min_size=1, max_size=12))
def test_no_negation_is_left_for_the_model_to_read(some):
    understood = understand(sentence := " ".join(some))
    assert understood.unwanted or understood.left_out or not NEGATIONS & set(some) or "nothing but" in sentence
    if "nothing but" not in sentence:
        assert not NEGATIONS & set(re.findall(r"[\w/]+", " ".join([understood.wanted, *understood.unwanted])))
    for phrase in (understood.wanted, *understood.unwanted):
        assert all(claim.words in phrase and claim.answers for claim in claims_of(phrase))
