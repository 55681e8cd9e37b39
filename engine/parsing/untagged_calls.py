"""Detection of tool calls that a model emitted as response text, either without the start tag or as bare JSON.

A call inside a code span or block is literal text, unless that block is the entire response.
"""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from engine.model import ToolCall, ToolSchema
from engine.parsing.tool_calls import build_malformed_call

UNTAGGED_CALL_MESSAGE = (
    "That was written as text, so nothing was run and nobody saw it. Make the call again in the exact form for tool "
    "calls, with its opening tag. If you only meant to show it, put it in a code block after a sentence."
)
_NAME_KEYS = {"name", "tool", "tool_name", "function"}
_ARGUMENT_KEYS = {"arguments", "parameters", "args", "input"}
_WRAPPER_KEYS = {"function", "tool_call", "tool_calls"}
_CALL_KEYS = _NAME_KEYS | _ARGUMENT_KEYS | _WRAPPER_KEYS | {"type", "id"}
_KEY_LOOKAHEAD_CHARS = 200

_CANDIDATE_PATTERN = re.compile(
    r"\A\s*```(?:json|xml)?\s*(?=[\[{<][^`]*(?:`{1,3}\s*)?\Z)"  # This code block is the entire response.
    r"|(?P<code>```.*?(?:```|\Z)|`[^`\n]+`)"
    r'|(?=<f|[\[{][\s\[{]{0,64}(?:"|\Z))',  # Without the bound, a run of brackets takes quadratic time.
    re.DOTALL,
)
_XML_CALL_PATTERN = re.compile(r"<function=([\w.-]+)>\s*(?:<parameter|</function|\{)")
_JSON_CALL_PREFIX_PATTERN = re.compile(r'[\s\[{]+"name"\s*:\s*"([\w.-]+)"\s*,\s*"(?:arguments|parameters)"')
_PARTIAL_CALL_PATTERN = re.compile(r'(?:<f?[a-z]*(?:=[\w.-]*>?\s*(?:</?[a-z]*)?)?|[\s\[{]+(?:"\w*"?\s*)?)\Z')
_PARTIAL_FENCE_PATTERN = re.compile(r"\s*(?:`{1,2}|```[a-z]{0,4}\s*)")
_CALL_TERMINATOR_PATTERN = re.compile(r"[ \t,;]*(?:\n|\Z|\{|```|(?=</tool_call>))")
_JSON_KEY_PATTERN = re.compile(r'"([^"\n]*)"\s*:')


def extract_untagged_call(text: str, tools: Sequence[ToolSchema]) -> tuple[str, tuple[ToolCall, ...]]:
    """Return the text before the first untagged call and that call, marked as malformed, or `text` and no call."""
    tool_names = {tool.name for tool in tools}
    json_end = 0
    for start, body_start in _find_candidates(text):
        if body_start < json_end:  # The candidate is nested in the previous JSON value.
            continue
        try:
            value, json_end = json.JSONDecoder().raw_decode(text, body_start)
            name = _get_called_tool_name(value) if _CALL_TERMINATOR_PATTERN.match(text, json_end) else ""
            has_call_markup = bool(name) and text[json_end:].lstrip().startswith("</tool_call>")
        except ValueError, RecursionError:
            match = _XML_CALL_PATTERN.match(text, body_start) or _JSON_CALL_PREFIX_PATTERN.match(text, body_start)
            name = match[1] if match else ""
            has_call_markup = bool(name) and text[body_start] == "<"
        if name in tool_names or has_call_markup:
            return text[:start].rstrip(), (build_malformed_call("", name, UNTAGGED_CALL_MESSAGE),)
    return text, ()


def truncate_at_possible_call(text: str) -> str:
    """Truncate the partial response `text` before anything that may become an untagged call."""
    for start, body_start in _find_candidates(text):
        if (
            _starts_with_call_keys(text, body_start)
            or _XML_CALL_PATTERN.match(text, body_start)
            or _PARTIAL_CALL_PATTERN.match(text, body_start)
        ):
            return text[:start].rstrip()
    return "" if _PARTIAL_FENCE_PATTERN.fullmatch(text) else text


def _find_candidates(text: str) -> Iterator[tuple[int, int]]:
    """Yield two start offsets for each possible call: one that includes its code fence, and one that excludes it."""
    return (match.span() for match in _CANDIDATE_PATTERN.finditer(text) if not match["code"])


def _starts_with_call_keys(text: str, offset: int) -> bool:
    """Return whether the candidate at `offset` is JSON whose first keys are those of a tool call."""
    if text[offset] == "<":
        return False
    keys = _JSON_KEY_PATTERN.findall(text, offset, offset + _KEY_LOOKAHEAD_CHARS)[:2]
    return bool(keys) and (keys[0] in _ARGUMENT_KEYS or set(keys) <= _CALL_KEYS)


def _get_called_tool_name(value: Any) -> str:
    """Return the name of the tool that the JSON `value` calls, or "" if it is not a call.

    A tool schema or a data record may also have a name, but it has keys outside `_CALL_KEYS`.
    """
    if isinstance(value, list) and value:
        return _get_called_tool_name(value[0])
    if not isinstance(value, dict) or not value.keys() <= _CALL_KEYS:
        return ""
    if value.keys() & _ARGUMENT_KEYS:
        return next((value[key] for key in value if key in _NAME_KEYS and isinstance(value[key], str)), "")
    return next((_get_called_tool_name(value[key]) for key in value if key in _WRAPPER_KEYS), "")
