"""The server of the control socket, which routes each request to its handler."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from contextlib import closing, suppress
from pathlib import Path

import structlog

from bot.control.protocol import STREAM_LIMIT_BYTES, VERSION_MISMATCH_MESSAGE, ControlConnection, resolve_socket_path
from engine.model import ModelError
from runtime.errors import ActionableError, ConfigurationError
from runtime.tasks import cancel_and_wait

# A handler receives the `ControlConnection`, and then the request's arguments as keyword arguments.
type RequestHandler = Callable[..., Awaitable[object]]


class ControlServer:
    def __init__(self, home: Path, handlers: Mapping[str, RequestHandler]) -> None:
        self._home = home
        self._handlers = handlers
        self._request_tasks: set[asyncio.Task[None]] = set()

    async def run(self) -> None:
        """Serve requests until cancelled, and then cancel the requests in progress."""
        with resolve_socket_path(self._home) as socket_path:
            server = await asyncio.start_unix_server(self._accept_connection, socket_path, limit=STREAM_LIMIT_BYTES)
            socket_path.chmod(0o600)
        try:
            await asyncio.Event().wait()
        finally:
            server.close()
            await cancel_and_wait(self._request_tasks)

    def _accept_connection(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        task = asyncio.create_task(self._serve_connection(ControlConnection(reader, writer)))
        self._request_tasks.add(task)
        task.add_done_callback(self._request_tasks.discard)
        task.add_done_callback(lambda _: writer.close())  # The task may be cancelled before it starts.

    async def _serve_connection(self, connection: ControlConnection) -> None:
        """Handle the connection's request, and send its result or its error as the last event."""
        with closing(connection), suppress(ConnectionError):
            try:
                result = await self._dispatch_request(connection)
                connection.send_event(result=result)
            except asyncio.CancelledError:
                connection.send_host_stopped()
                raise
            except (ActionableError, ModelError) as error:
                connection.send_error(str(error))
            except ConnectionError:
                raise
            except Exception as error:
                structlog.get_logger().exception("control_request_failed")
                connection.send_error(f"That failed ({type(error).__name__}): `pinyon service logs` shows where.")
            await connection.flush()

    async def _dispatch_request(self, connection: ControlConnection) -> object:
        request = await connection.receive_event()
        handler = self._handlers.get(request["op"])
        if handler is None:
            raise ConfigurationError(VERSION_MISMATCH_MESSAGE)
        return await handler(connection, **request["arguments"])
