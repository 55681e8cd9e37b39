"""The dependencies of chat commands."""

from collections.abc import Callable
from dataclasses import dataclass

from agents.dispatch.dispatcher import Dispatcher
from bot.health import HealthMonitor
from bot.wiring.agents import AgentComponents
from bot.wiring.background import BackgroundComponents
from bot.wiring.context import ContextComponents
from bot.wiring.core import CoreComponents
from bot.wiring.knowledge import KnowledgeComponents
from bot.wiring.memory import MemoryComponents
from memory.home import Home
from memory.store import Store


@dataclass(frozen=True, kw_only=True)
class CommandDeps:
    core: CoreComponents
    knowledge: KnowledgeComponents
    memory: MemoryComponents
    context: ContextComponents
    background: BackgroundComponents
    agents: AgentComponents
    health: HealthMonitor
    get_dispatcher: Callable[[], Dispatcher]  # The dispatcher runs the commands, so it is built after them.

    @property
    def store(self) -> Store:
        return self.core.store

    @property
    def home(self) -> Home:
        return self.core.home
