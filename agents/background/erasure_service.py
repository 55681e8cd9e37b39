"""Planning and execution of the erasures that /forget requests.

A plan is stored before it is executed, so that the next start completes an erasure that a crash interrupted.
"""

import asyncio
import shutil
import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field

from agents.background.purge_service import PurgeService
from agents.background.scheduler import BackgroundScheduler
from agents.context.system_prompt import SystemPromptManager
from agents.context.transcript import TranscriptCache
from agents.vision.image_captioner import ImageCaptioner
from engine.model import Model
from knowledge.documents.store import DocumentStore
from knowledge.tabular.query_service import TableQueryService
from memory.database import is_transient_storage_error
from memory.erasure.executor import ErasureExecutor
from memory.erasure.plan import ErasurePlan, ErasureRepository, ErasureTarget
from memory.erasure.planner import plan_erasure
from memory.home import Home, compute_bytes_fingerprint, compute_file_fingerprint
from memory.profile import ProfileService
from memory.recall.service import RecallService
from memory.store import Store
from memory.summaries import SummaryService
from memory.versions import FileVersionStore
from memory.wiki import read_without_lines, remove_lines
from runtime.errors import StorageError


@dataclass(kw_only=True)
class ErasureService:
    """Erases a target from the database, the files, the search index and the caches."""

    store: Store
    home: Home
    model: Model
    document_store: DocumentStore
    table_queries: TableQueryService
    recall: RecallService
    summaries: SummaryService
    profiles: ProfileService
    transcripts: TranscriptCache
    system_prompts: SystemPromptManager
    background_scheduler: BackgroundScheduler
    image_captioner: ImageCaptioner
    erasures: ErasureRepository
    purge_service: PurgeService
    notify_owner: Callable[[str], None]
    # The arguments are the tenant and the id of the one inbox item that keeps running.
    pause_tenant: Callable[[str, int], AbstractContextManager[None]]
    # Each listener is called with the tenant after an erasure.
    listeners: list[Callable[[str], None]] = field(default_factory=list)

    async def plan_erasure(self, target: ErasureTarget) -> ErasurePlan:
        """Return the plan for erasing `target`, after updating the index and the captions that it depends on."""
        tenant = target.tenant
        # Uploaded files are matched against their indexed text.
        for directory in (*self.home.list_file_directories(tenant), *self.home.list_version_directories(tenant)):
            await self.document_store.sync_directory(directory)
        plan = await plan_erasure(self.store, self.home, target)
        erased_message_ids = set(plan.row_ids.get("messages", ()))
        if await self.image_captioner.caption_before_erasure(tenant, erased_message_ids):
            return await plan_erasure(self.store, self.home, target)
        return plan

    async def erase_target(self, target: ErasureTarget, item_id: int) -> None:
        """Erase `target`, which the inbox item `item_id` confirmed. Raise StorageError if a part cannot be erased.

        The plan is computed before the tenant is paused, so that its other chats wait only while data is changed.
        """
        tenant = target.tenant
        await self.resume_erasure(tenant, item_id)
        latest_message_id = self.store.messages.get_latest_id(tenant)
        plan = await self.plan_erasure(target)
        with self.pause_tenant(tenant, item_id), self._suspend_maintenance(tenant):
            if self.store.messages.get_latest_id(tenant) != latest_message_id:
                plan = await self.plan_erasure(target)
            self.erasures.begin_erasure(plan, item_id)
            await self._execute_plan(plan)

    async def resume_erasure(self, tenant: str, item_id: int = 0) -> None:
        """Complete the tenant's interrupted erasure, if any. The inbox item `item_id` is exempt from the pause."""
        if plan := self.erasures.get_pending_plan(tenant):
            with self.pause_tenant(tenant, item_id), self._suspend_maintenance(tenant):
                await self._execute_plan(plan)

    async def run(self) -> None:
        """Complete all interrupted erasures, and then run the purge service until cancelled."""
        # An exception has either been reported, or is retried by the confirmation that is still in the inbox.
        await asyncio.gather(*map(self.resume_erasure, self.erasures.list_pending_tenants()), return_exceptions=True)
        await self.purge_service.run()

    def _suspend_maintenance(self, tenant: str) -> AbstractContextManager[None]:
        return self.background_scheduler.suspend_conversations(self.store.conversations.list_for_tenant(tenant))

    async def _execute_plan(self, plan: ErasurePlan) -> None:
        """Execute every step of `plan`, and then raise StorageError if any of them failed permanently.

        A step with a permanent error is not retried, because a later retry would also erase newer data.
        """
        tenant = plan.tenant
        errors = ErrorCollector()
        with errors.collect_errors():
            self._transfer_file_provenance(plan)
        await asyncio.to_thread(self._erase_from_files, plan, errors)
        if plan.is_entire_tenant:
            with errors.collect_errors():
                self.summaries.delete_for_tenant(tenant)
        for conversation_id, sentences in plan.summary_sentences.items():
            with errors.collect_errors():
                self.summaries.remove_sentences(self.store.conversations.get(conversation_id), set(sentences))
        with errors.collect_errors():
            await self._erase_from_store(plan)
        self.transcripts.evict_all()
        await self.table_queries.close_tenant_pool(tenant)
        await self.model.erase_caches(tenant)
        self.erasures.finish_erasure(tenant)
        for listener in self.listeners:
            listener(tenant)
        # This must follow finish_erasure, because a resumed erasure would delete the restored files by their paths.
        with errors.collect_errors():
            for relative_path in (*plan.file_paths, *plan.wiki_lines):
                FileVersionStore(self.home, tenant).restore_latest_version(self.home.root / relative_path)
            await self._sync_documents(tenant)
        if errors.messages:
            causes = "; ".join(dict.fromkeys(errors.messages))
            self.notify_owner(
                f"A /forget could not erase everything ({causes}): run `pinyon doctor`, and check the home."
            )
            raise StorageError(
                f"I could not erase all of it ({causes}). The owner has been told: once it is fixed, try again."
            )

    async def _erase_from_store(self, plan: ErasurePlan) -> None:
        executor = ErasureExecutor(self.store, plan, self.recall.remove_from_index)
        await _run_steps_cooperatively(executor.iter_steps())
        self.profiles.restore_replaced_facts(plan.tenant)
        self.summaries.create_missing_memos()
        self.system_prompts.rewrite_segments(plan.tenant)
        await self._sync_documents(plan.tenant)

    async def _sync_documents(self, tenant: str) -> None:
        for directory in self.document_store.list_directories():
            if directory.name == tenant:
                await self.document_store.sync_directory(directory)
        self.document_store.delete_orphaned_scans()

    def _transfer_file_provenance(self, plan: ErasurePlan) -> None:
        """Copy the sources of each file that will lose lines to its future fingerprint, which identifies it."""
        for relative_path, lines in plan.wiki_lines.items():
            path = self.home.root / relative_path
            old_fingerprint = compute_file_fingerprint(path)
            if self.store.files.list_source_message_ids(plan.tenant, old_fingerprint):
                new_content = read_without_lines(path, lines).encode(errors="surrogateescape")
                self.store.files.inherit_sources(plan.tenant, old_fingerprint, compute_bytes_fingerprint(new_content))

    def _erase_from_files(self, plan: ErasurePlan, errors: ErrorCollector) -> None:
        paths = [self.home.root / relative_path for relative_path in plan.file_paths]
        if plan.is_entire_tenant:
            for directory in self.home.list_tenant_directories(plan.tenant):
                with errors.collect_errors():
                    paths.extend(directory.iterdir())  # The directory itself may be a symlink, so it is only emptied.
            paths.append(self.home.get_profile_path(plan.tenant))
        for path in paths:
            with errors.collect_errors():
                if path.is_dir() and not path.is_symlink():
                    shutil.rmtree(path)
                else:
                    path.unlink(missing_ok=True)
        for relative_path, lines in plan.wiki_lines.items():
            with errors.collect_errors():
                remove_lines(self.home.root / relative_path, set(lines))
        self.home.remove_empty_directories(plan.tenant)


class ErrorCollector:
    """Records permanent storage errors, so that one unwritable file does not stop the rest of an erasure."""

    def __init__(self) -> None:
        self.messages: list[str] = []

    @contextmanager
    def collect_errors(self) -> Iterator[None]:
        """Suppress and record a permanent file or database error. A transient error propagates."""
        try:
            yield
        except (OSError, sqlite3.DatabaseError) as error:
            if is_transient_storage_error(error):
                raise
            if isinstance(error, OSError):
                self.messages.append(f"a file cannot be changed: {error.strerror}")
            else:
                self.messages.append("the database is damaged")


async def _run_steps_cooperatively(steps: Iterator[None]) -> None:
    """Exhaust `steps`, sleeping after each step for as long as it took.

    With `sleep(0)`, a turn in another chat would advance by only one await per step.
    """
    started_at = time.monotonic()
    for _ in steps:
        await asyncio.sleep(time.monotonic() - started_at)
        started_at = time.monotonic()
