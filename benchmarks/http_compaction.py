"""Measure time to first token across a compaction, with an HTTP model server and a user who replies quickly.

    python -m benchmarks.http_compaction [--delays 10 3 2]

The whole application runs against tests/fakes/simulated_mac.py. Time is simulated, and Pinyon's own work takes none.
"""

import asyncio
import tempfile
from pathlib import Path
from statistics import median

from benchmarks.common import create_argument_parser, suppress_info_logs
from benchmarks.synthetic_data import TextGenerator
from memory.repositories.chats import OWNER_TENANT
from memory.summary_text import EXCERPTS_HEADING
from tests.fakes.simulated_mac import (
    LLAMA_CPP_POLICY,
    MLX_LM_POLICY,
    OLLAMA_POLICY,
    SUMMARY_LAST_LINE,
    SimulatedMacServer,
    build_fact,
)
from tests.harness.app import AppHarness

CACHE_POLICIES = {"llama.cpp": LLAMA_CPP_POLICY, "mlx_lm.server": MLX_LM_POLICY, "Ollama": OLLAMA_POLICY}
TURNS_AFTER_COMPACTION = 12
LATENCY_TARGET_SECONDS = 3


class SimulatedUser:
    def __init__(self, harness):
        self.fact_count = 0
        self._harness = harness
        self._generator = TextGenerator()
        self._sent_texts = []
        self._compacted_turn_count = 0

    def build_text(self, turn_index):
        """Return the next message. Every third message states a fact, and every fifth asks about an earlier one."""
        if turn_index % 5 == 4:
            text = self._generator.generate_question(self._generator.rng.choice(self._sent_texts))
        else:
            text = self._generator.generate_text(10, 60)
        self._sent_texts.append(text)
        fact = ""
        if turn_index % 3 == 0:
            fact = build_fact(turn_index)
            self.fact_count += 1
        return f"Message {turn_index}. {text} {fact}"

    def should_stop(self):
        """Count a finished turn, and return whether TURNS_AFTER_COMPACTION turns have followed the compaction."""
        if self._harness.get_context().segment.compaction_count:
            self._compacted_turn_count += 1
        return self._compacted_turn_count > TURNS_AFTER_COMPACTION


def describe_summary_source(summary):
    if EXCERPTS_HEADING in summary:
        return "excerpts"
    return "the model" if SUMMARY_LAST_LINE in summary else "the model, truncated"


async def measure_conversation(home_directory, context_window, server_name, delay_seconds):
    cache_policy = CACHE_POLICIES[server_name]
    async with AppHarness(home_directory) as harness, SimulatedMacServer(context_window, cache_policy) as server:
        user = SimulatedUser(harness)
        await harness.start(model_url=server.url)
        await server.simulate_conversation(harness, delay_seconds, user.build_text, user.should_stop)
        summary = harness.get_context().segment.summary
        latencies = server.first_token_latencies[1:]  # The first turn prefills the system prompt.
        extracted_count = len(harness.app.memory.profiles.facts.list_for_tenant(OWNER_TENANT))
    slow_count = sum(latency >= LATENCY_TARGET_SECONDS for latency in latencies)
    cells = [
        server_name,
        f"{delay_seconds:g} s",
        describe_summary_source(summary),
        f"{median(latencies):.1f} s",
        f"{max(latencies):.1f} s",
        f"{slow_count} of {len(latencies)}",
        f"{extracted_count} of {user.fact_count}",
    ]
    print(f"| {' | '.join(cells)} |", flush=True)


async def main():
    parser = create_argument_parser(__doc__)
    parser.add_argument("--context-window", type=int, default=32_768)
    parser.add_argument(
        "--delays", type=float, nargs="+", default=[120, 10, 3, 2], help="seconds from a reply to the next message"
    )
    parser.add_argument("--servers", nargs="+", choices=CACHE_POLICIES, default=list(CACHE_POLICIES))
    options = parser.parse_args()
    suppress_info_logs()
    print("| Cache policy | User delay | Summary by | Median latency | Maximum | 3 s or more | Facts extracted |")
    print("|---|--:|---|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as temporary_directory:
        for server_name in options.servers:
            for delay_seconds in options.delays:
                home_directory = Path(temporary_directory, f"{server_name}-{delay_seconds}")
                await measure_conversation(home_directory, options.context_window, server_name, delay_seconds)


if __name__ == "__main__":
    asyncio.run(main())
