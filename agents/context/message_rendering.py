"""Rendering of stored messages as model messages. It must be deterministic, or the prompt cache would miss."""

import re
from datetime import datetime, tzinfo
from zoneinfo import ZoneInfo

from agents.prompts.quoting import quote_untrusted
from agents.prompts.system import QUOTED_PART_SOURCES, quote_update_body
from agents.prompts.token_budget import TokenBudget
from agents.prompts.tokens import approximate_tokens
from agents.prompts.turns import THIRD_PARTY_SOURCE, format_truncation_marker, format_unauthorized_speaker
from engine.model import ModelMessage, ToolCall
from memory.repositories.chats import is_group_tenant
from memory.repositories.messages import StoredMessage

MAX_HISTORY_TOOL_RESULT_TOKENS = 150
QUOTATION_TAG_PATTERN = re.compile(r'(?P<opening_tag><quoted from="[^"<>\n]{0,500}">)|</quoted>')


def format_timestamp(timestamp: float, timezone: tzinfo) -> str:
    return datetime.fromtimestamp(timestamp, timezone).strftime("%a %Y-%m-%d %H:%M")


def strip_timestamp(text: str) -> str:
    """Remove a leading timestamp, which a model sometimes copies from the format of user messages."""
    return re.sub(r"^\s*\[\w{3} \d{4}-\d\d-\d\d \d\d:\d\d[^\]\n]*\]\s*", "", text)


def get_tool_calls(message: StoredMessage) -> tuple[ToolCall, ...]:
    return tuple(ToolCall(call.id, call.name, call.arguments, call.error) for call in message.metadata.tool_calls)


def truncate_middle(text: str, max_tokens: int, message_id: int, prefix: str = "") -> str:
    """Return `prefix + text` in about `max_tokens`, with a marker in place of the middle if it is longer.

    Both ends are retained, because a question about pasted text precedes or follows it. The offset in the marker
    excludes `prefix`, which is not part of the stored text.
    """
    text = prefix + text
    if len(text) * 2 <= max_tokens:  # No character is estimated at more than two tokens.
        return text
    token_count = approximate_tokens(text)
    if token_count <= max_tokens:
        return text
    retained_chars = len(text) * max_tokens // token_count
    gap_start = retained_chars * 3 // 4
    gap_end = len(text) - retained_chars // 4
    # Tags that the gap removes are restored at its edges, so that the remaining untrusted text is still quoted.
    closing_tag = ""
    opening_tag = ""
    if tags := [tag for tag in QUOTATION_TAG_PATTERN.finditer(text) if tag.end() > gap_start and tag.start() < gap_end]:
        gap_start = min(gap_start, tags[0].start())
        gap_end = max(gap_end, tags[-1].end())
        closing_tag = "" if tags[0]["opening_tag"] else tags[0][0]
        opening_tag = tags[-1]["opening_tag"] or ""
    marker = format_truncation_marker(
        omitted_chars=gap_end - gap_start, message_id=message_id, offset=max(gap_start - len(prefix), 0)
    )
    truncated_text = f"{text[:gap_start]}{closing_tag}\n{marker}\n{opening_tag}{text[gap_end:]}"
    return min(text, truncated_text, key=len)


def render_message(
    message: StoredMessage,
    token_budget: TokenBudget,
    timezone: tzinfo,
    *,
    is_current_turn: bool = False,
    budget_ratio: float = 1,
) -> ModelMessage:
    """Render `message` within its token limit. `budget_ratio` scales that limit down when a turn would not fit."""
    if message.role == "tool":
        max_tokens = MAX_HISTORY_TOOL_RESULT_TOKENS
        if is_current_turn:
            max_tokens = int(token_budget.tool_result_tokens * budget_ratio)
        text = truncate_middle(message.text, max_tokens, message.id)
        if message.metadata.is_external:  # Other tools quote the untrusted parts of their results themselves.
            text = quote_untrusted(message.speaker, text)
        return ModelMessage("tool", text, tool_call_id=message.metadata.tool_call_id)

    unscaled_tokens = token_budget.file_tokens if message.metadata.is_file_note else token_budget.message_tokens
    max_tokens = int(unscaled_tokens * budget_ratio)
    if message.role == "assistant":
        return ModelMessage("assistant", truncate_middle(message.text, max_tokens, message.id), get_tool_calls(message))

    label = _format_message_time(message, timezone)
    if message.speaker and (is_group_tenant(message.tenant) or message.metadata.is_speaker_shown):
        label += f", {format_speaker(message)}"
    prefix = f"({message.context_text})\n" if message.context_text else ""
    if message.metadata.is_third_party:
        text = _render_third_party_text(message, max_tokens, prefix)
    else:
        text = truncate_middle(message.text, max_tokens, message.id, prefix)
    if message.metadata.prompt_part in QUOTED_PART_SOURCES:
        text = quote_update_body(part=message.metadata.prompt_part, update=text)
    return ModelMessage("user", f"[{label}] {text}".rstrip())


def format_speaker(message: StoredMessage) -> str:
    """Return the speaker's name without the characters that could end a message label, and mark an unauthorized one."""
    name = " ".join(re.sub(r"[\[\]<>]", " ", message.speaker).split())
    return format_unauthorized_speaker(name=name) if message.metadata.is_sender_unauthorized else name


def _render_third_party_text(message: StoredMessage, max_tokens: int, prefix: str) -> str:
    """Quote the text together with `prefix`, which has names that the third party chose. A caption stays unquoted."""
    text = truncate_middle(message.text, max_tokens, message.id, prefix)
    unquoted_text = ""
    if message.metadata.caption_length:
        captioned_prefix = prefix + message.text[: message.metadata.caption_length]
        if text.startswith(captioned_prefix):
            unquoted_text = f"{captioned_prefix}\n"
            text = text.removeprefix(captioned_prefix).lstrip()
    return unquoted_text + quote_untrusted(THIRD_PARTY_SOURCE, text)


def _format_message_time(message: StoredMessage, default_timezone: tzinfo) -> str:
    """Format the creation time. A time zone that the user set is named, because earlier messages can use another."""
    if not message.metadata.timezone:
        return format_timestamp(message.created_at, default_timezone)
    timezone = ZoneInfo(message.metadata.timezone)
    return f"{format_timestamp(message.created_at, timezone)} {datetime.fromtimestamp(message.created_at, timezone):%Z}"
