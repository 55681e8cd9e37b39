"""Splits text into fragments that each fit in one Telegram message.

Splitting is deterministic, so an interrupted delivery can resume from the number of fragments already sent.
"""

import asyncio
from bisect import bisect_right
from dataclasses import replace

from telegram import MessageEntity

from bot.channels.telegram.markdown_renderer import Span, StyledText, render_markdown

MAX_FRAGMENT_UTF16_UNITS = 4000  # Telegram allows 4,096. The remainder is reserved for the speaker prefix.
MAX_FRAGMENT_SPANS = 90  # Telegram allows 100 entities in a message.
MAX_SPEAKER_CHARS = 40
THREAD_OFFLOAD_THRESHOLD_CHARS = 1000
SPLIT_SEPARATORS = ("\n\n", "\n", ". ", "。", " ")  # In order of preference.


async def build_fragments(text: str, *, is_markdown: bool) -> list[StyledText]:
    """Render and split `text`. Long text is processed in a thread so that it does not block the event loop."""

    def render_and_split() -> list[StyledText]:
        return split_styled_text(render_markdown(text) if is_markdown else StyledText(text))

    if len(text) < THREAD_OFFLOAD_THRESHOLD_CHARS:
        return render_and_split()
    return await asyncio.to_thread(render_and_split)


def split_styled_text(styled_text: StyledText) -> list[StyledText]:
    """Split `styled_text` into fragments within Telegram's limits, omitting those that are only whitespace."""
    fragments = []
    start = 0
    while start < len(styled_text.text):
        window = _slice_styled_text(styled_text, start, start + MAX_FRAGMENT_UTF16_UNITS + 1)
        length = _find_split_index(window)
        fragments.append(_slice_styled_text(window, 0, length))
        start += length
    return [fragment for fragment in fragments if fragment.text.strip()]


def prepend_speaker(fragment: StyledText, speaker: str) -> StyledText:
    """Return `fragment` with `speaker` in bold on a line above it, or unchanged if `speaker` is empty."""
    if not speaker:
        return fragment
    prefix = f"{speaker[:MAX_SPEAKER_CHARS]}:\n"
    shifted_spans = (
        replace(span, start=span.start + len(prefix), end=span.end + len(prefix)) for span in fragment.spans
    )
    return StyledText(prefix + fragment.text, (Span("bold", 0, len(prefix) - 1), *shifted_spans))


def strip_styles(fragment: StyledText) -> StyledText:
    """Return `fragment` as plain text, with the URL of each link appended on its own line."""
    urls = [span.attribute for span in fragment.spans if span.style == "text_link"]
    return StyledText("\n".join([fragment.text, *urls]))


def build_entities(fragment: StyledText) -> list[MessageEntity]:
    """Convert the spans of `fragment` to Telegram entities, which are measured in UTF-16 code units."""
    return [
        MessageEntity(
            span.style,
            offset=_count_utf16_units(fragment.text[: span.start]),
            length=_count_utf16_units(fragment.text[span.start : span.end]),
            url=span.attribute if span.style == "text_link" else None,
            language=span.attribute if span.style == "pre" and span.attribute else None,
        )
        for span in fragment.spans
    ]


def _count_utf16_units(text: str) -> int:
    return len(text.encode("utf-16-le", "surrogatepass")) // 2


def _fits_in_message(fragment: StyledText) -> bool:
    """Return whether `fragment` fits, also in the plain form that is sent if Telegram rejects its entities."""
    return (
        len(fragment.spans) <= MAX_FRAGMENT_SPANS
        and _count_utf16_units(strip_styles(fragment).text) <= MAX_FRAGMENT_UTF16_UNITS
    )


def _find_split_index(window: StyledText) -> int:
    """Return the length of the first fragment of `window`, ending it after a separator if one is in its second half."""
    if _fits_in_message(window):
        return len(window.text)

    def exceeds_limits(length: int) -> bool:
        return not _fits_in_message(_slice_styled_text(window, 0, length))

    max_length = max(1, bisect_right(range(1, len(window.text)), False, key=exceeds_limits))
    for separator in SPLIT_SEPARATORS:
        index = window.text.rfind(separator, max_length // 2, max_length)
        if index >= 0:
            return index + len(separator)
    return max_length


def _slice_styled_text(styled_text: StyledText, start: int, end: int) -> StyledText:
    clipped_spans = (
        Span(span.style, max(span.start, start) - start, min(span.end, end) - start, span.attribute)
        for span in styled_text.spans
        if span.start < end and span.end > start
    )
    return StyledText(styled_text.text[start:end], tuple(clipped_spans))
