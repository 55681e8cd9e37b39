"""Code shared by the subcommands: process initialization, requests to the host, and progress output."""

import asyncio
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import click

from bot.cli.import_optimization import optimize_imports
from bot.control.locks import prepare_home
from bot.control.protocol import NOTICE_SENTINEL, ProgressCallback
from bot.env_file import export_hub_variables, get_hub_variables
from memory.home import Home

if TYPE_CHECKING:
    from bot.settings import Settings

CLEAR_LINE_SEQUENCE = "\r\x1b[K"
NON_TTY_PROGRESS_INTERVAL_SECONDS = 5

agent_option = click.option("--agent", metavar="NAME", help="Which agent; the default one if left out.")


def initialize_process() -> Settings:
    """Load and return the settings, create the home directory, and configure logging."""
    with optimize_imports():
        from bot.cli.logging_config import configure_logging
        from bot.settings import load_settings

    settings = load_settings()
    prepare_home(settings.home)
    export_hub_variables(settings.home)
    # A value that contains "@" may be a URL with credentials.
    hub_secrets = [value for name, value in get_hub_variables().items() if name.endswith("_TOKEN") or "@" in value]
    secrets = [*settings.bot_tokens.values(), settings.model_api_key or "", *hub_secrets]
    configure_logging(Home(settings.home).logs_directory, secrets)
    return settings


def call_host(operation: str, **arguments: Any) -> Any:
    """Initialize the process, run `operation` on the host while displaying its progress, and return its result."""
    from bot.control.client import ControlClient

    async def call_with_progress() -> Any:
        async with ControlClient(initialize_process()) as client:
            with display_progress() as on_progress:
                return await client.call_operation(operation, on_progress=on_progress, **arguments)

    return asyncio.run(call_with_progress())


@contextmanager
def display_progress() -> Iterator[ProgressCallback]:
    """Yield a callback that prints to stderr. It overwrites one line on a terminal, and is rate limited otherwise."""
    is_terminal = sys.stderr.isatty()
    clear_line = CLEAR_LINE_SEQUENCE if is_terminal else ""
    last_printed_at = time.monotonic()

    def print_progress(label: str, completed: int, total: int) -> None:
        nonlocal last_printed_at
        line = f"{label}: {completed:,}" + (f" of {total:,}" if total else "")
        if total == NOTICE_SENTINEL:
            click.echo(clear_line + label, err=True)
        elif is_terminal:
            click.echo(clear_line + line, nl=False, err=True)
        elif time.monotonic() - last_printed_at > NON_TTY_PROGRESS_INTERVAL_SECONDS:
            last_printed_at = time.monotonic()
            click.echo(line, err=True)

    try:
        yield print_progress
    finally:
        click.echo(clear_line, nl=False, err=True)
