"""Run the real daemon with three agents, five users and a group, under SIGKILL and injected Telegram faults.

    python -m benchmarks.soak [--messages 2000] [--kills 200] [--seed 1]

The seed determines the messages and the delays. The instruction at which a kill arrives is not deterministic.
"""

import asyncio
import json
import sys
import tempfile
from dataclasses import fields
from pathlib import Path

from benchmarks.common import create_argument_parser
from tests.harness.soak.driver import SoakConfig, get_failures, run_soak


def main():
    parser = create_argument_parser(__doc__)
    for field in fields(SoakConfig):
        parser.add_argument(f"--{field.name.replace('_', '-')}", type=int, default=field.default)
    parser.add_argument("--output-directory", type=Path, help="an empty directory in which to keep the home directory")
    options = vars(parser.parse_args())
    output_directory = options.pop("output_directory")
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = output_directory or Path(temporary_directory)
        metrics = asyncio.run(run_soak(SoakConfig(**options), directory.absolute()))
    print(json.dumps(metrics, indent=2))
    if failures := get_failures(metrics):
        sys.exit(f"Failed: {failures}")


if __name__ == "__main__":
    main()
