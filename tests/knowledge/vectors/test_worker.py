"""Tests of the real vector worker, Chroma and embedder. Startup takes seconds, so some tests cover several cases."""

import asyncio
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
from contextlib import asynccontextmanager, closing
from pathlib import Path
from zoneinfo import ZoneInfo

import httpx
import psutil
import pytest

from knowledge.search.chunk import Chunk
from knowledge.search.index import SearchIndex
from knowledge.search.store import ChunkStore
from knowledge.vectors.chroma import ChromaStore
from knowledge.vectors.client import Operation, VectorStoreError, _run_vector_worker
from knowledge.vectors.embedder import Embedder
from knowledge.vectors.worker import VectorWorker
from memory.database import copy_database
from memory.recall.selector import RecallBudget
from memory.recall.service import RecallService
from runtime.environment import build_hub_environment
from runtime.tasks import cancel_and_wait
from runtime.worker_process import WorkerProcess, WorkerResponse

MODEL_NAME = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
TEXTS_BY_KEY = {
    "dog": "My dog is called Rex.",
    "car": "I drive a blue Skoda.",
    "tax": "The tax return is due in April.",
}


@pytest.fixture(scope="module")
def embedder():
    return Embedder(MODEL_NAME)


@asynccontextmanager
async def run_search_index(store, home, model_name=MODEL_NAME):
    index = SearchIndex(store.db.connection, home.database_path, home.index_directory, model_name, timeout_seconds=120)
    for key, text in TEXTS_BY_KEY.items():
        index.replace_chunks("s", key, [Chunk(text)])
    task = asyncio.create_task(index.run())
    try:
        yield index
    finally:
        await cancel_and_wait([task])
    assert not list_worker_processes(home)


def list_worker_processes(home):
    return [
        process
        for process in psutil.Process().children(recursive=True)
        if process.status() != psutil.STATUS_ZOMBIE and str(home.index_directory) in process.cmdline()
    ]


async def search_top_key(index, query):
    """Return a list with the key of the best hit, which is empty if there is none."""
    return [hit.key for hit in await index.search_chunks(["s"], query, 1)]


async def test_semantic_search_falls_back_to_keywords_on_worker_failure(store, home):
    async with run_search_index(store, home) as index:
        assert await search_top_key(index, "Skoda") == ["car"]
        assert await search_top_key(index, "собака") == []
        assert "words only" in index.get_status()
        await index.wait_until_embedded()
        assert await search_top_key(index, "собака") == ["dog"]
        assert index.get_status() == "ready"
        await assert_semantic_recall(store, index)
        await assert_semantic_snippets_and_filters(index)
        await assert_throttling_delays_indexing(index)

        shutil.rmtree(home.index_directory)
        assert await search_top_key(index, "Skoda") == ["car"]
        await index.wait_until_embedded()
        assert await search_top_key(index, "собака") == ["dog"]

        (worker,) = list_worker_processes(home)
        worker.send_signal(signal.SIGSTOP)
        index._vector_client._search_timeout_seconds = 0.05
        assert await search_top_key(index, "Skoda") == ["car"]
        index._vector_client._search_timeout_seconds = 3600  # Only the first search waits for an unresponsive worker.
        assert await search_top_key(index, "Skoda") == ["car"]
        worker.kill()
        index.replace_chunks("s", "sea", [Chunk("We sailed across the ocean.")])
        await index.wait_until_embedded()
        assert await search_top_key(index, "море") == ["sea"]


async def assert_semantic_recall(store, index):
    recall = RecallService(store, index, ZoneInfo("UTC"))
    conversation = store.conversations.get_or_create_by_origin(0, "ann", "a", "test")
    for text in "dzień dobry", *TEXTS_BY_KEY.values(), "ok":
        store.messages.append_message(conversation, "user", text)
    await recall.index_pending()
    await index.wait_until_embedded()
    for query, expected in ("what is my puppy's name", True), ("dzień dobry", False), ("How far is Neptune?", False):
        budget = RecallBudget(400, 200, lambda result: 30 * len(result.memories))
        result = await recall.recall_for_turn("ann", "a", query, recent_texts=[], excluded_ids=set(), budget=budget)
        assert bool(result.memories) == expected, query
        assert ("Rex" in str(result.memories)) == expected, query


