"""The registry of chat commands, and the runner that executes them."""

import difflib
import inspect
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Literal

from agents.channel import Channel
from bot.commands import branches, conversation, conversations, memory
from bot.commands.context import CommandContext, CommandResult
from bot.commands.deps import CommandDeps
from bot.commands.forget import handle_forget
from bot.commands.knowledge import handle_knowledge, handle_unwrite
from bot.commands.persona import handle_persona
from bot.commands.schedules import handle_done, handle_schedules, handle_snooze
from bot.commands.status import handle_status
from bot.commands.summary import handle_summary
from bot.commands.timezone import handle_timezone
from bot.commands.users import handle_people
from memory.repositories.chats import Chat
from memory.repositories.inbox import COMMAND_PATTERN, InboxItem
from memory.repositories.provenance import ANY_MESSAGE

# A "sequential" command waits for the chat's earlier items. An "immediate" command runs even if the chat is busy.
# An "always" command also runs while its tenant is paused for an erasure.
type DispatchMode = Literal["sequential", "immediate", "always"]


@dataclass(frozen=True)
class Command:
    """The handler and the execution policy of a command."""

    handler: Callable[[CommandContext], CommandResult | str | Awaitable[CommandResult | str]]
    description: str  # This is empty for a command that only buttons send, which hides it from the menu.
    dispatch_mode: DispatchMode = "sequential"
    exposes_memory: bool = False  # Any erasure deletes the unsent replies of such a command.
    uses_agent: bool = False  # Such a command is refused if the persona of the addressed agent excludes its sender.
    runs_in_background: bool = False  # Such a command starts in order, and then runs concurrently with its chat.


HELP_INTRODUCTION_MESSAGE = "Just write, or send files, photos and voice notes. Ask for reminders in your own words."
# This order is used by /help and by Telegram's command menu.
COMMAND_GROUPS = {
    "Most useful": ("new", "memory", "schedules", "agent", "stop"),
    "What I remember": ("pin", "recall", "knowledge", "summary", "forget", "export"),
    "Going back, and side conversations": (
        *("retry", "undo", "conversations", "thread", "back"),
        *("checkpoint", "checkpoints", "restore"),
    ),
    "Settings": ("timezone", "think", "persona", "people"),
}


def handle_help(ctx: CommandContext) -> str:
    sections = (
        "\n".join([f"{title}:", *(f"/{name} – {COMMANDS[name].description}" for name in names)])
        for title, names in _build_menu_groups().items()
    )
    return "\n\n".join([HELP_INTRODUCTION_MESSAGE, *sections])


COMMANDS = {
    "start": Command(conversation.handle_start, "say hello", "always", uses_agent=True),
    "help": Command(handle_help, "list the commands", "always"),
    "status": Command(handle_status, "see how full the conversation is, and what I am doing", "always"),
    "stop": Command(conversation.handle_stop, "stop the answer in progress", "always"),
    "new": Command(conversations.handle_new, "begin a new conversation, with an optional title", uses_agent=True),
    "conversations": Command(
        conversations.handle_conversations, "list the conversations, and go back to one", exposes_memory=True
    ),
    "agent": Command(conversation.handle_agent, "list the agents, or switch to one"),
    "persona": Command(handle_persona, "show who the agent is; the owner can change it or add one"),
    "think": Command(conversation.handle_think, "think before answering, or not", uses_agent=True),
    "retry": Command(branches.handle_retry, "answer the last message again", uses_agent=True),
    "undo": Command(
        branches.handle_undo, "take back your last message and its answer", exposes_memory=True, uses_agent=True
    ),
    "checkpoint": Command(
        branches.handle_checkpoint, "save this point, with an optional label", "immediate", uses_agent=True
    ),
    "checkpoints": Command(branches.handle_checkpoints, "list the saved points", "immediate", exposes_memory=True),
    "restore": Command(branches.handle_restore, "go back to a saved point"),
    "thread": Command(branches.handle_thread, "open a side conversation from the answer you reply to"),
    "back": Command(branches.handle_back, "leave the thread", uses_agent=True),
    "compact": Command(conversation.handle_compact, "summarise older messages now, to make room", uses_agent=True),
    "summary": Command(
        handle_summary, "show or correct this conversation's summary", exposes_memory=True, uses_agent=True
    ),
    "pin": Command(memory.handle_pin, "keep something in mind for good", uses_agent=True),
    "memory": Command(memory.handle_memory, "show what I know about you, pins and notes", exposes_memory=True),
    "recall": Command(memory.handle_recall, "search everything that was said", "immediate", exposes_memory=True),
    "forget": Command(handle_forget, "erase a message, a subject, the conversation or everything"),
    "knowledge": Command(handle_knowledge, "list, remove or share files", exposes_memory=True, uses_agent=True),
    "schedules": Command(handle_schedules, "list or cancel reminders", "immediate", exposes_memory=True),
    "timezone": Command(handle_timezone, "show or set your time zone", exposes_memory=True),
    "export": Command(
        memory.handle_export, "get everything as a Markdown or JSON file", exposes_memory=True, runs_in_background=True
    ),
    "people": Command(handle_people, "invite, admit or remove people (owner only)", "immediate"),
    "approve": Command(conversation.handle_approve, "", "immediate"),
    "decline": Command(conversation.handle_decline, "", "immediate"),
    "done": Command(handle_done, "", "immediate"),
    "snooze": Command(handle_snooze, "", "immediate"),
    "resume": Command(conversations.handle_resume, "", exposes_memory=True),
    "unlearn": Command(memory.handle_unlearn, "", "immediate"),
    "unwrite": Command(handle_unwrite, "", exposes_memory=True),
    "unnote": Command(memory.handle_unnote, "", "immediate"),
}


