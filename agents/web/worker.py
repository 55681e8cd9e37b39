"""Web functions that run in a worker process.

A response can make a codec or a parser hang or exhaust memory, and a call to the search library cannot be cancelled.
The libraries are imported lazily, because the daemon imports this module.
"""

import base64
import json
from collections.abc import Iterator
from contextlib import suppress

from knowledge.errors import ParseError
from runtime.encodings import get_codec_name, replace_lone_surrogates

MAX_PAGE_CHARS = 2_000_000
MAX_FRAGMENT_CHARS = 200_000  # Keeps each response of the worker below its size limit.
MAX_SEARCH_FIELD_CHARS = 10_000


def extract_main_text(base64_html: str, charset: str) -> Iterator[str]:
    """Yield the page as Markdown under its title, without navigation and footers, in fragments."""
    import trafilatura
    from trafilatura.settings import Extractor

    html_bytes = base64.b64decode(base64_html)
    html: str | bytes = html_bytes
    with suppress(LookupError):  # Without a charset from the header, trafilatura detects it from the page.
        html = html_bytes.decode(get_codec_name(charset), "replace")
    tree = trafilatura.load_html(html)
    title = " ".join((tree.findtext(".//title") or "").split()) if tree is not None else ""
    options = Extractor(output_format="markdown", comments=False)
    text = trafilatura.extract(tree, options=options, prune_xpath="//nav") or ""
    if len(text) < options.min_extracted_size:
        # trafilatura's fallback for short pages flattens tables, so extract again without it.
        options.min_extracted_size = 1
        text = max(text, trafilatura.extract(html, options=options, prune_xpath="//nav") or "", key=len)
    if not text:
        raise ParseError("The page has no text without a browser: ask the user to paste it.")
    if len(text) > MAX_PAGE_CHARS:
        text = f"{text[:MAX_PAGE_CHARS]}\n\n(The page goes on, but Pinyon kept no more of it.)"
    yield from _split_into_fragments(text if text.startswith("# ") or not title else f"# {title}\n\n{text}")


def decode_text(base64_body: str, charset: str) -> Iterator[str]:
    """Yield the decoded body in fragments, or nothing if `charset` is unknown or does not match the body."""
    try:
        text = base64.b64decode(base64_body).decode(get_codec_name(charset))
    except LookupError, UnicodeError:
        return
    yield from _split_into_fragments(replace_lone_surrogates(text))


def parse_search_response(base64_json: str, max_results: int) -> Iterator[dict[str, str]]:
    """Yield the string fields of the first `max_results` results of SearXNG. Raise ParseError for another format."""
    try:
        for result in json.loads(base64.b64decode(base64_json))["results"][:max_results]:
            fields = {key: result[key] for key in ("url", "title", "content") if isinstance(result.get(key), str)}
            yield {key: replace_lone_surrogates(value[:MAX_SEARCH_FIELD_CHARS]) for key, value in fields.items()}
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise ParseError('The response is not a JSON object with a "results" array.') from error


def run_search(query: str, max_results: int) -> Iterator[dict[str, str]]:
    """Yield the results of ddgs in SearXNG's format."""
    import ddgs
    from ddgs.exceptions import DDGSException

    try:
        results = ddgs.DDGS().text(query, max_results=max_results)
    except DDGSException as error:
        raise ParseError("The search engines found nothing or did not answer: try other words, or later.") from error
    for result in results:
        yield {"title": result.get("title", ""), "url": result.get("href", ""), "content": result.get("body", "")}


def _split_into_fragments(text: str) -> Iterator[str]:
    return (text[start : start + MAX_FRAGMENT_CHARS] for start in range(0, len(text), MAX_FRAGMENT_CHARS))
