"""Helpers that create daily schedules and advance the clock until they are due."""

from tests.fakes.model_server import build_tool_call

SECONDS_PER_DAY = 86_400


def respond_with_daily_schedule(request):
    """Model script: schedule the text after "daily ", as a task if it starts with "brief" and else as a reminder."""
    if request.tool_result:
        return "Set."
    if "daily " in request.user_text:
        text = request.user_text.partition("daily ")[2]
        return build_tool_call("schedule", when="0 9 * * *", text=text, task=text.startswith("brief"))
    return f"Re: {request.user_text}"


async def advance_one_day(harness):
    harness.clock_offset_seconds += SECONDS_PER_DAY
    harness.app.agents.schedules.enqueue_due_schedules()
    await harness.wait_until_idle()
