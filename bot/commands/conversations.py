"""Commands that start, list and resume conversations."""

import re
from datetime import datetime

from bot.commands.context import CommandContext, CommandResult, parse_integer
from memory.erasure.query_matcher import QueryMatcher
from memory.repositories.summaries import ConversationOverview
from memory.summary_text import list_open_tasks, normalize_title
from runtime.errors import UserError

CONVERSATION_PAGE_SIZE = 10
MAX_BUTTON_LABEL_CHARS = 40
PAGE_OFFSET_PATTERN = re.compile(r"after ([0-9]{1,9})")


def handle_new(ctx: CommandContext) -> str:
    deps = ctx.deps
    previous_conversation = ctx.conversation
    conversation = deps.store.conversations.start_conversation(
        ctx.chat.id, ctx.chat.tenant, ctx.agent, thinking=previous_conversation.thinking
    )
    if title := normalize_title(ctx.argument):
        deps.memory.summaries.set_title(conversation, title)
    deps.background.scheduler.schedule_final_summary(previous_conversation)
    title_suffix = f", called “{title}”" if title else ""
    return f"A new conversation with {ctx.agent}{title_suffix}. I still remember the earlier ones: see /conversations."


def handle_conversations(ctx: CommandContext) -> CommandResult:
    """List a page of conversations. The argument is a search query, or "after N" to skip N conversations."""
    allowed_agents = ctx.agent_access.list_allowed_agents()
    overviews = [overview for overview in _list_resumable_conversations(ctx) if overview.agent in allowed_agents]
    argument = ctx.argument.strip()
    offset_match = PAGE_OFFSET_PATTERN.fullmatch(argument)
    offset = int(offset_match[1]) if offset_match else 0
    is_search = bool(argument) and not offset
    if is_search:
        matcher = QueryMatcher(argument)
        overviews = [
            overview
            for overview in overviews
            if matcher.matches_text(f"{overview.title}\n{overview.summary}\n{overview.first_message_text}")
        ]
    next_offset = offset + CONVERSATION_PAGE_SIZE
    page = overviews[offset:next_offset]
    if not page:
        if argument:
            return CommandResult("No title or summary has those words. /recall searches all that was said.")
        return CommandResult("There are no conversations yet.")
    current_id = ctx.conversation.id
    lines = [_format_overview(ctx, overview, is_current=overview.id == current_id) for overview in page]
    buttons = [
        (f"{overview.id}. {_get_title(overview)}"[:MAX_BUTTON_LABEL_CHARS], f"/resume {overview.id}")
        for overview in page
        if overview.id != current_id
    ]
    if remaining_count := len(overviews) - offset - len(page):
        lines.append(f"There are {remaining_count} more. /conversations and some words finds one.")
        if not is_search:
            buttons.append(("Older ones", f"/conversations after {next_offset}"))
    return CommandResult("\n".join(lines), buttons)


def handle_resume(ctx: CommandContext) -> str:
    conversation_id = parse_integer(ctx.argument, "tap one under /conversations")
    overviews = _list_resumable_conversations(ctx)
    overview = next((candidate for candidate in overviews if candidate.id == conversation_id), None)
    if overview is None:
        raise UserError("There is no such conversation here: /conversations lists them.")
    ctx.agent_access.require_allowed(overview.agent)
    ctx.deps.agents.branches.resume_conversation(
        ctx.chat, ctx.conversation, ctx.deps.store.conversations.get(conversation_id)
    )
    lines = [f"Back in “{_get_title(overview)}” with {overview.agent}."]
    if open_tasks := _read_open_tasks(ctx, overview):
        lines += ["Open tasks:", *(f"• {task}" for task in open_tasks)]
    return "\n".join(lines)


def _list_resumable_conversations(ctx: CommandContext) -> list[ConversationOverview]:
    """Return the tenant's conversations, including imported ones, whose agents are available on this channel."""
    channel_agents = ctx.channel.list_agents()
    overviews = ctx.deps.store.summaries.list_overviews(ctx.chat.tenant, include_imports=True)
    return [overview for overview in overviews if overview.agent in channel_agents]


def _read_open_tasks(ctx: CommandContext, overview: ConversationOverview) -> list[str]:
    """Return the open tasks in the conversation's summary, including any manual edit of its file."""
    return list_open_tasks(ctx.deps.memory.summaries.apply_file_edit(overview).summary)


def _get_title(overview: ConversationOverview) -> str:
    return overview.title or normalize_title(overview.first_message_text) or "Untitled"


def _format_overview(ctx: CommandContext, overview: ConversationOverview, *, is_current: bool) -> str:
    details = [f"thread with {overview.agent}" if overview.is_thread else overview.agent]
    if overview.last_used_at:
        details.append(f"{datetime.fromtimestamp(overview.last_used_at, ctx.timezone):%Y-%m-%d}")
    if task_count := len(_read_open_tasks(ctx, overview)):
        details.append("1 open task" if task_count == 1 else f"{task_count} open tasks")
    marker = "▸ " if is_current else ""
    return f"{marker}{overview.id}. {_get_title(overview)} ({', '.join(details)})"
