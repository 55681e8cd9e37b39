"""Rendering of the system prompt. It is frozen for a segment, so a change is announced by a notice in the history."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from datetime import tzinfo

from agents.context.context import ContextFactory, ConversationContext
from agents.context.recent_conversations import format_recent_conversations
from agents.personas import Persona, PersonaRegistry
from agents.prompts.system import (
    COMMANDS_PROMPT,
    DOCUMENT_SEARCH_PROMPT,
    GROUP_CHAT_PROMPT,
    IMPORTED_CONVERSATION_PROMPT,
    NO_WEB_ACCESS_PROMPT,
    PRIVATE_CHAT_PROMPT,
    UPDATE_FORMATTERS,
    format_other_agents_section,
    format_persona_section,
)
from agents.prompts.token_budget import TokenBudget
from agents.prompts.tokens import approximate_tokens
from agents.skills import SkillRegistry
from memory.profile import HEALTH_PATTERN, ProfileService
from memory.repositories.chats import is_group_tenant
from memory.repositories.conversations import ContextSegment, Conversation
from memory.repositories.message_metadata import MessageMetadata, SystemPromptPart
from memory.repositories.messages import StoredMessage
from memory.store import Store
from memory.summaries import SummaryService
from memory.wiki import PINNED_PAGES, Wiki, WikiNote, format_note_line, normalize_page_name
from runtime.encodings import replace_lone_surrogates
from runtime.errors import ActionableError, UserError

MAX_FIRST_SEGMENT_MESSAGES = 100
MAX_IMPORTED_HISTORY_TOKENS = 4000
MAX_NEW_CONVERSATION_MESSAGES = 12  # Up to this length, changes to the recent conversations are announced.
MAX_AGENT_DESCRIPTION_CHARS = 120
EMPTY_SEGMENT = ContextSegment(
    id=0,
    conversation_id=0,
    after_message_id=0,
    last_summarized_id=0,
    persona="",
    pinned_notes="",
    summary="",
    compaction_count=0,
    thread_strategy="",
)


@dataclass(kw_only=True)
class SystemPromptManager:
    store: Store
    personas: PersonaRegistry
    skills: SkillRegistry
    context_factory: ContextFactory
    wiki: Wiki
    summaries: SummaryService
    profiles: ProfileService
    get_timezone: Callable[[str], tzinfo]  # It receives a tenant.

    def save_segment(self, context: ConversationContext, segment: ContextSegment) -> ContextSegment:
        """Store a copy of `segment` whose sections are rendered from the current state, and return that copy."""
        return self._insert_segment(self._render_sections(context.conversation, context.persona, segment))

    def ensure_first_segment(self, conversation_id: int) -> Conversation:
        """Return the conversation, after creating its first segment if it has none."""
        conversation = self.store.conversations.get(conversation_id)
        if conversation.segment_id:
            return conversation
        with self.store.db.begin_transaction():
            persona = self.personas.get(conversation.agent)
            segment = self._insert_segment(self._build_first_segment(conversation, persona))
            return self.store.conversations.update(conversation, segment_id=segment.id)

    def preview_context(self, conversation: Conversation) -> ConversationContext:
        """Return the conversation's context without freezing the system prompt of one that has no segment yet."""
        if conversation.segment_id:
            return self.context_factory.create_context(conversation.id)
        persona = self.personas.get(conversation.agent)
        segment = self._build_first_segment(conversation, persona)
        return ConversationContext(self.context_factory, conversation, persona, segment, conversation.head_id)

    def check_persona_fits(self, conversation: Conversation, persona: Persona) -> None:
        """Raise ConfigurationError if `persona` would leave too little of the context window for a turn."""
        segment = replace(EMPTY_SEGMENT, after_message_id=conversation.head_id)
        segment = self._render_sections(conversation, persona, segment)
        context = ConversationContext(self.context_factory, conversation, persona, segment, conversation.head_id)
        if context.is_system_prompt_oversized:
            raise self.context_factory.window_limits.build_overflow_error(persona)

    def append_change_notices(self, context: ConversationContext) -> None:
        """Append a notice for each section that differs from the version that the model last received."""
        if context.is_system_prompt_oversized:
            self._replace_oversized_segment(context)
        conversation = context.conversation
        persona = context.persona
        announced_sections = context.transcript.announced_sections

        instructions = self._render_instructions(persona, conversation.tenant)
        if instructions != announced_sections["persona"]:
            self._append_notice(context, "persona", instructions, instructions)

        pinned_notes = self._render_pinned_section(persona, conversation.tenant)
        if pinned_notes != announced_sections["standing"]:
            diff = _format_line_diff(announced_sections["standing"], pinned_notes)
            self._append_notice(context, "standing", pinned_notes, diff)

        profile = self.render_profile(persona, conversation.tenant)
        if profile != announced_sections["profile"]:
            self._append_notice(context, "profile", profile, _format_line_diff(announced_sections["profile"], profile))

        # The previous conversation's summary can be written after this conversation has started.
        if _is_new_conversation(context):
            recent_conversations = self._render_recent_conversations(conversation, persona)
            if recent_conversations not in ("", announced_sections["recent"]):
                self._append_notice(context, "recent", recent_conversations, recent_conversations)

        if edited_summary := self.summaries.get_pending_edit(conversation):
            with self.store.db.begin_transaction():
                self._append_notice(context, "summary", edited_summary, edited_summary)
                self.summaries.accept_edit(conversation, edited_summary)
                # A prepared segment is stale, because its summary was derived from the text before the edit.
                self.store.conversations.update(conversation, next_segment_id=0)
        context.refresh_from_store()

    def render_pinned_notes(self, agent: str, tenant: str) -> str:
        return self._render_pinned_section(self.personas.get(agent), tenant)

    def render_profile(self, persona: Persona, tenant: str) -> str:
        """Return the profile lines that fit the budget, preferring health facts and then the newest lines.

        With the default context window, profile compaction ensures that all lines fit.
        """
        lines = self.profiles.read_lines(tenant) if persona.profile else []
        ranked_lines = sorted(lines, key=lambda line: bool(HEALTH_PATTERN.search(line)))[::-1]
        selected_lines = set(_select_fitting_lines(ranked_lines, self._get_token_budget(persona).profile_tokens))
        return replace_lone_surrogates("\n".join(line for line in dict.fromkeys(lines) if line in selected_lines))

    def rewrite_segments(self, tenant: str) -> None:
        """Remove erased notes, facts and titles from the tenant's segments. Only erasure modifies a stored segment."""
        repository = self.store.conversations
        conversations = repository.list_for_tenant(tenant)
        for agent in {conversation.agent for conversation in conversations}:
            try:
                persona = self.personas.get(agent)
                pinned_notes = self._render_pinned_section(persona, tenant)
                profile = self.render_profile(persona, tenant)
            except ActionableError:  # The agent was deleted, or one of its files cannot be read.
                repository.replace_notes(tenant, agent, pinned_notes="", profile="")
                continue
            repository.replace_notes(tenant, agent, pinned_notes=pinned_notes, profile=profile)
            for conversation in conversations:
                if conversation.agent == agent and conversation.is_active and conversation.segment_id:
                    recent_conversations = self._render_recent_conversations(conversation, persona)
                    repository.replace_recent_conversations(conversation.segment_id, recent_conversations)

    def add_note(self, conversation: Conversation, page: str, text: str, message_id: int) -> WikiNote:
        """Add a note to a wiki page. Raise UserError if the pinned pages would then exceed their token budget."""
        agent = conversation.agent
        tenant = conversation.tenant
        page = normalize_page_name(page)
        if page in PINNED_PAGES:
            lines = {*self.wiki.list_pinned_lines(agent, tenant), format_note_line(f"{page}: {text}")}
            if sum(map(approximate_tokens, lines)) > self._get_token_budget(self.personas.get(agent)).pinned_tokens:
                raise UserError(
                    "That does not fit beside the other pins, preferences and mistakes: "
                    "make it shorter, or remove some with /memory."
                )
        return self.wiki.add_note(agent, tenant, page, text, message_id)

    def _replace_oversized_segment(self, context: ConversationContext) -> None:
        """Render a new segment now, not at the next compaction. Raise ConfigurationError if it is still oversized."""
        segment = self._render_sections(context.conversation, context.persona, context.segment)
        if context.with_segment(segment).is_system_prompt_oversized:
            raise self.context_factory.window_limits.build_overflow_error(context.persona)
        with self.store.db.begin_transaction():
            segment = self._insert_segment(segment)
            self.store.conversations.update(context.conversation, segment_id=segment.id, next_segment_id=0)
        context.release_caches()
        context.refresh_from_store()

    def _insert_segment(self, segment: ContextSegment) -> ContextSegment:
        return replace(segment, id=self.store.conversations.add_segment(segment))

    def _build_first_segment(self, conversation: Conversation, persona: Persona) -> ContextSegment:
        """Start from the latest messages only, because a group can store months of them before the first turn."""
        messages = self.store.messages.list_branch(
            conversation.tenant, conversation.head_id, limit=MAX_FIRST_SEGMENT_MESSAGES
        )
        if conversation.import_key:
            segment = _build_imported_segment(messages, self._get_token_budget(persona).message_tokens)
        else:
            segment = replace(EMPTY_SEGMENT, after_message_id=messages[0].parent_id if messages else 0)
        return self._render_sections(conversation, persona, segment)

    def _render_sections(self, conversation: Conversation, persona: Persona, segment: ContextSegment) -> ContextSegment:
        """Return `segment` with every section except the summary rendered from the current state."""
        return replace(
            segment,
            conversation_id=conversation.id,
            pinned_notes=self._render_pinned_section(persona, conversation.tenant),
            profile=self.render_profile(persona, conversation.tenant),
            recent_conversations=self._render_recent_conversations(conversation, persona),
            persona=self._render_instructions(persona, conversation.tenant),
        )

    def _render_pinned_section(self, persona: Persona, tenant: str) -> str:
        """Return the pinned lines that fit. Lines that a manual edit added beyond the budget stay searchable."""
        page_listing = self.wiki.build_page_listing(tenant)
        lines = self.wiki.list_pinned_lines(persona.name, tenant)
        if page_listing and "read_file" in self._get_tool_names(persona):
            lines = lines + page_listing
        return "\n".join(_select_fitting_lines(lines, self._get_token_budget(persona).pinned_tokens))

    def _render_recent_conversations(self, conversation: Conversation, persona: Persona) -> str:
        if conversation.origin:
            return ""
        overviews = self.store.summaries.list_overviews(conversation.tenant)
        max_tokens = self._get_token_budget(persona).recent_conversation_tokens
        timezone = self.get_timezone(conversation.tenant)
        return format_recent_conversations(conversation, overviews, self.summaries, max_tokens, timezone)

    def _render_instructions(self, persona: Persona, tenant: str) -> str:
        other_agents = [
            f"{name} ({description[:MAX_AGENT_DESCRIPTION_CHARS]})" if description else name
            for name, description in self.personas.get_descriptions().items()
            if name != persona.name
        ]
        tool_names = self._get_tool_names(persona)
        text = format_persona_section(persona_prompt=persona.prompt, agent_name=persona.name)
        if "read_web" not in tool_names:
            text += " " + NO_WEB_ACCESS_PROMPT
        if {"search_documents", "list_files"} <= tool_names:
            text += " " + DOCUMENT_SEARCH_PROMPT
        chat_prompt = GROUP_CHAT_PROMPT if is_group_tenant(tenant) else PRIVATE_CHAT_PROMPT
        text += f"\n{chat_prompt}\n{COMMANDS_PROMPT}"
        if other_agents:
            text += "\n" + format_other_agents_section(agent_list="; ".join(other_agents))
        if "read_file" in tool_names:
            skill_listing = self.skills.render_listing(persona.name, self._get_token_budget(persona).skill_tokens)
            if skill_listing:
                text += f"\n\n{skill_listing}"
        return text

    def _get_token_budget(self, persona: Persona) -> TokenBudget:
        return self.context_factory.window_limits.get_token_budget(persona)

    def _get_tool_names(self, persona: Persona) -> set[str]:
        tools = self.context_factory.tool_registry.list_tools(persona, self._get_token_budget(persona))
        return {tool.schema.name for tool in tools}

    def _append_notice(
        self, context: ConversationContext, part: SystemPromptPart, section_text: str, change_text: str
    ) -> None:
        """Append a notice that shows `change_text` to the model and records `section_text` as the announced version."""
        metadata = MessageMetadata(
            prompt_part=part, prompt_part_text=section_text, segment_id=context.segment.id, is_speaker_shown=True
        )
        notice = UPDATE_FORMATTERS[part](text=change_text)
        self.store.messages.append_message(
            context.conversation, "note", notice, speaker="Pinyon", metadata=metadata, is_searchable=False
        )


