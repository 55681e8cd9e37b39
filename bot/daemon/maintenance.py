"""The daemon's hourly maintenance job, and its notification to the owner after an unplanned restart."""

import asyncio
import os
import sqlite3
from functools import partial

import structlog

from bot.app import App
from bot.channels.telegram.notifications import notify_owner
from launchd.plist import CONSOLE_LOG_FILENAME
from memory import backups
from runtime.errors import ActionableError
from runtime.services import Service, build_periodic_service

INITIAL_DELAY_SECONDS = 5
SECONDS_PER_HOUR = 3600
MAX_CONSOLE_LOG_BYTES = 1_000_000
BACKUP_FAILED_MESSAGE = (
    "The daily copy of the database could not be written: free some disk space and run `pinyon doctor`."
)


def build_maintenance_service(app: App) -> Service:
    return build_periodic_service(
        partial(run_maintenance, app), interval_seconds=SECONDS_PER_HOUR, initial_delay_seconds=INITIAL_DELAY_SECONDS
    )


async def run_maintenance(app: App) -> None:
    """Delete obsolete data and create the daily backup. A failure is reported to the owner at most once a day."""
    try:
        _truncate_console_log(app)
        await app.agents.file_trash.purge_expired_files()
        _delete_orphaned_scan_transcriptions(app)
        await asyncio.to_thread(backups.create_daily_backup, app.home, app.store.clock())
        app.store.inbox.prune_finished()
    except (ActionableError, OSError, sqlite3.Error) as error:
        structlog.get_logger().exception("maintenance_failed")
        error_message = str(error) if isinstance(error, ActionableError) else BACKUP_FAILED_MESSAGE
        app.core.active_errors["backup"] = error_message
        notify_owner(app.store, app.settings, "backup", error_message, cooldown_seconds=24 * SECONDS_PER_HOUR)
    else:
        app.core.active_errors.pop("backup", None)


def _truncate_console_log(app: App) -> None:
    """Empty the console log if it is too large. It cannot be rotated, because launchd keeps it open."""
    log_path = app.home.logs_directory / CONSOLE_LOG_FILENAME
    if log_path.exists() and log_path.stat().st_size > MAX_CONSOLE_LOG_BYTES:
        os.truncate(log_path, 0)


def _delete_orphaned_scan_transcriptions(app: App) -> None:
    """Delete the scan transcriptions that no document uses, unless documents may be missing from the index."""
    document_store = app.knowledge.document_store
    agents_directory = app.home.agents_directory
    # A broken symlink may point to a drive that is only temporarily unmounted.
    has_broken_symlink = not all(path.exists() for path in agents_directory.glob("*/*"))
    if not has_broken_symlink and not document_store.is_syncing([agents_directory]):
        document_store.delete_orphaned_scans()


def notify_restart(app: App, cause: str) -> None:
    """Notify the owner of an unplanned restart, at most once an hour."""
    text = f"Pinyon restarted after an unplanned stop: {cause.rstrip('.')}."
    notify_owner(app.store, app.settings, "restart", text, cooldown_seconds=SECONDS_PER_HOUR)
