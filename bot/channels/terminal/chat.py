"""The client side of a terminal chat. It reconnects if the host restarts, without losing or duplicating input."""

import asyncio
import secrets
import signal
import sys
from contextlib import closing, nullcontext
from typing import Any

from bot.channels.terminal.renderer import TerminalRenderer
from bot.channels.terminal.stdin_reader import start_stdin_reader
from bot.control.client import ControlClient
from bot.control.protocol import ControlConnection
from runtime.tasks import run_until_first_completed


class TerminalChat:
    def __init__(self, client: ControlClient, agent: str | None) -> None:
        self._client = client
        self._agent = agent
        self._is_interactive = sys.stdin.isatty()
        self._editor = None
        if self._is_interactive and sys.stdout.isatty():
            from bot.channels.terminal.line_editor import LineEditor

            self._editor = LineEditor(self._handle_interrupt)
        self._renderer = TerminalRenderer(self._editor.set_live_text if self._editor else None)
        self._connection: ControlConnection | None = None
        self._address = 0
        # Unanswered lines are resent after a reconnection. The host deduplicates them by their idempotency keys.
        self._pending_lines_by_key: dict[str, str] = {}
        self._is_stop_requested = False
        self._host_idle = asyncio.Event()
        self._session_started = asyncio.Event()
        self._exit_requested = asyncio.Event()

    async def run(self) -> None:
        """Run the chat until the input ends or the user exits."""
        if self._is_interactive:
            asyncio.get_running_loop().add_signal_handler(signal.SIGINT, self._handle_interrupt)
        with self._editor.redirect_output() if self._editor else nullcontext():
            await run_until_first_completed(self._forward_input(), self._receive_events(), self._exit_requested.wait())

    async def _forward_input(self) -> None:
        """Send each input line to the host, and return once the last one has been answered.

        A piped line waits for the reply to the previous line. A typed line does not, so that /stop can be sent.
        """
        await self._session_started.wait()
        read_line = self._editor.read_line if self._editor else start_stdin_reader().get
        while (line := await read_line()) not in (None, "/quit", "/exit"):
            if line:
                self._send_line(line)
            if not self._is_interactive:
                await self._host_idle.wait()
        await self._host_idle.wait()

    def _send_line(self, line: str) -> None:
        key = secrets.token_hex(8)
        self._pending_lines_by_key[key] = line
        self._host_idle.clear()
        if self._connection:
            self._connection.send_event(say=line, key=key)

    def _handle_interrupt(self) -> None:
        """Handle Ctrl-C: stop the running turn, or exit if there is none or a stop was already requested."""
        if self._host_idle.is_set() or self._is_stop_requested or not self._session_started.is_set():
            self._exit_requested.set()
        else:
            self._is_stop_requested = True
            self._send_line("/stop")

    async def _receive_events(self) -> None:
        """Handle the host's events, and reconnect whenever the connection closes."""
        while True:
            self._connection = await self._client.open_connection("terminal", agent=self._agent, address=self._address)
            with closing(self._connection) as connection:
                for key, line in self._pending_lines_by_key.items():
                    connection.send_event(say=line, key=key)
                while event := await _try_receive_event(connection):
                    self._handle_event(event, connection)

    def _handle_event(self, event: dict[str, Any], connection: ControlConnection) -> None:
        if "message" in event:
            self._renderer.print_message(event["message"], event["buttons"], event["filename"], event.get("file", ""))
            connection.send_event(shown=True)
        elif "history" in event:
            if self._editor:
                self._editor.set_history(event["history"])
        elif "address" in event:
            self._address = event["address"]
            if not self._session_started.is_set():
                self._renderer.print_hint(
                    f"You are talking to {event['agent']}. /help lists commands, and Ctrl-D leaves."
                )
            self._session_started.set()
        elif self._are_all_lines_answered(event["idle"]):
            self._pending_lines_by_key.clear()
            self._is_stop_requested = False
            self._host_idle.set()
            self._renderer.render_activity("", "", is_idle=True)
        else:
            self._host_idle.clear()
            self._renderer.render_activity(event["draft"], event["status"], is_idle=False)

    def _are_all_lines_answered(self, last_received_key: str | None) -> bool:
        """Return whether the host is idle and no line is still in transit.

        An idle host reports the key of the last line that it received, and a busy host reports None.
        """
        if last_received_key is None:
            return False
        return not self._pending_lines_by_key or last_received_key == list(self._pending_lines_by_key)[-1]


async def _try_receive_event(connection: ControlConnection) -> dict[str, Any] | None:
    """Return the next event, or None if the connection was closed or lost."""
    try:
        return await connection.receive_event()
    except ConnectionError:
        return None
