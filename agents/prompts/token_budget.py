"""The division of a context window into token budgets, and the tracking of its utilization."""

from dataclasses import dataclass

# The thresholds are values of `ContextTracker.pressure`.
WARNING_THRESHOLD = 0.8
COMPACTION_THRESHOLD = 0.9
FORCED_COMPACTION_THRESHOLD = 0.98  # The remainder is a margin for estimation error.
MAX_PRESSURE_AFTER_COMPACTION = 0.7
HISTORY_CUT_RATIO = 0.6  # Compaction removes this fraction of the history capacity at COMPACTION_THRESHOLD.


@dataclass(frozen=True)
class TokenBudget:
    """The token limit of each part of a prompt, as a function of the context window."""

    context_window: int

    @property
    def system_tokens(self) -> int:
        return self.context_window // 4

    @property
    def retrieval_tokens(self) -> int:
        return min(2000, self.context_window // 10)

    @property
    def response_tokens(self) -> int:
        return min(4096, self.context_window * 15 // 100)

    @property
    def thinking_tokens(self) -> int:
        return min(4096, self.context_window * 8 // 100)

    @property
    def pinned_tokens(self) -> int:
        return min(4000, self.context_window // 25)

    @property
    def profile_tokens(self) -> int:
        return min(4000, self.context_window // 25)

    @property
    def recent_conversation_tokens(self) -> int:
        return min(400, self.context_window // 40)

    @property
    def skill_tokens(self) -> int:
        return min(2000, self.context_window // 25)

    @property
    def message_tokens(self) -> int:
        """The limit for one message. The truncated remainder is still searchable."""
        return self.context_window // 4

    @property
    def file_tokens(self) -> int:
        """The limit for all files of one message that are injected in full."""
        return self.context_window // 3

    @property
    def tool_result_tokens(self) -> int:
        return min(4000, self.context_window // 10)


@dataclass(frozen=True)
class ContextTracker:
    """The token usage of a conversation.

    Retrieval and the response count at their reserved sizes, so pressure never falls between compactions.
    """

    token_budget: TokenBudget
    system_tokens: int
    history_tokens: int

    @property
    def used_tokens(self) -> int:
        return (
            self.system_tokens
            + self.token_budget.retrieval_tokens
            + self.history_tokens
            + self.token_budget.response_tokens
        )

    @property
    def pressure(self) -> float:
        """The fraction of the context window that is used or reserved."""
        return self.used_tokens / self.token_budget.context_window

    @property
    def history_utilization(self) -> float:
        """The figure that users see: 0 for a new conversation, and 1 when compaction is due."""
        return min(1, self.history_tokens / max(1, self.get_history_capacity(COMPACTION_THRESHOLD)))

    def get_history_capacity(self, pressure: float) -> float:
        """Return the number of history tokens at which the conversation reaches `pressure`."""
        return pressure * self.token_budget.context_window - (self.used_tokens - self.history_tokens)
