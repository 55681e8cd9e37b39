"""The input prompt of an interactive terminal, with line editing, history and pastes of any length."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import TextIO, cast

from prompt_toolkit import PromptSession
from prompt_toolkit.history import InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.patch_stdout import StdoutProxy
from wcwidth import wrap

INPUT_PROMPT = "> "


class LineEditor:
    """Reads input lines. History is held only in memory and supplied by the host, so that /forget also erases it."""

    def __init__(self, on_interrupt: Callable[[], None]) -> None:
        self._live_text = ""
        key_bindings = KeyBindings()

        @key_bindings.add("c-c")
        def clear_or_interrupt(event: KeyPressEvent) -> None:
            if event.current_buffer.text:
                event.current_buffer.reset()
            else:
                on_interrupt()

        @key_bindings.add("escape", "enter")
        def insert_newline(event: KeyPressEvent) -> None:
            event.current_buffer.newline(copy_margin=False)

        self._session = PromptSession[str](self._render_prompt, key_bindings=key_bindings)

    async def read_line(self) -> str | None:
        """Return the next input without surrounding whitespace, or None after Ctrl-D."""
        try:
            line = await self._session.prompt_async(handle_sigint=False, set_exception_handler=False)
        except EOFError:
            return None
        return line.strip()

    def set_history(self, lines: list[str]) -> None:
        """Replace the history with `lines`, oldest first. Clear the input if it was recalled from the old history."""
        buffer = self._session.default_buffer
        is_input_from_history = buffer.text in buffer.history.get_strings()
        history = InMemoryHistory(lines)
        self._session.history = history
        buffer.history = history
        buffer.reset(None if is_input_from_history else buffer.document)
        self._session.app.invalidate()

    def set_live_text(self, text: str) -> None:
        """Show `text` above the prompt until the next call replaces it."""
        self._live_text = text
        self._session.app.invalidate()

    @contextmanager
    def redirect_output(self) -> Iterator[None]:
        """Print standard output and standard error above the prompt, so that they do not overwrite it."""
        with StdoutProxy(sleep_between_writes=0.01) as proxy:
            stream = cast(TextIO, proxy)
            with redirect_stdout(stream), redirect_stderr(stream):
                yield

    def _render_prompt(self) -> str:
        """Return the input prompt, preceded by as much of the end of the live text as fits in half the screen."""
        column_count, row_count = shutil.get_terminal_size()
        live_lines = [] if self._session.app.is_done else wrap(self._live_text, max(1, column_count - 1))
        return "\n".join([*live_lines[-row_count // 2 :], INPUT_PROMPT])
