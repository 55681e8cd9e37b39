"""The texts that can have influenced a tool call, classified by origin for the tool policy."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from agents.context.context import ConversationContext
from agents.context.message_rendering import QUOTATION_TAG_PATTERN
from agents.context.retrieval import RetrievedContext
from agents.tool import ToolEffect
from agents.tools.private_terms import TermSources
from memory.repositories.conversations import ContextSegment
from memory.repositories.message_metadata import StoredToolCall
from memory.repositories.messages import StoredMessage, get_last_questions
from memory.store import Store

MAX_RECALLED_MESSAGES = 200
WEB_TOOL_NAMES = ("read_web", "search_web")


@dataclass(kw_only=True)
class TurnEvidence:
    """What the model has seen, including what the agents that delegated the turn have seen."""

    # Whether the prompt contains untrusted text, or text that a model may have derived from untrusted text.
    has_untrusted_text: bool = False
    questions: list[StoredMessage] = field(default_factory=list)  # Those of the outermost turn.
    previous_questions: list[StoredMessage] = field(default_factory=list)  # Those of the turn before it.
    private_texts: list[str] = field(default_factory=list)
    # The successful calls of web tools, each with its result.
    web_calls: list[tuple[StoredToolCall, StoredMessage]] = field(default_factory=list)

    def list_request_texts(self) -> list[str]:
        """Return what the user asked for. That includes a scheduled task, whose text passed the policy when created."""
        return [question.text for question in self.questions if question.is_trusted or question.is_scheduled_task]

    def list_recent_trusted_texts(self) -> list[str]:
        """Return the user's own words in this turn, and in the previous one, which this turn may only clarify."""
        return [question.text for question in (*self.previous_questions, *self.questions) if question.is_trusted]

    def build_term_sources(self) -> TermSources:
        sent_queries = [str(call.arguments.get("query", "")) for call, _ in self.web_calls]
        is_follow_up = all(map(_is_fully_trusted, self.questions))
        return TermSources(
            private_text="\n".join(self.private_texts),
            released_text="\n".join([*self.list_request_texts(), *sent_queries]),
            topic_text="\n".join(self.list_recent_trusted_texts()) if is_follow_up else "",
            public_text="\n".join(result.text for _, result in self.web_calls),
        )


def collect_turn_evidence(
    store: Store, context: ConversationContext, retrieved_context: RetrievedContext
) -> TurnEvidence:
    """Classify the prompt of `context`, and that of each agent earlier in the delegation chain."""
    evidence = TurnEvidence(private_texts=[retrieved_context.text])
    effects = {tool.spec.name: tool.spec.effect for tool in context.tools}
    segment = context.segment
    messages = context.transcript.stored_messages
    conversation = context.conversation
    while True:
        _add_segment(evidence, segment)
        delegating_message = store.messages.get(conversation.tenant, conversation.delegating_message_id)
        # A delegated question is classified through the message that contains its call.
        own_messages = [message for message in messages if message.parent_id or not delegating_message]
        _add_messages(evidence, own_messages, effects)
        _add_recalled_messages(evidence, store, own_messages)
        if delegating_message is None:
            break
        conversation = store.conversations.get(delegating_message.conversation_id)
        segment = store.conversations.get_segment(conversation.segment_id)
        messages = store.messages.list_branch(conversation.tenant, delegating_message.id, segment.after_message_id)
    evidence.questions = get_last_questions(reversed(messages))
    if evidence.questions:
        earlier_messages = (message for message in reversed(messages) if message.id < evidence.questions[0].id)
        evidence.previous_questions = get_last_questions(earlier_messages)
    return evidence


def _is_fully_trusted(message: StoredMessage) -> bool:
    """Return whether `message` is trusted and brings no other text, such as a file, an image or a quoted reply."""
    metadata = message.metadata
    has_context = bool(message.context_text) and not message.edited_message_id
    return message.is_trusted and not (has_context or metadata.files or metadata.long_files or metadata.images)


def _add_segment(evidence: TurnEvidence, segment: ContextSegment) -> None:
    evidence.private_texts += [segment.profile, segment.pinned_notes, segment.recent_conversations, segment.summary]
    # A summary, and an answer to messages that have left the prompt, can repeat any earlier text.
    if segment.summary or segment.recent_conversations or segment.after_message_id:
        evidence.has_untrusted_text = True


def _add_messages(evidence: TurnEvidence, messages: Sequence[StoredMessage], effects: Mapping[str, ToolEffect]) -> None:
    has_images = any(message.metadata.images for message in messages)
    calls_by_id: dict[str, StoredToolCall] = {}
    for message in messages:
        metadata = message.metadata
        match message.role:
            case "assistant":
                calls_by_id.update((call.id, call) for call in metadata.tool_calls)
                # File chunks and images leave no text in the history, so the response is the only record of them.
                is_untrusted = bool(metadata.has_file_chunks or metadata.cited_files or metadata.imported_from)
                if is_untrusted or has_images:
                    evidence.private_texts += _iter_response_texts(message)
            case "tool":
                # The result of a write is a confirmation, unless it quotes something.
                is_write = effects.get(message.speaker) in (ToolEffect.WRITE, ToolEffect.INSTRUCT)
                is_untrusted = not is_write or bool(QUOTATION_TAG_PATTERN.search(message.text))
                if message.speaker not in WEB_TOOL_NAMES:
                    evidence.private_texts.append(message.text)
                elif metadata.is_external and metadata.tool_call_id in calls_by_id:
                    evidence.web_calls.append((calls_by_id[metadata.tool_call_id], message))
            case _:
                is_shown_update = metadata.prompt_part in ("persona", "profile", "standing")
                is_untrusted = not (is_shown_update or _is_fully_trusted(message))
                evidence.private_texts += [message.context_text, message.text]
        evidence.has_untrusted_text |= is_untrusted


def _iter_response_texts(message: StoredMessage) -> Iterator[str]:
    """Yield the text and the call arguments of `message`, except the web arguments that the policy is to check."""
    yield message.text
    for call in message.metadata.tool_calls:
        if call.name not in WEB_TOOL_NAMES:
            yield from map(str, call.arguments.values())


def _add_recalled_messages(evidence: TurnEvidence, store: Store, messages: Sequence[StoredMessage]) -> None:
    """Add the messages that recall injected for the responses among `messages`."""
    responses = [message for message in messages if message.role == "assistant"]
    links = store.provenance.list_sources("messages", [response.id for response in responses])
    links.sort(key=lambda link: -link.derived.id)
    recalled_ids = list(dict.fromkeys(link.source.id for link in links if link.relation == "saw"))
    if not recalled_ids:
        return
    recalled_messages = store.messages.get_many(responses[0].tenant, recalled_ids[:MAX_RECALLED_MESSAGES])
    evidence.private_texts += [message.text for message in recalled_messages]
    if len(recalled_ids) > MAX_RECALLED_MESSAGES or not all(map(_is_fully_trusted, recalled_messages)):
        evidence.has_untrusted_text = True
