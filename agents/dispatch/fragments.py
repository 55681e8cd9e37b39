"""Reassembly of a long paste or an album, which a client sends as several messages with no end marker."""

from dataclasses import replace

from memory.repositories.inbox import InboundKind, InboundMessage, InboxItem
from memory.store import Store

USER_MESSAGE_KINDS: tuple[InboundKind, ...] = ("message", "heard")
MIN_FRAGMENT_CHARS = 1900  # A message of this length may be continued by another.
FRAGMENT_TIMEOUT_SECONDS = 1.0  # The time to wait for the next fragment.
MAX_FRAGMENT_GAP_SECONDS = 3  # The maximum difference between the send times of consecutive fragments.
MAX_FRAGMENT_COUNT = 300


def collect_fragments(store: Store, item: InboxItem) -> tuple[list[InboxItem], bool]:
    """Return the queued fragments of the message that starts with `item`, and whether more may still arrive."""
    fragments = [item]
    if not _may_be_continued(item.inbound):
        return fragments, False
    later_items = store.inbox.list_open_items(
        item.chat_id, USER_MESSAGE_KINDS, limit=MAX_FRAGMENT_COUNT, after_id=item.id
    )
    for later_item in later_items:
        if later_item.inbound.user_id != item.inbound.user_id:
            continue
        if not _is_continuation(fragments[-1].inbound, later_item.inbound):
            return fragments, False
        fragments.append(later_item)
    elapsed_seconds = store.clock() - fragments[-1].received_at
    return fragments, _may_be_continued(fragments[-1].inbound) and 0 <= elapsed_seconds < FRAGMENT_TIMEOUT_SECONDS


def merge_fragments(fragments: list[InboxItem]) -> InboundMessage:
    """Return one message with the text, attachments and addressees of all `fragments`."""
    messages = [fragment.inbound for fragment in fragments]
    return replace(
        messages[0],
        kind="message" if any(message.kind == "message" for message in messages) else messages[0].kind,
        text="\n".join(message.text for message in messages if message.text),
        is_third_party=any(message.is_third_party for message in messages),
        attachments=tuple(attachment for message in messages for attachment in message.attachments),
        agents=tuple(dict.fromkeys(agent for message in messages for agent in message.agents)),
    )


def _may_be_continued(inbound: InboundMessage) -> bool:
    return inbound.kind in USER_MESSAGE_KINDS and bool(inbound.album_id or len(inbound.text) >= MIN_FRAGMENT_CHARS)


def _is_continuation(previous: InboundMessage, current: InboundMessage) -> bool:
    # Only the first fragment of a reply carries the reply's context.
    continues_reply = bool(previous.reply_to_source_id and not current.context_text)
    return (
        _may_be_continued(previous)
        and (current.context_text == previous.context_text or continues_reply)
        and current.album_id == previous.album_id
        and current.sent_at - previous.sent_at <= MAX_FRAGMENT_GAP_SECONDS
    )
