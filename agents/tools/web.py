"""The tools that read and search the web."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, tzinfo

import httpx

from agents.context.context import ContextFactory
from agents.files.catalog import FileCatalog
from agents.files.spans import fit_page_aligned_span
from agents.prompts.files import format_web_page, format_web_page_extent_note
from agents.prompts.images import format_scan_transcription_hint, format_untranscribed_scans_note
from agents.tool import Payload, ToolContext, ToolEffect, ToolSpec
from agents.tools.files import compute_content_budget
from agents.vision.scan_transcriber import MAX_PAGES_PER_REQUEST
from agents.web.addresses import parse_url
from agents.web.client import WebClient
from knowledge.documents.scans import format_page_ranges
from memory.repositories.messages import StoredMessage
from memory.store import Store
from runtime.errors import ToolError

PAGE_ORIGIN_PATTERN = re.compile(r"https?://[^\s/?,]+")
URL_LINE_PREFIX = "Address: "
MAX_SNIPPET_CHARS = 300


@dataclass(kw_only=True)
class WebTools:
    store: Store
    context_factory: ContextFactory
    file_catalog: FileCatalog
    web_client: WebClient
    get_timezone: Callable[[str], tzinfo]  # The argument is a tenant.

    async def _get_url_payload(self, tool_context: ToolContext, url: str) -> Payload:
        return parse_url(url)

    async def _get_query_payload(self, tool_context: ToolContext, query: str) -> Payload:
        if not query.strip():
            raise ToolError("Give some words to search for.")
        return query

    @ToolSpec(name="read_web", effect=ToolEffect.SEND, idempotent=True, priority=90, get_payload=_get_url_payload)
    async def read_web(self, tool_context: ToolContext, url: str) -> str:
        """Read a web page or PDF."""
        agent = tool_context.conversation.agent
        tenant = tool_context.conversation.tenant
        page = await self.web_client.fetch_page(parse_url(url))
        today = datetime.fromtimestamp(self.store.clock(), self.get_timezone(tenant)).date()
        data = page.add_retrieval_date(today)
        file = await self.file_catalog.save_file(agent, tenant, page.name, data, [tool_context.message_id])
        contents = await self.file_catalog.read_contents_for_tool(file)
        max_tokens = compute_content_budget(self.context_factory, tool_context)
        span = fit_page_aligned_span(contents, contents.full_span, max_tokens)
        extent_note = ""
        if span != contents.full_span:
            extent_note = format_web_page_extent_note(location=contents.format_location(span), size=contents.size_label)
        result = format_web_page(
            url=str(page.url)[:MAX_SNIPPET_CHARS],
            file_name=file.name,
            extent_note=extent_note,
            text=contents.get_text(span).rstrip(),
        )
        if contents.pending_pages:
            page_ranges = format_page_ranges(contents.pending_pages)
            hint = format_scan_transcription_hint(max_pages=MAX_PAGES_PER_REQUEST)
            result += f"\n{format_untranscribed_scans_note(pages=page_ranges, hint=hint)}"
        return result

    @ToolSpec(name="search_web", effect=ToolEffect.SEND, idempotent=True, priority=80, get_payload=_get_query_payload)
    async def search_web(self, tool_context: ToolContext, query: str) -> str:
        """Search the web."""
        lines = []
        for rank, result in enumerate(await self.web_client.run_search(query), 1):
            lines.append(f"{rank}. {_format_snippet(result.title)}")
            lines.append(URL_LINE_PREFIX + "".join(result.url.split()))
            lines.append(f"   {_format_snippet(result.content)}")
        return "\n".join(lines) or "Nothing was found."


def list_search_result_urls(message: StoredMessage) -> list[str]:
    """Return the URLs of the results if `message` is a search result. Those in snippets are excluded."""
    if not _is_result_of(message, "search_web"):
        return []
    return [line.removeprefix(URL_LINE_PREFIX) for line in message.text.split("\n") if line.startswith(URL_LINE_PREFIX)]


def get_page_origin(message: StoredMessage) -> httpx.URL | None:
    """Return the scheme and host, after redirects, from the header of a `read_web` result, or else None."""
    if _is_result_of(message, "read_web") and (match := PAGE_ORIGIN_PATTERN.search(message.text)):
        with suppress(ToolError):
            return parse_url(match[0])
    return None


def _is_result_of(message: StoredMessage, tool_name: str) -> bool:
    return message.role == "tool" and message.speaker == tool_name and message.metadata.is_external


def _format_snippet(text: str | None) -> str:
    """Return `text` on one line, truncated to `MAX_SNIPPET_CHARS`."""
    return " ".join((text or "").split())[:MAX_SNIPPET_CHARS]
