"""Watches the indexed directories, and syncs the changed ones concurrently."""

import asyncio
import sqlite3
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import structlog

from knowledge.documents.filesystem import FileIssue

RESCAN_INTERVAL_SECONDS = 300  # Network drives and symlinked directories may produce no events.
RETRY_DELAY_SECONDS = 10
MAX_CONCURRENT_SYNCS = 3


class DirectoryWatcher:
    """Calls `sync_directory` for each changed directory. The directories are at most `max_depth` below `root`."""

    def __init__(
        self,
        root: Path,
        max_depth: int,
        list_directories: Callable[[], set[Path]],
        sync_directory: Callable[[Path], Awaitable[list[FileIssue]]],
    ) -> None:
        self._root = root
        self._max_depth = max_depth
        self._list_directories = list_directories
        self._sync_directory = sync_directory
        self._dirty_directories: set[Path] = set()
        self._syncing_directories: set[Path] = set()
        self._semaphore = asyncio.Semaphore(MAX_CONCURRENT_SYNCS)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as task_group:
            while True:
                self._schedule_syncs(self._list_directories(), task_group)
                try:
                    await self._watch_changes(task_group)
                except (OSError, RuntimeError) as error:
                    # If watching keeps failing, for example at the system's watch limit, this loop polls instead.
                    structlog.get_logger().warning("directory_watch_failed", error=type(error).__name__)
                    await asyncio.sleep(RETRY_DELAY_SECONDS)

    async def _watch_changes(self, task_group: asyncio.TaskGroup) -> None:
        """Watch on a dedicated thread, because watchfiles' `awatch` cannot be cancelled from asyncio."""
        loop = asyncio.get_running_loop()
        stop_event = threading.Event()
        executor = ThreadPoolExecutor(1, "watcher")
        changes = _iter_changed_paths(self._root, self._max_depth, stop_event)
        try:
            while changed_paths := await loop.run_in_executor(executor, lambda: next(changes, None)):
                directories = _select_affected_directories(self._list_directories(), changed_paths)
                self._schedule_syncs(directories, task_group)
        finally:
            stop_event.set()
            executor.shutdown(wait=False)

    def _schedule_syncs(self, directories: set[Path], task_group: asyncio.TaskGroup) -> None:
        self._dirty_directories |= directories
        for directory in directories - self._syncing_directories:
            self._syncing_directories.add(directory)
            task_group.create_task(self._sync_until_clean(directory))

    async def _sync_until_clean(self, directory: Path) -> None:
        while directory in self._dirty_directories:
            try:
                async with self._semaphore:
                    self._dirty_directories.discard(directory)
                    if issues := await self._sync_directory(directory):
                        structlog.get_logger().info("files_rejected", directory=str(directory), count=len(issues))
            except (OSError, sqlite3.OperationalError) as error:  # For example, the disk is full.
                structlog.get_logger().warning("sync_failed", directory=str(directory), error=type(error).__name__)
                self._dirty_directories.add(directory)
                await asyncio.sleep(RETRY_DELAY_SECONDS)
        self._syncing_directories.remove(directory)


def _select_affected_directories(directories: set[Path], changed_paths: set[Path]) -> set[Path]:
    """Return the directories that contain a changed path, or are at or under one."""
    ancestors = {parent for path in changed_paths for parent in path.parents}
    return {
        directory
        for directory in directories
        if directory in ancestors or changed_paths & {directory, *directory.parents}
    }


def _iter_changed_paths(root: Path, max_depth: int, stop_event: threading.Event) -> Iterator[set[Path]]:
    """Yield sets of changed paths.

    `root` itself is yielded first, to cover changes made before the watch started, and then at each rescan interval.
    """
    from watchfiles import watch

    root.mkdir(parents=True, exist_ok=True, mode=0o700)
    real_root = str(root.resolve())
    next_rescan_time = 0.0
    for changes in watch(
        real_root,
        watch_filter=None,
        step=200,
        stop_event=stop_event,
        rust_timeout=1000,
        yield_on_timeout=True,
        ignore_permission_denied=True,
    ):
        if time.monotonic() > next_rescan_time:
            next_rescan_time = time.monotonic() + RESCAN_INTERVAL_SECONDS
            yield {root}
        elif changes:
            # Truncating to `max_depth` reduces thousands of changed files to a few paths.
            prefixes = {tuple(path.removeprefix(real_root).split("/")[1 : max_depth + 1]) for _, path in changes}
            yield {root.joinpath(*components) for components in prefixes}
