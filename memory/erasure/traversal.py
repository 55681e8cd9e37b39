"""Traversal of the provenance graph, to find what is derived from erased messages and what repeats them.

The parameter `as_of_id` dates a text: it is the id of the latest message that existed when the text was written, or
`math.inf` if the text may be newer than every message.
"""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Set
from functools import cache
from itertools import islice

from knowledge.search.lookup import find_chunks_with_terms
from memory.backups import LAST_BACKED_UP_MESSAGE_KEY
from memory.erasure.distinctive_terms import (
    RARE_WORD_RARITY,
    AuthorKind,
    DistinctiveTerms,
    Phrase,
    RarityFunction,
    is_identifier_phrase,
    is_ngram,
)
from memory.erasure.query_matcher import QueryMatcher
from memory.erasure.undescribed_images import UndescribedImageTracker
from memory.recall.indexer import get_message_namespace
from memory.repositories.conversations import Conversation
from memory.repositories.messages import StoredMessage
from memory.repositories.provenance import ANY_MESSAGE, Derivation, RowRef, TableName
from memory.store import Store

# Rows of these tables can reach any conversation of the tenant.
TENANT_WIDE_TABLES: tuple[TableName, ...] = ("notes", "facts", "schedules", "files", "edits")
# This is the source id of a note or file that matches the query but has no source message.
NO_MESSAGE_ID = 0
MAX_EARLIER_CHUNK_COUNT = 200  # At most this many chunks are searched for an earlier occurrence of a phrase.
MAX_COMMON_NUMBER_DIGITS = 4  # A number of up to this length, such as a year, does not make a file name revealing.


def extract_message_texts(message: StoredMessage) -> list[str]:
    """Return the text, context text and tool call arguments of `message`, excluding the text that it quotes."""
    arguments = [json.dumps(call.arguments, ensure_ascii=False) for call in message.metadata.tool_calls]
    unescaped_arguments = [text.replace("\\n", " ").replace("\\t", " ") for text in arguments]
    return [message.text, message.context_text[len(message.quote) :], *unescaped_arguments]


