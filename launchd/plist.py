"""Rendering of the service's property list. It contains no secrets, which stay in the home directory's `.env`."""

import plistlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

SERVICE_LABEL = "local.pinyon"
EXIT_TIMEOUT_SECONDS = 30
MAX_OPEN_FILES = 8192
CONSOLE_LOG_FILENAME = "launchd.log"
DEFAULT_SEARCH_PATH = "/opt/homebrew/bin:/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin"
# The service inherits these variables, so that it finds the models that were already downloaded.
MODEL_DIRECTORY_VARIABLES = ("HF_HOME", "HF_HUB_CACHE", "XDG_CACHE_HOME")


@dataclass(frozen=True)
class ServiceDefinition:
    """The interpreter, home directory, user account and environment of the launchd job."""

    python_path: Path
    home: Path
    username: str
    user_home: Path
    environment: Mapping[str, str]

    def render_plist(self, *, is_system_daemon: bool) -> bytes:
        console_log_path = str(self.home / "logs" / CONSOLE_LOG_FILENAME)
        plist = {
            "Label": SERVICE_LABEL,
            "ProgramArguments": [str(self.python_path), "-P", "-m", "bot", "run", "--service"],
            "WorkingDirectory": str(self.home),
            "EnvironmentVariables": self._build_environment(),
            "RunAtLoad": True,
            "KeepAlive": True,
            "ProcessType": "Interactive",  # launchd throttles every other process type.
            "ExitTimeOut": EXIT_TIMEOUT_SECONDS,
            "SoftResourceLimits": {"NumberOfFiles": MAX_OPEN_FILES},
            "Umask": 0o077,
            "StandardOutPath": console_log_path,
            "StandardErrorPath": console_log_path,
        }
        if is_system_daemon:
            plist["UserName"] = self.username
        return plistlib.dumps(plist, sort_keys=False)

    def list_protected_paths(self) -> list[Path]:
        """Return the service's paths to which macOS silently denies a background job access."""
        user_directories = [self.user_home / name for name in ("Desktop", "Documents", "Downloads")]
        protected_directories = [*user_directories, Path("/Volumes")]
        return [path for path in (self.python_path, self.home) if any(map(path.is_relative_to, protected_directories))]

    def _build_environment(self) -> dict[str, str]:
        # The user's PATH is included so that the commands of MCP servers can be found.
        directories = f"{self.environment.get('PATH', '')}:{DEFAULT_SEARCH_PATH}".split(":")
        search_path = ":".join(dict.fromkeys(directory for directory in directories if directory.startswith("/")))
        variables = {"PINYON_HOME": str(self.home), "HOME": str(self.user_home), "PATH": search_path}
        for name in MODEL_DIRECTORY_VARIABLES:
            if value := self.environment.get(name):
                variables[name] = str(Path(value).expanduser().absolute())
        return variables
