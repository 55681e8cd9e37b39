"""The host's side of terminal chats, which fills the inbox and drains the outbox over the control socket."""

import asyncio
import itertools
import sqlite3
from pathlib import Path

from agents.channel import DISK_FULL_MESSAGE, Activity
from bot.app import App
from bot.channels.terminal import TERMINAL_CAPABILITIES, TERMINAL_CHANNEL
from bot.control.protocol import ControlConnection
from memory.database import is_disk_full_error
from memory.repositories.chats import OWNER_TENANT, Chat
from memory.repositories.inbox import COMMAND_PATTERN, Attachment, InboundMessage
from memory.store import Store
from runtime.errors import UserError
from runtime.serialization import serialize_record
from runtime.tasks import run_until_first_completed

REFRESH_INTERVAL_SECONDS = 0.03
STORAGE_RETRY_SECONDS = 1
# The line editor's history is built from this many conversations, and this many messages of each.
MAX_HISTORY_CONVERSATIONS = 3
MAX_HISTORY_MESSAGES = 200


class TerminalSession:
    """One connected terminal. A message leaves the outbox only when the client acknowledges it."""

    def __init__(self, store: Store, chat: Chat, connection: ControlConnection) -> None:
        self._store = store
        self._chat = chat
        self._connection = connection
        self._last_input_key = ""
        self._last_sent_state: object = None
        self._acknowledged = asyncio.Event()
        self.state_changed = asyncio.Event()
        self.activity: Activity | None = None

    def send_history(self) -> None:
        """Replace the client's input history with the user's messages from the chat's latest conversations."""
        conversations = [
            conversation
            for conversation in self._store.conversations.list_for_tenant(OWNER_TENANT)
            if conversation.chat_id == self._chat.id
        ]
        conversations.sort(key=lambda conversation: conversation.head_id)
        messages = (
            message
            for conversation in conversations[-MAX_HISTORY_CONVERSATIONS:]
            for message in self._store.messages.list_branch(
                OWNER_TENANT, conversation.head_id, limit=MAX_HISTORY_MESSAGES
            )
        )
        self._connection.send_event(history=[message.text for message in messages if message.is_from_user])

    async def receive_input(self) -> None:
        """Add the client's lines to the inbox until it disconnects."""
        while event := await self._connection.receive_event():
            if "shown" in event:
                self._acknowledged.set()
                continue
            text = event["say"]
            key = event["key"]
            inbound = InboundMessage(
                "command" if COMMAND_PATTERN.fullmatch(text) else "message",
                text,
                self._store.clock(),
                is_from_owner=True,
                source_id=key,
            )
            await self._enqueue_inbound(inbound)
            self._last_input_key = key  # The client discards its copy of the line once an idle host reports this key.
            self.state_changed.set()

    async def send_output(self) -> None:
        """Send outbox messages and changes of the activity to the client until cancelled."""
        while True:
            await self._drain_outbox()
            self.state_changed.clear()
            is_busy = self._store.inbox.is_busy(self._chat.id)
            state = serialize_record(self.activity or Activity()) | {"idle": None if is_busy else self._last_input_key}
            if state != self._last_sent_state:
                self._last_sent_state = state
                self._connection.send_event(**state)
            await asyncio.sleep(REFRESH_INTERVAL_SECONDS)
            if not is_busy:
                await self.state_changed.wait()

    async def _enqueue_inbound(self, inbound: InboundMessage) -> None:
        """Add `inbound` to the inbox. While the disk is full, show that as the status and retry."""
        while True:
            try:
                self._store.inbox.add(self._chat.id, inbound, f"{TERMINAL_CHANNEL}:{inbound.source_id}")
            except sqlite3.OperationalError as error:
                if not is_disk_full_error(error):
                    raise
                self.activity = Activity(status=DISK_FULL_MESSAGE)
                self.state_changed.set()
                await asyncio.sleep(STORAGE_RETRY_SECONDS)
            else:
                return

    async def _drain_outbox(self) -> None:
        while outbound := self._store.outbox.get_next(self._chat.id):
            self._acknowledged.clear()
            self._last_sent_state = None
            if outbound.message_id:  # The final reply replaces the partial text.
                self.activity = None
            file_path = outbound.file_path and str(self._store.db.path.parent.absolute() / outbound.file_path)
            self._connection.send_event(
                message=outbound.text, buttons=outbound.buttons, filename=outbound.filename, file=file_path
            )
            await self._acknowledged.wait()
            self._store.outbox.mark_fragment_sent(outbound, f"out{outbound.id}", is_last=True)


