"""An HTTP connection pool with one connection for each in-flight request.

httpx's own pool scans every connection on every request and assigns the same idle connection to all waiting requests.
With 200 concurrent chats, that overhead was more than half of the run time.
"""

from typing import Any

import httpx
from telegram.request import BaseRequest, HTTPXRequest

from runtime.proxies import is_proxy_allowed


class ConnectionPool(BaseRequest):
    def __init__(self, url: str, timeout_seconds: float) -> None:
        self._timeout_seconds = timeout_seconds
        self._httpx_options = {"verify": httpx.create_ssl_context(), "trust_env": is_proxy_allowed(url)}
        self._connections: list[HTTPXRequest] = []
        self._idle_connections: list[HTTPXRequest] = []

    @property
    def read_timeout(self) -> float:
        return self._timeout_seconds

    async def initialize(self) -> None:
        """Do nothing, because connections are created on demand."""

    async def shutdown(self) -> None:
        for connection in self._connections:
            await connection.shutdown()

    async def do_request(self, *args: Any, **kwargs: Any) -> tuple[int, bytes]:
        connection = self._idle_connections.pop() if self._idle_connections else self._create_connection()
        try:
            return await connection.do_request(*args, **kwargs)
        finally:
            self._idle_connections.append(connection)

    def _create_connection(self) -> HTTPXRequest:
        connection = HTTPXRequest(
            read_timeout=self._timeout_seconds,
            write_timeout=self._timeout_seconds,
            connect_timeout=self._timeout_seconds,
            httpx_kwargs=self._httpx_options,
        )
        self._connections.append(connection)
        return connection
