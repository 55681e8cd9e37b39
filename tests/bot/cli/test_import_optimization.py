"""The modules that are loaded at start-up. Each test needs a new interpreter."""

import subprocess
import sys

from tests.harness.cli import REPOSITORY_ROOT

DAEMON_IMPORT_SCRIPT = """
import gc, sys
from bot.cli.import_optimization import UNUSED_OPTIONAL_MODULES, optimize_imports

with optimize_imports():
    import bot.cli.onboarding, bot.channels.telegram.runner
assert gc.isenabled()
heavy_modules = {*UNUSED_OPTIONAL_MODULES, "numpy", "torch", "chromadb", "mcp"} & set(sys.modules)
assert not heavy_modules, heavy_modules
import cryptography.fernet, rich.console  # PDF parsing and MCP import these later.
"""


def test_root_command_imports_no_heavy_modules():
    command = [sys.executable, "-c", "import sys, bot.cli; print(*sys.modules)"]
    loaded_modules = set(subprocess.check_output(command, text=True, cwd=REPOSITORY_ROOT).split())
    assert "click" in loaded_modules
    assert not loaded_modules & {"pydantic", "structlog", "httpx", "telegram", "numpy"}


def test_daemon_startup_skips_heavy_modules_but_keeps_them_importable():
    subprocess.run([sys.executable, "-c", DAEMON_IMPORT_SCRIPT], check=True, cwd=REPOSITORY_ROOT)
