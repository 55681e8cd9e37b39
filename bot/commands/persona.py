"""/persona, which shows an agent's persona and lets the owner edit it or add an agent."""

import re

from bot.commands.context import CommandContext, CommandResult, parse_integer
from runtime.errors import ActionableError, StorageError, UserError

USAGE_MESSAGE = (
    "/persona append and a sentence adds to it.\n"
    "/persona set and a text replaces it.\n"
    "/persona undo takes the last change back, and again the one before.\n"
    "/persona add chef plans meals makes a new agent."
)
FRONT_MATTER_PATTERN = re.compile(r"---\n.*?\n---\n", re.DOTALL)
# A phone's keyboard autocorrects the front matter delimiter "---" to dashes.
AUTOCORRECTED_DELIMITER_PATTERN = re.compile(r"^[—–][-–]?$", re.MULTILINE)


def handle_persona(ctx: CommandContext) -> CommandResult:
    personas = ctx.deps.context.personas
    first_word, remainder, *_ = [*ctx.argument.split(maxsplit=1), "", ""]
    subcommand = first_word.lower()
    if not remainder and subcommand not in ("set", "append", "undo", "add"):
        return _show_persona(ctx, personas.get_canonical_name(first_word or ctx.agent))
    ctx.require_owner()
    match subcommand, remainder.split(maxsplit=1):
        case "add", [name, *description]:
            agent = name.lower()
            personas.add(agent, " ".join(description))
            text = f"There is now an agent called {agent}. While you talk to it, /persona set says who it is."
            return CommandResult(text, [(f"Talk to {agent}", f"/agent {agent}")])
        case "set", [_, *_]:
            return _update_persona(ctx, ctx.agent, _build_replacement_text(ctx, remainder))
        case "append", [_, *_]:
            persona_text = personas.read_text(ctx.agent)
            if not persona_text.endswith(f"\n{remainder}"):
                persona_text += f"\n{remainder}"
            return _update_persona(ctx, ctx.agent, persona_text)
        case "undo", []:
            return _restore_persona(ctx, ctx.agent, personas.find_undo_version(ctx.agent))
        case "undo", [name, version_text]:  # The Undo button sends this form.
            agent = personas.get_canonical_name(name)
            version = parse_integer(version_text, "/persona undo")
            return _restore_persona(ctx, agent, version)
    raise UserError(f"Nothing was changed. /persona shows the persona.\n{USAGE_MESSAGE}")


def _show_persona(ctx: CommandContext, agent: str) -> CommandResult:
    ctx.agent_access.require_allowed(agent)
    parts = [f"This is {agent}:", ctx.deps.context.personas.read_text(agent)]
    if ctx.item.inbound.is_from_owner:
        parts.append(USAGE_MESSAGE if agent == ctx.agent else f"To change it, first send /agent {agent}.")
    return CommandResult("\n\n".join(filter(None, parts)))


def _build_replacement_text(ctx: CommandContext, text: str) -> str:
    """Return the persona text for "/persona set". The current front matter is retained unless `text` has its own."""
    if AUTOCORRECTED_DELIMITER_PATTERN.match(text):
        text = AUTOCORRECTED_DELIMITER_PATTERN.sub("---", text, count=2)
    if text.startswith("---"):
        return text
    front_matter = FRONT_MATTER_PATTERN.match(ctx.deps.context.personas.read_text(ctx.agent))
    return f"{front_matter[0]}{text}" if front_matter else text


def _restore_persona(ctx: CommandContext, agent: str, version: int) -> CommandResult:
    persona_text = ctx.deps.context.personas.read_previous_text(agent, version)
    return _update_persona(ctx, agent, persona_text, restored_version=version)


def _update_persona(ctx: CommandContext, agent: str, persona_text: str, restored_version: int = 0) -> CommandResult:
    """Save `persona_text`. Raise UserError if it is invalid or too long, and StorageError if it cannot be written."""
    deps = ctx.deps
    personas = deps.context.personas
    if persona_text == personas.read_text(agent):
        return CommandResult(f"{agent}'s persona already reads so.")
    try:
        persona = personas.parse_text(agent, persona_text)
        conversation = deps.store.conversations.get_or_create_active(ctx.chat.id, ctx.chat.tenant, agent)
        deps.context.system_prompts.check_persona_fits(conversation, persona)
        version = personas.update_text(agent, persona_text, restored_version)
    except ActionableError as error:
        raise UserError(f"Nothing was changed. {error}") from error
    except OSError as error:
        raise StorageError(f"Nothing was changed: {agent}'s directory cannot be written ({error.strerror}).") from error
    text = f"From its next answer on, for everyone, {agent} is:\n\n{persona_text}"
    return CommandResult(text, [("Undo", f"/persona undo {agent} {version}")])
