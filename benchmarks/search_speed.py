"""Measure recall and search latency as the index grows, and ingestion throughput against the embedding model alone.

    python -m benchmarks.search_speed [recall] [chunks] [ingestion]

The indexed text is English words sampled at their real frequencies, with synthetic vectors. Queries are embedded.
"""

import asyncio
import sys
import time
from collections.abc import Awaitable, Callable, Sized
from datetime import UTC
from itertools import batched
from statistics import median, quantiles

import numpy as np

from agents.context.retrieval import MAX_WEAK_MATCH_TOKENS, format_memories_by_day
from agents.prompts.tokens import approximate_tokens
from benchmarks.search_stack import DEFAULT_EMBEDDING_MODEL, SearchStack, open_search_stack
from benchmarks.synthetic_data import TextGenerator
from knowledge.search.chunk import Chunk
from knowledge.vectors.chroma import ChromaStore
from knowledge.vectors.collection import open_collection
from knowledge.vectors.embedder import Embedder
from memory.home import DEFAULT_AGENT
from memory.recall.selector import RecallBudget
from memory.repositories.chats import OWNER_TENANT

SMALL_INDEX_SIZE = 10_000
LARGE_INDEX_SIZE = 100_000
QUERY_COUNT = 200
IN_CONTEXT_MESSAGE_COUNT = 500
CHUNKS_PER_DOCUMENT = 25
INGESTED_FILE_COUNT = 100
NAMESPACE = "documents"


def add_synthetic_vectors(stack: SearchStack, embedder: Embedder, generator: TextGenerator) -> None:
    """Give each pending chunk a sum of three real vectors, so that chunks and queries have a similar distribution.

    The vector worker must not be running.
    """
    real_vectors = embedder.embed_documents([generator.generate_text(3, 12) for _ in range(500)])
    rng = np.random.default_rng(1)
    chroma = ChromaStore(stack.home.index_directory, "")
    client = chroma.open_client()
    for namespace_id, collection_name in stack.store.db.execute("SELECT id, collection FROM shelves").fetchall():
        collection = open_collection(client, collection_name, DEFAULT_EMBEDDING_MODEL)
        digest_rows = stack.store.db.execute("SELECT id, digest FROM passages WHERE shelf = ?", namespace_id)
        collection.reconcile_chunks(dict(map(tuple, digest_rows)))
        for chunk_ids in batched(collection.pending_chunk_ids, 2000, strict=False):
            versions = collection.list_chunk_versions(chunk_ids)
            vectors = real_vectors[rng.integers(len(real_vectors), size=(len(versions), 1, 3))].sum(axis=2)
            unit_vectors = vectors / np.linalg.norm(vectors, axis=2, keepdims=True)
            collection.add_vectors(dict(zip(versions, unit_vectors, strict=True)))
    chroma.close()


def generate_queries(generator: TextGenerator, texts: list[str]) -> list[str]:
    return [generator.generate_question(text) for text in generator.rng.sample(texts, QUERY_COUNT)]


async def measure_queries(
    stack: SearchStack, label: str, search: Callable[[str], Awaitable[Sized]], queries: list[str]
) -> float:
    """Print the latency of `search` after one warm-up query, and return its median in milliseconds."""
    latencies_ms = []
    hit_count = 0
    async with stack.run_vector_worker():
        await stack.search_index.wait_until_embedded()
        await search(queries[0])
        for query in queries:
            start_time = time.perf_counter()
            if await search(query):
                hit_count += 1
            latencies_ms.append(1000 * (time.perf_counter() - start_time))
    median_ms = median(latencies_ms)
    print(
        f"{label}: median {median_ms:.0f} ms, p95 {quantiles(latencies_ms, n=20)[-1]:.0f} ms, {hit_count} with results"
    )
    return median_ms


