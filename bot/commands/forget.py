"""/forget, which proposes an erasure with a preview and executes it after a confirmation."""

from collections.abc import Sequence

from agents.channel import Activity
from bot.commands.context import CommandContext, CommandResult
from bot.commands.erasure_preview import format_erasure_preview, format_quote, format_search_limitations
from memory.erasure.plan import ErasurePlan, ErasureProposal, ErasureTarget
from memory.repositories.messages import StoredMessage
from memory.repositories.provenance import ANY_MESSAGE
from runtime.errors import UserError

CONFIRMATION_TIMEOUT_SECONDS = 600
MAX_QUERY_CHARS = 200
CONFIRMATION_EXPIRED_MESSAGE = (
    "That question has lapsed or was answered already, so this changed nothing. /forget asks again."
)
SCOPES = ("exchange", "conversation", "everything")
QUERY_SCOPE = "these"  # The confirmation of "/forget about" uses this scope.
OWNER_ONLY_MESSAGE = "Only the owner can do that in a group. You can reply to one message with /forget."
USAGE_MESSAGE = "Say /forget exchange, /forget about and some words, /forget conversation or /forget everything."
BULK_SCOPE_DESCRIPTIONS = {
    "conversation": "this whole conversation, with its threads and all that came from them",
    "everything": "everything that any agent remembers of you here, with notes, files and schedules",
}


async def handle_forget(ctx: CommandContext) -> CommandResult:
    match ctx.argument.lower().split():
        case []:
            return await _propose_scope_erasure(ctx, SCOPES)
        case [scope] if scope in SCOPES:
            return await _propose_scope_erasure(ctx, [scope])
        case ["about", _, *_]:
            _, query = ctx.argument.split(maxsplit=1)
            return await _propose_query_erasure(ctx, query)
        case ["cancel", *id_arguments]:
            _require_proposal(ctx, id_arguments)
            ctx.deps.memory.erasures.delete_proposal(ctx.chat.tenant, _get_requester_key(ctx))
            return CommandResult("Nothing was forgotten.")
        case [scope, "yes", *id_arguments] if scope in (*SCOPES, QUERY_SCOPE):
            return await _execute_proposal(ctx, scope, id_arguments)
    raise UserError(USAGE_MESSAGE)


async def _propose_scope_erasure(ctx: CommandContext, scopes: Sequence[str]) -> CommandResult:
    """Ask the user to confirm one of `scopes`. In a group, only the owner may erase more than an exchange."""
    tenant = ctx.chat.tenant
    if ctx.chat.is_group and not ctx.item.inbound.is_from_owner:
        if "exchange" not in scopes:
            raise UserError(OWNER_ONLY_MESSAGE)
        scopes = ["exchange"]
    message = next(iter(ctx.reply_targets), None) if ctx.item.inbound.reply_to_source_id else ctx.get_last_message()
    available_targets = {
        "conversation": ErasureTarget(tenant, conversation_id=ctx.conversation.id),
        "everything": ErasureTarget(tenant),
    }
    if message:
        available_targets["exchange"] = ErasureTarget(tenant, message_id=message.id)
    targets = {scope: available_targets[scope] for scope in scopes if scope in available_targets}
    if not targets:
        raise UserError("I have no such exchange to forget. /forget about and some words looks for it.")
    questions = [f"Forget {BULK_SCOPE_DESCRIPTIONS[scope]}?" for scope in targets if scope in BULK_SCOPE_DESCRIPTIONS]
    if message and "exchange" in targets:
        questions.insert(0, await _build_exchange_question(ctx, targets["exchange"], message))
    elif list(targets) == ["conversation"]:
        plan = await _plan_erasure(ctx, targets["conversation"])
        questions = ["\n".join([*questions, *format_erasure_preview(ctx.deps, plan, include_messages=False)])]
    return _request_confirmation(ctx, targets, "\n\nOr: ".join(questions))


async def _build_exchange_question(ctx: CommandContext, target: ErasureTarget, target_message: StoredMessage) -> str:
    """Return a confirmation question that quotes the first message of the exchange and lists its derived data."""
    plan = await _plan_erasure(ctx, target)
    erased_messages = ctx.deps.store.messages.iter_by_ids(target.tenant, sorted(plan.row_ids.get("messages", [])))
    chat_messages = (message for message in erased_messages if message.role not in ("note", "memo"))
    first_message = next(chat_messages, target_message)
    question = f"Forget the exchange {format_quote(first_message.text or first_message.context_text)}?"
    return "\n".join([question, *format_erasure_preview(ctx.deps, plan, include_messages=False)])


