"""Assembles the components of the MLX engine on the thread that owns them."""

import time
from dataclasses import dataclass, replace
from pathlib import Path

import mlx.core as mx
import structlog

from engine import catalog
from engine.memory_plan import MemoryPlan, get_usable_memory_bytes
from engine.mlx.cache_files import CacheFiles
from engine.mlx.cache_pool import CachePool
from engine.mlx.disk_cache import DiskCache
from engine.mlx.loaded_model import LoadedModel
from engine.mlx.prompt_cache import PromptCache
from engine.mlx.scheduler import Scheduler
from engine.mlx.throughput import ThroughputEstimator
from engine.model import ModelProfile

log = structlog.get_logger()

_SAMPLE_TEXT = "The ferry leaves at nine, so we should pack tonight and take the early bus to the harbour. " * 4


@dataclass(frozen=True)
class MlxRuntime:
    """The engine components that exist once the weights are loaded."""

    loaded_model: LoadedModel
    plan: MemoryPlan
    throughput: ThroughputEstimator
    pool: CachePool
    scheduler: Scheduler

    @property
    def profile(self) -> ModelProfile:
        return ModelProfile(self.plan.context_window, self.loaded_model.template.supports_images)

    def erase_caches(self, tenant: str) -> None:
        self.pool.erase_caches(tenant)
        if self.loaded_model.vision_encoder:
            self.loaded_model.vision_encoder.erase_caches(tenant)

    def run(self) -> None:
        """Run the scheduler until it is stopped."""
        self.scheduler.run()
        # If the streams are left to the thread's exit, their cleanup races with Python's and can abort the process.
        mx.clear_streams()

    def measure_restore_divergence(self) -> float:
        """Return the total variation distance between the next-token distributions of a restored and a cold cache."""
        template = self.loaded_model.template
        tokens = template.encode_text(_SAMPLE_TEXT)
        prefix = tokens[:-3]
        suffix = tokens[len(prefix) :]
        cold_cache = PromptCache(self.loaded_model)
        restored_cache = PromptCache(self.loaded_model)
        caches = (cold_cache, restored_cache)
        # Both caches use the same prefill steps, because bfloat16 rounding on a GPU depends on the step size.
        for cache in caches:
            cache.prefill_tokens(prefix)
        restored_cache.take_snapshot()
        restored_cache.prefill_tokens(template.encode_text("def f(x): return 2 ** x"))
        restored_cache.restore_to(len(prefix))
        logits_by_cache = [cache.compute_logits(mx.array(suffix))[-1] for cache in caches]
        expected, actual = (mx.softmax(logits.astype(mx.float32)) for logits in logits_by_cache)
        return float(mx.abs(expected - actual).sum() / 2)


def load_runtime(
    model_directory: Path,
    cache_directory: Path,
    context_window: int | None,
    cache_memory_bytes: int | None,
    cache_disk_bytes: int,
    wire_memory: bool,
) -> MlxRuntime:
    """Load the model and plan its memory. Raise ModelError if it cannot be loaded or does not fit."""
    estimated_footprint = catalog.estimate_footprint(model_directory)
    # Planning from the files alone rejects an oversized model before loading its weights makes the machine swap.
    initial_plan = catalog.plan_host_memory(estimated_footprint, context_window, cache_memory_bytes)
    mx.set_cache_limit(initial_plan.buffer_cache_bytes)
    loaded_model = LoadedModel(model_directory)
    measured_footprint = replace(
        estimated_footprint,
        weight_bytes=loaded_model.weight_bytes,
        kv_bytes_per_token=loaded_model.kv_bytes_per_token,
        snapshot_bytes=loaded_model.snapshot_bytes,
    )
    plan = catalog.plan_host_memory(measured_footprint, context_window, cache_memory_bytes)
    if wire_memory and mx.metal.is_available():
        usable_bytes = get_usable_memory_bytes(catalog.get_total_memory_bytes(), catalog.get_gpu_working_set_bytes())
        mx.set_wired_limit(usable_bytes)
    log.info(
        "model_loaded",
        context_window=plan.context_window,
        requested_context_window=context_window,
        cache_budget_bytes=plan.cache_budget_bytes,
    )
    disk_cache = DiskCache(CacheFiles(cache_directory, loaded_model.fingerprint, cache_disk_bytes))
    pool = CachePool(loaded_model, plan, disk_cache)
    return MlxRuntime(loaded_model, plan, _calibrate_throughput(loaded_model), pool, Scheduler(pool))


def _calibrate_throughput(loaded_model: LoadedModel) -> ThroughputEstimator:
    """Return an estimator that is initialized with the duration of one short prefill."""
    throughput = ThroughputEstimator()
    tokens = loaded_model.template.encode_text(_SAMPLE_TEXT)
    started_at = time.monotonic()
    cache = PromptCache(loaded_model)
    cache.prefill_tokens(tokens)
    cache.evaluate_pending()
    throughput.record_prefill(0, len(tokens), time.monotonic() - started_at)
    return throughput
