"""Usage limits that are shared by a chain: all the delegation between agents that one message causes."""

from agents.tool import RunContext
from engine.model import TokenUsage
from memory.repositories.chains import ChainRepository, ChainUsage
from runtime.errors import ToolError

MAX_HOP_COUNT = 6
MAX_CHAIN_TOKENS = 100_000  # Uncached prompt tokens and output tokens count.
MAX_CHAIN_SECONDS = 900  # Only model time counts, so waiting for an approval does not.
LIMIT_EXCEEDED_MESSAGE = "This chain of agents has used up its budget: answer with what you have."


class DelegationLimits:
    def __init__(self, chains: ChainRepository) -> None:
        self._chains = chains

    def record_hop(self, run_context: RunContext) -> None:
        """Count one delegation. Raise ToolError if the chain has reached any of its limits."""
        chain_usage = self._chains.get_usage(run_context.chain_id)
        if chain_usage.hop_count >= MAX_HOP_COUNT or _is_budget_exhausted(chain_usage):
            raise ToolError(LIMIT_EXCEEDED_MESSAGE)
        self._chains.add_usage(run_context.chain_id, ChainUsage(hop_count=1))

    def record_usage(self, run_context: RunContext, usage: TokenUsage, elapsed_seconds: float) -> None:
        """Add one model request to the chain's usage, if it belongs to a delegated turn."""
        if run_context.callers:
            token_count = usage.prompt_tokens - usage.cached_tokens + usage.output_tokens
            chain_usage = ChainUsage(token_count=token_count, elapsed_seconds=elapsed_seconds)
            self._chains.add_usage(run_context.chain_id, chain_usage)

    def check_limits(self, run_context: RunContext) -> None:
        """Raise ToolError if a delegated turn is over budget. The agent that the user addressed can always answer."""
        if run_context.callers and _is_budget_exhausted(self._chains.get_usage(run_context.chain_id)):
            raise ToolError(LIMIT_EXCEEDED_MESSAGE)


def _is_budget_exhausted(chain_usage: ChainUsage) -> bool:
    return chain_usage.token_count >= MAX_CHAIN_TOKENS or chain_usage.elapsed_seconds >= MAX_CHAIN_SECONDS