class TerminalChannel:
    """The channel of all terminal sessions. It runs only while at least one is connected."""

    name = TERMINAL_CHANNEL
    capabilities = TERMINAL_CAPABILITIES

    def __init__(self, app: App) -> None:
        self._app = app
        self._sessions_by_chat_id: dict[int, TerminalSession] = {}
        self._run_task: asyncio.Task[None] | None = None

    async def run(self) -> None:
        outbox_listeners = self._app.store.outbox.listeners
        erasure_listeners = self._app.background.erasure_service.listeners
        outbox_listeners.append(self._notify_session)
        erasure_listeners.append(self._resend_histories)
        self._app.request_model_load()
        try:
            await asyncio.Event().wait()
        finally:
            outbox_listeners.remove(self._notify_session)
            erasure_listeners.remove(self._resend_histories)

    def list_agents(self) -> list[str]:
        return self._app.context.personas.list_names()

    def show_activity(self, chat: Chat, activity: Activity | None) -> None:
        if session := self._sessions_by_chat_id.get(chat.id):
            session.activity = activity
            session.state_changed.set()

    def report_disk_full(self, chat: Chat) -> None:
        self.show_activity(chat, Activity(status=DISK_FULL_MESSAGE))

    def has_visible_text(self, chat: Chat) -> bool:
        session = self._sessions_by_chat_id.get(chat.id)
        return bool(session and session.activity and session.activity.partial_text)

    async def download_attachment(self, attachment: Attachment, target_path: Path) -> None:
        raise UserError("The terminal sends no files: add them with `pinyon ingest`.")

    async def create_topic(self, chat: Chat, title: str) -> int | None:
        return None

    async def serve_session(self, connection: ControlConnection, agent: str | None, address: int) -> None:
        """Serve one terminal until it disconnects. `agent` overrides the chat's agent for this session only."""
        app = self._app
        chat = self._acquire_unused_chat(address)
        if agent:
            app.store.chats.set_agent(chat, app.context.personas.get(agent).name)
        session = TerminalSession(app.store, chat, connection)
        self._sessions_by_chat_id[chat.id] = session
        try:
            connection.send_event(address=chat.address, agent=agent or chat.agent or self.list_agents()[0])
            session.send_history()
            self._run_task = self._run_task or asyncio.create_task(app.dispatcher.run_channel(self))
            await run_until_first_completed(session.receive_input(), session.send_output())
        finally:
            del self._sessions_by_chat_id[chat.id]
            if self._run_task and not self._sessions_by_chat_id:
                self._run_task.cancel()
                self._run_task = None
            if agent:
                app.store.chats.set_agent(chat, chat.agent)

    def _acquire_unused_chat(self, first_address: int) -> Chat:
        """Return the first chat from `first_address` that has no session, so that terminals do not share replies."""
        chats = (
            self._app.store.chats.get_or_create(TERMINAL_CHANNEL, address, 0, OWNER_TENANT)
            for address in itertools.count(first_address)
        )
        return next(chat for chat in chats if chat.id not in self._sessions_by_chat_id)

    def _resend_histories(self, erased_tenant: str) -> None:
        if erased_tenant == OWNER_TENANT:
            for session in self._sessions_by_chat_id.values():
                session.send_history()

    def _notify_session(self, chat_id: int) -> None:
        if session := self._sessions_by_chat_id.get(chat_id):
            session.state_changed.set()
