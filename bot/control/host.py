"""Runs the application in this process, and serves it on the control socket."""

import asyncio
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import BinaryIO

from bot.app import App
from bot.control.handlers import build_handlers
from bot.control.locks import Rank, acquire_host_lock, is_higher_rank_locked
from bot.control.server import ControlServer
from bot.settings import Settings
from memory.database import check_database
from memory.home import Home
from runtime.services import Service

type ServiceFactory = Callable[[App], Iterable[Service]]

# Checking a larger database would slow the start-up. It is checked before its daily backup instead.
MAX_STARTUP_INTEGRITY_CHECK_BYTES = 32_000_000
LOCK_POLL_INTERVAL_SECONDS = 0.05
PREEMPTION_POLL_INTERVAL_SECONDS = 0.2


async def wait_for_host_lock(home: Path) -> BinaryIO:
    """Wait until any host of a lower rank has stopped, and return the open file that holds the host lock."""
    while not (lock_file := acquire_host_lock(home)):
        await asyncio.sleep(LOCK_POLL_INTERVAL_SECONDS)
    return lock_file


async def run_host(settings: Settings, rank: Rank, *service_factories: ServiceFactory) -> None:
    """Run the application until a service stops it or a higher rank preempts it. The caller holds the host lock."""
    database_path = Home(settings.home).database_path
    if database_path.exists() and database_path.stat().st_size < MAX_STARTUP_INTEGRITY_CHECK_BYTES:
        check_database(database_path)
    app = App(settings)

    host_services = [Service(run=ControlServer(settings.home, build_handlers(app, rank)).run)]
    if rank is not Rank.DAEMON:
        host_services.append(Service(run=partial(_wait_until_preempted, settings.home, rank), stops_all_on_return=True))
    for build_services in service_factories:
        host_services += build_services(app)
    await app.run(*host_services)


async def _wait_until_preempted(home: Path, rank: Rank) -> None:
    while not is_higher_rank_locked(home, rank):
        await asyncio.sleep(PREEMPTION_POLL_INTERVAL_SECONDS)
