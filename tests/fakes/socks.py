"""A SOCKS5 proxy on loopback that connects only to loopback, and records the target ports."""

import asyncio
import os
from contextlib import asynccontextmanager, suppress
from types import SimpleNamespace

# These messages are defined in RFC 1928.
NO_AUTHENTICATION_REPLY = b"\x05\x00"
CONNECT_TO_LOOPBACK_PREFIX = b"\x05\x01\x00\x01\x7f\x00\x00\x01"  # A two-byte port follows.
CONNECT_SUCCEEDED_REPLY = b"\x05\x00\x00\x01" + bytes(6)


@asynccontextmanager
async def run_socks_proxy(monkeypatch):
    """Run the proxy as ALL_PROXY, and yield its state.

    The state's `ports` lists the target ports. While its `is_down` is true, the proxy closes each new connection.
    """
    proxy = SimpleNamespace(ports=[], is_down=False)
    connection_tasks = set()

    async def handle_connection(reader, writer):
        connection_tasks.add(asyncio.current_task())
        with suppress(OSError, EOFError, asyncio.CancelledError):
            _version, method_count = await reader.readexactly(2)
            await reader.readexactly(method_count)
            if not proxy.is_down:
                writer.write(NO_AUTHENTICATION_REPLY)
                request = await reader.readexactly(10)
                assert request[:8] == CONNECT_TO_LOOPBACK_PREFIX, f"expected a CONNECT to 127.0.0.1, got {request!r}"
                port = int.from_bytes(request[8:])
                proxy.ports.append(port)
                target_reader, target_writer = await asyncio.open_connection("127.0.0.1", port)
                writer.write(CONNECT_SUCCEEDED_REPLY)
                await asyncio.gather(_relay_stream(reader, target_writer), _relay_stream(target_reader, writer))
        writer.close()

    server = await asyncio.start_server(handle_connection, "127.0.0.1")
    for name in list(os.environ):
        if name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("ALL_PROXY", f"socks5://127.0.0.1:{server.sockets[0].getsockname()[1]}")
    try:
        yield proxy
    finally:
        server.close()
        for task in connection_tasks:
            task.cancel()
        await asyncio.gather(*connection_tasks)


def treat_loopback_as_remote(monkeypatch):
    """Make requests to loopback use the proxy, which they otherwise bypass."""
    monkeypatch.setattr("runtime.proxies._is_loopback", lambda url: False)


async def _relay_stream(reader, writer):
    try:
        while data := await reader.read(65536):
            writer.write(data)
    finally:
        writer.close()
