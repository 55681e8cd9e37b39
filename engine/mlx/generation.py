"""The state of one generation, which decides when the thinking block and the answer end."""

from typing import Literal

from engine.mlx.template import ChatTemplate, TokenizedPrompt
from engine.model import ModelRequest, ModelResponse, TokenUsage
from engine.parsing import output_parser
from engine.parsing.repetition import get_requested_repeat_count, truncate_repetition

type _FinishReason = Literal["stop", "length", "loop"]


class GenerationState:
    """The tokens generated so far, subject to the limits on thinking, length and repetition."""

    def __init__(
        self, template: ChatTemplate, request: ModelRequest, prompt: TokenizedPrompt, context_window: int
    ) -> None:
        self._template = template
        self._request = request
        self._think_end_tokens = template.encode_text(f"\n{output_parser.THINK_END_TAG}\n\n").tolist()
        self._context_limit = context_window - len(prompt.tokens)
        self._answer_limit = max(1, request.max_tokens - prompt.response_prefix_length)
        # When the context window is nearly full, the answer takes priority over thinking.
        reserved_answer_tokens = min(self._answer_limit, self._context_limit // 2)
        self._thinking_limit = min(request.max_thinking_tokens, self._context_limit - reserved_answer_tokens)
        output_limit = self._thinking_limit + len(self._think_end_tokens) + self._answer_limit
        self.max_tokens = min(self._context_limit, output_limit)
        self.tokens: list[int] = []
        self.sampled_count = 0  # Excludes the tokens that are inserted to close a thinking block.
        self.finish_reason: _FinishReason | None = None
        # This is the index in `tokens` at which the answer starts, or None inside a thinking block.
        self._answer_start: int | None = None if prompt.ends_in_thinking else 0
        self._answer_text = request.response_prefix
        self._requested_repeat_count = get_requested_repeat_count(request)

    @property
    def remaining_tokens(self) -> int:
        """The number of tokens that may be generated before `enforce_limits` must be called."""
        end = self._thinking_limit if self._answer_start is None else self._answer_start + self._answer_limit
        return min(end, self._context_limit) - len(self.tokens)

    def add_token(self, token: int) -> bool:
        """Record a sampled token. Return False for an EOS token, at which the decode loop must stop."""
        template = self._template
        self.sampled_count += 1
        if token in template.eos_token_ids:
            self._end_phase("stop")
            return False
        self.tokens.append(token)
        follows_think_start = len(self.tokens) == 2 and self.tokens[0] == template.think_start_token_id
        if follows_think_start and template.decode_tokens([token]).startswith("\n"):
            self._answer_start = None
        elif token == template.think_end_token_id and self._answer_start is None:
            preceding_text = template.decode_tokens(self.tokens[-5:-1])
            if not output_parser.is_tag_literal_after(preceding_text):
                self._answer_start = len(self.tokens)
        return True

    def enforce_limits(self) -> None:
        """Update the answer text, and stop at a repetition loop or a token limit. Call this after each decode slice."""
        text = self._template.decode_tokens(self.tokens[self._answer_start or 0 :])
        if self._answer_start is not None:
            text = self._request.response_prefix + text
            self._answer_text = text
        if self.finish_reason:
            return
        truncated_text = truncate_repetition(text, self._requested_repeat_count)
        if truncated_text is not None:
            if self._answer_start is not None:
                self._answer_text = truncated_text
            self._end_phase("loop")
        elif self.remaining_tokens <= 0:
            self._end_phase("length")

    def get_partial_text(self) -> str:
        return output_parser.parse_partial_text(self._answer_text)

    def build_response(self, usage: TokenUsage) -> ModelResponse:
        is_truncated = self.finish_reason != "stop"
        text, tool_calls = output_parser.parse_output(self._answer_text, self._request.tools, is_truncated=is_truncated)
        return ModelResponse(text, tool_calls, self.finish_reason or "stop", usage)

    def _end_phase(self, finish_reason: _FinishReason) -> None:
        """Close an open thinking block, so that an answer always follows. Otherwise finish the generation."""
        if self._answer_start is None and len(self.tokens) + len(self._think_end_tokens) < self._context_limit:
            self.tokens += self._think_end_tokens
            self._answer_start = len(self.tokens)
        else:
            self.finish_reason = finish_reason
