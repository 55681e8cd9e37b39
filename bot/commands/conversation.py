"""Commands that control the current conversation: its agent, its running turn, thinking mode and compaction."""

import asyncio

from agents.channel import Activity
from bot.commands.context import CommandContext, CommandResult
from runtime.errors import UserError
from runtime.tasks import run_until_first_completed


def handle_start(ctx: CommandContext) -> str:
    """Return a greeting. In a private chat with an empty profile, it asks the user to introduce themselves."""
    description = ctx.deps.context.personas.get(ctx.agent).description
    description_suffix = f": {description}" if description else ""
    lines = [
        f"Hello! I am {ctx.agent}{description_suffix}.",
        "I remember what you tell me, and can remind you of things.",
        "Write to me, or send files, photos and voice notes. /help shows the rest.",
    ]
    if ctx.chat.is_group:
        lines.append(f"\nTo ask me something here, begin with “{ctx.agent},” or reply to me.")
        lines.append(
            "I keep what is said here, and nothing from your private chats with me comes here. "
            "So tell me again what this group needs me to know, such as allergies."
        )
    elif not ctx.deps.memory.profiles.read_lines(ctx.chat.tenant):
        lines.append("\nAnd who are you? Tell me your name, and anything I should know about you.")
    return "\n".join(lines)


def handle_stop(ctx: CommandContext) -> str:
    was_cancelled = ctx.deps.get_dispatcher().cancel_chat_work(ctx.chat)
    return "Stopped." if was_cancelled else "There is nothing to stop."


def handle_think(ctx: CommandContext) -> str:
    """Turn thinking on or off. Without an argument, toggle it."""
    conversation = ctx.conversation
    setting = ctx.argument.lower()
    if setting not in ("", "on", "off"):
        raise UserError("Say /think on or /think off.")
    was_enabled = conversation.thinking
    if was_enabled is None:
        was_enabled = ctx.deps.context.personas.get(ctx.agent).thinking
    is_enabled = setting == "on" if setting else not was_enabled
    ctx.deps.store.conversations.update(conversation, thinking=is_enabled)
    return "Thinking is on: answers take longer, and the thoughts stay unseen." if is_enabled else "Thinking is off."


def handle_agent(ctx: CommandContext) -> CommandResult:
    deps = ctx.deps
    allowed_agents = ctx.agent_access.list_allowed_agents()
    descriptions = deps.context.personas.get_descriptions()
    if not ctx.argument:
        if not allowed_agents:
            raise UserError(ctx.agent_access.format_denial(ctx.channel.list_agents()))
        lines = []
        for name in allowed_agents:
            marker = "▸" if name == ctx.agent else "•"
            lines.append(f"{marker} {name}: {descriptions.get(name, '')}".rstrip(": "))
        buttons = [(name, f"/agent {name}") for name in allowed_agents if name != ctx.agent]
        return CommandResult("\n".join(lines), buttons)
    agent = deps.context.personas.get(ctx.argument).name
    ctx.agent_access.require_allowed(agent)
    if agent not in allowed_agents:
        alternatives = f"; here you can talk to {', '.join(allowed_agents)}" if allowed_agents else ""
        raise UserError(f"{agent} answers on another bot{alternatives}.")
    if agent != ctx.agent:
        deps.background.scheduler.schedule_final_summary(ctx.conversation)
    deps.store.chats.set_agent(ctx.chat, agent)
    conversation = deps.store.conversations.get_or_create_active(ctx.chat.id, ctx.chat.tenant, agent)
    deps.background.scheduler.restart_task(conversation.id)
    return CommandResult(f"You are now talking to {agent}.")


async def handle_compact(ctx: CommandContext) -> str:
    """Request a compaction, which a background task performs and reports.

    The handler waits only so that later commands see the result.
    """
    scheduler = ctx.deps.background.scheduler
    conversation = ctx.conversation
    if not scheduler.can_compact(conversation):
        return "There is nothing to summarise yet."
    ctx.channel.show_activity(ctx.chat, Activity(status="Writing the summary…"))
    await run_until_first_completed(scheduler.compact_conversation(conversation.id), _wait_for_blocked_item(ctx))
    return ""


async def _wait_for_blocked_item(ctx: CommandContext) -> None:
    """Wait until this command blocks a later inbox item. /summary is ignored, because it needs the compaction."""
    inbox = ctx.deps.store.inbox
    inbox_changed = asyncio.Event()

    def on_inbox_change(chat_id: int) -> None:
        if chat_id == ctx.chat.id:
            inbox_changed.set()

    inbox.listeners.append(on_inbox_change)
    try:
        while all(
            ctx.is_urgent(item) or item.inbound.text == "/summary"
            for item in inbox.list_open_items(ctx.chat.id, after_id=ctx.item.id)
        ):
            await inbox_changed.wait()
            inbox_changed.clear()
    finally:
        inbox.listeners.remove(on_inbox_change)


def handle_approve(ctx: CommandContext) -> str:
    ctx.deps.agents.approvals.record_decision(ctx.chat.id, ctx.argument, ctx.item.inbound, is_approved=True)
    return "Approved."


def handle_decline(ctx: CommandContext) -> str:
    ctx.deps.agents.approvals.record_decision(ctx.chat.id, ctx.argument, ctx.item.inbound, is_approved=False)
    return "Declined."
