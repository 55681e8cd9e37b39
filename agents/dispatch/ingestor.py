"""Ingestion of an inbox item: it is stored as a message in every conversation that receives it."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from agents.background.scheduler import BackgroundScheduler
from agents.channel import Activity, Channel
from agents.context.mentions import find_addressed_names
from agents.dispatch.addressee_resolver import is_reply_to_agent_question
from agents.dispatch.attachments import AttachmentReceiver, AttachmentResult
from agents.dispatch.coalescer import MessageCoalescer
from agents.dispatch.fragments import USER_MESSAGE_KINDS, collect_fragments, merge_fragments
from agents.dispatch.references import ReferenceResolver
from agents.files.injection import FileInjection, FileInjector
from agents.personas import PersonaRegistry
from agents.prompts.turns import format_unopened_attachment_note
from memory.repositories.chats import Chat, is_group_tenant
from memory.repositories.conversations import Conversation
from memory.repositories.inbox import (
    SCHEDULED_KINDS,
    SEQUENTIAL_KINDS,
    VIDEO_NOTE_FILE_NAME,
    InboundMessage,
    InboxItem,
)
from memory.repositories.message_metadata import MessageMetadata
from memory.repositories.messages import OptionalMessageFields, StoredMessage, get_last_questions
from memory.repositories.provenance import RowRef, build_message_refs
from memory.repositories.users import UserRepository
from memory.store import Store
from runtime.errors import ConfigurationError

FRAGMENT_POLL_INTERVAL_SECONDS = 0.05
# A group's queue is blocked while an attachment is processed, so unaddressed ones have these limits.
MAX_UNADDRESSED_VOICE_BYTES = 2**20
MAX_UNADDRESSED_DOCUMENT_BYTES = 5 * 2**20
MAX_EDIT_QUOTE_CHARS = 200


def get_addressed_agents(inbound: InboundMessage, chat: Chat, channel: Channel) -> tuple[str, ...]:
    """Return the agents that `inbound` names or replies to, or else the chat's current agent."""
    if inbound.agents:
        return inbound.agents
    agents = channel.list_agents()
    if not agents:
        raise ConfigurationError(
            "No agent answers here: add one to the agents folder, or restart Pinyon to get the starters."
        )
    return (chat.agent if chat.agent in agents else agents[0],)


