"""The tools of `pinyon mcp`. They access only the owner's tenant, and all are idempotent.

The tools run in the host. The MCP server process reads their signatures and docstrings, and forwards each call.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from agents.context.message_rendering import format_timestamp
from agents.tools.memory import MemorySearchRequest
from bot.channels.terminal import TERMINAL_CHANNEL
from memory.repositories.chats import OWNER_TENANT
from memory.repositories.checkpoints import MAX_LABEL_CHARS, Checkpoint, normalize_label
from memory.repositories.conversations import Conversation
from memory.wiki import PINNED_PAGES, normalize_page_name
from runtime.errors import ToolError

if TYPE_CHECKING:  # The MCP server process does not import the application while another process is the host.
    from bot.app import App

type ToolFunction = Callable[..., Awaitable[str]]

INDEXING_TIMEOUT_SECONDS = 20  # After this time, a search uses whatever has been indexed so far.
MAX_NOTE_CHARS = 10_000
MAX_LISTED_CHECKPOINTS = 50


class McpServerTools:
    """Each public method is a tool. Its parameters and its docstring are published to MCP clients."""

    def __init__(self, app: App, wait_until_indexed: Callable[[], Awaitable[None]]) -> None:
        self._app = app
        self._wait_until_indexed = wait_until_indexed

    async def search_memory(self, query: str) -> str:
        """Search the user's messages with every agent, their imported chats, notes and checkpoints."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._wait_until_indexed(), INDEXING_TIMEOUT_SECONDS)
        return await self._app.agents.memory_tools.run_search(
            OWNER_TENANT, MemorySearchRequest(query), quoted_message_ids=[]
        )

    async def read_memory(self, message_id: Annotated[int, Field(gt=0, lt=2**63)]) -> str:
        """Read a message that search_memory found, with the messages around it."""
        return self._app.agents.memory_tools.read_message(OWNER_TENANT, message_id, offset=0, quoted_message_ids=[])

    async def write_note(self, text: str, page: str = "notes", agent: str = "") -> str:
        """Add a line to a page of an agent's wiki. Without an agent, the default one's."""
        _check_length("note", text, MAX_NOTE_CHARS)
        page_name = normalize_page_name(page)
        if page_name in PINNED_PAGES:
            raise ToolError(f"The page {page_name} instructs the agent, so only the user adds to it: name another.")
        agent_name = self._app.context.personas.resolve_name_or_default(agent)
        note = self._app.memory.wiki.add_note(agent_name, OWNER_TENANT, page, text)
        wiki_directory = self._app.home.get_wiki_directory(note.agent, OWNER_TENANT)
        await self._app.knowledge.document_store.sync_directory(wiki_directory)
        return f"Written to {note.agent}'s page {note.page}."

    async def save_checkpoint(self, label: str = "", note: str = "", agent: str = "") -> str:
        """Checkpoint the user's latest conversation, with a note of work and decisions that every agent can find."""
        _check_length("label", label, MAX_LABEL_CHARS)
        _check_length("note", note, MAX_NOTE_CHARS)
        label = normalize_label(label)
        note = note.strip()
        checkpoints = self._app.memory.checkpoints
        with self._app.store.db.begin_transaction():
            conversation = self._get_or_create_latest_conversation(agent)
            checkpoint = self._find_duplicate_checkpoint(conversation, label, note)
            if checkpoint is None:
                checkpoint = checkpoints.add(conversation, label)
                if note:
                    checkpoints.attach_memo(conversation, checkpoint, note)
        return f"Saved checkpoint {self._format_checkpoint(checkpoint)}"

    async def list_checkpoints(self) -> str:
        """List the user's checkpoints, newest first."""
        checkpoints = self._app.memory.checkpoints
        newest_checkpoints = checkpoints.list_for_tenant(OWNER_TENANT)[::-1][:MAX_LISTED_CHECKPOINTS]
        paragraphs = (
            f"{self._format_checkpoint(checkpoint)}\n{checkpoints.get_memo_text(checkpoint)}".strip()
            for checkpoint in newest_checkpoints
        )
        return "\n\n".join(paragraphs) or "There are no checkpoints yet."

    def _get_or_create_latest_conversation(self, agent: str) -> Conversation:
        """Return the owner's active conversation with the newest message, with any agent if `agent` is empty.

        If there is none, create one in the terminal chat.
        """
        store = self._app.store
        agent_name = self._app.context.personas.resolve_name_or_default(agent)
        active_conversations = [
            conversation
            for conversation in store.conversations.list_for_tenant(OWNER_TENANT)
            if conversation.is_active and (not agent or conversation.agent == agent_name)
        ]
        if active_conversations:
            return max(active_conversations, key=lambda conversation: conversation.head_id)
        chat = store.chats.get_or_create(TERMINAL_CHANNEL, 0, 0, OWNER_TENANT)
        return store.conversations.get_or_create_active(chat.id, OWNER_TENANT, agent_name)

    def _find_duplicate_checkpoint(self, conversation: Conversation, label: str, note: str) -> Checkpoint | None:
        """Return the conversation's last checkpoint if it has the current head, `label`, and `note` unless empty."""
        checkpoints = self._app.memory.checkpoints
        checkpoint = next(reversed(checkpoints.list_for_conversation(conversation)), None)
        if checkpoint is None or (checkpoint.head_id, checkpoint.label) != (conversation.head_id, label):
            return None
        return checkpoint if note in ("", checkpoints.get_memo_text(checkpoint)) else None

    def _format_checkpoint(self, checkpoint: Checkpoint) -> str:
        agent = self._app.store.conversations.get(checkpoint.conversation_id).agent
        timestamp = format_timestamp(checkpoint.created_at, self._app.core.get_timezone(OWNER_TENANT))
        return f"{checkpoint.id} ({timestamp}, with {agent}) {checkpoint.label}".strip()


READ_ONLY_TOOLS = (McpServerTools.search_memory, McpServerTools.read_memory, McpServerTools.list_checkpoints)
TOOLS_BY_NAME: dict[str, ToolFunction] = {  # The keys are the documented tool names.
    "search_memory": McpServerTools.search_memory,
    "read_memory": McpServerTools.read_memory,
    "list_checkpoints": McpServerTools.list_checkpoints,
    "write_note": McpServerTools.write_note,
    "save_checkpoint": McpServerTools.save_checkpoint,
}


def _check_length(field_name: str, text: str, max_chars: int) -> None:
    if len(text) > max_chars:
        raise ToolError(f"The {field_name} is longer than {max_chars:,} characters: shorten it.")
