import asyncio
import random
import sqlite3
from datetime import datetime, time, timedelta
from zoneinfo import ZoneInfo

import pytest

from agents.tool import RunContext, ToolContext, build_tools
from agents.tools.schedules import MAX_SCHEDULES, ScheduleService
from engine.model import Priority
from memory.repositories.chats import OWNER_TENANT
from memory.repositories.users import UserRepository
from memory.store import Store
from runtime.errors import ToolError, UserError

HOUR = 3600
DAY = 86400
CRON_FIELDS = ["*"] * 3 + ["0", "5", "1-5", "*/15", "L", "LW", "5L", "1#5", "MON", "31", "2,29", "1,L", "²", "-", "/0"]
# The last date is a leap day in a zone with a 45-minute offset. The others are daylight saving transitions.
TIMEZONE_EDGE_DATES = [
    ("Europe/Paris", "2027-03-28"),
    ("Europe/Paris", "2027-10-31"),
    ("America/New_York", "2027-11-07"),
    ("America/Santiago", "2027-09-05"),
    ("Australia/Lord_Howe", "2027-04-04"),
    ("Asia/Kathmandu", "2028-02-29"),
]


class ScheduleHarness:
    """A `ScheduleService` with a real store and a fake clock."""

    def __init__(self, directory, start_time="2027-03-05 12:00", timezone="Europe/Paris"):
        self.database_path = directory / "log.db"
        self.timezone = ZoneInfo(timezone)
        self.last_message_id = 0
        self.store = None
        self.set_clock(start_time)
        self.restart_service()

    def set_clock(self, local_time):
        self.now = datetime.fromisoformat(local_time).replace(tzinfo=self.timezone).timestamp()

    def restart_service(self):
        if self.store:
            self.store.db.close()
        self.store = Store(self.database_path, lambda: self.now)
        self.store.db.execute("PRAGMA synchronous=OFF")
        self.service = ScheduleService(self.store, UserRepository(self.store, [1, 2, 7]), self.timezone)
        self.chat = self.store.chats.get_or_create("bot", 1, 0, OWNER_TENANT)

    async def call_tool(
        self, name="schedule", *, is_replay=False, priority=Priority.INTERACTIVE, chat=None, **arguments
    ):
        """Call a tool from a new message. `is_replay` reuses the previous message, as recovery from a crash does."""
        if not is_replay:
            self.last_message_id += 1
        chat = chat or self.chat
        conversation = self.store.conversations.get_or_create_active(chat.id, chat.tenant, "coder")
        run_context = RunContext(chat, 1, 1, user_id=7, priority=priority)
        tool_context = ToolContext(run_context, conversation, self.last_message_id, 0)
        tools_by_name = {tool.schema.name: tool for tool in build_tools(self.service)}
        return await tools_by_name[name].run(tool_context, arguments)

    def drain_outbox(self):
        texts = []
        while outbound := self.store.outbox.get_next(self.chat.id):
            texts.append(outbound.text)
            self.store.outbox.delete(outbound)
        return texts

    def list_task_runs(self):
        return self.store.inbox.list_open_items(self.chat.id, ["scheduled"])

    def advance_clock(self, seconds):
        """Move the clock, enqueue the due runs, and return the texts that are drained from the outbox."""
        self.now += seconds
        self.service.enqueue_due_schedules()
        return self.drain_outbox()


@pytest.fixture
def harness(tmp_path):
    return ScheduleHarness(tmp_path)


def get_first_timestamp(local_time, timezone):
    """Return the first timestamp at which the wall clock shows `local_time` or a later time."""
    while True:
        timestamp = local_time.replace(tzinfo=timezone).timestamp()
        if datetime.fromtimestamp(timestamp, timezone).replace(tzinfo=None) == local_time:
            return timestamp
        local_time += timedelta(minutes=1)


async def test_reminder_is_confirmed_and_sent_once_without_model(harness):
    await harness.call_tool(when="2027-03-06 09:00", text="call the *dentist*")
    assert harness.drain_outbox() == ["Scheduled. Reminder on Saturday 6 March 2027 at 09:00 CET: call the *dentist*"]
    assert harness.advance_clock(21 * HOUR - 1) == []
    assert harness.advance_clock(1) == ["Reminder: call the *dentist*"]
    harness.restart_service()
    for seconds in (-HOUR, HOUR, DAY):
        assert harness.advance_clock(seconds) == []
    assert harness.service.describe_schedules(OWNER_TENANT) == []
    assert harness.list_task_runs() == []


