"""The configuration and the measurement type that Pinyon and the baselines share."""

from dataclasses import dataclass
from pathlib import Path
from statistics import median

from engine.model import ModelRequest


@dataclass(frozen=True, kw_only=True)
class BenchmarkConfig:
    model_directory: Path
    home_directory: Path
    history_tokens: int
    context_window: int
    cache_memory_bytes: int  # The prompt cache budget of the sharing suite.
    conversation_count: int  # The number of conversations that compete for that budget.
    repeat_count: int


@dataclass(frozen=True)
class TurnMeasurement:
    first_token_seconds: float
    prefilled_tokens: int
    cached_tokens: int
    request: ModelRequest
    recent_tokens: int = 0  # The tokens of this turn and of the previous exchange. It is set only for Pinyon's turns.


def list_turn_start_indexes(messages):
    """Return the index at which each turn starts. A turn can have several messages, such as a note and a question."""
    return [index + 1 for index, message in enumerate(messages) if message.role in ("system", "assistant")]


def get_median_seconds(turns):
    return median(turn.first_token_seconds for turn in turns)


def get_median_prefilled_tokens(turns):
    return median(turn.prefilled_tokens for turn in turns)
