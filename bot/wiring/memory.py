"""The components that store and recall what is derived from messages."""

from dataclasses import dataclass

from bot.wiring.core import CoreComponents
from bot.wiring.knowledge import KnowledgeComponents
from memory.erasure.plan import ErasureRepository
from memory.profile import ProfileService
from memory.recall.service import RecallService
from memory.repositories.checkpoints import CheckpointRepository
from memory.repositories.users import UserRepository
from memory.summaries import SummaryService
from memory.wiki import Wiki


@dataclass(frozen=True, kw_only=True)
class MemoryComponents:
    users: UserRepository
    recall: RecallService
    wiki: Wiki
    checkpoints: CheckpointRepository
    summaries: SummaryService
    profiles: ProfileService
    erasures: ErasureRepository


def build_memory_components(core: CoreComponents, knowledge: KnowledgeComponents) -> MemoryComponents:
    """Build the components, and reconcile the summary files with the database."""
    store = core.store
    users = UserRepository(store, core.settings.allowed_users)
    recall = RecallService(store, knowledge.search_index, core.settings.timezone)
    summaries = SummaryService(store, core.home, recall.remove_from_index)
    summaries.quarantine_orphaned_files()
    summaries.create_missing_memos()
    return MemoryComponents(
        users=users,
        recall=recall,
        wiki=Wiki(store, core.home),
        checkpoints=CheckpointRepository(store),
        summaries=summaries,
        profiles=ProfileService(store, core.home),
        erasures=ErasureRepository(store.db),
    )
