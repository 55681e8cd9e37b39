"""The agent loop and the providers of its tools."""

from dataclasses import dataclass

from agents.bus import MessageBus
from agents.context.prompt_builder import PromptBuilder
from agents.context.retrieval import ContextRetriever
from agents.delegation_limits import DelegationLimits
from agents.dispatch.branches import BranchManager
from agents.files.catalog import FileCatalog
from agents.files.editor import FileEditor
from agents.files.map_reduce import MapReduceReader
from agents.files.sharing import FileSharing
from agents.files.trash import FileTrash
from agents.loop import AgentLoop
from agents.tools.approvals import ApprovalService
from agents.tools.files import FileTools
from agents.tools.memory import MemoryTools
from agents.tools.policy import ToolPolicy
from agents.tools.runner import ToolRunner
from agents.tools.schedules import ScheduleService
from agents.tools.tables import TableTools
from agents.tools.web import WebTools
from agents.web.client import WebClient
from agents.web.fetcher import Network
from bot.wiring.background import BackgroundComponents
from bot.wiring.context import ContextComponents
from bot.wiring.core import CoreComponents
from bot.wiring.knowledge import KnowledgeComponents
from bot.wiring.memory import MemoryComponents


@dataclass(frozen=True, kw_only=True)
class AgentComponents:
    agent_loop: AgentLoop
    approvals: ApprovalService
    message_bus: MessageBus
    schedules: ScheduleService
    branches: BranchManager
    file_catalog: FileCatalog
    file_editor: FileEditor
    file_trash: FileTrash
    file_sharing: FileSharing
    map_reduce_reader: MapReduceReader
    memory_tools: MemoryTools
    file_tools: FileTools
    web_client: WebClient


def build_agent_components(
    core: CoreComponents,
    knowledge: KnowledgeComponents,
    memory: MemoryComponents,
    context: ContextComponents,
    background: BackgroundComponents,
    *,
    network: Network,
) -> AgentComponents:
    """Build the components, and send the edit notices that a crash left unsent."""
    store = core.store
    approvals = ApprovalService(store)
    delegation_limits = DelegationLimits(store.chains)
    context_retriever = ContextRetriever(
        recall=memory.recall,
        descriptions=store.descriptions,
        document_store=knowledge.document_store,
        home=core.home,
        get_timezone=core.get_timezone,
    )
    prompt_builder = PromptBuilder(
        model=core.model,
        window_limits=context.window_limits,
        compactor=context.compactor,
        context_retriever=context_retriever,
        transcripts=context.transcripts,
        image_selector=context.image_selector,
        timezone=core.settings.timezone,
    )
    tool_policy = ToolPolicy(
        store=store,
        users=memory.users,
        personas=context.personas,
        get_rarities=knowledge.search_index.get_word_rarities,
    )
    agent_loop = AgentLoop(
        store=store,
        model=core.model,
        context_factory=context.context_factory,
        system_prompts=context.system_prompts,
        prompt_builder=prompt_builder,
        tool_runner=ToolRunner(store=store, policy=tool_policy, approvals=approvals),
        delegation_limits=delegation_limits,
        crash_marker=background.crash_marker,
    )
    file_catalog = FileCatalog(
        store=store,
        home=core.home,
        document_store=knowledge.document_store,
        shared_directory_providers=[context.skills.list_directories],
    )
    file_editor = FileEditor(
        store=store,
        file_catalog=file_catalog,
        wiki=memory.wiki,
        personas=context.personas,
        window_limits=context.window_limits,
    )
    file_editor.notify_pending_edits()
    map_reduce_reader = MapReduceReader(
        store=store,
        model=core.model,
        personas=context.personas,
        window_limits=context.window_limits,
        file_catalog=file_catalog,
        delegation_limits=delegation_limits,
        crash_marker=background.crash_marker,
    )
    return AgentComponents(
        agent_loop=agent_loop,
        approvals=approvals,
        message_bus=MessageBus(
            store=store,
            users=memory.users,
            personas=context.personas,
            context_factory=context.context_factory,
            agent_loop=agent_loop,
            delegation_limits=delegation_limits,
        ),
        schedules=ScheduleService(store, memory.users, core.settings.timezone),
        branches=BranchManager(
            store=store,
            checkpoints=memory.checkpoints,
            summaries=memory.summaries,
            personas=context.personas,
            transcripts=context.transcripts,
            background_scheduler=background.scheduler,
        ),
        file_catalog=file_catalog,
        file_editor=file_editor,
        file_sharing=FileSharing(store=store, home=core.home, file_catalog=file_catalog),
        file_trash=FileTrash(store=store, home=core.home, file_catalog=file_catalog),
        map_reduce_reader=map_reduce_reader,
        memory_tools=MemoryTools(
            file_editor=file_editor,
            store=store,
            home=core.home,
            recall=memory.recall,
            document_store=knowledge.document_store,
            context_retriever=context_retriever,
            system_prompts=context.system_prompts,
        ),
        file_tools=FileTools(
            store=store,
            context_factory=context.context_factory,
            file_catalog=file_catalog,
            table_queries=knowledge.table_queries,
            file_editor=file_editor,
            map_reduce_reader=map_reduce_reader,
            scan_transcriber=background.scan_transcriber,
            get_timezone=core.get_timezone,
        ),
        web_client=WebClient(network, core.settings.web_local, core.settings.search_url),
    )


def register_builtin_tools(
    core: CoreComponents,
    knowledge: KnowledgeComponents,
    context: ContextComponents,
    background: BackgroundComponents,
    agents: AgentComponents,
) -> None:
    """Register every provider of builtin tools. A change of their order invalidates all prompt caches."""
    web_tools = WebTools(
        store=core.store,
        context_factory=context.context_factory,
        file_catalog=agents.file_catalog,
        web_client=agents.web_client,
        get_timezone=core.get_timezone,
    )
    providers = [
        background.remember_tool,
        agents.file_tools,
        agents.memory_tools,
        agents.message_bus,
        agents.schedules,
        TableTools(file_catalog=agents.file_catalog, table_queries=knowledge.table_queries),
        web_tools,
    ]
    context.tool_registry.register_providers(providers, disabled_providers=[] if core.settings.web else [web_tools])