async def measure_recall(embedder: Embedder, generator: TextGenerator) -> None:
    texts: list[str] = []
    median_ms_by_size = {}
    budget = RecallBudget(
        2000, MAX_WEAK_MATCH_TOKENS, lambda result: approximate_tokens(format_memories_by_day(result.memories, UTC))
    )
    async with open_search_stack() as stack:
        conversation = stack.store.conversations.get_or_create_by_origin(0, OWNER_TENANT, DEFAULT_AGENT, "import")

        async def recall_messages(query: str) -> Sized:
            in_context_ids = set(range(len(texts) - IN_CONTEXT_MESSAGE_COUNT, len(texts) + 1))
            result = await stack.recall.recall_for_turn(
                OWNER_TENANT, DEFAULT_AGENT, query, recent_texts=texts[-4:], excluded_ids=in_context_ids, budget=budget
            )
            return result.memories

        for size in (SMALL_INDEX_SIZE, LARGE_INDEX_SIZE):
            with stack.store.db.begin_transaction():
                while len(texts) < size:
                    texts.append(generator.generate_text(5, 50))
                    stack.store.messages.append_message(conversation, "user", texts[-1])
            await stack.recall.index_pending()
            add_synthetic_vectors(stack, embedder, generator)
            queries = generate_queries(generator, texts)
            label = f"recall at {size:,} messages"
            median_ms_by_size[size] = await measure_queries(stack, label, recall_messages, queries)
            long_queries = [
                f"{generator.generate_text(10, 20)} {generator.generate_text(10, 20)} {query}"
                for query in queries[: QUERY_COUNT // 4]
            ]
            await measure_queries(stack, "  for a message of three sentences", recall_messages, long_queries)
    growth = median_ms_by_size[LARGE_INDEX_SIZE] / median_ms_by_size[SMALL_INDEX_SIZE]
    print(f"growth: {growth:.1f} times for {LARGE_INDEX_SIZE // SMALL_INDEX_SIZE} times the messages")


async def measure_chunk_search(embedder: Embedder, generator: TextGenerator) -> None:
    async with open_search_stack() as stack:
        texts = [generator.generate_text(60, 110) for _ in range(LARGE_INDEX_SIZE)]
        with stack.store.db.begin_transaction():
            for index, document_texts in enumerate(batched(texts, CHUNKS_PER_DOCUMENT, strict=False)):
                stack.search_index.replace_chunks(NAMESPACE, str(index), map(Chunk, document_texts))
        add_synthetic_vectors(stack, embedder, generator)
        await measure_queries(
            stack,
            f"search of {len(texts):,} chunks",
            lambda query: stack.search_index.search_chunks([NAMESPACE], query, 3),
            generate_queries(generator, texts),
        )


async def measure_ingestion(embedder: Embedder, generator: TextGenerator) -> None:
    """Compare the time from files on disk to vectors in Chroma with one sentence-transformers call on the same text."""
    from sentence_transformers import SentenceTransformer

    async with open_search_stack() as stack, stack.run_vector_worker():
        document_store = stack.create_document_store()
        directory = stack.home.get_knowledge_directory(DEFAULT_AGENT)
        directory.mkdir(parents=True)
        for index in range(INGESTED_FILE_COUNT):
            (directory / f"{index}.txt").write_text("\n\n".join(generator.generate_text(30, 200) for _ in range(15)))
        await stack.search_index.wait_until_embedded()
        start_time = time.perf_counter()
        await document_store.sync_directory(directory)
        await stack.search_index.wait_until_embedded()
        ingestion_seconds = time.perf_counter() - start_time
        await document_store.close()
        texts = stack.store.db.fetch_column("SELECT text FROM passages")
    model = SentenceTransformer(DEFAULT_EMBEDDING_MODEL, device="cpu")
    print(f"ingestion: {len(texts) / ingestion_seconds:.0f} chunks per second")
    windows = [window for text in texts for window, _ in embedder.split_into_windows(text)]
    for label, inputs in ("embedding all of each chunk", windows), ("truncating each chunk at its limit", texts):
        start_time = time.perf_counter()
        model.encode(inputs)
        baseline_seconds = time.perf_counter() - start_time
        print(f"  {baseline_seconds / ingestion_seconds:.0%} of the speed of the embedding model alone, {label}")


def main() -> None:
    suites = {"recall": measure_recall, "chunks": measure_chunk_search, "ingestion": measure_ingestion}
    for suite_name in sys.argv[1:] or suites:
        asyncio.run(suites[suite_name](Embedder(DEFAULT_EMBEDDING_MODEL), TextGenerator()))


if __name__ == "__main__":
    main()
