"""Reads and writes `.env` files, and locates the home directory.

It is separate from `bot.settings` so that commands such as `pinyon status` start without importing pydantic.
"""

import io
import os
from collections.abc import Mapping
from pathlib import Path

from dotenv import set_key
from dotenv.parser import parse_stream

from memory.home import ENV_FILE_NAME, Home
from runtime.environment import HUB_VARIABLE_PATTERN
from runtime.errors import ConfigurationError

DEFAULT_HOME = "~/.pinyon"
PATH_VARIABLE_SUFFIXES = ("_HOME", "_CACHE", "_PATH", "_FILE", "_DIR", "_BUNDLE")


def find_home() -> Path:
    """Return the absolute path of the home. PINYON_HOME is read from the environment, then from `./.env`."""
    configured_home = os.environ.get("PINYON_HOME", read_env(Path.cwd()).get("PINYON_HOME", "")).strip()
    try:
        return Path(configured_home or DEFAULT_HOME).expanduser().absolute()
    except RuntimeError:
        raise ConfigurationError(
            "PINYON_HOME starts with ~ and no user's name: write ~/directory or an absolute path."
        ) from None


def read_env(directory: Path) -> dict[str, str]:
    """Return the variables of the `.env` file in `directory`, if there is one, with their names in upper case.

    Empty values are omitted, so that a copy of `.env.example` does not override the home's `.env`.

    Raises:
        ConfigurationError: If the file is unreadable, is not UTF-8, or has a malformed line.
    """
    path = directory / ENV_FILE_NAME
    try:
        content = path.read_text(encoding="utf-8-sig") if path.is_file() else ""
        bindings = list(parse_stream(io.StringIO(content)))
    except UnicodeError:
        raise ConfigurationError(f"{path} is not UTF-8 text: save it again as UTF-8.") from None
    except OSError as error:
        raise ConfigurationError(
            f"{path} cannot be read ({error.strerror}): check its owner and permissions."
        ) from None
    for binding in bindings:
        if binding.error or (binding.key and binding.value is None):
            # python-dotenv includes preceding blank lines in a binding, and reports the number of the first one.
            source = binding.original.string
            leading_whitespace = source[: len(source) - len(source.lstrip())]
            line_number = binding.original.line + leading_whitespace.count("\n")
            raise ConfigurationError(f"Line {line_number} of {path} cannot be read: write it as NAME=value.")
    return {binding.key.upper(): binding.value for binding in bindings if binding.key and binding.value}


def write_env(home: Path, values: Mapping[str, str]) -> None:
    """Write `values` to the home's `.env`, preserving its other lines, and restrict the file to its owner."""
    path = Home(home).env_file
    path.touch()
    path.chmod(0o600)
    for name, value in values.items():
        set_key(path, name, value, quote_mode="auto", encoding="utf-8")


def export_hub_variables(home: Path) -> None:
    """Copy proxy and hub variables from the `.env` files to the environment, where third-party libraries read them."""
    for name, value in (read_env(home) | read_env(Path.cwd())).items():
        if HUB_VARIABLE_PATTERN.fullmatch(name) and name.lower() not in os.environ:
            os.environ.setdefault(name, value)


def get_hub_variables() -> dict[str, str]:
    """Return the environment's proxy and hub variables for a `.env` file, with upper-case names and absolute paths."""
    # Sorting makes https_proxy override HTTPS_PROXY, which is the precedence that libraries apply.
    variables = {
        name.upper(): value
        for name, value in sorted(os.environ.items())
        if value and HUB_VARIABLE_PATTERN.fullmatch(name)
    }
    absolute_paths = {
        name: str(Path(value).absolute())
        for name, value in variables.items()
        if name.endswith(PATH_VARIABLE_SUFFIXES) and Path(value).exists()
    }
    return variables | absolute_paths
