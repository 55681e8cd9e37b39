"""The `Model` protocol and its requests, stream events and errors. Other packages use a model only through these."""

from collections.abc import AsyncGenerator, Callable, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path
from typing import Any, Literal, Protocol

from runtime.errors import PinyonError


class ModelError(PinyonError):
    """A model operation failed, and a retry cannot succeed. The message states the cause and the fix."""


class ContextLengthError(ModelError):
    """The prompt exceeds the context window. `token_count` and `context_window` are set if the backend reports them."""

    def __init__(self, token_count: int | None = None, context_window: int | None = None) -> None:
        super().__init__("The prompt is longer than the model's window.")
        self.token_count = token_count
        self.context_window = context_window


class RequestRejectedError(ModelError):
    """The server rejected the request for an unrecognized reason."""


class InvalidImageError(ModelError):
    """The image at `path` cannot be passed to the model. The request can be retried without it."""

    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(f"The picture {path.name} {reason}.")
        self.path = path


class ModelConnectionError(ModelError):
    """The server or the model hub is unreachable.

    A `Model` retries internally, so callers receive this error only from `catalog.download_snapshot`.
    """


class DiskFullError(ModelConnectionError):
    """The disk has too little space for a download. It is retried like a connection error."""


class Priority(IntEnum):
    """The scheduling priority of a request. A lower value runs first and preempts a higher one."""

    INTERACTIVE = 0
    SCHEDULED = 1
    BACKGROUND = 2


@dataclass(frozen=True)
class ToolSchema:
    name: str
    description: str
    parameters: Mapping[str, Any] = field(hash=False)


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: Mapping[str, Any] = field(hash=False)
    error: str = ""  # If set, the call is malformed: it is not executed, and this text is returned to the model.


@dataclass(frozen=True)
class ModelMessage:
    role: Literal["system", "user", "assistant", "tool"]
    text: str
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str = ""
    image_paths: tuple[Path, ...] = ()  # The images must already be upright and have no transparency.


@dataclass(frozen=True)
class SamplingParams:
    """Sampling parameters. None selects the value from the model card."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    presence_penalty: float | None = None


@dataclass(frozen=True)
class ModelRequest:
    messages: tuple[ModelMessage, ...]  # The first one is the only system message.
    tenant: str  # Prompt caches are shared within a tenant, and never between tenants.
    cache_key: str  # The request may modify the prompt cache with this key. It only copies from other caches.
    tools: tuple[ToolSchema, ...] = ()
    priority: Priority = Priority.INTERACTIVE
    max_tokens: int = 4096  # Thinking tokens do not count toward this limit.
    max_thinking_tokens: int = 0  # 0 disables thinking.
    sampling: SamplingParams = SamplingParams()
    response_prefix: str = ""  # The output of an interrupted attempt. The `ModelResponse` is complete in any case.
    # The backend calls this from any thread whenever it switches to the request, so that a crash can be attributed.
    on_scheduled: Callable[[], None] = field(default=lambda: None, compare=False)


@dataclass(frozen=True)
class TokenUsage:
    """The token counts that the backend reports for one request."""

    prompt_tokens: int = 0  # This is 0 if the backend reports no usage.
    cached_tokens: int = 0
    output_tokens: int = 0


@dataclass(frozen=True)
class PrefillProgress:
    """The progress of prefill through the uncached part of the prompt."""

    processed_tokens: int
    total_tokens: int


@dataclass(frozen=True)
class BackendUnavailable:
    """The backend is unreachable, and the operation is being retried."""

    reason: str


@dataclass(frozen=True)
class PartialText:
    """The cumulative response text, without thinking or tool calls. It restarts after a retry."""

    text: str


@dataclass(frozen=True)
class PartialToolCalls:
    """The tool calls completed so far. Only background requests receive this, to resume after an interruption."""

    tool_calls: tuple[ToolCall, ...]


@dataclass(frozen=True)
class Preempted:
    """A request with a higher priority took this request's server slot, so the response will restart."""


type FinishReason = Literal["stop", "length", "loop"]


@dataclass(frozen=True)
class ModelResponse:
    """The complete response, without thinking."""

    text: str
    tool_calls: tuple[ToolCall, ...] = ()
    finish_reason: FinishReason = "stop"
    usage: TokenUsage = TokenUsage()


type StreamEvent = PrefillProgress | BackendUnavailable | PartialText | PartialToolCalls | Preempted | ModelResponse
type EventCallback = Callable[[StreamEvent], None]


@dataclass(frozen=True)
class ModelProfile:
    """The limits and capabilities of a model and its backend."""

    context_window: int
    supports_images: bool = False
    supports_response_prefix: bool = True  # If true, generation continues from `ModelRequest.response_prefix`.
    has_single_prompt_cache: bool = False  # If true, prefilling a prompt evicts the previous one.


@dataclass(frozen=True)
class ModelStatus:
    """The current state of a model, for /status, the watchdog and retrieval."""

    name: str
    state: str  # This is "ready", or a short user-facing reason why the model is not ready.
    profile: ModelProfile | None = None
    prompt_tps: float = 0  # Both throughputs are recent tokens per second, and 0 until measured.
    generation_tps: float = 0
    queued_count: int = 0  # This counts running and waiting requests, except those with background priority.
    slice_elapsed_seconds: float = 0  # The age of the current time slice is 0 if the model is idle, loading or remote.


class Model(Protocol):
    """A language model, either in this process or behind a server."""

    async def wait_until_ready(
        self, on_unavailable: Callable[[BackendUnavailable], None] = lambda _: None
    ) -> ModelProfile:
        """Load the model or connect to it if necessary, and return its profile.

        Report connection failures to `on_unavailable` and retry. Raise ModelError for any other failure.
        """

    def stream_response(self, request: ModelRequest) -> AsyncGenerator[StreamEvent]:
        """Stream events that end with one `ModelResponse`.

        Closing the stream cancels the request. The tokens that were already prefilled stay cached.
        """

    async def warm_cache(self, request: ModelRequest) -> None:
        """Prefill and save the prompt cache, so that the next turn prefills only its new tokens."""

    async def estimate_prefill_seconds(self, request: ModelRequest) -> float:
        """Return the estimated prefill time of the uncached part of the prompt, or 0 if it is unknown."""

    def release_cache(self, cache_key: str) -> None:
        """Mark a prompt cache as no longer needed, so that it is evicted first."""

    async def erase_caches(self, tenant: str) -> None:
        """Delete every cache of `tenant` from memory and disk."""

    def get_status(self) -> ModelStatus: ...

    async def close(self) -> None: ...
