"""The components that assemble what the model reads."""

from dataclasses import dataclass

from agents.context.compaction import Compactor
from agents.context.context import ContextFactory
from agents.context.system_prompt import SystemPromptManager
from agents.context.threads import ThreadManager
from agents.context.tool_registry import ToolRegistry
from agents.context.transcript import TranscriptCache
from agents.context.window_limits import ContextWindowLimits
from agents.mcp.tools import McpTools
from agents.personas import PersonaRegistry
from agents.prompts.image_selection import ImageSelector
from agents.skills import SkillRegistry
from bot.wiring.core import CoreComponents
from bot.wiring.memory import MemoryComponents


@dataclass(frozen=True, kw_only=True)
class ContextComponents:
    personas: PersonaRegistry
    skills: SkillRegistry
    mcp_tools: McpTools
    tool_registry: ToolRegistry
    window_limits: ContextWindowLimits
    image_selector: ImageSelector
    transcripts: TranscriptCache
    context_factory: ContextFactory
    system_prompts: SystemPromptManager
    threads: ThreadManager
    compactor: Compactor


def build_context_components(core: CoreComponents, memory: MemoryComponents) -> ContextComponents:
    """Build the components, and install the starter personas in a new home directory."""
    store = core.store
    personas = PersonaRegistry(core.home)
    personas.install_starters()
    skills = SkillRegistry(core.home)
    mcp_tools = McpTools(core.home.mcp_config_path)
    tool_registry = ToolRegistry(mcp_tools)
    window_limits = ContextWindowLimits(store=store, model=core.model, max_context_window=core.settings.context_window)
    image_selector = ImageSelector(home=core.home, model=core.model)
    transcripts = TranscriptCache(store, core.settings.timezone, image_selector)
    context_factory = ContextFactory(
        store=store,
        model=core.model,
        personas=personas,
        tool_registry=tool_registry,
        window_limits=window_limits,
        transcripts=transcripts,
    )
    system_prompts = SystemPromptManager(
        skills=skills,
        store=store,
        personas=personas,
        context_factory=context_factory,
        wiki=memory.wiki,
        summaries=memory.summaries,
        profiles=memory.profiles,
        get_timezone=core.get_timezone,
    )
    return ContextComponents(
        personas=personas,
        skills=skills,
        mcp_tools=mcp_tools,
        tool_registry=tool_registry,
        window_limits=window_limits,
        image_selector=image_selector,
        transcripts=transcripts,
        context_factory=context_factory,
        system_prompts=system_prompts,
        threads=ThreadManager(store=store, context_factory=context_factory, system_prompts=system_prompts),
        compactor=Compactor(
            store=store, system_prompts=system_prompts, checkpoints=memory.checkpoints, summaries=memory.summaries
        ),
    )
