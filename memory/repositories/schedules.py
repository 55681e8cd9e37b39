"""Reminders and scheduled tasks. A run is enqueued in the transaction that advances its row, so it occurs once.

A schedule that was planned while the clock was far ahead would not run for a long time. Such a schedule has a fallback
due time in the `state` table. Its row is not corrected, because the current clock may be the one that is wrong.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Annotated
from zoneinfo import ZoneInfo

from memory.repositories.provenance import RowRef, build_message_refs
from memory.repositories.users import UserRepository
from memory.scheduling.recurrence import get_next_run_time
from memory.scheduling.time_expressions import SECONDS_PER_DAY
from memory.store import Store
from runtime.serialization import StoredAs, serialize_record

LATE_THRESHOLD_SECONDS = 120
# If the clock moves back by more than this, its previous value is assumed to have been wrong.
MAX_CLOCK_SKEW_SECONDS = 24 * 3600


@dataclass(frozen=True)
class Schedule:
    id: int
    tenant: Annotated[str, StoredAs("audience")]
    chat_id: Annotated[int, StoredAs("chat")]
    agent: str
    user_id: Annotated[int, StoredAs("person")]
    # The assistant message whose tool call created the schedule.
    message_id: Annotated[int, StoredAs("message")]
    # The index in that message's tool calls. It is negative for the snoozed run of a recurring reminder.
    call_index: Annotated[int, StoredAs("position")]
    text: str
    # A task runs as an agent turn. Otherwise the schedule is a reminder, whose text is sent verbatim.
    is_task: Annotated[bool, StoredAs("task")]
    # A cron expression or an interval, or an empty string for a one-time schedule.
    recurrence: Annotated[str, StoredAs("repeat")]
    due_at: Annotated[float, StoredAs("due")]
    # The time at which `due_at` was computed.
    planned_at: Annotated[float, StoredAs("planned")]
    # The inbox or outbox row of the last run.
    queued_row_id: Annotated[int, StoredAs("queued")]

    @property
    def ref(self) -> RowRef:
        return RowRef("schedules", self.id)


def get_schedule_texts(store: Store, tenant: str) -> dict[RowRef, str]:
    """Return the text of each of the tenant's schedules.

    The text of an ended schedule is empty, but a delivered reminder keeps its text for snoozing until it is done.
    """
    rows = store.db.execute("SELECT id, text FROM schedules WHERE audience = ?", tenant)
    return {RowRef("schedules", row["id"]): row["text"] for row in rows}


class ScheduleRepository:
    """Stores schedules and enqueues the runs that are due."""

    def __init__(
        self, store: Store, users: UserRepository, default_timezone: ZoneInfo, enqueue_run: Callable[[Schedule], None]
    ) -> None:
        """The last row that `enqueue_run` inserts must be the task's inbox row or the reminder's outbox row."""
        self._enqueue_run = enqueue_run
        self._users = users
        self._store = store
        self._db = store.db
        self._default_timezone = default_timezone

    def get_timezone(self, tenant: str) -> ZoneInfo:
        return self._store.timezones.get(tenant, self._default_timezone)

    def recompute_due_times(self, tenant: str) -> None:
        """Move the tenant's recurring schedules to its new time zone. A run that is already due is not changed."""
        now = self._store.clock()
        for schedule in self.list_for_tenant(tenant):
            # Searching from shortly before the old due time keeps a distant first run from moving to the present.
            search_start = max(now, schedule.due_at - SECONDS_PER_DAY)
            due_at = self._compute_next_due_time(schedule, search_start)
            if due_at and schedule.due_at > now:
                self._db.update_row("schedules", schedule.id, due=due_at, planned=now)

    def add(self, schedule: Schedule, sender_due_at: float) -> Schedule:
        """Insert `schedule`, and return it with its assigned id.

        `sender_due_at` is the due time computed from the timestamp of the user's message, which does not depend on the
        local clock. It becomes the fallback due time if the local clock is far ahead.
        """
        columns = serialize_record(schedule) | {"id": None}
        schedule = replace(schedule, id=self._db.insert_row("schedules", **columns))
        is_clock_ahead = schedule.due_at - sender_due_at > MAX_CLOCK_SKEW_SECONDS
        self._set_fallback_due_time(schedule, sender_due_at if is_clock_ahead else None)
        self._store.provenance.add(schedule.ref, build_message_refs([schedule.message_id]))
        return schedule

    def find_id_by_call(self, message_id: int, call_index: int) -> int | None:
        sql = "SELECT id FROM schedules WHERE message = ? AND position = ?"
        schedule_id: int | None = self._db.fetch_value(sql, message_id, call_index)
        return schedule_id

    def list_for_tenant(self, tenant: str) -> list[Schedule]:
        """Return the tenant's schedules that have not ended."""
        return self._select_active("audience = ?", tenant)

    def list_suspended(self) -> list[Schedule]:
        """Return the schedules of unauthorized users and groups. They stay due, and run late if access is restored."""
        return [schedule for schedule in self._select_active("TRUE") if not self.is_authorized(schedule)]

    def is_authorized(self, schedule: Schedule) -> bool:
        return self._users.is_authorized(self._store.chats.get(schedule.chat_id), schedule.user_id)

    def end_user_schedules(self, user_id: int) -> None:
        for schedule in self._select_active("person = ?", user_id):
            self.end_schedule(schedule)

    def end_schedule(self, schedule: Schedule) -> None:
        """Clear the due time and the text. The row remains, so that a replayed tool call creates no duplicate."""
        self._db.update_row("schedules", schedule.id, due=None, text="")
        self._set_fallback_due_time(schedule, None)

    def get_reminder(self, tenant: str, schedule_id: int) -> Schedule | None:
        """Return the reminder if it is active, or has been delivered and is not marked as done."""
        sql = "SELECT * FROM schedules WHERE audience = ? AND id = ? AND NOT task AND text != ''"
        return self._db.fetch_one(Schedule, sql, tenant, schedule_id)

    def snooze_reminder(self, reminder: Schedule, due_at: float) -> Schedule:
        """Move a one-time reminder to `due_at`, or add a one-time run at `due_at` to a recurring reminder."""
        snoozed_run = replace(self._get_one_time_run(reminder), due_at=due_at, planned_at=self._store.clock())
        if not snoozed_run.id:
            snoozed_run = self.add(snoozed_run, due_at)
            self._store.provenance.add(snoozed_run.ref, [reminder.ref])
        self._db.update_row(
            "schedules",
            snoozed_run.id,
            due=due_at,
            planned=snoozed_run.planned_at,
            text=reminder.text,
            chat=reminder.chat_id,
        )
        return snoozed_run

    def mark_done(self, reminder: Schedule) -> None:
        """End a one-time reminder, or only the snoozed run of a recurring reminder."""
        self.end_schedule(self._get_one_time_run(reminder))

    def enqueue_due_runs(self) -> None:
        now = self._store.clock()
        schedules = self._select_active("due <= ? OR planned > ?", now, now + MAX_CLOCK_SKEW_SECONDS)
        for schedule in schedules:
            if (
                schedule.recurrence
                and _is_planned_in_future(schedule, now)
                and schedule.due_at != self._get_fallback_due_time(schedule)
            ):
                # Persist the corrected due time. Otherwise a missed run would be recomputed as the following one.
                self._set_fallback_due_time(schedule, schedule.due_at)
        due_schedules = [schedule for schedule in schedules if schedule.due_at <= now and self.is_authorized(schedule)]
        if due_schedules:
            with self._db.begin_transaction():
                for schedule in due_schedules:
                    self._run_schedule(schedule, now)

    def _get_one_time_run(self, reminder: Schedule) -> Schedule:
        """Return a one-time reminder itself, or the snoozed run of a recurring one, whose id is 0 if it has no row."""
        if not reminder.recurrence:
            return reminder
        call_index = -1 - reminder.call_index
        schedule_id = self.find_id_by_call(reminder.message_id, call_index) or 0
        return replace(reminder, id=schedule_id, call_index=call_index, recurrence="")

    def _select_active(self, condition: str, *parameters: object) -> list[Schedule]:
        sql = f"SELECT * FROM schedules WHERE due IS NOT NULL AND ({condition}) ORDER BY due"
        return [self._correct_clock_skew(schedule) for schedule in self._db.fetch_all(Schedule, sql, *parameters)]

    def _correct_clock_skew(self, schedule: Schedule) -> Schedule:
        """Return `schedule` with its earliest plausible due time if it was planned while the clock was far ahead.

        Otherwise a clock that was briefly a year ahead would suspend a daily schedule for that year.
        """
        now = self._store.clock()
        if not _is_planned_in_future(schedule, now):
            return schedule
        next_due_at = self._compute_next_due_time(schedule, now - LATE_THRESHOLD_SECONDS)
        candidates = (schedule.due_at, self._get_fallback_due_time(schedule), next_due_at)
        return replace(schedule, due_at=min(filter(None, candidates)))

    def _compute_next_due_time(self, schedule: Schedule, after_timestamp: float) -> float | None:
        """Return the first recurrence after `after_timestamp`, or None if there is none."""
        if not schedule.recurrence:
            return None
        return get_next_run_time(schedule.recurrence, after_timestamp, self.get_timezone(schedule.tenant))

    def _get_fallback_due_time(self, schedule: Schedule) -> float | None:
        due_at: float | None = self._db.get_state(_get_fallback_key(schedule))
        return due_at

    def _set_fallback_due_time(self, schedule: Schedule, due_at: float | None) -> None:
        if due_at:
            self._db.set_state(_get_fallback_key(schedule), due_at)
        else:
            self._db.delete_state(_get_fallback_key(schedule))

    def _run_schedule(self, schedule: Schedule, now: float) -> None:
        """Enqueue a run, then advance the schedule to its next due time or end it."""
        queued_row_id = schedule.queued_row_id
        # Runs must not accumulate in the queue while the model or the chat is unavailable.
        if not self._is_last_run_queued(schedule):
            self._enqueue_run(schedule)
            queued_row_id = int(self._db.fetch_value("SELECT last_insert_rowid()"))
        next_due_at = self._compute_next_due_time(schedule, now)
        if not next_due_at:
            self.end_schedule(schedule)
            if not schedule.is_task:
                # A delivered reminder keeps its text, so that it can be snoozed.
                self._db.update_row("schedules", schedule.id, text=schedule.text)
            return
        self._db.update_row("schedules", schedule.id, due=next_due_at, planned=now, queued=queued_row_id)
        if _is_planned_in_future(schedule, now):
            self._set_fallback_due_time(schedule, None)
        elif now - schedule.due_at > MAX_CLOCK_SKEW_SECONDS:
            # Either the daemon was stopped for a long time, or the clock has just jumped ahead.
            self._set_fallback_due_time(schedule, schedule.due_at)

    def _is_last_run_queued(self, schedule: Schedule) -> bool:
        from_clause = "inbox WHERE incoming IS NOT NULL AND" if schedule.is_task else "outbox WHERE"
        return bool(self._db.fetch_value(f"SELECT 1 FROM {from_clause} id = ?", schedule.queued_row_id))


def _is_planned_in_future(schedule: Schedule, now: float) -> bool:
    """Return whether the clock has moved back by more than `MAX_CLOCK_SKEW_SECONDS` since `schedule` was planned."""
    return schedule.planned_at > now + MAX_CLOCK_SKEW_SECONDS


def _get_fallback_key(schedule: Schedule) -> str:
    return f"fallback-due:{schedule.id}"