async def test_missed_task_runs_are_enqueued_once_and_marked_late(harness):
    await harness.call_tool(when="0 8 * * 1-5", text="brief me", task=True)
    assert harness.drain_outbox() == [
        "Scheduled. Task for coder at 08:00 every Monday through Friday, "
        "next on Monday 8 March 2027 at 08:00 CET: brief me"
    ]
    assert harness.advance_clock(7 * DAY) == []
    [item] = harness.store.inbox.list_open_items(harness.chat.id)
    inbound = item.inbound
    assert inbound.kind == "scheduled"
    assert inbound.text == "brief me"
    assert inbound.agents == ("coder",)
    assert inbound.user_id == 7
    assert inbound.preface == "Task (late: it was due on Monday 8 March 2027 at 08:00 CET): brief me"
    assert "late" in inbound.context_text

    harness.store.inbox.finish_item(item.id)
    harness.set_clock("2027-03-15 08:00")
    assert harness.advance_clock(0) == []
    assert "late" not in harness.store.inbox.list_open_items(harness.chat.id)[0].inbound.context_text


async def test_unconsumed_runs_do_not_accumulate(harness):
    await harness.call_tool(when="0 * * * *", text="look", task=True)
    await harness.call_tool(when="0 * * * *", text="drink")
    harness.drain_outbox()
    for _ in range(5):
        harness.now += HOUR
        harness.service.enqueue_due_schedules()
    assert harness.drain_outbox() == ["Reminder: drink"]
    assert len(harness.list_task_runs()) == 1
    assert harness.store.inbox.count_open_items() == 2
    assert harness.advance_clock(HOUR) == ["Reminder: drink"]


async def test_replayed_call_creates_no_duplicate_schedule(harness):
    first_result = await harness.call_tool(when="in 10 minutes", text="tea")
    harness.restart_service()
    assert await harness.call_tool(is_replay=True, when="in 10 minutes", text="tea") == first_result
    assert len(harness.advance_clock(600)) == 2
    assert "It is over" in await harness.call_tool(is_replay=True, when="in 10 minutes", text="tea")
    assert harness.advance_clock(DAY) == []


async def test_storage_error_rolls_back_creation_and_delivery(harness):
    def raise_disk_full(_):
        raise sqlite3.OperationalError("database or disk is full")

    await harness.call_tool(when="in 1 hour", text="tea")
    harness.drain_outbox()
    harness.store.outbox.listeners.append(raise_disk_full)
    with pytest.raises(sqlite3.OperationalError):
        await harness.call_tool(when="in 1 hour", text="cake")
    with pytest.raises(sqlite3.OperationalError):
        harness.advance_clock(HOUR)
    harness.restart_service()
    assert harness.advance_clock(0) == ["Reminder: tea"]


async def test_polling_loop_sends_due_reminder(harness):
    await harness.call_tool(when="in 1 week", text="tea")
    outbox_changed = asyncio.Event()
    harness.store.outbox.listeners.append(lambda _: outbox_changed.set())
    polling_task = asyncio.create_task(harness.service.run())
    await asyncio.sleep(0)
    harness.now += 7 * DAY
    await asyncio.wait_for(outbox_changed.wait(), 30)
    polling_task.cancel()
    assert harness.drain_outbox()[1:] == ["Reminder: tea"]


async def test_only_owning_tenant_lists_and_cancels_schedule(harness):
    other_chat = harness.store.chats.get_or_create("bot", 2, 0, "user2")
    await harness.call_tool(when="0 9 * * *", text="pills")
    assert await harness.call_tool("list_schedules", chat=other_chat) == "Nothing is scheduled."
    for arguments in ({"chat": other_chat, "id": 1}, {"id": 10**30}):
        with pytest.raises(ToolError, match="no schedule"):
            await harness.call_tool("cancel_schedule", **arguments)
    assert not harness.service.cancel_by_id("user2", 1)
    assert (await harness.call_tool("list_schedules")).startswith("1: Reminder at 09:00 every day")
    await harness.call_tool("cancel_schedule", id=1)
    assert [text.split(".")[0] for text in harness.advance_clock(3 * DAY)] == ["Scheduled", "Cancelled"]


@pytest.mark.parametrize(
    ("when", "expected_error"),
    [
        *[(when, "not a time") for when in ("", "soon", "next", "2027-02-30 09:00", "in -5 minutes")],
        *[(when, "not a time") for when in ("61 * * * *", "0 0 30 2 *", "* * * * * *", "every day at nine sharp")],
        *[(when, "has passed") for when in ("2027-03-05 11:59", "in 0 minutes", "1999-01-01T00:00Z")],
        *[(when, "too often") for when in ("* * * * *", "*/4 9 * * 1", "1,59 9,10 * * *")],
        *[(when, "nearer") for when in ("2999-01-01 00:00", "in 999999999 weeks")],
    ],
)
async def test_schedule_tool_rejects_invalid_time(harness, when, expected_error):
    with pytest.raises(UserError, match=expected_error):
        await harness.call_tool(when=when, text="tea")
    assert harness.drain_outbox() == []
    assert harness.service.describe_schedules(OWNER_TENANT) == []


