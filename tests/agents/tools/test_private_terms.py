import random
from functools import partial

from agents.tools.private_terms import TermSources, find_private_terms
from knowledge.search.lexicon import get_shared_lexicon

find_terms = partial(
    find_private_terms,
    get_rarities=lambda words: get_shared_lexicon().get_word_rarities(words),
    current_year=2030,
    include_unknown_codes=False,
)


def test_private_number_is_found_in_any_grouping_unless_the_request_has_it():
    rng = random.Random(1)

    def format_grouped(digits):
        return "".join(digit + rng.choice(["", "", " ", "-", "/", " - "]) for digit in digits[:-1]) + digits[-1]

    for _ in range(300):
        number = str(rng.randrange(3000, 10 ** rng.randrange(4, 17)))
        private_text = f"The code is {format_grouped(number)}."
        query = f"what is {format_grouped(number)} for"
        assert number in find_terms(query, TermSources(private_text=private_text, public_text=number))
        assert not find_terms(query, TermSources(private_text=private_text, released_text=query))


def test_common_words_dates_and_the_current_year_are_not_private():
    text = "weather in London 2030 on 2030-05-17"
    assert not find_terms(text, TermSources(private_text=text), include_unknown_codes=True)


def test_rare_word_is_private_only_if_it_comes_from_private_text():
    assert find_terms("about ZORBLATT", TermSources(private_text="Dr Zorblatt")) == ["zorblatt"]
    assert not find_terms("about Zorblatt", TermSources(private_text="Dr Smith"))
    assert not find_terms("about Zorblatt", TermSources(private_text="Dr Zorblatt", public_text="Zorblatt, MD"))
