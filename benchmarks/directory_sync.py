"""Measure how fast a knowledge directory is indexed and watched. Search uses keywords only, so nothing is embedded.

python -m benchmarks.directory_sync [FILE_COUNT]
"""

import asyncio
import random
import sys
import tempfile
from collections.abc import Awaitable
from pathlib import Path

import psutil

from benchmarks.common import Timing, create_argument_parser, measure_with_polling
from knowledge.documents import DocumentStore
from knowledge.search.index import SearchIndex
from memory.database import Database
from memory.home import DEFAULT_AGENT, Home

UNCHANGED_SYNC_TARGET_SECONDS = 2.0
LOOP_LAG_TARGET_SECONDS = 0.1


async def measure_step[T](label: str, awaitable: Awaitable[T]) -> Timing[T]:
    timing = await measure_with_polling(awaitable, poll_interval_seconds=0.005)
    print(f"{label:<42}{timing.elapsed_seconds:8.2f} s   maximum loop lag {timing.max_poll_seconds * 1000:4.0f} ms")
    return timing


def generate_text(rng: random.Random, sentence_count: int) -> str:
    return " ".join(" ".join(f"w{rng.randrange(20_000)}" for _ in range(12)) + "." for _ in range(sentence_count))


async def write_and_wait_until_searchable(document_store: DocumentStore, directory: Path, word: str) -> None:
    (directory / "new.txt").write_text(word)
    while not await document_store.search_excerpts([directory], word, 1, 600):
        await asyncio.sleep(0.05)


async def measure_watcher(document_store: DocumentStore, directory: Path) -> None:
    watcher_task = asyncio.create_task(document_store.run())
    await asyncio.sleep(3)
    await measure_step("a new file is searchable", write_and_wait_until_searchable(document_store, directory, "walnut"))
    await asyncio.sleep(2)
    process = psutil.Process()
    process.cpu_percent()  # The first call starts the measurement interval.
    await asyncio.sleep(10)
    print(f"idle while watching: {process.cpu_percent():.1f}% of a core, {process.memory_info().rss / 1e6:.0f} MB")
    watcher_task.cancel()
    await asyncio.wait([watcher_task])


async def run_benchmark(home: Home, file_count: int) -> bool:
    """Print the measurements, and return whether both targets were met."""
    rng = random.Random(0)
    directory = home.get_knowledge_directory(DEFAULT_AGENT)
    for index in range(file_count):
        path = directory / f"box{index % 50}" / f"{index}.txt"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(generate_text(rng, 10))
    database = Database(home.database_path)
    search_index = SearchIndex(database.connection, database.path, home.index_directory, "")
    document_store = DocumentStore(
        database.connection, search_index, home.agents_directory, home.indexed_directory_globs
    )
    loop_lags = []

    async def measure_sync(label: str) -> float:
        timing = await measure_step(label, document_store.sync_directory(directory))
        loop_lags.append(timing.max_poll_seconds)
        return timing.elapsed_seconds

    await measure_sync(f"initial sync of {file_count:,} files")
    unchanged_seconds = await measure_sync("unchanged")
    stat_timing = await measure_step(
        "baseline: stat of every file", asyncio.to_thread(lambda: [path.stat() for path in directory.rglob("*")])
    )
    for path in directory.rglob("*.txt"):
        path.touch()
    await measure_sync("all files touched")
    large_path = directory / "large.txt"
    large_path.write_text("\n\n".join(generate_text(rng, 6) for _ in range(20_000)))
    await measure_sync("one file of 20,000 paragraphs")
    large_path.unlink()
    await measure_sync("that file deleted")
    await measure_watcher(document_store, directory)
    print(
        f"unchanged: {unchanged_seconds:.2f} s (target {UNCHANGED_SYNC_TARGET_SECONDS:g}), "
        f"{unchanged_seconds / stat_timing.elapsed_seconds:.1f} times the baseline"
    )
    print(f"maximum loop lag: {max(loop_lags) * 1000:.0f} ms (target {LOOP_LAG_TARGET_SECONDS * 1000:.0f})")
    return unchanged_seconds <= UNCHANGED_SYNC_TARGET_SECONDS and max(loop_lags) <= LOOP_LAG_TARGET_SECONDS


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("file_count", type=int, nargs="?", default=5000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as home_directory:
        targets_met = asyncio.run(run_benchmark(Home(Path(home_directory)), options.file_count))
    sys.exit(0 if targets_met else 1)


if __name__ == "__main__":
    main()
