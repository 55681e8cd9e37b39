"""Fixtures that run the whole application between the fake Telegram and the fake model server."""

import json
import sys
from pathlib import Path

import pytest

from tests.harness.app import AppHarness

MCP_SERVER_PATH = Path(__file__).parents[1] / "fakes" / "mcp_server.py"


@pytest.fixture
async def stopped_harness(tmp_path):
    async with AppHarness(tmp_path / "home") as app_harness:
        yield app_harness


@pytest.fixture
async def harness(stopped_harness):
    return await stopped_harness.start()


@pytest.fixture(params=["http", "mlx"])
def backend_harness(request, stopped_harness):
    """A harness that has not started, parametrized over the HTTP and MLX backends."""
    if request.param == "mlx":
        stopped_harness.use_mlx(request.getfixturevalue("tiny_model_directory"))
    return stopped_harness


@pytest.fixture
def external_tools(stopped_harness):
    """Give the assistant the tools of a real MCP server. Only `about` runs without approval."""
    server = {"command": sys.executable, "args": [str(MCP_SERVER_PATH), "stdio"]}
    stopped_harness.write_file("mcp.json", json.dumps({"mcpServers": {"lab": server}}))
    stopped_harness.write_file(
        "agents/assistant/persona.md", "---\ntools: read_memory, lab\ntrusted: lab__about\n---\nHelp."
    )
