"""Reminders and scheduled tasks: the tools that manage them, and the polling loop that enqueues their runs."""

import asyncio
import sqlite3
from datetime import datetime
from zoneinfo import ZoneInfo

import structlog

from agents.prompts.no_reply import NO_REPLY_MARKER, append_confirmation_note
from agents.prompts.quoting import quote_untrusted
from agents.prompts.turns import format_due_schedule_note
from agents.tool import Payload, ToolContext, ToolEffect, ToolSpec
from engine.model import Priority
from memory.repositories.chats import OWNER_TENANT, is_group_tenant
from memory.repositories.inbox import InboundMessage
from memory.repositories.messages import StoredMessage
from memory.repositories.provenance import ANY_MESSAGE, RowRef
from memory.repositories.schedules import LATE_THRESHOLD_SECONDS, Schedule, ScheduleRepository
from memory.repositories.users import UserRepository
from memory.scheduling.recurrence import describe_recurrence
from memory.scheduling.schedule_parser import format_timestamp, parse_schedule
from memory.store import Store
from memory.summary_text import list_open_tasks
from runtime.errors import ToolError, UserError

POLL_INTERVAL_SECONDS = 1
STORAGE_RETRY_SECONDS = 30
MAX_SCHEDULES = 50  # The limit is per tenant.
MAX_SCHEDULE_TEXT_CHARS = 2000
MAX_LISTED_OPEN_TASKS = 30
DUPLICATE_TOLERANCE_SECONDS = 3600
SNOOZE_OPTIONS = {"Snooze 1 hour": "in 1 hour", "Tomorrow": "tomorrow"}