async def assert_semantic_snippets_and_filters(index):
    filler = "The committee reviewed the budget and postponed the vote. " * 30
    index.replace_chunks("long", "minutes", [Chunk(filler + "Bees make honey from the nectar of flowers. " * 8)])
    index.replace_chunks("long", "other", [Chunk("Wasps are a nuisance.")])
    await index.wait_until_embedded("long")
    (hit,) = await index.search_chunks(["long"], "пчёлы делают мёд", 1)
    assert "honey" in hit.extract_snippet(300)
    assert [hit.key for hit in await index.search_chunks(["long"], "пчёлы", 5, keys=["other"])] == ["other"]
    assert [hit.key for hit in await index.search_chunks(["long"], "пчёлы", 5, excluded_keys=["minutes"])] == ["other"]


async def assert_throttling_delays_indexing(index):
    with pytest.MonkeyPatch.context() as patch, index.throttle_indexing():
        patch.setattr("knowledge.vectors.client.THROTTLED_STEP_INTERVAL_SECONDS", 3600)
        index.replace_chunks("bulk", "notes", [Chunk("Rain is expected.")])
        embedding_task = asyncio.create_task(index.wait_until_embedded("bulk"))
        for _ in range(10):  # Without throttling, each search would trigger an indexing step.
            assert await search_top_key(index, "собака") == ["dog"]
        assert not embedding_task.done()
    await embedding_task


@pytest.fixture
def invalid_chroma_settings(tmp_path, monkeypatch):
    """Put a setting in .env and in the environment. Chroma would fail if it read either one."""
    (tmp_path / ".env").write_text("CHROMA_SERVER_HTTP_PORT=not-a-number\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CHROMA_SERVER_HTTP_PORT", "not-a-number")


async def test_purge_leaves_no_vector_or_text_on_disk(store, home, invalid_chroma_settings):
    def read_index_bytes():
        return b"".join(path.read_bytes() for path in home.index_directory.rglob("*") if path.is_file())

    async with run_search_index(store, home) as index:
        await index.wait_until_embedded()
        with closing(sqlite3.connect(home.index_directory / "chroma.sqlite3")) as connection:
            (vector,) = connection.execute("SELECT vector FROM embeddings_queue WHERE id LIKE '1-%'").fetchone()
        assert vector[100:116] in read_index_bytes()
        index.remove_chunks("s", ["dog"])
        await index.purge_deleted()
        assert vector[100:116] not in read_index_bytes()
        await index.wait_until_embedded()
        assert vector[100:116] not in read_index_bytes()
        assert b"called Rex" not in read_index_bytes()
        assert await search_top_key(index, "машина") == ["car"]


