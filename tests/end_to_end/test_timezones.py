"""The /timezone command, and its effect on timestamps, recall and schedules."""

import json
import time
from datetime import UTC, datetime

from tests.fakes.model_server import build_tool_call

NOW = int(datetime(2031, 7, 1, 20, 0, tzinfo=UTC).timestamp())  # In Tokyo, this is 05:00 on 2 July.
SECONDS_PER_HOUR = 3600


async def test_time_zone_is_set_per_tenant(harness):
    harness.clock_offset_seconds = NOW - time.time()
    bob = harness.bob
    utc_request = await harness.run_turn("The heron came back", bob, date=NOW - 6 * SECONDS_PER_HOUR)
    for invalid_name in ("EST", "Etc/GMT+9", "UTC+9", "../etc/passwd"):
        assert "I know no time zone" in (await harness.run_command(f"/timezone {invalid_name}", bob)).text
    assert "did you mean" not in (await harness.run_command("/timezone UTC+2", bob)).text
    assert "America/Los_Angeles" in (await harness.run_command("/timezone san francisco", bob)).text
    assert "/timezone Asia/Tokyo?" in (await harness.run_command("/timezone Tokyio", bob)).text
    reply = await harness.run_command("/timezone tokyo", bob)
    assert "Asia/Tokyo, where it is Wednesday 2 July 2031 at 05:0" in reply.text
    group_user = harness.telegram.create_group(harness.bot).get_user(8, "Bob")
    assert "America/Sao_Paulo" in (await harness.run_command("/timezone São Paulo", group_user)).text
    await harness.start()

    tokyo_request = await harness.run_turn("The otter is gone", bob, date=NOW)
    assert "[Wed 2031-07-02 05:00 JST] The otter" in tokyo_request.last_user_content
    # Earlier messages keep their timestamps, so that the prompt cache stays valid.
    assert tokyo_request.messages[: len(utc_request.messages)] == utc_request.messages
    owner_request = await harness.run_turn("hello", date=NOW)
    assert "[Tue 2031-07-01 20:00] hello" in owner_request.last_user_content
    group_request = await harness.run_turn("assistant, hello", group_user, date=NOW)
    assert "[Tue 2031-07-01 17:00 -03, Bob]" in group_request.last_user_content

    await harness.run_command("/new", bob)
    recall_request = await harness.run_turn("What did I say yesterday?", bob, date=NOW)
    assert "On Tue 2031-07-01" in recall_request.last_user_content
    assert "heron" in recall_request.last_user_content
    assert "otter" not in recall_request.last_user_content
    assert "2031-07-01 23:00" in (await harness.run_command("/recall heron", bob)).text
    assert json.loads((await harness.run_command("/export json", bob)).file_bytes)["zone"] == "Asia/Tokyo"


async def test_time_zone_change_reports_its_effect_on_schedules(harness):
    harness.clock_offset_seconds = NOW - time.time()
    harness.model.script = lambda request: (
        "Set." if request.tool_result else build_tool_call("schedule", when=request.user_text, text="pill")
    )
    await harness.run_turn("0 9 * * *", date=NOW)
    await harness.run_turn("2031-07-03 12:00", date=NOW)
    await harness.run_turn("0 9 * * *", harness.bob, date=NOW)
    reply = await harness.run_command("/timezone Asia/Tokyo")
    assert "2 July 2031 at 09:00 JST" in reply.text
    assert "3 July 2031 at 21:00 JST" in reply.text
    await harness.run_turn("2031-07-04 07:30", date=NOW)

    harness.clock_offset_seconds += 4 * SECONDS_PER_HOUR + 30
    harness.app.agents.schedules.enqueue_due_schedules()
    await harness.wait_until_idle()
    assert harness.ann.received_texts[-1] == "Reminder: pill"
    assert "Reminder: pill" not in harness.bob.received_texts
    schedule_list = (await harness.run_command("/schedules")).text
    assert "3 July 2031 at 09:00 JST" in schedule_list
    assert "4 July 2031 at 07:30 JST" in schedule_list
    assert "2 July 2031 at 09:00 UTC" in (await harness.run_command("/schedules", harness.bob)).text
