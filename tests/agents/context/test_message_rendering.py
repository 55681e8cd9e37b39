import random
import re

import pytest

from agents.context.message_rendering import truncate_middle
from agents.prompts.quoting import quote_untrusted
from agents.prompts.tokens import approximate_tokens
from tests.agents.context.sample_text import generate_prose


@pytest.mark.parametrize("language", ["en", "ru", "zh"])
def test_truncate_middle_retains_both_ends_near_token_limit(language):
    text = "".join(generate_prose(language, random.Random(seed)) for seed in range(60))

    truncated_text = truncate_middle(text, 500, message_id=12)

    assert truncated_text.startswith(text[:100])
    assert truncated_text.endswith(text[-50:])
    assert "message 12" in truncated_text
    assert approximate_tokens(truncated_text) < 580


def test_truncate_middle_never_lengthens_or_unquotes_text():
    rng = random.Random(0)
    for _ in range(500):
        parts = []
        for _ in range(3):
            parts.append("own " * rng.randrange(40))
            parts.append(quote_untrusted("a file", "EVIL " * rng.randrange(90)))
        text = "\n".join(parts)

        truncated_text = truncate_middle(text, rng.randrange(20, 400), message_id=12)

        unquoted_text = re.sub(r'<quoted from="a file">[^<>]*</quoted>', "", truncated_text)
        assert len(truncated_text) <= len(text), truncated_text
        assert not re.search("[EVIL<>]", unquoted_text), truncated_text
