"""Terminates a child process when its parent exits.

Child processes are session leaders, so neither launchd nor a SIGKILL sent to the daemon terminates them. Pinyon's own
workers call `start_parent_monitor`. An external program, such as an MCP server, is wrapped by this file as a script:
`python -I -S parent_monitor.py PARENT_PID COMMAND [ARGUMENT…]`. It may therefore import only the standard library.
"""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress

POLL_INTERVAL_SECONDS = 0.5
SHUTDOWN_GRACE_SECONDS = 2


def start_parent_monitor(parent_pid: int) -> None:
    """Start a daemon thread that terminates this process when its parent exits."""

    def monitor_parent() -> None:
        _wait_for_parent_exit(parent_pid)
        os._exit(0)

    threading.Thread(target=monitor_parent, daemon=True).start()


def _run_monitored_command(parent_pid: int, command: list[str]) -> None:
    """Run `command`, and terminate this process group when the command or the parent exits."""
    signal.signal(signal.SIGTERM, lambda *_: None)  # The monitor must survive SIGTERM in order to send SIGKILL.
    process = subprocess.Popen(command)
    # Close stdin and stdout here, or Pinyon would not receive EOF when the command exits.
    os.close(0)
    os.close(1)
    _wait_for_parent_exit(parent_pid, should_stop=lambda: process.poll() is not None)
    os.killpg(os.getpid(), signal.SIGTERM)
    with suppress(subprocess.TimeoutExpired):
        process.wait(SHUTDOWN_GRACE_SECONDS)
    os.killpg(os.getpid(), signal.SIGKILL)


def _wait_for_parent_exit(parent_pid: int, should_stop: Callable[[], bool] = lambda: False) -> None:
    while os.getppid() == parent_pid and not should_stop():
        time.sleep(POLL_INTERVAL_SECONDS)


if __name__ == "__main__":
    _run_monitored_command(int(sys.argv[1]), sys.argv[2:])