class ProvenanceTraversal:
    """A read-only, blocking pass over one tenant's messages, starting at the first erased message.

    It works like taint tracking. A message is tainted by the erased messages whose content it holds, and a conversation
    is exposed to the erased messages whose content has been in its context.
    """

    def __init__(
        self, store: Store, tenant: str, get_rarities: RarityFunction, query_matcher: QueryMatcher | None
    ) -> None:
        self._store = store
        self._tenant = tenant
        self._get_rarities = get_rarities
        self._query_matcher = query_matcher
        self.conversations = {
            conversation.id: conversation for conversation in store.conversations.list_for_tenant(tenant)
        }
        self.distinctive_terms = DistinctiveTerms(get_rarities)
        self.undescribed_images = UndescribedImageTracker()
        self.erased_ids: dict[TableName, set[int]] = defaultdict(set)
        self.redacted_message_ids: set[int] = set()
        self.quoting_message_ids: set[int] = set()
        self.citing_message_ids: set[int] = set()
        self.row_texts: dict[RowRef, str] = {}  # This holds the text of every note, fact and schedule.
        self.user_pinned_phrases: set[Phrase] = set()
        # The sets in the next four attributes hold ids of erased messages.
        self._taint_by_message: dict[int, set[int]] = {}
        self._exposure_by_conversation: dict[int, set[int]] = defaultdict(set)
        self._tenant_wide_exposure: set[int] = {NO_MESSAGE_ID}
        self._summary_taint_by_agent: dict[str, set[int]] = defaultdict(set)
        self._fully_exposed_conversation_ids: set[int] = set()
        # This maps a conversation id and a phrase to the first retained user message that has the phrase there.
        self._first_retyped_message_ids: dict[tuple[int, Phrase], int] = {}
        # This is nonzero only in a database that was restored from a backup.
        self._last_backed_up_message_id: int = store.db.get_state(LAST_BACKED_UP_MESSAGE_KEY, 0)
        self._summarized_conversation_ids = {
            overview.id for overview in store.summaries.list_overviews(tenant) if overview.summary
        }
        self._is_preexisting_phrase = cache(self._has_earlier_occurrence)

    def mark_erased(self, rows: Iterable[RowRef]) -> None:
        """Mark `rows` as erased, together with every row that is transitively derived from them."""
        while new_rows := {row for row in rows if row.id not in self.erased_ids[row.table]}:
            row_ids_by_table = defaultdict(list)
            for row in new_rows:
                self.erased_ids[row.table].add(row.id)
                row_ids_by_table[row.table].append(row.id)
            rows = [
                link.derived
                for table, row_ids in row_ids_by_table.items()
                for link in self._store.provenance.list_derived(table, row_ids)
            ]

    def collect_distinctive_terms(self) -> None:
        """Add the texts of the erased messages to `distinctive_terms`."""
        for message in self._store.messages.iter_by_ids(self._tenant, sorted(self.erased_ids["messages"])):
            if image_message_id := message.metadata.described_message_id:
                # A caption is attributed to its image, which a response can repeat before the caption is written.
                self.distinctive_terms.add_text(message.text, image_message_id, "other")
                continue
            # Results of builtin tools, and notes about preexisting files, only relay content that is stored elsewhere.
            is_relayed = message.role == "tool" or message.metadata.is_file_note
            if is_relayed and not message.metadata.is_external:
                continue
            author: AuthorKind
            if message.is_from_user:
                author = "person"
            elif is_relayed:
                author = "other"
            else:
                author = "model"
            for text in extract_message_texts(message):
                self.distinctive_terms.add_text(text, message.id, author)

    def find_repetitions(self, after_id: int) -> None:
        """Visit every message after `after_id` in order, and mark those that repeat, quote or cite erased content."""
        for page in self._store.messages.iter_pages(self._tenant, after_id):
            message_ids = [message.id for message in page]
            sources_by_message = defaultdict(list)
            for link in self._store.provenance.list_sources("messages", message_ids):
                sources_by_message[link.derived.id].append(link)
            derived_rows_by_message = defaultdict(list)
            for link in self._store.provenance.list_derived("messages", message_ids):
                derived_rows_by_message[link.source.id].append(link.derived)
            for message in page:
                self._visit_message(message, sources_by_message[message.id], derived_rows_by_message[message.id])

    def matches_query(self, text: str) -> bool:
        return bool(self._query_matcher and self._query_matcher.matches_text(text))

    def repeats_erased_content(self, text: str, conversation_id: int, as_of_id: float) -> bool:
        """Return whether the model-written `text` matches the query or repeats erased content."""
        return self.matches_query(text) or bool(self._find_repeated_message_ids(text, conversation_id, as_of_id))

    def copies_erased_content(self, text: str, as_of_id: float) -> bool:
        """Return whether `text` matches the query, or has an identifier or n-gram from an erased user message.

        This stricter test is for a line without provenance, which was normally written by hand. Restoring a backup also
        loses provenance, so any significant phrase counts if its message is in the restored backup.
        """
        if self.matches_query(text):
            return True
        for phrase in self._filter_novel_phrases(self.distinctive_terms.find_significant_phrases(text), as_of_id):
            stats = self.distinctive_terms.phrases[phrase]
            if stats.is_from_user and (is_identifier_phrase(phrase) or is_ngram(phrase)):
                return True
            if NO_MESSAGE_ID < min(stats.message_ids) <= self._last_backed_up_message_id:
                return True
        return False

    def is_revealing_name(self, name: str, as_of_id: float) -> bool:
        """Return whether the file name `name` matches the query, or has an identifier or rare word from erased text.

        The test is narrow because a match erases every line of the file.
        """
        words = name.casefold().split()
        rare_words = [
            word
            for word, rarity in zip(words, self._get_rarities(words), strict=True)
            if rarity >= RARE_WORD_RARITY and not (word.isdecimal() and len(word) <= MAX_COMMON_NUMBER_DIGITS)
        ]
        phrases = {phrase for word in rare_words for phrase in self.distinctive_terms.find_significant_phrases(word)}
        return self.matches_query(name) or any(self._filter_novel_phrases(phrases, as_of_id))

    def get_parent_conversation(self, conversation: Conversation) -> Conversation | None:
        """Return the conversation that holds the message from which `conversation` branched, if there is one."""
        if not conversation.branch_message_id:
            return None
        branch_message = self._store.messages.get(self._tenant, conversation.branch_message_id)
        return self.conversations[branch_message.conversation_id] if branch_message else None

    def _visit_message(self, message: StoredMessage, sources: list[Derivation], derived_rows: list[RowRef]) -> None:
        self.undescribed_images.visit_message(message, sources)
        source_taint = self._get_source_taint(sources)
        self._record_exposure(message, sources, source_taint)
        if message.id in self.erased_ids["messages"]:
            parent_taint = self._get_source_taint(link for link in sources if link.relation == "made from")
            self._propagate_taint(message, {message.id} | parent_taint, derived_rows)
        elif message.is_from_user:
            self._visit_user_message(message, sources)
            self._check_derived_rows(message, [row for row in derived_rows if row.table == "facts"])
        else:
            taint = self._check_generated_message(message, sources, source_taint)
            if taint is None:
                self._check_derived_rows(message, derived_rows)
            else:
                self._mark_repetition(message, derived_rows)
                self._propagate_taint(message, taint, derived_rows)

    def _get_source_taint(self, sources: Iterable[Derivation]) -> set[int]:
        """Return the union of the taints of the source messages in `sources`."""
        return {
            erased_id
            for link in sources
            if link.source.table == "messages"
            for erased_id in self._taint_by_message.get(link.source.id, ())
        }

    def _record_exposure(self, message: StoredMessage, sources: list[Derivation], source_taint: set[int]) -> None:
        """Expose the conversation of `message` to the erased content that was in context when it was written."""
        exposure = self._exposure_by_conversation[message.conversation_id]
        exposure.update(source_taint)
        # An agent's prompt summarizes its own recent conversations, and a tool can return any agent's summaries.
        for agent, summary_taint in self._summary_taint_by_agent.items():
            if message.role == "tool" or (message.role == "assistant" and agent == message.agent):
                exposure.update(summary_taint)
        if any(link.source == ANY_MESSAGE for link in sources):
            self._fully_exposed_conversation_ids.add(message.conversation_id)

    def _propagate_taint(self, message: StoredMessage, taint: set[int], derived_rows: list[RowRef]) -> None:
        """Record the taint of `message`, and expose every conversation that its content can reach."""
        self._taint_by_message[message.id] = taint
        self._exposure_by_conversation[message.conversation_id] |= taint
        if message.conversation_id in self._summarized_conversation_ids:
            self._summary_taint_by_agent[message.agent] |= taint
        is_tenant_wide_memo = message.role == "memo" and not message.metadata.is_summary_copy
        if is_tenant_wide_memo or any(row.table in TENANT_WIDE_TABLES for row in derived_rows):
            self._tenant_wide_exposure |= taint

    def _mark_repetition(self, message: StoredMessage, derived_rows: list[RowRef]) -> None:
        """Mark a message that repeats erased content: a memo for deletion, any other message for redaction."""
        if message.role == "memo":
            self.mark_erased([RowRef("messages", message.id)])
        else:
            self.redacted_message_ids.add(message.id)
        # Derived rows that have a text are checked individually. The others are erased, except messages, edits and
        # files. A fetched file stays on disk, so it needs its row for a later erasure of the exchange that fetched it.
        retained_tables = ("messages", "edits", "files")
        self.mark_erased(
            row for row in derived_rows if row.table not in retained_tables and not self.row_texts.get(row)
        )
        self._check_derived_rows(message, derived_rows)

    def _visit_user_message(self, message: StoredMessage, sources: list[Derivation]) -> None:
        """Record the erased phrases that the user typed again, and mark `message` if it quotes erased content."""
        for phrase in self.distinctive_terms.find_phrases("\n".join(extract_message_texts(message))):
            self._first_retyped_message_ids.setdefault((message.conversation_id, phrase), message.id)
        if not message.quote:
            return
        # The quoted text is matched too, because a reply to a notification such as a reminder has no provenance link.
        quoted_phrases = self.distinctive_terms.find_significant_phrases(message.quote)
        quoted_ids = {
            erased_id
            for phrase in self._filter_novel_phrases(quoted_phrases, message.id)
            for erased_id in self.distinctive_terms.phrases[phrase].message_ids
        }
        if quoted_ids or self.matches_query(message.quote) or self._quotes_tainted_message(sources):
            self.quoting_message_ids.add(message.id)
            self._exposure_by_conversation[message.conversation_id] |= quoted_ids

    def _check_generated_message(
        self, message: StoredMessage, sources: list[Derivation], source_taint: set[int]
    ) -> set[int] | None:
        """Return the taint of a message that no user wrote, or None if its text can be retained.

        An empty set still means that the text must be removed. A message that cites an erased file is also added to
        `citing_message_ids`.
        """
        if message.role == "note" and not message.metadata.is_file_note:
            return None
        if self.repeats_erased_content(" ".join(message.metadata.cited_files), message.conversation_id, message.id):
            self.citing_message_ids.add(message.id)
        texts = [text for text in extract_message_texts(message) if text]
        image_message_ids = self._get_undescribed_image_ids(message)
        if texts and image_message_ids:
            # These texts are the only description of the images, and other messages may repeat them.
            for text in texts:
                self.distinctive_terms.add_text(text, min(image_message_ids), "model")
            return source_taint | image_message_ids
        if self._quotes_tainted_message(sources):
            return source_taint
        repeated_ids = {
            erased_id
            for text in texts
            for erased_id in self._find_repeated_message_ids(text, message.conversation_id, message.id)
        }
        return repeated_ids if repeated_ids or any(map(self.matches_query, texts)) else None

    def _check_derived_rows(self, message: StoredMessage, derived_rows: list[RowRef]) -> None:
        """Mark each of `derived_rows` as erased if its own text repeats erased content.

        One message can create both a note that repeats a secret and a reminder that does not.
        """
        for row in derived_rows:
            text = self.row_texts.get(row, "")
            if not text:
                continue
            image_message_ids = self._get_undescribed_image_ids(message)
            taint = image_message_ids | self._find_repeated_message_ids(text, message.conversation_id, message.id)
            if taint:
                self.mark_erased([row])
                self._tenant_wide_exposure |= taint

    def _get_undescribed_image_ids(self, message: StoredMessage) -> set[int]:
        """Return the erased messages whose undescribed images were in context when the model wrote `message`."""
        if message.role not in ("assistant", "memo") or message.metadata.described_message_id:
            return set()
        return self.undescribed_images.get_in_context_message_ids(message.conversation_id, message.id)

    def _quotes_tainted_message(self, sources: list[Derivation]) -> bool:
        quoted_rows = [link.source for link in sources if link.relation == "quotes"]
        return any(
            bool(self._taint_by_message) if row == ANY_MESSAGE else row.id in self._taint_by_message
            for row in quoted_rows
        )

    def _find_repeated_message_ids(self, text: str, conversation_id: int, as_of_id: float) -> set[int]:
        """Return the erased messages whose phrases occur in `text` and have no retained source."""
        repeated_ids: set[int] = set()
        if not text:
            return repeated_ids
        for phrase in self.distinctive_terms.find_significant_phrases(text):
            stats = self.distinctive_terms.phrases[phrase]
            # An identifier that a user wrote cannot have another origin, so it needs no evidence of exposure.
            is_user_identifier = stats.is_from_user and is_identifier_phrase(phrase)
            source_ids = {
                erased_id
                for erased_id in stats.message_ids
                if erased_id <= as_of_id and (is_user_identifier or self._is_exposed(conversation_id, erased_id))
            }
            is_retyped = 0 < self._first_retyped_message_ids.get((conversation_id, phrase), 0) <= as_of_id
            if (
                source_ids
                and not is_retyped
                and phrase not in self.user_pinned_phrases
                and not self._is_preexisting_phrase(phrase)
            ):
                repeated_ids |= source_ids
        return repeated_ids

    def _filter_novel_phrases(self, phrases: Set[Phrase], as_of_id: float) -> Iterator[Phrase]:
        """Yield those of `phrases` that an erased message up to `as_of_id` introduced."""
        for phrase in phrases:
            first_message_id = min(self.distinctive_terms.phrases[phrase].message_ids)
            if first_message_id <= as_of_id and not self._is_preexisting_phrase(phrase):
                yield phrase

    def _is_exposed(self, conversation_id: int, erased_id: int) -> bool:
        """Return whether the conversation, or an ancestor before it branched, is exposed to message `erased_id`."""
        if (
            conversation_id in self._fully_exposed_conversation_ids
            or erased_id in self._tenant_wide_exposure
            or erased_id in self._exposure_by_conversation[conversation_id]
        ):
            return True
        conversation = self.conversations[conversation_id]
        parent = self.get_parent_conversation(conversation) if erased_id <= conversation.branch_message_id else None
        return bool(parent and parent.id != conversation_id and self._is_exposed(parent.id, erased_id))

    def _has_earlier_occurrence(self, phrase: Phrase) -> bool:
        """Return whether a retained message had `phrase` before any erased one, which makes it not distinctive."""
        first_erased_id = min(self.distinctive_terms.phrases[phrase].message_ids)
        agents = {conversation.agent for conversation in self.conversations.values()}
        namespaces = [get_message_namespace(self._tenant, agent) for agent in agents]
        chunks = find_chunks_with_terms(self._store.db.connection, namespaces, phrase)
        return any(
            self._is_earlier_retained_message(int(key), first_erased_id)
            and phrase in self.distinctive_terms.find_phrases(text)
            for key, text in islice(chunks, MAX_EARLIER_CHUNK_COUNT)
        )

    def _is_earlier_retained_message(self, message_id: int, first_erased_id: int) -> bool:
        if message_id in self._taint_by_message or message_id in self.erased_ids["messages"]:
            return False
        if first_erased_id != NO_MESSAGE_ID:
            return message_id < first_erased_id
        # The erased text has no position in the message order, so any retained user message counts as earlier.
        return any(message.is_from_user for message in self._store.messages.get_many(self._tenant, [message_id]))