async def _propose_query_erasure(ctx: CommandContext, query: str) -> CommandResult:
    """Ask the user to confirm the erasure of everything that matches `query`."""
    if ctx.chat.is_group and not ctx.item.inbound.is_from_owner:
        raise UserError(OWNER_ONLY_MESSAGE)
    if len(query) > MAX_QUERY_CHARS:
        raise UserError("Give just a few words that the thing is known by, as in /forget about bank password.")
    tenant = ctx.chat.tenant
    target = ErasureTarget(tenant, query=query, max_message_id=ctx.deps.store.messages.get_latest_id(tenant))
    plan = await _plan_erasure(ctx, target)
    preview = format_erasure_preview(ctx.deps, plan, include_messages=True)
    limitations = await format_search_limitations(ctx, query)
    if not preview:
        no_match_message = "I found nothing that has all of those words. Try fewer, or look with /recall."
        return CommandResult("\n".join([no_match_message, *limitations]))
    question = "\n".join([f"Forget what I found about {format_quote(query)}?", *preview, *limitations])
    return _request_confirmation(ctx, {QUERY_SCOPE: target}, question)


async def _plan_erasure(ctx: CommandContext, target: ErasureTarget) -> ErasurePlan:
    ctx.channel.show_activity(ctx.chat, Activity())  # Planning is slow in a large home.
    return await ctx.deps.background.erasure_service.plan_erasure(target)


def _request_confirmation(ctx: CommandContext, targets: dict[str, ErasureTarget], question: str) -> CommandResult:
    """Store a proposal of `targets`, and return `question` with a button for each scope."""
    proposal = ErasureProposal(ctx.item.id, targets, ctx.item.received_at)
    ctx.deps.memory.erasures.save_proposal(ctx.chat.tenant, _get_requester_key(ctx), proposal)
    buttons = [(f"Forget {scope}", f"/forget {scope} yes {proposal.item_id}") for scope in targets]
    buttons.append(("Cancel", f"/forget cancel {proposal.item_id}"))
    return CommandResult(f"{question}\n\nThis cannot be undone.", buttons, sources=[ANY_MESSAGE])


def _require_proposal(ctx: CommandContext, id_arguments: list[str]) -> ErasureProposal:
    """Return the requester's proposal. Raise UserError if there is none, or if `id_arguments` name another.

    A button sends the id of its proposal, so that an old button cannot confirm a newer proposal.
    """
    proposal = ctx.deps.memory.erasures.get_proposal(ctx.chat.tenant, _get_requester_key(ctx))
    if not proposal or id_arguments not in ([], [str(proposal.item_id)]):
        raise UserError(CONFIRMATION_EXPIRED_MESSAGE)
    return proposal


async def _execute_proposal(ctx: CommandContext, scope: str, id_arguments: list[str]) -> CommandResult:
    background = ctx.deps.background
    ctx.channel.show_activity(ctx.chat, Activity())
    if ctx.deps.memory.erasures.is_started_by_item(ctx.item.id):  # An earlier run of this item was interrupted.
        await background.erasure_service.resume_erasure(ctx.chat.tenant, ctx.item.id)
    else:
        proposal = _require_proposal(ctx, id_arguments)
        is_expired = ctx.item.received_at - proposal.created_at > CONFIRMATION_TIMEOUT_SECONDS
        if scope not in proposal.targets or is_expired:
            raise UserError(CONFIRMATION_EXPIRED_MESSAGE)
        await background.erasure_service.erase_target(proposal.targets[scope], ctx.item.id)
    backup_warning = ""
    if not await background.purge_service.purge_erased_data():
        backup_warning = "The automatic backups still hold it: they could not be renewed yet, so I will keep trying. "
    return CommandResult(f"Forgotten. {backup_warning}Telegram keeps its own copy of a chat until you delete that too.")


def _get_requester_key(ctx: CommandContext) -> str:
    return f"{ctx.chat.id} {ctx.item.inbound.user_id}"
