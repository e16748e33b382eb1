"""How the negations are taken out of a sentence."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tbps.datasets import words
from tbps.datasets.claims import claims_of
from tbps.inference.language import negation
from tbps.inference.language.negation import understand

READINGS = {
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
    "a man not riding a bicycle, in a blue cap": "a man, in a blue cap; NOT riding a bicycle",
    "a woman (no bag) in a pink dress": "a woman in a pink dress; NOT bag",
    "A MAN WITH NO HAT ON": "A MAN; NOT HAT",
    "a man, but not the one with the backpack": "a man; NOT the backpack",
    "a boy who isn't carrying any kind of bag": "a boy; NOT bag",
    "a backpack-less man": "a man; NOT backpack",
    "a hatless man": "a man; NOT a hat",
    "a tall man. He does not appear to have a bag on his shoulder.": "a tall man; NOT a bag",
    "a girl who is not carrying anything": "a girl; NOT a bag; NOT a backpack",
    "a boy, a backpack is not visible": "a boy; NOT backpack",
    "man, hat: no, red shirt": "man, red shirt; NOT hat",
    "A man. I'm not sure if he had a hat. Red shoes": "A man. Red shoes; IGNORED I'm not sure if he had a hat",
    "a woman, not without a hat": "a woman; IGNORED not without a hat",
}


@pytest.mark.parametrize("sentence", READINGS)
def test_how_a_negation_is_read(sentence):
    assert str(understand(sentence)) == READINGS[sentence]


@pytest.mark.parametrize(
    "sentence", ["a no. 7 jersey", 'a shirt that says "no fear"', "not only tall but thin", "a notebook,  and a knot. "]
)
def test_a_sentence_with_no_negation_stays_as_it_is(sentence):
    assert understand(sentence) == (sentence, (), ())


VOCABULARY = sorted(
    {
        *negation.NEGATIONS,
        *negation.LINKS,
        *negation.PHRASE_ENDS,
        *negation.STAND_INS,
        *words.NOUNS,
        *words.COLOURS,
        *",.:-(",
    }
)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from([*VOCABULARY, *["no", "not", "or", "and", ","] * 20]), min_size=1, max_size=12))
def test_no_negation_is_left_for_the_model_to_read(some):
    understood = understand(sentence := " ".join(some))
    assert understood.wanted == sentence or understood.unwanted or understood.left_out
    if "nothing but" not in sentence:
        assert not negation.NEGATIONS & set(re.findall(r"[\w/]+", " ".join([understood.wanted, *understood.unwanted])))
    for phrase in (understood.wanted, *understood.unwanted):
        assert all(claim.words in phrase and claim.answers for claim in claims_of(phrase))
