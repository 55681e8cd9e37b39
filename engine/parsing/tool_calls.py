"""Strict parsing of tool calls. A malformed call is never repaired: it is returned with `ToolCall.error` set."""

import json
import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from engine.model import ToolCall, ToolSchema
from runtime.errors import PinyonError

_FUNCTION_NAME_PATTERN = re.compile(r"<function=([\w.-]+)>")
_FUNCTION_PATTERN = re.compile(r"<function=[\w.-]+>(.*)</function>", re.DOTALL)
_PARAMETER_PATTERN = re.compile(r"\s*<parameter=([^<>\n]+)>\n?(.*?)\n?</parameter>\s*(?=<parameter=|\Z)", re.DOTALL)
# These tags inside a parameter value indicate that the call has a missing tag or a second function.
_NESTED_TAG_PATTERN = re.compile(
    r"^</?(?:parameter|function)[=>]|</parameter>\s*</?function|<parameter=\w+>\n", re.MULTILINE
)
_PYTHON_TYPES_BY_JSON_TYPE: Mapping[str, tuple[type, ...]] = {
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
    "array": (list,),
    "object": (dict,),
    "null": (type(None),),
}
# Older chat templates render arguments as Python literals, and the model imitates them.
_PYTHON_TO_JSON_LITERALS = {"True": "true", "False": "false", "None": "null"}
_INVALID_JSON = object()


class _MalformedCallError(PinyonError):
    """A tool call is invalid. The message is returned to the model."""


def parse_tool_call(body: str, tools: Sequence[ToolSchema]) -> ToolCall:
    """Parse the `body` between tool call tags, which is Qwen's XML or the JSON that other chat templates specify."""
    json_call = _parse_json(body)
    if isinstance(json_call, dict):
        arguments_json = json.dumps(json_call.get("arguments", {}))
        return parse_json_tool_call("", str(json_call.get("name", "")), arguments_json, tools)
    name_match = _FUNCTION_NAME_PATTERN.search(body)
    name = name_match[1] if name_match else ""
    try:
        raw_arguments = _parse_xml_arguments(body.strip())
        tool = _get_tool(name, tools)
        properties = tool.parameters.get("properties", {})
        arguments = {key: _coerce_argument(key, text, properties.get(key)) for key, text in raw_arguments.items()}
        return _build_call("", tool, arguments)
    except _MalformedCallError as error:
        return build_malformed_call("", name, str(error))


def parse_json_tool_call(call_id: str, name: str, arguments_json: str, tools: Sequence[ToolSchema]) -> ToolCall:
    """Parse a call in OpenAI's format. An empty `call_id` is replaced with a generated one."""
    arguments = _parse_json(arguments_json.strip() or "{}")
    try:
        if not isinstance(arguments, dict):
            raise _MalformedCallError("The arguments are not one complete JSON object.")
        return _build_call(call_id, _get_tool(name, tools), arguments)
    except _MalformedCallError as error:
        return build_malformed_call(call_id, name, str(error))


def build_malformed_call(call_id: str, name: str, error: str) -> ToolCall:
    """Return a call with `error` set. It stays in the history, so its name must be valid for any template or server."""
    valid_name = name if re.fullmatch(r"[\w-]{1,64}", name) else "unknown"
    return ToolCall(call_id or _generate_call_id(), valid_name, {}, error)


def _parse_xml_arguments(body: str) -> dict[str, str]:
    function_match = _FUNCTION_PATTERN.fullmatch(body)
    if not function_match:
        raise _MalformedCallError("A call must be exactly one complete <function=name>…</function>.")
    remainder = function_match[1].strip()
    arguments: dict[str, str] = {}
    while remainder:
        parameter_match = _PARAMETER_PATTERN.match(remainder)
        if not parameter_match or _NESTED_TAG_PATTERN.search(parameter_match[2]):
            raise _MalformedCallError("A call holds one function, and each argument is <parameter=name>…</parameter>.")
        name, value = parameter_match.groups()
        if name in arguments:
            raise _MalformedCallError(f"The argument {name} is given twice.")
        arguments[name] = value
        remainder = remainder[parameter_match.end() :]
    return arguments


def _get_tool(name: str, tools: Sequence[ToolSchema]) -> ToolSchema:
    for tool in tools:
        if tool.name == name:
            return tool
    tool_names = ", ".join(tool.name for tool in tools) or "none"
    raise _MalformedCallError(f"There is no such tool. The tools are: {tool_names}.")


def _coerce_argument(name: str, text: str, schema: Any) -> Any:
    """Convert the `text` of an XML argument to a type that `schema` allows. A `$ref` schema allows any type."""
    json_types = _get_json_types(schema)
    is_reference = isinstance(schema, Mapping) and "$ref" in schema
    if not json_types and not is_reference:
        return text
    value = _parse_json(_PYTHON_TO_JSON_LITERALS.get(text.strip(), text))
    allowed_types = json_types or _PYTHON_TYPES_BY_JSON_TYPE
    if any(type(value) in _PYTHON_TYPES_BY_JSON_TYPE.get(json_type, ()) for json_type in allowed_types):
        return value
    if "string" in json_types or not json_types:
        return text
    raise _MalformedCallError(f"The argument {name} must be of type {' or '.join(sorted(json_types))}.")


def _get_json_types(schema: Any) -> set[str]:
    """Return the type names that `schema` allows. An untyped union member counts as an object or a string."""
    if not isinstance(schema, Mapping):
        return set()
    type_field = schema.get("type", [])
    declared_types = {type_field} if isinstance(type_field, str) else set(type_field)
    union_members = [*schema.get("anyOf", []), *schema.get("oneOf", [])]
    return declared_types.union(*(_get_json_types(member) or {"object", "string"} for member in union_members))


def _parse_json(text: str) -> Any:
    """Return the value of `text`, or `_INVALID_JSON` if it is not JSON."""
    try:
        return json.loads(text, parse_constant=int)  # int raises ValueError for NaN and Infinity.
    except ValueError, RecursionError:
        return _INVALID_JSON


def _build_call(call_id: str, tool: ToolSchema, arguments: Mapping[str, Any]) -> ToolCall:
    missing_names = [name for name in tool.parameters.get("required", []) if name not in arguments]
    if missing_names:
        raise _MalformedCallError(f"These arguments are missing: {', '.join(missing_names)}.")
    return ToolCall(call_id or _generate_call_id(), tool.name, arguments)


def _generate_call_id() -> str:
    return f"call_{secrets.token_hex(6)}"
