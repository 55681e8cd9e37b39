"""Measure the daemon's startup time, memory, idle CPU and latency under load.

    python -m benchmarks.daemon [--chats 200] [--starts 5] [--idle 30] [--linger 40]

The real daemon runs against a fake Bot API server and an instant model. Both fakes run in this process and share the
machine's cores with the daemon, so every figure includes their work.
"""

import asyncio
import json
import random
import tempfile
import time
from pathlib import Path
from statistics import median, quantiles

import psutil

from benchmarks.common import create_argument_parser
from benchmarks.synthetic_data import TextGenerator, generate_expenses_csv
from tests.fakes.telegram import FakeTelegram
from tests.harness.cli import CliHarness, EchoModelServer

MESSAGES_PER_CHAT = 3
MEAN_USER_DELAY_SECONDS = 10  # The time between a reply and the next message in that chat.
COOLDOWN_SECONDS = 8  # Background work after a turn must finish before idle CPU is measured.
COMMAND_REPEAT_COUNT = 7
REPLY_TIMEOUT_SECONDS = 300


def print_row(label, value, target):
    print(f"{label:58} {value:>24}   {target}", flush=True)


def list_process_tree(process):
    return [process, *process.children(recursive=True)]


def print_main_process_memory(label, process):
    print_row(f"main process {label}", f"{process.memory_info().rss / 1e6:.0f} MB", "under 150 MB")


def print_total_memory(label, process):
    """Print RSS, which counts a shared library once per process, and on Linux PSS, which divides it among them."""
    usages = [
        member.memory_full_info() if psutil.LINUX else member.memory_info() for member in list_process_tree(process)
    ]
    totals = f"RSS {sum(usage.rss for usage in usages) / 1e6:.0f}"
    if psutil.LINUX:
        totals += f", PSS {sum(usage.pss for usage in usages) / 1e6:.0f}"
    breakdown = " + ".join(f"{usage.rss / 1e6:.0f}" for usage in usages)
    print_row(f"all processes {label}", f"{totals} MB", f"600 MB ({breakdown})")


def get_cpu_seconds(process):
    cpu_times = process.cpu_times()
    return cpu_times.user + cpu_times.system


async def wait_until_search_ready(harness):
    while True:
        result = await harness.run("status", "--json")
        if json.loads(result.stdout)["search"] in ("ready", "words only"):
            return
        await asyncio.sleep(2)


async def stop_daemon(harness, daemon):
    await harness.bot.wait_until_confirmed()
    daemon.terminate()
    await daemon.wait()


async def measure_command(harness, label, *arguments):
    durations = []
    for _ in range(COMMAND_REPEAT_COUNT):
        start_time = time.monotonic()
        result = await harness.run(*arguments)
        durations.append(time.monotonic() - start_time)
        assert result.exit_code == 0, f"{arguments} exited with code {result.exit_code}: {result.stderr}"
    print_row(label, f"{median(durations):.2f} s", "under 0.3 s")


async def measure_startup_seconds(harness, model_name):
    """Return the time from the daemon's start to its reply to /status, with `model_name` loading on MLX."""
    harness.owner.send_text("/status")
    start_time = time.monotonic()
    daemon = await harness.start("run", PINYON_MODEL_URL=None, PINYON_MODEL=model_name)
    reply = await harness.owner.wait_for_reply()
    await stop_daemon(harness, daemon)
    return reply.sent_at - start_time


async def measure_idle(harness, process, duration_seconds):
    await wait_until_search_ready(harness)
    await harness.owner.send_and_wait("Where did I leave the spare key?")
    await asyncio.sleep(COOLDOWN_SECONDS)
    initial_cpu_seconds = {member: get_cpu_seconds(member) for member in list_process_tree(process)}
    await asyncio.sleep(duration_seconds)
    utilizations = [
        (get_cpu_seconds(member) - initial_seconds) / duration_seconds
        for member, initial_seconds in initial_cpu_seconds.items()
    ]
    value = f"{utilizations[0]:.2%}, {sum(utilizations):.2%}"
    print_row("idle CPU: main process, and with its children", value, "under 1%")
    print_main_process_memory("after a turn, without the model", process)
    print_total_memory("after a turn", process)


