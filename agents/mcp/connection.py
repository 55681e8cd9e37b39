"""The lifecycle of one MCP server: lazy startup, a health check before each call, and a restart when that fails."""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager, suppress
from typing import TYPE_CHECKING, Any

import structlog

from agents.mcp.config import ServerConfig
from engine.model import ToolSchema
from runtime.errors import ActionableError, ToolError

if TYPE_CHECKING:
    from agents.mcp.session import McpSession

HEALTH_CHECK_TIMEOUT_SECONDS = 10
FIRST_START_TIMEOUT_SECONDS = 15
RETRY_DELAY_SECONDS = 60


class ServerConnection:
    """The connection to one configured MCP server, across all its sessions."""

    def __init__(
        self, name: str, config: ServerConfig, on_tools_listed: Callable[[str, list[ToolSchema]], None]
    ) -> None:
        self.error_message = ""
        self._name = name
        self._config = config
        self._on_tools_listed = on_tools_listed
        self._session: McpSession | None = None
        self._session_task: asyncio.Task[None] | None = None
        self._attempt_finished = asyncio.Event()
        self._wait_deadline = 0.0
        self._next_attempt_at = 0.0
        # Calls are serialized, so that a health check never mistakes a busy server for a hung one.
        self._call_lock = asyncio.Lock()

    def start_if_due(self) -> None:
        """Connect in the background, unless the last attempt began less than `RETRY_DELAY_SECONDS` ago."""
        if asyncio.get_running_loop().time() >= self._next_attempt_at:
            self._start_session_task()

    async def wait_for_first_attempt(self) -> None:
        """Wait for the connection attempt until its deadline. Return immediately if an earlier attempt failed."""
        if not self.error_message:
            with suppress(TimeoutError):
                async with asyncio.timeout_at(self._wait_deadline):
                    await self._attempt_finished.wait()

    async def stop(self) -> None:
        self._session = None
        if self._session_task and not self._session_task.done():
            if not self._session_task.cancelling():  # A second cancellation would interrupt the MCP SDK's cleanup.
                self._session_task.cancel()
            await asyncio.wait([self._session_task])

    async def call_tool(self, tool_name: str, arguments: Mapping[str, Any]) -> str:
        """Return the text of the tool's result, or raise ToolError."""
        async with self._call_lock:
            session = await self._ensure_healthy_session()
            try:
                async with asyncio.timeout(self._config.timeout):
                    return await session.call_tool(tool_name, arguments)
            except TimeoutError:
                reason = f"gave no answer in {self._config.timeout:g} seconds"
            except ConnectionError:
                reason = "stopped during the call"
        raise ToolError(f"The MCP server {self._name} {reason}, so whether the call took effect is unknown.")

    async def _ensure_healthy_session(self) -> McpSession:
        """Return a responsive session, reconnecting if necessary, so that a call never has to be sent twice."""
        if session := self._session:
            with suppress(Exception):
                async with asyncio.timeout(min(HEALTH_CHECK_TIMEOUT_SECONDS, self._config.timeout)):
                    self._on_tools_listed(self._name, await session.list_tool_schemas())
                return session
        if self._attempt_finished.is_set():
            await self.stop()
        self._start_session_task()
        await self._attempt_finished.wait()
        if not self._session:
            raise ToolError(self.error_message or f"The MCP server {self._name} is stopping: try again.")
        return self._session

    def _start_session_task(self) -> None:
        if not self._session_task or self._session_task.done():
            now = asyncio.get_running_loop().time()
            self._wait_deadline = now + FIRST_START_TIMEOUT_SECONDS
            self._next_attempt_at = now + RETRY_DELAY_SECONDS
            self._attempt_finished = asyncio.Event()
            self._session_task = asyncio.create_task(self._run_session(self._attempt_finished))

    async def _run_session(self, attempt_finished: asyncio.Event) -> None:
        """Keep a session open until cancelled. The MCP SDK requires that the task which opens a session closes it."""
        try:
            open_session = await asyncio.to_thread(_import_open_session)
            async with asyncio.timeout(self._config.timeout) as startup_timeout, open_session(self._config) as session:
                self._on_tools_listed(self._name, await session.list_tool_schemas())
                startup_timeout.reschedule(None)
                self._session = session
                self.error_message = ""
                attempt_finished.set()
                await asyncio.Future()
        except Exception as error:
            reason = self._describe_error(error)
            self.error_message = f"The MCP server {self._name} is not working ({reason}): check it in mcp.json."
            structlog.get_logger().warning("mcp_server_failed", server=self._name, error=reason)
        finally:
            self._session = None
            attempt_finished.set()

    def _describe_error(self, error: Exception) -> str:
        """Return the reason for a failure. The MCP SDK's messages are not used, as they can quote a secret in a URL."""
        if isinstance(error, ActionableError):
            return str(error)
        if isinstance(error, TimeoutError):
            return f"it did not start in {self._config.timeout:g} seconds"
        if self._config.command:
            return "it stopped or does not speak MCP; run its command in a terminal to see why"
        return "its address cannot be reached, refuses the headers or does not speak MCP"


def _import_open_session() -> Callable[[ServerConfig], AbstractAsyncContextManager[McpSession]]:
    """Import and return `open_session`. The first call blocks while it imports the MCP SDK."""
    from agents.mcp.session import open_session

    return open_session
