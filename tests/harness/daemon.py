"""Runs `pinyon run` as a subprocess that is connected to the fake servers.

async with DaemonProcess(home, telegram, bot, model, PINYON_REVIEW="false") as daemon:
    await daemon.kill_process()  # SIGKILL
    await daemon.start()
"""

import asyncio
import os
import sys
from pathlib import Path

OWNER_ID = 7
REPOSITORY_ROOT = Path(__file__).parents[2]


class DaemonProcess:
    def __init__(self, home, telegram, bot, model=None, **settings):
        self.home = home
        self.process = None
        self.env = {name: value for name, value in os.environ.items() if not name.startswith(("PINYON_", "TELEGRAM_"))}
        self.env |= {
            "PYTHONPATH": str(REPOSITORY_ROOT),
            "PINYON_HOME": str(home),
            "PINYON_TIMEZONE": "UTC",
            "PINYON_EMBEDDING_MODEL": "none",
            "TELEGRAM_API_URL": telegram.url,
            "TELEGRAM_BOT_TOKEN": bot.token,
            "TELEGRAM_ALLOWED_USERS": str(OWNER_ID),
        }
        if model:
            self.env["PINYON_MODEL_URL"] = model.url
        self.env |= settings

    async def start(self):
        self.home.mkdir(parents=True, exist_ok=True)
        self.process = await asyncio.create_subprocess_exec(
            sys.executable, "-m", "bot", "run", env=self.env, cwd=self.home, stdin=asyncio.subprocess.DEVNULL
        )

    async def kill_process(self):
        if self.process.returncode is None:
            self.process.kill()
        await self.process.wait()

    async def stop(self):
        """Send SIGTERM, and return the exit code."""
        if self.process.returncode is None:
            self.process.terminate()
        return await self.process.wait()

    async def kill_and_restart(self):
        await self.kill_process()
        await self.start()

    async def __aenter__(self):
        await self.start()
        return self

    async def __aexit__(self, *_):
        await self.stop()