@dataclass(kw_only=True)
class MessageIngestor:
    store: Store
    background_scheduler: BackgroundScheduler
    users: UserRepository
    personas: PersonaRegistry
    coalescer: MessageCoalescer
    attachment_receiver: AttachmentReceiver
    reference_resolver: ReferenceResolver
    file_injector: FileInjector

    async def ingest_item(self, item: InboxItem, chat: Chat, channel: Channel) -> None:
        """Wait for the message's remaining fragments, download its attachments, and store it."""
        if item.inbound.kind == "edit":
            self._store_edit(item, chat)
            return
        fragments = await self._wait_for_fragments(item) if channel.capabilities.splits_messages else [item]
        inbound = merge_fragments(fragments)
        attachments = AttachmentResult(inbox_item_id=item.id)
        agent = get_addressed_agents(inbound, chat, channel)[0]
        receive_attachments = partial(
            self.attachment_receiver.receive_attachments, channel, chat, agent, inbound.attachments, attachments
        )
        if inbound.kind == "heard" and inbound.user_id and self.users.is_authorized(chat, inbound.user_id):
            if _should_download_unaddressed(inbound):
                await receive_attachments()
            if agents := self._infer_addressees(item, attachments.voice_transcripts, chat, channel):
                fragments[0] = replace(item, inbound=replace(item.inbound, kind="message", agents=agents))
                self.store.inbox.update_inbound(item.id, fragments[0].inbound)
                inbound = merge_fragments(fragments)
        if inbound.kind == "message":
            if not attachments.descriptions:
                await receive_attachments()
            conversation = self._get_conversation(chat, get_addressed_agents(inbound, chat, channel)[0])
            await self.reference_resolver.load_referenced_attachments(inbound, conversation, chat, channel, attachments)
        else:
            attachments.notices.clear()  # An unaddressed message gets no response of any kind.
        if inbound.kind in ("message", *SCHEDULED_KINDS):
            await self._prepare_file_injections(inbound, chat, channel, attachments)
        self.store_message(fragments, chat, channel, attachments)

    def ingest_without_attachments(self, item: InboxItem, chat: Chat, channel: Channel) -> None:
        """Store the message immediately, with the fragments that have arrived and without downloading anything."""
        if item.inbound.kind == "edit":
            self._store_edit(item, chat)
        else:
            fragments, _ = collect_fragments(self.store, item)
            self.store_message(fragments, chat, channel, AttachmentResult())

    def ingest_failed_item(self, item: InboxItem, chat: Chat, channel: Channel) -> None:
        """Store the message of an item whose ingestion failed after it wrote files, so that /forget reaches them."""
        if self.store.files.has_pending(item.id):
            with suppress(ConfigurationError):
                self.ingest_without_attachments(item, chat, channel)

    def store_message(
        self, fragments: list[InboxItem], chat: Chat, channel: Channel, attachments: AttachmentResult
    ) -> None:
        """Store the merged `fragments` and record which conversations must answer, in one transaction."""
        store = self.store
        item = fragments[0]
        inbound = merge_fragments(fragments)
        has_content = attachments.has_usable_content or inbound.text or not attachments.notices
        needs_reply = has_content and not inbound.policy.is_passive
        addressed_agents = get_addressed_agents(inbound, chat, channel)
        is_seen_by_all = chat.is_group and (inbound.kind in USER_MESSAGE_KINDS or inbound.policy.is_passive)
        conversations = [
            self._get_target_conversation(inbound, chat, agent)
            for agent in (channel.list_agents() if is_seen_by_all else addressed_agents)
            if inbound.kind != "relay" or agent != inbound.speaker
        ]
        pending_ids = [
            conversation.id for conversation in conversations if needs_reply and conversation.agent in addressed_agents
        ]
        superseded_item = self.coalescer.find_coalescing_target(item)
        if superseded_item and set(superseded_item.pending_conversation_ids) != set(pending_ids):
            superseded_item = None
        text = "\n".join(filter(None, [inbound.text, *attachments.voice_transcripts]))
        source_ids = [fragment.inbound.source_id for fragment in fragments]
        item_links = store.provenance.list_sources("inbox", [item.id])
        sources = [link.source for link in item_links if link.relation != "stores"]
        sources += build_message_refs(attachments.source_message_ids)
        reply_targets = self._list_linked_messages(chat, inbound.reply_to_source_id)
        is_sender_unauthorized = self._is_sender_unauthorized(inbound, chat)
        is_third_party = inbound.is_third_party or is_sender_unauthorized
        # A forward has a context that names its origin, and its caption is not the sender's.
        is_own_upload = bool(attachments.voice_transcripts) and not (inbound.context_text or is_sender_unauthorized)
        with store.db.begin_transaction():
            message_ids = []
            for conversation in conversations:
                is_passive = conversation.id not in pending_ids
                injection = (
                    FileInjection() if is_passive else attachments.injections.get(conversation.id, FileInjection())
                )
                fields = _build_message_fields(inbound, attachments)
                fields["metadata"] = replace(
                    fields["metadata"],
                    is_merged=bool(fragments[1:] or attachments.voice_transcripts),
                    is_third_party=is_third_party,
                    is_sender_unauthorized=is_sender_unauthorized,
                    caption_length=len(inbound.text) if is_third_party and is_own_upload else 0,
                    is_passive=is_passive,
                    is_continuation=bool(superseded_item) and not is_passive,
                    long_files=tuple(injection.long_file_paths),
                    images=(*attachments.images, *injection.rendition_paths),
                )
                note_refs = self.file_injector.record_injection(conversation, injection)
                message_id = self._append_user_message(conversation, text, source_ids, fields)
                message_ids.append(message_id)
                for note_ref in note_refs:
                    store.provenance.add(note_ref, build_message_refs([message_id]))
            message_refs = build_message_refs(message_ids)
            for message_ref in message_refs:
                store.provenance.add(message_ref, sources)
                store.provenance.add(message_ref, build_message_refs(target.id for target in reply_targets), "quotes")
                # The inbox row holds a copy of the text until the message is answered.
                store.provenance.add(RowRef("inbox", item.id), [message_ref])
            store.files.adopt_pending(item.id, message_refs)
            for notice in dict.fromkeys(attachments.notices):
                # The link to the message lets /forget or /pin, sent as a reply to a transcript, find it.
                store.outbox.add(chat.id, notice, message_id=min(message_ids, default=0), sources=message_refs)
            for fragment in fragments[1:]:
                store.inbox.finish_item(fragment.id)
            if superseded_item:
                store.inbox.supersede_item(superseded_item, item.id)
            store.inbox.set_pending_conversations(item.id, pending_ids)

    async def _wait_for_fragments(self, item: InboxItem) -> list[InboxItem]:
        while True:
            fragments, is_incomplete = collect_fragments(self.store, item)
            if not is_incomplete:
                return fragments
            await asyncio.sleep(FRAGMENT_POLL_INTERVAL_SECONDS)

    def _is_sender_unauthorized(self, inbound: InboundMessage, chat: Chat) -> bool:
        """Return whether a group member who is not authorized, or who posts anonymously, sent `inbound`."""
        has_sender = inbound.kind in (*USER_MESSAGE_KINDS, "edit")
        return chat.is_group and has_sender and not self.users.get_user_tenant(inbound.user_id)

    def _get_conversation(self, chat: Chat, agent: str) -> Conversation:
        return self.store.conversations.get_or_create_active(chat.id, chat.tenant, agent)

    def _get_target_conversation(self, inbound: InboundMessage, chat: Chat, agent: str) -> Conversation:
        if inbound.kind == "detached":
            return self.store.conversations.get(inbound.conversation_id)
        return self._get_conversation(chat, agent)

    def _infer_addressees(
        self, item: InboxItem, voice_transcripts: list[str], chat: Chat, channel: Channel
    ) -> tuple[str, ...]:
        """Return the agents for which a group message is intended although its text addresses none."""
        if named_agents := find_addressed_names("\n".join(voice_transcripts), channel.list_agents()):
            return tuple(named_agents)
        if pending_item := self.coalescer.find_coalescing_target(item):
            return pending_item.inbound.agents
        inbound = replace(item.inbound, text="\n".join([item.inbound.text, *voice_transcripts]).strip())
        conversations = (self._get_conversation(chat, agent) for agent in channel.list_agents())
        return tuple(
            conversation.agent
            for conversation in conversations
            if is_reply_to_agent_question(self.store, self.personas, inbound, item.received_at, conversation)
        )

    async def _prepare_file_injections(
        self, inbound: InboundMessage, chat: Chat, channel: Channel, attachments: AttachmentResult
    ) -> None:
        """Add to `attachments` the file contents that each addressed agent is to be shown."""
        text = "\n".join([inbound.text, *attachments.voice_transcripts])
        for agent in get_addressed_agents(inbound, chat, channel):
            conversation = self._get_target_conversation(inbound, chat, agent)
            injection = await self.file_injector.prepare_injection(
                conversation,
                text,
                attachments.document_names,
                lambda event: channel.show_activity(chat, Activity(status=event.reason)),
            )
            attachments.injections[conversation.id] = injection
            attachments.notices += injection.notices

    def _append_user_message(
        self, conversation: Conversation, text: str, source_ids: list[str], fields: OptionalMessageFields
    ) -> int:
        """Append a message, link it to `source_ids` and to other agents' copies of it, and return its id."""
        store = self.store
        with self.background_scheduler.suspend_conversation(conversation.id):
            message_id = store.messages.append_message(conversation, "user", text, **fields)
        for source_id in filter(None, source_ids):
            store.chats.link_message(conversation.chat_id, source_id, message_id)
        if is_group_tenant(conversation.tenant):
            (message,) = store.messages.get_many(conversation.tenant, [message_id])
            copy_ids = store.messages.list_copy_ids(message) if message.is_from_user else ()
            store.provenance.link_bidirectionally(message_id, copy_ids)
        return message_id

    def _store_edit(self, item: InboxItem, chat: Chat) -> None:
        """Append an edit as a new message. It is answered only if it changes a question of the last turn."""
        store = self.store
        edit = item.inbound
        pending_item = self.coalescer.find_coalescing_target(item)
        # In a group, a turn that is queued earlier will see the edit, so only the head of the queue starts a turn.
        queue_head = store.inbox.list_open_items(chat.id, SEQUENTIAL_KINDS, limit=1)
        is_queue_head = bool(queue_head) and queue_head[0].id == item.id
        can_start_turn = not chat.is_group or (is_queue_head and self.users.is_authorized(chat, edit.user_id))
        latest_by_conversation_id = {
            message.conversation_id: message
            for message in self._list_linked_messages(chat, edit.source_id)
            if not message.is_abandoned
        }
        is_sender_unauthorized = self._is_sender_unauthorized(edit, chat)
        pending_ids = []
        with store.db.begin_transaction():
            for original in latest_by_conversation_id.values():
                # A reaction also arrives as an edit, possibly of one fragment of a merged message.
                if original.text == edit.text or (original.metadata.is_merged and edit.text in original.text):
                    continue
                conversation = store.conversations.get(original.conversation_id)
                branch = store.messages.iter_branch_reversed(chat.tenant, conversation.head_id)
                needs_reply = conversation.is_active and can_start_turn and original in get_last_questions(branch)
                if needs_reply:
                    pending_ids.append(conversation.id)
                fields: OptionalMessageFields = {
                    "speaker": edit.speaker,
                    "context_text": f'Edits their earlier message "{original.text[:MAX_EDIT_QUOTE_CHARS]}" to read',
                    "edited_message_id": original.edited_message_id or original.id,
                    "metadata": MessageMetadata(
                        long_files=original.metadata.long_files,
                        is_passive=not needs_reply,
                        is_third_party=original.metadata.is_third_party or is_sender_unauthorized,
                        is_sender_unauthorized=is_sender_unauthorized,
                        is_continuation=bool(pending_item and needs_reply),
                    ),
                }
                message_id = self._append_user_message(conversation, edit.text, [edit.source_id], fields)
                store.provenance.link_bidirectionally(message_id, [original.id])
                store.provenance.add(RowRef("inbox", item.id), build_message_refs([message_id]))
            if pending_item and set(pending_item.pending_conversation_ids) == set(pending_ids):
                store.inbox.supersede_item(pending_item, item.id)
            store.inbox.set_pending_conversations(item.id, pending_ids)

    def _list_linked_messages(self, chat: Chat, source_id: str) -> list[StoredMessage]:
        if not source_id:
            return []
        return self.store.messages.get_many(chat.tenant, self.store.chats.list_linked_message_ids(chat.id, source_id))


