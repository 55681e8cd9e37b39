"""Alerts to the owner."""

import sqlite3
from contextlib import suppress

from bot.settings import Settings, get_bot_id
from memory.repositories.chats import OWNER_TENANT
from memory.store import Store


def notify_owner(store: Store, settings: Settings, subject: str, text: str, *, cooldown_seconds: float) -> None:
    """Send `text` to the owner's first private chat with a bot, at most once per `subject` in `cooldown_seconds`."""
    bot_ids = {get_bot_id(token) for token in settings.bot_tokens.values()}
    if not bot_ids:
        return
    with suppress(sqlite3.Error):  # The alert may be about the database itself, and the error is logged in any case.
        chats = [chat for chat in store.chats.list_for_tenant(OWNER_TENANT) if not store.chats.is_local(chat)]
        if chats:
            # An alert for a bot that has been replaced is migrated to the new bot when that starts.
            chat = min(chats, key=lambda chat: (chat.channel not in bot_ids, chat.topic_id))
            store.outbox.add_alert(chat.id, text, subject=subject, now=store.clock(), cooldown_seconds=cooldown_seconds)
