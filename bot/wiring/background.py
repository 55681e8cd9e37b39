"""The components that work while no user waits: extraction, summaries, image captions and erasure."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial

from agents.background.erasure_service import ErasureService
from agents.background.purge_service import PurgeService
from agents.background.scheduler import BackgroundScheduler
from agents.context.background_client import BackgroundModelClient
from agents.crash_marker import CrashMarker
from agents.extraction.backlog import ExtractionBacklog
from agents.extraction.fact_extractor import FactExtractor
from agents.extraction.remember_tool import RememberTool
from agents.extraction.service import ExtractionService
from agents.extraction.summarizer import Summarizer
from agents.vision.backlog import ImageBacklog
from agents.vision.image_captioner import ImageCaptioner
from agents.vision.image_transcriber import ImageTranscriber
from agents.vision.scan_transcriber import ScanTranscriber
from bot.channels.telegram.notifications import notify_owner
from bot.wiring.context import ContextComponents
from bot.wiring.core import CoreComponents
from bot.wiring.knowledge import KnowledgeComponents
from bot.wiring.memory import MemoryComponents

PURGE_ALERT_COOLDOWN_SECONDS = 24 * 3600


@dataclass(frozen=True, kw_only=True)
class BackgroundComponents:
    crash_marker: CrashMarker
    scheduler: BackgroundScheduler
    remember_tool: RememberTool
    scan_transcriber: ScanTranscriber
    purge_service: PurgeService
    erasure_service: ErasureService


def build_background_components(
    core: CoreComponents,
    knowledge: KnowledgeComponents,
    memory: MemoryComponents,
    context: ContextComponents,
    *,
    pause_tenant: Callable[[str, int], AbstractContextManager[None]],
) -> BackgroundComponents:
    """Build the components. `pause_tenant` suspends a tenant's inbox items, except the given one, during an erasure."""
    store = core.store
    crash_marker = CrashMarker(core.home.crash_marker_path, store)
    background_client = BackgroundModelClient(model=core.model, crash_marker=crash_marker)
    remember_tool = RememberTool(store=store, profiles=memory.profiles, get_timezone=core.get_timezone)
    extraction_service = _build_extraction_service(core, memory, context, background_client, remember_tool)
    image_backlog = _build_image_backlog(core, knowledge, memory, context, background_client)
    scheduler = BackgroundScheduler(
        store=store,
        context_factory=context.context_factory,
        system_prompts=context.system_prompts,
        compactor=context.compactor,
        threads=context.threads,
        checkpoints=memory.checkpoints,
        background_client=background_client,
        summarizer=extraction_service.summarizer,
        extraction_service=extraction_service,
        extraction_backlog=ExtractionBacklog(store=store, extraction_service=extraction_service),
        image_backlog=image_backlog,
        image_selector=context.image_selector,
    )
    purge_service = PurgeService(
        store=store,
        home=core.home,
        search_index=knowledge.search_index,
        erasures=memory.erasures,
        report_error=partial(_report_purge_error, core),
    )
    erasure_service = ErasureService(
        store=store,
        home=core.home,
        model=core.model,
        document_store=knowledge.document_store,
        table_queries=knowledge.table_queries,
        recall=memory.recall,
        summaries=memory.summaries,
        profiles=memory.profiles,
        transcripts=context.transcripts,
        system_prompts=context.system_prompts,
        background_scheduler=scheduler,
        image_captioner=image_backlog.image_captioner,
        erasures=memory.erasures,
        purge_service=purge_service,
        notify_owner=partial(notify_owner, store, core.settings, "erasure", cooldown_seconds=0),
        pause_tenant=pause_tenant,
    )
    return BackgroundComponents(
        crash_marker=crash_marker,
        scheduler=scheduler,
        remember_tool=remember_tool,
        scan_transcriber=image_backlog.scan_transcriber,
        purge_service=purge_service,
        erasure_service=erasure_service,
    )


def _build_extraction_service(
    core: CoreComponents,
    memory: MemoryComponents,
    context: ContextComponents,
    background_client: BackgroundModelClient,
    remember_tool: RememberTool,
) -> ExtractionService:
    fact_extractor = FactExtractor(
        context_factory=context.context_factory,
        system_prompts=context.system_prompts,
        background_client=background_client,
        remember_tool=remember_tool,
        get_timezone=core.get_timezone,
    )
    return ExtractionService(
        store=core.store,
        users=memory.users,
        personas=context.personas,
        profiles=memory.profiles,
        fact_extractor=fact_extractor,
        summarizer=Summarizer(background_client=background_client, summaries=memory.summaries),
        is_enabled=core.settings.is_extraction_enabled,
    )


def _build_image_backlog(
    core: CoreComponents,
    knowledge: KnowledgeComponents,
    memory: MemoryComponents,
    context: ContextComponents,
    background_client: BackgroundModelClient,
) -> ImageBacklog:
    is_enabled = core.settings.is_extraction_enabled
    image_transcriber = ImageTranscriber(
        home=core.home,
        document_store=knowledge.document_store,
        context_factory=context.context_factory,
        background_client=background_client,
    )
    return ImageBacklog(
        store=core.store,
        image_captioner=ImageCaptioner(
            store=core.store,
            home=core.home,
            users=memory.users,
            image_transcriber=image_transcriber,
            is_enabled=is_enabled,
        ),
        scan_transcriber=ScanTranscriber(
            home=core.home,
            document_store=knowledge.document_store,
            image_transcriber=image_transcriber,
            is_enabled=is_enabled,
        ),
        is_remote_model=bool(core.settings.model_url),
    )


def _report_purge_error(core: CoreComponents, error_message: str) -> None:
    """Record `error_message` and notify the owner. An empty message clears the error."""
    if error_message:
        core.active_errors["forget"] = error_message
        notify_owner(core.store, core.settings, "forget", error_message, cooldown_seconds=PURGE_ALERT_COOLDOWN_SECONDS)
    else:
        core.active_errors.pop("forget", None)
