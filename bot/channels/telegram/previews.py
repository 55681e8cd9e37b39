"""Shows the typing indicator and a preview of the reply while a turn runs.

Previews are best effort and may fail or be skipped, because the final reply is delivered through the outbox.

Telegram for Android disables the send button while a draft is active, so a draft is used only while text is streaming.
Status text, stalled text and all previews in groups use a placeholder instead: a silent message that is edited and
finally deleted. Sending the placeholder ends the draft.
"""

import asyncio
import math
import secrets
import sqlite3
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from telegram.error import RetryAfter, TelegramError

from agents.channel import Activity
from bot.channels.telegram.api import NO_LINK_PREVIEW, BotApiClient
from bot.channels.telegram.fragments import build_entities, build_fragments
from bot.channels.telegram.markdown_renderer import StyledText
from memory.repositories.chats import Chat
from memory.store import Store
from runtime.encodings import replace_lone_surrogates

TYPING_INTERVAL_SECONDS = 4  # Telegram shows the typing indicator for 5 seconds.
MAX_REQUESTS_PER_SECOND = 15  # This is half of Telegram's limit for a bot. The other half is reserved for replies.
MAX_STATUS_CHARS = 500
MAX_STATUS_SUFFIX_CHARS = 45  # A status that follows a full fragment must still fit in the message.


@dataclass
class _PreviewState:
    """The preview of the turn that is running in one chat.

    Attributes:
        placeholder_message_id: None if there is no placeholder, and 0 if sending it failed or was skipped.
    """

    chat: Chat
    activity: Activity
    turn_ended: asyncio.Event = field(default_factory=asyncio.Event)
    draft_id: int = field(default_factory=lambda: 1 + secrets.randbelow(2**30))
    has_visible_text: bool = False
    placeholder_message_id: int | None = None


