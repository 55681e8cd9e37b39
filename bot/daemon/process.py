"""The daemon process, of which at most one runs per home directory."""

import asyncio
import os
import resource
import signal
import sqlite3
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import click
import structlog

from bot.app import App
from bot.channels.telegram.pairing import create_invitation
from bot.control.host import ServiceFactory, run_host, wait_for_host_lock
from bot.control.locks import Rank, acquire_rank_lock
from bot.daemon.maintenance import build_maintenance_service, notify_restart
from bot.daemon.restarts import MIN_STABLE_UPTIME_SECONDS, RestartTracker
from bot.daemon.watchdog import Watchdog
from bot.settings import Settings
from engine.model import ModelError
from launchd.plist import EXIT_TIMEOUT_SECONDS, MAX_OPEN_FILES
from runtime.environment import build_base_environment
from runtime.errors import ActionableError, UserError
from runtime.services import Service, run_services

CAFFEINATE_PATH = "/usr/bin/caffeinate"
MODEL_LOAD_DELAY_SECONDS = 0.5  # Loading MLX holds the GIL, so Telegram polling starts first.
STARTUP_MESSAGE_DELAY_SECONDS = 1  # An invalid token stops the daemon before it is reported as running.
ERROR_POLL_INTERVAL_SECONDS = 1


class Daemon:
    """The daemon's life cycle: crash-loop backoff, locking the home, running the host, and recording the exit."""

    def __init__(self, home: Path, *, is_service: bool) -> None:
        self._home = home
        self._is_service = is_service
        self._restart_tracker = RestartTracker(home)
        self._last_run = self._restart_tracker.read_last_run()

    def wait_for_backoff(self) -> None:
        """Sleep if the service is in a crash loop. A manual restart sends SIGTERM, which resets the backoff."""
        if self._is_service and self._last_run.backoff_seconds:
            _print_to_stderr(self._last_run.crash_loop_message)
            signal.signal(signal.SIGTERM, self._reset_backoff_and_exit)
            time.sleep(self._last_run.backoff_seconds)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def _reset_backoff_and_exit(self, *_: object) -> None:
        self._restart_tracker.reset_backoff()
        sys.exit()

    @contextmanager
    def acquire_daemon_lock(self) -> Iterator[None]:
        """Hold the home's daemon lock, and record how the block exits.

        An error is re-raised as a one-sentence UserError, because a traceback on stderr could quote a user's message.
        """
        lock_file = acquire_rank_lock(self._home, Rank.DAEMON)
        if not lock_file:
            raise UserError(
                f"Pinyon is already running on {self._home}: talk to it with `pinyon chat`, or stop it first."
            )
        with lock_file:
            self._restart_tracker.record_start(is_service=self._is_service)
            signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # The event loop replaces this handler later.
            try:
                yield
            except KeyboardInterrupt, SystemExit, click.Abort:
                self._restart_tracker.record_clean_exit()
                raise
            except Exception as error:
                cause = self._record_fatal_error(error)
                raise UserError(cause) from None
            self._restart_tracker.record_clean_exit()

    def _record_fatal_error(self, error: Exception) -> str:
        """Record that `error` ended this run, and return its description for the user."""
        is_expected = isinstance(error, ActionableError | ModelError)
        if is_expected:
            cause = str(error)
        elif isinstance(error, OSError | sqlite3.OperationalError):
            cause = f"The home cannot be used ({error}): check the disk, then run `pinyon doctor`."
        else:
            structlog.get_logger().exception("daemon_crashed")
            cause = f"An error ended Pinyon ({type(error).__name__}): `pinyon service logs` shows where."
        if is_expected and not self._is_service:
            # The user sees the error in the terminal, so the next start need not report it.
            self._restart_tracker.record_clean_exit()
        else:
            self._restart_tracker.record_failure(cause)
        return cause

    async def run(self, settings: Settings, *service_factories: ServiceFactory) -> None:
        """Run the host until it stops or a shutdown signal arrives."""
        _raise_open_file_limit()
        await run_services(
            [
                Service(run=partial(self._run_host, settings, service_factories), stops_all_on_return=True),
                Service(run=self._wait_for_shutdown_signal, stops_all_on_return=True),
                Service(run=_prevent_system_sleep),
            ]
        )
        structlog.get_logger().info("daemon_stopped")

    async def _wait_for_shutdown_signal(self) -> None:
        shutdown_requested = asyncio.Event()
        for signal_number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            if signal.getsignal(signal_number) is not signal.SIG_IGN:  # An ignored signal, as under nohup, stays so.
                asyncio.get_running_loop().add_signal_handler(signal_number, shutdown_requested.set)
        await shutdown_requested.wait()
        self._restart_tracker.record_clean_exit()
        # All state is already on disk, so force an exit before a blocked thread makes launchd send SIGKILL.
        exit_timer = threading.Timer(EXIT_TIMEOUT_SECONDS / 2, os._exit, [0])
        exit_timer.daemon = True
        exit_timer.start()

    async def _run_host(self, settings: Settings, service_factories: tuple[ServiceFactory, ...]) -> None:
        with await wait_for_host_lock(self._home):
            await run_host(settings, Rank.DAEMON, *service_factories, self._build_services)

    def _build_services(self, app: App) -> list[Service]:
        watchdog = Watchdog(app.model, app.settings.watchdog_seconds, self._restart_tracker.record_failure)
        return [
            Service(run=partial(self._complete_startup, app)),
            Service(run=watchdog.run),
            build_maintenance_service(app),
            Service(run=partial(serve_bots, app)),
            Service(run=partial(_print_status_messages, app)),
        ]

    async def _complete_startup(self, app: App) -> None:
        """Report an unplanned restart, request the model, and reset the backoff once this run is stable."""
        structlog.get_logger().info(
            "daemon_started", pid=os.getpid(), after_unclean_exit=self._last_run.is_unclean_exit
        )
        if self._last_run.is_unclean_exit:
            notify_restart(app, self._last_run.cause)
        await asyncio.sleep(MODEL_LOAD_DELAY_SECONDS)
        app.request_model_load()
        await asyncio.sleep(MIN_STABLE_UPTIME_SECONDS)
        self._restart_tracker.reset_backoff()


