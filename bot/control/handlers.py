"""The host's handlers for control requests. All must be idempotent, because clients resend interrupted requests."""

import asyncio
import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from functools import partial

from agents.context.retrieval import format_branch_label
from bot.app import App
from bot.channels.telegram.pairing import create_invitation
from bot.channels.terminal.channel import TerminalChannel
from bot.control.import_handlers import import_agent, import_batch
from bot.control.locks import RANK_NAMES, Rank
from bot.control.mcp_tools import TOOLS_BY_NAME, McpServerTools
from bot.control.protocol import NOTICE_SENTINEL, ControlConnection, ProgressCallback
from bot.control.rename_handler import rename_agent
from bot.control.server import RequestHandler
from knowledge.documents.ingest import StagedFile
from knowledge.vectors.client import VectorStoreError
from memory.recall.indexer import list_message_namespaces
from memory.repositories.chats import OWNER_TENANT
from runtime.errors import ConfigurationError, StorageError
from runtime.serialization import deserialize_record, serialize_record

MAX_RESULT_CHARS = 10_000

type SearchHit = dict[str, object]  # The keys are the documented output of `pinyon search --json`.


def build_handlers(app: App, rank: Rank) -> dict[str, RequestHandler]:
    """Return the handlers of a host of `rank`, by operation name."""
    handlers: dict[str, RequestHandler] = {
        "call_mcp_tool": partial(_call_mcp_tool, app),
        "ingest": partial(_ingest_files, app),
        "get_timezone": partial(_get_timezone, app),
        "import_batch": partial(import_batch, app),
        "import_agent": partial(import_agent, app),
        "index_messages": partial(_index_messages, app),
        "rename_agent": partial(rename_agent, app),
        "search": partial(_run_search, app),
        "pair": partial(_create_pairing_code, app, rank=rank),
        "check_index": partial(_check_index, app),
        "status": partial(_get_status, app, rank=rank),
    }
    model_handlers: dict[str, RequestHandler] = {
        "terminal": TerminalChannel(app).serve_session,
        "check_model": partial(_check_model, app),
    }
    if rank is Rank.COMMAND:
        model_handlers = dict.fromkeys(model_handlers, _wait_for_preemption)
    return handlers | model_handlers


async def wait_until_indexed(app: App, on_progress: ProgressCallback, namespace: str | None = None) -> None:
    """Wait until `namespace`, or every namespace, is fully searchable. If the vector store fails, send a notice."""
    await app.memory.recall.index_pending(partial(on_progress, "Indexing"))
    try:
        await app.knowledge.search_index.wait_until_embedded(namespace, partial(on_progress, "Embedding"))
    except VectorStoreError as error:
        on_progress(f"Searching by words only. {error}", 0, NOTICE_SENTINEL)


async def _wait_for_preemption(connection: ControlConnection, **_: object) -> None:
    """Block a request that needs the model, which a host of the command rank never loads.

    The client has a higher rank, so this host is about to stop, and the client then resends the request.
    """
    await asyncio.Event().wait()


async def _get_status(app: App, connection: ControlConnection, rank: Rank) -> object:
    return {"running": True, "as": RANK_NAMES[rank], "pid": os.getpid(), **app.health.get_status()}


async def _create_pairing_code(app: App, connection: ControlConnection, rank: Rank) -> str:
    if not app.settings.bot_tokens:
        raise ConfigurationError("There is no bot to send a code to: `pinyon run` on a terminal sets one up.")
    instructions = create_invitation(app)
    if rank is not Rank.DAEMON:
        instructions += " The bot receives it only once `pinyon run` is running."
    return instructions


async def _ingest_files(
    app: App, connection: ControlConnection, agent: str | None, files: list[dict[str, str]]
) -> object:
    knowledge_directory = app.home.get_knowledge_directory(app.context.personas.resolve_name_or_default(agent))
    staged_files = [deserialize_record(StagedFile, file) for file in files]
    on_progress = partial(connection.send_progress, "Indexing")
    with _translate_embedding_failure():
        report = await app.knowledge.document_store.ingest_files(knowledge_directory, staged_files, on_progress)
    return serialize_record(report)