async def test_unknown_model_is_reported_and_keyword_search_works(store, home, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    async with run_search_index(store, home, "no-such/model") as index:
        for _ in range(2):
            with pytest.raises(VectorStoreError, match="no-such/model could not be loaded"):
                await index.wait_until_embedded()
        assert "check PINYON_EMBEDDING_MODEL" in index.get_status()
        assert await search_top_key(index, "Skoda") == ["car"]
        home.index_directory.mkdir()
        await index.purge_deleted()
        assert not home.index_directory.exists()


async def test_worker_exits_when_stdin_closes(store, home):
    arguments = [str(home.database_path), str(home.index_directory), MODEL_NAME, "", ""]
    worker = await WorkerProcess.start(_run_vector_worker, *arguments, environment=build_hub_environment())
    try:
        async with asyncio.timeout(60):
            worker.send_request([Operation.LOAD_MODEL])
            assert await worker.receive_response() == WorkerResponse(is_final=True)
            worker._process.stdin.close()
            assert await worker.wait_for_exit() == 0
    finally:
        await worker.stop()


class WorkerHarness:
    """Runs a VectorWorker in the test process, and records the texts that it embeds."""

    def __init__(self, store, home, embedder, monkeypatch):
        self.home = home
        self.embedder = embedder
        self.embedded_texts = []
        self.chroma_store = None
        self.chunk_store = ChunkStore(store.db.connection)
        embed_documents = embedder.embed_documents

        def record_and_embed(texts):
            self.embedded_texts.extend(texts)
            return embed_documents(texts)

        monkeypatch.setattr("knowledge.vectors.worker.Embedder", lambda model_name: embedder)
        monkeypatch.setattr(embedder, "embed_documents", record_and_embed)
        for key, text in TEXTS_BY_KEY.items():
            self.chunk_store.add_chunks("s", key, [Chunk(text)])

    def start_worker(self, chroma_url=""):
        if self.chroma_store:
            self.chroma_store.close()
        self.chroma_store = ChromaStore(self.home.index_directory, chroma_url)
        self.worker = VectorWorker(self.home.database_path, self.chroma_store, MODEL_NAME)
        self.worker.handle_request(Operation.LOAD_MODEL)
        return self

    def embed_pending(self):
        """Run indexing steps until no chunk is pending, and return the texts that they embedded."""
        self.embedded_texts.clear()
        while any(embedded < total for embedded, total in self.worker.handle_request(Operation.RUN_STEP).values()):
            pass
        return sorted(self.embedded_texts)

    def search_chunk_ids(self, query, limit=10, required_ids=(), allowed_ids=None, excluded_ids=()):
        """Return the ids of the matching chunks in descending order of similarity."""
        rows, _ = self.worker.handle_request(
            Operation.SEARCH_SIMILAR, query, [1], limit, list(required_ids), allowed_ids, list(excluded_ids)
        )
        return [chunk_id for chunk_id, *_ in sorted(rows, key=lambda row: -row[1])]


@pytest.fixture
def worker_harness(store, home, embedder, monkeypatch):
    harness = WorkerHarness(store, home, embedder, monkeypatch)
    yield harness
    harness.chroma_store.close()


@pytest.fixture(params=["exact", "approximate"])
def search_mode(request, monkeypatch):
    """Run the test with the in-memory search of a small collection, and with Chroma's search of a large one."""
    if request.param == "approximate":
        monkeypatch.setattr("knowledge.vectors.collection.MAX_EXACT_SEARCH_VECTORS", 1)


def test_restart_resumes_indexing_and_near_duplicates_hide_no_match(worker_harness):
    assert len(worker_harness.start_worker().embed_pending()) == 3
    worker_harness.chunk_store.add_chunks("s", "many", [Chunk(f"Note {number}") for number in range(140)])
    while worker_harness.worker.handle_request(Operation.RUN_STEP)["s"][0] == 3:
        pass
    assert len(worker_harness.start_worker().embed_pending()) == 140 - 128
    assert worker_harness.search_chunk_ids("собака")[0] == 1


def test_unusual_text_does_not_trigger_rebuild(worker_harness):
    texts = ["", " ", "\0", "😀" * 900, "x" * 5000, "<s></s><pad>", "\u200b\u0301"]
    worker_harness.chunk_store.add_chunks("s", "unusual", map(Chunk, texts))
    worker_harness.start_worker().embed_pending()
    assert all(worker_harness.search_chunk_ids(text) for text in texts)
    assert worker_harness.embed_pending() == []


def test_search_applies_chunk_id_filters(worker_harness, search_mode):
    worker_harness.start_worker().embed_pending()
    assert sorted(worker_harness.search_chunk_ids("собака", 1, required_ids=[3])) == [1, 3]
    assert worker_harness.search_chunk_ids("собака", 5, allowed_ids=[2, 3], excluded_ids=[3]) == [2]
    worker_harness.chunk_store.remove_chunks("s", ["dog"])
    worker_harness.embed_pending()
    assert sorted(worker_harness.search_chunk_ids("собака", 5, required_ids=[1])) == [2, 3]


def test_corrupt_index_is_rebuilt(worker_harness, home, search_mode):
    worker_harness.start_worker().embed_pending()
    worker_harness.chroma_store.close()
    (home.index_directory / "chroma.sqlite3").write_bytes(b"corrupt" * 1000)
    assert len(worker_harness.start_worker().embed_pending()) == 3
    worker_harness.chroma_store.close()
    with closing(sqlite3.connect(home.index_directory / "chroma.sqlite3")) as connection:
        connection.executescript("DELETE FROM embeddings_queue")  # This keeps the ids and loses their vectors.
    assert len(worker_harness.start_worker().embed_pending()) == 3
    assert worker_harness.search_chunk_ids("собака")[0] == 1


def test_model_change_embeds_all_chunks_again(worker_harness, monkeypatch):
    worker_harness.start_worker().embed_pending()
    monkeypatch.setattr(worker_harness.embedder, "model_name", "another")
    assert len(worker_harness.start_worker().embed_pending()) == 3


def test_chunk_id_reused_after_restore_is_embedded_again(worker_harness, store, home):
    copy_database(home.database_path, home.root / "backup.db")
    worker_harness.chunk_store.add_chunks("s", "lost", [Chunk("We sailed across the ocean.")])
    worker_harness.start_worker().embed_pending()
    with closing(sqlite3.connect(home.root / "backup.db")) as backup_connection:
        backup_connection.backup(store.db.connection)
    worker_harness.chunk_store.add_chunks("s", "new", [Chunk("Bees make honey.")])
    assert worker_harness.start_worker().embed_pending() == ["Bees make honey."]
    assert worker_harness.search_chunk_ids("мёд")[0] == 4


def test_purge_preserves_embeddings_of_remaining_chunks(worker_harness):
    worker_harness.start_worker().embed_pending()
    worker_harness.chunk_store.remove_chunks("s", ["dog"])
    worker_harness.worker.handle_request(Operation.PURGE_DELETED)
    worker_harness.chunk_store.remove_chunks("s", ["tax"])
    worker_harness.start_worker().worker.handle_request(Operation.PURGE_DELETED)
    assert worker_harness.start_worker().embed_pending() == []
    assert worker_harness.search_chunk_ids("собака") == [2]


@pytest.fixture
async def chroma_server(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = [Path(sys.executable).with_name("chroma"), "run", "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen([*command, "--path", tmp_path / "server"], cwd=tmp_path, stdout=subprocess.DEVNULL) as server:
        try:
            async with httpx.AsyncClient(transport=httpx.AsyncHTTPTransport(retries=8)) as client:
                await client.get(f"http://127.0.0.1:{port}/api/v2/heartbeat")
            yield f"http://127.0.0.1:{port}", server
        finally:
            server.kill()


def test_chroma_server_is_used_and_unrelated_collections_survive(worker_harness, home, chroma_server, search_mode):
    url, server = chroma_server
    client = ChromaStore(home.index_directory, url).open_client()
    client.create_collection("unrelated", embedding_function=None)
    assert len(worker_harness.start_worker(url).embed_pending()) == 3
    assert worker_harness.search_chunk_ids("собака")[0] == 1
    worker_harness.chunk_store.remove_chunks("s", ["dog"])
    worker_harness.worker.handle_request(Operation.PURGE_DELETED)
    assert worker_harness.start_worker(url).embed_pending() == []
    client = ChromaStore(home.index_directory, url).open_client()
    assert sorted(collection.count() for collection in client.list_collections()) == [0, 2]
    assert not (home.index_directory / "chroma.sqlite3").exists()
    server.kill()
    server.wait()
    worker_harness.chunk_store.add_chunks("s", "more", [Chunk("Bees make honey.")])
    with pytest.raises(VectorStoreError, match="check PINYON_CHROMA_URL"):
        worker_harness.embed_pending()
