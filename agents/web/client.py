"""Fetches web pages as files, and runs web searches."""

import asyncio
import base64
import hashlib
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import date
from pathlib import PurePosixPath

import httpx
from pydantic import BaseModel, ValidationError

from agents.web import worker
from agents.web.fetcher import Download, Fetcher, Network
from knowledge.errors import ParseError, translate_worker_errors
from runtime.errors import ActionableError, ToolError
from runtime.process_pool import ProcessPool, WorkerLimits

WORKER_LIMITS = WorkerLimits(result_timeout_seconds=30, max_memory_bytes=2**30, idle_timeout_seconds=120)
MAX_SEARCH_RESULTS = 6
MAX_FILENAME_HOST_CHARS = 60
MAX_FILENAME_SLUG_CHARS = 40
OFFICE_MEDIA_TYPE_PREFIX = "application/vnd.openxmlformats-officedocument."
SUFFIXES_BY_MEDIA_TYPE = {
    "application/pdf": ".pdf",
    OFFICE_MEDIA_TYPE_PREFIX + "wordprocessingml.document": ".docx",
    OFFICE_MEDIA_TYPE_PREFIX + "spreadsheetml.sheet": ".xlsx",
    "text/csv": ".csv",
    "text/markdown": ".md",
}


class WebSearchResult(BaseModel):
    url: str
    title: str | None = None
    content: str | None = None


@dataclass(frozen=True)
class WebPage:
    url: httpx.URL
    name: str
    data: bytes

    def add_retrieval_date(self, retrieval_date: date) -> bytes:
        """Return `data` with the date appended to its Markdown title.

        Search results cite a chunk by that title long after the fetch, so the title must show its age.
        """
        if not self.name.endswith(".md"):
            return self.data
        markdown = self.data if self.data.startswith(b"# ") else b"# Page\n\n" + self.data
        title, _, body = markdown.partition(b"\n")
        return title.rstrip() + f" (as read on {retrieval_date})\n".encode() + body


class WebClient:
    def __init__(self, network: Network, local_allowlist: list[str], search_url: str | None) -> None:
        self._network = network
        self._search_url = search_url
        self._fetcher = Fetcher(network=network, local_allowlist=local_allowlist)
        self._pool = ProcessPool(WORKER_LIMITS)

    async def fetch_page(self, url: httpx.URL) -> WebPage:
        """Return the main text of an HTML page as Markdown, or a document unconverted. Raise ToolError on failure."""
        download = await self._fetcher.fetch_url(url)
        media_type = download.media_type
        suffix = ".pdf" if download.data.startswith(b"%PDF-") else SUFFIXES_BY_MEDIA_TYPE.get(media_type, "")
        if not suffix and ("html" in media_type or not media_type):
            markdown = await self._extract_main_text(download)
            return WebPage(download.url, _build_filename(download.url, ".md"), markdown.encode())
        url_suffix = PurePosixPath(download.url.path).suffix.lower()
        if not suffix and url_suffix in SUFFIXES_BY_MEDIA_TYPE.values():
            suffix = url_suffix
        if suffix in (".pdf", ".docx", ".xlsx"):
            return WebPage(download.url, _build_filename(download.url, suffix), download.data)
        if not (suffix or re.search(r"^text/|json$|xml$", media_type)):
            raise ToolError("That is neither a page nor a document, so it cannot be read.")
        data = await self._transcode_to_utf8(download)
        return WebPage(download.url, _build_filename(download.url, suffix or ".txt"), data)

    async def run_search(self, query: str) -> list[WebSearchResult]:
        """Search with the configured SearXNG server, or with ddgs if there is none. Raise ToolError on failure."""
        if not self._search_url:
            results = await self._run_in_worker(worker.run_search, query, MAX_SEARCH_RESULTS)
            return [WebSearchResult.model_validate(result) for result in results]
        url = httpx.URL(self._search_url.removesuffix("/search") + "/search", params={"q": query, "format": "json"})
        try:
            fetcher = Fetcher(network=self._network, local_allowlist=[url.raw_host.decode()])
            download = await fetcher.fetch_url(url)
            base64_json = await _encode_body(download)
            results = await self._run_in_worker(worker.parse_search_response, base64_json, MAX_SEARCH_RESULTS)
            return [WebSearchResult.model_validate(result) for result in results]
        except (ActionableError, ValidationError) as error:
            hint = "the owner should check PINYON_SEARCH_URL, and that the server allows the json format"
            raise ToolError(f"The search server gave no results: {hint}.") from error

    async def close(self) -> None:
        await self._pool.close()

    async def _extract_main_text(self, download: Download) -> str:
        base64_html = await _encode_body(download)
        return "".join(await self._run_in_worker(worker.extract_main_text, base64_html, download.charset))

    async def _transcode_to_utf8(self, download: Download) -> bytes:
        """Return the body as UTF-8, or unchanged if its charset is missing or wrong."""
        if download.charset in ("", "utf-8"):
            return download.data
        fragments = await self._run_in_worker(worker.decode_text, await _encode_body(download), download.charset)
        return await asyncio.to_thread(b"".join, map(str.encode, fragments)) or download.data

    async def _run_in_worker[*Arguments, Result](
        self, function: Callable[[*Arguments], Iterator[Result]], *arguments: *Arguments
    ) -> list[Result]:
        try:
            with translate_worker_errors():
                return [result async for result in self._pool.run(function, *arguments)]
        except ParseError as error:
            raise ToolError(str(error)) from error


def _build_filename(url: httpx.URL, suffix: str) -> str:
    """Return a name that is stable for `url`. Its hash prevents collisions with the names of uploaded files."""
    host = url.host.removeprefix("www.").replace(":", "-")[:MAX_FILENAME_HOST_CHARS]
    slug = re.sub(r"\W+", "-", PurePosixPath(url.path).stem)[:MAX_FILENAME_SLUG_CHARS].strip("-")
    url_hash = hashlib.sha256(url.netloc + url.raw_path).hexdigest()[:6]
    return "-".join(filter(None, [host, slug, url_hash])) + suffix


async def _encode_body(download: Download) -> str:
    """Return the body in Base64, because the arguments of a worker function are passed as JSON."""
    return (await asyncio.to_thread(base64.b64encode, download.data)).decode()
