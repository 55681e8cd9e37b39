"""Logging, timing and data split helpers that several benchmarks use."""

import argparse
import asyncio
import logging
import time
from collections.abc import Awaitable
from dataclasses import dataclass

import structlog

# A loopback port on which nothing listens, for endpoints that a benchmark must not reach.
UNREACHABLE_URL = "http://127.0.0.1:9"
# Constants were tuned on the even indexes of each data set. The published figures are for the odd indexes.
SPLITS = {"tuning": slice(0, None, 2), "held-out": slice(1, None, 2)}


@dataclass(frozen=True)
class Timing[T]:
    result: T
    elapsed_seconds: float
    max_poll_seconds: float  # The longest gap between two polls: the poll interval plus the event loop's lag.


async def measure_with_polling[T](awaitable: Awaitable[T], poll_interval_seconds: float) -> Timing[T]:
    """Time `awaitable`, and poll the event loop meanwhile to detect blocking calls."""
    start_time = time.perf_counter()
    task = asyncio.ensure_future(awaitable)
    max_poll_seconds = 0.0
    while not task.done():
        poll_start_time = time.perf_counter()
        await asyncio.wait([task], timeout=poll_interval_seconds)
        max_poll_seconds = max(max_poll_seconds, time.perf_counter() - poll_start_time)
    return Timing(task.result(), time.perf_counter() - start_time, max_poll_seconds)


def suppress_info_logs() -> None:
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger(logging.WARNING))


def create_argument_parser(description: str | None) -> argparse.ArgumentParser:
    """Return a parser whose help keeps the line breaks of `description`."""
    return argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
