"""Adds stored messages to the search index, in batches that are short enough to run on the event loop."""

import asyncio
import sqlite3
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import structlog
from semantic_text_splitter import TextSplitter

from knowledge.search.chunk import Chunk
from knowledge.search.index import SearchIndex
from knowledge.search.sentences import split_sentences
from knowledge.sql import relax_durability
from memory.store import Store

MAX_CHUNK_CHARS = 600
MAX_BATCH_CHARS = 12_000
BATCH_DELAY_FACTOR = 2  # The delay after a batch is this multiple of its duration.
MESSAGE_OVERHEAD_CHARS = 60  # The fixed cost of indexing a message, counted against `MAX_BATCH_CHARS`.


class _Cursor(NamedTuple):
    """The next message to index, and the character offset at which to resume in it."""

    message_id: int
    offset: int


def get_message_namespace(tenant: str, agent: str | None) -> str:
    """Return the namespace of the tenant's messages with `agent`, or of its memos if `agent` is None.

    The leading slash prevents a collision with the namespace of a document directory.
    """
    return f"/memos/{tenant}" if agent is None else f"/messages/{tenant}/{agent}"


def get_namespace_agent(role: str, agent: str, described_message_id: int | None) -> str | None:
    """Return the agent in whose namespace a message is indexed, or None for the memo namespace.

    Only an explicit search returns memos, except for image descriptions, which are recalled like messages.
    """
    return agent if role != "memo" or described_message_id else None


def get_sentence_namespace(tenant: str, agent: str) -> str:
    return f"/sentences/{tenant}/{agent}"


def list_message_namespaces(tenant: str, agent: str | None) -> list[str]:
    """Return every namespace that indexes the tenant's messages with `agent`, or its memos if `agent` is None."""
    namespaces = [get_message_namespace(tenant, agent)]
    if agent:
        namespaces.append(get_sentence_namespace(tenant, agent))
    return namespaces


class MessageIndexer:
    """Indexes messages in id order. The cursor is committed with each batch, so indexing resumes after a crash."""

    CURSOR_KEY = "recall_position"

    def __init__(self, store: Store, search_index: SearchIndex) -> None:
        self._db = store.db
        self._search_index = search_index
        self._splitter = TextSplitter(MAX_CHUNK_CHARS)

    async def index_pending(self, on_progress: Callable[[int, int], None] | None = None) -> None:
        """Index all pending messages. After each batch, `on_progress` receives the indexed and total counts."""
        first_message_id = self._load_cursor().message_id
        while self.index_next_batch():
            if on_progress:
                indexed_count = self._load_cursor().message_id - first_message_id
                total_count = self._get_max_message_id() + 1 - first_message_id
                on_progress(indexed_count, total_count)
            await asyncio.sleep(0.001)

    def index_next_batch(self) -> bool:
        """Index one batch, and return whether any message was pending."""
        cursor = self._load_cursor()
        if cursor.message_id > self._get_max_message_id():
            return False
        with relax_durability(self._db.connection), self._db.begin_transaction():
            remaining_chars = MAX_BATCH_CHARS
            while remaining_chars > 0 and cursor.message_id <= self._get_max_message_id():
                cursor, char_count = self._index_next_message(cursor)
                remaining_chars -= char_count + MESSAGE_OVERHEAD_CHARS
            self._db.set_state(self.CURSOR_KEY, list(cursor))
        return True

    def _index_next_message(self, cursor: _Cursor) -> tuple[_Cursor, int]:
        """Index up to `MAX_BATCH_CHARS` of one message. Return the next cursor and the number of characters read."""
        sql = "SELECT id, audience, agent, role, speaker, text, searchable, details FROM messages WHERE id >= ? LIMIT 1"
        row = self._db.execute(sql, cursor.message_id).fetchall()[0]
        start = cursor.offset if row["id"] == cursor.message_id else 0
        text = row["text"][start : start + MAX_BATCH_CHARS] if self._should_index(row) else ""
        chunks_with_offsets = self._splitter.chunk_indices(text)
        if len(text) < MAX_BATCH_CHARS:
            next_cursor = _Cursor(row["id"] + 1, 0)
        elif len(chunks_with_offsets) > 1:  # The last chunk may be truncated, so the next batch starts with it.
            last_chunk_offset, _ = chunks_with_offsets.pop()
            next_cursor = _Cursor(row["id"], start + last_chunk_offset)
        else:
            next_cursor = _Cursor(row["id"], start + len(text))
        if chunks_with_offsets:
            self._append_chunks(row, [chunk_text for _, chunk_text in chunks_with_offsets])
        return next_cursor, len(text)

    def _should_index(self, row: sqlite3.Row) -> bool:
        return bool(row["searchable"])

    def _append_chunks(self, row: sqlite3.Row, chunk_texts: list[str]) -> None:
        agent = get_namespace_agent(row["role"], row["agent"], row["details"].get("describes"))
        chunks = [Chunk(text, row["speaker"]) for text in chunk_texts]
        self._search_index.append_chunks(get_message_namespace(row["audience"], agent), str(row["id"]), chunks)

    def _load_cursor(self) -> _Cursor:
        return _Cursor(*self._db.get_state(self.CURSOR_KEY, (1, 0)))

    def _get_max_message_id(self) -> int:
        return self._db.fetch_value("SELECT max(id) FROM messages") or 0


class SentenceIndexer(MessageIndexer):
    """Indexes user messages again by sentence, because the embedding of a whole chunk dilutes an incidental fact."""

    CURSOR_KEY = "sentences_position"

    def _should_index(self, row: sqlite3.Row) -> bool:
        return bool(row["searchable"] and row["role"] == "user")

    def _append_chunks(self, row: sqlite3.Row, chunk_texts: list[str]) -> None:
        chunks = [Chunk(sentence) for text in chunk_texts for sentence in split_sentences(text)]
        self._search_index.append_chunks(get_sentence_namespace(row["audience"], row["agent"]), str(row["id"]), chunks)


async def run_indexers(store: Store, indexers: Sequence[MessageIndexer]) -> None:
    """Index new messages until cancelled. An indexer runs only when those before it in `indexers` are up to date.

    A backlog is throttled by `BATCH_DELAY_FACTOR`, so that turns get most of the event loop's time.
    """
    message_appended = asyncio.Event()
    store.messages.listeners.append(message_appended.set)
    while True:
        message_appended.clear()
        start_time = time.monotonic()
        try:
            made_progress = any(indexer.index_next_batch() for indexer in indexers)
        except sqlite3.OperationalError as error:  # The disk may be full. The next message triggers a retry.
            structlog.get_logger().warning("message_indexing_failed", cause=str(error))
            made_progress = False
        if made_progress:
            await asyncio.sleep(BATCH_DELAY_FACTOR * (time.monotonic() - start_time))
        else:
            await message_appended.wait()
