"""Computation of the `ErasurePlan` for a target, on a separate read-only database connection."""

import asyncio
import json
import math
from collections.abc import Iterator
from contextlib import closing, suppress
from functools import cached_property
from itertools import filterfalse
from pathlib import Path
from typing import Any, NamedTuple

from knowledge.documents.scans import ScannedPageRepository
from knowledge.parsers import formats
from knowledge.search.lookup import list_document_chunks
from memory.bulk_reads import run_bulk_read, split_into_fragments
from memory.erasure.distinctive_terms import RarityFunction
from memory.erasure.plan import ErasurePlan, ErasureTarget
from memory.erasure.query_matcher import QueryMatcher
from memory.erasure.source_text import read_source_text
from memory.erasure.traversal import NO_MESSAGE_ID, ProvenanceTraversal, extract_message_texts
from memory.erasure.written_files import WrittenFileScanner, extract_title
from memory.home import Home, is_rendition, read_text_lenient
from memory.repositories.checkpoints import CheckpointRepository
from memory.repositories.conversations import Conversation
from memory.repositories.facts import FactRepository
from memory.repositories.messages import StoredMessage
from memory.repositories.provenance import RowRef, build_message_refs
from memory.repositories.schedules import get_schedule_texts
from memory.store import Store
from memory.summary_text import list_summary_sentences, parse_excerpts
from memory.wiki import PINNED_PAGES, Wiki
from runtime.serialization import deserialize_record, serialize_record

FIRST_MESSAGE_ID = 1
MAX_IN_THREAD_FILE_BYTES = 200_000


async def plan_erasure(store: Store, home: Home, target: ErasureTarget) -> ErasurePlan:
    """Compute the plan for `target` in a thread or, if there is much to read, in a worker process."""
    if target.is_entire_tenant:
        return ErasurePlan(target.tenant, is_entire_tenant=True)
    message_count = store.messages.get_latest_id(target.tenant) - target.message_id
    requires_worker = await asyncio.to_thread(_has_expensive_files, home, target)
    fragments = await run_bulk_read(
        stream_plan_json,
        str(home.root),
        serialize_record(target),
        message_count=message_count,
        requires_worker=requires_worker,
    )
    return deserialize_record(ErasurePlan, json.loads("".join(fragments)))


def _has_expensive_files(home: Home, target: ErasureTarget) -> bool:
    """Return whether searching the tenant's files in a thread could stall the event loop by holding the GIL."""
    total_bytes = 0
    for path in (*home.list_uploaded_files(target.tenant), *home.list_written_files(target.tenant)):
        is_image = formats.get_parser_spec(path) is formats.IMAGE_PARSER
        if target.query and not (is_image or formats.is_text_format(path)):
            return True  # The size of a compressed document does not bound its content.
        if target.query or _has_omitted_source(path):
            with suppress(OSError):
                total_bytes += path.stat().st_size
    return total_bytes > MAX_IN_THREAD_FILE_BYTES


def _has_omitted_source(path: Path) -> bool:
    """Return whether `path` is a text file whose parser omits parts of the source, as for HTML."""
    return formats.is_text_format(path) and not formats.is_plain_text_format(path)


def stream_plan_json(home_root: str, target_record: dict[str, Any]) -> Iterator[str]:
    """Compute the plan for a serialized `ErasureTarget` and yield its JSON in fragments. This call blocks."""
    from knowledge.search.lexicon import get_shared_lexicon  # A lazy import keeps numpy out of startup.

    home = Home(Path(home_root))
    target = deserialize_record(ErasureTarget, target_record)
    with closing(Store(home.database_path, read_only=True)) as store:
        planner = ErasurePlanner(store, home, target, lambda words: get_shared_lexicon().get_word_rarities(words))
        plan = planner.build_plan()
    yield from split_into_fragments(json.dumps(serialize_record(plan)))


class _SummaryVersion(NamedTuple):
    text: str
    as_of_id: float  # This is the latest message that the author of `text` could have read.
    is_user_written: bool


