import asyncio
import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from agents.mcp.tools import McpTools
from runtime.errors import ToolError
from tests.fakes.socks import run_socks_proxy, treat_loopback_as_remote
from tests.harness.polling import wait_until

PROJECT_ROOT = Path(__file__).parents[3]
SERVER_SCRIPT = str(PROJECT_ROOT / "tests" / "fakes" / "mcp_server.py")
STDIO_CONFIG = {"command": sys.executable, "args": [SERVER_SCRIPT, "stdio"]}
TOOL_NAMES = [f"s__{name}" for name in ("about", "crash", "dig_in", "echo", "fail", "freeze", "picture")]

# It prints the process ids of a server that ignores SIGTERM, and then runs until it is killed.
PARENT_SCRIPT = """
import asyncio, pathlib, sys
import agents.mcp.connection, agents.mcp.tools
agents.mcp.connection.FIRST_START_TIMEOUT_SECONDS = 120
async def main():
    mcp_tools = agents.mcp.tools.McpTools(pathlib.Path(sys.argv[1]))
    assert await mcp_tools.load_tools(["search_memory"]) == []
    assert "mcp" not in sys.modules
    [tool] = await mcp_tools.load_tools(["s__dig_in"])
    pids = await tool.run(None, {})
    await asyncio.sleep(0.4)
    print(pids, flush=True)
    await mcp_tools.run()
asyncio.run(main())
"""


@pytest.fixture(autouse=True)
def long_start_timeout(monkeypatch):
    monkeypatch.setattr("agents.mcp.connection.FIRST_START_TIMEOUT_SECONDS", 120)


def write_config(directory, **servers):
    config_path = directory / "mcp.json"
    config_path.write_text(json.dumps({"mcpServers": servers}))
    return config_path


@asynccontextmanager
async def run_mcp_tools(config_path):
    mcp_tools = McpTools(config_path)
    task = asyncio.create_task(mcp_tools.run())
    await asyncio.sleep(0)
    try:
        yield mcp_tools
    finally:
        task.cancel()
        await asyncio.wait([task])


async def call_tool(mcp_tools, name, **arguments):
    [tool] = await mcp_tools.load_tools([f"s__{name}"])
    return await tool.run(None, arguments)


async def get_server_info(mcp_tools):
    """Return the server's process id, its environment and the headers of the request."""
    return json.loads(await call_tool(mcp_tools, "about"))


