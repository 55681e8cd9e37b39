"""The NO_REPLY marker: an answer that is stored but not sent. It is valid only where a prompt has offered it."""

import re
from collections.abc import Iterable

from agents.prompts.turns import format_already_confirmed_note
from memory.repositories.messages import StoredMessage

NO_REPLY_MARKER = "NO_REPLY"
EMPTY_REPLY_MESSAGE = "I have nothing to add."
_MARKER_PATTERN = re.compile(rf"[*`\"“]*\b{NO_REPLY_MARKER}\b[*`\"”.]*")


def append_confirmation_note(tool_result: str) -> str:
    """Tell the model that the user has already received `tool_result` as a notice, and offer the marker."""
    return f"{tool_result}\n{format_already_confirmed_note(silence_token=NO_REPLY_MARKER)}"


def get_deliverable_text(answer: str, messages_newest_first: Iterable[StoredMessage]) -> str:
    """Return the part of `answer` to send to a waiting user. It is empty only if a notice has already answered them."""
    turn_messages = _list_latest_turn_messages(messages_newest_first)
    confirmation_suffix = append_confirmation_note("")
    if any(message.role == "tool" and message.text.endswith(confirmation_suffix) for message in turn_messages):
        return strip_no_reply_marker(answer)
    questions = [message for message in turn_messages if message.is_question]
    is_retried_task = any(
        question.metadata.is_generated and NO_REPLY_MARKER in question.context_text for question in questions
    )
    # The model can imitate a marker from an earlier turn, although the user did not ask for that word.
    is_imitated = is_no_reply_marker(answer) and not any(NO_REPLY_MARKER in question.text for question in questions)
    if is_retried_task or is_imitated:
        return strip_no_reply_marker(answer) or EMPTY_REPLY_MESSAGE
    return answer


def _list_latest_turn_messages(messages_newest_first: Iterable[StoredMessage]) -> list[StoredMessage]:
    turn_messages = []
    for message in messages_newest_first:
        turn_messages.append(message)
        if message.is_question and not message.metadata.is_continuation:
            break
    return turn_messages


def has_no_reply_sentence(answer: str) -> bool:
    """Return whether any line or sentence is the marker. Models often add a reason before or after it."""
    return any(is_no_reply_marker(sentence) for sentence in re.split(r"\n|(?<=[.!])\s", answer))


def is_no_reply_marker(answer: str) -> bool:
    return bool(_MARKER_PATTERN.fullmatch(answer.strip()))


def strip_no_reply_marker(text: str) -> str:
    return _MARKER_PATTERN.sub("", text).strip()


def filter_partial_text(partial_text: str) -> str:
    """Return streamed text without the marker, or an empty string while the text could still become the marker."""
    return "" if NO_REPLY_MARKER.startswith(partial_text.strip()) else strip_no_reply_marker(partial_text)
