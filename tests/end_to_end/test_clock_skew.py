"""Schedules on a host whose clock is ahead of Telegram's and is later corrected."""

import asyncio

import pytest

from tests.fakes.model_server import build_tool_call

SECONDS_PER_DAY = 86_400


async def restart_with_clock_offset(harness, offset_days):
    """Restart with the clock `offset_days` ahead of Telegram's, and return the reminders that are then delivered."""
    await harness.stop()
    initial_count = len(harness.ann.received_texts)
    harness.clock_offset_seconds = offset_days * SECONDS_PER_DAY
    await harness.start()
    await asyncio.sleep(0)
    harness.app.agents.schedules.enqueue_due_schedules()
    await harness.wait_until_idle()
    return harness.ann.received_texts[initial_count:]


async def create_reminder(harness, time_expression):
    tool_call = build_tool_call("schedule", when=time_expression, text="pills")
    harness.model.script = lambda request: "Set." if request.tool_result else tool_call
    await harness.run_turn("remind me")


@pytest.mark.parametrize("skews_in_days", [[365], [365, 365.9, 366.8]])
@pytest.mark.parametrize("restarts_at_correction", [True, False])
async def test_reminder_missed_after_a_clock_correction_is_sent_late(harness, skews_in_days, restarts_at_correction):
    await create_reminder(harness, "0 9 * * *")
    for skew_days in skews_in_days:
        await restart_with_clock_offset(harness, skew_days)
    if restarts_at_correction:
        assert await restart_with_clock_offset(harness, 0) == []
    (reminder,) = await restart_with_clock_offset(harness, 3)
    assert reminder.startswith("Reminder (late")
    assert await restart_with_clock_offset(harness, 3) == []


@pytest.mark.parametrize("time_expression", ["in 2 hours", "0 9 * * *"])
async def test_reminder_created_under_skew_counts_from_the_message_time(harness, time_expression):
    harness.clock_offset_seconds = 365 * SECONDS_PER_DAY
    await create_reminder(harness, time_expression)
    (reminder,) = await restart_with_clock_offset(harness, 2)
    assert reminder.startswith("Reminder (late")
    assert await restart_with_clock_offset(harness, 2) == []
