"""Runs and cancels groups of asyncio tasks."""

import asyncio
from collections.abc import Coroutine, Iterable
from typing import Any


async def run_until_first_completed(*coroutines: Coroutine[Any, Any, object]) -> None:
    """Run `coroutines` concurrently until one completes, then cancel the others one at a time, in argument order.

    An exception from the completed coroutine propagates without an ExceptionGroup around it.
    """
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        completed_tasks, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        cleanup_task = asyncio.create_task(_cancel_in_order(tasks))
        try:
            await asyncio.shield(cleanup_task)
        except asyncio.CancelledError:  # The cleanup must finish before the cancellation propagates.
            await cleanup_task
            raise
    for task in completed_tasks:
        task.result()


async def _cancel_in_order(tasks: list[asyncio.Task[object]]) -> None:
    for task in tasks:
        await cancel_and_wait([task])


async def cancel_and_wait(tasks: Iterable[asyncio.Task[Any]]) -> None:
    """Cancel `tasks` and wait for all of them to finish, discarding their exceptions."""
    task_list = list(tasks)
    for task in task_list:
        task.cancel()
    await asyncio.gather(*task_list, return_exceptions=True)
