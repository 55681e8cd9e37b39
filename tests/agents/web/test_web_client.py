import asyncio
import gzip
import socket
from ipaddress import ip_address
from types import SimpleNamespace

import psutil
import pytest
from aiohttp import web

from agents.web import fetcher, worker
from agents.web.addresses import is_local_address, is_url_in_text, parse_url
from agents.web.client import WebClient, WebSearchResult
from runtime.errors import ToolError
from tests.fakes.web import PUBLIC_ADDRESS, FakeWeb, build_redirect_response, search_without_engines

TEXT_RESPONSE = {"text": "It rained."}


@pytest.fixture
async def fake_web():
    async with FakeWeb() as fake_web:
        yield fake_web


async def fetch_page(fake_web, url, local_allowlist=()):
    return await WebClient(fake_web, list(local_allowlist), None).fetch_page(parse_url(url))


def build_gzip_response(data):
    return {"body": gzip.compress(data), "headers": {"Content-Encoding": "gzip", "Content-Type": "text/plain"}}


def test_is_local_address_covers_private_embedded_and_interface_ranges(monkeypatch):
    interface = SimpleNamespace(family=socket.AF_INET6, address="2a00:1:2:3::5%en0", netmask="ffff:ffff:ffff:ffff::")
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: {"en0": [interface]})
    local_addresses = (
        "127.0.0.2 0.0.0.0 10.1.2.3 172.16.0.1 192.168.1.1 169.254.7.7 100.64.0.1 224.0.0.1 :: ::1 fe80::1 fd00::1 "
        "fec0::1 ::ffff:10.0.0.1 ::10.0.0.1 64:ff9b::10.0.0.1 2002:a00:1:: 2a00:1:2:3::99"
    )
    for address in local_addresses.split():
        assert is_local_address(ip_address(address)), address
    for address in (PUBLIC_ADDRESS, f"64:ff9b::{PUBLIC_ADDRESS}", "2a00:1:2:4::1"):
        assert not is_local_address(ip_address(address)), address


def test_is_url_in_text_requires_exact_match():
    text = "See news.example/a?b=1, [this](https://Wiki.example/A_(b)#top) and (http://münchen.example/für/)."
    text += " Or write to a@mail.example"
    for url in ("https://news.example/a?b=1", "https://wiki.example/A_(b)", "https://münchen.example/f%C3%BCr"):
        assert is_url_in_text(parse_url(url), text), url
    for url in ("news.example/a?b=12", "news.example/a", "news.example", "x.news.example/a?b=1", "mail.example"):
        assert not is_url_in_text(parse_url(url), text), url


@pytest.mark.parametrize(
    "url", ["file:///etc/hosts", "ftp://news.example", "http://me:pw@news.example", "", "http://a.example:99999"]
)
def test_parse_url_rejects_invalid_url(url):
    with pytest.raises(ToolError, match="not an http"):
        parse_url(url)


async def test_local_address_requires_allowlist_even_after_redirect(fake_web):
    fake_web.dns_records = {"nas.example": ["192.168.1.9"], "both.example": [PUBLIC_ADDRESS, "127.0.0.1"]}
    fake_web.pages = {"nas.example/": TEXT_RESPONSE, "hop.example/": build_redirect_response("//nas.example/")}
    for url in ("nas.example", "both.example", "http://127.0.0.1", "http://[::1]", "hop.example"):
        with pytest.raises(ToolError, match="PINYON_WEB_LOCAL"):
            await fetch_page(fake_web, url, ["192.168.2.0/24", "hop.example"])
    assert fake_web.connections == [(PUBLIC_ADDRESS, "hop.example")]
    for host_or_network in ("nas.example", "192.168.1.9", "192.168.1.0/24"):
        assert (await fetch_page(fake_web, "hop.example", [host_or_network])).data == b"It rained."


async def test_fetcher_connects_only_to_validated_addresses(fake_web):
    dns_responses = iter([["2a00:1::1", PUBLIC_ADDRESS], ["127.0.0.1"]])
    fake_web.dns_records["news.example"] = lambda: next(dns_responses)
    fake_web.pages["news.example/"] = TEXT_RESPONSE
    fake_web.unreachable_addresses.add("2a00:1::1")
    await fetch_page(fake_web, "news.example")
    assert fake_web.connections == [("2a00:1::1", "news.example"), (PUBLIC_ADDRESS, "news.example")]


@pytest.mark.parametrize(
    ("response", "expected_message"),
    [
        ({"text": "x" * 1001}, "larger than"),
        (build_gzip_response(b"x" * 100_000), "larger than"),
        (build_redirect_response("/"), "keeps redirecting"),
        (build_redirect_response("file:///etc/hosts"), "not an http"),
        ({"status": 500}, "error 500"),
        ({"body": b"GIF89a", "content_type": "image/gif"}, "neither a page"),
        ({"body": b"not gzip", "headers": {"Content-Encoding": "gzip"}}, "could not be reached or read"),
    ],
)
async def test_fetch_page_rejects_unusable_response(fake_web, monkeypatch, response, expected_message):
    monkeypatch.setattr(fetcher, "MAX_RESPONSE_BYTES", 1000)
    fake_web.pages["a.example/"] = response
    with pytest.raises(ToolError, match=expected_message):
        await fetch_page(fake_web, "a.example")


async def test_fetch_page_accepts_body_at_size_limit(fake_web, monkeypatch):
    monkeypatch.setattr(fetcher, "MAX_RESPONSE_BYTES", 1000)
    fake_web.pages["a.example/"] = build_gzip_response(b"x" * 1000)
    assert len((await fetch_page(fake_web, "a.example")).data) == 1000


async def test_fetch_page_times_out_on_endless_response(fake_web, monkeypatch):
    async def stream_forever(request):
        response = web.StreamResponse()
        await response.prepare(request)
        while True:
            await response.write(b".")
            await asyncio.sleep(0.02)

    fake_web.pages["a.example/"] = stream_forever
    monkeypatch.setattr(fetcher, "FETCH_TIMEOUT_SECONDS", 0.2)
    with pytest.raises(ToolError, match="took more than"):
        await fetch_page(fake_web, "a.example")


async def test_search_uses_ddgs_without_search_url(fake_web, monkeypatch):
    monkeypatch.setattr(worker, "run_search", search_without_engines)
    client = WebClient(fake_web, [], None)
    results = await client.run_search("tides")
    assert len(results) == 6
    assert results[1] == WebSearchResult(url="https://news.example/1", title="tides", content="text")
    with pytest.raises(ToolError, match="found nothing"):
        await client.run_search("nothing")
    await client.close()
