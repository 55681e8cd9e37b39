"""A size-limited directory of checksummed prompt cache files. A lost or corrupt file only costs a repeated prefill."""

import hashlib
import os
import shutil
import zlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import structlog

from runtime.files import atomic_write

log = structlog.get_logger()

FORMAT_VERSION = 1
CHECKSUM_BYTES = 4
SUBDIRECTORY = "prompts"
MIN_FREE_DISK_BYTES = 2**30  # The cache leaves this much disk space for the database.


def hash_name(name: str) -> str:
    """Return the hash that represents a tenant or a cache key in file names, which start with the tenant's hash."""
    return hashlib.sha256(name.encode()).hexdigest()[:12]


def erase_tenant_files(cache_directory: Path, tenant: str) -> None:
    """Delete a tenant's files for every model, loaded or not, including partial files left by a crash."""
    for path in cache_directory.glob(f"{SUBDIRECTORY}/*/*{hash_name(tenant)}-*"):
        path.unlink(missing_ok=True)


class CacheFiles:
    """The cache directory of one model. Opening it deletes the directories of other models and format versions."""

    def __init__(self, cache_directory: Path, fingerprint: str, max_bytes: int) -> None:
        self._directory = cache_directory / SUBDIRECTORY / f"{FORMAT_VERSION}-{fingerprint}"
        self.max_bytes = max_bytes
        self.file_sizes: dict[str, int] = {}  # The least recently used file comes first.
        for stale_directory in set(self._directory.parent.glob("*")) - {self._directory}:
            shutil.rmtree(stale_directory, ignore_errors=True)
        with suppress(OSError):
            for path in sorted(self._directory.iterdir(), key=lambda path: path.lstat().st_mtime_ns):
                self.file_sizes[path.name] = path.lstat().st_size
        self.remove_files([name for name in self.file_sizes if name.endswith(".partial")])
        self._reserve_space(0)

    def read_file(self, name: str) -> memoryview | None:
        """Return the file's payload. If the file is unreadable or corrupt, delete it and return None."""
        with suppress(OSError):
            data = memoryview((self._directory / name).read_bytes())
            payload = data[:-CHECKSUM_BYTES]
            expected_checksum = zlib.crc32(payload, self._compute_checksum_seed(name))
            if data[-CHECKSUM_BYTES:] == expected_checksum.to_bytes(CHECKSUM_BYTES):
                return payload
        log.warning("prompt_cache_file_discarded")
        self.remove_files([name])
        return None

    def write_file(self, name: str, payload_bytes: int, buffers: Iterable[memoryview]) -> bool:
        """Write `buffers` followed by their checksum, and return whether that succeeded.

        There is no fsync, because the checksum detects corruption after a power failure.
        """
        checksum = self._compute_checksum_seed(name)
        try:
            self._directory.mkdir(parents=True, exist_ok=True, mode=0o700)
            if not self._reserve_space(payload_bytes + CHECKSUM_BYTES):
                return False
            with atomic_write(self._directory / name, fsync=False) as partial_path, partial_path.open("wb") as file:
                for buffer in buffers:
                    file.write(buffer)
                    checksum = zlib.crc32(buffer, checksum)
                file.write(checksum.to_bytes(CHECKSUM_BYTES))
        except OSError as error:
            log.warning("prompt_cache_save_failed", error=error.strerror)
            return False
        self.file_sizes[name] = payload_bytes + CHECKSUM_BYTES
        return True

    def touch_files(self, names: Iterable[str]) -> None:
        """Mark the files as most recently used, in the order of `names`. Unknown names are ignored."""
        for name in names:
            if name not in self.file_sizes:
                continue
            try:
                os.utime(self._directory / name)
                self.file_sizes[name] = self.file_sizes.pop(name)
            except OSError:
                del self.file_sizes[name]

    def remove_files(self, names: Iterable[str]) -> None:
        for name in names:
            self.file_sizes.pop(name, None)
            with suppress(OSError):
                (self._directory / name).unlink()

    def _compute_checksum_seed(self, name: str) -> int:
        """Derive the seed from the path, so that an intact file with another name or model fails its checksum."""
        return zlib.crc32(f"{self._directory.name}/{name}".encode(errors="replace"))

    def _reserve_space(self, required_bytes: int) -> bool:
        """Evict the least recently used files until `required_bytes` fit, and return whether they do."""
        used_bytes = sum(self.file_sizes.values())
        limit_bytes = self.max_bytes
        if required_bytes:
            free_bytes = shutil.disk_usage(self._directory).free
            limit_bytes = min(limit_bytes, used_bytes + free_bytes - MIN_FREE_DISK_BYTES)
        while self.file_sizes and used_bytes + required_bytes > limit_bytes:
            oldest_name = next(iter(self.file_sizes))
            used_bytes -= self.file_sizes[oldest_name]
            self.remove_files([oldest_name])
        return required_bytes <= limit_bytes
