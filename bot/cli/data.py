"""Subcommands that add, search, export and back up the data and the agents of a home directory."""

import asyncio
import json
import re
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Literal, TextIO

import click

from bot.cli.common import agent_option, call_host, display_progress, initialize_process
from bot.control.locks import acquire_host_lock, prepare_home
from bot.env_file import find_home
from memory.home import Home, read_text_lenient
from runtime.errors import ConfigurationError, UserError
from runtime.serialization import serialize_record


def _require_existing_path(path: Path) -> Path:
    """Return `path` as an absolute path, or raise UserError if it does not exist."""
    if not path.exists():
        raise UserError(f"There is no {path}: check the path.")
    return path.absolute()


@click.command("ingest")
@agent_option
@click.argument("paths", nargs=-1, required=True, type=Path)
def ingest_files(agent: str | None, paths: tuple[Path, ...]) -> None:
    """Add files or folders to an agent's knowledge."""
    from knowledge.documents.ingest import stage_files

    source_paths = [_require_existing_path(path) for path in paths]
    home = Home(find_home())
    prepare_home(home.root)
    with (
        display_progress() as on_progress,
        stage_files(source_paths, home.staging_directory, partial(on_progress, "Copying")) as (files, staging_errors),
    ):
        report = call_host("ingest", agent=agent, files=[serialize_record(file) for file in files])
    # The report is a serialized `IngestReport`, whose warnings and errors have the keys "gaps" and "problems".
    errors = [*map(serialize_record, staging_errors), *report["problems"]]
    for issue in report["gaps"] + errors:
        click.echo(f"{issue['name']}: {issue['cause']}", err=True)
    summary = "{added:,} added, {updated:,} updated, {unchanged:,} unchanged; {passages:,} passage".format(**report)
    click.echo(summary + ("." if report["passages"] == 1 else "s."))
    sys.exit(1 if errors else 0)


@click.command("import")
@agent_option
@click.argument("path", type=Path)
def import_history(agent: str | None, path: Path) -> None:
    """Bring history from ChatGPT, Claude, Telegram, OpenClaw, Hermes Agent or nanobot."""
    from bot.channels.terminal.renderer import strip_control_characters
    from bot.cli.history_import import send_history
    from bot.control.client import ControlClient

    async def import_and_index(source_path: Path) -> None:
        async with ControlClient(initialize_process()) as client:
            with display_progress() as on_progress:
                report = await send_history(client.call_operation, source_path, agent, on_progress)
            click.echo(strip_control_characters(report.render_text()))
            with display_progress() as on_progress:
                for agent_name in report.counts_by_agent:
                    await client.call_operation("index_messages", on_progress=on_progress, agent=agent_name)

    asyncio.run(import_and_index(_require_existing_path(path)))


@click.command("search")
@agent_option
@click.option("--knowledge", "in_knowledge", is_flag=True, help="Search the agent's documents instead.")
@click.option("--limit", type=click.IntRange(1, 1000), default=10, show_default=True, help="Hits a query.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON array a query.")
@click.argument("query", nargs=-1, required=True)
def search_memory(agent: str | None, in_knowledge: bool, limit: int, as_json: bool, query: tuple[str, ...]) -> None:
    """Search the owner's memory. A QUERY of - reads a query a line."""
    from bot.channels.terminal.stdin_reader import start_stdin_reader
    from bot.control.client import ControlClient

    async def run_query(client: ControlClient, query_text: str) -> None:
        with display_progress() as on_progress:
            hits = await client.call_operation(
                "search", on_progress=on_progress, agent=agent, in_knowledge=in_knowledge, limit=limit, query=query_text
            )
        click.echo(json.dumps(hits, ensure_ascii=False) if as_json else _format_hits(hits))

    async def run_queries() -> None:
        async with ControlClient(initialize_process()) as client:
            if query != ("-",):
                await run_query(client, " ".join(query))
                return
            line_queue = start_stdin_reader()
            while (line := await line_queue.get()) is not None:
                await run_query(client, line)

    asyncio.run(run_queries())


def _format_hits(hits: Iterable[dict[str, Any]]) -> str:
    from bot.channels.terminal.renderer import strip_control_characters

    text = "\n".join(f"[{hit['about']}]\n{hit['text']}\n" for hit in hits)
    return strip_control_characters(text) or "Nothing was found."


