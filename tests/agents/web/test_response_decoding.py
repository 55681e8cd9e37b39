"""Decompression, decoding and completeness of HTTP response bodies."""

import asyncio
import gzip
import random
import time
import zlib

import pytest
from aiohttp import web

from agents.web.addresses import parse_url
from agents.web.client import WebClient
from agents.web.fetcher import BodyDecompressor
from runtime.errors import ToolError
from tests.fakes.web import FakeWeb

BODY = random.Random(0).randbytes(5000).hex().encode()
GZIP_HEADERS = {"Content-Encoding": "gzip", "Content-Type": "text/plain"}


async def fetch_response(response):
    async with FakeWeb() as fake_web:
        fake_web.pages["a.example/"] = response
        client = WebClient(fake_web, [], None)
        try:
            return await client.fetch_page(parse_url("a.example"))
        finally:
            await client.close()


@pytest.mark.parametrize(
    "response",
    [
        {"body": gzip.compress(BODY)[:2500], "headers": GZIP_HEADERS},
        {"body": gzip.compress(BODY)[:-1], "headers": GZIP_HEADERS},
        {"body": zlib.compress(BODY)[:2500], "headers": GZIP_HEADERS | {"Content-Encoding": "deflate"}},
        {"body": gzip.compress(BODY) + gzip.compress(BODY)[:2500], "headers": GZIP_HEADERS},
        {"text": "It ra", "status": 206},
    ],
)
async def test_fetch_page_rejects_truncated_body(response):
    with pytest.raises(ToolError, match="truncated"):
        await fetch_response(response)


@pytest.mark.parametrize("headers", [{"Content-Length": "1000"}, {}], ids=["content_length", "chunked"])
async def test_fetch_page_rejects_connection_closed_before_end_of_body(headers):
    async def close_early(request):
        response = web.StreamResponse(headers=headers | {"Content-Type": "text/plain"})
        await response.prepare(request)
        await response.write(b"It ra")
        request.transport.close()
        return response

    with pytest.raises(ToolError, match="could not be reached or read"):
        await fetch_response(close_early)


def test_body_decompressor_joins_gzip_members_for_any_chunking():
    rng = random.Random(1)
    for _ in range(200):
        members = [BODY[: rng.randrange(300)] for _ in range(rng.randint(1, 4))]
        stream = b"".join(map(gzip.compress, members)) + rng.choice([b"", b"\0\0", b"\n\x1f"])
        chunk_size = rng.randint(1, 100)
        decompressor = BodyDecompressor()
        chunks = [stream[start : start + chunk_size] for start in range(0, len(stream), chunk_size)]
        assert b"".join(decompressor.decompress_chunk(chunk, 10_000) for chunk in chunks) == b"".join(members)
        assert decompressor.is_complete


async def test_fetch_page_ignores_punycode_charset_without_blocking_event_loop():
    body = b"a" * 1_500_000 + b"-" + b"b" * 1_500_000
    task = asyncio.create_task(
        fetch_response({"body": body, "headers": {"Content-Type": "text/plain; charset=punycode"}})
    )
    max_cpu_seconds = 0
    while not task.done():
        started_at = time.thread_time()
        await asyncio.sleep(0.01)
        max_cpu_seconds = max(max_cpu_seconds, time.thread_time() - started_at)
    assert max_cpu_seconds < 0.5
    assert task.result().data == body


@pytest.mark.parametrize(
    ("content_type", "encoding"),
    [
        ('text/plain; Charset="KOI8-R"', "koi8-r"),
        ("text/plain; charset=no-such-charset", "utf-8"),
        ("text/html; charset=idna", "utf-8"),
    ],
)
async def test_fetch_page_returns_utf8_for_declared_charset(content_type, encoding):
    body = "<html><body><p>Шёл дождь.</p></body></html>".encode(encoding)
    page = await fetch_response({"body": body, "headers": {"Content-Type": content_type}})
    assert "Шёл дождь." in page.data.decode()