def _is_new_conversation(context: ConversationContext) -> bool:
    if context.conversation.main_conversation_id or context.segment.after_message_id:
        return False
    return len(context.transcript.stored_messages) <= MAX_NEW_CONVERSATION_MESSAGES


def _build_imported_segment(messages: list[StoredMessage], max_tokens: int) -> ContextSegment:
    """Return a segment with only the last exchanges, so that prefill is fast. Recall covers the earlier messages."""
    remaining_tokens = min(max_tokens, MAX_IMPORTED_HISTORY_TOKENS)
    start_index = None
    for index in reversed(range(len(messages))):
        remaining_tokens -= approximate_tokens(messages[index].text)
        if messages[index].role == "user" and (remaining_tokens >= 0 or start_index is None):
            start_index = index
    after_message_id = messages[start_index or 0].parent_id if messages else 0
    summary = IMPORTED_CONVERSATION_PROMPT if after_message_id else ""
    return replace(EMPTY_SEGMENT, after_message_id=after_message_id, summary=summary)


def _select_fitting_lines(lines: Iterable[str], max_tokens: int) -> list[str]:
    """Select lines in order, skipping any that exceeds the remaining tokens."""
    selected_lines = []
    remaining_tokens = max_tokens
    for line in lines:
        line_tokens = approximate_tokens(line)
        if line_tokens <= remaining_tokens:
            selected_lines.append(line)
            remaining_tokens -= line_tokens
    return selected_lines


def _format_line_diff(old_text: str, new_text: str) -> str:
    """List the added and removed lines. A removed line is not called false: it may have been undone or not fit."""
    old_lines = old_text.splitlines()
    new_lines = new_text.splitlines()
    additions = [f"Added {line}" for line in new_lines if line not in old_lines]
    removals = [f"Removed {line}" for line in old_lines if line not in new_lines]
    return "\n".join(additions + removals)
