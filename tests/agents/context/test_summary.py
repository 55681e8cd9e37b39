import random
from types import SimpleNamespace

import pytest

from agents.context.summary import compose_summary
from agents.prompts.tokens import approximate_tokens
from memory.summary_text import REQUIRED_HEADINGS, parse_sections
from tests.agents.context.sample_text import generate_prose

EDGE_CASE_LINES = ["## Topics", "**Decisions:**", "# key facts", "## Identifiers", "", "- " + "長" * 900, "x" * 5000]


def generate_malformed_summary(rng):
    return "\n".join(rng.choice([*EDGE_CASE_LINES, generate_prose("en", rng)]) for _ in range(rng.randrange(30)))


@pytest.mark.parametrize("seed", range(40))
def test_summary_has_required_sections_and_fits_token_limit(seed):
    rng = random.Random(seed)
    generated_summary = generate_malformed_summary(rng)
    previous_summary = generate_malformed_summary(rng)
    max_tokens = rng.randint(80, 1800)

    summary = compose_summary(previous_summary, generated_summary, [], max_tokens, approximate_tokens)

    assert approximate_tokens(summary) <= max_tokens
    for heading in REQUIRED_HEADINGS:
        assert f"## {heading}" in summary
    recomposed_summary = compose_summary("", summary, [], 10**6, approximate_tokens)
    assert parse_sections(recomposed_summary)["Topics"] == parse_sections(summary)["Topics"]


def test_summary_extracts_identifiers_and_retains_earlier_ones():
    text = "https://example.org/a?b=1, a@example.org, ~/notes/tax.md; pay €40.50 or 12 USD, PIN 4417 in 2027."
    user_message = SimpleNamespace(role="user", text=text, speaker="")
    assistant_message = SimpleNamespace(role="assistant", text="Order ZX-9001.")

    first_summary = compose_summary("", "- a topic", [user_message], 1800, approximate_tokens)
    second_summary = compose_summary(first_summary, "- another", [assistant_message], 1800, approximate_tokens)

    expected = ["https://example.org/a?b=1", "a@example.org", "~/notes/tax.md", "€40.50", "12 USD", "4417", "ZX-9001"]
    assert parse_sections(second_summary)["Identifiers"] == [f"- {identifier}" for identifier in expected]
