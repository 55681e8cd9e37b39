"""The main loop of the engine thread, which divides its time among requests."""

import queue
import time
from collections.abc import Callable
from concurrent.futures import InvalidStateError
from contextlib import suppress

import structlog

from engine.mlx.cache_pool import CachePool, PoolKey
from engine.mlx.requests import ActiveRequest
from engine.mlx.throughput import TIME_SLICE_SECONDS
from engine.model import ModelError, ModelResponse, Priority

log = structlog.get_logger()

SHUTDOWN_SAVE_TIMEOUT_SECONDS = 1.5


class Scheduler:
    """Gives each time slice to a request of the highest priority, and saves caches while there are no requests."""

    def __init__(self, pool: CachePool) -> None:
        self._pool = pool
        self._callbacks: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self.requests: list[ActiveRequest] = []
        self.slice_started_at: float | None = None

    def post_callback(self, callback: Callable[[], object] | None) -> None:
        """Schedule `callback` before the next time slice. None stops the scheduler. Any thread may call this."""
        self._callbacks.put(callback)

    def count_foreground_requests(self) -> int:
        """Return the number of requests with a higher priority than BACKGROUND. Any thread may call this."""
        return sum(request.priority < Priority.BACKGROUND for request in list(self.requests))

    def run(self) -> None:
        """Run callbacks and time slices until stopped, then fail the remaining requests and save the caches."""
        has_work = False
        while True:
            try:
                callback = self._callbacks.get(block=not has_work)
            except queue.Empty:
                has_work = self._run_slice()
                continue
            if callback is None:
                break
            callback()
            has_work = True
        for request in list(self.requests):
            self._finish_request(request, ModelError("The model has been closed."))
        deadline = time.monotonic() + SHUTDOWN_SAVE_TIMEOUT_SECONDS
        while time.monotonic() < deadline and self._pool.save_next_cache(deadline):
            pass

    def _run_slice(self) -> bool:
        """Advance one request or save one cache. Return False if there was no work."""
        cancelled_requests = [request for request in self.requests if request.result.cancelled()]
        for request in cancelled_requests:
            self._finish_request(request, ModelResponse(""))
        runnable_requests = self._list_runnable_requests()
        self._pool.active_keys = {request.pool_key for request in runnable_requests}
        self.slice_started_at = time.monotonic()
        try:
            if not runnable_requests:
                return self._pool.save_next_cache(time.monotonic() + TIME_SLICE_SECONDS)
            self._advance_request(_select_next_request(runnable_requests))
            return True
        except Exception:  # If the engine thread exited, every later request would wait forever.
            log.exception("prompt_cache_save_failed")
            return bool(self.requests)
        finally:
            self.slice_started_at = None

    def _list_runnable_requests(self) -> list[ActiveRequest]:
        """Return the highest-priority requests that fit in the memory budget together, at most one per cache.

        The oldest is always included, so requests can neither deadlock on memory nor repeatedly evict each other.
        """
        highest_priority = min((request.priority for request in self.requests), default=None)
        requests_by_key: dict[PoolKey, ActiveRequest] = {}
        available_bytes = self._pool.plan.cache_budget_bytes
        for request in self.requests:
            if request.priority != highest_priority or request.pool_key in requests_by_key:
                continue
            if request.required_bytes <= available_bytes or not requests_by_key:
                requests_by_key[request.pool_key] = request
                available_bytes -= request.required_bytes
        return list(requests_by_key.values())

    def _advance_request(self, request: ActiveRequest) -> None:
        try:
            request.submission.request.on_scheduled()
            started_at = time.monotonic()
            response = request.run_slice(started_at + TIME_SLICE_SECONDS)
            request.served_seconds += time.monotonic() - started_at
            if response:
                self._finish_request(request, response)
        except ModelError as error:
            self._finish_request(request, error)
        except Exception as error:  # The failure of one request must not stop the engine for the others.
            log.exception("engine_request_failed")
            self._pool.drop_cache(request.pool_key)
            message = f"The model failed ({type(error).__name__}): see the log, and try again."
            self._finish_request(request, ModelError(message))

    def _finish_request(self, request: ActiveRequest, outcome: ModelResponse | ModelError) -> None:
        self.requests.remove(request)
        if request.submission.is_erased():
            self._pool.drop_cache(request.pool_key)
        with suppress(InvalidStateError):  # The caller may have cancelled the future.
            if isinstance(outcome, ModelResponse):
                request.result.set_result(outcome)
            else:
                request.result.set_exception(outcome)


def _select_next_request(requests: list[ActiveRequest]) -> ActiveRequest:
    """Return the request with the lowest `served_seconds`.

    That value is raised to within one time slice of the highest, so that a new request cannot starve the others.
    """
    min_served_seconds = max(request.served_seconds for request in requests) - TIME_SLICE_SECONDS
    next_request = min(requests, key=lambda request: request.served_seconds)
    next_request.served_seconds = max(next_request.served_seconds, min_served_seconds)
    return next_request