class PreviewManager:
    def __init__(self, api: BotApiClient, store: Store) -> None:
        self._api = api
        self._chats = store.chats
        self._calls = store.calls
        self._states_by_chat_id: dict[int, _PreviewState] = {}
        self._new_states: asyncio.Queue[_PreviewState] = asyncio.Queue()
        self._rate_limiter = asyncio.Semaphore(MAX_REQUESTS_PER_SECOND)

    def set_activity(self, chat: Chat, activity: Activity | None) -> None:
        """Start or update the preview in `chat`, or end it if `activity` is None."""
        if activity is None:
            if state := self._states_by_chat_id.pop(chat.id, None):
                state.turn_ended.set()
        elif chat.id in self._states_by_chat_id:
            self._states_by_chat_id[chat.id].activity = activity
        else:
            state = _PreviewState(chat, activity)
            self._states_by_chat_id[chat.id] = state
            self._new_states.put_nowait(state)

    def get_chat_by_draft_id(self, draft_id: int) -> Chat | None:
        """Return the chat that shows the draft, or None if its turn has ended."""
        return next((state.chat for state in self._states_by_chat_id.values() if state.draft_id == draft_id), None)

    def has_visible_text(self, chat: Chat) -> bool:
        state = self._states_by_chat_id.get(chat.id)
        return state is not None and state.has_visible_text

    async def run(self) -> None:
        """Delete the placeholders that a previous process left behind, and show previews until cancelled."""
        async with asyncio.TaskGroup() as task_group:
            for address, message_id in self._chats.list_placeholders(self._api.bot_id):
                task_group.create_task(self._delete_placeholder_message(address, message_id))
            while True:
                state = await self._new_states.get()
                task_group.create_task(self._run_preview(state))

    async def _run_preview(self, state: _PreviewState) -> None:
        """Refresh one chat's typing indicator and preview, at most once in each send interval, until its turn ends."""
        loop = asyncio.get_running_loop()
        chat = state.chat
        displayed_activity = Activity()
        next_typing_time = loop.time()
        draft_deadline = math.inf
        while not state.turn_ended.is_set():
            if loop.time() >= next_typing_time and not self._calls.list_awaiting_approval(chat.id):
                next_typing_time = loop.time() + TYPING_INTERVAL_SECONDS
                await self._send_typing_action(state)
            interval_seconds = self._api.timing.get_send_interval_seconds(chat.is_group)
            with suppress(TimeoutError):
                await asyncio.wait_for(state.turn_ended.wait(), interval_seconds)
            if state.turn_ended.is_set():
                break
            if state.activity not in (displayed_activity, Activity()):
                displayed_activity = state.activity
                state.has_visible_text |= bool(displayed_activity.partial_text)
                preview = await _render_preview(displayed_activity)
                if chat.is_group or displayed_activity.status:
                    await self._update_placeholder(state, preview)
                    draft_deadline = math.inf
                else:
                    await self._update_draft(state, preview)
                    draft_deadline = loop.time() + self._api.timing.draft_idle_timeout_seconds
            elif loop.time() >= draft_deadline:
                draft_deadline = math.inf
                await self._update_placeholder(state, await _render_preview(displayed_activity))
            elif displayed_activity.status and state.activity != displayed_activity:
                displayed_activity = state.activity
                await self._remove_placeholder(state)
        await self._remove_placeholder(state)

    async def _send_typing_action(self, state: _PreviewState) -> None:
        send_action = partial(self._api.bot.send_chat_action, state.chat.address, "typing", state.chat.topic_id or None)
        await self._try_request(state, send_action)

    async def _update_draft(self, state: _PreviewState, preview: StyledText) -> None:
        send_draft = partial(
            self._api.bot.send_message_draft,
            state.chat.address,
            state.draft_id,
            text=preview.text,
            entities=build_entities(preview) or None,
            message_thread_id=state.chat.topic_id or None,
            api_kwargs={"can_stop": True},
        )
        await self._try_request(state, send_draft)
        await self._remove_placeholder(state)

    async def _update_placeholder(self, state: _PreviewState, preview: StyledText) -> None:
        if state.placeholder_message_id is None:
            await self._create_placeholder(state)
        if state.placeholder_message_id:
            edit_message = partial(
                self._api.bot.edit_message_text,
                chat_id=state.chat.address,
                message_id=state.placeholder_message_id,
                text=preview.text,
                entities=build_entities(preview) or None,
                link_preview_options=NO_LINK_PREVIEW,
            )
            await self._try_request(state, edit_message)

    async def _create_placeholder(self, state: _PreviewState) -> None:
        """Send a placeholder and persist its id. It gets content only afterwards, so content can always be deleted."""
        send_message = partial(
            self._api.bot.send_message,
            state.chat.address,
            "…",
            message_thread_id=state.chat.topic_id or None,
            disable_notification=True,
        )
        message = await self._try_request(state, send_message)
        state.placeholder_message_id = message.id if message else 0
        if state.placeholder_message_id:
            placeholders = self._chats.list_placeholders(self._api.bot_id)
            self._save_placeholders([*placeholders, (state.chat.address, state.placeholder_message_id)])

    async def _remove_placeholder(self, state: _PreviewState) -> None:
        if state.placeholder_message_id:
            await self._delete_placeholder_message(state.chat.address, state.placeholder_message_id)
        state.placeholder_message_id = None

    async def _delete_placeholder_message(self, address: int, message_id: int) -> None:
        with suppress(TelegramError):
            await self._api.call_with_retries(partial(self._api.bot.delete_message, address, message_id), address)
        placeholders = self._chats.list_placeholders(self._api.bot_id)
        self._save_placeholders([placeholder for placeholder in placeholders if placeholder != (address, message_id)])

    def _save_placeholders(self, placeholders: list[tuple[int, int]]) -> None:
        with suppress(sqlite3.OperationalError):
            self._chats.set_placeholders(self._api.bot_id, placeholders)

    async def _try_request[T](self, state: _PreviewState, send_request: Callable[[], Awaitable[T]]) -> T | None:
        """Call `send_request` once. Return None if it fails, the turn has ended, or the chat is rate limited."""
        await self._rate_limiter.acquire()
        if state.turn_ended.is_set() or self._api.get_rate_limit_delay_seconds(state.chat.address):
            self._rate_limiter.release()
            return None
        # Releasing each permit after one second makes the semaphore a limit on requests per second.
        asyncio.get_running_loop().call_later(1, self._rate_limiter.release)
        try:
            return await send_request()
        except RetryAfter as error:
            self._api.record_rate_limit(state.chat.address, error)
        except TelegramError:
            pass
        return None


async def _render_preview(activity: Activity) -> StyledText:
    """Return the last fragment of the partial text followed by the status or an ellipsis, or else the status alone."""
    fragments = await build_fragments(replace_lone_surrogates(activity.partial_text), is_markdown=True)
    status = replace_lone_surrogates(activity.status)
    if not fragments:
        return StyledText(status[:MAX_STATUS_CHARS] or "…")
    last_fragment = fragments[-1]
    suffix = f"\n\n{status[:MAX_STATUS_SUFFIX_CHARS]}" if status else " …"
    return StyledText(last_fragment.text + suffix, last_fragment.spans)