async def serve_bots(app: App) -> None:
    """Run the configured Telegram bots. Without any, return without importing the Telegram library."""
    if app.settings.bot_tokens:
        from bot.channels.telegram.runner import run_bots

        await run_bots(app)


async def _print_status_messages(app: App) -> None:
    """Print the start-up message to stderr, and then each error when it becomes active."""
    await asyncio.sleep(STARTUP_MESSAGE_DELAY_SECONDS)
    if app.settings.bot_tokens:
        _print_to_stderr(f"Pinyon is running, with its logs in {app.home.logs_directory}.")
        if not app.memory.users.owner_id:
            if sys.stderr.isatty():  # A pairing code must never be written to the service's log.
                _print_to_stderr(create_invitation(app))
            else:
                _print_to_stderr("Nobody may talk to it yet: run `pinyon pair`.")
    reported_errors: set[str] = set()
    while True:
        active_errors = set(app.core.active_errors.values())
        for error_message in active_errors - reported_errors:
            _print_to_stderr(error_message)
        reported_errors = active_errors
        await asyncio.sleep(ERROR_POLL_INTERVAL_SECONDS)


def _print_to_stderr(text: str) -> None:
    with suppress(OSError):  # The disk may be full, or the terminal may be closed.
        print(text, file=sys.stderr, flush=True)


async def _prevent_system_sleep() -> None:
    """Prevent system sleep on macOS while this process runs."""
    if sys.platform == "darwin":
        # With -w, caffeinate exits when this process does, even after a crash.
        await asyncio.create_subprocess_exec(
            CAFFEINATE_PATH, "-i", "-s", "-w", str(os.getpid()), env=build_base_environment()
        )


def _raise_open_file_limit() -> None:
    """Raise the soft limit on open files to `MAX_OPEN_FILES`, or to the hard limit if that is lower."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    target_limit = MAX_OPEN_FILES if hard_limit == resource.RLIM_INFINITY else min(hard_limit, MAX_OPEN_FILES)
    if soft_limit != resource.RLIM_INFINITY and soft_limit < target_limit:
        with suppress(ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (target_limit, hard_limit))
