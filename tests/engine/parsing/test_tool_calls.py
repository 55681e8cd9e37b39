import random

import pytest

from engine.model import ToolSchema
from engine.parsing.output_parser import CONTROL_TAGS, parse_output
from tests.engine.request_helpers import NOTE_TOOL, TEXT_FRAGMENTS
from tests.fakes.tiny_qwen import format_tool_call

VALID_CALL = format_tool_call("note", text="hi", count=2)


def parse_single_call(output, tool=NOTE_TOOL):
    _, [call] = parse_output(output, [tool])
    return call


def test_well_formed_calls_round_trip():
    rng = random.Random(0)
    for _ in range(500):
        value = "".join(rng.choices(TEXT_FRAGMENTS, k=rng.randint(0, 6)))
        optional = {"count": rng.randint(-9, 9), "urgent": rng.random() < 0.5, "tags": rng.choice([None, [value]])}
        arguments = {"text": value, **dict(rng.sample(sorted(optional.items()), rng.randint(0, 3)))}
        output = f"Sure.\n\n{format_tool_call('note', **arguments)}\n{VALID_CALL}\nIt worked!"
        text, calls = parse_output(output, [NOTE_TOOL])
        assert text == "Sure."
        assert calls[0].id != calls[1].id
        assert [(call.arguments, call.error) for call in calls] == [(arguments, ""), ({"text": "hi", "count": 2}, "")]


def test_truncated_call_or_missing_tag_is_malformed():
    truncation_offsets = range(len("<tool_call>"), VALID_CALL.index("</function>") + len("</function"))
    truncated_calls = [VALID_CALL[:offset] for offset in truncation_offsets]
    lines = VALID_CALL.split("\n")
    tag_indices = [index for index in range(1, len(lines) - 1) if lines[index].startswith("<")]
    calls_missing_a_tag = ["\n".join(lines[:index] + lines[index + 1 :]) for index in tag_indices]
    for output in truncated_calls + calls_missing_a_tag:
        call = parse_single_call(output)
        assert call.error, output
        assert not call.arguments, output


@pytest.mark.parametrize(
    ("output", "expected_error"),
    [
        (format_tool_call("nope", text="x"), "no such tool"),
        (format_tool_call("note", count=1), "missing: text"),
        (format_tool_call("note", text="x", count="many"), "integer"),
        (format_tool_call("note", text="x", count="true"), "integer"),
        (format_tool_call("note", text="x", count="NaN"), "integer"),
        (VALID_CALL.replace("=count", "=text"), "twice"),
        (VALID_CALL.replace("</tool_call>", VALID_CALL.removeprefix("<tool_call>")), "one function"),
        ("<tool_call><function=no te></function></tool_call>", "<function=name>"),
    ],
)
def test_malformed_call_has_error_and_valid_name(output, expected_error):
    call = parse_single_call(output)
    assert expected_error in call.error
    assert call.name.isidentifier()


def test_json_call_is_parsed():
    call = parse_single_call('<tool_call>{"name": "note", "arguments": {"text": "x"}}</tool_call>')
    assert call.arguments == {"text": "x"}


def test_python_literals_are_converted_except_in_strings():
    call = parse_single_call(format_tool_call("note", text="None", urgent="True"))
    assert call.arguments == {"text": "None", "urgent": True}


def test_ref_argument_is_parsed_as_json_or_string():
    tool = ToolSchema("move", "", {"properties": {"to": {"$ref": "#/$defs/Point"}, "way": {"$ref": "#/$defs/Way"}}})
    call = parse_single_call(format_tool_call("move", to={"x": 1}, way="up"), tool)
    assert call.arguments == {"to": {"x": 1}, "way": "up"}


def test_argument_may_contain_literal_tags():
    text = "Models write <tool_call> and </tool_call>, after </think>."
    assert parse_single_call(format_tool_call("note", text=text)).arguments == {"text": text}


def test_fuzzed_output_yields_only_valid_or_malformed_calls():
    rng = random.Random(0)
    fragments = [*TEXT_FRAGMENTS, *CONTROL_TAGS, *VALID_CALL.split("\n"), "[" * 2000, '{"name": 1, "arguments": 2}']
    for _ in range(2000):
        output = "".join(rng.choices(fragments, k=rng.randint(0, 12)))
        _, calls = parse_output(output, [NOTE_TOOL])
        for call in calls:
            assert call.error or isinstance(call.arguments["text"], str)
