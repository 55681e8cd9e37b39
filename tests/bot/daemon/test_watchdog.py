"""The watchdog terminates its process, so each scenario runs in a subprocess."""

import asyncio
import signal
import sys

from bot.daemon.watchdog import ENGINE_HANG_MESSAGE, EVENT_LOOP_HANG_MESSAGE, HANG_EXIT_CODE
from tests.harness.cli import REPOSITORY_ROOT

SCRIPT_TEMPLATE = """
import asyncio, re, time
from bot.daemon.watchdog import Watchdog
from engine.model import ModelStatus

class FakeModel:
    slice_elapsed_seconds = 0

    def get_status(self):
        return ModelStatus("model", "ready", slice_elapsed_seconds=self.slice_elapsed_seconds)

async def main():
    model = FakeModel()
    watchdog = Watchdog(model, {timeout_seconds}, lambda cause: print(cause, flush=True))
    watchdog_task = asyncio.create_task(watchdog.run())
    await asyncio.sleep(0.2)
    print("ready", flush=True)
    {statement}
    assert not watchdog_task.done(), watchdog_task.exception()

asyncio.run(main())
"""


async def run_under_watchdog(statement, timeout_seconds=0.5, suspend_seconds=0):
    """Run `statement` in a subprocess, and return its exit code and a list of at most one hang cause.

    `suspend_seconds` simulates system sleep by stopping the process for that long.
    """
    script = SCRIPT_TEMPLATE.format(statement=statement, timeout_seconds=timeout_seconds)
    process = await asyncio.create_subprocess_exec(
        sys.executable,
        "-c",
        script,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.PIPE,
        cwd=REPOSITORY_ROOT,
    )
    assert await process.stdout.readline() == b"ready\n", (await process.stderr.read()).decode()
    if suspend_seconds:
        process.send_signal(signal.SIGSTOP)
        await asyncio.sleep(suspend_seconds)
        process.send_signal(signal.SIGCONT)
    stdout, _ = await process.communicate()
    return process.returncode, stdout.decode().splitlines()[-1:]


async def test_watchdog_terminates_process_only_on_real_hang():
    scenarios = {  # They run concurrently, because each takes seconds.
        "event loop hang": run_under_watchdog("time.sleep(100)"),
        "engine hang": run_under_watchdog("model.slice_elapsed_seconds = 1; await asyncio.sleep(100)"),
        "hang holding the GIL": run_under_watchdog("re.fullmatch('(a+)+b', 'a' * 60)"),
        "long prefill": run_under_watchdog(
            "model.slice_elapsed_seconds = 0.25; await asyncio.sleep(3)", timeout_seconds=1
        ),
        "download": run_under_watchdog("await asyncio.to_thread(time.sleep, 3)", timeout_seconds=1),
        "system sleep": run_under_watchdog("await asyncio.sleep(4)", timeout_seconds=2, suspend_seconds=3),
    }
    outcomes = await asyncio.gather(*scenarios.values())
    assert dict(zip(scenarios, outcomes, strict=True)) == {
        "event loop hang": (HANG_EXIT_CODE, [EVENT_LOOP_HANG_MESSAGE]),
        "engine hang": (HANG_EXIT_CODE, [ENGINE_HANG_MESSAGE]),
        "hang holding the GIL": (-signal.SIGALRM, []),
        "long prefill": (0, []),
        "download": (0, []),
        "system sleep": (0, []),
    }
