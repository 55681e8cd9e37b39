"""Commands that move within the message tree: checkpoints, undo, retry and threads. None deletes a message."""

from collections.abc import Awaitable, Callable
from dataclasses import replace

from agents.context.message_rendering import format_timestamp
from bot.commands.context import CommandContext, CommandResult
from memory.profile import strip_date_prefix
from memory.repositories.checkpoints import Checkpoint
from memory.repositories.messages import StoredMessage
from memory.repositories.provenance import ANY_MESSAGE, RowRef
from memory.summary_text import normalize_title
from runtime.errors import UserError

MAX_LISTED_CHECKPOINTS = 10
MIN_LISTED_AUTOMATIC_CHECKPOINTS = 3
MAX_LISTED_FILES = 10
MAX_MEMO_CHARS = 200
MAX_QUOTE_CHARS = 80
MAX_TOPIC_NAME_CHARS = 60


def handle_checkpoint(ctx: CommandContext) -> str:
    checkpoint = ctx.deps.memory.checkpoints.add(ctx.conversation, ctx.argument)
    ctx.deps.background.scheduler.restart_task(checkpoint.conversation_id)  # The task writes the checkpoint's memo.
    label_suffix = f": {checkpoint.label}" if checkpoint.label else ""
    return f"Checkpoint {checkpoint.id} saved{label_suffix}. /restore {checkpoint.id} comes back to it."


def handle_checkpoints(ctx: CommandContext) -> str:
    checkpoints = ctx.deps.memory.checkpoints.list_for_chat(ctx.chat)
    if not checkpoints:
        return "There are no checkpoints yet."
    manual_checkpoints = [checkpoint for checkpoint in checkpoints if not checkpoint.is_automatic]
    automatic_checkpoints = [checkpoint for checkpoint in checkpoints if checkpoint.is_automatic]
    lines = _format_checkpoints(ctx, manual_checkpoints, MAX_LISTED_CHECKPOINTS)
    if automatic_checkpoints:
        limit = max(MAX_LISTED_CHECKPOINTS - len(manual_checkpoints), MIN_LISTED_AUTOMATIC_CHECKPOINTS)
        lines += ["Saved automatically:", *_format_checkpoints(ctx, automatic_checkpoints, limit)]
    return "\n".join([*lines, "/restore and a number or a label goes back."])


def _format_checkpoints(ctx: CommandContext, checkpoints: list[Checkpoint], limit: int) -> list[str]:
    """Return the lines that list the last `limit` of `checkpoints` with their memos."""
    lines = []
    if len(checkpoints) > limit:
        lines.append(f"{len(checkpoints) - limit} older ones are not shown.")
    for checkpoint in checkpoints[-limit:]:
        timestamp = format_timestamp(checkpoint.created_at, ctx.timezone)
        lines.append(f"{checkpoint.id}. {timestamp} {checkpoint.label}".strip())
        memo = " ".join(ctx.deps.memory.checkpoints.get_memo_text(checkpoint).split())
        if memo:
            lines.append(f"    {memo[:MAX_MEMO_CHARS]}")
    return lines


async def handle_restore(ctx: CommandContext) -> CommandResult:
    store = ctx.deps.store
    if checkpoint := ctx.deps.memory.checkpoints.find_by_name(ctx.chat, ctx.argument):
        ctx.agent_access.require_allowed(store.conversations.get(checkpoint.conversation_id).agent)
    result = await ctx.deps.agents.branches.restore_checkpoint(ctx.chat, ctx.conversation, ctx.argument, ctx.item.id)
    automatic_checkpoints = (
        (result.rewound_checkpoint_id, "Where that conversation had got to"),
        (result.replaced_checkpoint_id, "The later conversation with that agent"),
        (result.departure_checkpoint_id, "The conversation that you were in"),
    )
    revert_hints = [
        f"{description} is kept: /restore {checkpoint_id} returns to it."
        for checkpoint_id, description in automatic_checkpoints
        if checkpoint_id
    ]
    text = " ".join([f"Restored checkpoint {result.checkpoint_id}.", *revert_hints])
    head_id = store.conversations.get(result.conversation_id).head_id
    later_edits = store.edits.list_after_message(head_id, result.conversation_id, abandoned=True)
    file_names = list(dict.fromkeys(edit.file_name for edit in later_edits))[:MAX_LISTED_FILES]
    if file_names:
        text += f"\nFiles do not go back with it, so the later changes stay in {', '.join(file_names)}."
    return CommandResult(text, sources=[RowRef("edits", edit.id) for edit in later_edits])


def handle_undo(ctx: CommandContext) -> CommandResult | Awaitable[CommandResult]:
    return _rewind_last_exchange(ctx, "undo", _undo_exchange)


def handle_retry(ctx: CommandContext) -> CommandResult | Awaitable[CommandResult]:
    return _rewind_last_exchange(ctx, "retry", _retry_exchange)


