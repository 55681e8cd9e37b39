"""Long-running services and periodic jobs that start together and shut down in a defined order."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass

from runtime.tasks import run_until_first_completed


@dataclass(frozen=True, kw_only=True)
class Service:
    """A background task, a resource that must be closed, or both."""

    run: Callable[[], Awaitable[object]] | None = None
    close: Callable[[], object] | None = None  # It may be a coroutine function.
    stops_all_on_return: bool = False  # An exception from `run` stops all services in any case.


async def run_services(services: Sequence[Service]) -> None:
    """Run `services` until the caller is cancelled, one of them raises, or one with `stops_all_on_return` returns.

    Shutdown cancels every `run` in the given order, and then calls every `close` in that order, even if one raises.
    """
    async with AsyncExitStack() as close_stack:
        for service in reversed(services):
            if service.close:
                close_stack.push_async_callback(_call_and_await, service.close)
        await run_until_first_completed(*map(_run_service, services))


def build_periodic_service(
    job: Callable[[], Awaitable[None]], *, interval_seconds: float, initial_delay_seconds: float
) -> Service:
    """Return a service that runs the coroutine function `job` after the initial delay and then at each interval."""

    async def run_scheduler() -> None:
        await asyncio.sleep(initial_delay_seconds)
        from apscheduler.schedulers.asyncio import AsyncIOScheduler  # Deferred, because it would slow the start-up.

        scheduler = AsyncIOScheduler(timezone="UTC")
        # With a finite misfire_grace_time, a run that falls due during system sleep would be dropped.
        scheduler.add_job(job, "interval", seconds=interval_seconds, coalesce=True, misfire_grace_time=None)
        scheduler.start()
        try:
            await job()
            await asyncio.Event().wait()
        finally:
            scheduler.shutdown(wait=False)

    return Service(run=run_scheduler)


async def _run_service(service: Service) -> None:
    if service.run:
        await service.run()
    if not service.stops_all_on_return:
        await asyncio.Event().wait()


async def _call_and_await(function: Callable[[], object]) -> None:
    result = function()
    if inspect.isawaitable(result):
        await result