class ErasurePlanner:
    """Builds the `ErasurePlan` for one target."""

    def __init__(self, store: Store, home: Home, target: ErasureTarget, get_rarities: RarityFunction) -> None:
        self._store = store
        self._home = home
        self._target = target
        self._tenant = target.tenant
        self._query_matcher = QueryMatcher(target.query, get_rarities) if target.query else None
        self._traversal = ProvenanceTraversal(store, target.tenant, get_rarities, self._query_matcher)
        self._notes = Wiki(store, home).list_notes(target.tenant)
        self._facts = FactRepository(store.db).list_for_tenant(target.tenant)
        self._written_files = WrittenFileScanner(store, home, target.tenant, self._notes)
        self._uploaded_paths = [
            path for path in home.list_uploaded_files(target.tenant) if not (path.is_symlink() or is_rendition(path))
        ]

    def build_plan(self) -> ErasurePlan:
        """Run the planning steps, each of which depends on what the earlier steps have marked."""
        traversal = self._traversal
        traversal.row_texts = {RowRef("notes", note.id): note.line for note in self._notes}
        traversal.row_texts |= {fact.ref: fact.line for fact in self._facts}
        traversal.row_texts |= get_schedule_texts(self._store, self._tenant)
        traversal.mark_erased(self._find_root_rows())

        source_paths = self._collect_erased_files()
        traversal.collect_distinctive_terms()
        self._register_undescribed_images()
        revoked_notes = self._collect_matching_notes() if self._target.query else []
        self._collect_user_pinned_phrases()
        self._find_repetitions()
        traversal.mark_erased(list(self._written_files.find_rows_with_revealing_names(traversal)))

        emptied_conversation_ids = self._mark_emptied_conversations()
        checkpoint_ids = self._mark_erased_checkpoints(emptied_conversation_ids)
        summary_sentences = {}
        for conversation in traversal.conversations.values():
            if sentences := self._find_erased_sentences(conversation, emptied_conversation_ids):
                summary_sentences[conversation.id] = sentences
        rendition_paths = self._list_erased_renditions(source_paths)
        version_paths = self._written_files.find_erased_versions(traversal)
        erased_paths = list(dict.fromkeys([*source_paths, *rendition_paths, *version_paths]))
        return ErasurePlan(
            self._tenant,
            row_ids={table: sorted(row_ids) for table, row_ids in traversal.erased_ids.items() if row_ids},
            redacted_message_ids=sorted(traversal.redacted_message_ids - traversal.erased_ids["messages"]),
            quoting_message_ids=sorted(traversal.quoting_message_ids),
            citing_message_ids=sorted(traversal.citing_message_ids),
            checkpoint_ids=checkpoint_ids,
            file_paths=[self._home.get_relative_path(path) for path in erased_paths],
            revoked_notes=revoked_notes,
            wiki_lines=dict(self._find_erased_wiki_lines(excluded_paths=set(erased_paths))),
            summary_sentences=summary_sentences,
        )

    def _find_root_rows(self) -> list[RowRef]:
        """Return the rows that the target selects directly."""
        target = self._target
        if target.conversation_id:
            return build_message_refs(self._iter_conversation_root_ids(target.conversation_id))
        if target.message_id:
            messages = self._store.messages.get_many(self._tenant, [target.message_id])
            return build_message_refs(root_id for message in messages for root_id in self._find_origin_ids(message))
        return self._find_query_root_rows()

    def _iter_conversation_root_ids(self, conversation_id: int) -> Iterator[int]:
        """Yield the message ids of a conversation and its threads, replacing a relayed message with its origins."""
        selected = {conversation_id: self._traversal.conversations[conversation_id]}
        # One pass is enough, because a thread is always newer than its main conversation.
        for conversation in self._traversal.conversations.values():
            if conversation.main_conversation_id in selected:
                selected[conversation.id] = conversation
        for conversation in selected.values():
            for message in self._store.messages.iter_for_conversation(conversation):
                if message.metadata.is_relay:
                    yield from self._find_origin_ids(message)
                else:
                    yield message.id

    def _find_query_root_rows(self) -> list[RowRef]:
        """Return the user messages, captioned images, notes, facts and schedules that match the query."""
        matches_query = self._traversal.matches_query
        candidate_ids = [
            message_id for message_id in self._matching_message_ids if message_id <= self._target.max_message_id
        ]
        message_ids = [
            message.metadata.described_message_id or message.id
            for message in self._store.messages.iter_by_ids(self._tenant, candidate_ids)
            if (message.is_from_user or message.metadata.described_message_id)
            and matches_query("\n".join(extract_message_texts(message)))
        ]
        matching_rows = [row for row, text in self._traversal.row_texts.items() if matches_query(text)]
        matching_rows += [
            RowRef("notes", note.id) for note in self._notes if (note.page, note.line) in self._multiline_matches
        ]
        return build_message_refs(message_ids) + matching_rows

    @cached_property
    def _multiline_matches(self) -> set[tuple[str, str]]:
        """The page key and text of the lines of each written file that match the query only together.

        Wiki pages are excluded, because each of their lines is an independent note.
        """
        matches: set[tuple[str, str]] = set()
        if not self._query_matcher:
            return matches
        for path in self._written_files.paths:
            if self._home.parse_file_path(path)[1] != "wiki":
                page_key = self._written_files.get_page_key(path)
                lines = list(filterfalse(self._query_matcher.matches_text, read_text_lenient(path).splitlines()))
                matches.update((page_key, line) for line in self._query_matcher.select_contributing_lines(lines))
        return matches

    @cached_property
    def _matching_message_ids(self) -> list[int]:
        """The messages of any author whose text, quote or cited file names match the query."""
        if not self._target.query:
            return []
        matches_query = self._traversal.matches_query
        message_ids = []
        for message in self._store.messages.iter_prefiltered(self._tenant, matches_query):
            texts = [*extract_message_texts(message), message.quote, " ".join(message.metadata.cited_files)]
            if matches_query("\n".join(texts)):
                message_ids.append(message.id)
        return message_ids

    def _find_origin_ids(self, message: StoredMessage) -> list[int]:
        """Return the user messages from which `message` is derived, directly or through another agent."""
        while not message.is_from_user:
            links = self._store.provenance.list_sources("messages", [message.id])
            # Copies of a message are linked in both directions, so following a link to a later one would be a cycle.
            source_ids = [
                link.source.id
                for link in links
                if link.relation == "made from" and link.source.table == "messages" and link.source.id < message.id
            ]
            sources = self._store.messages.get_many(self._tenant, source_ids)
            if not sources:
                break
            if message.role == "assistant":  # One response can answer several coalesced messages.
                return [origin_id for source in sources for origin_id in self._find_origin_ids(source)]
            message = sources[0]
        return [message.id]

    def _collect_erased_files(self) -> list[Path]:
        """Return the files that came with erased messages or match the query, and index their distinctive terms.

        A file that was uploaded twice is retained until both of its messages are erased.
        """
        traversal = self._traversal
        erased_ids = traversal.erased_ids
        first_message_id_by_file: dict[int, int] = {}
        for link in self._store.provenance.list_sources("files", sorted(erased_ids["files"])):
            first_message_id_by_file.setdefault(link.derived.id, link.source.id)
            if link.source.id not in erased_ids["messages"]:
                erased_ids["files"].discard(link.derived.id)
        file_ids = sorted(erased_ids["files"])
        file_id_by_path = self._store.files.find_paths(file_ids, self._uploaded_paths)
        for path, file_id in file_id_by_path.items():
            self._collect_file_terms(path, first_message_id_by_file[file_id])
        # An uploaded file that an agent has edited is among the written files.
        file_id_by_path |= self._store.files.find_paths(file_ids, self._written_files.paths)
        paths = list(file_id_by_path)
        query_matcher = self._query_matcher
        if not query_matcher:
            return paths
        for path in sorted(set(self._uploaded_paths) - file_id_by_path.keys()):
            name = self._home.parse_file_path(path)[2]
            names = [name, Path(name).stem.replace("_", " ")]
            source_text = read_source_text(path, include_opaque_data=query_matcher.has_long_code)
            if query_matcher.matches_text("\n".join([*names, *self._list_chunks(path), source_text])):
                paths.append(path)
                for text in names:
                    traversal.distinctive_terms.add_text(text, NO_MESSAGE_ID, "other")
                self._collect_file_terms(path, NO_MESSAGE_ID)
        return paths

    def _collect_file_terms(self, path: Path, message_id: int) -> None:
        """Index the distinctive terms of the file's parsed text, and the identifiers in its source."""
        distinctive_terms = self._traversal.distinctive_terms
        for chunk in self._list_chunks(path):
            distinctive_terms.add_text(chunk, message_id, "other")
        if _has_omitted_source(path):
            distinctive_terms.add_identifiers(read_source_text(path, include_opaque_data=False), message_id)

    def _register_undescribed_images(self) -> None:
        directories = self._home.list_file_directories(self._tenant)
        namespaces = [self._home.get_namespace_and_name(directory)[0] for directory in directories]
        transcribed_count, page_count = ScannedPageRepository(self._store.db.connection).get_progress(namespaces)
        messages = self._store.messages.iter_by_ids(self._tenant, sorted(self._traversal.erased_ids["messages"]))
        self._traversal.undescribed_images.register_erased_messages(
            [message for message in messages if message.metadata.images],
            scans_transcribed=transcribed_count == page_count,
        )

    def _collect_matching_notes(self) -> list[str]:
        """Index the distinctive terms of the notes, facts and schedules that match the query.

        Return the matching lines that are no longer on any page, but remain in prompts or as former facts.
        """
        traversal = self._traversal
        page_lines = {line for path in self._list_page_paths() for line in read_text_lenient(path).splitlines()}
        prompted_notes = self._store.conversations.list_prompted_notes(self._tenant)
        prompted_lines = {line for text in prompted_notes for line in text.splitlines()}
        prompted_lines |= {fact.line for fact in self._facts}
        prompted_lines |= {note.line for note in self._notes if note.page in PINNED_PAGES}
        for line in filter(traversal.matches_query, {*page_lines, *prompted_lines, *traversal.row_texts.values()}):
            traversal.distinctive_terms.add_text(line, NO_MESSAGE_ID, "person")
        current_notes = {line.removeprefix("- ") for line in page_lines}
        return [
            line
            for line in prompted_lines - page_lines
            if traversal.matches_query(line) and line.partition(": ")[2] not in current_notes
        ]

    def _collect_user_pinned_phrases(self) -> None:
        """Exempt the phrases of retained notes that have no source message, since a text may repeat those instead."""
        traversal = self._traversal
        for note in self._notes:
            if not note.message_id and note.id not in traversal.erased_ids["notes"]:
                traversal.user_pinned_phrases |= traversal.distinctive_terms.find_phrases(note.line)

    def _find_repetitions(self) -> None:
        """Run the traversal from the earliest message that can contain erased content."""
        traversal = self._traversal
        start_ids = [*traversal.erased_ids["messages"], *self._matching_message_ids]
        if any(NO_MESSAGE_ID in stats.message_ids for stats in traversal.distinctive_terms.phrases.values()):
            start_ids.append(FIRST_MESSAGE_ID)  # A phrase without a source message can predate every message.
        if start_ids:
            traversal.find_repetitions(after_id=min(start_ids) - 1)

    def _list_page_paths(self) -> list[Path]:
        """Return the paths of the written files and of the tenant's profile, if it exists."""
        paths = list(self._written_files.paths)
        profile_path = self._home.get_profile_path(self._tenant)
        if profile_path.is_file():
            paths.append(profile_path)
        return paths

    def _list_chunks(self, path: Path) -> list[str]:
        return list_document_chunks(self._store.db.connection, *self._home.get_namespace_and_name(path))

    def _list_erased_renditions(self, source_paths: list[Path]) -> list[Path]:
        """Return the image renditions of `source_paths`, and those that only erased messages refer to."""
        renditions = [
            rendition for path in source_paths for rendition in self._home.list_renditions(self._tenant, path)
        ]
        # The source file of a rendition may have been deleted or moved, so the messages are searched too.
        image_paths = self._store.messages.list_exclusive_images(sorted(self._traversal.erased_ids["messages"]))
        renditions.extend(filter(is_rendition, (self._home.root / path for path in image_paths)))
        return renditions

    def _mark_emptied_conversations(self) -> set[int]:
        """Return the conversations that retain only prompt updates and memos, and mark those messages as erased."""
        messages = self._store.messages
        erased_ids = self._traversal.erased_ids["messages"]
        emptied_ids = set()
        for conversation_id in messages.list_conversation_ids(sorted(erased_ids)):
            conversation = self._traversal.conversations[conversation_id]
            if all(
                message.id in erased_ids or message.role in ("note", "memo")
                for message in messages.iter_for_conversation(conversation)
            ):
                emptied_ids.add(conversation_id)
                erased_ids.update(message.id for message in messages.iter_for_conversation(conversation))
        return emptied_ids

    def _mark_erased_checkpoints(self, emptied_conversation_ids: set[int]) -> list[int]:
        """Return the ids of the checkpoints to delete, and mark their memos as erased."""
        checkpoints = [
            checkpoint
            for checkpoint in CheckpointRepository(self._store).list_for_tenant(self._tenant)
            if checkpoint.conversation_id in emptied_conversation_ids
            or self._traversal.repeats_erased_content(checkpoint.label, checkpoint.conversation_id, checkpoint.head_id)
        ]
        memo_ids = [checkpoint.memo_id for checkpoint in checkpoints if checkpoint.memo_id]
        self._traversal.mark_erased(build_message_refs(memo_ids))
        return [checkpoint.id for checkpoint in checkpoints]

    def _find_erased_wiki_lines(self, excluded_paths: set[Path]) -> Iterator[tuple[str, list[str]]]:
        """Yield the relative path of each page that has lines to remove, together with those lines.

        A line is identified by its page key and its text, because the agent's directory may have been renamed.
        """
        traversal = self._traversal
        profile_path = self._home.get_profile_path(self._tenant)
        line_by_row = {RowRef("notes", note.id): (note.page, note.line) for note in self._notes}
        line_by_row |= {fact.ref: (profile_path.stem, fact.line) for fact in self._facts if fact.state == "current"}
        recorded_lines = set(line_by_row.values())
        retained_lines = {line for row, line in line_by_row.items() if row.id not in traversal.erased_ids[row.table]}
        erased_lines = recorded_lines - retained_lines
        for path in self._list_page_paths():
            if path in excluded_paths:
                continue
            page_key = path.stem if path == profile_path else self._written_files.get_page_key(path)
            title = "" if path == profile_path else extract_title(page_key)
            as_of_id = self._store.messages.get_latest_id(self._tenant, before_timestamp=path.stat().st_mtime)
            lines = [
                line
                for line in read_text_lenient(path).splitlines()
                if (page_key, line) in erased_lines
                or (page_key, line) in self._multiline_matches
                or ((page_key, line) not in recorded_lines and traversal.copies_erased_content(line, as_of_id))
                or (line.strip() and traversal.matches_query(f"{title} {line}"))
            ]
            if lines:
                yield self._home.get_relative_path(path), lines

    def _find_erased_sentences(self, conversation: Conversation, emptied_conversation_ids: set[int]) -> list[str]:
        """Return the sentences to remove from all versions of the conversation's summary.

        A sentence is evaluated in the first version that has it, because later versions only copy it.
        """
        traversal = self._traversal
        is_erased_by_sentence: dict[str, bool] = {}
        parent = traversal.get_parent_conversation(conversation)
        for text, as_of_id, is_user_written in self._iter_summary_versions(conversation):
            # A version from before the branch point was inherited from the parent conversation.
            origin = parent if parent and as_of_id <= conversation.branch_message_id else conversation
            excerpts = parse_excerpts(text)
            for sentence in list_summary_sentences(text):
                if sentence in is_erased_by_sentence:
                    continue
                is_erased_excerpt = sentence in excerpts and self._is_erased_excerpt(
                    excerpts[sentence], origin, as_of_id
                )
                if origin.id in emptied_conversation_ids or is_erased_excerpt:
                    is_erased = True
                elif is_user_written:
                    is_erased = traversal.copies_erased_content(sentence, as_of_id)
                elif traversal.repeats_erased_content(sentence, conversation.id, as_of_id):
                    is_erased = True
                else:
                    is_erased = bool(traversal.undescribed_images.get_in_context_message_ids(origin.id, as_of_id))
                is_erased_by_sentence[sentence] = is_erased
        return [sentence for sentence, is_erased in is_erased_by_sentence.items() if is_erased]

    def _is_erased_excerpt(self, excerpt: str, conversation: Conversation, as_of_id: float) -> bool:
        """Return whether an erased or redacted message of `conversation` or its main conversation has `excerpt`."""
        conversation_ids = (conversation.id, conversation.main_conversation_id)
        return any(
            conversation_id in conversation_ids and message_id <= as_of_id and excerpt in text
            for conversation_id, message_id, text in self._erased_message_texts
        )

    @cached_property
    def _erased_message_texts(self) -> list[tuple[int, int, str]]:
        """The conversation id, message id and whitespace-normalized text of each erased or redacted message."""
        message_ids = self._traversal.erased_ids["messages"] | self._traversal.redacted_message_ids
        messages = self._store.messages.iter_by_ids(self._tenant, sorted(message_ids))
        return [(message.conversation_id, message.id, " ".join(message.text.split())) for message in messages]

    def _iter_summary_versions(self, conversation: Conversation) -> Iterator[_SummaryVersion]:
        """Yield every stored version of the conversation's summary and its title, oldest first."""
        edits = self._store.messages.list_summary_edits(conversation)
        for segment in self._store.conversations.list_segments(conversation.id):
            yield _SummaryVersion(segment.summary, segment.last_summarized_id, is_user_written=False)
            for edit in edits:
                if edit.metadata.segment_id == segment.id:
                    yield _SummaryVersion(edit.metadata.prompt_part_text, edit.id, is_user_written=True)
        summary = self._store.summaries.get(conversation.id)
        yield _SummaryVersion(summary.generated_text, summary.last_summarized_id, is_user_written=False)
        yield _SummaryVersion(summary.title, math.inf, is_user_written=summary.has_custom_title)
        yield _SummaryVersion(summary.text, math.inf, is_user_written=True)
        for path in self._home.find_summary_paths(conversation.id):
            yield _SummaryVersion(read_text_lenient(path), math.inf, is_user_written=True)
