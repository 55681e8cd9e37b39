"""The source of truth. All derived data can be rebuilt from the store and the user's files in the home directory."""

import time
from collections.abc import Callable
from itertools import product
from pathlib import Path

from memory.database import Database
from memory.home import Home
from memory.journal import FileJournal
from memory.repositories.calls import ToolCallRepository
from memory.repositories.chains import ChainRepository
from memory.repositories.chats import ChatRepository
from memory.repositories.conversations import ConversationRepository
from memory.repositories.descriptions import ImageDescriptionRepository
from memory.repositories.edits import EditRepository
from memory.repositories.file_ids import FileIdRepository
from memory.repositories.files import FileRepository
from memory.repositories.inbox import InboxRepository
from memory.repositories.messages import MessageRepository
from memory.repositories.outbox import OutboxRepository
from memory.repositories.pending_extractions import PendingExtractionRepository
from memory.repositories.provenance import Provenance
from memory.repositories.summaries import SummaryRepository
from memory.repositories.timezones import TimezoneRepository


class Store:
    """The database connection, and the repositories that most components use."""

    def __init__(self, path: Path, clock: Callable[[], float] = time.time, *, read_only: bool = False) -> None:
        self.clock = clock
        self.db = Database(path, read_only=read_only)
        self.provenance = Provenance(self.db)
        self.files = FileRepository(self.db, self.provenance)
        self.file_ids = FileIdRepository(self.db)
        self.file_journal = FileJournal(self.db, Home(path.parent))
        self.edits = EditRepository(self.db, self.provenance)
        self.chats = ChatRepository(self.db)
        self.inbox = InboxRepository(self.db, self.provenance, clock)
        self.outbox = OutboxRepository(self.db, self.chats, self.provenance)
        self.calls = ToolCallRepository(self.db, clock)
        self.chains = ChainRepository(self.db)
        self.summaries = SummaryRepository(self.db)
        self.pending_extractions = PendingExtractionRepository(self.db)
        self.conversations = ConversationRepository(self.db)
        self.timezones = TimezoneRepository(self.db)
        self.messages = MessageRepository(self.db, self.provenance, self.timezones, self.pending_extractions, clock)
        self.descriptions = ImageDescriptionRepository(self.db, self.messages, self.conversations, self.provenance)

    def close(self) -> None:
        self.db.close()

    def notify_queue_listeners(self) -> None:
        """Notify the inbox and outbox listeners of every chat with queued rows, which may no longer be blocked."""
        for listeners, chat_ids in (
            (self.inbox.listeners, self.inbox.list_open_chat_ids()),
            (self.outbox.listeners, self.outbox.list_pending_chat_ids()),
        ):
            for listener, chat_id in product(listeners, chat_ids):
                listener(chat_id)
