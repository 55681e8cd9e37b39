"""The agent loop, which runs every turn. All of its state is in the store, so a turn resumes after a crash."""

import time
from collections.abc import Callable
from contextlib import aclosing
from dataclasses import dataclass, field, replace

from agents.channel import Activity
from agents.context.context import ContextFactory, ConversationContext
from agents.context.message_rendering import strip_timestamp
from agents.context.prompt_builder import Prompt, PromptBuilder, TurnPlan
from agents.context.system_prompt import SystemPromptManager
from agents.context.transcript import Transcript
from agents.crash_marker import CrashMarker
from agents.delegation_limits import DelegationLimits
from agents.prompts.no_reply import is_no_reply_marker
from agents.tool import RunContext
from agents.tools.runner import ToolRunner
from engine.model import (
    BackendUnavailable,
    InvalidImageError,
    Model,
    ModelError,
    ModelRequest,
    ModelResponse,
    PartialText,
    PrefillProgress,
    TokenUsage,
)
from memory.repositories.message_metadata import MessageMetadata, StoredToolCall
from memory.repositories.messages import StoredMessage
from memory.repositories.provenance import RowRef, build_message_refs
from memory.store import Store
from runtime.errors import ConfigurationError, UserError

type ActivityCallback = Callable[[Activity], None]
# It runs in the transaction that stores the final message. It receives that message, the text of the whole turn, and
# references to the messages that contain this text.
type AnswerCallback = Callable[[StoredMessage, str, list[RowRef]], None]

MAX_TOOL_ROUNDS = 8
MAX_GENERATION_ATTEMPTS = 8  # This is enough to halve an album of ten images until none is left.
PREFILL_PROGRESS_DELAY_SECONDS = 3


@dataclass(kw_only=True)
class AgentLoop:
    """Alternates model requests and tool calls until the last message of a conversation is answered."""

    store: Store
    model: Model
    context_factory: ContextFactory
    system_prompts: SystemPromptManager
    prompt_builder: PromptBuilder
    tool_runner: ToolRunner
    delegation_limits: DelegationLimits
    crash_marker: CrashMarker
    last_usage: dict[int, TokenUsage] = field(default_factory=dict)  # The key is the chat id.

    async def run_turn(
        self, conversation_id: int, run_context: RunContext, on_activity: ActivityCallback, on_answer: AnswerCallback
    ) -> None:
        """Start or resume the conversation's last turn. Do nothing if that turn is already answered."""
        context = await self._load_context(conversation_id, on_activity)
        if not context.transcript.is_awaiting_answer():
            return
        if not context.transcript.list_turn_responses():
            self.system_prompts.append_change_notices(context)
        plan = await self.prompt_builder.plan_turn(context, run_context)

        while True:
            await self._run_tool_calls(context, plan, run_context)
            self.delegation_limits.check_limits(run_context)
            start_time = time.monotonic()
            plan, prompt, response = await self._generate_response(context, plan, run_context, on_activity)
            with self.store.db.begin_transaction():
                self.delegation_limits.record_usage(run_context, response.usage, time.monotonic() - start_time)
                message = self._save_response(context, plan, prompt, response)
                if not message.metadata.tool_calls:
                    answer_text = _build_answer_text(context.transcript, response)
                    on_answer(message, answer_text, _list_answer_sources(context.transcript, message))
                    return

    async def _load_context(self, conversation_id: int, on_activity: ActivityCallback) -> ConversationContext:
        conversation = self.system_prompts.ensure_first_segment(conversation_id)
        return await self.context_factory.load_context(
            conversation, lambda event: on_activity(Activity(status=event.reason))
        )

    async def _run_tool_calls(self, context: ConversationContext, plan: TurnPlan, run_context: RunContext) -> None:
        await self.tool_runner.run_pending_calls(context, run_context, plan, MAX_TOOL_ROUNDS)
        if context.transcript.list_turn_responses():
            # A message that arrived while a tool was running can now be coalesced into this turn.
            self.store.inbox.notify_listeners(run_context.chat.id)

    async def _generate_response(
        self, context: ConversationContext, plan: TurnPlan, run_context: RunContext, on_activity: ActivityCallback
    ) -> tuple[TurnPlan, Prompt, ModelResponse]:
        """Retry until the model accepts a prompt and responds. The returned plan includes any reductions."""
        had_empty_response = False
        failure_count = 0
        while failure_count < MAX_GENERATION_ATTEMPTS:
            prompt = self.prompt_builder.build_prompt(context, plan, run_context)
            # A model sometimes emits only thinking tokens. It is retried once, with thinking disabled.
            request = replace(prompt.request, max_thinking_tokens=0) if had_empty_response else prompt.request
            try:
                response = await self._stream_response(request, run_context, on_activity)
            except InvalidImageError as error:
                self.prompt_builder.image_selector.quarantine_image(error.path)
                continue
            except ModelError as error:
                plan = self.prompt_builder.replan_after_error(context, prompt, plan, error)
                failure_count += 1
                continue
            has_output = response.text or response.tool_calls
            # After the retry, text from an earlier round of the turn is accepted as the answer.
            if has_output or (had_empty_response and _join_turn_text(context.transcript, response)):
                if omitted_count := self.prompt_builder.record_accepted_images(context, prompt, plan):
                    notice = _format_omitted_images_notice(prompt.turn_image_count, omitted_count, plan)
                    self.store.outbox.add(run_context.chat.id, notice)
                return plan, prompt, response
            if had_empty_response:
                raise UserError("The model gave no answer: send /retry, or put it another way.")
            had_empty_response = True
        self.context_factory.window_limits.reset_calibration(context.conversation.id)
        raise ConfigurationError(
            "The model keeps refusing the prompt as too long: set PINYON_CONTEXT_WINDOW to its real window."
        )

    async def _stream_response(
        self, request: ModelRequest, run_context: RunContext, on_activity: ActivityCallback
    ) -> ModelResponse:
        start_time = time.monotonic()
        with self.crash_marker.track_job("inbox", run_context.inbox_item_id) as on_scheduled:
            async with aclosing(self.model.stream_response(replace(request, on_scheduled=on_scheduled))) as events:
                async for event in events:
                    match event:
                        case PartialText(text):
                            on_activity(Activity(partial_text=strip_timestamp(text)))
                        case BackendUnavailable(reason):
                            on_activity(Activity(status=reason))
                        case PrefillProgress(processed_tokens, total_tokens):
                            if total_tokens and time.monotonic() - start_time > PREFILL_PROGRESS_DELAY_SECONDS:
                                on_activity(Activity(status=f"Reading: {processed_tokens / total_tokens:.0%}"))
                        case ModelResponse():
                            response = replace(event, text=strip_timestamp(event.text).strip())
        if response.tool_calls:
            on_activity(Activity())  # No text is streamed while tools run, so show the typing indicator.
        if not run_context.callers:
            self.last_usage[run_context.chat.id] = response.usage
        return response

    def _save_response(
        self, context: ConversationContext, plan: TurnPlan, prompt: Prompt, response: ModelResponse
    ) -> StoredMessage:
        """Append `response` to the conversation with its provenance, and return the stored message."""
        conversation = context.conversation
        transcript = context.transcript
        metadata = _build_response_metadata(context, plan, response)
        self.context_factory.window_limits.calibrate_estimator(prompt.features, response.usage.prompt_tokens)
        questions = transcript.list_turn_questions() or transcript.stored_messages[:1]
        message_id = self.store.messages.append_message(
            conversation,
            "assistant",
            response.text,
            sources=build_message_refs(question.id for question in questions),
            speaker=conversation.agent,
            metadata=metadata,
            is_searchable=not (conversation.origin or is_no_reply_marker(response.text)),
        )
        message_ref = RowRef("messages", message_id)
        self.store.provenance.add(message_ref, build_message_refs(transcript.list_image_message_ids()), "saw photos")
        self.store.provenance.add(message_ref, build_message_refs(plan.retrieved_context.message_ids), "saw")
        return self.store.messages.get_many(conversation.tenant, [message_id])[0]


