"""The in-process model. MLX arrays are bound to the thread that created them, so one engine thread owns all of them."""

import asyncio
import atexit
import ctypes
import threading
import time
from collections import Counter
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import structlog

from engine import catalog
from engine.catalog import resolve_sampling_params
from engine.mlx.cache_files import erase_tenant_files
from engine.model import (
    BackendUnavailable,
    ContextLengthError,
    DiskFullError,
    EventCallback,
    InvalidImageError,
    ModelConnectionError,
    ModelError,
    ModelProfile,
    ModelRequest,
    ModelResponse,
    ModelStatus,
    StreamEvent,
)
from engine.streaming import stream_events

if TYPE_CHECKING:
    from engine.mlx.requests import ActiveRequest
    from engine.mlx.runtime import MlxRuntime

log = structlog.get_logger()

# A factory is called once per response, and returns a function from logits to a token.
type SamplerFactory = Callable[[ModelRequest], Callable[[Any], Any]]

NO_NETWORK_MESSAGE = "waiting for the network, to download the model"
DISK_FULL_MESSAGE = "waiting for space on the full disk, to download the model"
INITIAL_DOWNLOAD_DELAY_SECONDS = 10
MAX_DOWNLOAD_DELAY_SECONDS = 300
LOAD_POLL_INTERVAL_SECONDS = 0.05
CLOSE_TIMEOUT_SECONDS = 3


def preload_openblas() -> bool:
    """Load the system's OpenBLAS on the CPU backend, and return whether it was loaded. Call this before importing MLX.

    The BLAS that is bundled with MLX's Linux wheel is ten times slower.
    """
    if catalog.is_cpu_backend():
        with suppress(OSError):
            ctypes.CDLL("libopenblas.so.0", ctypes.RTLD_GLOBAL)
            return True
    return False


