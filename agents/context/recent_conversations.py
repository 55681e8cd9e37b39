"""The system prompt section that lists the titles and open tasks of the latest earlier conversations."""

from datetime import datetime, tzinfo

from agents.prompts.tokens import approximate_tokens
from memory.repositories.conversations import Conversation
from memory.repositories.summaries import ConversationOverview
from memory.summaries import SummaryService
from memory.summary_text import MAX_TASK_CHARS, list_open_tasks

MAX_RECENT_CONVERSATIONS = 4


def format_recent_conversations(
    conversation: Conversation,
    overviews: list[ConversationOverview],
    summaries: SummaryService,
    max_tokens: int,
    timezone: tzinfo,
) -> str:
    """List the same agent's conversations before `conversation`, latest first.

    Every line except the last aims at half of the remaining tokens, so that each conversation can be listed.
    """
    lines = [
        f"This one is called “{overview.title}”."
        for overview in overviews
        if overview.id == conversation.id and overview.has_custom_title
    ]
    recent_overviews = [
        overview
        for overview in overviews
        if overview.id < conversation.id
        and overview.agent == conversation.agent
        and overview.last_used_at
        and (overview.title or list_open_tasks(overview.summary))
    ][:MAX_RECENT_CONVERSATIONS]
    remaining_tokens = max_tokens
    for overview in recent_overviews:
        max_line_tokens = remaining_tokens if overview is recent_overviews[-1] else remaining_tokens // 2
        line = _format_overview(summaries.apply_file_edit(overview), max_line_tokens, timezone)
        line_tokens = approximate_tokens(line)
        if line_tokens <= remaining_tokens:
            lines.append(line)
            remaining_tokens -= line_tokens
    return "\n".join(lines)


def _format_overview(overview: ConversationOverview, max_tokens: int, timezone: tzinfo) -> str:
    """Return the date and title, followed by as many open tasks as fit in `max_tokens`."""
    last_used_date = datetime.fromtimestamp(overview.last_used_at or 0, timezone).date()
    prefix = f"- {last_used_date}, “{overview.title}”." if overview.title else f"- {last_used_date}."
    tasks = [task[:MAX_TASK_CHARS].rstrip(".") for task in list_open_tasks(overview.summary)]
    for task_count in range(len(tasks), 0, -1):
        suffix = f" (and {len(tasks) - task_count} more)" if task_count < len(tasks) else ""
        line = f"{prefix} Open tasks: {'; '.join(tasks[:task_count])}{suffix}"
        if approximate_tokens(line) <= max_tokens:
            return line
    return f"{prefix} Open tasks: {len(tasks)}, not shown" if tasks else prefix
