"""A real MCP server with a paginated tool list.

Usage: mcp_server.py (stdio | streamable-http PORT | gzip PORT | sse PORT)

`gzip` is streamable HTTP that compresses large responses, whatever the client accepts.
"""

import asyncio
import json
import os
import signal
import subprocess
import sys
import time

import uvicorn
from mcp.server.mcpserver import Context, Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ListToolsResult
from starlette.middleware.gzip import GZipResponder

TOOLS_PER_PAGE = 2


class PaginatedServer(MCPServer):
    async def _handle_list_tools(self, ctx, params):
        tools = await self.list_tools()
        start = int(params.cursor) if params and params.cursor else 0
        end = start + TOOLS_PER_PAGE
        return ListToolsResult(tools=tools[start:end], next_cursor=str(end) if tools[end:] else None)


server = PaginatedServer("test", log_level="ERROR")


@server.tool()
def echo(text: str, repeat_count: int = 1) -> str:
    """Say it back."""
    return text * repeat_count


@server.tool()
def about(ctx: Context) -> str:
    headers = dict(getattr(ctx.request_context.request, "headers", {}))
    return json.dumps({"pid": os.getpid(), "environment": dict(os.environ), "headers": headers})


@server.tool()
def picture() -> Image:
    return Image(data=b"\x89PNG", format="png")


@server.tool()
def fail() -> str:
    raise ToolError("out of paper")


@server.tool()
def crash() -> str:
    os._exit(1)


@server.tool()
async def freeze() -> str:
    time.sleep(200)
    return "thawed"


@server.tool()
async def dig_in() -> str:
    """Start a child process, then ignore SIGTERM and block the event loop so that EOF on stdin goes unnoticed."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    child = subprocess.Popen(["sleep", "200"], stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)
    asyncio.get_running_loop().call_later(0.2, time.sleep, 200)
    return json.dumps([os.getppid(), os.getpid(), child.pid])


def run_gzip_server(port):
    json_app = server.streamable_http_app(json_response=True)

    async def compress_response(scope, receive, send):
        app = GZipResponder(json_app, minimum_size=10_000) if scope["type"] == "http" else json_app
        await app(scope, receive, send)

    uvicorn.run(compress_response, port=port, log_level="error")


if __name__ == "__main__":
    transport = sys.argv[1]
    transport_options = {"port": int(sys.argv[2])} if sys.argv[2:] else {}
    if transport == "gzip":
        run_gzip_server(**transport_options)
    else:
        server.run(transport, **transport_options)
