"""An adapter from a coroutine with an event callback to the stream that `Model.stream_response` returns."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Coroutine

from engine.model import EventCallback, ModelResponse, StreamEvent
from runtime.tasks import cancel_and_wait


async def stream_events(
    producer: Callable[[EventCallback], Coroutine[None, None, ModelResponse]],
) -> AsyncGenerator[StreamEvent]:
    """Yield the events that `producer` emits, and then its result.

    The queue is unbounded, so `producer` never waits for the consumer. Closing the stream cancels it.
    """
    events: asyncio.Queue[StreamEvent | None] = asyncio.Queue()
    task = asyncio.create_task(producer(events.put_nowait))
    task.add_done_callback(lambda _: events.put_nowait(None))
    try:
        while event := await events.get():
            yield event
        yield task.result()
    finally:
        await cancel_and_wait([task])
