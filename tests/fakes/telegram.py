"""A fake Bot API server on loopback that tracks update offsets, enforces Telegram's limits and returns its errors.

    async with FakeTelegram() as telegram:
        bot = telegram.add_bot()  # Settings: api_url=telegram.url, bot_token=bot.token
        ann = bot.get_private_user(7, "Ann")
        ann.send_text("hello")
        reply = await ann.wait_for_reply()
        ann.press_button(reply, "Approve")
        bob = telegram.create_group(bot).get_user(8, "Bob")
        bot.inject_fault("sendMessage", "429", skip_count=1)

The server runs on the test's event loop, so a test that starts a daemon must wait for it asynchronously.
"""

import asyncio
import itertools
import json
import re
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from aiohttp import web

from tests.harness.polling import DEFAULT_TIMEOUT_SECONDS, wait_until

MEGABYTE = 1024 * 1024
MAX_TEXT_UTF16_UNITS = 4096
MAX_ENTITY_COUNT = 100
MAX_BUTTON_COUNT = 100
MAX_CALLBACK_DATA_BYTES = 64
MAX_POLL_TIMEOUT_SECONDS = 50
MAX_MESSAGES_PER_WINDOW = 20
PRIVATE_RATE_WINDOW_SECONDS = 20
GROUP_RATE_WINDOW_SECONDS = 60
SUPERGROUP_ID_OFFSET = -1_000_000_000_000
TOPIC_ICON_COLOR = 7322096
JSON_ENCODED_PARAMETERS = {
    "allowed_updates",
    "can_stop",
    "chat_id",
    "commands",
    "disable_notification",
    "draft_id",
    "entities",
    "limit",
    "link_preview_options",
    "message_id",
    "message_thread_id",
    "offset",
    "reply_markup",
    "reply_parameters",
    "timeout",
}
# The name of each group is the type of the entity that Telegram detects.
ENTITY_PATTERN = re.compile(r"(?P<bot_command>^/\w+(@\w+)?)|(?P<mention>(?<!\w)@\w+)", re.ASCII)


class ApiError(Exception):
    """An error response of the Bot API."""

    def __init__(self, error_code, description, **parameters):
        self.body = {"ok": False, "error_code": error_code, "description": description}
        if parameters:
            self.body["parameters"] = parameters


def build_bad_request_error(description, **parameters):
    return ApiError(400, f"Bad Request: {description}", **parameters)


def build_user_payload(user_id, name):
    return {"id": user_id, "is_bot": False, "first_name": name}


def count_utf16_units(text):
    return len(text.encode("utf-16-le", "surrogatepass")) // 2


def validate_text(text, entities):
    """Return the message fields that Telegram stores, or raise ApiError if it rejects `text` or `entities`."""
    if not text.strip():
        raise build_bad_request_error("message text is empty")
    text_length = count_utf16_units(text)
    if text_length > MAX_TEXT_UTF16_UNITS:
        raise build_bad_request_error("message is too long")
    for entity in entities:
        if entity["offset"] < 0 or entity["length"] <= 0 or entity["offset"] + entity["length"] > text_length:
            raise build_bad_request_error("can't parse entities: entity is out of the text's bounds")
        if entity["type"] == "text_link" and "." not in (urlsplit(entity["url"]).hostname or "").strip("."):
            raise build_bad_request_error(f"entity URL '{entity['url']}' is invalid: Wrong HTTP URL")
    content = {"text": text}
    if entities:
        content["entities"] = list(entities)[:MAX_ENTITY_COUNT]
    return content


