"""Prints the output of a terminal chat. Only replies go to standard output, so that another program can parse it."""

import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

CONTROL_CHARACTER_PATTERN = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def strip_control_characters(text: str) -> str:
    """Remove all control characters but tab and newline, so that untrusted text cannot send escape sequences."""
    return CONTROL_CHARACTER_PATTERN.sub("", text)


class TerminalRenderer:
    """Prints complete lines only.

    In an interactive terminal, `set_live_text` receives the status or the incomplete last line of a streaming reply.
    It is None if input or output is redirected.
    """

    def __init__(self, set_live_text: Callable[[str], None] | None) -> None:
        self._set_live_text = set_live_text
        self._printed_prefix = ""  # The lines of the current reply that have already been printed.
        self._last_status = ""

    def print_hint(self, text: str) -> None:
        """Print `text` to standard error, but only in an interactive terminal."""
        if self._set_live_text:
            print(text, file=sys.stderr)

    def render_activity(self, partial_text: str, status: str, *, is_idle: bool) -> None:
        if not self._set_live_text:
            # The text after a colon is a progress count, whose every step would otherwise print a line.
            if status and status.partition(":")[0] != self._last_status.partition(":")[0]:
                print(strip_control_characters(status), file=sys.stderr)
            self._last_status = status
        elif partial_text:
            complete_lines, newline, incomplete_line = strip_control_characters(partial_text).rpartition("\n")
            self._print_new_lines(complete_lines + newline)
            self._set_live_text(incomplete_line)
        elif is_idle:
            self._printed_prefix = ""
            self._set_live_text("")
        else:
            self._set_live_text(strip_control_characters(status or "Working…"))

    def print_message(self, text: str, buttons: Sequence[Sequence[str]], filename: str, file_path: str = "") -> None:
        """Print a complete message, with each button as a command to type. With a `filename`, save it as a file."""
        if self._set_live_text:
            self._set_live_text("")
        annotated_text, remaining_buttons = _inline_numbered_buttons(text, buttons)
        output = _save_file(text, filename, file_path) if filename else annotated_text
        self._print_new_lines(strip_control_characters(output) + "\n")
        self._printed_prefix = ""
        for label, command in remaining_buttons:
            print(strip_control_characters(f"  {label}: type {command}"), flush=True)

    def _print_new_lines(self, text: str) -> None:
        """Print the part of `text` that follows the printed prefix, or all of it if the reply has restarted."""
        print(text.removeprefix(self._printed_prefix), end="", flush=True)
        self._printed_prefix = text


def _inline_numbered_buttons(text: str, buttons: Sequence[Sequence[str]]) -> tuple[str, list[tuple[str, str]]]:
    """Append a button's command to the numbered line that its label repeats. Return the text and the other buttons."""
    lines = text.split("\n")
    remaining_buttons = []
    for label, command in buttons:
        matching_indexes = [index for index, line in enumerate(lines) if line.startswith(label)]
        if label[:1].isdigit() and matching_indexes:
            lines[matching_indexes[0]] += f": type {command}"
        else:
            remaining_buttons.append((label, command))
    return "\n".join(lines), remaining_buttons


def _save_file(text: str, filename: str, source_path: str) -> str:
    """Save a copy of `source_path`, or `text` if that is empty, in the working directory. Return the text to print."""
    from knowledge.documents.filesystem import allocate_unique_path

    if source_path and not Path(source_path).exists():
        return text
    try:
        target_path = allocate_unique_path(Path.cwd(), filename)
        target_path.write_bytes(Path(source_path).read_bytes() if source_path else text.encode())
    except OSError as error:
        return f"{filename} cannot be saved in this directory ({error.strerror}), so here it is:\n{source_path or text}"
    return f"Saved as {target_path}"
