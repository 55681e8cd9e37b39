"""Override the SQLite behaviors that would silently give the model a wrong number."""

import fnmatch
import math
import re
import sqlite3
import statistics
import unicodedata
from collections.abc import Callable
from decimal import Decimal
from functools import lru_cache, partial
from typing import Any

from knowledge.tabular.cells import MAX_SIGNIFICANT_DIGITS

TOKEN_PATTERN = re.compile(r"""'[^']*'|`[^`]*`|\[[^\]]*\]|--[^\n]*|/\*.*?\*/|"([^"`]*)"|/""", re.DOTALL)
FLOAT_DIVISION = "*1.0/"
MATH_FUNCTIONS: dict[str, Callable[..., float]] = {  # Some SQLite builds lack these functions.
    **{name: getattr(math, name) for name in ("sqrt", "exp", "log10", "floor", "ceil", "pow")},
    "power": math.pow,
    "ln": math.log,
}
LIKE_TO_GLOB = {"%": "*", "_": "?", "*": "[*]", "?": "[?]", "[": "[[]"}


def rewrite_sql(sql: str) -> str:
    """Use float division, quote identifiers with backticks, and turn a bare expression into a SELECT statement.

    SQLite evaluates 7/2 as 3, and treats an unknown double-quoted identifier as a string, whose sum is 0. An unknown
    identifier in backticks is an error.
    """

    def rewrite_token(match: re.Match[str]) -> str:
        if match[0] == "/":
            return FLOAT_DIVISION
        identifier = match[1]
        return match[0] if identifier is None else f"`{identifier}`"

    is_statement = re.match(r"\s*(--|/\*|[a-z]+\s+[^-+/%\s(]|(select|with|values|vacuum)\b)", sql, re.IGNORECASE)
    statement = sql if is_statement else f"SELECT {sql}"
    return TOKEN_PATTERN.sub(rewrite_token, statement)


def register_functions(connection: sqlite3.Connection) -> None:
    aggregates = (
        ("sum", _SumAggregate),
        ("total", _SumAggregate),
        ("avg", _MeanAggregate),
        ("median", _MedianAggregate),
    )
    for name, aggregate in aggregates:
        connection.create_window_function(name, 1, aggregate)
    for name, function in MATH_FUNCTIONS.items():
        connection.create_function(name, -1, partial(_call_unless_null, function), deterministic=True)
    connection.create_function("like", 2, _evaluate_like, deterministic=True)


def _evaluate_like(pattern: Any, text: Any) -> bool | None:
    """Evaluate LIKE, ignoring case and accents. SQLite folds only ASCII, so its '%café%' does not match CAFÉ."""
    if pattern is None or text is None:
        return None
    return bool(_compile_like_pattern(str(pattern)).match(_fold_text(str(text))))


@lru_cache
def _compile_like_pattern(pattern: str) -> re.Pattern[str]:
    glob = "".join(LIKE_TO_GLOB.get(char, char) for char in _fold_text(pattern))
    return re.compile(fnmatch.translate(glob))


def _fold_text(text: str) -> str:
    """Return `text` in lowercase and without combining accents."""
    if text.isascii():
        return text.lower()
    decomposed_text = unicodedata.normalize("NFD", text.lower())
    return unicodedata.normalize("NFC", re.sub("[\u0300-\u036f]", "", decomposed_text))


def _call_unless_null(function: Callable[..., float], *arguments: Any) -> float | None:
    return None if None in arguments else function(*arguments)


class _SumAggregate:
    """A sum that is rounded once, to the precision of floats of its magnitude, so that decimal amounts add up exactly.

    It raises an error on text, which SQLite's own sum counts as 0. The method names are sqlite3's window protocol.
    """

    def __init__(self) -> None:
        self._sum = Decimal(0)
        self._absolute_sum = 0.0
        self._count = 0
        self._pending_values: list[Any] = []
        # `step` is called for every row, and a Python method would double the duration of a query.
        self.step = self._pending_values.append

    def inverse(self, value: Any) -> None:
        if value is not None:
            self._sum -= Decimal(float(value))
            self._count -= 1

    def value(self) -> Any:
        values = [float(value) for value in self._pending_values if value is not None]
        self._pending_values.clear()
        self._sum += Decimal(math.fsum(values))
        self._absolute_sum += sum(map(abs, values))
        self._count += len(values)
        decimal_digits = MAX_SIGNIFICANT_DIGITS - math.ceil(math.log10(self._absolute_sum or 1))
        return round(float(self._sum), decimal_digits) if self._count else None

    def finalize(self) -> Any:
        return self.value()


class _MeanAggregate(_SumAggregate):
    def value(self) -> Any:
        total = super().value()
        return None if total is None else total / self._count


class _MedianAggregate:
    def __init__(self) -> None:
        self._values: list[float] = []

    def step(self, value: Any) -> None:
        if value is not None:
            self._values.append(float(value))

    def inverse(self, value: Any) -> None:
        if value is not None:
            self._values.remove(float(value))

    def value(self) -> Any:
        return statistics.median(self._values) if self._values else None

    def finalize(self) -> Any:
        return self.value()
