import asyncio
from functools import partial

import pytest

from runtime.services import Service, build_periodic_service, run_services
from tests.harness.polling import wait_until


def build_recording_service(name, events):
    async def run():
        try:
            await asyncio.Event().wait()
        finally:
            events.append(f"cancel {name}")

    async def close():
        events.append(f"close {name}")

    return Service(run=run, close=close)


def raise_disk_error():
    raise OSError("disk failed")


async def test_shutdown_cancels_all_services_before_closing_them_in_order():
    events = []
    foreground = Service(run=partial(asyncio.sleep, 0), stops_all_on_return=True)
    await run_services([build_recording_service("a", events), foreground, build_recording_service("b", events)])
    assert events == ["cancel a", "cancel b", "close a", "close b"]


async def test_returning_background_service_leaves_others_running():
    events = []
    foreground = Service(run=lambda: wait_until(lambda: events), stops_all_on_return=True)
    task = asyncio.create_task(run_services([Service(run=partial(asyncio.sleep, 0)), foreground]))
    await asyncio.sleep(0.05)
    assert not task.done()
    events.append("stop")
    await task


async def test_run_error_stops_all_services_and_propagates():
    events = []
    with pytest.raises(OSError, match="disk failed"):
        await run_services([build_recording_service("a", events), Service(run=raise_disk_error)])
    assert events == ["cancel a", "close a"]


async def test_close_error_does_not_skip_later_services():
    events = []
    failing = Service(close=raise_disk_error, stops_all_on_return=True)
    with pytest.raises(OSError, match="disk failed"):
        await run_services([failing, Service(close=partial(events.append, "closed"))])
    assert events == ["closed"]


async def test_periodic_service_repeats_its_job():
    runs = []

    async def record_run(label):
        runs.append(label)

    periodic = build_periodic_service(partial(record_run, "job"), interval_seconds=0.05, initial_delay_seconds=0)
    await run_services([periodic, Service(run=lambda: wait_until(lambda: len(runs) >= 3), stops_all_on_return=True)])
    assert runs[:3] == ["job"] * 3
