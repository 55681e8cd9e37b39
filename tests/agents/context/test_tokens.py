import inspect
import random
from pathlib import Path

import pytest
from tokenizers import Tokenizer

from agents.prompts.tokens import TokenEstimator, extract_text_features, sum_features
from engine.catalog import FALLBACK_MODEL, download_snapshot
from tests.agents.context.sample_text import generate_prose


def sample_source_code(rng):
    lines = Path(inspect.__file__).read_text().splitlines()
    start = rng.randrange(len(lines) - 40)
    return "\n".join(lines[start : start + rng.randint(5, 40)])


@pytest.mark.parametrize("text_types", [["en"], ["code"], ["ru"], ["zh"], ["en", "code", "ru", "zh"]], ids="+".join)
@pytest.mark.parametrize("seed", range(3))
def test_estimator_is_within_five_percent_after_ten_turns(text_types, seed):
    tokenizer = Tokenizer.from_file(str(download_snapshot(FALLBACK_MODEL, show_progress=False) / "tokenizer.json"))
    rng = random.Random(seed)
    estimator = TokenEstimator()
    message_features = []
    actual_tokens = 0
    for turn_index in range(20):
        text_type = text_types[turn_index % len(text_types)]
        for _ in ("question", "answer"):
            text = sample_source_code(rng) if text_type == "code" else generate_prose(text_type, rng)
            message_features.append(extract_text_features(text, message_count=1))
            actual_tokens += len(tokenizer.encode(f"<|im_start|>user\n{text}<|im_end|>\n").ids)
        prompt_features = sum_features(message_features)
        if turn_index >= 10:
            assert estimator.estimate_tokens(prompt_features) == pytest.approx(actual_tokens, rel=0.05)
        estimator.calibrate_weights(prompt_features, actual_tokens)