def build_command_menu() -> list[tuple[str, str]]:
    """Return the name and the description of each visible command, in menu order."""
    return [(name, COMMANDS[name].description) for names in _build_menu_groups().values() for name in names]


def _build_menu_groups() -> dict[str, tuple[str, ...]]:
    """Return COMMAND_GROUPS with a final group of the remaining visible commands."""
    grouped_names = {name for names in COMMAND_GROUPS.values() for name in names}
    other_names = tuple(name for name, command in COMMANDS.items() if command.description and name not in grouped_names)
    return COMMAND_GROUPS | {"More": other_names}


class CommandRunner:
    """Implements the dispatcher's `CommandExecutor` protocol for the commands in COMMANDS."""

    def __init__(self, deps: CommandDeps) -> None:
        self._deps = deps

    def is_urgent(self, item: InboxItem) -> bool:
        return _get_dispatch_mode(item) != "sequential"

    def is_slow(self, item: InboxItem) -> bool:
        command = _find_command(item)
        return bool(command and inspect.iscoroutinefunction(command.handler))

    def is_allowed_while_paused(self, item: InboxItem) -> bool:
        return _get_dispatch_mode(item) == "always"

    async def run(self, item: InboxItem, chat: Chat, channel: Channel) -> None:
        """Run the command in `item` and enqueue its reply.

        A synchronous handler shares one transaction with its reply, so that a crash cannot make it run twice.
        """
        store = self._deps.store
        name, argument = _parse_command(item)
        command = COMMANDS.get(name)
        if command is None and argument and not chat.is_group:
            # Text such as "/tmp is full" is an ordinary message that starts with a slash.
            store.inbox.update_inbound(item.id, replace(item.inbound, kind="message"))
            return
        if command and command.runs_in_background and item.inbound.kind == "command":
            # The dispatcher runs an item of this kind again, outside the chat's sequential queue.
            store.inbox.update_inbound(item.id, replace(item.inbound, kind="aside"))
            return
        handler = command.handler if command else _handle_unknown_command
        ctx = CommandContext(self._deps, item, chat, channel, argument, self.is_urgent)
        if command and command.uses_agent:
            ctx.agent_access.require_allowed(ctx.agent)
        with store.db.begin_transaction():
            result = handler(ctx)
            if not inspect.isawaitable(result):
                self._save_result(item, chat, result)
                return
        self._save_result(item, chat, await result)

    def _save_result(self, item: InboxItem, chat: Chat, result: CommandResult | str) -> None:
        """Enqueue the reply, and finish `item` unless `result` leaves a conversation to be answered."""
        if isinstance(result, str):
            result = CommandResult(result)
        store = self._deps.store
        command = _find_command(item)
        with store.db.begin_transaction():
            if result.text:
                store.outbox.add(
                    chat.id,
                    result.text,
                    is_markdown=result.is_markdown,
                    buttons=result.buttons,
                    filename=result.filename,
                    sources=[ANY_MESSAGE] if command and command.exposes_memory else result.sources,
                )
            store.inbox.set_pending_conversations(item.id, result.pending_conversation_ids)


def _handle_unknown_command(ctx: CommandContext) -> str:
    """Suggest a similar command. A group gets no reply, because the command may be for another bot."""
    if ctx.chat.is_group:
        return ""
    name, _ = _parse_command(ctx.item)
    similar_names = difflib.get_close_matches(name, dict(build_command_menu()), n=1)
    hint = f"did you mean /{similar_names[0]}?" if similar_names else "/help lists the commands."
    return f"There is no /{name}: {hint}"


def _parse_command(item: InboxItem) -> tuple[str, str]:
    """Return the lowercase command name and the argument of `item`. Both are empty if it is not a command."""
    if item.inbound.kind in ("command", "aside") and (match := COMMAND_PATTERN.fullmatch(item.inbound.text.strip())):
        return match[1].lower(), match[2] or ""
    return "", ""


def _find_command(item: InboxItem) -> Command | None:
    name, _ = _parse_command(item)
    return COMMANDS.get(name)


def _get_dispatch_mode(item: InboxItem) -> DispatchMode:
    command = _find_command(item)
    return command.dispatch_mode if command else "sequential"