@dataclass(eq=False)
class FakeMessage:
    """The current state of a message from a user or a bot.

    Attributes:
        content: The Bot API fields that hold the message's content, such as "text" or "document".
        ids_by_bot: The message id for each bot id. Outside supergroups, every account has its own id sequence.
        bot: The bot that sent the message, or None if a user did.
    """

    chat: FakeChat
    sender: dict
    topic_id: int
    content: dict
    ids_by_bot: dict
    reply_to: FakeMessage | None = None
    bot: FakeBot | None = None
    file_bytes: bytes = b""
    date: int = field(default_factory=lambda: int(time.time()))
    sent_at: float = field(default_factory=time.monotonic)

    @property
    def text(self):
        return self.content.get("text", self.content.get("caption", ""))

    @property
    def entities(self):
        return self.content.get("entities", [])

    @property
    def filename(self):
        return self.content.get("document", {}).get("file_name", "")

    @property
    def buttons(self):
        """The callback data of each button, keyed by label."""
        rows = self.content.get("reply_markup", {}).get("inline_keyboard", [])
        return {button["text"]: button["callback_data"] for row in rows for button in row}

    def to_payload(self, bot, is_nested=False):
        """Return the Bot API object that `bot` receives. A nested message omits its own reply target."""
        payload = {
            "message_id": self.ids_by_bot.get(bot.id, 0),
            "date": self.date,
            "chat": self.chat.payload,
            "from": self.sender,
        }
        if self.topic_id:
            payload |= {"message_thread_id": self.topic_id, "is_topic_message": True}
        elif self.reply_to and self.chat.payload["type"] == "supergroup":
            payload["message_thread_id"] = self.reply_to.ids_by_bot.get(bot.id, 0)
        # In a topic, Telegram marks every message that is not a reply as a reply to the topic's creation.
        reply_target = self.reply_to or self.chat.topics.get(self.topic_id)
        if reply_target and not is_nested:
            payload["reply_to_message"] = reply_target.to_payload(bot, is_nested=True)
        return payload | self.content

    def __repr__(self):
        return f"<{self.sender['first_name']}: {self.text[:300]!r}>"


class FakeChat:
    """A private chat or a group.

    Attributes:
        topics: The service message that created each topic, keyed by topic id.
        previews: The (topic id, text) of every draft and of every edit by a bot.
        drafts: The active draft, keyed by topic id. On Android it disables the send button until a message ends it.
        chat_action_topic_ids: The topic id of every chat action that was received.
    """

    def __init__(self, telegram, payload, bots):
        self.telegram = telegram
        self.payload = payload
        self.bots = []
        self.messages = []
        self.topics = {}
        self.previews = []
        self.drafts = {}
        self.chat_action_topic_ids = []
        self.is_blocked = False
        self.message_id_counter = itertools.count(1)
        for bot in bots:
            self.register_bot(bot)

    @property
    def id(self):
        return self.payload["id"]

    def register_bot(self, bot):
        """Make `bot` a member without sending it an update."""
        self.bots.append(bot)
        bot.chats[self.id] = self

    def get_user(self, user_id, name="Ann", topic_id=0):
        return FakeUser(self, build_user_payload(user_id, name), topic_id)

    def post_message(self, sender, topic_id, content, **message_fields):
        """Append a message to the chat without delivering an update, and return it."""
        shared_id = next(self.message_id_counter) if self.payload["type"] == "supergroup" else None
        ids_by_bot = {bot.id: shared_id or next(bot.message_id_counter) for bot in self.bots}
        message = FakeMessage(self, sender, topic_id, content, ids_by_bot, **message_fields)
        self.messages.append(message)
        return message

    def create_topic(self, sender, name):
        """Create a topic, and return the service message that announces it."""
        message = self.post_message(sender, 0, {"forum_topic_created": {"name": name, "icon_color": TOPIC_ICON_COLOR}})
        message.topic_id = max(message.ids_by_bot.values()) + 1  # Adding 1 avoids id 1, which is the General topic.
        self.topics[message.topic_id] = self.messages.pop()
        return message

    def deliver_update(self, message, update_type="message"):
        """Send `message` to each bot in the chat whose privacy mode allows it."""
        is_service_message = not {"text", "caption"} & message.content.keys()
        for bot in self.bots:
            is_addressed = message.text.startswith("/") or (message.reply_to and message.reply_to.bot is bot)
            if self.payload["type"] == "private" or bot.can_read_group_messages or is_addressed or is_service_message:
                bot.push_update({update_type: message.to_payload(bot)})

    def upgrade_to_supergroup(self, user):
        """Upgrade the group on behalf of `user`. It gets a new chat id, and its message ids restart at 1."""
        old_chat_id = self.id
        new_chat_id = SUPERGROUP_ID_OFFSET + old_chat_id
        self.deliver_update(self.post_message(user.payload, 0, {"migrate_to_chat_id": new_chat_id}))
        self.payload = self.payload | {"id": new_chat_id, "type": "supergroup"}
        for message in self.messages:
            message.ids_by_bot = {}
        for bot in self.bots:
            bot.migrated_chat_ids[old_chat_id] = new_chat_id
            bot.chats[new_chat_id] = bot.chats.pop(old_chat_id)
        self.deliver_update(self.post_message(user.payload, 0, {"migrate_from_chat_id": old_chat_id}))


