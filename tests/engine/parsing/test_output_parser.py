import random

import pytest

from engine.parsing.output_parser import parse_output
from engine.remote.completion import CompletionAccumulator
from tests.engine.request_helpers import LITERAL_TAG_TEXTS, NOTE_TOOL, TEXT_FRAGMENTS, build_chunk, build_request
from tests.fakes.tiny_qwen import format_tool_call

VALID_CALL = format_tool_call("note", text="hi", count=2)


def stream_by_character(output, **request_options):
    """Stream `output` one character per chunk, and return every partial text and the final response."""
    accumulator = CompletionAccumulator(build_request("Hi", tools=(NOTE_TOOL,), max_tokens=4096, **request_options))
    partial_texts = []
    for character in output:
        accumulator.add_chunk(build_chunk(content=character))
        partial_texts.append(accumulator.get_partial_text())
    return partial_texts, accumulator.build_response()


@pytest.mark.parametrize("text", [*LITERAL_TAG_TEXTS, f"Like so:\n```\n{VALID_CALL}\n```", "1 < 2 <"])
def test_literal_tag_is_text_and_does_not_end_thinking(text):
    assert parse_output(text, [NOTE_TOOL]) == (text, ())
    for start_tag, max_thinking_tokens in (("", 999), ("<think>\n", 0)):
        output = f"{start_tag}secret {text} secret\n</think>\n\n{text}"
        partial_texts, response = stream_by_character(output, max_thinking_tokens=max_thinking_tokens)
        assert response.text == text
        assert response.tool_calls == ()
        assert "secret" not in "".join(partial_texts)


@pytest.mark.parametrize(
    "output",
    [
        "<think> secret </think> Hello.",
        "<think>秘密 secret。</think>Hello.",
        "<think>secret</think>\nHello.",
        "Hello.<think>\nsecret\n</think>\n",
        "Hello.\n<think>\nsecret",
        "Hel<think>secret</think>lo.",
    ],
)
def test_thinking_is_hidden_for_irregular_tag_positions(output):
    partial_texts, response = stream_by_character(output)
    assert response.text == "Hello."
    assert "s" not in "".join(partial_texts)


def test_thinking_is_hidden_for_any_chunk_boundaries():
    rng = random.Random(0)
    fragments = [*TEXT_FRAGMENTS, "<tool_call>", VALID_CALL, "`</think>`"]
    for _ in range(300):
        thinking = " secret ".join(rng.choices(fragments, k=4)) + " secret"
        starts_in_thinking = rng.random() < 0.5
        start_tag = "" if starts_in_thinking else "<think>"
        call_text = rng.choice(["", VALID_CALL])
        max_thinking_tokens = 99 if starts_in_thinking or rng.randint(0, 1) else 0
        request = build_request("Hi", tools=(NOTE_TOOL,), max_thinking_tokens=max_thinking_tokens)
        accumulator = CompletionAccumulator(request)
        remainder = f"{start_tag}{thinking}</think>\n\nHello there.{call_text}"
        while remainder:
            chunk_length = rng.randint(1, 9)
            accumulator.add_chunk(build_chunk(content=remainder[:chunk_length]))
            remainder = remainder[chunk_length:]
            assert "Hello there.".startswith(accumulator.get_partial_text())
        response = accumulator.build_response()
        assert response.text == "Hello there."
        assert len(response.tool_calls) == (1 if call_text else 0)


def test_unrequested_thinking_is_removed():
    output = "hmm, secret</think>Hello <think>secret</think>there."
    assert parse_output(output, []) == ("Hello there.", ())