def _build_response_metadata(context: ConversationContext, plan: TurnPlan, response: ModelResponse) -> MessageMetadata:
    """Return the metadata of a tool round or of the final answer. Raise UserError if the turn ends without text."""
    if response.tool_calls and len(context.transcript.list_turn_responses()) <= MAX_TOOL_ROUNDS:
        calls = tuple(StoredToolCall(call.id, call.name, call.arguments, call.error) for call in response.tool_calls)
        has_file_chunks = bool(plan.retrieved_context.file_names)
        return MessageMetadata(segment_id=context.segment.id, tool_calls=calls, has_file_chunks=has_file_chunks)
    if not _join_turn_text(context.transcript, response):
        raise UserError("I kept calling tools without reaching an answer, and stopped: try a narrower request.")
    return MessageMetadata(segment_id=context.segment.id, cited_files=plan.retrieved_context.file_names)


def _join_turn_text(transcript: Transcript, response: ModelResponse) -> str:
    """Join the distinct texts of all rounds, because text that accompanies a tool call is also meant for the user."""
    texts = [*(message.text for message in transcript.list_turn_responses()), response.text]
    return "\n\n".join(filter(None, dict.fromkeys(texts)))


def _build_answer_text(transcript: Transcript, response: ModelResponse) -> str:
    text = _join_turn_text(transcript, response)
    if response.finish_reason != "stop":
        text += "\n\n_(cut short: say “continue” for more)_"
    return text


def _list_answer_sources(transcript: Transcript, final_message: StoredMessage) -> list[RowRef]:
    earlier_ids = [message.id for message in transcript.list_turn_responses() if message.text]
    return build_message_refs([*earlier_ids, final_message.id])


def _format_omitted_images_notice(shown_count: int, omitted_count: int, plan: TurnPlan) -> str:
    if plan.is_transient_fallback:
        hint = "send /retry"
    elif shown_count:
        hint = "send the others a few at a time"
    else:
        hint = "use a model that takes them"
    total_count = shown_count + omitted_count
    return f"The model took {shown_count} of the {total_count} photos. All are stored; to have them seen, {hint}."