def _build_message_fields(inbound: InboundMessage, attachments: AttachmentResult) -> OptionalMessageFields:
    """Return the stored fields of `inbound` that are the same in every conversation."""
    unopened_attachments = () if attachments.descriptions else inbound.attachments
    is_deferred = inbound.kind == "heard" and not attachments.voice_transcripts
    quote = ". ".join(filter(None, [inbound.context_text, *attachments.referenced_descriptions]))
    context_parts = [
        quote,
        *attachments.merge_descriptions(),
        *(format_unopened_attachment_note(file_name=attachment.name) for attachment in unopened_attachments),
    ]
    return {
        "created_at": inbound.sent_at,
        "speaker": inbound.speaker,
        "context_text": ". ".join(filter(None, context_parts)),
        "metadata": MessageMetadata(
            is_speaker_shown=inbound.kind in ("result", "reminder"),
            is_relay=inbound.kind == "relay",
            is_generated=inbound.kind not in USER_MESSAGE_KINDS,
            quote_length=len(quote) if inbound.reply_to_source_id else 0,
            files=tuple(attachments.files),
            received_documents=tuple(attachments.received_documents),
            unfetched_attachments=inbound.attachments if is_deferred else unopened_attachments,
        ),
        "is_searchable": inbound.kind != "reminder",  # A daily reminder would dominate the search results.
    }


def _should_download_unaddressed(inbound: InboundMessage) -> bool:
    """Return whether the attachments of an unaddressed group message are processed immediately.

    A voice note may address an agent, and a document should be searchable by its content.
    """
    return all(
        (attachment.kind == "document" and attachment.size_bytes <= MAX_UNADDRESSED_DOCUMENT_BYTES)
        or (
            attachment.kind == "voice"
            and not inbound.is_third_party
            and (attachment.size_bytes <= MAX_UNADDRESSED_VOICE_BYTES or attachment.name == VIDEO_NOTE_FILE_NAME)
        )
        for attachment in inbound.attachments
    )
