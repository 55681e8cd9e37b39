"""Subcommands that run Pinyon, connect to it, and report on its state."""

import asyncio
import json
import sys
from collections.abc import Iterator
from typing import Any

import click

from bot.cli.common import agent_option, call_host, initialize_process
from bot.cli.import_optimization import optimize_imports
from bot.cli.service import download_models_and_install_job
from bot.control.locks import Rank, is_higher_rank_locked, prepare_home
from bot.control.protocol import send_request
from bot.daemon.restarts import RestartTracker
from bot.env_file import find_home
from runtime.errors import UserError

STATUS_TIMEOUT_SECONDS = 10


@click.command("run")
@click.option(
    "--service", "is_service", is_flag=True, help="For launchd and systemd: ask nothing, and back off in a crash loop."
)
def run_pinyon(is_service: bool) -> None:
    """Run the daemon; with no bot token, a chat right here."""
    with optimize_imports():
        from bot.cli.onboarding import confirm_service_install, run_daemon, run_setup_wizard
        from bot.daemon.process import Daemon

    home = find_home()
    prepare_home(home)
    daemon = Daemon(home, is_service=is_service)
    daemon.wait_for_backoff()
    with daemon.acquire_daemon_lock():
        settings = initialize_process()
        wizard_settings = None if is_service else run_setup_wizard(settings)
        if not (wizard_settings and confirm_service_install()):
            run_daemon(daemon, wizard_settings or settings, is_service=is_service)
            return
    # The service can be installed only after this process has released the daemon lock.
    is_system_daemon = click.confirm("Must it start at boot, with nobody logged in? That needs your password.")
    download_models_and_install_job(is_system_daemon=is_system_daemon)


@click.command("chat")
@agent_option
def run_chat(agent: str | None) -> None:
    """Talk to an agent in the terminal, or pipe lines to it."""
    from bot.channels.terminal.chat import TerminalChat
    from bot.cli.models import download_model, select_model
    from bot.control.client import ControlClient

    settings = initialize_process()
    if not is_higher_rank_locked(settings.home, Rank.CHAT):
        settings = select_model(settings)
        download_model(settings)

    async def run_session() -> None:
        async with ControlClient(settings, Rank.CHAT) as client:
            await TerminalChat(client, agent).run()

    asyncio.run(run_session())


@click.command("status")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def show_status(as_json: bool) -> None:
    """Show what Pinyon is doing."""
    home = find_home()
    status = asyncio.run(_fetch_host_status())
    if not status:
        status = {"running": False, "crash_loop": RestartTracker(home).read_last_run().crash_loop_message}
    if as_json:
        click.echo(json.dumps(status))
    elif status.pop("running"):
        click.echo("\n".join(["Pinyon is running.", *_format_status_lines(status)]))
    else:
        click.echo(f"Pinyon is not running on {home}. {status['crash_loop'] or 'Start it with `pinyon run`.'}")


async def _fetch_host_status() -> Any:
    """Return the host's status, or None if no host is running. Unlike `ControlClient`, this never starts one."""
    try:
        async with asyncio.timeout(STATUS_TIMEOUT_SECONDS):
            connection = await send_request(find_home(), "status")
            if connection is None:
                return None
            event = await connection.receive_event()
            return event["result"]
    except ConnectionError:
        return None
    except TimeoutError:
        raise UserError("Pinyon is running but does not answer: restart it with `pinyon service restart`.") from None


def _format_status_lines(status: dict[str, Any]) -> Iterator[str]:
    for key, value in status.items():
        if value not in (None, "", []):
            text = ", ".join(value) if isinstance(value, list) else value
            yield f"{key.replace('_', ' ')}: {text}"


@click.command("doctor")
@click.option("--quick", is_flag=True, help="Leave out the checks that load the model and the index.")
def run_doctor(quick: bool) -> None:
    """Check everything, and say how to fix what is wrong."""
    from bot.cli.doctor import run_checks

    async def print_results() -> int:
        exit_code = 0
        async for result in run_checks(initialize_process, quick=quick):
            click.echo(f"{result.severity:5} {result.component}: {result.message}")
            if result.severity == "FAIL":
                exit_code = 1
        return exit_code

    sys.exit(asyncio.run(print_results()))


@click.command("pair")
def create_pairing_code() -> None:
    """Print a one-time code that admits a person on Telegram."""
    click.echo(call_host("pair"))


@click.command("mcp")
def run_mcp_server() -> None:
    """Serve the owner's memory to other programs, over MCP."""
    from bot.cli.mcp_server import serve_memory

    asyncio.run(serve_memory(initialize_process()))


COMMANDS = (run_pinyon, run_chat, show_status, run_doctor, create_pairing_code, run_mcp_server)