async def _get_timezone(app: App, connection: ControlConnection) -> str:
    return str(app.core.get_timezone(OWNER_TENANT))


async def _index_messages(app: App, connection: ControlConnection, agent: str) -> None:
    """Index all pending messages, and wait until the owner's messages with `agent` are embedded."""
    await app.memory.recall.index_pending(partial(connection.send_progress, "Indexing"))
    on_progress = partial(connection.send_progress, "Embedding")
    with _translate_embedding_failure():
        for namespace in list_message_namespaces(OWNER_TENANT, agent):
            await app.knowledge.search_index.wait_until_embedded(namespace, on_progress)


@contextmanager
def _translate_embedding_failure() -> Iterator[None]:
    """Convert VectorStoreError to an error that tells the user that the data was stored nevertheless."""
    try:
        yield
    except VectorStoreError as error:
        raise StorageError(f"It is stored, but can be found only by its words for now. {error}") from error


async def _run_search(
    app: App, connection: ControlConnection, agent: str | None, in_knowledge: bool, limit: int, query: str
) -> list[SearchHit]:
    search = _search_documents if in_knowledge else _search_messages
    return await search(app, connection, app.context.personas.resolve_name_or_default(agent), query, limit)


async def _search_messages(
    app: App, connection: ControlConnection, agent: str, query: str, limit: int
) -> list[SearchHit]:
    for namespace in list_message_namespaces(OWNER_TENANT, agent):
        await wait_until_indexed(app, connection.send_progress, namespace)
    hits: list[SearchHit] = []
    for result in await app.memory.recall.search_messages(OWNER_TENANT, query, agent=agent, limit=limit):
        message = result.message
        local_time = datetime.fromtimestamp(message.created_at, app.core.get_timezone(OWNER_TENANT))
        timestamp = local_time.replace(tzinfo=None).isoformat(" ", "minutes")
        heading = f"#{message.id} {timestamp} {message.speaker or message.role}{format_branch_label(message)}"
        hits.append({"text": result.text, "source": None, "source_id": message.source_id or None, "about": heading})
    return hits


async def _search_documents(
    app: App, connection: ControlConnection, agent: str, query: str, limit: int
) -> list[SearchHit]:
    document_store = app.knowledge.document_store
    knowledge_directory = app.home.get_knowledge_directory(agent)
    namespace = knowledge_directory.relative_to(app.home.agents_directory).as_posix()
    await document_store.sync_directory(knowledge_directory, partial(connection.send_progress, "Indexing"))
    await wait_until_indexed(app, connection.send_progress, namespace)
    hits: list[SearchHit] = []
    for excerpt in await document_store.search_excerpts([knowledge_directory], query, limit, MAX_RESULT_CHARS):
        heading = f"{excerpt.filename} {excerpt.location}".strip()
        hits.append({"text": excerpt.text, "source": excerpt.filename, "source_id": None, "about": heading})
    return hits


async def _call_mcp_tool(app: App, connection: ControlConnection, tool_name: str, arguments: dict[str, object]) -> str:
    tools = McpServerTools(app, partial(wait_until_indexed, app, connection.send_progress))
    return await TOOLS_BY_NAME[tool_name](tools, **arguments)


async def _check_index(app: App, connection: ControlConnection) -> str:
    """Return the status of the search index once the vector worker has responded."""
    try:
        # No namespace has an empty name, so this waits for no chunks.
        await app.knowledge.search_index.wait_until_embedded("")
    except VectorStoreError as error:
        raise StorageError(str(error)) from error
    return app.knowledge.search_index.get_status()


async def _check_model(app: App, connection: ControlConnection) -> object:
    from engine.selftest import run_checks

    return [serialize_record(result) for result in await run_checks(app.model)]
