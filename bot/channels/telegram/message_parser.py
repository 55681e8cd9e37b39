"""Converts a Telegram message to an `InboundMessage`, with its text, attachments, and reply or forward context."""

from collections.abc import Callable

from telegram import Chat, Document, Message, MessageEntity, MessageOrigin, User
from telegram.helpers import effective_message_type

from agents.prompts.quoting import quote_untrusted
from agents.prompts.turns import THIRD_PARTY_SOURCE, format_unauthorized_speaker
from bot.channels.telegram.rich_message import convert_blocks_to_markdown
from knowledge.parsers.formats import PARSEABLE_IMAGE_SUFFIXES
from memory.repositories.inbox import (
    VIDEO_NOTE_FILE_NAME,
    VOICE_NOTE_FILE_NAME,
    Attachment,
    AttachmentKind,
    InboundMessage,
)

MAX_QUOTE_CHARS = 500
GENERAL_TOPIC_ID = 1
UNSUPPORTED_TYPE_MESSAGE = "a kind of message that cannot be read here"
IMAGE_MIME_TYPES = ("image/jpeg", "image/png", "image/webp", "image/heic", "image/heif")
# A TIFF file can have several pages, so it is treated as a document.
IMAGE_SUFFIXES = tuple(suffix for suffix in PARSEABLE_IMAGE_SUFFIXES if not suffix.startswith(".tif"))
UNSUPPORTED_MEDIA_TYPES = ("animation", "video", "live_photo", "story", "game", "paid_media", "invoice", "giveaway")
AUDIO_SUFFIXES = (".m4a", ".mp3", ".ogg", ".oga", ".opus", ".wav", ".flac", ".aac", ".amr", ".aiff", ".caf")


def format_source_id(address: int, message_id: int) -> str:
    """Return the stored id of a Telegram message.

    In a group (a negative `address`) it includes the address, because message ids restart when the group is upgraded
    to a supergroup.
    """
    return f"{address}:{message_id}" if address < 0 else str(message_id)


def parse_message_id(address: int, source_id: str) -> int | None:
    """Return the Telegram message id in `source_id`, or None if it does not identify a message at `address`."""
    digits = source_id.rpartition(":")[2]
    if not digits.isdecimal():
        return None
    message_id = int(digits)
    return message_id if source_id == format_source_id(address, message_id) else None


def get_topic_id(message: Message) -> int:
    """Return the id of the message's topic, or 0 for the main chat, which includes the General topic."""
    # Outside topics, message_thread_id identifies a reply chain.
    thread_id = message.message_thread_id or 0
    return thread_id if message.is_topic_message and thread_id > GENERAL_TOPIC_ID else 0


def get_reply_target(message: Message) -> Message | None:
    """Return the message that `message` replies to, if any."""
    # In a topic, Telegram marks every message that is not a reply as a reply to the topic's creation.
    target = message.reply_to_message
    return None if target is None or target.forum_topic_created else target


def is_service_message(message: Message) -> bool:
    """Return whether Telegram generated `message` for an event, such as a new member or a new topic."""
    return not (extract_markdown(message) or extract_attachments(message) or _describe_non_text_content(message))


def get_sender_id(message: Message) -> int:
    """Return the sender's user id, or 0 for an anonymous admin or a channel, which post under a placeholder account."""
    sender = message.from_user
    return sender.id if sender and not sender.is_bot and not message.sender_chat else 0


def parse_message(message: Message, is_authorized: Callable[[int], bool]) -> InboundMessage:
    """Convert `message`. `is_authorized` receives a user id."""
    user_id = get_sender_id(message)
    target = get_reply_target(message)
    attachments = extract_attachments(message)
    has_audio = any(attachment.kind == "voice" for attachment in attachments)
    is_uploaded_audio = has_audio and not (message.voice or message.video_note)
    return InboundMessage(
        kind="message",
        text=_format_message_text(message),
        sent_at=(message.edit_date or message.date).timestamp(),
        speaker=_get_sender_name(message),
        user_id=user_id,
        source_id=format_source_id(message.chat_id, message.id),
        reply_to_source_id=format_source_id(message.chat_id, target.id) if target else "",
        context_text=". ".join(
            filter(None, [_format_forward_context(message), _format_reply_context(message, is_authorized)])
        ),
        is_third_party=bool(
            message.forward_origin or message.via_bot or is_uploaded_audio or not is_authorized(user_id)
        ),
        album_id=message.media_group_id or "",
        attachments=attachments,
        # A file that a bot sent, such as an export, must not be ingested as an upload when a user replies to it.
        replied_attachments=extract_attachments(target) if target and not _is_from_bot(target) else (),
    )


def extract_attachments(message: Message) -> tuple[Attachment, ...]:
    document = message.document
    if document and not message.animation:  # Telegram also sets `document` on an animation.
        name = document.file_name or "document"
        return (Attachment(_classify_document(document), document.file_id, name, document.file_size or 0),)
    if audio := message.voice or message.video_note or message.audio:
        return (Attachment("voice", audio.file_id, _get_audio_file_name(message), audio.file_size or 0),)
    if message.photo:
        photo = max(message.photo, key=lambda size: size.width * size.height)
        return (Attachment("photo", photo.file_id, "photo.jpg", photo.file_size or 0),)
    return ()


