"""Incremental storage of prompt caches on disk.

Keys and values are stored in blocks, each named by a hash of all tokens up to its end. A turn therefore writes only its
new blocks, and a tenant's caches share their common prefix. A snapshot file holds the recurrent state and the final,
partial block.
"""

import hashlib
import re
import time
from dataclasses import dataclass
from typing import NamedTuple

from engine.mlx.cache_files import CHECKSUM_BYTES, CacheFiles, hash_name
from engine.mlx.prompt_cache import PromptCache
from engine.mlx.template import Tokens

BLOCK_TOKENS = 512
# The fields are the tenant hash, the token hash, the position and the cache key hash.
_SNAPSHOT_NAME_PATTERN = re.compile(r"(\w+)-\w+-(\d+)-(\w+)")


@dataclass(frozen=True)
class SavedPrefix:
    """The files that restore a cache up to `position`: the blocks in order, then the snapshot."""

    position: int = 0
    file_names: tuple[str, ...] = ()


class _SnapshotFile(NamedTuple):
    position: int
    cache_key_hash: str  # Identifies the cache that saved the file.
    name: str


class _FileSpan(NamedTuple):
    """The token range that a block file or snapshot file stores."""

    start: int
    end: int
    payload_bytes: int


class _FileNames:
    """The names of the files that store one token sequence of a tenant."""

    def __init__(self, tenant: str, tokens: Tokens) -> None:
        self._tenant_hash = hash_name(tenant)
        self._tokens = tokens
        self.block_names: list[str] = []
        for end in range(BLOCK_TOKENS, len(tokens) + 1, BLOCK_TOKENS):
            self.block_names.append(self._build_span_name(end - BLOCK_TOKENS, end))

    def get_snapshot_name(self, position: int, cache_key_hash: str) -> str:
        span_name = self._build_span_name(position - position % BLOCK_TOKENS, position)
        return f"{span_name}-{position}-{cache_key_hash}"

    def _build_span_name(self, start: int, end: int) -> str:
        previous_name = self.block_names[start // BLOCK_TOKENS - 1] if start else ""
        digest = hashlib.sha256(previous_name.encode() + self._tokens[start:end].tobytes()).hexdigest()
        return f"{self._tenant_hash}-{digest[:32]}"


class DiskCache:
    """Saves and loads prompt caches, one time slice per call."""

    def __init__(self, files: CacheFiles) -> None:
        self._files = files

    def find_prefix(self, tenant: str, tokens: Tokens, after_position: int = 0) -> SavedPrefix:
        """Return the longest fully saved prefix of `tokens` that ends after `after_position`, or an empty prefix.

        Any thread may call this.
        """
        snapshots = [
            snapshot for snapshot in self._list_snapshots(tenant) if after_position < snapshot.position <= len(tokens)
        ]
        snapshots.sort(reverse=True)
        max_position = snapshots[0].position if snapshots else 0
        file_names = _FileNames(tenant, tokens[:max_position])
        for position, cache_key_hash, name in snapshots:
            if name != file_names.get_snapshot_name(position, cache_key_hash):
                continue
            block_names = file_names.block_names[: position // BLOCK_TOKENS]
            if all(block_name in self._files.file_sizes for block_name in block_names):
                return SavedPrefix(position, (*block_names, name))
        return SavedPrefix()

    def load_prefix(self, cache: PromptCache, tokens: Tokens, saved_prefix: SavedPrefix, deadline: float) -> bool:
        """Load the files that `cache` lacks, until `deadline`. Return False if one is missing or corrupt."""
        common_length = min(cache.get_common_prefix_length(tokens), saved_prefix.position)
        cache.trim_to(common_length // BLOCK_TOKENS * BLOCK_TOKENS)
        for name in saved_prefix.file_names[len(cache) // BLOCK_TOKENS :]:
            data = self._files.read_file(name)
            if data is None:
                return False
            end = min(len(cache) + BLOCK_TOKENS, saved_prefix.position)
            is_snapshot = name == saved_prefix.file_names[-1]
            cache.append_serialized_span(tokens[len(cache) : end], data, include_state=is_snapshot)
            if time.monotonic() > deadline:
                break
        return True

    def save_cache(self, cache: PromptCache, deadline: float) -> None:
        """Write the missing files until `deadline`. Afterwards, `cache.is_dirty` is True if another call is needed."""
        cache.is_dirty = False  # A failed save is not retried before the next turn.
        file_names = _FileNames(cache.tenant, cache.tokens)
        spans = self._plan_files(cache, file_names)
        # The reverse order makes the size limit evict a cache's last blocks before its first.
        self._files.touch_files(reversed(spans))
        missing_names = [name for name in spans if name not in self._files.file_sizes]
        for name in missing_names:
            start, end, payload_bytes = spans[name]
            is_snapshot = end - start < BLOCK_TOKENS
            buffers = cache.serialize_span(start, end, include_state=is_snapshot)
            if not self._files.write_file(name, payload_bytes, buffers):
                return
            if time.monotonic() > deadline:
                cache.is_dirty = True
                return
        self._remove_stale_snapshots(cache, file_names)

    def erase_caches(self, tenant: str) -> None:
        prefix = f"{hash_name(tenant)}-"
        self._files.remove_files([name for name in self._files.file_sizes if name.startswith(prefix)])

    def _plan_files(self, cache: PromptCache, file_names: _FileNames) -> dict[str, _FileSpan]:
        """Return the spans to store by file name, for as many of the cache's snapshots as fit in the size limit."""
        bytes_per_token = cache.loaded_model.kv_bytes_per_token
        cache_key_hash = hash_name(cache.cache_key)
        other_snapshot_stems = {
            snapshot.name.removesuffix(snapshot.cache_key_hash)
            for snapshot in self._list_snapshots(cache.tenant)
            if snapshot.cache_key_hash != cache_key_hash
        }
        spans: dict[str, _FileSpan] = {}
        for position in sorted(cache.snapshots.keys() & cache.persistent_positions):
            is_duplicate = file_names.get_snapshot_name(position, "") in other_snapshot_stems
            if is_duplicate and position < max(cache.persistent_positions):
                continue  # Another cache has saved this snapshot, and only the newest one is worth a second copy.
            extended_spans = spans | {
                name: _FileSpan(index * BLOCK_TOKENS, (index + 1) * BLOCK_TOKENS, BLOCK_TOKENS * bytes_per_token)
                for index, name in enumerate(file_names.block_names[: position // BLOCK_TOKENS])
            }
            tail_length = position % BLOCK_TOKENS
            payload_bytes = tail_length * bytes_per_token + cache.loaded_model.snapshot_bytes
            snapshot_name = file_names.get_snapshot_name(position, cache_key_hash)
            extended_spans[snapshot_name] = _FileSpan(position - tail_length, position, payload_bytes)
            if sum(span.payload_bytes + CHECKSUM_BYTES for span in extended_spans.values()) > self._files.max_bytes:
                break
            spans = extended_spans
        return spans

    def _remove_stale_snapshots(self, cache: PromptCache, file_names: _FileNames) -> None:
        if max(cache.persistent_positions, default=0) not in cache.snapshots:
            return  # Until the newest snapshot is saved, the old ones are the best available.
        cache_key_hash = hash_name(cache.cache_key)
        current_names = {
            file_names.get_snapshot_name(position, cache_key_hash) for position in cache.persistent_positions
        }
        saved_names = {
            snapshot.name
            for snapshot in self._list_snapshots(cache.tenant)
            if snapshot.cache_key_hash == cache_key_hash
        }
        self._files.remove_files(saved_names - current_names)

    def _list_snapshots(self, tenant: str) -> list[_SnapshotFile]:
        tenant_hash = hash_name(tenant)
        names = [name for name in list(self._files.file_sizes) if name.startswith(tenant_hash)]
        matches = map(_SNAPSHOT_NAME_PATTERN.fullmatch, names)
        return [_SnapshotFile(int(match[2]), match[3], match[0]) for match in matches if match]
