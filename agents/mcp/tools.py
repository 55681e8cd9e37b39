"""The tools of the MCP servers that the owner has configured."""

import asyncio
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from pydantic import TypeAdapter

from agents.mcp.config import read_server_configs
from agents.mcp.connection import ServerConnection
from agents.tool import Tool, ToolArguments, ToolContext, ToolEffect, ToolSpec
from engine.model import ToolSchema
from memory.home import write_text_atomic


class McpTools:
    """Owns the server connections, and exposes each of their tools under the name `<server>__<tool>`."""

    def __init__(self, config_path: Path) -> None:
        configs, self._config_errors = read_server_configs(config_path)
        self._connections = {
            name: ServerConnection(name, config, self._cache_schemas) for name, config in sorted(configs.items())
        }
        # A changed tool list invalidates the whole prompt cache, so a server that is down keeps its last schemas.
        self._cache_path = config_path.with_name(".mcp-tools.json")
        self._cache_adapter = TypeAdapter(dict[str, list[ToolSchema]])
        self._schemas_by_server: dict[str, list[ToolSchema]] = {}
        with suppress(OSError, ValueError):
            self._schemas_by_server = self._cache_adapter.validate_json(self._cache_path.read_bytes())

    async def run(self) -> None:
        """Wait until cancelled, then stop all servers. A server starts only when an agent first needs it."""
        try:
            await asyncio.Future()
        finally:
            await asyncio.gather(*(connection.stop() for connection in self._connections.values()))

    async def load_tools(self, requested_names: Sequence[str]) -> list[Tool]:
        """Return the tools that `requested_names` select by server name or by tool name. Ignore any other name."""
        requested_servers = {name.partition("__")[0] for name in requested_names}
        server_names = [name for name in self._connections if name in requested_servers]
        for server_name in server_names:
            self._connections[server_name].start_if_due()
        for server_name in server_names:
            if server_name not in self._schemas_by_server:
                await self._connections[server_name].wait_for_first_attempt()
        tools = []
        for server_name in server_names:
            for schema in self._schemas_by_server.get(server_name, []):
                tool = self._build_tool(server_name, schema)
                if server_name in requested_names or tool.schema.name in requested_names:
                    tools.append(tool)
        return tools

    def list_errors(self) -> list[str]:
        connections = self._connections.values()
        connection_errors = [connection.error_message for connection in connections if connection.error_message]
        return self._config_errors + connection_errors

    def _cache_schemas(self, server_name: str, schemas: list[ToolSchema]) -> None:
        if self._schemas_by_server.get(server_name) != schemas:
            self._schemas_by_server[server_name] = schemas
            with suppress(OSError):
                write_text_atomic(self._cache_path, self._cache_adapter.dump_json(self._schemas_by_server).decode())

    def _build_tool(self, server_name: str, schema: ToolSchema) -> Tool:
        async def call_tool(tool_context: ToolContext, arguments: ToolArguments) -> str:
            return await self._connections[server_name].call_tool(schema.name, arguments)

        # The model writes the name inside a tag, so it must contain no whitespace or markup.
        name = re.sub(r"[^\w.-]", "_", f"{server_name}__{schema.name}")
        spec = ToolSpec(name=name, effect=ToolEffect.EXTERNAL_ACTION)
        return Tool(spec, replace(schema, name=name), call_tool)
