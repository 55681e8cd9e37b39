"""Measure the application's overhead per turn, with an instant model.

    python -m benchmarks.turn_overhead

Search uses keywords only, so the figures exclude embedding.
"""

import asyncio
import gc
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from unittest.mock import patch

import psutil

from agents.context.retrieval import ContextRetriever
from benchmarks.app_client import open_app_client
from benchmarks.common import measure_with_polling, suppress_info_logs
from benchmarks.instant_model import DELEGATION_PROMPT, InstantModel
from benchmarks.synthetic_data import TextGenerator

LONG_HISTORY_TOKENS = 250_000
POLL_INTERVAL_SECONDS = 0.002
MEMORY_SAMPLE_COUNT = 5
TURNS_PER_MEMORY_SAMPLE = 1000


@contextmanager
def record_retrieval_durations():
    """Yield a list that receives the duration of every retrieval, in seconds."""
    durations = []
    retrieve_for_turn = ContextRetriever.retrieve_for_turn

    async def retrieve_and_record(*args, **kwargs):
        start_time = time.perf_counter()
        retrieved_context = await retrieve_for_turn(*args, **kwargs)
        durations.append(time.perf_counter() - start_time)
        return retrieved_context

    with patch.object(ContextRetriever, "retrieve_for_turn", retrieve_and_record):
        yield durations


async def run_turns_and_compact(client, model, generator):
    """Return each turn's time from the inbox to the model request, excluding retrieval."""
    overheads = []
    with record_retrieval_durations() as retrieval_durations:
        for _ in range(30):
            start_time = time.perf_counter()
            await client.send_and_wait(generator.generate_text(5, 40))
            overheads.append(model.last_request_time - start_time - retrieval_durations[-1])
            await client.wait_for_background_tasks()
    await client.send_and_wait("/compact")
    await client.wait_for_background_tasks()
    return overheads


async def measure_long_history(home_directory, generator):
    model = InstantModel(300_000)
    async with open_app_client(home_directory, model, embedding_model="") as client:
        while client.get_context().tracker.history_tokens < LONG_HISTORY_TOKENS:
            client.seed_history((generator.generate_text(5, 40), generator.generate_text(20, 120)) for _ in range(20))
        await client.app.memory.recall.index_pending()
        await client.send_and_wait("What about the garden?")
        await client.wait_for_background_tasks()
        client.app.context.transcripts.evict_all()  # The first turn must render the history, as after a restart.
        timing = await measure_with_polling(run_turns_and_compact(client, model, generator), POLL_INTERVAL_SECONDS)
    overheads = timing.result
    print(
        f"overhead before the model request, {LONG_HISTORY_TOKENS // 1000}K tokens: "
        f"median {median(overheads) * 1000:.1f} ms, first {overheads[0] * 1000:.0f} ms"
    )
    max_lag_seconds = timing.max_poll_seconds - POLL_INTERVAL_SECONDS
    print(f"maximum event loop lag, including a compaction: {max_lag_seconds * 1000:.0f} ms")


async def measure_delegation(home_directory):
    durations_by_text = {"and so on": [], DELEGATION_PROMPT: []}
    async with open_app_client(home_directory, InstantModel(65_536), embedding_model="") as client:
        for _ in range(100):
            for text, durations in durations_by_text.items():
                start_time = time.perf_counter()
                await client.send_and_wait(text)
                durations.append(client.last_reply_time - start_time)
                await client.wait_for_background_tasks()
    plain_seconds, delegating_seconds = map(median, durations_by_text.values())
    added_seconds = delegating_seconds - plain_seconds
    print(f"a message bus hop adds {added_seconds * 1000:.1f} ms to a turn of {plain_seconds * 1000:.1f} ms")


async def measure_memory_growth(home_directory, generator):
    rss_samples = []
    async with open_app_client(home_directory, InstantModel(16_384), embedding_model="") as client:
        for _ in range(MEMORY_SAMPLE_COUNT):
            for _ in range(TURNS_PER_MEMORY_SAMPLE):
                await client.send_and_wait(generator.generate_text(5, 80))
                await client.wait_for_background_tasks()
            gc.collect()
            rss_samples.append(psutil.Process().memory_info().rss)
        compaction_count = client.get_context().segment.compaction_count
    megabytes = ", ".join(f"{rss / 1e6:.0f}" for rss in rss_samples)
    print(f"memory after each {TURNS_PER_MEMORY_SAMPLE:,} turns: {megabytes} MB ({compaction_count} compactions)")


async def main():
    gc.freeze()  # The daemon also freezes the objects that its imports created.
    suppress_info_logs()
    generator = TextGenerator()
    with tempfile.TemporaryDirectory() as temporary_directory:
        await measure_long_history(Path(temporary_directory, "history"), generator)
        await measure_delegation(Path(temporary_directory, "delegation"))
        await measure_memory_growth(Path(temporary_directory, "memory"), generator)


if __name__ == "__main__":
    asyncio.run(main())