@click.command("export")
@click.option("--agent", metavar="NAME", help="Only this agent's conversations.")
@click.option("--format", "output_format", type=click.Choice(["md", "json"]), default="md", show_default=True)
@click.option("--output", "-o", type=click.File("w", "utf-8"), default="-", help="A file instead of standard output.")
def export_conversations(agent: str | None, output_format: Literal["md", "json"], output: TextIO) -> None:
    """Write out the owner's conversations."""
    from bot.control.store_access import open_store_for_reading
    from memory.export import stream_export
    from memory.repositories.chats import OWNER_TENANT

    settings = initialize_process()
    database_path = Home(settings.home).database_path
    if not database_path.exists():
        raise ConfigurationError(f"{settings.home} holds nothing to export: check PINYON_HOME.")
    store = open_store_for_reading(settings.home)
    conversations = store.conversations.list_for_tenant(OWNER_TENANT)
    agents_by_lowercase_name = {conversation.agent.lower(): conversation.agent for conversation in conversations}
    if agent:
        if agent.lower() not in agents_by_lowercase_name:
            raise UserError(f"You have no conversation with {agent}: check the name, or leave --agent out.")
        agent = agents_by_lowercase_name[agent.lower()]
    timezone = store.timezones.get(OWNER_TENANT, settings.timezone)
    output.writelines(stream_export(store, OWNER_TENANT, timezone, output_format, agent))
    store.close()


@click.command("backup")
@click.argument("target", default=".")
def create_backup(target: str) -> None:
    """Archive the home into a file or folder, even while it runs."""
    from memory.backups import create_archive

    home = Home(find_home())
    archive_path = Path(target)
    if archive_path.is_dir() or target.endswith("/"):
        output_directory = archive_path
        if output_directory.resolve() == home.root.resolve() and home.backups_directory.is_dir():
            output_directory = home.backups_directory
        archive_path = output_directory / time.strftime("pinyon-%Y-%m-%d-%H%M%S.zip")
    create_archive(home, archive_path)
    click.echo(f"Archived {home.root}. Keep it private: it holds every conversation and the home's .env.", err=True)
    click.echo(archive_path.absolute())


@click.command("restore")
@click.argument("archive", type=Path)
def restore_backup(archive: Path) -> None:
    """Unpack an archive from `pinyon backup` into an empty home."""
    from memory import backups

    archive_path = _require_existing_path(archive)
    home = find_home()
    prepare_home(home)
    host_lock = acquire_host_lock(home)
    if not host_lock:
        raise UserError(
            f"Pinyon is running on {home}: set PINYON_HOME to a new directory, or stop it and move it aside."
        )
    with host_lock:
        backups.restore_archive(archive_path, Home(home))
    click.echo(f"Restored into {home}. The search index is rebuilt at the next start.")


@click.command("add-agent")
@click.argument("name")
@click.argument("description", nargs=-1)
def add_agent(name: str, description: tuple[str, ...]) -> None:
    """Add a persona; a running daemon picks it up."""
    from agents.personas import PersonaRegistry

    settings = initialize_process()
    persona_path = PersonaRegistry(Home(settings.home)).add(name, " ".join(description))
    click.echo(f"Write its prompt in {persona_path}, and talk to it with /agent {persona_path.parent.name}.")


@click.command("rename-agent")
@click.argument("old_name", metavar="OLD")
@click.argument("new_name", metavar="NEW")
def rename_agent(old_name: str, new_name: str) -> None:
    """Rename an agent with all its memory, also after its folder was renamed by hand."""
    from bot.settings import AGENT_TOKEN_PREFIX, load_settings, to_agent_token_key

    old_name, new_name = call_host("rename_agent", old_name=old_name, new_name=new_name)
    click.echo(f"{old_name} is now called {new_name}, and has kept everything.")

    settings = load_settings()
    old_key = to_agent_token_key(old_name)
    new_key = to_agent_token_key(new_name)
    if old_key != new_key and old_key in settings.agent_tokens:
        old_variable = f"{AGENT_TOKEN_PREFIX}{old_key.upper()}"
        new_variable = f"{AGENT_TOKEN_PREFIX}{new_key.upper()}"
        hint = "remove it" if new_key in settings.agent_tokens else f"rename it to {new_variable}"
        click.echo(f"Its own bot is set by {old_variable}: {hint} before Pinyon next starts.")

    home = Home(settings.home)
    for persona_path in map(home.get_persona_path, sorted(home.list_agent_names())):
        with suppress(OSError):
            if re.search(rf"\b{re.escape(old_name)}\b", read_text_lenient(persona_path), re.IGNORECASE):
                click.echo(f"{persona_path} still says “{old_name}”: change that if it means this agent.")


COMMANDS = (
    ingest_files,
    import_history,
    search_memory,
    export_conversations,
    create_backup,
    restore_backup,
    add_agent,
    rename_agent,
)