async def test_schedule_tool_limits_recursion_text_length_and_count(harness):
    for arguments in ({"when": "in 1 hour", "task": True}, {"when": "0 9 * * *"}):
        with pytest.raises(ToolError, match="no person began"):
            await harness.call_tool(priority=Priority.SCHEDULED, text="again", **arguments)
    for text in (" ", "x" * 2001):
        with pytest.raises(ToolError, match="what the schedule is for"):
            await harness.call_tool(when="in 1 hour", text=text)
    for _ in range(MAX_SCHEDULES):
        await harness.call_tool(priority=Priority.SCHEDULED, when="in 1 hour", text="tea")
    with pytest.raises(ToolError, match="cancel one first"):
        await harness.call_tool(when="*/5 * * * *", text="tea")


async def test_random_cron_expression_creates_schedule_or_raises_user_error(harness):
    rng = random.Random(1)
    created_count = 0
    for _ in range(600):
        try:
            await harness.call_tool(when=" ".join(rng.choices(CRON_FIELDS, k=5)), text="tea")
        except UserError:
            assert harness.service.describe_schedules(OWNER_TENANT) == []
        else:
            [(schedule_id, _)] = harness.service.describe_schedules(OWNER_TENANT)
            assert harness.service.cancel_by_id(OWNER_TENANT, schedule_id)
            created_count += 1
    assert created_count > 5


@pytest.mark.parametrize(("date", "expected_time"), [("2027-03-28", "03:30 CEST"), ("2027-10-31", "02:30 CEST")])
async def test_confirmation_resolves_nonexistent_and_ambiguous_times(tmp_path, date, expected_time):
    harness = ScheduleHarness(tmp_path, f"{date} 00:00")
    assert expected_time in await harness.call_tool(when=f"{date} 02:30", text="tea")


async def test_transient_clock_skew_neither_skips_nor_repeats_runs(harness):
    await harness.call_tool(when="0 13 * * *", text="tea")
    assert len(harness.advance_clock(HOUR)) == 2
    assert harness.advance_clock(-9000 * DAY + HOUR) == []
    assert harness.advance_clock(9000 * DAY) == []
    assert len(harness.advance_clock(365 * DAY)) == 1
    assert harness.advance_clock(-365 * DAY) == []
    assert "6 March 2027" in harness.service.describe_schedules(OWNER_TENANT)[0][1]
    assert harness.advance_clock(23 * HOUR) == ["Reminder: tea"]
    assert harness.advance_clock(1) == []
    assert harness.advance_clock(DAY) == ["Reminder: tea"]


@pytest.mark.parametrize("seed", range(24))
async def test_runs_occur_once_across_restarts_sleep_and_clock_changes(tmp_path, seed):
    rng = random.Random(seed)
    timezone, edge_date = TIMEZONE_EDGE_DATES[seed % len(TIMEZONE_EDGE_DATES)]
    first_day = datetime.fromisoformat(edge_date) - timedelta(days=1)
    harness = ScheduleHarness(tmp_path, f"{first_day:%F} 12:00", timezone)
    due_times_by_text = {}
    for hour, minute in [(0, 30), (1, 45), (2, 30), (rng.randrange(3, 24), rng.randrange(60))]:
        await harness.call_tool(when=f"{minute} {hour} * * *", text=f"{hour}h")
        local_times = [datetime.combine(first_day + timedelta(days=day), time(hour, minute)) for day in range(400)]
        due_times = [get_first_timestamp(local_time, harness.timezone) for local_time in local_times]
        due_times_by_text[f"{hour}h"] = [due_at for due_at in due_times if due_at > harness.now]
    harness.drain_outbox()

    includes_system_sleep = seed >= 12
    clock_jumps = [-3 * HOUR, -61, 7, 30 * HOUR] if includes_system_sleep else [-900]
    for _ in range(600):
        if rng.random() < 0.02:
            harness.restart_service()
        reminders = harness.advance_clock(rng.choice(clock_jumps) if rng.random() < 0.08 else 300)
        # A run is represented by its text and by whether it is late.
        actual_runs = [(reminder.rpartition(" ")[2], "late" in reminder) for reminder in reminders]
        expected_runs = [
            (text, harness.now - due_times[0] > 120)
            for text, due_times in due_times_by_text.items()
            if due_times[0] <= harness.now
        ]
        assert sorted(actual_runs) == sorted(expected_runs)
        due_times_by_text = {
            text: [due_at for due_at in due_times if due_at > harness.now]
            for text, due_times in due_times_by_text.items()
        }