class FakeUser:
    """One user in one chat or topic. A `content` argument holds additional Bot API fields, such as `caption`."""

    def __init__(self, chat, payload, topic_id=0):
        self.chat = chat
        self.payload = payload
        self.topic_id = topic_id
        self._read_messages = {message for message in chat.messages if message.bot}

    @property
    def draft(self):
        return self.chat.drafts.get(self.topic_id)

    @property
    def received_messages(self):
        """The messages that bots sent to this topic, excluding silent ones such as placeholders."""
        return [
            message
            for message in self.chat.messages
            if message.bot and message.topic_id == self.topic_id and message not in message.bot.silent_messages
        ]

    @property
    def received_texts(self):
        return [message.text for message in self.received_messages]

    @property
    def silent_notices(self):
        """The chat's silent messages that have a button."""
        return [
            message
            for message in self.chat.messages
            if message.bot and message in message.bot.silent_messages and message.buttons
        ]

    def send_message(self, reply_to=None, **content):
        """Send a message of any type, given as its Bot API fields."""
        message = self.chat.post_message(self.payload, self.topic_id, content, reply_to=reply_to)
        self.chat.deliver_update(message)
        return message

    def send_text(self, text, reply_to=None, **content):
        """Send `text` with the command and mention entities that Telegram would detect in it."""
        entities = [
            {"type": match.lastgroup, "offset": count_utf16_units(text[: match.start()]), "length": len(match[0])}
            for match in ENTITY_PATTERN.finditer(text)
        ]
        if entities:
            content.setdefault("entities", entities)
        return self.send_message(reply_to, text=text, **content)

    def forward_text(self, text, origin="Someone"):
        forward_origin = {"type": "hidden_user", "date": 1700000000, "sender_user_name": origin}
        return self.send_text(text, forward_origin=forward_origin)

    def edit_message(self, message, text):
        field_name = "text" if "text" in message.content else "caption"
        message.content = message.content | {field_name: text, "edit_date": int(time.time())}
        self.chat.deliver_update(message, "edited_message")

    def send_document(self, name, data, **content):
        document = self.chat.telegram.store_file(data) | {"file_name": name}
        return self.send_message(document=document, **content)

    def send_voice(self, data, **content):
        voice = self.chat.telegram.store_file(data) | {"duration": 3, "mime_type": "audio/ogg"}
        return self.send_message(voice=voice, **content)

    def send_image(self, data, **content):
        photo_sizes = [
            self.chat.telegram.store_file(image_bytes) | {"width": side_pixels, "height": side_pixels}
            for image_bytes, side_pixels in [(b"thumbnail", 90), (data, 1280)]
        ]
        return self.send_message(photo=photo_sizes, **content)

    def press_button(self, message, label):
        """Press a button of `message`, and return the id of the callback query."""
        query = {
            "id": str(next(self.chat.telegram.id_counter)),
            "from": self.payload,
            "chat_instance": str(self.chat.id),
            "message": message.to_payload(message.bot),
            "data": message.buttons[label],
        }
        message.bot.push_update({"callback_query": query})
        return query["id"]

    def press_stop(self, draft):
        assert draft["can_stop"], f"draft {draft['id']} has no stop button"
        stop_event = {"chat": self.chat.payload, "draft_id": str(draft["id"])}
        self.chat.bots[0].push_update({"stopped_message_generation": stop_event})

    def add_bot(self, bot):
        """Add `bot` to this group, with the membership update and the service message that Telegram sends."""
        self.chat.register_bot(bot)
        membership_change = {
            "chat": self.chat.payload,
            "from": self.payload,
            "date": int(time.time()),
            "old_chat_member": {"status": "left", "user": bot.payload},
            "new_chat_member": {"status": "member", "user": bot.payload},
        }
        bot.push_update({"my_chat_member": membership_change})
        self.send_message(new_chat_members=[bot.payload])

    def create_topic(self, name="Topic"):
        """Create a topic, and return this user in it."""
        service_message = self.chat.create_topic(self.payload, name)
        self.chat.deliver_update(service_message)
        return self.with_topic(service_message.topic_id)

    def with_topic(self, topic_id):
        """Return this user in another topic, with all of its messages unread."""
        user = FakeUser(self.chat, self.payload, topic_id)
        user._read_messages.clear()
        return user

    def mark_all_read(self):
        self._read_messages.update(self.received_messages)

    async def wait_for_reply(self, containing="", timeout_seconds=DEFAULT_TIMEOUT_SECONDS):
        """Wait for the first unread bot message whose text includes `containing`, mark it as read, and return it."""

        def find_unread_reply():
            unread_messages = (message for message in self.received_messages if message not in self._read_messages)
            return next((message for message in unread_messages if containing in message.text), None)

        reply = await wait_until(
            find_unread_reply, timeout_seconds, lambda: f"{containing!r} after {self.received_messages[-5:]}"
        )
        self._read_messages.add(reply)
        return reply

    async def send_and_wait(self, text, containing="", **content):
        """Send `text`, and return the text of the reply."""
        self.send_text(text, **content)
        reply = await self.wait_for_reply(containing)
        return reply.text


