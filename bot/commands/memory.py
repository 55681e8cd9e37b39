"""Commands that show, search, edit and export a tenant's long-term memory."""

import asyncio

from agents.context.retrieval import format_memory_line
from bot.commands.context import CommandContext, CommandResult, parse_integer
from memory.export import build_export_files
from memory.line_ids import MemoryLine, MemoryLineRegistry
from memory.repositories.provenance import ANY_MESSAGE, RowRef
from memory.wiki import DUPLICATE_NOTE_KEPT_MESSAGE, PAGE_LISTING_PREFIX, PINNED_PAGES, PINS_PAGE, normalize_page_name
from runtime.errors import UserError

MAX_RECALL_RESULTS = 5
MAX_WIKI_RESULTS = 2
WIKI_EXCERPT_CHARS = 300


def handle_pin(ctx: CommandContext) -> CommandResult:
    """Pin the argument or, if there is none, the message that the command replies to."""
    source = next(iter(ctx.reply_targets), None)
    source_text = source.text if source else ""
    text = ctx.argument or source_text
    if not text:
        raise UserError("Say what to pin, as in /pin I am allergic to nuts, or send /pin as a reply to a message.")
    source_id = source.id if source else 0
    note = ctx.deps.context.system_prompts.add_note(ctx.conversation, PINS_PAGE, text, source_id)
    return CommandResult(f"Pinned:\n{note.line}", [("Undo", f"/unnote {note.id}")], sources=[RowRef("notes", note.id)])


def handle_unnote(ctx: CommandContext) -> str:
    note_id = parse_integer(ctx.argument, "use the Undo button")
    note = ctx.deps.memory.wiki.get_note(ctx.chat.tenant, note_id)
    if note is None:
        raise UserError("That note is already gone.")
    ctx.deps.memory.wiki.undo_note(note)
    return DUPLICATE_NOTE_KEPT_MESSAGE if note.is_duplicate else "The note is removed."


def handle_unlearn(ctx: CommandContext) -> str:
    notice_id = parse_integer(ctx.argument, "use the Undo button")
    if not (notice_id and ctx.deps.memory.profiles.undo_notice(ctx.chat.tenant, notice_id)):
        raise UserError("That has been undone or changed already: /memory shows what I know.")
    return "Undone. I will not learn that again."


def handle_memory(ctx: CommandContext) -> CommandResult | str:
    """List the profile and the pinned notes, remove or restore one of their lines, or show a wiki page."""
    memory = ctx.deps.memory
    registry = MemoryLineRegistry(ctx.deps.store, memory.profiles, memory.wiki, ctx.chat.tenant)
    match ctx.argument.split():
        case []:
            return _format_overview(ctx, registry.list_lines(ctx.agent))
        case ["remove", id_text]:
            return _remove_line(registry, ctx.agent, parse_integer(id_text, "/memory remove 1"))
        case ["restore", id_text]:
            return _restore_line(registry, parse_integer(id_text, "use the Undo button"))
    page_text = memory.wiki.read_page(ctx.agent, ctx.chat.tenant, normalize_page_name(ctx.argument))
    return page_text or "There is no such page: /memory lists them."


def _remove_line(registry: MemoryLineRegistry, agent: str, line_id: int) -> CommandResult:
    line = registry.remove_line(agent, line_id)
    if line is None:
        raise UserError(f"There is no line {line_id}: /memory lists them.")
    return CommandResult(f"Removed: {line.text.removeprefix('- ')}", [("Undo", f"/memory restore {line_id}")])


def _restore_line(registry: MemoryLineRegistry, line_id: int) -> str:
    text = registry.restore_line(line_id)
    if text is None:
        raise UserError("That has been undone or changed already: /memory shows what I know.")
    return f"Restored: {text.removeprefix('- ')}"


def _format_overview(ctx: CommandContext, memory_lines: list[MemoryLine]) -> str:
    profile_lines = [line for line in memory_lines if not line.page]
    pinned_notes = [line for line in memory_lines if line.page]
    deps = ctx.deps
    tenant = ctx.chat.tenant
    system_prompts = deps.context.system_prompts
    persona = deps.context.personas.get(ctx.agent)
    lines = []
    if profile_lines:
        lines.append("What I know about you:")
        lines += [f"{line.id}. {line.text.removeprefix('- ')}" for line in profile_lines]
        if not persona.profile:
            lines.append(f"{persona.name} is set not to see these.")
        elif len(system_prompts.render_profile(persona, tenant).splitlines()) < len(profile_lines):
            lines.append("These are more than I can keep in mind; I see only the last.")
        lines.append("")
    if pinned_notes:
        lines.append(f"What {persona.name} always keeps in mind:")
        lines += [f"{note.id}. {note.page}: {note.text.removeprefix('- ')}" for note in pinned_notes]
        prompt_lines = system_prompts.render_pinned_notes(persona.name, tenant).splitlines()
        if sum(not line.startswith(PAGE_LISTING_PREFIX) for line in prompt_lines) < len(pinned_notes):
            lines.append("These are more than I can always keep in mind; the last are only searched.")
        lines.append("")
    if profile_lines or pinned_notes:
        lines.append("/memory remove and a number removes one.")
    else:
        lines.append("I know nothing lasting about you yet: tell me, or try /pin.")
    other_pages = [page for page in deps.memory.wiki.list_pages(persona.name, tenant) if page not in PINNED_PAGES]
    if other_pages:
        lines.append(f"Pages of notes, shown by /memory and a name: {', '.join(other_pages)}.")
    if profile_lines or pinned_notes or other_pages:
        profile_path = ctx.get_display_path(deps.home.get_profile_path(tenant))
        wiki_directory = ctx.get_display_path(deps.home.get_wiki_directory(persona.name, tenant))
        lines.append(f"You can edit them in {profile_path} and {wiki_directory}.")
    return "\n".join(lines)


async def handle_recall(ctx: CommandContext) -> str:
    query = ctx.argument
    if not query:
        raise UserError("Say what to look for, as in /recall the dentist's address.")
    deps = ctx.deps
    results = await deps.memory.recall.search_top_messages(ctx.chat.tenant, query, MAX_RECALL_RESULTS)
    wiki_directory = deps.home.get_wiki_directory(ctx.agent, ctx.chat.tenant)
    excerpts = await deps.knowledge.document_store.search_excerpts(
        [wiki_directory], query, MAX_WIKI_RESULTS, WIKI_EXCERPT_CHARS, relevant_only=True
    )
    lines = [format_memory_line(result, ctx.timezone) for result in results]
    lines += [f"[{excerpt.filename}] {excerpt.text}" for excerpt in excerpts]
    return "\n\n".join(lines) or "I found nothing about that."


async def handle_export(ctx: CommandContext) -> CommandResult:
    requested_format = ctx.argument.lower()
    if requested_format not in ("", "md", "markdown", "json"):
        raise UserError("Say /export for Markdown, or /export json.")
    store = ctx.deps.store
    files = await build_export_files(
        store, ctx.chat.tenant, ctx.timezone, "json" if requested_format == "json" else "md"
    )
    for filename, text in files[:-1]:
        store.outbox.add(ctx.chat.id, text, filename=filename, sources=[ANY_MESSAGE])
        await asyncio.sleep(0.001)  # Other chats run between the files.
    filename, text = files[-1]
    return CommandResult(text, filename=filename)
