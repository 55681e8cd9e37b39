"""/people, with which the owner manages the users who may talk to the agents."""

from bot.commands.context import CommandContext, CommandResult, parse_integer
from runtime.errors import UserError


def handle_people(ctx: CommandContext) -> CommandResult:
    ctx.require_owner()
    if ctx.chat.is_group:
        raise UserError("Ask me that in a private chat.")
    users = ctx.deps.memory.users
    match ctx.argument.split():
        case []:
            lines = []
            for user in users.list_users():
                owner_suffix = " (owner)" if user.id == users.owner_id else ""
                lines.append(f"{user.id} {user.name}".strip() + owner_suffix)
            lines.append("/people invite gives a code; /people admit or /people remove takes an id.")
            return CommandResult("\n".join(lines))
        case ["invite"]:
            invitation_code = users.create_invitation()
            return CommandResult(f"Whoever sends {invitation_code} to the bot within an hour is admitted, once.")
        case ["admit", id_text, *name_words]:
            name = " ".join(name_words)
            users.add(parse_integer(id_text, "/people admit 12345"), name)
            return CommandResult(f"{name or id_text} is admitted.")
        case ["remove", id_text]:
            _remove_user(ctx, parse_integer(id_text, "/people remove 12345"))
            return CommandResult(f"{id_text} is removed, and their schedules are cancelled.")
    raise UserError("Say /people, /people invite, /people admit ID or /people remove ID.")


def _remove_user(ctx: CommandContext, user_id: int) -> None:
    """Revoke a user's access and cancel their work, but retain their messages.

    In contrast, revoking access in the settings only suspends the work.
    """
    deps = ctx.deps
    tenant = deps.memory.users.get_user_tenant(user_id) or ""
    deps.memory.users.delete(user_id)
    deps.agents.schedules.cancel_user_schedules(user_id)
    deps.get_dispatcher().cancel_unauthorized_work(tenant)