def _rewind_last_exchange(
    ctx: CommandContext, command_name: str, rewind: Callable[[CommandContext], CommandResult]
) -> CommandResult | Awaitable[CommandResult]:
    """Call `rewind`. If the last exchange edited files, return a coroutine that reverts them and then calls it."""
    edits = ctx.deps.agents.branches.list_last_edits(ctx.conversation, command_name)
    if not edits:
        return rewind(ctx)

    async def revert_edits_and_rewind() -> CommandResult:
        store = ctx.deps.store
        revert_report = await ctx.deps.agents.file_editor.revert_edits(edits)
        # The item advances in the transaction of the rewind, so that a crash cannot rewind a second exchange.
        with store.db.begin_transaction():
            result = rewind(ctx)
            store.inbox.set_pending_conversations(ctx.item.id, result.pending_conversation_ids)
        return replace(result, text=f"{result.text}\n{revert_report}".strip(), sources=[ANY_MESSAGE])

    return revert_edits_and_rewind()


def _undo_exchange(ctx: CommandContext) -> CommandResult:
    deps = ctx.deps
    questions = deps.agents.branches.undo_last_exchange(ctx.conversation)
    reverted_facts = deps.memory.profiles.revert_facts(ctx.chat.tenant, {question.id for question in questions})
    # A new schedule may have replaced an older one, so cancelling it automatically could lose both.
    schedules = deps.agents.schedules.describe_created_after(questions[0])
    question_text = " / ".join(question.text for question in questions if question.text)
    lines = [f"Undone: “{_truncate_quote(question_text)}” and its answer."]
    lines += [f"No longer remembered: {strip_date_prefix(fact.line)}" for fact in reverted_facts]
    lines += [f"Still scheduled: {schedule_id}. {description}" for schedule_id, description in schedules]
    buttons = [(f"Cancel {schedule_id}", f"/schedules cancel {schedule_id}") for schedule_id, _ in schedules]
    return CommandResult("\n".join(lines), buttons)


def _retry_exchange(ctx: CommandContext) -> CommandResult:
    ctx.deps.agents.branches.retry_last_exchange(ctx.conversation)
    return CommandResult(pending_conversation_id=ctx.conversation.id)


async def handle_thread(ctx: CommandContext) -> CommandResult:
    deps = ctx.deps
    store = deps.store
    chat = ctx.chat
    answer = _find_thread_origin(ctx)
    agent = answer.agent if answer else ctx.agent
    ctx.agent_access.require_allowed(agent)
    main_conversation = store.conversations.get_or_create_active(chat.id, chat.tenant, agent)
    if not (answer or main_conversation.head_id):
        raise UserError("There is nothing to branch from yet: send /thread as a reply to one of my answers.")
    answer_text = answer.text if answer else ""
    topic_name = " ".join((ctx.argument or answer_text or "Thread").split())[:MAX_TOPIC_NAME_CHARS]
    topic_id = await ctx.channel.create_topic(chat, topic_name)
    with store.db.begin_transaction():
        thread_chat = store.chats.get_or_create(chat.channel, chat.address, topic_id, chat.tenant) if topic_id else chat
        thread = deps.context.threads.create_thread(thread_chat, main_conversation, answer)
        if title := normalize_title(ctx.argument):
            deps.memory.summaries.set_title(thread, title)
        if answer:
            origin = f"“{_truncate_quote(answer_text)}”"
        else:
            origin = "the last eight messages, as I could not find that answer"
        back_hint = "" if topic_id else " /back returns to the main conversation."
        store.outbox.add(thread_chat.id, f"A thread from {origin}.{back_hint}", sources=[ANY_MESSAGE])
        store.inbox.finish_item(ctx.item.id)
    with deps.background.scheduler.suspend_conversation(thread.id):
        await deps.context.threads.fit_to_context_window(thread)
    return CommandResult("The thread is open in a new topic." if topic_id else "")


def _find_thread_origin(ctx: CommandContext) -> StoredMessage | None:
    """Return the answer that the command replies to or, if the command is not a reply, the latest answer."""
    if ctx.item.inbound.reply_to_source_id:
        return next((message for message in ctx.reply_targets if message.role == "assistant"), None)
    return ctx.deps.agents.branches.get_last_answer(ctx.conversation)


def handle_back(ctx: CommandContext) -> str:
    conversations = ctx.deps.store.conversations
    thread = ctx.conversation
    if not thread.main_conversation_id:
        raise UserError("You are already in the main conversation.")
    main_conversation = conversations.get(thread.main_conversation_id)
    if main_conversation.chat_id != ctx.chat.id:
        raise UserError("This thread has a topic of its own: the main conversation goes on where you left it.")
    ctx.deps.memory.checkpoints.add(thread, "thread", is_automatic=True)
    conversations.set_active(main_conversation, ctx.chat.id)
    ctx.deps.background.scheduler.restart_task(main_conversation.id)
    ctx.deps.background.scheduler.schedule_final_summary(thread)
    return "Back in the main conversation. The thread is kept under /conversations."


def _truncate_quote(text: str) -> str:
    """Return `text` on one line, truncated at a word boundary if it exceeds MAX_QUOTE_CHARS."""
    line = " ".join(text.split())
    if len(line) <= MAX_QUOTE_CHARS:
        return line
    return f"{line[:MAX_QUOTE_CHARS].rsplit(' ', 1)[0]}…"
