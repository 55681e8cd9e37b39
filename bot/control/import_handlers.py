"""The host side of `pinyon import`, which stores the records that the client has read.

Both handlers return the name of the target agent and a count per outcome, for `ImportReport`.
"""

from collections import Counter
from functools import partial
from typing import Any

import frontmatter

from agents.extraction.profile_compactor import LOW_WATERMARK_RATIO
from agents.prompts.system import IMPORTED_PERSONA_PROMPT
from agents.prompts.token_budget import TokenBudget
from agents.prompts.tokens import approximate_tokens
from bot.app import App
from bot.control.protocol import ControlConnection
from memory.home import write_text_atomic
from memory.importers.records import ImportedMessage, ImportedSkill
from memory.importers.writer import ImportWriter
from memory.repositories.chats import OWNER_TENANT
from runtime.serialization import deserialize_record

FALLBACK_CONTEXT_WINDOW_TOKENS = 10**6


async def import_agent(
    app: App, connection: ControlConnection, requested_agent: str | None, name: str, description: str, prompt: str
) -> tuple[str, Counter[str]]:
    """Create an agent from an imported persona, under the name `requested_agent` if the user gave one.

    An existing persona is never overwritten. If `prompt` is empty, the target is the requested or the default agent.
    """
    personas = app.context.personas
    if not prompt:
        return personas.resolve_name_or_default(requested_agent), Counter()
    name = requested_agent or name
    if name.casefold() in map(str.casefold, personas.list_names()):
        return personas.get_canonical_name(name), Counter(["present persona"])
    prompt += f"\n\n{IMPORTED_PERSONA_PROMPT}"
    persona = frontmatter.Post(prompt.lstrip("-\n").replace("\0", ""), description=description)
    persona_text = frontmatter.dumps(persona) + "\n"
    persona_path = personas.add(name, description)
    write_text_atomic(persona_path, persona_text)
    return name, Counter(["persona"])


async def import_batch(
    app: App,
    connection: ControlConnection,
    agent: str | None,
    messages: list[dict[str, Any]],
    skills: list[dict[str, Any]],
) -> tuple[str, Counter[str]]:
    """Store the serialized `messages` and `skills` for `agent`, or for the default agent."""
    writer = ImportWriter(
        store=app.store,
        home=app.home,
        summaries=app.memory.summaries,
        profiles=app.memory.profiles,
        agent=app.context.personas.resolve_name_or_default(agent),
        owner_id=app.memory.users.owner_id,
        timezone=app.core.get_timezone(OWNER_TENANT),
        fits_profile_budget=partial(_fits_profile_budget, app),
    )
    counts = writer.write_messages([deserialize_record(ImportedMessage, message) for message in messages])
    for skill in skills:
        counts += writer.write_skill(deserialize_record(ImportedSkill, skill))
    return writer.agent, counts


def _fits_profile_budget(app: App, lines: list[str]) -> bool:
    """Return whether `lines` fit the profile's token budget, with headroom for facts that are extracted later.

    The context window of a model that has never run is unknown. If it is smaller, fact extraction compacts the profile.
    """
    context_windows = (app.context.window_limits.get_model_context_window(), app.settings.context_window)
    context_window = min(filter(None, context_windows), default=FALLBACK_CONTEXT_WINDOW_TOKENS)
    return sum(map(approximate_tokens, lines)) <= LOW_WATERMARK_RATIO * TokenBudget(context_window).profile_tokens
