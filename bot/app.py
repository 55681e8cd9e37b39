"""The application: its component groups, and the services that run while it hosts a home directory."""

import asyncio
import time
from collections.abc import Callable

from agents.dispatch.dispatcher import Dispatcher
from agents.web.fetcher import Network
from bot.commands.deps import CommandDeps
from bot.commands.registry import CommandRunner
from bot.health import HealthMonitor
from bot.settings import Settings
from bot.wiring.agents import build_agent_components, register_builtin_tools
from bot.wiring.background import build_background_components
from bot.wiring.context import build_context_components
from bot.wiring.core import build_core_components
from bot.wiring.dispatch import build_dispatcher
from bot.wiring.knowledge import build_knowledge_components
from bot.wiring.memory import build_memory_components
from engine.model import Model, ModelError
from memory.home import Home
from memory.store import Store
from runtime.services import Service, run_services

WARMUP_CONVERSATION_COUNT = 3


class App:
    """All components of a running Pinyon except the channels, which connect to its dispatcher."""

    def __init__(
        self,
        settings: Settings,
        *,
        model: Model | None = None,
        network: Network | None = None,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self.core = build_core_components(settings, model, clock)
        self.knowledge = build_knowledge_components(self.core)
        self.memory = build_memory_components(self.core, self.knowledge)
        self.context = build_context_components(self.core, self.memory)
        self.background = build_background_components(
            self.core,
            self.knowledge,
            self.memory,
            self.context,
            pause_tenant=lambda tenant, item_id: self.dispatcher.pause_tenant(tenant, item_id),
        )
        self.agents = build_agent_components(
            self.core, self.knowledge, self.memory, self.context, self.background, network=network or Network()
        )
        register_builtin_tools(self.core, self.knowledge, self.context, self.background, self.agents)
        self.health = HealthMonitor(self.core, self.context, self.knowledge.search_index)
        command_deps = CommandDeps(
            core=self.core,
            knowledge=self.knowledge,
            memory=self.memory,
            context=self.context,
            background=self.background,
            agents=self.agents,
            health=self.health,
            get_dispatcher=lambda: self.dispatcher,
        )
        self.dispatcher: Dispatcher = build_dispatcher(
            self.core,
            self.knowledge,
            self.memory,
            self.context,
            self.background,
            self.agents,
            commands=CommandRunner(command_deps),
        )
        self._model_requested = asyncio.Event()

    @property
    def settings(self) -> Settings:
        return self.core.settings

    @property
    def home(self) -> Home:
        return self.core.home

    @property
    def store(self) -> Store:
        return self.core.store

    @property
    def model(self) -> Model:
        return self.core.model

    def request_model_load(self) -> None:
        """Let `run` load the model. A host that never calls this does not load it."""
        self._model_requested.set()

    async def run(self, *host_services: Service) -> None:
        """Run `host_services` and the application's own services, which shut down in the order listed."""
        await run_services(
            [
                *host_services,
                Service(close=self.dispatcher.close),
                Service(run=self._load_model_and_run_scheduler, close=self.background.scheduler.close),
                Service(run=self.background.erasure_service.run),
                Service(run=self.knowledge.search_index.run),
                Service(run=self.knowledge.document_store.run),
                Service(run=self.memory.recall.run),
                Service(run=self.agents.schedules.run),
                Service(run=self.context.mcp_tools.run),
                Service(close=self.model.close),
                Service(close=self.knowledge.speech_transcriber.close),
                Service(close=self.knowledge.table_queries.close),
                Service(close=self.agents.web_client.close),
                Service(close=self.background.crash_marker.close),
                Service(close=self.store.close),
            ]
        )

    async def _load_model_and_run_scheduler(self) -> None:
        await self._model_requested.wait()
        try:
            await asyncio.gather(self.model.wait_until_ready(), self.memory.recall.preload_resources())
        except ModelError as error:
            self.core.active_errors["model"] = str(error)
            return
        for conversation in self.store.conversations.list_recent(WARMUP_CONVERSATION_COUNT):
            if self.memory.users.is_authorized(self.store.chats.get(conversation.chat_id)):
                self.background.scheduler.restart_task(conversation.id)
        await self.background.scheduler.run()
