"""A daemon process with the fault injection and resource measurements that the soak test needs."""

import asyncio
import json
import sys
from contextlib import suppress

import psutil

from tests.harness.daemon import DaemonProcess


class MonitoredDaemon(DaemonProcess):
    """A daemon that records its descendants across restarts, so that orphans can be detected."""

    def __init__(self, *args, **settings):
        super().__init__(*args, **settings)
        self.descendants = set()

    async def simulate_crash(self):
        self.assert_running()
        self.list_children()
        await self.kill_process()

    def assert_running(self):
        if self.process.returncode is not None:
            raise RuntimeError(f"The daemon exited unexpectedly with code {self.process.returncode}.")

    async def get_status(self):
        process = await asyncio.create_subprocess_exec(
            sys.executable, "-m", "bot", "status", "--json", env=self.env, cwd=self.home, stdout=asyncio.subprocess.PIPE
        )
        stdout, _ = await process.communicate()
        return json.loads(stdout)

    def list_children(self):
        """Return the daemon's current descendants, and record them for `count_orphans`."""
        children = psutil.Process(self.process.pid).children(recursive=True)
        self.descendants.update(children)
        return children

    def count_orphans(self):
        return sum(map(_is_alive, self.descendants))

    def kill_children(self):
        """Kill the daemon's live descendants, and return their count."""
        children = [child for child in self.list_children() if _is_alive(child)]
        for child in children:
            with suppress(psutil.NoSuchProcess):
                child.kill()
        return len(children)

    def set_file_size_limit(self, max_bytes):
        """Set RLIMIT_FSIZE of the daemon and its descendants, which only Linux supports from another process.

        With a limit of 1, every write to a file fails, as it does on a full disk.
        """
        for process in [psutil.Process(self.process.pid), *self.list_children()]:
            with suppress(psutil.NoSuchProcess):
                process.rlimit(psutil.RLIMIT_FSIZE, (max_bytes, psutil.RLIM_INFINITY))

    def get_resource_usage(self):
        process = psutil.Process(self.process.pid)
        return {
            "rss_mb": process.memory_info().rss >> 20,
            "open_files": process.num_fds(),
            "child_processes": len(self.list_children()),
        }


def _is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
