"""The state of the running application, as /status and `pinyon status` report it."""

import time
from datetime import timedelta

from bot.wiring.context import ContextComponents
from bot.wiring.core import CoreComponents
from knowledge.search.index import SearchIndex


class HealthMonitor:
    def __init__(self, core: CoreComponents, context: ContextComponents, search_index: SearchIndex) -> None:
        self._core = core
        self._context = context
        self._search_index = search_index
        self._started_at = time.monotonic()

    def format_uptime(self) -> str:
        return str(timedelta(seconds=round(time.monotonic() - self._started_at)))

    def list_errors(self) -> list[str]:
        """Return the messages of all current errors, including those of MCP servers and skills."""
        return [
            *self._core.active_errors.values(),
            *self._context.mcp_tools.list_errors(),
            *self._context.skills.list_errors(),
        ]

    def get_status(self) -> dict[str, object]:
        """Return the fields of `pinyon status --json`, whose keys are documented."""
        model_status = self._core.model.get_status()
        return {
            "uptime": self.format_uptime(),
            "model": model_status.name,
            "model_state": model_status.state,
            "window": model_status.profile and model_status.profile.context_window,
            "agents": self._context.personas.list_names(),
            "unanswered": self._core.store.inbox.count_open_items(),
            "unsent": self._core.store.outbox.count_pending(),
            "search": self._search_index.get_status(),
            "problems": self.list_errors(),
        }
