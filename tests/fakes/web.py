"""A fake network for the web tools. Host names resolve from a table, and every connection goes to one loopback server.

async with FakeWeb() as web:
    web.pages["news.example/today"] = build_html_response("Today", "It rained.")
"""

import httpx
from aiohttp import web

PUBLIC_ADDRESS = "93.184.216.34"  # This is only a resolver result. No connection is ever made to it.


def build_html_response(title, *paragraphs):
    article = "".join(f"<p>{paragraph}</p>" for paragraph in paragraphs)
    navigation = "<nav><a href='/'>Home</a> <a href='/shop'>Cookie settings</a></nav>"
    html = f"<html><head><title>{title}</title></head><body>{navigation}<article>{article}</article></body></html>"
    return {"text": html, "content_type": "text/html"}


def build_redirect_response(url):
    return {"status": 302, "headers": {"Location": url}}


class FakeWeb:
    """A resolver, an HTTP transport and the server behind them.

    Attributes:
        pages: Keyed by host and path. A value is the arguments of `web.Response`, or an asynchronous request handler.
        dns_records: Keyed by host. A value is a list of IP addresses, or a function that returns one.
        connections: The (IP address, SNI host name) of every connection attempt.
    """

    def __init__(self):
        self.pages = {}
        self.dns_records = {}
        self.unreachable_addresses = set()
        self.resolved_hosts = []
        self.connections = []
        self.requests = []

    async def __aenter__(self):
        server = web.Server(self._handle_request, handler_cancellation=True)
        self._runner = web.ServerRunner(server, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        return self

    async def __aexit__(self, *_):
        await self._runner.cleanup()

    async def resolve_host(self, host):
        self.resolved_hosts.append(host)
        default_addresses = [PUBLIC_ADDRESS] if host.endswith(".example") else [host]
        record = self.dns_records.get(host, default_addresses)
        return record() if callable(record) else record

    def create_transport(self):
        return _LoopbackTransport(self, self._runner.addresses[0][1])

    async def _handle_request(self, request):
        self.requests.append(request.host + request.path_qs)
        page = self.pages.get(request.host + request.path, {"status": 404})
        return await page(request) if callable(page) else web.Response(**page)


class _LoopbackTransport(httpx.AsyncHTTPTransport):
    """Records each request's target, and sends the request to the loopback server instead."""

    def __init__(self, fake_web, port):
        super().__init__(verify=False)  # Every request is rewritten to plain HTTP, so no certificate is involved.
        self._fake_web = fake_web
        self._port = port

    async def handle_async_request(self, request):
        self._fake_web.connections.append((request.url.host, request.extensions["sni_hostname"]))
        if request.url.host in self._fake_web.unreachable_addresses:
            raise httpx.ConnectError("no route")
        request.url = request.url.copy_with(scheme="http", host="127.0.0.1", port=self._port)
        return await super().handle_async_request(request)


def search_without_engines(query, result_count):
    """Call `run_search` in the worker process, with the one ddgs method that accesses the network replaced."""
    from ddgs.ddgs import DDGS
    from ddgs.exceptions import DDGSException

    from agents.web.worker import run_search

    def build_results(_, category, keywords, max_results):
        if keywords == "nothing":
            raise DDGSException("No results found.")
        return [
            {"title": keywords, "href": f"https://news.example/{index}", "body": category}
            for index in range(max_results)
        ]

    # If a ddgs release stops calling _search_sync, this makes the search fail instead of accessing the network.
    DDGS._get_engines = None
    DDGS._search_sync = build_results
    return run_search(query, result_count)
