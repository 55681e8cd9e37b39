"""Builds the environment variables of child processes.

Variables are inherited by allowlist, because Pinyon's own environment contains the bot tokens, the model's API key and
anything else that the owner's shell exports.
"""

import os
import re
from pathlib import Path

BASE_VARIABLE_PATTERN = re.compile(
    r"PATH|HOME|USER|LOGNAME|TMPDIR|TZ|TERM|LANG|LC_\w+|(DY)?LD_\w*LIBRARY_PATH|\w+_NUM_THREADS"
    r"|PYTHON(HOME|USERBASE|NOUSERSITE|UTF8|DONTWRITEBYTECODE|PYCACHEPREFIX)"
)
# These configure the model cache and the connection to the hub. They include the hub token and proxy credentials.
HUB_VARIABLE_PATTERN = re.compile(
    r"(HF|HUGGING_?FACE|TRANSFORMERS|SENTENCE_TRANSFORMERS|TORCH|PYTORCH|OMP|KMP|MKL)_\w+|XDG_CACHE_HOME"
    r"|(?i:(http|https|all|no)_proxy)|SSL_CERT_(FILE|DIR)|(REQUESTS|CURL)_CA_BUNDLE"
)
HUB_TIMEOUT_VARIABLES = ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT")
# The hub's HTTP client raises OverflowError for a timeout above 2**31 milliseconds, which is about 25 days.
MAX_HUB_TIMEOUT_SECONDS = 86_400


def build_base_environment() -> dict[str, str]:
    """Return an environment without secrets, whose PYTHONPATH has this installation first and no relative paths."""
    inherited_paths = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    absolute_paths = [path for path in inherited_paths if path.startswith("/")]
    python_path = os.pathsep.join([str(Path(__file__).parents[1]), *absolute_paths])
    return _select_variables(BASE_VARIABLE_PATTERN) | {"PYTHONPATH": python_path}


def build_hub_environment() -> dict[str, str]:
    """Return the environment for a process that loads, and may download, a Hugging Face model."""
    return (
        build_base_environment()
        | _select_variables(HUB_VARIABLE_PATTERN)
        | _get_clamped_timeouts()
        | {"HF_HUB_DISABLE_TELEMETRY": "1"}
    )


def clamp_hub_timeouts() -> None:
    """Clamp the timeouts in this process's environment. huggingface_hub reads them once, when it is imported."""
    os.environ.update(_get_clamped_timeouts())


def _get_clamped_timeouts() -> dict[str, str]:
    timeouts = {name: os.environ.get(name, "").strip() for name in HUB_TIMEOUT_VARIABLES}
    return {
        name: str(MAX_HUB_TIMEOUT_SECONDS)
        for name, value in timeouts.items()
        if value.isdecimal() and int(value) > MAX_HUB_TIMEOUT_SECONDS
    }


def _select_variables(name_pattern: re.Pattern[str]) -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name_pattern.fullmatch(name)}