@dataclass
class _FaultRule:
    method: str
    fault: str | ApiError
    remaining_count: int
    skip_count: int
    chat_id: int | None


class FakeBot:
    """The server-side state of one bot. Its camelCase methods implement the Bot API methods of the same names.

    Attributes:
        updates: The updates that the bot has not confirmed.
        next_update_id: A test can lower it to simulate Telegram restarting its update ids.
        fault_hook: An optional function of the method name and the parameters that returns a fault or None.
    """

    def __init__(self, telegram, bot_id, username, can_read_group_messages, has_topics):
        self.telegram = telegram
        self.id = bot_id
        self.username = username
        self.can_read_group_messages = can_read_group_messages
        self.has_topics = has_topics
        self.users_can_create_topics = True
        self.token = f"{bot_id}:secret-{username}-AAE9x"
        self.payload = {"id": bot_id, "is_bot": True, "first_name": username, "username": username}
        self.chats = {}
        self.migrated_chat_ids = {}
        self.silent_messages = set()
        self.message_id_counter = itertools.count(bot_id % 100 * 1000)
        self.updates = []
        self.next_update_id = 500_000
        self.webhook_url = ""
        self.commands = []
        self.callback_answers = {}
        self.call_counts = Counter()
        self.faults = []
        self.fault_hook = None
        self._active_poll = None
        self._poll_wakeup = asyncio.Event()

    def get_private_user(self, user_id, name="Ann"):
        if user_id not in self.chats:
            FakeChat(self.telegram, {"id": user_id, "type": "private", "first_name": name}, [self])
        return self.chats[user_id].get_user(user_id, name)

    def push_update(self, update):
        self.updates.append({"update_id": self.next_update_id} | update)
        self.next_update_id += 1
        self._poll_wakeup.set()

    def inject_fault(self, method, fault, *, fault_count=1, skip_count=0, chat_id=None):
        """Make `fault_count` calls of `method` fail, after the next `skip_count` calls have succeeded.

        `fault` is an ApiError or one of:
            "429", "502": The request is not executed, and gets that HTTP status.
            "hang": The request is neither executed nor answered.
            "unanswered": The request is executed, but never answered.
            "drop": The request is executed, and the connection is aborted.
            "truncated": Only for "download". The response is valid HTTP, but has only half of the file.
        """
        self.faults.append(_FaultRule(method, fault, fault_count, skip_count, chat_id))

    def consume_fault(self, method, parameters):
        """Count one call against the injected faults, and return the fault to apply to it, if any."""
        for rule in self.faults:
            if rule.method == method and rule.remaining_count and rule.chat_id in (None, parameters.get("chat_id")):
                rule.skip_count -= 1
                if rule.skip_count < 0:
                    rule.remaining_count -= 1
                    return rule.fault
        return self.fault_hook(method, parameters) if self.fault_hook else None

    async def wait_until_confirmed(self):
        """Wait until the bot has confirmed every update."""
        await wait_until(lambda: not self.updates, description="updates to be confirmed")

    def getMe(self):
        return self.payload | {
            "has_topics_enabled": self.has_topics,
            "allows_users_to_create_topics": self.users_can_create_topics,
            "can_read_all_group_messages": self.can_read_group_messages,
        }

    def getWebhookInfo(self):
        return {"url": self.webhook_url, "has_custom_certificate": False, "pending_update_count": len(self.updates)}

    def deleteWebhook(self):
        self.webhook_url = ""
        return True

    async def getUpdates(self, offset=0, limit=100, timeout=0, allowed_updates=None):
        if self.webhook_url:
            raise ApiError(409, "Conflict: can't use getUpdates method while webhook is active; use deleteWebhook")
        # A new poll wakes the previous one, which then fails with a conflict.
        this_poll = object()
        self._active_poll = this_poll
        self._poll_wakeup.set()
        self._poll_wakeup = asyncio.Event()
        self.updates = [update for update in self.updates if update["update_id"] >= offset]
        if not self.updates:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._poll_wakeup.wait(), min(timeout, MAX_POLL_TIMEOUT_SECONDS))
        if self._active_poll is not this_poll:
            raise ApiError(409, "Conflict: terminated by other getUpdates request; make sure that only one bot runs")
        if allowed_updates:
            self.updates = [update for update in self.updates if update.keys() & set(allowed_updates)]
        return self.updates[:limit]

    def setMyCommands(self, commands):
        menu = [(command["command"], command["description"]) for command in commands]
        for name, description in menu:
            if not re.fullmatch(r"[a-z0-9_]{1,32}", name) or not 0 < len(description) <= 256:
                raise build_bad_request_error("BOT_COMMAND_INVALID")
        self.commands = menu
        return True

    def sendMessage(self, chat_id, text="", entities=(), link_preview_options=None, **options):
        chat = self._get_chat(chat_id, options.get("message_thread_id"))
        return self._post_message(chat, validate_text(text, entities), **options)

    def sendDocument(self, chat_id, document, **options):
        filename, data = document
        if not data:
            raise build_bad_request_error("file must be non-empty")
        if len(data) > 50 * MEGABYTE:
            raise ApiError(413, "Request Entity Too Large")
        chat = self._get_chat(chat_id, options.get("message_thread_id"))
        content = {"document": self.telegram.store_file(data) | {"file_name": filename}}
        return self._post_message(chat, content, data, **options)

    def sendMessageDraft(self, chat_id, draft_id, text="", entities=(), message_thread_id=0, can_stop=False):
        chat = self._get_chat(chat_id, message_thread_id)
        if chat.payload["type"] != "private" or not draft_id:
            raise build_bad_request_error("TEXTDRAFT_PEER_INVALID")
        validate_text(text, entities)
        chat.previews.append((message_thread_id, text))
        chat.drafts[message_thread_id] = {"id": draft_id, "text": text, "can_stop": can_stop}
        return True

    def sendChatAction(self, chat_id, action, message_thread_id=0):
        self._get_chat(chat_id, message_thread_id).chat_action_topic_ids.append(message_thread_id)
        return True

    def editMessageText(self, chat_id, message_id, text="", entities=(), link_preview_options=None):
        message = self._get_message(chat_id, message_id, "message to edit not found")
        content = validate_text(text, entities)
        if content == message.content:
            raise build_bad_request_error(
                "message is not modified: specified new message content and reply markup are exactly the same"
            )
        message.content = content
        message.chat.previews.append((message.topic_id, text))
        return message.to_payload(self)

    def deleteMessage(self, chat_id, message_id):
        message = self._get_message(chat_id, message_id, "message to delete not found")
        message.chat.messages.remove(message)
        return True

    def answerCallbackQuery(self, callback_query_id, text=""):
        self.callback_answers[callback_query_id] = text
        return True

    def createForumTopic(self, chat_id, name=""):
        chat = self._get_chat(chat_id)
        supports_topics = self.has_topics if chat.payload["type"] == "private" else chat.payload.get("is_forum")
        if not supports_topics:
            raise build_bad_request_error("the chat is not a forum")
        if not 0 < len(name) <= 128:
            raise build_bad_request_error("TOPIC_TITLE_EMPTY")
        topic_id = chat.create_topic(self.payload, name).topic_id
        return {"message_thread_id": topic_id, "name": name, "icon_color": TOPIC_ICON_COLOR}

    def getFile(self, file_id):
        if file_id not in self.telegram.files:
            raise build_bad_request_error("invalid file_id")
        file_size = len(self.telegram.files[file_id])
        if file_size > 20 * MEGABYTE:
            raise build_bad_request_error("file is too big")
        return {"file_id": file_id, "file_unique_id": file_id, "file_size": file_size, "file_path": f"files/{file_id}"}

    def _get_chat(self, chat_id, topic_id=0):
        """Return the chat, or raise the ApiError that Telegram returns if the bot cannot write to it or the topic."""
        if chat_id in self.migrated_chat_ids:
            raise build_bad_request_error(
                "group chat was upgraded to a supergroup chat", migrate_to_chat_id=self.migrated_chat_ids[chat_id]
            )
        if chat_id not in self.chats:
            raise build_bad_request_error("chat not found")
        chat = self.chats[chat_id]
        if chat.is_blocked:
            raise ApiError(403, "Forbidden: bot was blocked by the user")
        if topic_id and topic_id not in chat.topics:
            raise build_bad_request_error("message thread not found")
        return chat

    def _get_message(self, chat_id, message_id, not_found_description):
        for message in reversed(self._get_chat(chat_id).messages):
            if message.ids_by_bot.get(self.id) == message_id:
                return message
        raise build_bad_request_error(not_found_description)

    def _post_message(
        self,
        chat,
        content,
        file_bytes=b"",
        message_thread_id=0,
        reply_markup=None,
        reply_parameters=None,
        disable_notification=False,
    ):
        reply_target = None
        if reply_parameters:
            reply_to_id = reply_parameters["message_id"]
            try:
                reply_target = self._get_message(chat.id, reply_to_id, "message to be replied not found")
            except ApiError:
                if not reply_parameters.get("allow_sending_without_reply"):
                    raise
        if reply_markup:
            _validate_keyboard(reply_markup["inline_keyboard"])
            content = content | {"reply_markup": reply_markup}
        if self.telegram.enforce_rate_limits:
            self._check_rate_limit(chat)
        message = chat.post_message(
            self.payload, message_thread_id, content, reply_to=reply_target, bot=self, file_bytes=file_bytes
        )
        chat.drafts.pop(message_thread_id, None)
        if disable_notification:
            self.silent_messages.add(message)
        return message.to_payload(self)

    def _check_rate_limit(self, chat):
        is_private = chat.payload["type"] == "private"
        window_seconds = PRIVATE_RATE_WINDOW_SECONDS if is_private else GROUP_RATE_WINDOW_SECONDS
        window_start = time.monotonic() - window_seconds
        send_times = [
            message.sent_at for message in chat.messages if message.bot is self and message.sent_at > window_start
        ]
        if len(send_times) >= MAX_MESSAGES_PER_WINDOW:
            retry_after_seconds = int(send_times[0] - window_start) + 1
            raise _build_rate_limit_error(retry_after_seconds)