def has_exited(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server_socket:
        return server_socket.getsockname()[1]


def is_listening(port):
    with socket.socket() as client_socket:
        return client_socket.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def run_python_process(*arguments):
    with subprocess.Popen([sys.executable, *arguments], cwd=PROJECT_ROOT, stdout=subprocess.PIPE) as process:
        try:
            yield process
        finally:
            process.kill()


async def test_stdio_server_is_listed_called_and_stopped(tmp_path, monkeypatch):
    monkeypatch.setenv("TELEGRAM_BOT_TOKEN", "123456:s3cr3t")
    monkeypatch.setenv("PINYON_MODEL_API_KEY", "s3cr3t")
    config_path = write_config(tmp_path, s=STDIO_CONFIG | {"env": {"SERVER_OPTION": 7}})
    async with run_mcp_tools(config_path) as mcp_tools:
        tools = await mcp_tools.load_tools(["search_memory", "s__echo", "s"])
        assert [tool.schema.name for tool in tools] == TOOL_NAMES
        assert all(tool.is_external for tool in tools)
        assert not any(tool.spec.idempotent for tool in tools)
        echo_schema = tools[TOOL_NAMES.index("s__echo")].schema
        assert echo_schema.description == "Say it back."
        assert echo_schema.parameters["required"] == ["text"]

        assert await asyncio.gather(*(call_tool(mcp_tools, "echo", text=text) for text in "aб字")) == list("aб字")
        assert await call_tool(mcp_tools, "picture") == "[image, which cannot be shown]"
        with pytest.raises(ToolError, match="out of paper"):
            await call_tool(mcp_tools, "fail")

        server_info = await get_server_info(mcp_tools)
        assert server_info["environment"]["SERVER_OPTION"] == "7"
        assert "s3cr3t" not in str(server_info)
        assert mcp_tools.list_errors() == []
    await wait_until(lambda: has_exited(server_info["pid"]))


async def test_crashed_server_is_restarted(tmp_path):
    async with run_mcp_tools(write_config(tmp_path, s=STDIO_CONFIG)) as mcp_tools:
        with pytest.raises(ToolError, match="stopped during the call"):
            await call_tool(mcp_tools, "crash")
        pid = (await get_server_info(mcp_tools))["pid"]
        os.kill(pid, signal.SIGKILL)
        await wait_until(lambda: has_exited(pid))
        assert await call_tool(mcp_tools, "echo", text="back") == "back"


async def test_hung_server_times_out_and_is_replaced(tmp_path, monkeypatch):
    async with run_mcp_tools(write_config(tmp_path, s=STDIO_CONFIG)) as mcp_tools:
        pid = (await get_server_info(mcp_tools))["pid"]
        connection = mcp_tools._connections["s"]
        # Only this call gets the short timeout, because a restart on a busy machine needs the default one.
        with monkeypatch.context() as patch:
            patch.setattr(connection, "_config", connection._config.model_copy(update={"timeout": 1.5}))
            with pytest.raises(ToolError, match=r"no answer in 1\.5 seconds"):
                await call_tool(mcp_tools, "freeze")
        monkeypatch.setattr("agents.mcp.connection.HEALTH_CHECK_TIMEOUT_SECONDS", 0.2)
        assert (await get_server_info(mcp_tools))["pid"] != pid
        await wait_until(lambda: has_exited(pid))


async def test_server_processes_exit_when_parent_is_killed(tmp_path):
    config_path = write_config(tmp_path, s=STDIO_CONFIG)
    with run_python_process("-c", PARENT_SCRIPT, str(config_path)) as parent:
        pids = json.loads(parent.stdout.readline())
        assert not any(map(has_exited, pids))
    await wait_until(lambda: all(map(has_exited, pids)))


@pytest.mark.parametrize(
    ("transport", "config_type", "route"), [("streamable-http", "http", "mcp"), ("sse", "sse", "sse")]
)
async def test_http_server_keeps_cached_schemas_while_down(tmp_path, monkeypatch, transport, config_type, route):
    port = find_free_port()
    url = f"http://127.0.0.1:{port}/{route}?key=s3cr3t"
    config_path = write_config(tmp_path, s={"type": config_type, "url": url, "headers": {"X-Key": "header-key"}})
    async with run_socks_proxy(monkeypatch) as proxy, run_mcp_tools(config_path) as mcp_tools:
        with run_python_process(SERVER_SCRIPT, transport, str(port)):
            await wait_until(lambda: is_listening(port))
            schemas = [tool.schema for tool in await mcp_tools.load_tools(["s"])]
            assert [schema.name for schema in schemas] == TOOL_NAMES
            assert (await get_server_info(mcp_tools))["headers"]["x-key"] == "header-key"

        with pytest.raises(ToolError, match="cannot be reached"):
            await call_tool(mcp_tools, "echo", text="anyone?")
        assert len(mcp_tools.list_errors()) == 1
        assert "s3cr3t" not in mcp_tools.list_errors()[0]
        async with run_mcp_tools(config_path) as restarted_tools:
            assert [tool.schema for tool in await restarted_tools.load_tools(["s"])] == schemas

        with run_python_process(SERVER_SCRIPT, transport, str(port)):
            await wait_until(lambda: is_listening(port))
            assert await call_tool(mcp_tools, "echo", text="back") == "back"
            assert mcp_tools.list_errors() == []
            assert proxy.ports == []
            treat_loopback_as_remote(monkeypatch)
            async with run_mcp_tools(config_path) as proxied_tools:
                assert await call_tool(proxied_tools, "echo", text="by proxy") == "by proxy"
                assert set(proxy.ports) == {port}


async def test_oversized_stdio_response_is_rejected(tmp_path):
    async with run_mcp_tools(write_config(tmp_path, s=STDIO_CONFIG)) as mcp_tools:
        pid = (await get_server_info(mcp_tools))["pid"]
        with pytest.raises(ToolError, match="exceeds the limit of 4 MB"):
            await call_tool(mcp_tools, "echo", text="a", repeat_count=5_000_000)
        assert await call_tool(mcp_tools, "echo", text="a", repeat_count=1_000_000) == "a" * 1_000_000
        assert (await get_server_info(mcp_tools))["pid"] == pid


@pytest.mark.parametrize(
    ("transport", "config_type", "route", "expected_message"),
    [
        ("streamable-http", "http", "mcp", "exceeds the limit of 4 MB"),
        ("gzip", "http", "mcp", "is compressed"),
        ("sse", "sse", "sse", "stopped during the call"),  # The MCP SDK ends the session.
    ],
)
async def test_oversized_or_compressed_http_response_is_rejected(
    tmp_path, transport, config_type, route, expected_message
):
    port = find_free_port()
    config_path = write_config(tmp_path, s={"type": config_type, "url": f"http://127.0.0.1:{port}/{route}"})
    with run_python_process(SERVER_SCRIPT, transport, str(port)):
        await wait_until(lambda: is_listening(port))
        async with run_mcp_tools(config_path) as mcp_tools:
            with pytest.raises(ToolError, match=expected_message):
                await call_tool(mcp_tools, "echo", text="a", repeat_count=5_000_000)
            assert (await get_server_info(mcp_tools))["headers"]["accept-encoding"] == "identity"


async def test_invalid_servers_are_reported_and_valid_ones_load(tmp_path):
    cases = {
        "no_program": ({"command": "no-such-program-here"}, "was not found"),
        "no_directory": (STDIO_CONFIG | {"cwd": str(tmp_path / "missing")}, "does not exist"),
        "exits": ({"command": "true"}, "run its command"),
        "unresponsive": ({"command": "sleep", "args": ["200"], "timeout": 0.3}, "did not start in 0.3 seconds"),
        "empty": ({}, '"command" or "url"'),
        "invalid_env": ({"command": "x", "env": "KEY=s3cr3t"}, "env: input should be"),
        "invalid_url": ({"url": "s3cr3t"}, "url: input should be a valid url"),
        "number": (3, "must be an object"),
        "two words": (STDIO_CONFIG, "letters and digits"),
    }
    invalid_configs = {name: config for name, (config, _) in cases.items()}
    config_path = write_config(tmp_path, s=STDIO_CONFIG, off=STDIO_CONFIG | {"disabled": True}, **invalid_configs)
    async with run_mcp_tools(config_path) as mcp_tools:
        assert [tool.schema.name for tool in await mcp_tools.load_tools(["s", "off", *cases])] == TOOL_NAMES
        errors = mcp_tools.list_errors()
    assert len(errors) == len(cases)
    assert "s3cr3t" not in str(errors)
    for name, (_, expected_reason) in cases.items():
        assert any(name in error and expected_reason in error for error in errors), name


@pytest.mark.parametrize("content", [b"", b'{"mcpServers": {,}}', b"[]", b"{}", b'{"mcpServers": []}', b"\xff\x00\xff"])
async def test_invalid_config_file_yields_one_error(tmp_path, content):
    config_path = tmp_path / "mcp.json"
    assert McpTools(config_path).list_errors() == []
    config_path.write_bytes(content)
    mcp_tools = McpTools(config_path)
    [error] = mcp_tools.list_errors()
    assert "mcp.json" in error
    assert await mcp_tools.load_tools(["s"]) == []
