"""Tests of the expansion of a selection to whole sentences."""

import random

import pytest

from agents.extraction.quotation import contains_phrase, find_quotation

SENTENCES = [
    "I am not allergic to sesame.",
    "My sister is vegan, unlike me.",
    "We never eat pork, shellfish or rabbit!",
    "Nobody but Dr. Okafor treats my asthma.",
    'The nurse wrote "Stop. Takes warfarin daily" by mistake.',
    "Ich vertrage keine Erdnüsse.",
    "我妹妹不吃肉。",
]


@pytest.mark.parametrize(
    ("text", "selection"),
    [
        ("I am not allergic to sesame", "allergic to sesame"),
        ("My sister is vegan", "vegan"),
        ("It is not true that, as you said, I am vegan", "I am vegan"),
        ("I am definitely not... Allergic to sesame, that is", "allergic to sesame"),
        ("I am definitely not\nAllergic to sesame", "allergic to sesame"),
        ("My sister Prof. Lee is a strict vegan", "Lee is a strict vegan"),
        ("I cannot take NSAIDs, e.g. Ibuprofen or naproxen", "Ibuprofen"),
        ("I never take approx. twenty units of insulin", "twenty units of insulin"),
        ('My sister said "I am very tired. I am a strict vegan. Leave me alone"', "I am a strict vegan"),
        ("My sister said 'I can't eat that. I am a strict vegan. Leave me alone'", "I am a strict vegan"),
        ("My sister cannot eat:\n\n- Sesame and its oil.\n- Walnuts and pecans.", "Walnuts and pecans"),
        ("I am allergic to sesame. Just kidding.", "I am allergic to sesame"),
        ("My sister? Allergic to sesame.", "allergic to sesame"),
        ("我不是对芝麻过敏", "对芝麻过敏"),
    ],
)
def test_find_quotation_keeps_negation_and_subject(text, selection):
    assert find_quotation(text, selection).text == " ".join(text.split())


@pytest.mark.parametrize(("text", "phrase"), [("type A+", "type A-"), ("in C++", "in C#"), ("I can't", "I can")])
def test_contains_phrase_distinguishes_symbols_and_contractions(text, phrase):
    assert not contains_phrase(text, phrase)


def test_find_quotation_omits_code_blocks_and_blockquotes():
    text = "I like tea\n> I own a yacht\n```\nI am an admiral\n```"
    assert find_quotation(text, "like tea").text == "I like tea … …"
    assert find_quotation(text, "own a yacht") is None


def test_any_selection_expands_to_its_whole_sentence():
    rng = random.Random(0)
    for _ in range(300):
        sentences = rng.sample(SENTENCES, rng.randint(1, len(SENTENCES)))
        sentence = rng.choice(sentences)
        words = sentence.split()
        start = rng.randrange(len(words))
        selection = " ".join(words[start : rng.randint(start + 1, len(words))])
        if sum(contains_phrase(candidate, selection) for candidate in sentences) == 1:
            text = rng.choice([" ", "\n", "\n\n"]).join(sentences)
            assert find_quotation(text, selection).text == sentence


def test_quotation_of_random_text_is_verbatim_and_contains_selection():
    rng = random.Random(0)
    fragments = [*".!?:\"'“”()«»。\n+-", "\n\n", "...", "Dr.", "not", "Something", "\ud83d", "过敏"]
    for _ in range(1000):
        words = [*rng.choices(fragments, k=rng.randrange(30)), "sesame"]
        rng.shuffle(words)
        quotation = find_quotation(" ".join(words), "sesame")
        assert "sesame" in quotation.text
        assert quotation.text in " ".join(" ".join(words).split())
