"""Conversion of messages and tools to the OpenAI chat format, with control tokens escaped in all text."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from engine.model import ModelMessage, ToolSchema
from runtime.encodings import replace_lone_surrogates
from runtime.serialization import serialize_record

# A control token with a zero-width space after its first character is tokenized as plain text.
ZERO_WIDTH_SPACE = "\u200b"
_COMMON_CONTROL_TOKEN_REGEXES = (
    r"<[|｜][^\s<>]{1,60}[|｜]>",
    r"</?(?:think|tool_call|tool_response|start_of_turn|end_of_turn|bos|eos|tts_\w+)>",
    r"\[/?(?:INST|SYSTEM_PROMPT|TOOL_CALLS|TOOL_RESULTS|AVAILABLE_TOOLS)\]",
)


class ChatFormatter:
    """Formats messages and tools as OpenAI-style dictionaries, which both servers and chat templates accept."""

    def __init__(self, control_tokens: Iterable[str] = ()) -> None:
        """Escape the common control tokens and `control_tokens`, the special tokens of a local tokenizer."""
        common_pattern = re.compile("|".join(_COMMON_CONTROL_TOKEN_REGEXES))
        extra_regexes = [
            re.escape(token)
            for token in control_tokens
            if len(token.strip()) > 1 and not common_pattern.fullmatch(token)
        ]
        alternatives = "|".join([*_COMMON_CONTROL_TOKEN_REGEXES, *extra_regexes])
        # The lookahead consumes only the first character, because control tokens may overlap.
        self._token_start_pattern = re.compile(f"(?={alternatives}).")

    def escape_control_tokens(self, value: Any) -> Any:
        """Return the JSON value `value` with control tokens escaped and lone surrogates replaced in every string."""
        if isinstance(value, str):
            text = replace_lone_surrogates(value)
            return self._token_start_pattern.sub(lambda match: match[0] + ZERO_WIDTH_SPACE, text)
        if isinstance(value, Mapping):
            return {self.escape_control_tokens(key): self.escape_control_tokens(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.escape_control_tokens(item) for item in value]
        return value

    def format_message(self, message: ModelMessage) -> dict[str, Any]:
        payload: dict[str, Any] = {"role": message.role, "content": message.text}
        if message.tool_calls:
            payload["tool_calls"] = [
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for call in message.tool_calls
            ]
        if message.role == "tool":
            payload["tool_call_id"] = message.tool_call_id
        return dict(self.escape_control_tokens(payload))

    def format_tools(self, tools: Iterable[ToolSchema]) -> list[dict[str, Any]]:
        return [{"type": "function", "function": self.escape_control_tokens(serialize_record(tool))} for tool in tools]


def unescape_control_tokens(text: str) -> str:
    """Remove the zero-width spaces from escaped control tokens that the model copied into its output."""
    return text.replace("<" + ZERO_WIDTH_SPACE, "<").replace("[" + ZERO_WIDTH_SPACE, "[")
