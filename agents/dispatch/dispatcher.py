"""Scheduling of inbox items. A chat's items run in order; chats, tasks and urgent commands run concurrently."""

import asyncio
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Protocol

import structlog

from agents.channel import Channel
from agents.context.transcript import TranscriptCache
from agents.dispatch.coalescer import MessageCoalescer
from agents.dispatch.processor import ItemProcessor
from engine.model import ModelError
from memory.database import is_disk_full_error, is_transient_storage_error
from memory.repositories.chats import Chat
from memory.repositories.inbox import SEQUENTIAL_KINDS, InboxItem
from memory.store import Store
from runtime.errors import ActionableError
from runtime.tasks import cancel_and_wait

STORAGE_RETRY_SECONDS = 1


class CommandExecutor(Protocol):
    """The dispatcher's interface to the chat commands, which are implemented in `bot.commands`."""

    def is_urgent(self, item: InboxItem) -> bool:
        """Return whether the command runs immediately even if its chat is busy."""

    def is_slow(self, item: InboxItem) -> bool:
        """Return whether the command may take long, in which case urgent commands do not wait for it."""

    def is_allowed_while_paused(self, item: InboxItem) -> bool:
        """Return whether the command runs even while its tenant is paused."""

    async def run(self, item: InboxItem, chat: Chat, channel: Channel, /) -> None:
        """Run the command, and either finish `item` or advance it to another kind or stage."""


@dataclass(frozen=True)
class RunningItem:
    item: InboxItem
    chat: Chat
    task: asyncio.Task[None]
    is_sequential: bool


