"""The text that /forget shows before a confirmation: what an erasure includes, and what it cannot reach."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from bot.commands.context import CommandContext
from bot.commands.deps import CommandDeps
from memory.erasure.plan import ErasurePlan
from memory.erasure.query_matcher import QueryMatcher
from memory.home import is_rendition
from memory.repositories.messages import MessageRole
from memory.repositories.provenance import RowRef
from memory.repositories.schedules import get_schedule_texts
from memory.store import Store

MAX_PREVIEW_ITEMS = 5
MAX_SAMPLED_MESSAGES = 200  # The preview's items are selected from this many messages.
MAX_SAMPLED_CHUNKS = 20
EXCERPT_CHARS = 600
MAX_QUOTE_CHARS = 80
MAX_QUOTE_INPUT_CHARS = 400


@dataclass(frozen=True)
class PreviewSection:
    """The distinct texts of one category of erased data. `texts` may be only a sample of `total_count` texts."""

    texts: list[str]
    total_count: int


def format_erasure_preview(deps: CommandDeps, plan: ErasurePlan, *, include_messages: bool) -> list[str]:
    """Return lines that show the first few items of each category in `plan`.

    Without `include_messages`, the erased user messages are omitted, and only the data derived from them is shown.
    """
    lines = []
    for heading, section in _build_sections(deps, plan, include_messages=include_messages).items():
        if texts := section.texts[:MAX_PREVIEW_ITEMS]:
            lines += [f"\n{heading}:", *(f"• {format_quote(text)}" for text in texts)]
            if section.total_count > len(texts):
                lines.append(f"• and {section.total_count - len(texts):,} more")
    if not include_messages:
        return ["These go with it.", *lines] if lines else []
    if not lines and (plan.row_ids.get("messages") or plan.redacted_message_ids or plan.quoting_message_ids):
        return ["\nIt is only in quotations or the results of tools."]
    return lines


async def format_search_limitations(ctx: CommandContext, query: str) -> list[str]:
    """Return lines that warn of the shared files and untranscribed images in which `query` is not erased."""
    return [*await _format_shared_file_warning(ctx, query), *_format_pending_image_warning(ctx)]


def format_quote(text: str) -> str:
    """Return `text` on one line in quotation marks, truncated to MAX_QUOTE_CHARS."""
    line = " ".join(text[:MAX_QUOTE_INPUT_CHARS].split())
    ellipsis = "…" if len(line) > MAX_QUOTE_CHARS else ""
    return f"“{line[:MAX_QUOTE_CHARS]}{ellipsis}”"


def _build_sections(deps: CommandDeps, plan: ErasurePlan, *, include_messages: bool) -> dict[str, PreviewSection]:
    """Return the sections of the preview by heading."""
    store = deps.store
    tenant = plan.tenant
    message_ids = plan.row_ids.get("messages", []) if include_messages else []
    note_lines: list[str] = []
    written_file_lines: list[str] = []
    for relative_path, lines in plan.wiki_lines.items():
        if relative_path.split("/")[2:3] == ["written"]:  # The third path component is the kind of directory.
            written_file_lines += lines
        else:
            note_lines += lines
    note_lines += plan.revoked_notes
    paths = [deps.home.root / relative_path for relative_path in plan.file_paths]
    parsed_paths = [deps.home.parse_file_path(path) for path in paths if not is_rendition(path)]
    schedule_texts = get_schedule_texts(store, tenant)
    return {
        "Messages, with their answers": _build_message_section(store, tenant, message_ids, "user"),
        "Answers that repeat it": _build_message_section(store, tenant, plan.redacted_message_ids, "assistant"),
        "Pins, notes and what I know about you": _build_section(line.removeprefix("- ") for line in note_lines),
        "Lines in files that an agent wrote": _build_section(written_file_lines),
        "Files": _build_section(file_name for _, _, file_name in parsed_paths),
        "Schedules": _build_section(
            schedule_texts[RowRef("schedules", schedule_id)] for schedule_id in plan.row_ids.get("schedules", ())
        ),
        "Checkpoints": _build_section(
            f"{checkpoint.id} {checkpoint.label}"
            for checkpoint in deps.memory.checkpoints.list_for_tenant(tenant)
            if checkpoint.id in plan.checkpoint_ids
        ),
        "From summaries": _build_section(
            sentence for sentences in plan.summary_sentences.values() for sentence in sentences
        ),
    }


def _build_section(texts: Iterable[str]) -> PreviewSection:
    distinct_texts = list(dict.fromkeys(filter(None, texts)))
    return PreviewSection(distinct_texts, len(distinct_texts))


def _build_message_section(store: Store, tenant: str, message_ids: Sequence[int], role: MessageRole) -> PreviewSection:
    sample = store.messages.get_many(tenant, message_ids[:MAX_SAMPLED_MESSAGES])
    section = _build_section(
        message.text or message.context_text
        for message in sample
        if message.role == role and not message.metadata.is_generated
    )
    if len(message_ids) <= MAX_SAMPLED_MESSAGES:
        return section
    return PreviewSection(section.texts, store.messages.count_distinct(message_ids, role))


async def _format_shared_file_warning(ctx: CommandContext, query: str) -> list[str]:
    """Return lines that name the shared files that match `query`.

    Those files are not erased, so without a warning the agent would appear to remember erased data.
    """
    document_store = ctx.deps.knowledge.document_store
    directory = ctx.deps.home.get_knowledge_directory(ctx.agent)
    # Each candidate is a file name and a text, which is either that name or an excerpt of the file.
    candidates = [(file_name, file_name) for file_name in document_store.list_document_names(directory)]
    excerpts = await document_store.search_excerpts([directory], query, MAX_SAMPLED_CHUNKS, EXCERPT_CHARS)
    candidates += [(excerpt.filename, excerpt.text) for excerpt in excerpts]
    matcher = QueryMatcher(query)
    file_names = list(dict.fromkeys(file_name for file_name, text in candidates if matcher.matches_text(text)))
    if not file_names:
        return []
    heading = "The shared folder has it, and I can read it there until you delete it:"
    return ["", heading, *(f"• {file_name}" for file_name in file_names[:MAX_PREVIEW_ITEMS])]


def _format_pending_image_warning(ctx: CommandContext) -> list[str]:
    """Return lines that count the tenant's images and scanned pages that have no searchable text yet."""
    deps = ctx.deps
    tenant = ctx.chat.tenant
    image_paths = {
        image.relative_path
        for image in deps.store.descriptions.list_undescribed()
        if image.tenant == tenant and not image.is_scanned_page
    }
    directories = deps.home.list_file_directories(tenant)
    processed_page_count, total_page_count = deps.knowledge.document_store.get_scan_progress(directories)
    pending_count = len(image_paths) + total_page_count - processed_page_count
    if not pending_count:
        return []
    warning = (
        f"I could not look into photos and scanned pages that are not read yet ({pending_count}): "
        "reply to one with /forget exchange."
    )
    return ["", warning]
