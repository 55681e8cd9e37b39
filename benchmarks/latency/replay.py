"""Replays Pinyon's model requests against a baseline server.

Pinyon removes retrieved text from the history after its turn. A baseline is measured with those same messages, and
with an append-only history that keeps the retrieved text and its own responses, which is the best case for a cache.
"""

import asyncio
import sys
import time
from contextlib import asynccontextmanager
from dataclasses import replace

from benchmarks.latency.measurements import TurnMeasurement, list_turn_start_indexes
from engine.model import ModelMessage, PartialText
from engine.remote.model import RemoteModel

IDLE_SECONDS = 0.5  # The time that a baseline gets between turns to write its cache to disk.


class ReplayClient:
    """Measures a server's time to first token, and tracks each tenant's history as that server received it."""

    def __init__(self, model, histories_by_tenant):
        self._model = model
        self._histories_by_tenant = histories_by_tenant

    async def replay_verbatim(self, turn, *, delay_seconds=IDLE_SECONDS):
        await asyncio.sleep(delay_seconds)
        request = turn.request
        attempt_times = []
        first_text_time = None
        timed_request = replace(request, on_scheduled=lambda: attempt_times.append(time.perf_counter()))
        async for event in self._model.stream_response(timed_request):
            if first_text_time is None and isinstance(event, PartialText):
                first_text_time = time.perf_counter()
        response = event  # The last event of a stream is the response.
        usage = response.usage
        if first_text_time is None or not usage.prompt_tokens or len(attempt_times) != 1:
            raise RuntimeError(
                "Expected streamed text, token usage and one attempt, "
                f"got text {response.text!r}, {usage} and {len(attempt_times)} attempts"
            )
        self._histories_by_tenant[request.tenant] = (*request.messages, ModelMessage("assistant", response.text))
        return TurnMeasurement(
            first_token_seconds=first_text_time - attempt_times[0],
            prefilled_tokens=usage.prompt_tokens - usage.cached_tokens,
            cached_tokens=usage.cached_tokens,
            request=request,
        )

    async def replay_appended(self, turn, *, delay_seconds=IDLE_SECONDS):
        """Append the new messages of `turn` to the history that the server has already received."""
        request = turn.request
        new_messages = request.messages[list_turn_start_indexes(request.messages)[-1] :]
        appended_request = replace(request, messages=(*self._histories_by_tenant[request.tenant], *new_messages))
        return await self.replay_verbatim(replace(turn, request=appended_request), delay_seconds=delay_seconds)


@asynccontextmanager
async def open_replay_client(baseline, histories_by_tenant, *, needs_rollback=False):
    print(baseline.name, file=sys.stderr)
    with baseline.run_server(needs_rollback=needs_rollback) as url:
        model = RemoteModel(url, baseline.model_name)
        await model.wait_until_ready()
        yield ReplayClient(model, histories_by_tenant)
        await model.close()
        await asyncio.sleep(2 * IDLE_SECONDS)


async def replay_series(replay_turn, turns, delay_seconds=IDLE_SECONDS):
    """Replay `turns`, and stop after two consecutive cache misses, because the rest would only repeat that prefill."""
    measurements = []
    for turn in turns:
        measurements.append(await replay_turn(turn, delay_seconds=delay_seconds))
        if len(measurements) > 1 and all(
            recent.prefilled_tokens > recent.cached_tokens for recent in measurements[-2:]
        ):
            break
    return measurements


async def replay_ordinary_turns(baseline, pinyon_turns):
    async with open_replay_client(baseline, {}, needs_rollback=True) as client:
        await client.replay_verbatim(*pinyon_turns["seed"])
        return await replay_series(client.replay_verbatim, pinyon_turns["ordinary"])


async def replay_conversation(baseline, pinyon_turns):
    turns_by_kind = {}
    histories_by_tenant = {}
    async with open_replay_client(baseline, histories_by_tenant) as client:
        await client.replay_verbatim(*pinyon_turns["seed"])
        turns_by_kind["ordinary, appended"] = await replay_series(client.replay_appended, pinyon_turns["ordinary"])
        turns_by_kind["back-to-back, appended"] = await replay_series(
            client.replay_appended, pinyon_turns["back-to-back"], delay_seconds=0
        )
    async with open_replay_client(baseline, histories_by_tenant) as client:
        turns_by_kind["restart"] = [await client.replay_appended(*pinyon_turns["restart"])]
        turns_by_kind["compaction"] = [await client.replay_verbatim(*pinyon_turns["compaction"])]
    turns_by_kind["ordinary"] = await replay_ordinary_turns(baseline, pinyon_turns)
    return turns_by_kind


async def replay_cache_sharing(baseline, pinyon_turns):
    async with open_replay_client(baseline, {}) as client:
        for turn in pinyon_turns["sharing, seed"]:
            await client.replay_verbatim(turn)
        return {"sharing": await replay_series(client.replay_appended, pinyon_turns["sharing"])}
