import os

import pytest

from tests.fakes.launchctl import FakeLaunchctl
from tests.fakes.telegram import FakeTelegram
from tests.harness.cli import CliHarness, EchoModelServer


@pytest.fixture
async def cli_harness(tmp_path):
    async with FakeTelegram() as telegram, EchoModelServer() as model_server:
        harness = CliHarness(tmp_path, telegram, model_server)
        yield harness
        await harness.close()


@pytest.fixture
def launchctl(cli_harness):
    """Put a fake `launchctl` on the PATH of the CLI processes, and give them a temporary user home."""
    fake_launchctl = FakeLaunchctl(cli_harness.directory / "bin")
    cli_harness.env |= {
        "PATH": f"{fake_launchctl.directory}:{os.environ['PATH']}",
        "HOME": cli_harness.directory,
        "SUDO_USER": None,
    }
    return fake_launchctl
