"""Opens, closes and deletes the Chroma store. This module runs in the vector worker."""

import shutil
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit


class ChromaStore:
    """A Chroma database on the server at `url`, or in `directory` if `url` is empty."""

    def __init__(self, directory: Path, url: str) -> None:
        self.directory = directory
        self.url = url
        self._client: Any = None

    def open_client(self) -> Any:
        import chromadb

        settings = chromadb.Settings(anonymized_telemetry=False)
        if self.url:
            self._client = chromadb.HttpClient(self.url, ssl=urlsplit(self.url).scheme == "https", settings=settings)
        else:
            self.directory.mkdir(parents=True, exist_ok=True, mode=0o700)
            self._client = chromadb.PersistentClient(self.directory, settings)
        return self._client

    def is_deleted(self) -> bool:
        """Return whether the local database was deleted while the client had it open."""
        return bool(self._client) and not self.url and not (self.directory / "chroma.sqlite3").exists()

    def close(self) -> None:
        from chromadb.api.shared_system_client import SharedSystemClient

        if self._client:
            self._client.close()
            self._client = None
        SharedSystemClient.clear_system_cache()  # Chroma caches even a client that failed to open.

    def delete_directory(self) -> None:
        self.close()
        shutil.rmtree(self.directory, ignore_errors=True)
