"""The tools that search messages and documents, read a message, and write wiki notes."""

from collections.abc import Set
from dataclasses import dataclass

from agents.context.retrieval import ContextRetriever, format_memory_line, quote_chunk
from agents.context.system_prompt import SystemPromptManager
from agents.files.editor import FileEditor
from agents.prompts.images import format_unsearched_scans_note
from agents.prompts.quoting import quote_untrusted
from agents.tool import Payload, ToolContext, ToolEffect, ToolSpec
from agents.tools.files import FILE_READING_TOOL_NAMES
from knowledge.documents import DocumentStore
from knowledge.documents.scans import format_page_ranges, list_pending_page_numbers
from memory.home import Home
from memory.recall.dates import DateRange, parse_date_range
from memory.recall.selector import RecalledMessage
from memory.recall.service import RecallService
from memory.store import Store
from memory.wiki import PINNED_PAGES, PINS_PAGE, normalize_page_name
from runtime.errors import ToolError

SEARCH_PAGE_SIZE = 6
MAX_SEARCH_RESULTS = 60  # The total over all pages.
LISTING_PAGE_SIZE = 20
MAX_LISTED_MESSAGE_CHARS = 200
MAX_PAGE_CHARS = 2400
NEIGHBOR_COUNT = 2  # The number of messages that `read_message` includes on each side.
MAX_ADJACENT_MESSAGE_CHARS = 300
MAX_WIKI_EXCERPTS = 2
MAX_WIKI_EXCERPT_CHARS = 300
MAX_DOCUMENT_EXCERPT_CHARS = 600
SQLITE_INTEGER_LIMIT = 2**63
NO_RESULTS_MESSAGE = "Nothing was found."
LOW_RELEVANCE_MESSAGE = "No message matches well. These are the nearest, and may have nothing to do with it:"


@dataclass(frozen=True)
class MemorySearchRequest:
    """The parameters of a memory search. With an empty query, it lists all messages in `date_range`."""

    query: str
    date_range: DateRange | None = None
    page: int = 1
    excluded_message_ids: Set[int] = frozenset()
    in_context_message_ids: Set[int] = frozenset()  # These are already in the prompt, so they are ranked last.

    def get_page_and_remaining_count[T](self, results: list[T], page_size: int) -> tuple[list[T], int]:
        """Return the requested page of `results`, and the number of results after it."""
        end = self.page * page_size
        return results[end - page_size : end], len(results[end:])


@dataclass(frozen=True)
class _ResultPage:
    results: list[RecalledMessage]
    remaining_count: int  # The number of results on later pages.
    is_count_lower_bound: bool = False


