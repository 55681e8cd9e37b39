"""/status, which reports context usage, current activity, the token budget and model throughput."""

from collections.abc import Iterator

from agents.context.context import SELECTION_STRATEGY, SLIDING_WINDOW_STRATEGY, SUMMARY_STRATEGY, ConversationContext
from agents.context.message_rendering import format_timestamp
from bot.commands.context import CommandContext
from engine.model import ModelStatus

USAGE_BAR_WIDTH = 20
THREAD_STRATEGY_DESCRIPTIONS = {
    SLIDING_WINDOW_STRATEGY: "the main conversation up to where it began",
    SELECTION_STRATEGY: "the main conversation's last messages",
    SUMMARY_STRATEGY: "a summary of the main conversation",
}


def handle_status(ctx: CommandContext) -> str:
    deps = ctx.deps
    context = deps.context.system_prompts.preview_context(ctx.conversation)
    model_status = deps.core.model.get_status()
    state_suffix = "" if model_status.state == "ready" else f" ({model_status.state})"
    if deps.context.window_limits.get_model_context_window():
        usage_lines = list(_format_context_usage(context))
        budget_lines = list(_format_token_budget(context))
    else:
        usage_lines = ["How much fits is known once the model is ready."]
        budget_lines = []
    sections = [
        [f"{ctx.agent} on {model_status.name}{state_suffix}", *usage_lines],
        [*_format_conversation_state(ctx, context), *_format_activity(ctx, model_status)],
        [*budget_lines, *_format_performance(ctx, model_status)],
    ]
    if ctx.item.inbound.is_from_owner and not ctx.chat.is_group:
        sections.append(deps.health.list_errors())
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def _format_context_usage(context: ConversationContext) -> Iterator[str]:
    usage = context.tracker.history_utilization
    filled_width = round(usage * USAGE_BAR_WIDTH)
    yield "█" * filled_width + "░" * (USAGE_BAR_WIDTH - filled_width)
    yield f"This conversation is {usage:.0%} full. When it fills up I summarise the older part, and forget nothing."


def _format_conversation_state(ctx: CommandContext, context: ConversationContext) -> Iterator[str]:
    """Yield the lines about the thread strategy, the compactions and the last checkpoint."""
    conversation = context.conversation
    if conversation.main_conversation_id:
        strategy = context.segment.thread_strategy or SLIDING_WINDOW_STRATEGY
        threads = ctx.deps.context.threads
        is_summary_pending = strategy != SUMMARY_STRATEGY and threads.select_strategy(context) == SUMMARY_STRATEGY
        pending_suffix = " (a summary is being written)" if is_summary_pending else ""
        yield f"This thread sees {THREAD_STRATEGY_DESCRIPTIONS[strategy]}{pending_suffix}"
    compaction_count = context.segment.compaction_count
    count_text = {0: "not yet", 1: "once"}.get(compaction_count, f"{compaction_count} times")
    prepared_suffix = ", and the next is ready" if conversation.next_segment_id else ""
    yield f"Summarised to make room: {count_text}{prepared_suffix}"
    checkpoint_text = "none"
    if checkpoints := ctx.deps.memory.checkpoints.list_for_conversation(conversation):
        checkpoint = checkpoints[-1]
        checkpoint_text = f"{checkpoint.id}, {format_timestamp(checkpoint.created_at, ctx.timezone)} {checkpoint.label}"
    yield f"Last checkpoint: {checkpoint_text}".strip()


def _format_activity(ctx: CommandContext, model_status: ModelStatus) -> Iterator[str]:
    deps = ctx.deps
    item_count = len(
        deps.store.inbox.list_open_items(ctx.chat.id, ("message", "scheduled", "detached", "task", "result"))
    )
    queue_text = "nothing"
    if item_count or model_status.queued_count:
        queue_text = f"{item_count} in this chat, {model_status.queued_count} at the model"
    yield f"Being answered: {queue_text}"
    yield f"Search: {deps.knowledge.search_index.get_status()}"
    yield f"Running for {deps.health.format_uptime()}"


def _format_token_budget(context: ConversationContext) -> Iterator[str]:
    budget = context.token_budget
    yield f"The model holds {budget.context_window:,} tokens (pieces of words):"
    yield f"• instructions: {context.tracker.system_tokens:,}"
    yield f"• this conversation: {context.tracker.history_tokens:,}"
    yield f"• kept for what I look up: {budget.retrieval_tokens:,}"
    yield f"• kept for the answer: {budget.response_tokens:,}"
    if context.omitted_tool_names:
        yield f"Tools left out for lack of room: {', '.join(context.omitted_tool_names)}"


def _format_performance(ctx: CommandContext, model_status: ModelStatus) -> Iterator[str]:
    """Yield the lines about the token usage of the last answer and the model's throughput, where they are known."""
    if usage := ctx.deps.agents.agent_loop.last_usage.get(ctx.chat.id):
        prefill_tokens = usage.prompt_tokens - usage.cached_tokens
        yield (
            f"Last answer: {usage.cached_tokens:,} tokens reused, {prefill_tokens:,} read, "
            f"{usage.output_tokens:,} written"
        )
    tps_by_label = {"reads": model_status.prompt_tps, "writes": model_status.generation_tps}
    speeds = [f"{label} {tps:,.0f}" for label, tps in tps_by_label.items() if tps]
    if speeds:
        yield f"Speed: {', '.join(speeds)} tokens a second"
