"""/schedules, and the commands that the buttons of a reminder send."""

from bot.commands.context import CommandContext, CommandResult, parse_integer
from memory.repositories.chats import OWNER_TENANT
from runtime.errors import UserError

MAX_BUTTON_COUNT = 30
DEFAULT_SNOOZE_TIME = "in 1 hour"


def handle_schedules(ctx: CommandContext) -> CommandResult:
    """List or cancel the tenant's schedules. For the owner, this includes the suspended ones of other tenants."""
    schedules = ctx.deps.agents.schedules
    tenant = ctx.chat.tenant
    is_owner_tenant = tenant == OWNER_TENANT
    if ctx.argument:
        schedule_id = parse_integer(ctx.argument.removeprefix("cancel").strip(), "/schedules cancel 1")
        if not schedules.cancel_by_id(tenant, schedule_id, include_suspended=is_owner_tenant):
            raise UserError(f"There is no schedule {schedule_id}: /schedules lists them.")
        return CommandResult(f"Schedule {schedule_id} is cancelled.")
    descriptions = schedules.describe_schedules(tenant)
    if is_owner_tenant:
        descriptions += schedules.describe_suspended_in_other_tenants(tenant)
    text = "\n".join(f"{schedule_id}. {description}" for schedule_id, description in descriptions)
    buttons = [
        (f"Cancel {schedule_id}", f"/schedules cancel {schedule_id}")
        for schedule_id, _ in descriptions[:MAX_BUTTON_COUNT]
    ]
    return CommandResult(text or "Nothing is scheduled. Try “remind me tomorrow at 9 to water the plants”.", buttons)


def handle_done(ctx: CommandContext) -> CommandResult:
    reminder_id = parse_integer(ctx.argument, "/done 1")
    text, source = ctx.deps.agents.schedules.mark_done(ctx.chat.tenant, reminder_id, _get_group_speaker(ctx))
    return CommandResult(text, sources=[source])


def handle_snooze(ctx: CommandContext) -> CommandResult:
    id_text, _, time_expression = ctx.argument.partition(" ")
    reminder_id = parse_integer(id_text, "/snooze 1 in 20 minutes")
    text, source = ctx.deps.agents.schedules.snooze_reminder(
        ctx.chat.tenant, reminder_id, time_expression or DEFAULT_SNOOZE_TIME, _get_group_speaker(ctx)
    )
    return CommandResult(text, sources=[source])


def _get_group_speaker(ctx: CommandContext) -> str:
    """Return the sender's name in a group, or "" in a private chat."""
    return " ".join(ctx.item.inbound.speaker.split()) if ctx.chat.is_group else ""
