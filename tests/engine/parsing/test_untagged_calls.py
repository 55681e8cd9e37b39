import json
import random

import pytest

from engine.parsing.output_parser import parse_output, parse_partial_text
from tests.engine.request_helpers import NOTE_TOOL
from tests.fakes.tiny_qwen import format_tool_call

XML_CALL_WITHOUT_START_TAG = format_tool_call("note", text="hush").removeprefix("<tool_call>\n")
CALL_OBJECT = {"name": "note", "arguments": {"text": "hush"}}
JSON_CALL = json.dumps(CALL_OBJECT)
UNTAGGED_CALLS = [
    XML_CALL_WITHOUT_START_TAG,
    XML_CALL_WITHOUT_START_TAG.removesuffix("</tool_call>"),
    XML_CALL_WITHOUT_START_TAG[:40],
    "<function=note>\n</function>",
    '<function=note>{"text": "hush"}</function>',
    JSON_CALL,
    JSON_CALL[:-4],
    f"{JSON_CALL}\n</tool_call>",
    f"{JSON_CALL}{JSON_CALL}",
    f"{JSON_CALL}\nIt is noted.",
    json.dumps(CALL_OBJECT, indent=2),
    json.dumps([CALL_OBJECT, CALL_OBJECT], indent=2),
    json.dumps({"type": "function", "function": CALL_OBJECT}),
    json.dumps({"tool_calls": [{"id": "1", "function": CALL_OBJECT}]}),
    '{"name": "note", "parameters": {"text": "hush"}}',
    '{"arguments": {"text": "hush"}, "name": "note"}',
    '{"tool": "note", "args": {"text": "hush"}}',
]
NON_CALL_TEXTS = [
    '{"name": "Ann", "age": 41}',
    '{"name": "note", "pages": 3}',
    '[{"name": "note"}, {"name": "book"}]',
    '{"name": "get_weather", "arguments": {"city": "Oslo"}}',
    '{"name": "note", "description": "Write a note.", "parameters": {}}',
    '```json\n{"name": "Ann", "parameters": {"height": 170}}\n```',
    json.dumps({"steps": [CALL_OBJECT]}, indent=2),
    f"A call looks like this:\n```json\n{JSON_CALL}\n```",
    f"```\n{XML_CALL_WITHOUT_START_TAG}\n```\nThat is the form.",
    f"Write `{JSON_CALL}`",
    f"It sends {JSON_CALL} to the tool.",
    "It begins with <function=note> and ends with </function>.",
    "[]",
    "a <foo",
]


def parse_all_prefixes(output):
    return [parse_partial_text(output[:end]) for end in range(len(output) + 1)]


@pytest.mark.parametrize("call_text", UNTAGGED_CALLS)
def test_untagged_call_is_malformed_and_hidden(call_text):
    for preamble in ("", "Let me see.\n\n", "Let me see. "):
        output = preamble + call_text
        text, [call] = parse_output(output, [NOTE_TOOL])
        assert text == preamble.strip()
        assert call.name == "note"
        assert call.arguments == {}
        assert "opening tag" in call.error
        assert all(preamble.startswith(partial_text) for partial_text in parse_all_prefixes(output))


@pytest.mark.parametrize(("language", "call_text"), [("json", JSON_CALL), ("xml", XML_CALL_WITHOUT_START_TAG)])
def test_fenced_call_as_entire_response_is_malformed_and_hidden(language, call_text):
    output = f"```{language}\n{call_text}\n```"
    text, [call] = parse_output(output, [NOTE_TOOL])
    assert call.error
    assert not text
    assert not any(parse_all_prefixes(output))


@pytest.mark.parametrize("text", NON_CALL_TEXTS)
def test_non_call_json_and_markup_are_response_text(text):
    assert parse_output(text, [NOTE_TOOL]) == (text, ())


@pytest.mark.parametrize(
    "text", ['{"name": "Ann", "age": 4', '```json\n{"city": "Os', 'So: ["a", "b', "See [1] and {x"]
)
def test_partial_json_without_call_keys_is_not_withheld(text):
    assert parse_partial_text(text) == text


def test_fuzzed_untagged_calls_are_never_executable():
    rng = random.Random(0)
    fragments = [*UNTAGGED_CALLS, *NON_CALL_TEXTS, "[" * 1500, '{"name": [], "args": 1}', "`", "```", "\n", "{", '"']
    for _ in range(300):
        output = "".join(fragment[: rng.randint(1, 2 * len(fragment))] for fragment in rng.choices(fragments, k=4))
        _, calls = parse_output(output, [NOTE_TOOL])
        assert all(call.error for call in calls)
        assert output.lstrip().startswith(parse_partial_text(output))
