"""Resolution of the attachments of earlier messages that a question refers to."""

import asyncio
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, takewhile
from pathlib import PurePath

from agents.channel import Channel
from agents.dispatch.attachments import AttachmentReceiver, AttachmentResult
from agents.files.catalog import CatalogFile, FileCatalog
from agents.files.received_versions import find_versions, select_candidate_files, select_stored_files
from agents.files.uploads import UploadResult, describe_versions
from agents.prompts.quoting import quote_untrusted
from agents.prompts.turns import format_referenced_message_note
from memory.repositories.chats import Chat
from memory.repositories.conversations import Conversation
from memory.repositories.inbox import Attachment, InboundMessage
from memory.repositories.messages import StoredMessage
from memory.store import Store

MAX_LOOKBACK_MESSAGES = 300
# An attachment counts as posted just before a question within both of these limits.
MAX_ADJACENT_MESSAGES = 3
MAX_ADJACENT_AGE_SECONDS = 600
MAX_REFERENCED_MESSAGES = 3
DEMONSTRATIVE_PATTERN = re.compile(r"\b(?:this|that|these|those|above)\b|[这那]", re.IGNORECASE)
ATTACHMENT_KIND_PATTERNS = {
    "document": re.compile(r"\b(?:file|doc|document|pdf|attachment|spreadsheet)s?\b|文件", re.IGNORECASE),
    "voice": re.compile(r"\b(?:voice|audio|recording|video note)s?\b|语音", re.IGNORECASE),
    "photo": re.compile(r"\b(?:photo|picture|pic|image|screenshot)s?\b|照片|图片", re.IGNORECASE),
}


@dataclass(frozen=True)
class ReferencedMessage:
    """An earlier message with attachments."""

    attachments: tuple[Attachment, ...]
    message: StoredMessage | None  # It is None if the bot never received the message.


