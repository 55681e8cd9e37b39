"""Terminates the process if it hangs, because launchd restarts only a process that has exited.

The timeout is counted in ticks of the watchdog thread, which do not advance during system sleep. A long prefill
consists of many short time slices, and loading or downloading a model uses no time slice, so neither counts as a hang.
"""

import asyncio
import faulthandler
import math
import os
import signal
import threading
from collections.abc import Callable

import structlog

from engine.model import Model

TICKS_PER_TIMEOUT = 20
ALARM_TIMEOUT_MULTIPLIER = 5
HANG_EXIT_CODE = 70
EVENT_LOOP_HANG_MESSAGE = "the event loop hung"
ENGINE_HANG_MESSAGE = "the model's engine hung"


class Watchdog:
    """Monitors the event loop and the model's engine. `on_hang` receives the cause just before the process exits."""

    def __init__(self, model: Model, timeout_seconds: float, on_hang: Callable[[str], None]) -> None:
        self._model = model
        self._timeout_seconds = timeout_seconds
        self._tick_seconds = timeout_seconds / TICKS_PER_TIMEOUT
        self._on_hang = on_hang
        self._ticks_since_heartbeat = 0
        self._hang_cause = EVENT_LOOP_HANG_MESSAGE  # This is reported if no further heartbeat arrives.
        self._stopped = threading.Event()

    async def run(self) -> None:
        """Start the watchdog thread, and send it a heartbeat at every tick while the engine makes progress."""
        threading.Thread(target=self._monitor_heartbeats, name="watchdog", daemon=True).start()
        try:
            while True:
                if self._model.get_status().slice_elapsed_seconds < self._timeout_seconds:
                    self._ticks_since_heartbeat = 0
                    self._hang_cause = EVENT_LOOP_HANG_MESSAGE
                else:
                    self._hang_cause = ENGINE_HANG_MESSAGE
                await asyncio.sleep(self._tick_seconds)
        finally:
            self._stopped.set()

    def _monitor_heartbeats(self) -> None:
        while not self._stopped.wait(self._tick_seconds):
            # Native code that hangs while it holds the GIL blocks this thread too. SIGALRM's default action kills the
            # process without running any Python code.
            signal.alarm(math.ceil(ALARM_TIMEOUT_MULTIPLIER * self._timeout_seconds))
            self._ticks_since_heartbeat += 1
            if self._ticks_since_heartbeat > TICKS_PER_TIMEOUT:
                self._terminate_process()
        signal.alarm(0)

    def _terminate_process(self) -> None:
        try:
            structlog.get_logger().error("watchdog_timeout", cause=self._hang_cause)
            self._on_hang(self._hang_cause)
            faulthandler.dump_traceback()
        finally:
            os._exit(HANG_EXIT_CODE)