class FakeTelegram:
    """The HTTP server, which holds the bots and the uploaded files."""

    def __init__(self, *, enforce_rate_limits=False):
        self.enforce_rate_limits = enforce_rate_limits
        self.bots = {}
        self.files = {}
        self.id_counter = itertools.count(1)
        self.port = 0

    async def __aenter__(self):
        await self.start()
        return self

    async def __aexit__(self, *_):
        await self.stop()

    async def start(self):
        """Start listening. After `stop`, the server restarts on the same port with its state intact."""
        app = web.Application(client_max_size=60 * MEGABYTE)
        app.router.add_route("*", "/bot{token}/{method}", self._handle_api_call)
        app.router.add_get("/file/bot{token}/files/{file}", self._handle_download)
        self._runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.01)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port, backlog=1024).start()
        self.port = self._runner.addresses[0][1]
        self.url = f"http://127.0.0.1:{self.port}"

    async def stop(self):
        await self._runner.cleanup()

    def add_bot(self, username="pinyon_bot", *, can_read_group_messages=True, has_topics=False):
        bot = FakeBot(self, 9001 + len(self.bots), username, can_read_group_messages, has_topics)
        self.bots[bot.token] = bot
        return bot

    def create_group(self, *bots, supergroup=False, forum=False):
        """Create a group in which `bots` are already members. `FakeUser.add_bot` adds a bot later."""
        payload = {"id": -next(self.id_counter), "type": "group", "title": "Group"}
        if supergroup or forum:
            payload["id"] += SUPERGROUP_ID_OFFSET
            payload["type"] = "supergroup"
        if forum:
            payload["is_forum"] = True
        return FakeChat(self, payload, bots)

    def store_file(self, data):
        """Store `data` for download, and return the Bot API fields that identify it."""
        file_id = f"file{next(self.id_counter)}"
        self.files[file_id] = data
        return {"file_id": file_id, "file_unique_id": file_id, "file_size": len(data)}

    async def _handle_download(self, request):
        content = self.files[request.match_info["file"]]
        fault = self.bots[request.match_info["token"]].consume_fault("download", {})
        if fault == "truncated":
            return web.Response(body=content[: len(content) // 2])
        return _build_bad_gateway_response() if fault else web.Response(body=content)

    async def _handle_api_call(self, request):
        method = request.match_info["method"]
        form = await request.post()
        parameters = {name: _decode_parameter(name, value) for name, value in form.items()}
        bot = self.bots.get(request.match_info["token"])
        try:
            if not bot:
                raise ApiError(401, "Unauthorized")
            if not re.fullmatch("[a-z]+[A-Z][A-Za-z]+", method) or not hasattr(bot, method):
                raise ApiError(404, "Not Found")
            bot.call_counts[method] += 1
            fault = bot.consume_fault(method, parameters)
            return await _call_with_fault(request, getattr(bot, method), parameters, fault)
        except ApiError as error:
            return web.json_response(error.body, status=error.body["error_code"])


async def _call_with_fault(request, handler, parameters, fault):
    """Call `handler` and return its HTTP response, applying `fault` as `FakeBot.inject_fault` describes it."""
    if isinstance(fault, ApiError):
        raise fault
    if fault == "429":
        raise _build_rate_limit_error(1)
    if fault == "502":
        return _build_bad_gateway_response()
    result = None if fault == "hang" else handler(**parameters)
    if asyncio.iscoroutine(result):
        result = await result
    if fault == "drop" and request.transport:
        request.transport.abort()
    if fault:
        await asyncio.Event().wait()  # The handler is cancelled when the connection closes.
    return web.json_response({"ok": True, "result": result})


def _decode_parameter(name, value):
    if isinstance(value, web.FileField):
        with value.file:
            return value.filename, value.file.read()
    return json.loads(value) if name in JSON_ENCODED_PARAMETERS else value


def _validate_keyboard(rows):
    data_sizes = [len(button["callback_data"].encode()) for row in rows for button in row]
    if len(data_sizes) > MAX_BUTTON_COUNT or not all(0 < size <= MAX_CALLBACK_DATA_BYTES for size in data_sizes):
        raise build_bad_request_error("BUTTON_DATA_INVALID")


def _build_rate_limit_error(retry_after_seconds):
    return ApiError(429, f"Too Many Requests: retry after {retry_after_seconds}", retry_after=retry_after_seconds)


def _build_bad_gateway_response():
    return web.Response(status=502, text="<html>502 Bad Gateway</html>")
