"""Construction of a turn's prompt: the system prompt, the cached history, and the current turn, which needs prefill."""

import sys
from dataclasses import dataclass, field, replace
from datetime import tzinfo
from itertools import islice

from agents.context.compaction import Compactor
from agents.context.context import ConversationContext
from agents.context.message_rendering import render_message
from agents.context.retrieval import ContextRetriever, RetrievedContext
from agents.context.transcript import TranscriptCache
from agents.context.window_limits import ContextWindowLimits
from agents.prompts.image_selection import ImageSelector
from agents.prompts.token_budget import FORCED_COMPACTION_THRESHOLD
from agents.prompts.tokens import TokenFeatures, extract_message_features, sum_features
from agents.tool import RunContext
from engine.model import (
    ContextLengthError,
    InvalidImageError,
    Model,
    ModelError,
    ModelMessage,
    ModelRequest,
    RequestRejectedError,
)
from memory.repositories.messages import StoredMessage

# If the full history would take longer than this to prefill, a turn can use a short window of only the latest turns.
MAX_PREFILL_SECONDS = 10
MAX_SHORT_WINDOW_TURNS = 4
MAX_SHORT_WINDOW_TOKENS = 1500
TRUNCATION_RATIOS = (1, 1 / 2, 1 / 4, 1 / 8, 1 / 32)


@dataclass(frozen=True)
class TurnPlan:
    """The decisions that apply to all rounds of a turn."""

    retrieved_context: RetrievedContext
    short_window_start_id: int = 0  # The first message of the short window, or 0 for the full history.
    max_image_count: int = sys.maxsize  # The limit for this turn's images. It is lowered after a model error.
    include_history_images: bool = True  # It becomes false after a model error.
    is_transient_fallback: bool = False  # Images were omitted after an error that may be unrelated to them.


@dataclass(frozen=True)
class Prompt:
    """A request that fits the context window, with the features from which its size was estimated."""

    request: ModelRequest
    features: TokenFeatures
    image_counts: dict[int, int]  # It maps the id of each message of the turn to the number of its included images.

    @property
    def turn_image_count(self) -> int:
        return sum(self.image_counts.values())

    @property
    def has_history_images(self) -> bool:
        return sum(len(message.image_paths) for message in self.request.messages) > self.turn_image_count


