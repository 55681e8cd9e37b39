"""Runs reads of many messages in a worker process.

A busy thread would compete with the event loop for the GIL at each of its queries.
"""

import asyncio
from collections.abc import Callable, Iterator

from runtime.errors import StorageError, WorkerError
from runtime.process_pool import ProcessPool, WorkerLimits

MAX_IN_THREAD_MESSAGE_COUNT = 2000  # Reading this many messages takes less time than starting a worker.
MAX_FRAGMENT_CHARS = 200_000  # Keeps each response of the worker below its size limit.
WORKER_LIMITS = WorkerLimits(result_timeout_seconds=3600, max_memory_bytes=4 * 2**30, idle_timeout_seconds=0)


async def run_bulk_read[*Arguments, Result](
    reader: Callable[[*Arguments], Iterator[Result]],
    *arguments: *Arguments,
    message_count: int,
    requires_worker: bool = False,
) -> list[Result]:
    """Return the results of `reader(*arguments)`, which reads at most `message_count` messages.

    With `requires_worker`, a worker is used regardless of `message_count`.
    The arguments and results must be JSON-serializable. Raise StorageError if the worker fails.
    """
    if message_count <= MAX_IN_THREAD_MESSAGE_COUNT and not requires_worker:
        return await asyncio.to_thread(list, reader(*arguments))
    pool = ProcessPool(WORKER_LIMITS)
    try:
        return [result async for result in pool.run(reader, *arguments)]
    except WorkerError as error:
        raise StorageError("I could not read through all the messages: try again, or run `pinyon doctor`.") from error
    finally:
        await pool.close()


def split_into_fragments(text: str) -> Iterator[str]:
    """Split `text` into strings that each fit in one response of the worker."""
    return (text[start : start + MAX_FRAGMENT_CHARS] for start in range(0, len(text), MAX_FRAGMENT_CHARS))