async def measure_memory_with_files(harness, linger_seconds):
    """Measure in a separate home directory, so that the later measurements start from an empty one."""
    harness.env["PINYON_HOME"] = harness.directory / "with files"
    daemon = await harness.start_daemon()
    process = psutil.Process(daemon.pid)
    generator = TextGenerator()
    for _ in range(20):
        await harness.owner.send_and_wait(generator.generate_text(5, 80), "You said")
    documents = {"contract.pdf": generator.generate_pdf(30), "spending.csv": generate_expenses_csv(2000).encode()}
    for filename, content in documents.items():
        harness.owner.send_document(filename, content, caption=f"What was paid last March, according to {filename}")
        await harness.owner.wait_for_reply("You said", timeout_seconds=REPLY_TIMEOUT_SECONDS)
    print_total_memory("after 20 turns, a PDF and a table", process)
    await wait_until_search_ready(harness)
    await harness.owner.send_and_wait("What did I send you yesterday about the payments?")
    await asyncio.sleep(linger_seconds)
    print_total_memory(f"with those embedded, {linger_seconds:.0f} s later", process)
    await stop_daemon(harness, daemon)
    harness.env["PINYON_HOME"] = harness.home


async def simulate_user(user, rng, mean_delay_seconds, message_count):
    """Send `message_count` messages at random intervals, and return the latency of each reply."""
    latencies = []
    for index in range(message_count):
        await asyncio.sleep(rng.uniform(0, 2 * mean_delay_seconds))
        message = user.send_text(f"Remind me what we decided about the garden shed, item{index}")
        reply = await user.wait_for_reply(f"item{index}", timeout_seconds=REPLY_TIMEOUT_SECONDS)
        latencies.append(reply.sent_at - message.sent_at)
    return latencies


async def measure_load(label, users, mean_delay_seconds, message_count):
    simulations = [
        simulate_user(user, random.Random(seed), mean_delay_seconds, message_count) for seed, user in enumerate(users)
    ]
    latencies = [latency for user_latencies in await asyncio.gather(*simulations) for latency in user_latencies]
    percentiles = quantiles(latencies, n=100, method="inclusive")
    print_row(label, f"p50 {percentiles[49]:.2f} s, p99 {percentiles[98]:.2f} s", "p99 under 1 s")


async def run_benchmark(harness, options):
    await measure_command(harness, "pinyon --help", "--help")
    await measure_command(harness, "pinyon status, no daemon", "status")
    startup_durations = [await measure_startup_seconds(harness, options.model) for _ in range(options.starts)]
    value = f"{median(startup_durations):.2f} s, {max(startup_durations):.2f} s"
    print_row("startup to a /status reply on MLX: median, maximum", value, "under 1.5 s")
    await measure_memory_with_files(harness, options.linger)

    user_ids = range(1000, 1000 + options.chats)
    harness.env["TELEGRAM_ALLOWED_USERS"] += "," + ",".join(map(str, user_ids))
    daemon = await harness.start_daemon(PINYON_MODEL_CONCURRENCY=options.chats)
    process = psutil.Process(daemon.pid)
    await measure_idle(harness, process, options.idle)
    await measure_command(harness, "pinyon status, with a daemon", "status")
    users = [harness.bot.get_private_user(user_id) for user_id in user_ids]
    label = f"{options.chats} chats, each sending every {MEAN_USER_DELAY_SECONDS} s"
    await measure_load(label, users, MEAN_USER_DELAY_SECONDS, MESSAGES_PER_CHAT)
    await measure_load(f"{options.chats} chats, all sending at once", users, mean_delay_seconds=0, message_count=1)
    print_main_process_memory("after the load", process)
    await wait_until_search_ready(harness)
    print_total_memory("after the load", process)


async def main():
    parser = create_argument_parser(__doc__)
    parser.add_argument("--chats", type=int, default=200)
    parser.add_argument("--starts", type=int, default=5)
    parser.add_argument("--idle", type=float, default=30, help="seconds over which idle CPU is measured")
    parser.add_argument(
        "--linger", type=float, default=40, help="idle seconds; parser workers exit after 30, table workers after 600"
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="loaded during each startup")
    parser.add_argument("--embedder", help="PINYON_EMBEDDING_MODEL; the default model if omitted")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        async with FakeTelegram() as telegram, EchoModelServer() as model_server:
            harness = CliHarness(Path(temporary_directory), telegram, model_server)
            harness.env["PINYON_EMBEDDING_MODEL"] = options.embedder
            try:
                await run_benchmark(harness, options)
            finally:
                await harness.close()


if __name__ == "__main__":
    asyncio.run(main())
