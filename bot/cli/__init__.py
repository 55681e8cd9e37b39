"""The `pinyon` command. Subcommands import their dependencies lazily, so that `--help` and `status` start quickly."""

import os
import sqlite3
import sys

import click

from bot.cli import data, operations, service
from engine.model import ModelError
from runtime.errors import ActionableError


@click.group("pinyon", context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="pinyon")
def root_group() -> None:
    """Persona agents on Telegram, on a local model. Start with `pinyon run`."""


for command in (*operations.COMMANDS, *data.COMMANDS, service.service_group):
    root_group.add_command(command)


def main() -> None:
    """Run the command line, and report expected errors in one line instead of a traceback."""
    os.umask(0o077)
    os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", ANONYMIZED_TELEMETRY="False")
    # transformers would import torch, which doubles this process's memory. Only worker processes need it.
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    try:
        root_group(prog_name="pinyon")
    except (ActionableError, ModelError) as error:
        sys.exit(str(error))
    except OSError as error:
        sys.exit(f"{error.filename or 'A file'} cannot be used ({error.strerror}): check its permissions and the disk.")
    except sqlite3.Error as error:
        sys.exit(f"The database cannot be used ({error}): check the disk, then run `pinyon doctor`.")
