"""Matching of numbers and codes in the query of `/forget about`."""

import random
import string

import pytest

from knowledge.search.lexicon import get_shared_lexicon
from memory.erasure.query_matcher import QueryMatcher

SEPARATORS = ["", "", "", " ", "-", " - ", "/", ".", "_", "\n    ", "\u00a0", "\u2013", ") ", "\u200b", "**"]


def matches_query(query, text):
    return QueryMatcher(query, get_shared_lexicon().get_word_rarities).matches_text(text)


@pytest.mark.parametrize(
    ("first_form", "second_form"),
    [
        ("DE89370400440532013000", "DE89 3704 0044 0532 0130 00"),
        ("my IBAN gb29nwbk60161331926819", "my IBAN GB29 NWBK 6016 1331 9268 19"),
        ("4111111111111111", "4111 - 1111 - 1111 - 1111"),
        ("03012345678", "030/12345678"),
        ("phone 03012345678", "phone (030) 123 456 78"),
        ("030 7654321", "+49 30 7654321"),
        ("07700900123", "+447700900123"),
        ("0049 30 7654321", "030/7654321"),
        ("+49 (0)30 7654321", "+49307654321"),
        ("09012345678", "０９０ー１２３４ー５６７８"),
        ("SW1A1AA", "SW1A 1AA"),
        ("qwhzplmkvbnrtyxc", "qwhz plmk vbnr tyxc"),
        ("4719", "٤٧١٩"),
    ],
)
def test_query_matcher_finds_code_in_either_direction(first_form, second_form):
    assert matches_query(first_form, f"It is {second_form}, thanks")
    assert matches_query(second_form, f"It is {first_form}, thanks")


@pytest.mark.parametrize(
    ("query", "text"),
    [
        ("1030", "at 10:30"),
        ("4111 2222", "2222 and 4111"),
        ("03012345678", "030/123456789"),
        ("030 7654321", "invoice 49307654321"),
        ("030 7654321", "+49 40 7654321"),
        ("DE89 3704 0044", "DE89 3704 0045"),
        ("card 4719", "room 4719"),
        ("therapist", "the rapist"),
        ("?!", "?!"),
    ],
)
def test_query_matcher_rejects_different_code(query, text):
    assert not matches_query(query, text)


def test_query_matcher_ignores_random_separators():
    rng = random.Random(0)

    def insert_separators(code):
        return "".join(character + rng.choice(SEPARATORS) for character in code)

    for _ in range(300):
        alphabet = rng.choice([string.digits, string.digits + string.ascii_uppercase])
        code = "".join(rng.choices(alphabet, k=rng.randint(5, 18))) + rng.choice(string.digits)
        query = insert_separators(code)
        assert matches_query(query, f"It is {insert_separators(code)} now"), query
        assert not matches_query(code, f"It is {insert_separators(code[:-1])} now"), code
