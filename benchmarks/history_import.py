"""Measure the time and peak memory of `pinyon import` on a generated ChatGPT export, without embedding.

python -m benchmarks.history_import [MEGABYTES]
"""

import json
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from itertools import accumulate
from pathlib import Path

from wordfreq import top_n_list

from benchmarks.common import UNREACHABLE_URL, create_argument_parser
from tests.harness.history_import import build_chatgpt_conversation, build_chatgpt_message

TURNS_PER_CONVERSATION = 6
# `ru_maxrss` is in bytes on macOS and in kilobytes on Linux.
MAXRSS_UNITS_PER_MEGABYTE = 1e6 if sys.platform == "darwin" else 1e3


def write_export(path: Path, size_bytes: int) -> None:
    """Write an export that consists mostly of tool results, which the import parses and discards."""
    rng = random.Random(0)
    words = top_n_list("en", 20_000)
    zipf_weights = list(accumulate(1 / rank for rank in range(1, len(words) + 1)))

    def generate_text(word_count: int) -> str:
        return " ".join(rng.choices(words, cum_weights=zipf_weights, k=word_count)) + "."

    tool_metadata = {"results": [{"url": "https://example.org", "snippet": generate_text(60)} for _ in range(20)]}
    with path.open("w") as file:
        while (offset := file.tell()) < size_bytes:
            messages = []
            for _ in range(TURNS_PER_CONVERSATION):
                messages.append(build_chatgpt_message("user", generate_text(25)))
                messages.append(build_chatgpt_message("tool", "", metadata=tool_metadata))
                messages.append(build_chatgpt_message("assistant", generate_text(150)))
            conversation = build_chatgpt_conversation(str(offset), generate_text(4), *messages)
            file.write("," if offset else "[")
            file.write(json.dumps(conversation))
        file.write("]")


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("megabytes", type=int, nargs="?", default=150)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        export_path = Path(temporary_directory, "conversations.json")
        write_export(export_path, options.megabytes * 10**6)
        env = os.environ | {
            "PINYON_HOME": f"{temporary_directory}/home",
            "PINYON_EMBEDDING_MODEL": "none",
            "PINYON_MODEL_URL": UNREACHABLE_URL,
            "TELEGRAM_API_URL": UNREACHABLE_URL,
        }
        for label in ("first", "second"):
            start_time = time.monotonic()
            subprocess.run([sys.executable, "-m", "bot", "import", export_path], env=env, check=True)
            elapsed_seconds = time.monotonic() - start_time
            peak_megabytes = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / MAXRSS_UNITS_PER_MEGABYTE
            print(f"{label} import: {elapsed_seconds:.0f} s, peak memory so far {peak_megabytes:.0f} MB")


if __name__ == "__main__":
    main()
