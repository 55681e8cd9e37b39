"""Text that accompanies a message, a retrieval result or a tool result within a turn."""

from datetime import date

SUBAGENT_QUESTION_PROMPT = "Another agent asks you this on the user's behalf; answer it, not the user"
UNKNOWN_OUTCOME_PROMPT = (
    "This call was interrupted, and whether it took effect is unknown. Tell the user rather than repeat it."
)
THIRD_PARTY_SOURCE = "a third party"
PARTIAL_RECALL_PROMPT = "Recall is partial."
SEARCH_MEMORY_HINT_PROMPT = "If it lacks what is needed, use search_memory."
OTHER_FILES_PROMPT = (
    "(These passages are from other files, not from what is sent now, and may have nothing to do with it.)"
)


def format_unauthorized_speaker(*, name: str) -> str:
    return f"{name} (not admitted)"


def format_handoff_result_header(*, task: str) -> str:
    return f'The result of the task that you handed off, "{task}"; tell the user what matters in it'


def format_referenced_message_note(*, speaker: str, description: str) -> str:
    return f"This is about an earlier message from {speaker}, which is brought here: {description}"


def format_unopened_attachment_note(*, file_name: str) -> str:
    return f"Sent {file_name}, which you see only once somebody replies to it"


def format_due_schedule_note(*, schedule_id: int, delay_note: str, silence_token: str) -> str:
    return (
        f"Schedule {schedule_id} has come due{delay_note}. Do it now; do not schedule it again. Reminders and open "
        "tasks are in list_schedules, and lists in list_files. If it asks you to speak only when something matters, "
        f"and nothing does, answer just {silence_token}"
    )


def format_detached_reply_note(*, agent: str) -> str:
    return f"While an approval was open, {agent} ran a scheduled task and sent the user this reply"


def format_already_confirmed_note(*, silence_token: str) -> str:
    return (
        "The user has been shown this, so do not confirm it again. Answer whatever else they asked; if there is "
        f"nothing else, answer just {silence_token}"
    )


def format_undo_note(*, outcome: str) -> str:
    return f"The user has pressed Undo on what you wrote:\n{outcome}"


def format_truncation_marker(*, omitted_chars: int, message_id: int, offset: int) -> str:
    return (
        f"[… {omitted_chars} characters are left out here; read_memory with message {message_id} and offset {offset} "
        "has them …]"
    )


def format_partial_period_recall_note(*, message_count: int, first_date: date, last_date: date) -> str:
    return f"Recall is partial: memory has {message_count} messages from {first_date} to {last_date}."
