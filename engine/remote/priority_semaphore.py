"""A preemptive priority semaphore that limits concurrent requests to a model server."""

import asyncio
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any

from engine.model import Priority
from runtime.tasks import cancel_and_wait


@dataclass(eq=False)
class _Waiter:
    """A request that holds a slot or waits for one."""

    priority: Priority
    has_slot: asyncio.Event = field(default_factory=asyncio.Event)
    task: asyncio.Task[Any] | None = None


class PrioritySemaphore:
    """Assigns slots by priority, and in arrival order within a priority."""

    def __init__(self, slot_count: int) -> None:
        self._slot_count = slot_count
        self._waiters: list[_Waiter] = []

    def count_foreground_requests(self) -> int:
        return sum(waiter.priority < Priority.BACKGROUND for waiter in self._waiters)

    async def run_operation[T](
        self, priority: Priority, operation: Callable[[], Coroutine[None, None, T]], on_preempted: Callable[[], None]
    ) -> T:
        """Run `operation` in a slot and return its result.

        If a request with a higher priority needs the slot, cancel `operation`, call `on_preempted`, and restart
        `operation` when a slot is free.
        """
        waiter = _Waiter(priority)
        self._waiters.append(waiter)
        self._assign_slots()
        try:
            while True:
                while not waiter.has_slot.is_set():  # The slot may be revoked again before this task wakes up.
                    await waiter.has_slot.wait()
                task = asyncio.create_task(operation())
                waiter.task = task
                await asyncio.wait([task])
                if not task.cancelled():
                    return task.result()
                on_preempted()
        finally:
            self._waiters.remove(waiter)
            self._assign_slots()
            if waiter.task:
                await cancel_and_wait([waiter.task])

    def _assign_slots(self) -> None:
        self._waiters.sort(key=lambda waiter: waiter.priority)
        for waiter in self._waiters[: self._slot_count]:
            waiter.has_slot.set()
        for waiter in self._waiters[self._slot_count :]:
            if waiter.has_slot.is_set() and waiter.task:
                waiter.task.cancel()
            waiter.has_slot.clear()