class Dispatcher:
    """Starts and cancels the tasks that process inbox items."""

    def __init__(
        self,
        *,
        store: Store,
        processor: ItemProcessor,
        coalescer: MessageCoalescer,
        commands: CommandExecutor,
        transcripts: TranscriptCache,
    ) -> None:
        self._store = store
        self._processor = processor
        self._coalescer = coalescer
        self._commands = commands
        self._transcripts = transcripts
        self.channels: dict[str, Channel] = {}  # The running channels, by name.
        self._running_by_chat_id: dict[int, dict[int, RunningItem]] = {}  # The inner key is the item id.
        self._scheduled_chat_ids: set[int] = set()
        self._paused_tenants: list[str] = []  # A tenant appears once for each active pause.
        store.inbox.listeners.append(self.schedule_dispatch)

    async def run_channel(self, channel: Channel) -> None:
        """Run `channel`, and process the inbox items of its chats until it ends."""
        self.channels[channel.name] = channel
        try:
            for chat_id in self._store.inbox.list_open_chat_ids():
                self.schedule_dispatch(chat_id)
            await channel.run()
        finally:
            self.channels.pop(channel.name, None)

    def schedule_dispatch(self, chat_id: int) -> None:
        """Dispatch the chat's items in the next iteration of the event loop, after any open transaction."""
        if not self._scheduled_chat_ids:
            asyncio.get_running_loop().call_soon(self._dispatch_scheduled_chats)
        self._scheduled_chat_ids.add(chat_id)

    def list_running_items(self) -> list[RunningItem]:
        return [running for running_items in self._running_by_chat_id.values() for running in running_items.values()]

    async def close(self) -> None:
        self.channels.clear()
        await cancel_and_wait(running.task for running in self.list_running_items())

    def cancel_chat_work(self, chat: Chat) -> bool:
        """Cancel the chat's turn and its delegated tasks. Return whether there was anything to cancel."""
        running_items = self._get_running_items(chat.id)
        channel = self.channels[chat.channel]
        can_coalesce = not (channel.has_visible_text(chat) or chat.tenant in self._paused_tenants)
        ingested_items = self._ingest_coalescing_messages(chat, channel) if can_coalesce else []
        cancelled_items = [
            item
            for item in self._store.inbox.list_open_items(chat.id)
            if item.inbound.kind in ("task", "result")
            or item.stage == "answer"
            or (item.id in running_items and item.inbound.kind == "message")
        ]
        for item in cancelled_items:
            self._processor.cancel_item(item, chat, channel)
        for item in (*ingested_items, *cancelled_items):
            if item.id in running_items:
                running_items[item.id].task.cancel()
        return bool(cancelled_items)

    def cancel_unauthorized_work(self, revoked_tenant: str) -> None:
        """Cancel all work that is no longer authorized, and empty the queues of the chats of `revoked_tenant`."""
        store = self._store
        for running in self.list_running_items():
            if not self._processor.is_authorized(running.chat, running.item):
                running.task.cancel()
        for chat in map(store.chats.get, store.inbox.list_open_chat_ids()):
            channel = self.channels.get(chat.channel)
            if channel and not self._processor.is_authorized(chat):
                channel.show_activity(chat, None)
                while chat.tenant == revoked_tenant and (items := store.inbox.list_open_items(chat.id, limit=1)):
                    self._processor.cancel_item(items[0], chat, channel)
        for chat in store.chats.list_for_tenant(revoked_tenant):
            while outbound := store.outbox.get_next(chat.id):
                store.outbox.delete(outbound)

    @contextmanager
    def pause_tenant(self, tenant: str, exempt_item_id: int = 0) -> Iterator[None]:
        """Cancel and hold back the tenant's items, except `exempt_item_id`. They resume from the store on exit."""
        self._paused_tenants.append(tenant)
        for running in self.list_running_items():
            if running.chat.tenant == tenant and running.item.id != exempt_item_id:
                running.task.cancel()
        try:
            yield
        finally:
            self._paused_tenants.remove(tenant)
            for chat in self._store.chats.list_for_tenant(tenant):
                self.schedule_dispatch(chat.id)

    def _get_running_items(self, chat_id: int) -> dict[int, RunningItem]:
        return self._running_by_chat_id.get(chat_id, {})

    def _ingest_coalescing_messages(self, chat: Chat, channel: Channel) -> list[InboxItem]:
        """Store the queued messages that belong to the turn being cancelled, and return their items.

        If they stayed in the queue, they would start the turn again.
        """
        inbox = self._store.inbox
        items = inbox.list_open_items(chat.id, SEQUENTIAL_KINDS, limit=1)
        if not (items and items[0].inbound.kind in ("message", "edit")):
            return []
        if items[0].stage == "intake":
            self._processor.ingestor.ingest_without_attachments(items[0], chat, channel)
        # Other users' messages in between stay queued, so that they are ingested with their attachments.
        while True:
            pending_items = [
                item for item in inbox.list_open_items(chat.id, SEQUENTIAL_KINDS) if item.stage == "answer"
            ]
            coalescing_items = self._coalescer.list_items_to_coalesce(pending_items[-1]) if pending_items else []
            if not coalescing_items:
                return items
            self._processor.ingestor.ingest_without_attachments(coalescing_items[-1], chat, channel)
            items.append(coalescing_items[-1])

    def _dispatch_scheduled_chats(self) -> None:
        chat_ids = self._scheduled_chat_ids
        self._scheduled_chat_ids = set()
        for chat_id in chat_ids:
            self._dispatch_chat(self._store.chats.get(chat_id))

    def _dispatch_chat(self, chat: Chat) -> None:
        if chat.channel not in self.channels or not self._processor.is_authorized(chat):
            return
        inbox = self._store.inbox
        if chat.tenant in self._paused_tenants:
            for item in inbox.list_open_items(chat.id, ["command"]):
                if self._commands.is_allowed_while_paused(item):
                    self._start_item(item, chat, is_sequential=False)
            return
        current_item = self._dispatch_sequential_item(chat)
        is_busy = current_item and (current_item.stage != "command" or self._commands.is_slow(current_item))
        for item in inbox.list_open_items(
            chat.id, ("task", "detached", "command") if is_busy else ("task", "detached")
        ):
            if item.inbound.kind != "command" or self._commands.is_urgent(item):
                self._start_item(item, chat, is_sequential=False)
        if current_item and current_item.stage == "answer" and self._store.calls.list_awaiting_approval(chat.id):
            self._detach_scheduled_items(chat)
        for item in inbox.list_open_items(chat.id, ["aside"], limit=1):
            self._start_item(item, chat, is_sequential=False)

    def _detach_scheduled_items(self, chat: Chat) -> None:
        """Start the chat's queued scheduled tasks concurrently with its turn, which may wait a day for an approval."""
        for item in self._store.inbox.list_open_items(chat.id, ["scheduled"]):
            if item.stage == "intake":
                detached_item = replace(item, inbound=replace(item.inbound, kind="detached"))
                self._start_item(detached_item, chat, is_sequential=False)

    def _dispatch_sequential_item(self, chat: Chat) -> InboxItem | None:
        """Start the chat's next sequential item unless one is running. Return the item that is now running."""
        for running in self._get_running_items(chat.id).values():
            if running.is_sequential:
                self._cancel_if_coalescing(running)
                return running.item
        item = self._select_next_sequential_item(chat)
        if item:
            self._start_item(item, chat, is_sequential=True)
        return item

    def _cancel_if_coalescing(self, running: RunningItem) -> None:
        """Cancel a turn with no visible text if a queued message joins it. It restarts with that message stored."""
        is_too_late = running.task.cancelling() or self.channels[running.chat.channel].has_visible_text(running.chat)
        if not is_too_late and self._coalescer.list_items_to_coalesce(running.item):
            running.task.cancel()

    def _select_next_sequential_item(self, chat: Chat) -> InboxItem | None:
        running_items = self._get_running_items(chat.id)
        open_items = self._store.inbox.list_open_items(chat.id, SEQUENTIAL_KINDS, limit=len(running_items) + 1)
        first_item = next((item for item in open_items if item.id not in running_items), None)
        if first_item is None:
            return None
        if coalescing_items := self._coalescer.list_items_to_coalesce(first_item):
            return coalescing_items[0]
        if first_item.stage != "answer" and chat.is_group:
            # Another agent's reply is stored before any message that has not been ingested yet.
            return next(iter(self._store.inbox.list_open_items(chat.id, ["relay"], limit=1)), first_item)
        return first_item

    def _start_item(self, item: InboxItem, chat: Chat, *, is_sequential: bool) -> None:
        """Start a task for `item`, unless it has one already."""
        if item.id in self._get_running_items(chat.id):
            return
        channel = self.channels[chat.channel]
        running = RunningItem(item, chat, asyncio.create_task(self._run_item(item, chat, channel)), is_sequential)
        self._running_by_chat_id.setdefault(chat.id, {})[item.id] = running
        running.task.add_done_callback(lambda _: self._handle_task_done(running, channel))

    def _handle_task_done(self, running: RunningItem, channel: Channel) -> None:
        chat_id = running.chat.id
        item_id = running.item.id
        del self._running_by_chat_id[chat_id][item_id]
        if not self._running_by_chat_id[chat_id]:
            del self._running_by_chat_id[chat_id]
        open_items = self._store.inbox.list_open_items(chat_id, limit=1, after_id=item_id - 1)
        has_next_stage = running.item.stage != "answer" and any(item.id == item_id for item in open_items)
        if running.is_sequential and not has_next_stage:
            channel.show_activity(running.chat, None)
        self.schedule_dispatch(chat_id)

    async def _run_item(self, item: InboxItem, chat: Chat, channel: Channel) -> None:
        """Run the item's stage. An error message goes to the outbox, and never into the history."""
        try:
            if error_message := await self._run_stage(item, chat, channel):
                reply_to_source_id = item.inbound.source_id if chat.is_group else ""
                with self._store.db.begin_transaction():
                    self._processor.ingestor.ingest_failed_item(item, chat, channel)
                    self._store.outbox.add(chat.id, error_message, reply_to_source_id=reply_to_source_id)
                    self._store.inbox.set_pending_conversations(item.id, list(item.pending_conversation_ids[1:]))
        except (sqlite3.Error, OSError) as error:
            # The item is still open, so it is retried until the write succeeds.
            structlog.get_logger().error("storage_write_failed", cause=str(error))
            if is_disk_full_error(error) and not item.inbound.policy.is_passive:
                channel.report_disk_full(chat)
            self._transcripts.evict_all()
            await asyncio.sleep(STORAGE_RETRY_SECONDS)

    async def _run_stage(self, item: InboxItem, chat: Chat, channel: Channel) -> str:
        """Run the item's current stage. Return an error message for the user, or an empty string on success."""
        if not self._processor.is_authorized(chat, item):
            self._processor.reject_item(item, chat)
            return ""
        try:
            if item.stage == "command":
                await self._commands.run(item, chat, channel)
            else:
                await self._processor.process_item(item, chat, channel)
        except (ActionableError, ModelError) as error:
            return str(error)
        except Exception as error:
            if is_transient_storage_error(error):
                raise
            structlog.get_logger().exception("inbox_item_failed", item_id=item.id)
            self._transcripts.evict_all()
            return f"Something went wrong inside Pinyon ({type(error).__name__}), and its log has the details."
        return ""