@dataclass(kw_only=True)
class PromptBuilder:
    """Builds the prompt for each round of a turn."""

    model: Model
    window_limits: ContextWindowLimits
    compactor: Compactor
    context_retriever: ContextRetriever
    transcripts: TranscriptCache
    image_selector: ImageSelector
    timezone: tzinfo
    # The conversations whose last response needed a transient fallback.
    _fallback_conversation_ids: set[int] = field(default_factory=set)

    async def plan_turn(self, context: ConversationContext, run_context: RunContext) -> TurnPlan:
        """Choose between the full history and a short window, and run retrieval for the turn."""
        self.compactor.compact_if_full(context)
        transcript = context.transcript
        try:
            start_index = await self._select_history_start(context, run_context)
        except InvalidImageError as error:
            self.image_selector.quarantine_image(error.path)
            context.refresh_from_store()
            return await self.plan_turn(context, run_context)
        questions = transcript.list_turn_questions() or transcript.stored_messages[:1]
        last_question_index = transcript.find_index_after(questions[-1].id - 1)
        messages = [*transcript.stored_messages[start_index:last_question_index], _merge_questions(questions)]
        prompt_tps = self.model.get_status().prompt_tps
        retrieved_context = await self.context_retriever.retrieve_for_turn(context, messages, prompt_tps)
        return TurnPlan(retrieved_context, short_window_start_id=messages[0].id if start_index else 0)

    def build_prompt(self, context: ConversationContext, plan: TurnPlan, run_context: RunContext) -> Prompt:
        """Return the prompt for the next round. Raise ConfigurationError if no prompt fits the context window."""
        context.refresh_from_store()
        self.compactor.compact_if_full(context)
        prompt = self._fit_prompt(context, plan) or self._fit_minimal_prompt(context, plan)
        if prompt is None or context.is_system_prompt_oversized:
            raise self.window_limits.build_overflow_error(context.persona)
        thinking = context.persona.thinking if context.conversation.thinking is None else context.conversation.thinking
        thinking_tokens = context.token_budget.thinking_tokens if thinking else 0
        request = replace(prompt.request, priority=run_context.priority, max_thinking_tokens=thinking_tokens)
        return replace(prompt, request=request)

    def replan_after_error(
        self, context: ConversationContext, prompt: Prompt, plan: TurnPlan, error: ModelError
    ) -> TurnPlan:
        """Return the plan for a retry with a smaller prompt. Raise `error` if nothing can be reduced.

        Servers limit the count or size of images, and have no standard error for that. So after any error, the
        history's images are dropped first, and then the turn's own. After a possibly transient error, such as HTTP 500,
        this applies to the current turn only, unless the previous turn needed the same fallback.
        """
        conversation_id = context.conversation.id
        is_rejection = isinstance(error, ContextLengthError | RequestRejectedError)
        if not is_rejection and conversation_id not in self._fallback_conversation_ids:
            plan = replace(plan, is_transient_fallback=True)
        is_text_too_long = False
        if isinstance(error, ContextLengthError) and (error.token_count or not prompt.has_history_images):
            is_text_too_long = True
            if not prompt.turn_image_count:
                self.window_limits.calibrate_from_length_error(
                    conversation_id, context.token_budget, prompt.features, error
                )
                return plan
        if prompt.has_history_images:
            return replace(plan, include_history_images=False)
        if not prompt.turn_image_count:
            raise error
        if is_text_too_long and not plan.short_window_start_id:
            start_index = _find_short_window_start(context)
            if start_index:
                return replace(plan, short_window_start_id=context.transcript.stored_messages[start_index].id)
        return replace(plan, max_image_count=prompt.turn_image_count // 2)

    def record_accepted_images(self, context: ConversationContext, prompt: Prompt, plan: TurnPlan) -> int:
        """Limit later prompts to the images that the model accepted, unless the plan is a transient fallback.

        Return the number of this turn's images that have been omitted and not yet reported to the user.
        """
        transcript = context.transcript
        list_available_images = self.image_selector.list_available_images
        if plan.is_transient_fallback:
            self._fallback_conversation_ids.add(context.conversation.id)
            available_count = sum(len(list_available_images(question)) for question in transcript.list_turn_questions())
            return 0 if transcript.list_turn_responses() else max(0, available_count - prompt.turn_image_count)

        self._fallback_conversation_ids.discard(context.conversation.id)
        total_omitted_count = 0
        image_messages = [message for message in transcript.stored_messages if message.metadata.images]
        for message in image_messages:
            sent_count = len(message.metadata.images)
            if message.id in prompt.image_counts:
                accepted_count = prompt.image_counts[message.id]
                omitted_count = len(list_available_images(message)) - accepted_count
                withheld_count = sent_count - accepted_count if omitted_count else 0
            elif not plan.include_history_images:
                omitted_count = 0
                withheld_count = sent_count
            else:
                continue
            if withheld_count != message.metadata.withheld_image_count:
                self.transcripts.withhold_images(message, withheld_count)
                total_omitted_count += omitted_count
        return total_omitted_count

    async def _select_history_start(self, context: ConversationContext, run_context: RunContext) -> int:
        """Return the start index of the short window if it is required or much faster to prefill, and otherwise 0."""
        start_index = _find_short_window_start(context)
        if not start_index or run_context.use_short_window:
            return start_index
        messages = context.transcript.model_messages
        full_seconds = await self.model.estimate_prefill_seconds(context.build_request(messages))
        if full_seconds <= MAX_PREFILL_SECONDS:
            return 0
        short_request = _build_request(context, messages[start_index:], is_short_window=True)
        short_seconds = await self.model.estimate_prefill_seconds(short_request)
        return start_index if short_seconds < full_seconds / 2 else 0

    def _fit_minimal_prompt(self, context: ConversationContext, plan: TurnPlan) -> Prompt | None:
        """Drop retrieval and compact, then reset the calibration, then drop the turn's images, until a prompt fits."""
        plan = replace(plan, retrieved_context=RetrievedContext(), short_window_start_id=0)
        self.compactor.compact_context(context)
        if prompt := self._fit_prompt(context, plan):
            return prompt
        self.window_limits.reset_calibration(context.conversation.id)
        context.refresh_from_store()
        if prompt := self._fit_prompt(context, plan):
            return prompt
        sent_count = sum(len(question.metadata.images) for question in context.transcript.list_turn_questions())
        for image_count in reversed(range(sent_count)):
            reduced_plan = replace(plan, max_image_count=min(image_count, plan.max_image_count))
            if prompt := self._fit_prompt(context, reduced_plan):
                return prompt
        return None

    def _fit_prompt(self, context: ConversationContext, plan: TurnPlan) -> Prompt | None:
        """Return the prompt for `plan` with the least truncation of the current turn that fits, or None."""
        transcript = context.transcript
        token_budget = context.token_budget
        turn_start = transcript.find_turn_start()
        history_start = min(turn_start, transcript.find_index_after(plan.short_window_start_id - 1))
        if plan.include_history_images:
            history = transcript.model_messages[history_start:turn_start]
            history_features = transcript.get_features(history_start, turn_start)
        else:
            history = self._render_history_without_images(context, history_start, turn_start)
            history_features = sum_features(map(extract_message_features, history))
        for budget_ratio in TRUNCATION_RATIOS:
            rendered_turn = self._render_current_turn(context, turn_start, plan, budget_ratio)
            turn_messages = [model_message for _, model_message in rendered_turn]
            turn_features = map(extract_message_features, turn_messages)
            features = sum_features([context.system_features, history_features, *turn_features])
            required_tokens = context.estimator.estimate_tokens(features) + token_budget.response_tokens
            if required_tokens <= token_budget.context_window * FORCED_COMPACTION_THRESHOLD:
                request = _build_request(context, [*history, *turn_messages], is_short_window=history_start > 0)
                image_counts = {message.id: len(model_message.image_paths) for message, model_message in rendered_turn}
                return Prompt(request, features, image_counts)
        return None

    def _render_history_without_images(self, context: ConversationContext, start: int, end: int) -> list[ModelMessage]:
        history = context.transcript.model_messages[start:end]
        for index, message in enumerate(context.transcript.stored_messages[start:end]):
            if history[index].image_paths:
                model_message = render_message(message, context.token_budget, self.timezone)
                history[index] = self.image_selector.attach_images(
                    message, model_message, context.token_budget, max_image_count=0
                )
        return history

    def _render_current_turn(
        self, context: ConversationContext, turn_start: int, plan: TurnPlan, budget_ratio: float
    ) -> list[tuple[StoredMessage, ModelMessage]]:
        """Return each message of the turn with its rendering. The retrieved context precedes the last question's text.

        Context-only messages, such as change notices and unaddressed group messages, are moved before the question,
        so that the model answers the question and not them. File notes keep their position.
        """
        last_questions = context.transcript.list_turn_questions()[-1:]
        remaining_image_count = plan.max_image_count
        messages = sorted(
            context.transcript.stored_messages[turn_start:],
            key=lambda message: not message.is_context_only or message.metadata.is_file_note,
        )
        rendered_turn = []
        for message in messages:
            model_message = render_message(
                message, context.token_budget, self.timezone, is_current_turn=True, budget_ratio=budget_ratio
            )
            model_message = self.image_selector.attach_images(
                message, model_message, context.token_budget, remaining_image_count
            )
            remaining_image_count -= len(model_message.image_paths)
            if message in last_questions:
                text = f"{plan.retrieved_context.text}\n\n{model_message.text}".lstrip()
                model_message = replace(model_message, text=text)
            rendered_turn.append((message, model_message))
        return rendered_turn


def _build_request(
    context: ConversationContext, messages: list[ModelMessage], *, is_short_window: bool
) -> ModelRequest:
    """Build the request. A short window has its own cache key, so that the full history can be prefilled meanwhile."""
    request = context.build_request(messages)
    return replace(request, cache_key=f"{request.cache_key}:short") if is_short_window else request


def _find_short_window_start(context: ConversationContext) -> int:
    """Return the earliest cut index that is within MAX_SHORT_WINDOW_TURNS and MAX_SHORT_WINDOW_TOKENS."""
    exchange_start = context.transcript.find_exchange_start()
    cut_indexes = (index for index in context.transcript.iter_cut_indexes(reverse=True) if index <= exchange_start)
    return next(
        index
        for index in sorted(islice(cut_indexes, MAX_SHORT_WINDOW_TURNS))
        if index == exchange_start or context.estimate_history_tokens(index, exchange_start) <= MAX_SHORT_WINDOW_TOKENS
    )


def _merge_questions(questions: list[StoredMessage]) -> StoredMessage:
    """Merge coalesced messages into one, so that retrieval covers all of them."""
    long_files = tuple(path for question in questions for path in question.metadata.long_files)
    text = "\n".join(question.text for question in questions if question.text)
    return replace(questions[-1], text=text, metadata=replace(questions[-1].metadata, long_files=long_files))
