"""The `pinyon service` subcommands, which manage the launchd job."""

import getpass
import os
import sys
from pathlib import Path

import click

from bot.cli.common import initialize_process
from bot.control.locks import Rank, is_rank_locked
from bot.daemon.restarts import RestartTracker
from bot.env_file import export_hub_variables, find_home, get_hub_variables, write_env
from launchd.plist import MODEL_DIRECTORY_VARIABLES, ServiceDefinition
from launchd.service import LaunchdService, get_services
from memory.home import Home
from runtime.environment import build_base_environment
from runtime.errors import ConfigurationError, UserError


@click.group("service")
def service_group() -> None:
    """Keep Pinyon running with launchd."""


@service_group.command("install")
@click.option(
    "--daemon", "is_system_daemon", is_flag=True, help="A LaunchDaemon, which starts at boot with nobody logged in."
)
@click.option("--print", "print_only", is_flag=True, help="Write the plist to standard output and change nothing.")
def install_service(is_system_daemon: bool, print_only: bool) -> None:
    """Install the service and start it, or upgrade it."""
    if print_only:
        export_hub_variables(find_home())
        click.echo(_build_definition().render_plist(is_system_daemon=is_system_daemon), nl=False)
    else:
        download_models_and_install_job(is_system_daemon=is_system_daemon)


def download_models_and_install_job(*, is_system_daemon: bool) -> None:
    """Download the models, save the settings, and install the job. A job of the other kind is uninstalled."""
    from bot.cli.models import download_embedder, download_model, select_model

    launch_agent, launch_daemon = _get_launch_agent_and_daemon()
    service = launch_daemon if is_system_daemon else launch_agent
    other_service = launch_agent if is_system_daemon else launch_daemon
    service.check_session()
    settings = initialize_process()
    is_daemon_running = is_rank_locked(settings.home, Rank.DAEMON)
    if is_daemon_running and not (service.get_state().is_running or other_service.get_state().is_running):
        raise UserError("Pinyon is running in a terminal: stop it there, then install the service.")
    download_model(select_model(settings))
    download_embedder(settings)
    _save_service_settings(settings.home)
    definition = _build_definition()
    for path in definition.list_protected_paths():
        click.echo(f"macOS hides {path} from services: move it, or give {sys.executable} Full Disk Access.", err=True)
    RestartTracker(settings.home).reset_backoff()
    if other_service.plist_path.exists():
        other_service.uninstall_job()
    service.install_job(definition)
    click.echo(f"Installed {service.plist_path}. The service reads its settings from {Home(settings.home).env_file}.")


def _save_service_settings(home: Path) -> None:
    """Write the current settings to the home's `.env`, with absolute model paths.

    The service inherits neither this shell's environment nor its working directory.
    """
    from bot.settings import read_explicit_settings

    explicit_settings = read_explicit_settings()
    model_directories = {
        name: str(Path(value).absolute())
        for name, value in explicit_settings.items()
        if name.endswith("_MODEL") and Path(value).is_dir()
    }
    # The variables in MODEL_DIRECTORY_VARIABLES are set in the plist instead.
    hub_variables = {
        name: value for name, value in get_hub_variables().items() if name not in MODEL_DIRECTORY_VARIABLES
    }
    write_env(home, explicit_settings | hub_variables | model_directories)


@service_group.command("uninstall")
def uninstall_service() -> None:
    """Stop the service and remove it. The home stays."""
    installed_services = [service for service in _get_launch_agent_and_daemon() if service.plist_path.exists()]
    for service in installed_services:
        service.uninstall_job()
    click.echo("The service is removed." if installed_services else "The service was not installed.")


@service_group.command("restart")
def restart_service() -> None:
    """Restart the service, so that it reads its settings again."""
    service = _get_installed_service()
    RestartTracker(find_home()).reset_backoff()
    service.restart_job()
    click.echo("The service is restarting.")


@service_group.command("status")
def show_service_status() -> None:
    """Show what launchd says of the service."""
    state = _get_installed_service().get_state()
    crash_loop_message = RestartTracker(find_home()).read_last_run().crash_loop_message
    click.echo(f"{state.message} {crash_loop_message}".strip())
    sys.exit(0 if state.is_running and not crash_loop_message else 1)


@service_group.command("logs")
@click.option(
    "--lines", "-n", "line_count", type=click.IntRange(0), default=50, show_default=True, help="From each log."
)
@click.option("--follow", "-f", is_flag=True, help="Keep printing new lines.")
def show_logs(line_count: int, follow: bool) -> None:
    """Print the end of the logs."""
    logs_directory = Home(find_home()).logs_directory
    log_paths = sorted(map(str, logs_directory.glob("*.log")))
    if not log_paths:
        raise UserError(f"There are no logs in {logs_directory} yet: start Pinyon first.")
    follow_flags = ["-F"] if follow else []
    os.execvpe("tail", ["tail", "-n", str(line_count), *follow_flags, *log_paths], build_base_environment())


def _build_definition() -> ServiceDefinition:
    return ServiceDefinition(Path(sys.executable), find_home(), getpass.getuser(), Path.home(), os.environ)


def _get_launch_agent_and_daemon() -> tuple[LaunchdService, LaunchdService]:
    """Return the user's LaunchAgent and LaunchDaemon. Raise UserError under sudo, where the user would be root."""
    if os.getuid() == 0 and os.environ.get("SUDO_USER", "root") != "root":
        raise UserError("Run this without sudo, so that the service runs as you; it asks for your password if need be.")
    return get_services(Path.home())


def _get_installed_service() -> LaunchdService:
    for service in _get_launch_agent_and_daemon():
        if service.plist_path.exists():
            return service
    raise ConfigurationError("The service is not installed: run `pinyon service install`.")
