"""Background model requests. An interactive request preempts them, and they resume from their partial output."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import aclosing, contextmanager
from dataclasses import dataclass, field, replace
from itertools import dropwhile

import structlog

from agents.context.context import ConversationContext
from agents.crash_marker import CrashMarker
from agents.prompts.maintenance import CONTINUE_RESPONSE_PROMPT
from agents.prompts.tokens import approximate_tokens
from engine.model import (
    InvalidImageError,
    Model,
    ModelError,
    ModelMessage,
    ModelRequest,
    ModelResponse,
    PartialText,
    PartialToolCalls,
    Preempted,
    Priority,
    ToolCall,
)
from memory.summary_text import SENTENCE_END_PATTERN

type JobKey = tuple[str, Hashable]  # It consists of the prompt's cache key and the job's name or messages.

NO_CONVERSATION_ID = 0
MIN_CONTINUATION_TOKENS = 32  # A continuation can always finish its last sentence.


@dataclass
class JobProgress:
    """The partial output of a job, which is retained when the job is interrupted."""

    text: str = ""
    calls: tuple[ToolCall, ...] = ()


@dataclass(kw_only=True)
class BackgroundModelClient:
    """Appends each request to a conversation's current prompt, so that the cached prefix needs no prefill.

    InvalidImageError is the only ModelError that is raised, because the job can be retried without that image.
    """

    model: Model
    crash_marker: CrashMarker
    _unfinished: dict[int, dict[JobKey, JobProgress]] = field(default_factory=dict)  # The key is the conversation id.

    async def warm_cache(self, context: ConversationContext) -> None:
        """Prefill the history, so that the next turn finds it in the prompt cache."""
        try:
            with self.crash_marker.track_job("conversations", context.conversation.id) as on_scheduled:
                await self.model.warm_cache(replace(build_background_request(context, ()), on_scheduled=on_scheduled))
        except InvalidImageError:
            raise
        except ModelError as error:
            structlog.get_logger().warning(
                "cache_warming_failed", cache_key=context.cache_key, error=type(error).__name__
            )

    async def generate_text(
        self, context: ConversationContext, instruction: str, max_tokens: int, job_name: str = ""
    ) -> str:
        """Return the model's answer to `instruction`, or an empty string after an error or a repetition loop."""
        response = await self.generate_response(context, [ModelMessage("user", instruction)], max_tokens, job_name)
        return response.text.strip() if response and response.finish_reason != "loop" else ""

    async def generate_response(
        self, context: ConversationContext, messages: Sequence[ModelMessage], max_tokens: int, job_name: str = ""
    ) -> ModelResponse | None:
        """Return the response to `messages` after the history, or None after a model error.

        `job_name` identifies a job whose `messages` can differ when it is resumed.
        """
        request = replace(build_background_request(context, messages), max_tokens=max_tokens)
        return await self.run_resumable_request(request, job_name or tuple(messages), context.conversation.id)

    async def run_resumable_request(
        self, request: ModelRequest, job_id: str | tuple[ModelMessage, ...], conversation_id: int = NO_CONVERSATION_ID
    ) -> ModelResponse | None:
        """Run any request, resuming the partial output of `job_id`. Return None after a model error."""
        job_key = (request.cache_key, job_id)
        progress = self._unfinished.setdefault(conversation_id, {}).setdefault(job_key, JobProgress())
        response = None
        try:
            with self.crash_marker.track_job("conversations", conversation_id) as on_scheduled:
                while response is None:
                    response = await self._resume_generation(replace(request, on_scheduled=on_scheduled), progress)
        except InvalidImageError:
            raise
        except ModelError as error:
            structlog.get_logger().warning(
                "background_request_failed", conversation_id=conversation_id, error=type(error).__name__
            )
        self._unfinished.get(conversation_id, {}).pop(job_key, None)
        return response

    async def _resume_generation(self, request: ModelRequest, progress: JobProgress) -> ModelResponse | None:
        """Generate from `progress` onwards, and return None if a turn in another conversation preempts the request.

        If tool calls were complete before the preemption, return them as a truncated response instead.
        """
        retained_text = ""
        profile = self.model.get_status().profile
        if profile and profile.supports_response_prefix:
            request = replace(request, response_prefix=progress.text)
        elif retained_text := _drop_incomplete_sentence(progress.text):
            request = _build_continuation_request(request, retained_text)
        async with aclosing(self.model.stream_response(request)) as events:
            async for event in events:
                match event:
                    case PartialText(text):
                        progress.text = _join_continuation(retained_text, text)
                    case PartialToolCalls(calls):
                        progress.calls = calls
                    case ModelResponse(text):
                        return replace(event, text=_join_continuation(retained_text, text))
                    case Preempted():
                        break
        return ModelResponse(progress.text, progress.calls, finish_reason="length") if progress.calls else None

    @contextmanager
    def track_job_progress(self, context: ConversationContext, job_name: str) -> Iterator[JobProgress]:
        """Yield the combined progress of a job that makes several requests under `job_name`.

        It includes the tool calls of interrupted attempts, and is discarded only if the block ends normally.
        """
        jobs = self._unfinished.setdefault(context.conversation.id, {})
        combined_key = (context.cache_key, f"all of {job_name}")
        combined_progress = jobs.setdefault(combined_key, JobProgress())
        combined_progress.calls += jobs.pop((context.cache_key, job_name), JobProgress()).calls
        yield combined_progress
        jobs.pop(combined_key, None)

    def has_interrupted_job(self, context: ConversationContext) -> bool:
        return any(cache_key == context.cache_key for cache_key, _ in self._unfinished.get(context.conversation.id, ()))

    def discard_unfinished_jobs(self, conversation_id: int) -> None:
        self._unfinished.pop(conversation_id, None)


def build_background_request(context: ConversationContext, messages: Sequence[ModelMessage]) -> ModelRequest:
    """Return a background-priority request that appends `messages` to the conversation's history."""
    transcript = context.transcript
    request = context.build_request([*transcript.model_messages, *transcript.build_missing_results(), *messages])
    return replace(request, priority=Priority.BACKGROUND)


def _build_continuation_request(request: ModelRequest, retained_text: str) -> ModelRequest:
    """Ask for the remainder of `retained_text` in a new message, for a backend that supports no response prefix."""
    exchange = (ModelMessage("assistant", retained_text), ModelMessage("user", CONTINUE_RESPONSE_PROMPT))
    remaining_tokens = max(request.max_tokens - approximate_tokens(retained_text), MIN_CONTINUATION_TOKENS)
    return replace(request, messages=(*request.messages, *exchange), max_tokens=remaining_tokens)


def _drop_incomplete_sentence(text: str) -> str:
    """Truncate `text` at its last sentence or line boundary, because a model does not continue from mid-sentence."""
    sentence_ends = (match.start() for match in SENTENCE_END_PATTERN.finditer(text))
    end_index = max([0, text.rfind("\n"), *sentence_ends])
    return text[:end_index].rstrip()


def _join_continuation(retained_text: str, continuation: str) -> str:
    """Append `continuation` without any leading lines that repeat lines of `retained_text`."""
    if not retained_text:
        return continuation
    retained_lines = {"", *map(str.strip, retained_text.splitlines())}
    new_lines = dropwhile(lambda line: line.strip() in retained_lines, continuation.splitlines())
    return "\n".join([retained_text, *new_lines])
