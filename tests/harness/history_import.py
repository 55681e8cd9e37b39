"""Runs `pinyon import` against an in-process application, and builds small ChatGPT exports."""

import json

from bot.cli.history_import import send_history
from bot.control.handlers import build_handlers
from bot.control.locks import Rank
from memory.repositories.chats import OWNER_TENANT

MAY_2024_TIMESTAMP = 1_714_557_600  # 2024-05-01 10:00 UTC


async def import_history(app, path, agent=None, on_progress=lambda *_: None):
    """Import the export at `path`, and return the text of the report."""

    async def call_handler(operation, **arguments):
        handler = build_handlers(app, Rank.DAEMON)[operation]
        decoded_arguments = json.loads(json.dumps(arguments))  # The control socket serializes arguments as JSON.
        return await handler(None, **decoded_arguments)

    report = await send_history(call_handler, path, agent, on_progress)
    return report.render_text()


def list_stored_messages(app):
    """Return the owner's stored messages, excluding memos."""
    pages = app.store.messages.iter_pages(OWNER_TENANT)
    return [message for page in pages for message in page if message.role != "memo"]


def list_extraction_backlog(app):
    """Return the texts of the owner's messages that await fact extraction."""
    message_ids = app.store.pending_extractions.list_backlog_ids(OWNER_TENANT, 999)
    return [message.text for message in app.store.messages.get_many(OWNER_TENANT, message_ids)]


def build_chatgpt_message(role, *parts, content_type="text", **extra_fields):
    return {
        "author": {"role": role},
        "content": {"content_type": content_type, "parts": list(parts)},
        "recipient": "all",
    } | extra_fields


def build_chatgpt_conversation(key, title, *messages, created_at=MAY_2024_TIMESTAMP):
    """Return a linear conversation. A string in `messages` has the user role at even indexes, and else assistant."""
    mapping = {"root": {"id": "root", "message": None, "parent": None}}
    last_node_id = "root"
    for index, message in enumerate(messages):
        if isinstance(message, str):
            role = "assistant" if index % 2 else "user"
            message = build_chatgpt_message(role, message)
        node_id = f"{key}-{index}"
        mapping[node_id] = {"message": {"create_time": created_at + index + 0.5} | message, "parent": last_node_id}
        last_node_id = node_id
    return {
        "title": title,
        "create_time": created_at,
        "mapping": mapping,
        "current_node": last_node_id,
        "conversation_id": key,
    }
