"""Tests sentence segmentation."""

import random

from knowledge.search.sentences import expand_to_adjacent_sentences, partition_sentences, split_sentences


def test_partition_and_expansion_preserve_random_text():
    rng = random.Random(1)
    tokens = ["Dr. ", "Okafor", "word ", "a long clause, ", ". ", "?", "\n", "。", "好" * 30, "x" * 150, " ", "\ud83d"]
    for _ in range(500):
        text = "".join(rng.choices(tokens, k=rng.randrange(30)))
        assert "".join(partition_sentences(text)) == text
        for sentence in split_sentences(text):
            expanded_text = expand_to_adjacent_sentences(text, sentence, 300)
            assert sentence in expanded_text
            assert expanded_text in text


def test_split_sentences_handles_abbreviations_and_short_sentences():
    assert split_sentences("By the way, my dentist is Dr. Okafor now. Yes! It was about time for that.") == [
        "By the way, my dentist is Dr. Okafor now.",
        "Yes! It was about time for that.",
    ]
