"""The pool of in-memory prompt caches, which share one memory budget."""

import time
from collections.abc import Collection

from engine.memory_plan import MemoryPlan
from engine.mlx.disk_cache import DiskCache
from engine.mlx.loaded_model import LoadedModel
from engine.mlx.prompt_cache import PromptCache
from engine.mlx.template import Tokens

type PoolKey = tuple[str, str]  # The elements are the tenant and the cache key.

MAX_HEADROOM_TOKENS = 4096
SHRINK_THRESHOLD_FACTOR = 3  # A cache shrinks when its spare capacity exceeds this multiple of the headroom.


class CachePool:
    """Finds the longest cached prefix of a prompt, in memory or on disk, and evicts caches to stay within budget."""

    def __init__(self, loaded_model: LoadedModel, plan: MemoryPlan, disk_cache: DiskCache) -> None:
        self._loaded_model = loaded_model
        self.plan = plan
        self.disk_cache = disk_cache
        self._caches: dict[PoolKey, PromptCache] = {}  # The least recently used cache comes first.
        self.active_keys: Collection[PoolKey] = ()  # These caches are evicted last.
        # Caches are allocated with spare capacity, so that most turns need no reallocation.
        self.headroom_tokens = min(MAX_HEADROOM_TOKENS, plan.context_window // 8)
        self._max_spare_tokens = SHRINK_THRESHOLD_FACTOR * self.headroom_tokens

    def get_required_bytes(self, token_count: int) -> int:
        """Return the maximum memory that is allocated to a cache of `token_count` tokens."""
        return self.plan.footprint.get_cache_bytes(min(self.plan.context_window, token_count + self._max_spare_tokens))

    def get_or_create(self, key: PoolKey) -> PromptCache:
        """Return the cache for `key`, and mark it as most recently used."""
        cache = self._caches.pop(key) if key in self._caches else PromptCache(self._loaded_model, *key)
        cache.is_released = False
        self._caches[key] = cache
        return cache

    def get_cached_length(self, tenant: str, tokens: Tokens) -> int:
        """Return the length of the longest prefix of `tokens` in memory or on disk. Any thread may call this."""
        memory_length = max((cache.get_reusable_length(tokens) for cache in self._list_caches(tenant)), default=0)
        return max(memory_length, self.disk_cache.find_prefix(tenant, tokens, memory_length).position)

    def restore_best_prefix(self, cache: PromptCache, tokens: Tokens, capacity: int, deadline: float) -> bool:
        """Fill `cache` with the longest cached prefix of `tokens`. Return False if that needs another time slice."""
        candidates = [cache, *self._list_caches(cache.tenant)]
        source = max(candidates, key=lambda candidate: candidate.get_reusable_length(tokens))
        reusable_length = source.get_reusable_length(tokens)
        saved_prefix = self.disk_cache.find_prefix(cache.tenant, tokens, reusable_length)
        if source is not cache:
            # A load from disk continues after the blocks that `cache` has, so a shorter fork would undo its progress.
            loaded_length = cache.get_common_prefix_length(tokens) if saved_prefix.position else 0
            if reusable_length > loaded_length:
                cache.fork_from(source, reusable_length)
        if not saved_prefix.position:
            cache.restore_to(reusable_length)
            return True
        cache.trim_to(cache.get_common_prefix_length(tokens))
        cache.retain_snapshots({*cache.persistent_positions, reusable_length})
        self.reserve_capacity(cache, capacity, deadline)
        if not self.disk_cache.load_prefix(cache, tokens, saved_prefix, deadline):
            return False
        return cache.get_reusable_length(tokens) >= saved_prefix.position

    def reserve_capacity(self, cache: PromptCache, token_count: int, deadline: float) -> None:
        """Size `cache` for `token_count` tokens and its snapshots, evicting other caches if the budget requires it."""
        token_count = min(token_count, self.plan.context_window)
        capacity = cache.capacity
        needs_resize = not token_count <= capacity <= token_count + self._max_spare_tokens
        if needs_resize:
            capacity = min(self.plan.context_window, token_count + self.headroom_tokens)
        other_caches = {key: other for key, other in self._caches.items() if other is not cache}
        other_bytes = sum(other.nbytes for other in other_caches.values())
        excess_bytes = other_bytes + self.plan.footprint.get_cache_bytes(capacity) - self.plan.cache_budget_bytes
        # Released caches are evicted first and those of running requests last. The stable sort keeps ties in LRU order.
        for key in sorted(other_caches, key=lambda key: (key in self.active_keys, not other_caches[key].is_released)):
            if excess_bytes > 0:
                excess_bytes -= other_caches[key].nbytes
                self._evict_cache(key, deadline)
        if needs_resize:
            cache.set_capacity(capacity)

    def save_next_cache(self, deadline: float) -> bool:
        """Work on saving the most recently used unsaved cache until `deadline`. Return False if there is none."""
        for cache in reversed(self._caches.values()):
            if not cache.is_evaluated:  # Its request was cancelled during a prefill step.
                cache.evaluate_pending(deadline)
                return True
            if cache.is_dirty:
                self.disk_cache.save_cache(cache, deadline)
                return True
        return False

    def release_cache(self, cache_key: str) -> None:
        """Mark the caches for `cache_key` to be evicted first."""
        for cache in self._caches.values():
            if cache.cache_key == cache_key:
                cache.is_released = True

    def drop_cache(self, key: PoolKey) -> None:
        """Remove a cache from memory without saving it."""
        self._caches.pop(key, None)

    def erase_caches(self, tenant: str) -> None:
        for cache in self._list_caches(tenant):
            self.drop_cache((tenant, cache.cache_key))
        self.disk_cache.erase_caches(tenant)

    def _list_caches(self, tenant: str) -> list[PromptCache]:
        return [cache for cache in list(self._caches.values()) if cache.tenant == tenant]

    def _evict_cache(self, key: PoolKey, deadline: float) -> None:
        cache = self._caches.pop(key)
        if len(cache) < max(cache.persistent_positions, default=0):  # Preserve the progress of an unfinished prefill.
            cache.persistent_positions = {*cache.persistent_positions, len(cache)}
            cache.take_snapshot()
        # After the deadline, repeating the prefill later is better than delaying the running request.
        if cache.is_dirty and time.monotonic() < deadline:
            self.disk_cache.save_cache(cache, deadline)
