"""/knowledge, which manages the files that an agent can search, and /unwrite, which reverts an agent's edits."""

from pathlib import Path

from agents.files.catalog import CatalogFile
from agents.files.trash import RETENTION_SECONDS
from bot.commands.context import MAX_INTEGER_DIGITS, CommandContext, CommandResult, parse_integer
from knowledge.documents.repository import Document
from runtime.errors import UserError

MAX_LISTED_SHARED_FILES = 30


async def handle_knowledge(ctx: CommandContext) -> CommandResult:
    agents = ctx.deps.agents
    tenant = ctx.chat.tenant
    subcommand, _, selector = ctx.argument.partition(" ")
    match subcommand:
        case "":
            return CommandResult(await _build_listing(ctx))
        case "remove":
            file_id = await _resolve_file_id(ctx, selector.strip())
            name = await agents.file_trash.remove_file(ctx.agent, tenant, file_id)
            text = f"{name} is removed, and will be deleted for good in {RETENTION_SECONDS // 3600} hours."
            return CommandResult(f"{text} /forget erases at once.", [("Undo", f"/knowledge restore {file_id}")])
        case "restore":
            file_id = parse_integer(selector.strip(), "use the Undo button")
            return CommandResult(f"{await agents.file_trash.restore_file(ctx.agent, tenant, file_id)} is back.")
        case "share":
            ctx.require_owner()
            file_id = await _resolve_file_id(ctx, selector.strip())
            name = await agents.file_sharing.share_file(ctx.agent, tenant, file_id)
            text = f"{name} is now shared with everyone who talks to {ctx.agent}."
            return CommandResult(text, [("Undo", f"/knowledge unshare {file_id}")])
        case "unshare":
            ctx.require_owner()
            file_id = parse_integer(selector.strip(), "/knowledge lists the files that were shared from here")
            name = await agents.file_sharing.unshare_file(ctx.agent, tenant, file_id)
            return CommandResult(f"{name} is no longer shared. Whoever has read it keeps that in their conversations.")
    raise UserError("Say /knowledge, or /knowledge remove, share or unshare with a file's number.")


async def handle_unwrite(ctx: CommandContext) -> str:
    notice_id = parse_integer(ctx.argument, "use the Undo button")
    return await ctx.deps.agents.file_editor.undo_notice(ctx.chat, notice_id)


async def _resolve_file_id(ctx: CommandContext, selector: str) -> int:
    """Return the id that `selector` gives as a number or as a file name. A number is never matched against names."""
    if selector.isascii() and selector.isdecimal() and len(selector) <= MAX_INTEGER_DIGITS:
        return int(selector)
    # A command is replayed after a crash, when it may already have moved the file with that name.
    db = ctx.deps.store.db
    state_key = f"last file selection {ctx.chat.id}"
    item_id, selected_file_id = db.get_state(state_key, [0, 0])
    if item_id == ctx.item.id:
        return int(selected_file_id)
    files_by_id = await ctx.deps.agents.file_catalog.get_tenant_files_by_id(ctx.agent, ctx.chat.tenant)
    for file_id, file in files_by_id.items():
        if file.name == selector:
            db.set_state(state_key, [ctx.item.id, file_id])
            return file_id
    raise UserError("There is no such file among those sent here: /knowledge lists them.")


async def _build_listing(ctx: CommandContext) -> str:
    """Return a listing of the tenant's files and the shared files, with the progress of any pending scans."""
    files_by_id = await ctx.deps.agents.file_catalog.get_tenant_files_by_id(ctx.agent, ctx.chat.tenant)
    shared_directory = ctx.deps.home.get_knowledge_directory(ctx.agent)
    document_store = ctx.deps.knowledge.document_store
    tenant_directories = ctx.deps.home.list_file_directories(ctx.chat.tenant)
    shared_documents = document_store.list_documents(shared_directory)
    tenant_documents = [
        document for directory in tenant_directories for document in document_store.list_documents(directory)
    ]
    omissions_by_path = {
        document.path: document_store.describe_omissions(document)
        for document in (*tenant_documents, *shared_documents)
    }
    lines = _format_tenant_files(files_by_id, omissions_by_path)
    lines += _format_shared_files(shared_documents, omissions_by_path)
    if shares := ctx.deps.agents.file_sharing.list_shares(ctx.chat.tenant):
        lines.append("\nShared from here:")
        lines += [f"{share.file_id}. {share.shared_name} (with {share.agent})" for share in shares]
        lines.append("/knowledge unshare, with a number, takes one back.")
    processed_count, total_count = document_store.get_scan_progress([shared_directory, *tenant_directories])
    if processed_count < total_count:
        status_message = ctx.deps.background.scan_transcriber.get_status_message()
        lines.append(f"\nScanned pages and pictures: {processed_count:,} of {total_count:,} are read. {status_message}")
    return "\n".join(lines)


def _format_tenant_files(files_by_id: dict[int, CatalogFile], omissions_by_path: dict[Path, str]) -> list[str]:
    if not files_by_id:
        return ["No files were sent here."]
    lines = ["Sent here:"]
    for file_id, file in files_by_id.items():
        annotation = "written by an agent" if file.kind == "written" else omissions_by_path.get(file.path)
        lines.append(f"{file_id}. {_annotate_name(file.name, annotation)}")
    lines.append("/knowledge remove or /knowledge share, with a number, acts on one.")
    return lines


def _format_shared_files(documents: list[Document], omissions_by_path: dict[Path, str]) -> list[str]:
    """Return lines that count `documents` and list some of them, starting with the incompletely indexed ones."""
    plural_suffix = "" if len(documents) == 1 else "s"
    lines = [f"\nThe shared folder holds {len(documents):,} file{plural_suffix}."]
    sorted_documents = sorted(documents, key=lambda document: not omissions_by_path[document.path])
    for document in sorted_documents[:MAX_LISTED_SHARED_FILES]:
        lines.append(f"• {_annotate_name(document.name, omissions_by_path[document.path])}")
    if len(documents) > MAX_LISTED_SHARED_FILES:
        lines.append("…")
    return lines


def _annotate_name(name: str, annotation: str | None) -> str:
    return f"{name} ({annotation})" if annotation else name
