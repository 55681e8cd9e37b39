"""Splitting of raw model output into thinking, response text and tool calls.

A tag is a control tag only where models emit one: on its own line, or directly adjacent to the content that it
encloses. A tag that is used like a word in a sentence is literal text.
"""

import re
from collections.abc import Sequence

from engine.chat_format import unescape_control_tokens
from engine.model import ToolCall, ToolSchema
from engine.parsing import untagged_calls
from engine.parsing.tool_calls import parse_tool_call

THINK_START_TAG = "<think>"
THINK_END_TAG = "</think>"
TOOL_CALL_START_TAG = "<tool_call>"
TOOL_CALL_END_TAG = "</tool_call>"
CONTROL_TAGS = (THINK_START_TAG, THINK_END_TAG, TOOL_CALL_START_TAG, TOOL_CALL_END_TAG)

# These fragments match the context of a literal tag. Chinese and Japanese have no spaces between words.
_CJK_CHARS = "\u3040-\u9fff、，："
_LITERAL_PREFIX_CHARS = f" \t`{_CJK_CHARS}"
_LITERAL_SUFFIX = r"""(?: [a-z]|[.,;:)"'”’`]|\*+[ .,])"""
_LITERAL_THINK_PAIR = rf"(?<=[^\n]){THINK_START_TAG}[^\n]*?{THINK_END_TAG}(?![A-Za-z])"

# These fragments match a tag in a position where it is a control tag.
_THINK_START = rf"{THINK_START_TAG}(?=\n|[A-Za-z])"
_THINK_END = (
    rf"(?:^[ \t]*{THINK_END_TAG}[ \t]*$"
    rf"|(?<![{_LITERAL_PREFIX_CHARS}]){THINK_END_TAG}(?=\n|[A-Za-z]|{TOOL_CALL_START_TAG}))"
)
_CALL_START = (
    rf"(?:{TOOL_CALL_START_TAG}(?=\s*(?:</?function|<parameter|\{{))|^{TOOL_CALL_START_TAG}(?=[ \t]*$|[A-Za-z]))"
)

_REGEX_FLAGS = re.DOTALL | re.MULTILINE
_THINK_END_PATTERN = re.compile(f"{_LITERAL_THINK_PAIR}|(?P<end>{_THINK_END})", _REGEX_FLAGS)
_LENIENT_THINK_END_PATTERN = re.compile(rf".*(?<!`){THINK_END_TAG}(?!{_LITERAL_SUFFIX})(?=.)", _REGEX_FLAGS)
_SEGMENT_PATTERN = re.compile(
    # Literal text takes precedence: code, and a pair of tags within a sentence.
    r"(?P<text>```(?:(?!```).)*```|`[^`\n]+`"
    rf"|{_LITERAL_THINK_PAIR}"
    rf"|(?<=[{_LITERAL_PREFIX_CHARS}]){TOOL_CALL_START_TAG}[^\n]*?{TOOL_CALL_END_TAG}(?= *[^\s<]))"
    # A thinking block is either closed, or starts a line and may extend to the end of the output.
    rf"|{_THINK_START}(?:(?!{THINK_START_TAG}).)*?{_THINK_END}"
    rf"|^{_THINK_START}(?![^\n]*{THINK_END_TAG}{_LITERAL_SUFFIX}).*?(?:{THINK_END_TAG}|\Z)"
    rf"|(?P<unmatched_end>{_THINK_END})"
    # A tool call extends to its end tag, the next call or the end of the output.
    rf"|{_CALL_START}(?P<call>.*?)(?:(?:(?<![ `])|(?<=[>}}] )){TOOL_CALL_END_TAG}|(?={_CALL_START})|\Z)",
    _REGEX_FLAGS,
)
_UNCLOSED_THINKING_PATTERN = re.compile(rf"(?<!`){_THINK_START}(?!.*{THINK_END_TAG}).*", _REGEX_FLAGS)
_TAG_PREFIXES = "|".join(tag[:length] for tag in CONTROL_TAGS for length in range(1, len(tag) + 1))
_AMBIGUOUS_SUFFIX_PATTERN = re.compile(rf"(?=<)(?:(?:{_TAG_PREFIXES})\s*){{1,3}}(?:</?[a-z]*)?\Z")


def parse_partial_text(output: str, *, starts_in_thinking: bool = False) -> str:
    """Return the response text of incomplete `output` that is safe to display.

    Withhold any suffix that may become a tag, a tool call, thinking or a multibyte character. `starts_in_thinking`
    means that the prompt may have opened a thinking block.
    """
    content = _strip_leading_thinking(output, starts_in_thinking) or ""
    content = _AMBIGUOUS_SUFFIX_PATTERN.sub("", content.rstrip("\ufffd"), count=1)
    text, _ = _split_text_and_calls(content)
    if THINK_START_TAG in text:
        text = _UNCLOSED_THINKING_PATTERN.sub("", text).rstrip()
    return untagged_calls.truncate_at_possible_call(text)


def parse_output(
    output: str, tools: Sequence[ToolSchema], *, starts_in_thinking: bool = False, is_truncated: bool = False
) -> tuple[str, tuple[ToolCall, ...]]:
    """Return the response text and the tool calls of complete `output`."""
    content = _strip_leading_thinking(output, starts_in_thinking)
    if content is None:
        if match := _LENIENT_THINK_END_PATTERN.match(output):
            content = output[match.end() :]
        elif is_truncated:
            content = ""
        else:  # A model that stops normally without closing the thinking block did not think.
            content = output.lstrip()
    text, call_bodies = _split_text_and_calls(content)
    text, malformed_calls = untagged_calls.extract_untagged_call(text, tools)
    tagged_calls = [parse_tool_call(unescape_control_tokens(body), tools) for body in call_bodies]
    return text, (*malformed_calls, *tagged_calls)


def is_tag_literal_after(text: str) -> bool:
    """Return whether a tag that directly follows `text` is literal text rather than a control tag."""
    return bool(re.search(rf"[{_LITERAL_PREFIX_CHARS}\"'“‘(]\Z", text))


def _strip_leading_thinking(output: str, starts_in_thinking: bool) -> str | None:
    """Return the output after the leading thinking block, or None if that block has not been closed."""
    stripped_output = output.lstrip()
    if not starts_in_thinking and not stripped_output.startswith(THINK_START_TAG):
        return output
    for match in _THINK_END_PATTERN.finditer(stripped_output):
        if match["end"]:
            return stripped_output[match.end() :]
    return None


def _split_text_and_calls(content: str) -> tuple[str, list[str]]:
    """Return the text without thinking blocks, and the body of each tagged tool call.

    Text after the first call is discarded, because the model generated it without the result of the call.
    """
    text = ""
    call_bodies: list[str] = []
    offset = 0
    has_tags = any(tag in content for tag in CONTROL_TAGS)
    segments = _SEGMENT_PATTERN.finditer(content) if has_tags else ()
    for segment in segments:
        if not call_bodies:
            text += content[offset : segment.start()] + (segment["text"] or "")
        if segment["unmatched_end"]:  # The chat template opened the block, so all preceding output is thinking.
            text = ""
            call_bodies = []
        elif segment["call"] is not None:
            call_bodies.append(segment["call"])
        offset = segment.end()
    if not call_bodies:
        text += content[offset:]
    return unescape_control_tokens(text).strip(), call_bodies
