"""One session with an MCP server. The MCP SDK takes half a second to import, so this module is imported lazily."""

import asyncio
import json
import os
import shutil
import sys
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any

import httpx2
from mcp import Client, MCPError, StdioServerParameters, stdio_client, types
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError

from agents.mcp import stdout_filter
from agents.mcp.config import ServerConfig
from agents.mcp.response_limits import (
    MAX_RESPONSE_BYTES,
    OVERSIZED_RESPONSE_MESSAGE,
    RejectedResponseError,
    disable_compression,
    limit_response,
)
from agents.prompts.quoting import quote_untrusted
from engine.model import ToolSchema
from runtime import parent_monitor
from runtime.errors import ConfigurationError, ToolError
from runtime.proxies import is_proxy_allowed

MAX_TOOL_LIST_PAGES = 100
SSE_READ_TIMEOUT_SECONDS = 24 * 3600


class McpSession:
    """An open session with an MCP server."""

    def __init__(self, client: Client) -> None:
        self._client = client

    async def list_tool_schemas(self) -> list[ToolSchema]:
        """Return the schemas of the server's tools, sorted by name."""
        schemas_by_name: dict[str, ToolSchema] = {}
        cursor = None
        for _ in range(MAX_TOOL_LIST_PAGES):
            page = await self._client.list_tools(cursor=cursor)
            for tool in page.tools:
                schemas_by_name[tool.name] = ToolSchema(tool.name, tool.description or "", tool.input_schema)
            cursor = page.next_cursor
            if not cursor:
                break
        return [schemas_by_name[name] for name in sorted(schemas_by_name)]

    async def call_tool(self, name: str, arguments: Mapping[str, Any]) -> str:
        """Return the result as text. Raise ConnectionError if the session ends, and ToolError if the call fails."""
        try:
            result = await self._client.call_tool(name, dict(arguments))
        except (ConnectionClosedError, SessionNotFoundError) as error:
            if isinstance(error.__cause__, RejectedResponseError):
                raise ToolError(str(error.__cause__)) from error
            raise ConnectionError from error
        except MCPError as error:
            if error.code == stdout_filter.OVERSIZED_RESPONSE_CODE:
                raise ToolError(OVERSIZED_RESPONSE_MESSAGE) from error
            raise ToolError(f"The server refused the call:\n{quote_untrusted(name, error.message)}") from error
        text = "\n".join(_format_content_block(block) for block in result.content)
        if not text and result.structured_content is not None:
            text = json.dumps(result.structured_content, ensure_ascii=False)
        if result.is_error:
            raise ToolError(quote_untrusted(name, text) if text else "The tool failed and gave no reason.")
        return text or "The tool returned nothing."


@asynccontextmanager
async def open_session(config: ServerConfig) -> AsyncIterator[McpSession]:
    """Connect over the transport that `config` selects: stdio, SSE or streamable HTTP."""
    async with AsyncExitStack() as stack:
        if config.command:
            # The server's stderr is discarded, because it may contain messages or secrets, which are never logged.
            devnull = stack.enter_context(Path(os.devnull).open("w"))  # noqa: SIM115
            transport = stdio_client(_build_stdio_parameters(config), devnull)
        elif config.type == "sse":
            transport = sse_client(
                str(config.url),
                config.headers,
                sse_read_timeout=SSE_READ_TIMEOUT_SECONDS,
                httpx_client_factory=partial(_create_http_client, config),
                max_sse_event_size=MAX_RESPONSE_BYTES,
            )
        else:
            # Creating a client blocks while it loads the CA certificates.
            http_client = await asyncio.to_thread(_create_http_client, config, headers=config.headers, timeout=None)
            await stack.enter_async_context(http_client)
            transport = streamable_http_client(
                str(config.url),
                http_client=http_client,
                keep_open_on_network_error=True,
                max_sse_event_size=MAX_RESPONSE_BYTES,
            )
        client = await stack.enter_async_context(Client(transport, cache=None, validate_tool_results=False))
        yield McpSession(client)


def _create_http_client(config: ServerConfig, **options: Any) -> httpx2.AsyncClient:
    return httpx2.AsyncClient(
        verify=httpx2.create_ssl_context(),
        trust_env=is_proxy_allowed(str(config.url)),
        event_hooks={"request": [disable_compression], "response": [limit_response]},
        **options,
    )


def _build_stdio_parameters(config: ServerConfig) -> StdioServerParameters:
    """Return the parameters that run the server under the parent monitor, so that it cannot outlive this process.

    The MCP SDK adds HOME, PATH and a few other variables to `config.env`, but never the rest of the environment.
    """
    working_directory = Path(config.cwd or "~").expanduser()
    command = str(working_directory / Path(config.command).expanduser()) if "/" in config.command else config.command
    if not working_directory.is_dir():
        raise ConfigurationError(f"the folder {working_directory} does not exist")
    if not shutil.which(command, path=config.env.get("PATH")):
        raise ConfigurationError(f"the program {config.command} was not found; give its full path")
    filter_command = [sys.executable, "-I", "-S", stdout_filter.__file__, str(MAX_RESPONSE_BYTES)]
    arguments = ["-I", "-S", parent_monitor.__file__, str(os.getpid()), *filter_command, command, *config.args]
    return StdioServerParameters(command=sys.executable, args=arguments, env=config.env, cwd=working_directory)


def _format_content_block(block: types.ContentBlock) -> str:
    match block:
        case types.TextContent(text=text) | types.EmbeddedResource(resource=types.TextResourceContents(text=text)):
            return text
        case types.ResourceLink():
            return f"[{block.name}: {block.uri}]"
    return f"[{block.type}, which cannot be shown]"
