"""Accumulation of the chunks of a streamed chat completion into a response."""

import json
import time
from dataclasses import dataclass
from typing import Any

from engine.chat_format import unescape_control_tokens
from engine.model import FinishReason, ModelRequest, ModelResponse, Priority, TokenUsage, ToolCall
from engine.parsing import output_parser
from engine.parsing.repetition import get_requested_repeat_count, truncate_repetition
from engine.parsing.tool_calls import parse_json_tool_call

# The client truncates a response if the server ignores max_tokens. It can only estimate token counts, so these two
# values are generous.
MAX_CHARS_PER_TOKEN = 8  # This is an upper bound on the average.
OVERRUN_MARGIN_TOKENS = 256
MIN_TIMED_PREFILL_TOKENS = 100  # The duration of a shorter prefill is mostly request overhead.


@dataclass
class _PartialToolCall:
    """A tool call whose deltas are still arriving."""

    index: int | None
    id: str = ""
    name: str = ""
    arguments: str = ""


class CompletionAccumulator:
    """The state of one streamed response. Create it just before sending the request, because it times the prefill."""

    def __init__(self, request: ModelRequest) -> None:
        self._request = request
        self._content = ""
        self._requested_repeat_count = get_requested_repeat_count(request)
        self._tool_calls: list[_PartialToolCall] = []
        # The content may start with thinking, unless the server sends thinking in a separate field.
        self._has_inline_thinking = request.max_thinking_tokens > 0
        self._thinking_chunk_count = 0  # A chunk is about one token.
        self._remaining_tokens = (request.max_tokens + request.max_thinking_tokens) * 3 // 2 + OVERRUN_MARGIN_TOKENS
        self._has_overrun = False
        self._requested_at = time.monotonic()
        self._first_token_at = self._requested_at
        self._reports_cached_tokens = False  # Without that count, the number of prefilled tokens is unknown.
        self.usage = TokenUsage()
        self.finish_reason = ""

    def add_chunk(self, chunk: dict[str, Any]) -> bool:
        """Add `chunk`, and return whether it made progress, that is, whether it had output or a new finish reason."""
        previous_progress = (self._remaining_tokens, self.finish_reason)
        has_output = self._thinking_chunk_count or self._content or self._tool_calls
        if not has_output:  # A server may send a chunk with only the role before the prefill ends.
            self._first_token_at = time.monotonic()
        if usage := chunk.get("usage"):
            self._record_usage(usage)
        for choice in chunk.get("choices") or []:
            self._add_delta(choice.get("delta") or {})
            self.finish_reason = choice.get("finish_reason") or self.finish_reason
        truncated_content = truncate_repetition(self._content, self._requested_repeat_count)
        if truncated_content is not None:
            self._content = truncated_content
            self.finish_reason = "loop"
        return (self._remaining_tokens, self.finish_reason) != previous_progress

    def _record_usage(self, usage: dict[str, Any]) -> None:
        cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
        self._reports_cached_tokens = cached_tokens is not None
        self.usage = TokenUsage(
            prompt_tokens=usage.get("prompt_tokens") or 0,
            cached_tokens=cached_tokens or 0,
            output_tokens=usage.get("completion_tokens") or 0,
        )

    def _add_delta(self, delta: dict[str, Any]) -> None:
        thinking = delta.get("reasoning_content") or delta.get("reasoning")
        content = delta.get("content") or ""
        call_deltas = delta.get("tool_calls") or []
        if thinking or content or call_deltas:
            if self._remaining_tokens <= 0:
                self._has_overrun = True
                return
            self._remaining_tokens -= max(1, len(thinking or content) // MAX_CHARS_PER_TOKEN)
        if thinking:
            self._has_inline_thinking = False
            self._thinking_chunk_count += 1
        self._content += content
        for call_delta in call_deltas:
            self._add_call_delta(call_delta)

    def _add_call_delta(self, call_delta: dict[str, Any]) -> None:
        function = call_delta.get("function") or {}
        call_id = call_delta.get("id")
        name = function.get("name")
        arguments = function.get("arguments") or ""
        can_start_call = bool(name and (call_id or arguments))
        call = self._get_or_create_call(call_delta.get("index"), call_id, can_start_call=can_start_call)
        call.id = call.id or call_id or ""
        call.name = name or call.name
        call.arguments += arguments if isinstance(arguments, str) else json.dumps(arguments)

    def _get_or_create_call(self, index: int | None, call_id: str | None, *, can_start_call: bool) -> _PartialToolCall:
        """Return the call that a delta belongs to.

        Some servers give parallel calls the same index or no index, and some also omit the ids.
        """
        candidates = [call for call in self._tool_calls if index in (None, call.index)]
        for call in candidates:
            if call_id and call.id == call_id:
                return call
        if candidates:
            last_call = candidates[-1]
            is_new_call = can_start_call and last_call.name and (call_id or _is_json_object(last_call.arguments))
            if not is_new_call:
                return last_call
        new_call = _PartialToolCall(index)
        self._tool_calls.append(new_call)
        return new_call

    def get_prompt_tps(self) -> float:
        """Return the prefill throughput in tokens per second, or 0 if this response cannot measure it."""
        prefilled_tokens = self.usage.prompt_tokens - self.usage.cached_tokens
        if self._reports_cached_tokens and prefilled_tokens >= MIN_TIMED_PREFILL_TOKENS:
            return prefilled_tokens / (self._first_token_at - self._requested_at)
        return 0

    def get_generation_tps(self) -> float:
        """Return the decode throughput in tokens per second, or 0 if this response cannot measure it."""
        if self.usage.output_tokens > 1:
            decode_seconds = max(time.monotonic() - self._first_token_at, 1e-3)
            return self.usage.output_tokens / decode_seconds
        return 0

    @property
    def should_abort(self) -> bool:
        """Whether the response has exceeded its thinking budget or token limit, or is in a repetition loop."""
        is_thinking = not self._content and not self._tool_calls
        exceeds_thinking_budget = is_thinking and 0 < self._request.max_thinking_tokens < self._thinking_chunk_count
        return exceeds_thinking_budget or self._has_overrun or self.finish_reason == "loop"

    def get_partial_text(self) -> str:
        return output_parser.parse_partial_text(self._content, starts_in_thinking=self._has_inline_thinking)

    def get_partial_tool_calls(self) -> tuple[ToolCall, ...]:
        """Return the valid calls so far, but only for a background request whose content cannot be thinking."""
        if self._request.priority == Priority.BACKGROUND and not self._has_inline_thinking:
            return tuple(call for call in self.build_response().tool_calls if not call.error)
        return ()

    def build_response(self) -> ModelResponse:
        is_truncated = self._has_overrun or self.finish_reason in ("length", "loop")
        tools = self._request.tools
        text, inline_calls = output_parser.parse_output(
            self._content, tools, starts_in_thinking=self._has_inline_thinking, is_truncated=is_truncated
        )
        structured_calls = [
            parse_json_tool_call(call.id, call.name, unescape_control_tokens(call.arguments), tools)
            for call in self._tool_calls
        ]
        # The calls of a response that overran its token limit are discarded, because there may be hundreds.
        tool_calls = () if self._has_overrun else (*structured_calls, *inline_calls)
        finish_reason: FinishReason
        if self.finish_reason == "loop":
            finish_reason = "loop"
        elif is_truncated:
            finish_reason = "length"
        else:
            finish_reason = "stop"
        return ModelResponse(text, tool_calls, finish_reason, self.usage)


def _is_json_object(text: str) -> bool:
    try:
        return isinstance(json.loads(text), dict)
    except ValueError, RecursionError:
        return False
