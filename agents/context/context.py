"""The model's view of a conversation: its system prompt, tools and history, and their token usage."""

from collections.abc import Callable
from dataclasses import dataclass

from agents.context.tool_registry import ToolRegistry
from agents.context.transcript import Transcript, TranscriptCache
from agents.context.window_limits import ContextWindowLimits
from agents.personas import Persona, PersonaRegistry
from agents.prompts.image_selection import split_image_message
from agents.prompts.system import (
    ABBREVIATED_THREAD_PROMPT,
    format_pinned_section,
    format_profile_section,
    format_recent_section,
    format_summary_section,
)
from agents.prompts.token_budget import ContextTracker, TokenBudget
from agents.prompts.tokens import (
    TokenEstimator,
    TokenFeatures,
    approximate_feature_tokens,
    extract_message_features,
    extract_text_features,
    sum_features,
)
from agents.tool import Tool
from engine.model import BackendUnavailable, Model, ModelMessage, ModelRequest, ToolSchema
from memory.repositories.conversations import ContextSegment, Conversation
from memory.store import Store

# These stored values state how a thread's prompt includes its main conversation.
SLIDING_WINDOW_STRATEGY = "sliding window"
SELECTION_STRATEGY = "smart selection"
SUMMARY_STRATEGY = "summary"


class ConversationContext:
    """A snapshot of a conversation for one turn or background job. Its persona is fixed for its lifetime."""

    def __init__(
        self,
        factory: ContextFactory,
        conversation: Conversation,
        persona: Persona,
        segment: ContextSegment,
        head_id: int,
    ) -> None:
        self._factory = factory
        self.conversation = conversation
        self.persona = persona
        self.transcript = self._get_transcript(segment, head_id)
        self.tools: tuple[Tool, ...] = factory.tool_registry.list_tools(persona, self.token_budget)

    def refresh_from_store(self) -> None:
        """Reload the conversation, with its current segment and any new messages."""
        conversations = self._factory.store.conversations
        previous_budget = self.token_budget
        self.conversation = conversations.get(self.conversation.id)
        segment = conversations.get_segment(self.conversation.segment_id)
        self.transcript = self._get_transcript(segment, self.conversation.head_id)
        if self.token_budget != previous_budget:
            self.tools = self._factory.tool_registry.list_tools(self.persona, self.token_budget)

    def with_segment(self, segment: ContextSegment, head_id: int | None = None) -> ConversationContext:
        """Return a context of the same conversation that uses `segment` and ends at `head_id`, by default the head."""
        if head_id is None:
            head_id = self.conversation.head_id
        return ConversationContext(self._factory, self.conversation, self.persona, segment, head_id)

    def release_caches(self) -> None:
        """Evict the transcript and the prompt cache of a segment that will not be used again."""
        self._factory.transcripts.evict_segment(self.segment.id)
        self._factory.model.release_cache(self.cache_key)

    @property
    def segment(self) -> ContextSegment:
        return self.transcript.segment

    @property
    def token_budget(self) -> TokenBudget:
        return self.transcript.token_budget

    @property
    def estimator(self) -> TokenEstimator:
        return self._factory.window_limits.estimator

    @property
    def cache_key(self) -> str:
        return f"c{self.conversation.id}:w{self.segment.id}"

    @property
    def tool_schemas(self) -> tuple[ToolSchema, ...]:
        return tuple(tool.schema for tool in self.tools)

    @property
    def omitted_tool_names(self) -> list[str]:
        return self._factory.tool_registry.list_omitted_tool_names(self.persona, self.token_budget)

    @property
    def system_prompt(self) -> ModelMessage:
        segment = self.segment
        sections = [segment.persona]
        if segment.profile:
            sections.append(format_profile_section(profile=segment.profile))
        if segment.pinned_notes:
            sections.append(format_pinned_section(pinned_notes=segment.pinned_notes))
        if segment.recent_conversations:
            sections.append(format_recent_section(recent_conversations=segment.recent_conversations))
        if segment.summary:
            sections.append(format_summary_section(summary=segment.summary))
        if segment.thread_strategy == SELECTION_STRATEGY:
            sections.append(ABBREVIATED_THREAD_PROMPT)
        return ModelMessage("system", "\n\n".join(filter(None, sections)))

    @property
    def system_features(self) -> TokenFeatures:
        return sum_features([extract_message_features(self.system_prompt), *(tool.features for tool in self.tools)])

    @property
    def tracker(self) -> ContextTracker:
        system_tokens = self.estimator.estimate_tokens(self.system_features)
        return ContextTracker(self.token_budget, system_tokens, self.estimate_history_tokens())

    @property
    def is_system_prompt_oversized(self) -> bool:
        """Whether the persona and tools exceed half of the context window. Calibration alone cannot make this true."""
        segment = self.segment
        text = segment.persona + segment.profile + segment.pinned_notes
        features = sum_features([extract_text_features(text), *(tool.features for tool in self.tools)])
        token_count = min(approximate_feature_tokens(features), self.estimator.estimate_tokens(features))
        return token_count > self._factory.window_limits.get_token_budget(self.persona).context_window // 2

    def estimate_history_tokens(self, start: int = 0, end: int | None = None) -> int:
        return self.estimator.estimate_tokens(self.transcript.get_features(start, end))

    def build_request(self, messages: list[ModelMessage]) -> ModelRequest:
        """Return a request that consists of this context's system prompt and tools, followed by `messages`."""
        if any(message.image_paths for message in messages):
            messages = [part for message in messages for part in split_image_message(message)]
        return ModelRequest(
            messages=(self.system_prompt, *messages),
            tenant=self.conversation.tenant,
            cache_key=self.cache_key,
            tools=self.tool_schemas,
            max_tokens=self.token_budget.response_tokens,
            sampling=self.persona.sampling,
        )

    def _get_transcript(self, segment: ContextSegment, head_id: int) -> Transcript:
        token_budget = self._factory.window_limits.get_token_budget(self.persona, self.conversation.id)
        return self._factory.transcripts.get_transcript(self.conversation.tenant, segment, token_budget, head_id)


@dataclass(kw_only=True)
class ContextFactory:
    """Creates conversation contexts, and holds the dependencies that they share."""

    store: Store
    model: Model
    personas: PersonaRegistry
    tool_registry: ToolRegistry
    window_limits: ContextWindowLimits
    transcripts: TranscriptCache

    async def load_context(
        self, conversation: Conversation, on_unavailable: Callable[[BackendUnavailable], None] = lambda _: None
    ) -> ConversationContext:
        """Return a context once the model's context window, the MCP tools and the history have been loaded."""
        await self.window_limits.wait_until_ready(on_unavailable)
        persona = self.personas.get(conversation.agent)
        await self.tool_registry.refresh_external_tools(persona)
        token_budget = self.window_limits.get_token_budget(persona, conversation.id)
        await self.transcripts.preload_transcript(conversation, conversation.segment_id, token_budget)
        return self.create_context(conversation.id, persona)

    def create_context(self, conversation_id: int, persona: Persona | None = None) -> ConversationContext:
        """Return a context without waiting, using the last known context window and MCP tools."""
        conversation = self.store.conversations.get(conversation_id)
        segment = self.store.conversations.get_segment(conversation.segment_id)
        persona = persona or self.personas.get(conversation.agent)
        return ConversationContext(self, conversation, persona, segment, conversation.head_id)