@dataclass(kw_only=True)
class ReferenceResolver:
    store: Store
    file_catalog: FileCatalog
    attachment_receiver: AttachmentReceiver

    async def load_referenced_attachments(
        self,
        question: InboundMessage,
        conversation: Conversation,
        chat: Chat,
        channel: Channel,
        result: AttachmentResult,
    ) -> None:
        """Add to `result` the attachments of the message that `question` replies to.

        In a group, a question that is no such reply gets the unaddressed attachments that it appears to refer to.
        """
        references = self._find_reply_reference(question, conversation, chat)
        if not references and chat.is_group and not (result.document_names or result.images):
            question_text = "\n".join([question.text, *result.voice_transcripts])
            references = self._find_implicit_references(question, question_text, conversation)
        for reference in references:
            description_count = len(result.descriptions)
            transcript_count = len(result.voice_transcripts)
            await self._load_attachments(reference, conversation, chat, channel, result)
            # The asker did not speak the referenced recording, so it is quoted and kept out of the message's text.
            transcripts = result.voice_transcripts[transcript_count:]
            descriptions = result.descriptions[description_count:]
            descriptions += [quote_untrusted("a recording", transcript) for transcript in transcripts]
            speaker = reference.message.speaker if reference.message else "the sender"
            note = format_referenced_message_note(speaker=speaker, description=". ".join(descriptions))
            result.referenced_descriptions.append(note)
            del result.descriptions[description_count:]
            del result.voice_transcripts[transcript_count:]

    async def _load_attachments(
        self,
        reference: ReferencedMessage,
        conversation: Conversation,
        chat: Chat,
        channel: Channel,
        result: AttachmentResult,
    ) -> None:
        """Add the attachments of `reference` to `result`, downloading only those that were not stored.

        A download never replaces a file, because its sender may be unauthorized and the file may be newer.
        """
        message = reference.message
        for attachment in reference.attachments:
            if message and attachment.kind == "document":
                upload = await self._find_received_upload(attachment, message, conversation)
                if upload:
                    result.add_upload(upload)
                    continue
            if message:
                result.source_message_ids.append(message.id)
            if message and attachment.kind == "voice" and message.metadata.files and message.metadata.is_merged:
                result.voice_transcripts.append(message.text)
            else:
                await self.attachment_receiver.receive_attachments(
                    channel, chat, conversation.agent, [attachment], result, can_replace=False
                )

    async def _find_received_upload(
        self, attachment: Attachment, message: StoredMessage, conversation: Conversation
    ) -> UploadResult | None:
        """Return the versions that `attachment` of `message` became, or None if it was never stored."""
        catalog = self.file_catalog
        agent = conversation.agent
        tenant = conversation.tenant
        # The attachment of an unaddressed message is stored with the first question about it.
        messages = [message, *self._list_derived_messages(message)]
        fingerprints = set(self.store.files.list_fingerprints([message.id for message in messages]))
        stored_names = [
            document.stored_name
            for message in messages
            for document in message.metadata.received_documents
            if document.attachment_name == attachment.name and document.size_bytes == attachment.size_bytes
        ]

        def list_versions(files: list[CatalogFile]) -> list[CatalogFile]:
            if stored_names:
                candidates = [file for name in stored_names for file in select_stored_files(name, files)]
            else:
                candidates = select_candidate_files(attachment.name, files)
            return sorted(find_versions(catalog, tenant, candidates, fingerprints), key=lambda file: file.name)

        if not stored_names and any(message.metadata.received_documents for message in messages):
            return None
        versions = await asyncio.to_thread(lambda: list_versions(catalog.list_tenant_files(agent, tenant)))
        if stored_names and not versions:  # The owner may have moved the file to the knowledge directory.
            versions = await asyncio.to_thread(list_versions, await catalog.list_files(agent, tenant))
        if not (versions or stored_names):
            return None
        return describe_versions(attachment.name, next(iter(stored_names), ""), versions)

    def _find_reply_reference(
        self, question: InboundMessage, conversation: Conversation, chat: Chat
    ) -> list[ReferencedMessage]:
        """Return the message that `question` replies to if it has attachments, as a list of at most one."""
        linked_ids = self.store.chats.list_linked_message_ids(chat.id, question.reply_to_source_id)
        copies = self.store.messages.get_many(chat.tenant, linked_ids)
        message = min(copies, key=lambda copy: copy.conversation_id != conversation.id, default=None)
        attachments = (message.metadata.unfetched_attachments if message else ()) or question.replied_attachments
        return [ReferencedMessage(attachments, message)] if attachments else []

    def _find_implicit_references(
        self, question: InboundMessage, question_text: str, conversation: Conversation
    ) -> list[ReferencedMessage]:
        """Return the unaddressed messages whose attachments `question` refers to, oldest first.

        Those are the messages just before it, those with a document that it names, or else the newest of a kind that
        it mentions. A message that was loaded for an earlier question is not returned again.
        """
        branch = self.store.messages.iter_branch_reversed(conversation.tenant, conversation.head_id)
        recent_messages = list(islice(branch, MAX_LOOKBACK_MESSAGES))
        candidates = [message for message in recent_messages if message.metadata.unfetched_attachments]
        matches = list(_iter_adjacent_messages(recent_messages, question, question_text))
        question_terms = _extract_terms(question_text)
        for message in candidates:
            attachments = message.metadata.unfetched_attachments
            stems = (PurePath(attachment.name).stem for attachment in attachments if attachment.kind == "document")
            if question_terms & _extract_terms(" ".join(stems)):
                matches.append(message)
        for kind, pattern in ATTACHMENT_KIND_PATTERNS.items():
            if not matches and pattern.search(question_text):
                matches = [message for message in candidates if kind in _get_unfetched_kinds(message)][:1]
        unloaded_matches = [message for message in candidates if message in matches and not self._was_loaded(message)]
        return [
            ReferencedMessage(message.metadata.unfetched_attachments, message)
            for message in reversed(unloaded_matches[:MAX_REFERENCED_MESSAGES])
        ]

    def _was_loaded(self, message: StoredMessage) -> bool:
        return any(derived.is_question and not derived.is_abandoned for derived in self._list_derived_messages(message))

    def _list_derived_messages(self, message: StoredMessage) -> list[StoredMessage]:
        links = self.store.provenance.list_derived("messages", [message.id])
        message_ids = [link.derived.id for link in links if link.derived.table == "messages"]
        return self.store.messages.get_many(message.tenant, message_ids)


def _iter_adjacent_messages(
    newest_first: list[StoredMessage], question: InboundMessage, question_text: str
) -> Iterator[StoredMessage]:
    """Yield the messages with attachments that directly precede `question`.

    Groups post many images, so another user's image also needs a demonstrative such as "this" in the question.
    """
    for message in islice(takewhile(lambda message: message.is_context_only, newest_first), MAX_ADJACENT_MESSAGES):
        kinds = _get_unfetched_kinds(message)
        is_referenced = (
            kinds != {"photo"} or message.speaker == question.speaker or DEMONSTRATIVE_PATTERN.search(question_text)
        )
        if kinds and is_referenced and question.sent_at - message.created_at <= MAX_ADJACENT_AGE_SECONDS:
            yield message


def _get_unfetched_kinds(message: StoredMessage) -> set[str]:
    return {attachment.kind for attachment in message.metadata.unfetched_attachments}


def _extract_terms(text: str) -> set[str]:
    """Return the case-folded words of `text` that have at least four characters."""
    return set(re.findall(r"[^\W_]{4,}", text.casefold()))