class ScheduleService:
    """Manages schedules for the model's tools and for the chat commands."""

    def __init__(self, store: Store, users: UserRepository, default_timezone: ZoneInfo) -> None:
        self._store = store
        self._repository = ScheduleRepository(store, users, default_timezone, self._enqueue_run)

    async def run(self) -> None:
        # Polling is deliberate. A monotonic timer does not advance while the machine sleeps, and a wall-clock timer,
        # such as APScheduler's, stalls for as long as the clock is set back.
        while True:
            try:
                self.enqueue_due_schedules()
            except sqlite3.OperationalError as error:
                structlog.get_logger().warning("schedule_enqueue_failed", error=str(error))
                await asyncio.sleep(STORAGE_RETRY_SECONDS)
            await asyncio.sleep(POLL_INTERVAL_SECONDS)

    def enqueue_due_schedules(self) -> None:
        self._repository.enqueue_due_runs()

    def describe_schedules(self, tenant: str) -> list[tuple[int, str]]:
        """Return the id and the description of each of the tenant's active schedules."""
        return [(schedule.id, self._format_schedule(schedule)) for schedule in self._repository.list_for_tenant(tenant)]

    def describe_created_after(self, question: StoredMessage) -> list[tuple[int, str]]:
        """Describe the schedules that were created after `question` in its conversation."""
        tenant = question.tenant
        schedules = [
            schedule for schedule in self._repository.list_for_tenant(tenant) if schedule.message_id > question.id
        ]
        messages = self._store.messages.get_many(tenant, [schedule.message_id for schedule in schedules])
        message_ids = {message.id for message in messages if message.conversation_id == question.conversation_id}
        return [
            (schedule.id, self._format_schedule(schedule))
            for schedule in schedules
            if schedule.message_id in message_ids
        ]

    def describe_suspended_in_other_tenants(self, tenant: str) -> list[tuple[int, str]]:
        """Describe other tenants' suspended schedules for the owner. Their text is private, so it is omitted."""
        descriptions = []
        for schedule in self._repository.list_suspended():
            if schedule.tenant != tenant:
                chat_label = "a group" if is_group_tenant(schedule.tenant) else "private"
                description = f"{self._format_heading(schedule)}, made by {schedule.user_id} in {chat_label}"
                descriptions.append((schedule.id, description))
        return descriptions

    def cancel_by_id(self, tenant: str, schedule_id: int, *, include_suspended: bool = False) -> bool:
        """End the schedule, and return whether it existed. `include_suspended` extends this to other tenants."""
        schedules = self._repository.list_for_tenant(tenant)
        if include_suspended:
            schedules += self._repository.list_suspended()
        for schedule in schedules:
            if schedule.id == schedule_id:
                self._repository.end_schedule(schedule)
                return True
        return False

    def recompute_due_times(self, tenant: str) -> None:
        self._repository.recompute_due_times(tenant)

    def cancel_user_schedules(self, user_id: int) -> None:
        self._repository.end_user_schedules(user_id)

    def snooze_reminder(self, tenant: str, schedule_id: int, when: str, user_name: str) -> tuple[str, RowRef]:
        """Postpone a reminder, and return the reply with the row that it quotes. `user_name` is set only in a group."""
        reminder = self._get_reminder(tenant, schedule_id)
        due_at, recurrence = parse_schedule(when, self._store.clock(), self._repository.get_timezone(tenant))
        if recurrence:
            raise UserError(f"A snooze comes once: try /snooze {schedule_id} in 20 minutes.")
        snoozed_run = self._repository.snooze_reminder(reminder, due_at)
        status = f"It is now schedule {snoozed_run.id}, {self._format_heading(snoozed_run)}"
        self._enqueue_history_event(snoozed_run, f"{user_name or 'The user'} has snoozed this. {status}")
        return f"Snoozed. {self._format_schedule(snoozed_run)}", snoozed_run.ref

    def mark_done(self, tenant: str, schedule_id: int, user_name: str) -> tuple[str, RowRef]:
        """Complete a reminder, and return the reply with the row that it quotes. `user_name` is set only in a group."""
        reminder = self._get_reminder(tenant, schedule_id)
        self._repository.mark_done(reminder)
        self._enqueue_history_event(reminder, f"{user_name or 'The user'} has marked this reminder as done")
        attribution = f" by {user_name}" if user_name else ""
        return f"Done{attribution}: {reminder.text}", reminder.ref

    async def _get_task_payload(self, tool_context: ToolContext, when: str, text: str, task: bool) -> Payload:
        """Return the text of a valid new task. A reminder has no payload, because it does not run the model."""
        if not task or self._repository.find_id_by_call(tool_context.message_id, tool_context.call_index):
            return ""
        return self._build_schedule(tool_context, when, text.strip(), is_task=True).text

    @ToolSpec(
        name="schedule",
        effect=ToolEffect.INSTRUCT,
        idempotent=True,
        priority=150,
        invalidates=("list_schedules",),
        get_payload=_get_task_payload,
    )
    async def create_schedule(self, tool_context: ToolContext, when: str, text: str, task: bool = False) -> str:
        """Send text as a reminder, or with task=true do what it says then. It confirms itself: do not announce it.
        when: local 'YYYY-MM-DD HH:MM', 'in 20 minutes', 'every other Tuesday at 9:00', or cron."""
        tenant = tool_context.conversation.tenant
        schedule_id = self._repository.find_id_by_call(tool_context.message_id, tool_context.call_index)
        if not schedule_id:
            schedule = self._build_schedule(tool_context, when, text.strip(), is_task=task)
            with self._store.db.begin_transaction():
                self._end_abandoned_duplicates(schedule)
                timezone = self._repository.get_timezone(tenant)
                sender_due_at, _ = parse_schedule(when, self._get_request_time(tool_context), timezone)
                schedule = self._repository.add(schedule, sender_due_at)
                confirmation = f"Scheduled. {self._format_schedule(schedule)}"
                self._store.outbox.add(schedule.chat_id, confirmation, sources=[schedule.ref])
            schedule_id = schedule.id
        description = dict(self.describe_schedules(tenant)).get(schedule_id, "It is over.")
        return _format_confirmed_result(tool_context, f"Schedule {schedule_id} is made. {description}")

    @ToolSpec(name="list_schedules", effect=ToolEffect.READ, idempotent=True, priority=70)
    async def list_schedules(self, tool_context: ToolContext) -> str:
        """List reminders, and the open tasks of all conversations."""
        tenant = tool_context.conversation.tenant
        lines = [f"{schedule_id}: {description}" for schedule_id, description in self.describe_schedules(tenant)]
        if not lines:
            lines.append("Nothing is scheduled.")
        if task_lines := self._format_open_tasks(tenant):
            tool_context.quoted_message_ids.append(ANY_MESSAGE.id)  # A summary may quote any message.
            lines.append(quote_untrusted("open tasks", "\n".join(task_lines[:MAX_LISTED_OPEN_TASKS])))
            if len(task_lines) > MAX_LISTED_OPEN_TASKS:
                lines.append(f"These are the latest {MAX_LISTED_OPEN_TASKS} of {len(task_lines)}.")
        return "\n".join(lines)

    @ToolSpec(
        name="cancel_schedule", effect=ToolEffect.WRITE, idempotent=True, priority=60, invalidates=("list_schedules",)
    )
    async def cancel_schedule(self, tool_context: ToolContext, id: int) -> str:
        """Cancel by the id in list_schedules. To move one, cancel it and make another."""
        tenant = tool_context.conversation.tenant
        description = dict(self.describe_schedules(tenant)).get(id)
        if not description:
            raise ToolError(f"There is no schedule {id}, or it is over: list_schedules gives the ids.")
        with self._store.db.begin_transaction():
            self.cancel_by_id(tenant, id)
            self._store.outbox.add(
                tool_context.run_context.chat.id, f"Cancelled. {description}", sources=[RowRef("schedules", id)]
            )
        return _format_confirmed_result(tool_context, f"Schedule {id} is cancelled.")

    def _build_schedule(self, tool_context: ToolContext, when: str, text: str, *, is_task: bool) -> Schedule:
        """Validate the tool's arguments, and return a schedule that is not stored yet."""
        run_context = tool_context.run_context
        tenant = tool_context.conversation.tenant
        now = self._store.clock()
        due_at, recurrence = parse_schedule(when, now, self._repository.get_timezone(tenant))
        if not 0 < len(text) <= MAX_SCHEDULE_TEXT_CHARS:
            raise ToolError(f"Say what the schedule is for, in at most {MAX_SCHEDULE_TEXT_CHARS} characters.")
        # A one-time reminder never runs the model, so this rule prevents schedules from creating others without bound.
        if run_context.priority != Priority.INTERACTIVE and (is_task or recurrence):
            raise ToolError("A turn that no person began can only set single reminders: ask the user for the rest.")
        if len(self._repository.list_for_tenant(tenant)) >= MAX_SCHEDULES:
            raise ToolError(f"There are {MAX_SCHEDULES} schedules already, which is the limit: cancel one first.")
        # A subagent's schedule belongs to the outermost caller, which is the agent that is in the chat.
        agent = run_context.callers[0] if run_context.callers else tool_context.conversation.agent
        return Schedule(
            id=0,
            tenant=tenant,
            chat_id=run_context.chat.id,
            agent=agent,
            user_id=run_context.user_id,
            message_id=tool_context.message_id,
            call_index=tool_context.call_index,
            text=text,
            is_task=is_task,
            recurrence=recurrence,
            due_at=due_at,
            planned_at=now,
            queued_row_id=0,
        )

    def _end_abandoned_duplicates(self, new_schedule: Schedule) -> None:
        """End the equivalent schedules of abandoned branches, so that /retry or /undo does not double a reminder."""
        for schedule in self._repository.list_for_tenant(new_schedule.tenant):
            is_duplicate = (
                schedule.text == new_schedule.text
                and schedule.is_task == new_schedule.is_task
                and bool(schedule.recurrence) == bool(new_schedule.recurrence)
                and abs(schedule.due_at - new_schedule.due_at) <= DUPLICATE_TOLERANCE_SECONDS
            )
            if is_duplicate:
                message = self._store.messages.get(schedule.tenant, schedule.message_id)
                if message and message.is_abandoned:
                    self._repository.end_schedule(schedule)

    def _get_request_time(self, tool_context: ToolContext) -> float:
        """Return the sender's timestamp of the message that started the turn, or the local time if that is earlier."""
        run_context = tool_context.run_context
        items = self._store.inbox.list_open_items(run_context.chat.id, limit=1, after_id=run_context.inbox_item_id - 1)
        return min([self._store.clock(), *(item.inbound.sent_at for item in items)])

    def _get_reminder(self, tenant: str, schedule_id: int) -> Schedule:
        reminder = self._repository.get_reminder(tenant, schedule_id)
        if not reminder:
            raise UserError("That reminder is done, cancelled or forgotten: ask for a new one.")
        return reminder

    def _enqueue_run(self, schedule: Schedule) -> None:
        """Add a due task to the inbox, or a due reminder to the outbox."""
        now = self._store.clock()
        due_time = format_timestamp(schedule.due_at, self._repository.get_timezone(schedule.tenant))
        delay_note = f" (late: it was due on {due_time})" if now - schedule.due_at > LATE_THRESHOLD_SECONDS else ""
        if schedule.is_task:
            inbound = InboundMessage(
                "scheduled",
                schedule.text,
                now,
                user_id=schedule.user_id,
                is_from_owner=schedule.tenant == OWNER_TENANT,
                context_text=format_due_schedule_note(
                    schedule_id=schedule.id, delay_note=delay_note, silence_token=NO_REPLY_MARKER
                ),
                agents=(schedule.agent,),
                preface=f"Task{delay_note}: {schedule.text}" if delay_note else "",
            )
            self._store.inbox.add(schedule.chat_id, inbound, sources=[schedule.ref])
        else:
            status = f"Schedule {schedule.id} goes on repeating" if schedule.recurrence else "It will not come again"
            self._enqueue_history_event(schedule, f"This reminder was sent to the user{delay_note}. {status}")
            buttons = [("Done", f"/done {schedule.id}")]
            buttons += [(label, f"/snooze {schedule.id} {when}") for label, when in SNOOZE_OPTIONS.items()]
            self._store.outbox.add(
                schedule.chat_id, f"Reminder{delay_note}: {schedule.text}", buttons=buttons, sources=[schedule.ref]
            )

    def _enqueue_history_event(self, reminder: Schedule, description: str) -> None:
        """Record an event in the history. It passes through the inbox, so that it waits for a running turn."""
        inbound = InboundMessage("reminder", reminder.text, self._store.clock(), "Pinyon", context_text=description)
        self._store.inbox.add(reminder.chat_id, inbound, sources=[reminder.ref])

    def _format_open_tasks(self, tenant: str) -> list[str]:
        """Return a line for each open task in the tenant's summaries.

        Each line has a date, because the summary of an inactive conversation may list tasks that have since been done.
        """
        timezone = self._repository.get_timezone(tenant)
        lines_by_task: dict[str, str] = {}
        for overview in self._store.summaries.list_overviews(tenant):
            date = datetime.fromtimestamp(overview.last_used_at or self._store.clock(), timezone).date()
            for task in list_open_tasks(overview.summary):
                lines_by_task.setdefault(task, f"- {task} (open on {date}, with {overview.agent})")
        return list(lines_by_task.values())

    def _format_schedule(self, schedule: Schedule) -> str:
        return f"{self._format_heading(schedule)}: {schedule.text}"

    def _format_heading(self, schedule: Schedule) -> str:
        """Return the status, kind, recurrence and due time of `schedule`, without its text."""
        status = "" if self._repository.is_authorized(schedule) else "Suspended: "
        kind = f"Task for {schedule.agent}" if schedule.is_task else "Reminder"
        recurrence = f" {describe_recurrence(schedule.recurrence)}, next" if schedule.recurrence else ""
        due_time = format_timestamp(schedule.due_at, self._repository.get_timezone(schedule.tenant))
        return f"{status}{kind}{recurrence} on {due_time}"


def _format_confirmed_result(tool_context: ToolContext, result: str) -> str:
    """Add that the user has seen a confirmation. A subagent must still answer its caller, so it cannot stay silent."""
    if tool_context.run_context.callers:
        return f"{result}\nThe user has been shown this."
    return append_confirmation_note(result)
