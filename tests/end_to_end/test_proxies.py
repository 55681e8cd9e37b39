"""Connections to Telegram and to the model server through a SOCKS proxy."""

import httpx
import pytest

from engine.model import BackendUnavailable, ModelError
from engine.remote.model import RemoteModel
from runtime.proxies import is_proxy_allowed
from tests.engine.request_helpers import build_request
from tests.fakes.model_server import FakeModelServer
from tests.fakes.socks import run_socks_proxy, treat_loopback_as_remote


@pytest.mark.parametrize("is_remote", [False, True])
async def test_only_remote_servers_are_reached_through_the_proxy(stopped_harness, monkeypatch, is_remote):
    if is_remote:
        treat_loopback_as_remote(monkeypatch)
    async with run_socks_proxy(monkeypatch) as proxy:
        harness = await stopped_harness.start()
        assert (await harness.run_command("hello")).text == "Re: hello"
        await harness.stop()
    server_ports = {httpx.URL(harness.telegram.url).port, httpx.URL(harness.model.url).port}
    expected_ports = server_ports if is_remote else set()
    assert set(proxy.ports) == expected_ports


async def test_remote_model_retries_proxy_outage_and_rejects_socks4(monkeypatch):
    treat_loopback_as_remote(monkeypatch)
    async with run_socks_proxy(monkeypatch) as proxy, FakeModelServer() as server:
        proxy.is_down = True
        model = RemoteModel(server.url)
        stream = model.stream_response(build_request("Hi"))
        assert isinstance(await anext(stream), BackendUnavailable)
        proxy.is_down = False
        events = [event async for event in stream]
        assert events[-1].text == "Re: Hi"
        await model.close()

        monkeypatch.setenv("ALL_PROXY", "socks4://127.0.0.1:9")
        with pytest.raises(ModelError, match="socks5://"):
            await RemoteModel(server.url).wait_until_ready()


@pytest.mark.parametrize(
    "host",
    [
        "localhost:11434",
        "LocalHost.",
        "llm.localhost",
        "127.0.0.1",
        "127.8.9.1:80",
        "[::1]:80",
        "0.0.0.0:8000",
        "[::ffff:127.0.0.1]",
    ],
)
def test_proxy_is_not_allowed_for_a_local_host(host):
    assert not is_proxy_allowed(f"http://{host}/v1")


@pytest.mark.parametrize(
    "host", ["localhost.example", "127.0.0.1.example", "localhost@far.example", "192.0.2.1", "[2001:db8::1]", "[oops"]
)
def test_proxy_is_allowed_for_any_other_host(host):
    assert is_proxy_allowed(f"https://{host}/v1")
