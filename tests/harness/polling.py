"""Polling for a condition that another task or process makes true."""

import asyncio
import time

DEFAULT_TIMEOUT_SECONDS = 60
POLL_INTERVAL_SECONDS = 0.005
ASYNC_POLL_INTERVAL_SECONDS = 0.05  # An asynchronous condition usually makes a request or starts a process.


async def wait_until(condition, timeout_seconds=DEFAULT_TIMEOUT_SECONDS, description="the condition"):
    """Poll `condition`, a function or a coroutine function, and return its first true value.

    Raise AssertionError after `timeout_seconds`. `description` is a string, or a function that returns one.
    """
    deadline = time.monotonic() + timeout_seconds
    while True:
        value = condition()
        is_async = asyncio.iscoroutine(value)
        if is_async:
            value = await asyncio.wait_for(value, timeout_seconds)
        if value:
            return value
        if time.monotonic() >= deadline:
            raise AssertionError(f"timed out waiting for {description() if callable(description) else description}")
        await asyncio.sleep(ASYNC_POLL_INTERVAL_SECONDS if is_async else POLL_INTERVAL_SECONDS)