@dataclass(kw_only=True)
class MemoryTools:
    store: Store
    home: Home
    recall: RecallService
    document_store: DocumentStore
    context_retriever: ContextRetriever
    system_prompts: SystemPromptManager
    file_editor: FileEditor

    async def run_search(self, tenant: str, request: MemorySearchRequest, quoted_message_ids: list[int]) -> str:
        """Search the messages, checkpoint notes and wiki pages of all the tenant's agents, and format one page.

        The ids of the messages on that page are appended to `quoted_message_ids`.
        """
        if request.page < 1:
            raise ToolError("Pages count from 1.")
        if request.query.strip():
            page = await self._search_messages(tenant, request)
        else:
            page = self._list_messages(tenant, request)
        quoted_message_ids.extend(result.message.id for result in page.results)
        lines = [LOW_RELEVANCE_MESSAGE] if any(result.is_low_relevance for result in page.results) else []
        lines += [self._format_result(result) for result in page.results]
        if request.page == 1 and not request.date_range:
            wiki_directories = self.home.list_wiki_directories(tenant)
            excerpts = await self.document_store.search_excerpts(
                wiki_directories, request.query, MAX_WIKI_EXCERPTS, MAX_WIKI_EXCERPT_CHARS, relevant_only=True
            )
            lines += [f"[{excerpt.filename}] {excerpt.text}" for excerpt in excerpts]
        if not lines and request.page == 1:
            return NO_RESULTS_MESSAGE
        if page.remaining_count:
            qualifier = "At least " if page.is_count_lower_bound else ""
            lines.append(f"{qualifier}{page.remaining_count} more, from page {request.page + 1} on.")
        else:
            lines.append("There are no more.")
        return "\n".join(lines)

    def read_message(self, tenant: str, message_id: int, offset: int, quoted_message_ids: list[int]) -> str:
        """Return one page of a message's text, with the adjacent messages if that page is the whole text.

        The ids of the returned messages are appended to `quoted_message_ids`.
        """
        message = self.store.messages.get(tenant, message_id) if 0 < message_id < SQLITE_INTEGER_LIMIT else None
        if message is None:
            raise ToolError(f"There is no message {message_id}.")
        if not 0 <= offset < max(len(message.text), 1):
            raise ToolError(
                f"Message {message_id} has {len(message.text)} characters: give an offset from 0 to below that."
            )
        end = offset + MAX_PAGE_CHARS
        is_truncated = end < len(message.text)
        is_partial = offset > 0 or is_truncated
        quoted_messages = [message] if is_partial else self.store.messages.list_with_neighbors(message, NEIGHBOR_COUNT)
        lines = []
        for quoted_message in quoted_messages:
            quoted_message_ids.append(quoted_message.id)
            if quoted_message.id == message.id:
                excerpt = quoted_message.text[offset:end]
            else:
                excerpt = quoted_message.text[:MAX_ADJACENT_MESSAGE_CHARS]
            if excerpt:
                lines.append(self._format_result(RecalledMessage(quoted_message, excerpt)))
        text = "\n".join(lines)
        return f"{text} [… goes on at offset {end}]" if is_truncated else text

    @ToolSpec(name="search_memory", effect=ToolEffect.READ, idempotent=True, priority=160)
    async def search_memory(
        self, tool_context: ToolContext, query: str = "", since: str = "", until: str = "", page: int = 1
    ) -> str:
        """Search all past chats, notes and checkpoints. Recall shows only a part: search before saying that you don't
        know, and for lists and counts. Dates are YYYY-MM-DD; with no query, they list all messages."""
        tenant = tool_context.conversation.tenant
        request = MemorySearchRequest(
            query,
            date_range=parse_date_range(since, until, self.recall.get_local_time(tenant).date()),
            page=page,
            excluded_message_ids=self.recall.get_turn_message_ids(tenant, tool_context.message_id),
            in_context_message_ids=tool_context.in_context_message_ids,
        )
        return quote_untrusted("memory", await self.run_search(tenant, request, tool_context.quoted_message_ids))

    @ToolSpec(name="read_memory", effect=ToolEffect.READ, idempotent=True, priority=50)
    async def read_memory(self, tool_context: ToolContext, message: int, offset: int = 0) -> str:
        """Read a message by its number, with those around it."""
        text = self.read_message(tool_context.conversation.tenant, message, offset, tool_context.quoted_message_ids)
        return quote_untrusted("memory", text)

    @ToolSpec(name="search_documents", effect=ToolEffect.READ, idempotent=True, priority=130)
    async def search_documents(self, tool_context: ToolContext, query: str) -> str:
        """Search your documents and the files sent to you."""
        conversation = tool_context.conversation
        directories = self.context_retriever.list_search_directories(conversation.agent, conversation.tenant)
        excerpts = await self.document_store.search_excerpts(
            directories, query, SEARCH_PAGE_SIZE, MAX_DOCUMENT_EXCERPT_CHARS
        )
        result = "\n".join(map(quote_chunk, excerpts)) or NO_RESULTS_MESSAGE
        pending_scans = [
            scan for directory in directories for scan in self.document_store.get_pending_scans(directory).items()
        ]
        if not pending_scans:
            return result
        file_names = ", ".join(
            f"{name} ({format_page_ranges(list_pending_page_numbers(transcriptions))})"
            for name, transcriptions in pending_scans[:SEARCH_PAGE_SIZE]
        )
        if len(pending_scans) > SEARCH_PAGE_SIZE:
            file_names += f" and {len(pending_scans) - SEARCH_PAGE_SIZE} more files"
        return f"{result}\n{format_unsearched_scans_note(file_names=file_names)}"

    async def _get_note_payload(self, tool_context: ToolContext, page: str, text: str) -> Payload:
        return " ".join(text.split()) if normalize_page_name(page) in PINNED_PAGES else ""

    @ToolSpec(
        name="write_note",
        effect=ToolEffect.INSTRUCT,
        get_payload=_get_note_payload,
        idempotent=True,
        priority=30,
        invalidates=FILE_READING_TOOL_NAMES,
    )
    async def write_note(self, tool_context: ToolContext, page: str, text: str) -> str:
        """Add a line to your wiki. The pages "preferences" and "mistakes" stay in your mind; others are searched."""
        if normalize_page_name(page) == PINS_PAGE:
            page = "preferences"  # Only the user writes to the pins page.
        with self.store.db.begin_transaction():
            note = self.system_prompts.add_note(tool_context.conversation, page, text, tool_context.message_id)
            self.file_editor.record_note_edit(tool_context, note)
        return "Saved."

    async def _search_messages(self, tenant: str, request: MemorySearchRequest) -> _ResultPage:
        results = await self.recall.search_messages(
            tenant,
            request.query,
            limit=MAX_SEARCH_RESULTS,
            date_range=request.date_range,
            excluded_ids=request.excluded_message_ids,
        )
        if any(result.is_low_relevance for result in results):
            results = results[:SEARCH_PAGE_SIZE]
        results = sorted(results, key=lambda result: result.message.id in request.in_context_message_ids)
        page_results, remaining_count = request.get_page_and_remaining_count(results, SEARCH_PAGE_SIZE)
        return _ResultPage(page_results, remaining_count, is_count_lower_bound=len(results) == MAX_SEARCH_RESULTS)

    def _list_messages(self, tenant: str, request: MemorySearchRequest) -> _ResultPage:
        if not request.date_range:
            raise ToolError("Give a query, or dates.")
        message_ids = self.recall.list_message_ids_in_period(tenant, request.date_range, request.excluded_message_ids)
        page_message_ids, remaining_count = request.get_page_and_remaining_count(message_ids, LISTING_PAGE_SIZE)
        messages = self.store.messages.get_many(tenant, page_message_ids)
        results = [
            RecalledMessage(message, message.text[:MAX_LISTED_MESSAGE_CHARS])
            for message in sorted(messages, key=lambda message: message.created_at)
        ]
        return _ResultPage(results, remaining_count)

    def _format_result(self, result: RecalledMessage) -> str:
        timezone = self.context_retriever.get_timezone(result.message.tenant)
        return f"#{result.message.id} {format_memory_line(result, timezone)}"
