"""Installation, restart and removal of the service with launchctl."""

import os
import re
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from launchd.plist import EXIT_TIMEOUT_SECONDS, SERVICE_LABEL, ServiceDefinition
from runtime.environment import build_base_environment
from runtime.errors import ConfigurationError

# These are exit codes of launchctl.
BUSY_EXIT_CODE = 5
DISABLED_EXIT_CODE = 119
NO_SESSION_EXIT_CODE = 125
HINTS_BY_EXIT_CODE = {
    DISABLED_EXIT_CODE: (
        "The service is switched off: allow it under Login Items in System Settings, then install it again."
    ),
    NO_SESSION_EXIT_CODE: (
        "Nobody is logged in at this Mac's screen: log in there, or use `pinyon service install --daemon`."
    ),
}
SPAWN_FAILURE_EXIT_CODE = "78"  # launchd records this exit code for a job whose program it cannot execute.
UNLOAD_TIMEOUT_SECONDS = EXIT_TIMEOUT_SECONDS + 10
UNLOAD_POLL_INTERVAL_SECONDS = 0.2
BOOTSTRAP_RETRY_DELAYS_SECONDS = (0.2, 0.5, 1, 2)


@dataclass(frozen=True)
class ServiceState:
    """Whether the service is running, with a user-facing description."""

    is_running: bool
    message: str


@dataclass(frozen=True)
class LaunchdService:
    """A LaunchAgent, which requires a GUI login, or with `is_system_daemon` a LaunchDaemon, which starts at boot."""

    plist_directory: Path
    is_system_daemon: bool = False

    @property
    def plist_path(self) -> Path:
        return self.plist_directory / f"{SERVICE_LABEL}.plist"

    @property
    def domain_target(self) -> str:
        return "system" if self.is_system_daemon else f"gui/{os.getuid()}"

    @property
    def service_target(self) -> str:
        return f"{self.domain_target}/{SERVICE_LABEL}"

    def install_job(self, definition: ServiceDefinition) -> None:
        """Install or upgrade the job. It is reloaded, because launchd reads the plist only when it loads a job."""
        self.check_session()
        with tempfile.NamedTemporaryFile() as plist_file:
            plist_file.write(definition.render_plist(is_system_daemon=self.is_system_daemon))
            plist_file.flush()
            self._run_checked_command("mkdir", "-p", self.plist_directory)
            self._run_checked_command("install", "-m", "644", plist_file.name, self.plist_path)
        self._unload_job()
        self._load_job()

    def check_session(self) -> None:
        """Raise ConfigurationError if the job requires a GUI login session and there is none."""
        if self._query_job().returncode == NO_SESSION_EXIT_CODE:
            raise ConfigurationError(HINTS_BY_EXIT_CODE[NO_SESSION_EXIT_CODE])

    def uninstall_job(self) -> None:
        self._unload_job()
        self._run_checked_command("rm", "-f", self.plist_path)

    def restart_job(self) -> None:
        if self._is_loaded():
            self._run_checked_command("launchctl", "kickstart", "-k", self.service_target)
        else:
            self._load_job()

    def get_state(self) -> ServiceState:
        result = self._query_job()
        if result.returncode:
            default_message = "The service is installed but not loaded: run `pinyon service restart`."
            return ServiceState(False, HINTS_BY_EXIT_CODE.get(result.returncode, default_message))
        if pid_match := re.search(r"^\s*pid = (\d+)", result.stdout, re.MULTILINE):
            return ServiceState(True, f"The service is running as {self.service_target}, process {pid_match[1]}.")
        exit_code_match = re.search(r"last exit code = (\d+)", result.stdout)
        if exit_code_match and exit_code_match[1] == SPAWN_FAILURE_EXIT_CODE:
            message = "launchd cannot start the program, which may have moved: run `pinyon service install`."
            return ServiceState(False, message)
        exit_detail = f" (it last ended with status {exit_code_match[1]})" if exit_code_match else ""
        message = f"The service is loaded but not running{exit_detail}: `pinyon service logs` shows why."
        return ServiceState(False, message)

    def _unload_job(self) -> None:
        """Unload the job and wait until it is gone.

        `launchctl bootout` returns before the job exits. A bootstrap in that interval fails and leaves it unloaded.
        """
        if not self._is_loaded():
            return
        self._run_command("launchctl", "bootout", self.service_target)
        deadline = time.monotonic() + UNLOAD_TIMEOUT_SECONDS
        while self._is_loaded():
            if time.monotonic() > deadline:
                raise ConfigurationError(f"launchd has not stopped {self.service_target}: wait a minute and try again.")
            time.sleep(UNLOAD_POLL_INTERVAL_SECONDS)

    def _load_job(self) -> None:
        self._run_checked_command("launchctl", "enable", self.service_target)
        for delay_seconds in BOOTSTRAP_RETRY_DELAYS_SECONDS:
            result = self._run_command("launchctl", "bootstrap", self.domain_target, self.plist_path)
            if result.returncode != BUSY_EXIT_CODE:
                break
            time.sleep(delay_seconds)
        _check_exit_code(result)

    def _is_loaded(self) -> bool:
        return self._query_job().returncode == 0

    def _query_job(self) -> subprocess.CompletedProcess[str]:
        return _run_process(["launchctl", "print", self.service_target])

    def _run_checked_command(self, *command: str | Path) -> None:
        _check_exit_code(self._run_command(*command))

    def _run_command(self, *command: str | Path) -> subprocess.CompletedProcess[str]:
        """Run `command`, with sudo if this is a system daemon."""
        prefix = ["sudo"] if self.is_system_daemon else []
        return _run_process([*prefix, *map(str, command)])


def get_services(user_home: Path, root: Path = Path("/")) -> tuple[LaunchdService, LaunchdService]:
    """Return the LaunchAgent and the LaunchDaemon."""
    launch_agent = LaunchdService(user_home / "Library/LaunchAgents")
    launch_daemon = LaunchdService(root / "Library/LaunchDaemons", is_system_daemon=True)
    return launch_agent, launch_daemon


def _run_process(command: list[str]) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            command, capture_output=True, text=True, errors="replace", check=False, env=build_base_environment()
        )
    except FileNotFoundError:
        raise ConfigurationError(
            f"There is no {command[0]} here: on Linux use the systemd unit in docs/operations.md."
        ) from None


def _check_exit_code(result: subprocess.CompletedProcess[str]) -> None:
    if result.returncode:
        command = " ".join(result.args)
        stderr_line = result.stderr.strip().partition("\n")[0]
        default_message = f"`{command}` failed with status {result.returncode} ({stderr_line}): fix that and try again."
        raise ConfigurationError(HINTS_BY_EXIT_CODE.get(result.returncode, default_message))
