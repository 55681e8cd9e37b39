"""The components that take an inbox item to its reply."""

from agents.dispatch.attachments import AttachmentReceiver
from agents.dispatch.coalescer import MessageCoalescer
from agents.dispatch.dispatcher import CommandExecutor, Dispatcher
from agents.dispatch.ingestor import MessageIngestor
from agents.dispatch.processor import ItemProcessor
from agents.dispatch.references import ReferenceResolver
from agents.files.injection import FileInjector
from bot.wiring.agents import AgentComponents
from bot.wiring.background import BackgroundComponents
from bot.wiring.context import ContextComponents
from bot.wiring.core import CoreComponents
from bot.wiring.knowledge import KnowledgeComponents
from bot.wiring.memory import MemoryComponents


def build_dispatcher(
    core: CoreComponents,
    knowledge: KnowledgeComponents,
    memory: MemoryComponents,
    context: ContextComponents,
    background: BackgroundComponents,
    agents: AgentComponents,
    *,
    commands: CommandExecutor,
) -> Dispatcher:
    store = core.store
    attachment_receiver = AttachmentReceiver(
        home=core.home,
        model=core.model,
        document_store=knowledge.document_store,
        file_catalog=agents.file_catalog,
        transcriber=knowledge.speech_transcriber,
    )
    coalescer = MessageCoalescer(
        store=store,
        users=memory.users,
        personas=context.personas,
        window_limits=context.window_limits,
    )
    ingestor = MessageIngestor(
        store=store,
        background_scheduler=background.scheduler,
        users=memory.users,
        personas=context.personas,
        coalescer=coalescer,
        attachment_receiver=attachment_receiver,
        reference_resolver=ReferenceResolver(
            store=store, file_catalog=agents.file_catalog, attachment_receiver=attachment_receiver
        ),
        file_injector=FileInjector(
            file_catalog=agents.file_catalog,
            table_queries=knowledge.table_queries,
            scan_transcriber=background.scan_transcriber,
            context_factory=context.context_factory,
            system_prompts=context.system_prompts,
        ),
    )
    processor = ItemProcessor(
        store=store,
        users=memory.users,
        personas=context.personas,
        ingestor=ingestor,
        agent_loop=agents.agent_loop,
        message_bus=agents.message_bus,
        map_reduce_reader=agents.map_reduce_reader,
        file_editor=agents.file_editor,
        background_scheduler=background.scheduler,
        approvals=agents.approvals,
        search_index=knowledge.search_index,
    )
    return Dispatcher(
        store=store, processor=processor, coalescer=coalescer, commands=commands, transcripts=context.transcripts
    )
