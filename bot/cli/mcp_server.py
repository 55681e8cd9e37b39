"""`pinyon mcp`: a stdio MCP server that exposes the owner's memory by forwarding tool calls to the host."""

import inspect
from functools import wraps
from importlib.metadata import version

from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError as McpToolError
from mcp.types import ToolAnnotations

from bot.control.client import ControlClient
from bot.control.mcp_tools import READ_ONLY_TOOLS, TOOLS_BY_NAME, ToolFunction
from bot.settings import Settings
from runtime.errors import ActionableError

SERVER_INSTRUCTIONS = "The user's long-term memory: all that they and their Pinyon agents have said, word for word."


async def serve_memory(settings: Settings) -> None:
    """Serve the MCP tools until stdin is closed."""
    server: MCPServer[None] = MCPServer(
        "pinyon", instructions=SERVER_INSTRUCTIONS, version=version("pinyon"), log_level=None
    )
    async with ControlClient(settings) as client:
        for name, tool in TOOLS_BY_NAME.items():
            if tool in READ_ONLY_TOOLS:
                annotations = ToolAnnotations(read_only_hint=True)
            else:
                annotations = ToolAnnotations(destructive_hint=False)
            proxy = _build_tool_proxy(client, name, tool)
            server.add_tool(proxy, name, annotations=annotations, structured_output=False)
        await server.run_stdio_async()


def _build_tool_proxy(client: ControlClient, name: str, tool: ToolFunction) -> ToolFunction:
    """Return a function that runs `tool` on the host, and has its docstring and its signature without `self`."""

    @wraps(tool)
    async def forward_call(**arguments: object) -> str:
        try:
            return str(await client.call_operation("call_mcp_tool", tool_name=name, arguments=arguments))
        except ActionableError as error:
            raise McpToolError(str(error)) from error

    forward_call.__name__ = name  # The MCP library derives the title of the input schema from it.
    signature = inspect.signature(tool)
    _self, *parameters = signature.parameters.values()
    forward_call.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return forward_call