class MlxModel:
    """Implements `Model` for the event loop by tokenizing requests and submitting them to the engine thread."""

    def __init__(
        self,
        name: str,
        cache_directory: Path,
        *,
        context_window: int | None = None,
        cache_memory_bytes: int | None = None,
        cache_disk_bytes: int = 20 * 10**9,
        wire_memory: bool = False,
        sampler_factory: SamplerFactory | None = None,
    ) -> None:
        """Configure the model without loading it. `sampler_factory` overrides the model card's sampling."""
        self._name = name
        self._cache_directory = cache_directory
        self._sampler_factory = sampler_factory
        self._runtime_options = (context_window, cache_memory_bytes, cache_disk_bytes, wire_memory)
        self._thread = threading.Thread(target=self._run_engine, name="engine", daemon=True)
        self._load_result: Future[MlxRuntime] = Future()
        self._runtime: MlxRuntime | None = None
        self._closing = threading.Event()
        # A request compares its tenant's count with the initial value to detect an erasure after its submission.
        self._erasure_counts: Counter[str] = Counter()
        self._state = "not loaded"

    async def wait_until_ready(
        self, on_unavailable: Callable[[BackendUnavailable], None] = lambda _: None
    ) -> ModelProfile:
        runtime = await self._ensure_runtime(on_unavailable)
        return runtime.profile

    def stream_response(self, request: ModelRequest) -> AsyncGenerator[StreamEvent]:
        return stream_events(partial(self._submit_request, request))

    async def warm_cache(self, request: ModelRequest) -> None:
        await self._submit_request(request, None)

    async def estimate_prefill_seconds(self, request: ModelRequest) -> float:
        runtime = await self._ensure_runtime()

        def estimate_seconds() -> float:
            template = runtime.loaded_model.template
            has_user_message = any(message.role == "user" for message in request.messages)
            prompt = template.tokenize_prompt(request) if has_user_message else template.tokenize_history(request)
            cached_length = runtime.pool.get_cached_length(request.tenant, prompt.tokens)
            prefill_seconds = runtime.throughput.estimate_prefill_seconds(cached_length, len(prompt.tokens))
            # The vision tower needs about as much compute for an image as the language model does for its tokens.
            image_token_count = sum(len(span.image) for span in prompt.images if span.end > cached_length)
            return prefill_seconds + runtime.throughput.estimate_prefill_seconds(0, image_token_count)

        return await asyncio.to_thread(estimate_seconds)

    def release_cache(self, cache_key: str) -> None:
        if runtime := self._runtime:
            runtime.scheduler.post_callback(partial(runtime.pool.release_cache, cache_key))

    async def erase_caches(self, tenant: str) -> None:
        self._erasure_counts[tenant] += 1
        runtime = self._runtime
        if runtime and not self._closing.is_set():
            runtime.loaded_model.template.erase_caches(tenant)
            await self._on_thread(runtime, partial(runtime.erase_caches, tenant))
        # The files must also be deleted when the model is not loaded.
        await asyncio.to_thread(erase_tenant_files, self._cache_directory, tenant)

    async def measure_restore_divergence(self) -> float:
        """Return the total variation distance between the next-token distributions of a restored and a cold cache."""
        runtime = await self._ensure_runtime()
        return await self._on_thread(runtime, runtime.measure_restore_divergence)

    def get_status(self) -> ModelStatus:
        runtime = self._runtime
        if not runtime:
            return ModelStatus(self._name, self._state)
        slice_started_at = runtime.scheduler.slice_started_at
        return ModelStatus(
            self._name,
            self._state,
            profile=runtime.profile,
            prompt_tps=runtime.throughput.prompt_tps,
            generation_tps=runtime.throughput.generation_tps,
            queued_count=runtime.scheduler.count_foreground_requests(),
            slice_elapsed_seconds=time.monotonic() - slice_started_at if slice_started_at else 0,
        )

    async def close(self) -> None:
        self._closing.set()
        atexit.unregister(self._stop_engine)
        await asyncio.to_thread(self._stop_engine)

    def _stop_engine(self) -> None:
        self._closing.set()
        if runtime := self._runtime:
            runtime.scheduler.post_callback(None)
        if runtime or self._state == "loading":
            self._thread.join(CLOSE_TIMEOUT_SECONDS)

    async def _ensure_runtime(self, on_unavailable: Callable[[BackendUnavailable], None] | None = None) -> MlxRuntime:
        """Start the engine thread if necessary, and wait for the model to load. Call `on_unavailable` at most once."""
        if self._thread.ident is None:
            self._thread.start()
            atexit.register(self._stop_engine)  # A thread that is inside MLX at interpreter exit aborts the process.
        while not self._load_result.done():
            state = self._state
            if on_unavailable and state in (NO_NETWORK_MESSAGE, DISK_FULL_MESSAGE):
                on_unavailable(BackendUnavailable(state))
                on_unavailable = None
            await asyncio.sleep(LOAD_POLL_INTERVAL_SECONDS)
        return self._load_result.result()

    async def _submit_request(self, request: ModelRequest, on_event: EventCallback | None) -> ModelResponse:
        """Run `request` on the engine thread. If `on_event` is None, only warm its cache and generate nothing."""
        loop = asyncio.get_running_loop()
        initial_erasure_count = self._erasure_counts[request.tenant]
        runtime = await self._ensure_runtime(on_event)

        def forward_event(event: StreamEvent) -> None:
            if on_event and not loop.is_closed():
                loop.call_soon_threadsafe(on_event, event)

        def is_erased() -> bool:
            return self._erasure_counts[request.tenant] != initial_erasure_count

        threadsafe_on_event = forward_event if on_event else None
        active_request = await asyncio.to_thread(
            self._build_active_request, runtime, request, threadsafe_on_event, is_erased
        )
        self._post_callback(runtime, partial(runtime.scheduler.requests.append, active_request))
        try:
            return await asyncio.wrap_future(active_request.result)
        except InvalidImageError:
            # The template has cached the tokens of the file's previous contents.
            runtime.loaded_model.template.erase_caches(request.tenant)
            raise

    def _build_active_request(
        self, runtime: MlxRuntime, request: ModelRequest, on_event: EventCallback | None, is_erased: Callable[[], bool]
    ) -> ActiveRequest:
        from engine.mlx.generation import GenerationState
        from engine.mlx.generation_request import GenerationRequest
        from engine.mlx.requests import CacheWarmRequest, Submission
        from engine.mlx.sampler import Sampler

        template = runtime.loaded_model.template
        context_window = runtime.plan.context_window
        prompt = template.tokenize_prompt(request) if on_event else template.tokenize_history(request)
        if len(prompt.tokens) >= context_window:
            raise ContextLengthError(len(prompt.tokens), context_window)
        submission = Submission(request, prompt, on_event or (lambda _: None), is_erased)
        if not on_event:
            return CacheWarmRequest(submission, runtime.pool, runtime.throughput)
        if self._sampler_factory:
            sampler = self._sampler_factory(request)
        else:
            sampler = Sampler(resolve_sampling_params(self._name, request))
        generation = GenerationState(template, request, prompt, context_window)
        return GenerationRequest(submission, runtime.pool, runtime.throughput, generation, sampler)

    async def _on_thread[T](self, runtime: MlxRuntime, function: Callable[[], T]) -> T:
        """Call `function` on the engine thread between two time slices, and return its result."""
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()
        self._post_callback(runtime, partial(_resolve_future, future, function))
        return await asyncio.wrap_future(future)

    def _post_callback(self, runtime: MlxRuntime, callback: Callable[[], None]) -> None:
        if self._closing.is_set():
            raise ModelError("The model has been closed.")
        runtime.scheduler.post_callback(callback)

    def _run_engine(self) -> None:
        _resolve_future(self._load_result, self._load_runtime)
        if self._runtime:
            if self._closing.is_set():  # The model was closed while it was loading.
                self._runtime.scheduler.post_callback(None)
            self._runtime.run()

    def _load_runtime(self) -> MlxRuntime:
        try:
            model_directory = self._resolve_model_directory()
            self._state = "loading"
            preload_openblas()
            from engine.mlx.runtime import load_runtime

            self._runtime = load_runtime(model_directory, self._cache_directory, *self._runtime_options)
        except ModelError as error:
            log.warning("model_load_failed", error=str(error))
            self._state = str(error)
            raise
        except Exception as error:  # For example, MLX may be unavailable on this platform.
            log.exception("model_load_failed")
            self._state = (
                f"MLX cannot run the model here ({type(error).__name__}): see the log, or set PINYON_MODEL_URL."
            )
            raise ModelError(self._state) from error
        self._state = "ready"
        return self._runtime

    def _resolve_model_directory(self) -> Path:
        """Return the model's directory. If the model is not on disk, download it, retrying until `close` is called."""
        self._state = "loading"
        if model_directory := catalog.find_local_directory(self._name):
            return model_directory
        delay_seconds = INITIAL_DOWNLOAD_DELAY_SECONDS
        while not self._closing.is_set():
            self._state = "downloading"
            try:
                return catalog.download_snapshot(self._name)
            except ModelConnectionError as error:
                log.warning("model_download_failed", error=str(error), delay_seconds=delay_seconds)
                self._state = DISK_FULL_MESSAGE if isinstance(error, DiskFullError) else NO_NETWORK_MESSAGE
            self._closing.wait(delay_seconds)
            # Back off exponentially, because every attempt downloads its incomplete files from the beginning.
            delay_seconds = min(2 * delay_seconds, MAX_DOWNLOAD_DELAY_SECONDS)
        raise ModelError("The model has been closed.")


def _resolve_future[T](future: Future[T], function: Callable[[], T]) -> None:
    """Call `function`, and store its result or exception in `future`."""
    try:
        future.set_result(function())
    except Exception as error:  # The exception is raised again where the future is awaited.
        future.set_exception(error)
