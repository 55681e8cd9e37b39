"""Enforcement of the persona key `users` for the agent itself."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from agents.personas import PersonaRegistry
from runtime.errors import ActionableError, UserError


@dataclass(frozen=True)
class AgentAccess:
    """Decides which agents one authorized user may use on a channel."""

    personas: PersonaRegistry
    list_channel_agents: Callable[[], list[str]]
    user_id: int
    is_owner: bool

    def is_allowed(self, agent: str) -> bool:
        """Return whether the user may use `agent`. Raise ActionableError if that depends on an invalid persona."""
        return self.is_owner or self.personas.get(agent).allows_user(self.user_id, is_owner=False)

    def is_denied(self, agent: str) -> bool:
        """Return whether `agent` has a valid persona that excludes the user."""
        try:
            return not self.is_allowed(agent)
        except ActionableError:
            return False

    def list_allowed_agents(self) -> list[str]:
        """Return the channel's agents without those that exclude the user."""
        return [agent for agent in self.list_channel_agents() if not self.is_denied(agent)]

    def require_allowed(self, agent: str) -> None:
        """Raise ActionableError unless the user may use `agent`."""
        if not self.is_allowed(agent):
            raise UserError(self.format_denial([agent]))

    def format_denial(self, agents: Sequence[str]) -> str:
        """Return a message that says why the user cannot use `agents`, and which others are available."""
        message = f"The owner has limited who may use {' and '.join(agents)}, and you are not on that list."
        if allowed_agents := self.list_allowed_agents():
            return f"{message} You can talk to {', '.join(allowed_agents)}: /agent switches."
        return message