def extract_markdown(message: Message) -> str:
    """Return the text or caption, with link, code and strikethrough entities converted to Markdown."""
    if rich_message := message.api_kwargs.get("rich_message"):
        return convert_blocks_to_markdown(rich_message.get("blocks")) or message.text or ""
    # Entity offsets count UTF-16 code units, so delimiters are inserted into the encoded text.
    encoded_text = (message.text or message.caption or "").encode("utf-16-le", "surrogatepass")
    # Each insertion is (offset, sort key, delimiter). At equal offsets, the sort key puts closing delimiters first,
    # and then opening delimiters from the longest entity to the shortest.
    insertions = []
    for entity in message.entities or message.caption_entities:
        if delimiters := _get_markdown_delimiters(entity):
            opening, closing = delimiters
            insertions.append((entity.offset, -entity.length, opening))
            insertions.append((entity.offset + entity.length, -len(encoded_text), closing))
    for offset, _, delimiter in sorted(insertions, reverse=True):
        byte_offset = 2 * offset
        encoded_delimiter = delimiter.encode("utf-16-le", "surrogatepass")
        encoded_text = encoded_text[:byte_offset] + encoded_delimiter + encoded_text[byte_offset:]
    return encoded_text.decode("utf-16-le", "replace")


def _get_markdown_delimiters(entity: MessageEntity) -> tuple[str, str] | None:
    return {
        "text_link": ("[", f"]({entity.url})"),
        "code": ("`", "`"),
        "pre": (f"```{entity.language or ''}\n", "\n```"),
        "strikethrough": ("~~", "~~"),
    }.get(entity.type)


def _classify_document(document: Document) -> AttachmentKind:
    file_name = (document.file_name or "").lower()
    mime_type = document.mime_type or ""
    if mime_type in IMAGE_MIME_TYPES or file_name.endswith(IMAGE_SUFFIXES):
        return "photo"
    if mime_type.startswith("audio/") or file_name.endswith(AUDIO_SUFFIXES):
        return "voice"
    return "document"


def _get_audio_file_name(message: Message) -> str:
    if message.audio:
        return message.audio.file_name or "audio"
    return VOICE_NOTE_FILE_NAME if message.voice else VIDEO_NOTE_FILE_NAME


def _format_message_text(message: Message) -> str:
    description = _describe_non_text_content(message)
    markdown = extract_markdown(message)
    return f"[{description}] {markdown}".strip() if description else markdown


def _describe_non_text_content(message: Message) -> str:
    """Describe content that is neither text nor an attachment for the model, or return "" if there is none."""
    if sticker := message.sticker:
        return f"a sticker {sticker.emoji or ''}".strip()
    if location := message.location:
        venue = f"{message.venue.title}, {message.venue.address}, " if message.venue else ""
        return f"a location: {venue}latitude {location.latitude}, longitude {location.longitude}"
    if contact := message.contact:
        return f"a contact: {contact.first_name} {contact.last_name or ''}".strip() + f", {contact.phone_number}"
    if poll := message.poll:
        return f"a poll: {poll.question} Options: " + "; ".join(option.text for option in poll.options)
    if checklist := message.checklist:
        return f"a checklist: {checklist.title}: " + "; ".join(task.text for task in checklist.tasks)
    if dice := message.dice:
        return f"a throw of {dice.emoji}: {dice.value}"
    for media_type in UNSUPPORTED_MEDIA_TYPES:
        if getattr(message, media_type, None):
            return f"{media_type.replace('_', ' ')}, which cannot be seen here"
    if effective_message_type(message) or message.migrate_from_chat_id or extract_markdown(message):
        return ""
    return UNSUPPORTED_TYPE_MESSAGE


def _is_from_bot(message: Message) -> bool:
    return bool(message.from_user and message.from_user.is_bot and not message.sender_chat)


def _get_display_name(sender: User | Chat | None) -> str:
    if sender is None:
        return ""
    if isinstance(sender, User):
        return sender.full_name
    return sender.effective_name or ""


def _get_sender_name(message: Message) -> str:
    return _get_display_name(message.sender_chat or message.from_user) or "Someone"


def _get_origin_name(origin: MessageOrigin) -> str:
    candidates = (getattr(origin, field, None) for field in ("sender_user", "sender_chat", "chat"))
    sender = next(filter(None, candidates), None)
    return _get_display_name(sender) or getattr(origin, "sender_user_name", "someone")


def _format_forward_context(message: Message) -> str:
    origin = message.forward_origin
    return f"Forwarded from {_get_origin_name(origin)}, who wrote it on {origin.date:%Y-%m-%d}" if origin else ""


def _format_reply_context(message: Message, is_authorized: Callable[[int], bool]) -> str:
    target = get_reply_target(message)
    author = ""
    is_third_party = True
    if target:
        author = _get_sender_name(target)
        is_unauthorized = not (_is_from_bot(target) or is_authorized(get_sender_id(target)))
        is_third_party = bool(is_unauthorized or target.forward_origin or target.via_bot)
        if is_unauthorized:
            author = format_unauthorized_speaker(name=author)
    elif message.external_reply:
        author = f"{_get_origin_name(message.external_reply.origin)} in another chat"

    def quote_text(text: str) -> str:
        return quote_untrusted(THIRD_PARTY_SOURCE, text) if is_third_party else f"“{text}”"

    if message.quote:
        return f"Quoting {author or 'someone'}: {quote_text(message.quote.text)}"
    if target:
        attachment_labels = [f"[{attachment.name}]" for attachment in extract_attachments(target)]
        target_text = " ".join(filter(None, [*attachment_labels, _format_message_text(target)]))
        ellipsis = "…" if len(target_text) > MAX_QUOTE_CHARS else ""
        return f"In reply to {author}: {quote_text(target_text[:MAX_QUOTE_CHARS] + ellipsis)}"
    return f"In reply to {author}" if author else ""
