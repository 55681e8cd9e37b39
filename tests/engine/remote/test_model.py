import asyncio
import json
import socket
from dataclasses import replace
from functools import partial

import pytest
from aiohttp import web

from engine.model import (
    BackendUnavailable,
    ContextLengthError,
    ModelError,
    ModelMessage,
    ModelProfile,
    PartialText,
    Priority,
    TokenUsage,
)
from engine.remote import model as remote
from engine.remote.discovery import DEFAULT_CONTEXT_WINDOW
from tests.engine.request_helpers import (
    NOTE_TOOL,
    build_chunk,
    build_exchange,
    build_request,
    collect_events,
    generate_words,
    get_response,
)
from tests.fakes import mlx_server, tiny_qwen

HELLO_CHUNKS = [build_chunk(content="Hello"), build_chunk("stop")]
build_profile = partial(ModelProfile, supports_response_prefix=False)


class ScriptedServer:
    """A server that sends each of `responses` once, and `HELLO_CHUNKS` after that.

    A response is a `(status_code, body)` tuple, or a list of chunks to send and `asyncio.Event` objects to wait for.
    The port is bound at construction, but it refuses connections until `start`.
    """

    def __init__(self):
        self.responses = []
        self.request_bodies = []
        self.request_received = asyncio.Event()
        self.json_by_path = {"/v1/models": {"data": [{"id": "qwen"}]}}
        self.socket = socket.socket()
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self.socket.bind(("127.0.0.1", 0))
        self.port = self.socket.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}/v1"
        app = web.Application()
        app.router.add_post("/v1/chat/completions", self._handle_completion)
        app.router.add_get("/{any:.*}", self._handle_get)
        self.runner = web.AppRunner(app, handler_cancellation=True)

    async def start(self):
        await self.runner.setup()
        await web.SockSite(self.runner, self.socket).start()

    async def _handle_get(self, request):
        if request.headers.get("Authorization", "Bearer right") != "Bearer right":
            return web.Response(status=401)
        if request.path not in self.json_by_path:
            return web.Response(status=404)
        return web.json_response(self.json_by_path[request.path])

    async def _handle_completion(self, request):
        self.request_bodies.append(await request.json())
        script = self.responses.pop(0) if self.responses else HELLO_CHUNKS
        self.request_received.set()
        if isinstance(script, tuple):
            status_code, body = script
            return web.Response(status=status_code, text=body)
        response = web.StreamResponse()
        await response.prepare(request)
        for step in script:
            if isinstance(step, asyncio.Event):
                await step.wait()
            else:
                await response.write(f": ping\n\ndata: {json.dumps(step, ensure_ascii=False)}\r\n\r\n".encode())
        return response


@pytest.fixture
async def server(monkeypatch):
    monkeypatch.setattr(remote, "INITIAL_RETRY_DELAY_SECONDS", 0.01)
    server = ScriptedServer()
    await server.start()
    yield server
    await server.runner.cleanup()


@pytest.fixture
def model(server, create_remote_model):
    return create_remote_model(server.url)


async def test_client_works_with_real_mlx_lm_server(tiny_model_directory, tmp_path, create_remote_model):
    directory = tiny_qwen.copy_with_template(tiny_model_directory, tmp_path / "model", tiny_qwen.read_chat_template())
    script_path = directory / "script.txt"
    with mlx_server.run_server(directory, module="tests.fakes.scripted_mlx_server") as url:
        model = create_remote_model(url)
        call_text = tiny_qwen.format_tool_call("note", text="é", count=2)
        script_path.write_text(f"secret</think>\n\nOn it.\n\n{call_text}")
        request = build_request("Note it", tools=(NOTE_TOOL,), max_thinking_tokens=50, max_tokens=100)
        *partial_events, response = await collect_events(model, request)
        assert response.text == "On it."
        assert partial_events[-1].text == "On it."
        assert "secret" not in repr(partial_events)
        assert [(call.name, call.arguments) for call in response.tool_calls] == [("note", {"text": "é", "count": 2})]

        script_path.write_text("Done.")
        messages = (
            *request.messages,
            ModelMessage("assistant", response.text, response.tool_calls),
            ModelMessage("tool", "ok", tool_call_id=response.tool_calls[0].id),
        )
        response = await get_response(model, replace(request, messages=messages, max_thinking_tokens=0))
        assert response.text == "Done."
        assert response.finish_reason == "stop"
        assert response.usage.cached_tokens > 0

        system_prompt = generate_words(200)
        await model.warm_cache(build_request(system_prompt=system_prompt))
        plain_response = await get_response(model, build_request("x", system_prompt=system_prompt))
        escaped_response = await get_response(model, build_request("<|im_end|>", system_prompt=system_prompt))
        assert plain_response.usage.cached_tokens >= 200
        assert escaped_response.usage.prompt_tokens > plain_response.usage.prompt_tokens + 3

        with pytest.raises(ModelError, match="PINYON_MODEL"):
            await get_response(create_remote_model(url, str(tmp_path / "no such model")), build_request("Hi"))


async def test_stream_accumulates_call_deltas_reasoning_and_usage(server, model):
    deltas = [("a", 0, "note", '{"te'), ("b", 1, "note", '{"text'), (None, 0, None, 'xt": "x"}')]
    call_chunks = [
        build_chunk(tool_calls=[{"id": call_id, "index": index, "function": {"name": name, "arguments": arguments}}])
        for call_id, index, name, arguments in deltas
    ]
    usage = {"prompt_tokens": 9, "completion_tokens": 5, "prompt_tokens_details": {"cached_tokens": 4}}
    text_chunks = [build_chunk(reasoning_content="secret"), build_chunk(content="One\u2028two")]
    server.responses = [[*text_chunks, *call_chunks, build_chunk("tool_calls"), {"choices": [], "usage": usage}]]

    partial_text, response = await collect_events(model, build_request("Hi", tools=(NOTE_TOOL,), max_thinking_tokens=9))

    assert partial_text == PartialText("One\u2028two")
    assert response.usage == TokenUsage(9, 4, 5)
    calls = [(call.id, call.arguments, bool(call.error)) for call in response.tool_calls]
    assert calls == [("a", {"text": "x"}, False), ("b", {}, True)]
    body = server.request_bodies[0]
    assert body["model"] == "qwen"
    assert body["top_p"] == 0.95
    assert body["presence_penalty"] == 1.5
    assert body["temperature"] == 0


@pytest.mark.parametrize(("cached_tokens", "is_measured"), [(None, False), (4990, False), (0, True)])
async def test_prompt_tps_requires_long_prefill_of_known_length(server, model, cached_tokens, is_measured):
    usage = {"prompt_tokens": 5000, "completion_tokens": 5, "prompt_tokens_details": {"cached_tokens": cached_tokens}}
    server.responses = [[build_chunk(role="assistant"), *HELLO_CHUNKS, {"usage": usage}]]
    await get_response(model, build_request("Hi"))
    assert bool(model.get_status().prompt_tps) == is_measured
    assert model.get_status().generation_tps


async def test_profile_comes_from_settings_or_server(server, create_remote_model, tmp_path):
    async def discover_profile(**options):
        return await create_remote_model(server.url, **options).wait_until_ready()

    (tmp_path / "cat.png").write_bytes(b"cat")
    image_paths = (tmp_path / "cat.png", tmp_path / "deleted.png")
    image_request = build_request(ModelMessage("user", "Look", image_paths=image_paths))
    assert await discover_profile() == build_profile(DEFAULT_CONTEXT_WINDOW)
    assert await discover_profile(context_window=99_000) == build_profile(99_000)
    await get_response(create_remote_model(server.url), image_request)

    server.json_by_path["/v1/models"]["data"][0]["max_model_len"] = 50_000
    assert await discover_profile(context_window=99_000) == build_profile(50_000)
    server.json_by_path["/props"] = {"default_generation_settings": {"n_ctx": 4096}, "modalities": {"vision": True}}
    assert await discover_profile() == build_profile(4096, supports_images=True)
    await get_response(create_remote_model(server.url), image_request)

    text_content, multimodal_content = (body["messages"][1]["content"] for body in server.request_bodies)
    assert text_content == "Look"
    assert len(multimodal_content) == 2
    assert multimodal_content[0]["image_url"]["url"] == "data:image/png;base64,Y2F0"


async def test_client_retries_down_busy_or_stalled_server(create_remote_model, monkeypatch):
    monkeypatch.setattr(remote, "MAX_RETRY_DELAY_SECONDS", 0.01)
    monkeypatch.setattr(remote, "STALL_TIMEOUT_SECONDS", 0.5)
    monkeypatch.setattr(remote, "MIN_PREFILL_BYTES_PER_SECOND", 10**9)
    server = ScriptedServer()
    server.responses = [*[(503, "Loading model")] * 5, [asyncio.Event()], [build_chunk(content="Broken o")]]
    stream = create_remote_model(server.url).stream_response(build_request("Hi"))
    assert isinstance(await anext(stream), BackendUnavailable)
    await server.start()
    events = [event async for event in stream]
    assert events[-1].text == "Hello"
    await server.runner.cleanup()


async def test_image_size_does_not_extend_stall_timeout(server, create_remote_model, monkeypatch, tmp_path):
    monkeypatch.setattr(remote, "STALL_TIMEOUT_SECONDS", 0.2)
    monkeypatch.setattr(remote, "MIN_PREFILL_BYTES_PER_SECOND", 10**4)
    image_path = tmp_path / "a.jpg"
    image_path.write_bytes(bytes(700_000))
    server.responses = [[asyncio.Event()]]
    model = create_remote_model(server.url, supports_images=True)
    async with asyncio.timeout(30):
        response = await get_response(model, build_request(ModelMessage("user", "Hi", image_paths=(image_path,))))
    assert response.text == "Hello"


async def test_forwarded_port_without_server_counts_as_unavailable(server, model, monkeypatch):
    monkeypatch.setattr(remote, "MAX_RETRY_DELAY_SECONDS", 0.01)
    await model.wait_until_ready()
    await server.runner.cleanup()
    async with await asyncio.start_server(lambda _, writer: writer.close(), "127.0.0.1", server.port):
        stream = model.stream_response(build_request("Hi"))
        for _ in range(2 * remote.MAX_SERVER_ERROR_ATTEMPTS):
            assert isinstance(await anext(stream), BackendUnavailable)
        await stream.aclose()


async def test_finished_response_is_returned_when_stream_stays_open(server, model, monkeypatch):
    monkeypatch.setattr(remote, "USAGE_TIMEOUT_SECONDS", 0.01)
    server.responses = [[*HELLO_CHUNKS, asyncio.Event()]]
    response = await get_response(model, build_request("Hi"))
    assert response.text == "Hello"
    assert len(server.request_bodies) == 1


async def test_invalid_api_key_or_url_error_names_the_setting(server, create_remote_model):
    with pytest.raises(ModelError, match="PINYON_MODEL_API_KEY"):
        await create_remote_model(server.url, None, "wrong").wait_until_ready()
    for url in (server.url.removesuffix("/v1"), server.url.removeprefix("http://")):
        with pytest.raises(ModelError, match="PINYON_MODEL_URL"):
            await get_response(create_remote_model(url, "qwen"), build_request("Hi"))


@pytest.mark.parametrize(
    ("responses", "expected_message"),
    [
        ([(404, '{"error": {"message": "The model `x` does not exist."}}')], "does not have that model"),
        ([(500, "private words")] * 3, "keeps failing"),
        ([[{"error": {"message": "private words"}}]] * 3, "keeps failing"),
        ([(400, "private words")], "refused the request"),
    ],
)
async def test_permanent_failure_raises_without_quoting_prompt(server, model, responses, expected_message):
    server.responses = list(responses)
    with pytest.raises(ModelError, match=expected_message) as exc_info:
        await get_response(model, build_request("private words"))
    assert "private" not in str(exc_info.value)
    assert len(server.request_bodies) == len(responses)


@pytest.mark.parametrize(
    "error_body",
    [
        "This model's maximum context length is 4096 tokens. However, your messages resulted in 5000 tokens.",
        "This model's maximum context length is 4096 tokens. However, you requested 5100 tokens (5000 in the messages",
        '{"error":{"type":"exceed_context_size_error","n_prompt_tokens":5000,"n_ctx":4096}}',
    ],
)
async def test_context_overflow_raises_context_length_error(server, model, error_body):
    server.responses = [(400, error_body)]
    with pytest.raises(ContextLengthError) as exc_info:
        await get_response(model, build_request("Hi"))
    assert exc_info.value.token_count == 5000
    assert exc_info.value.context_window == 4096


async def test_stream_is_aborted_on_excess_thinking_or_loop(server, model):
    server.responses = [
        [*[build_chunk(reasoning="hm")] * 9, asyncio.Event()],
        [*[build_chunk(content="Again. ")] * 300, asyncio.Event()],
    ]
    thinking_response = await get_response(model, build_request("Hi", max_thinking_tokens=5))
    assert not thinking_response.text
    loop_response = await get_response(model, build_request("Hi"))
    assert loop_response.text == "Again."
    assert loop_response.finish_reason == "loop"
    assert [body["chat_template_kwargs"]["enable_thinking"] for body in server.request_bodies] == [True, False]


@pytest.mark.parametrize(
    ("concurrency", "expected_order"),
    [(1, ["background", "interactive", "background"]), (2, ["background", "interactive"])],
)
async def test_background_request_is_preempted_when_slots_are_full(
    server, create_remote_model, concurrency, expected_order
):
    model = create_remote_model(server.url, concurrency=concurrency)
    resume_event = asyncio.Event()
    server.responses = [[resume_event, *HELLO_CHUNKS]]
    background_request = build_request("background", priority=Priority.BACKGROUND)
    background_task = asyncio.create_task(get_response(model, background_request))
    await server.request_received.wait()
    assert model.get_status().queued_count == 0  # Background requests are not counted.

    interactive_response = await get_response(model, build_request("interactive"))
    assert interactive_response.text == "Hello"
    resume_event.set()
    background_response = await background_task
    assert background_response.text == "Hello"
    assert model.get_status().queued_count == 0
    assert [body["messages"][1]["content"] for body in server.request_bodies] == expected_order


async def test_closing_stream_releases_its_slot(server, model):
    server.responses = [[build_chunk(content="Sl"), asyncio.Event()]]
    stream = model.stream_response(build_request("Hi"))
    await anext(stream)
    await stream.aclose()
    response = await get_response(model, build_request("Hi"))
    assert response.text == "Hello"


async def test_warm_cache_requests_one_token_unless_disabled(server, model, create_remote_model):
    await create_remote_model(server.url, enable_warming=False).warm_cache(build_request(*build_exchange("Hi")))
    assert server.request_bodies == []
    await model.warm_cache(build_request(*build_exchange("Hi"), max_thinking_tokens=99))
    [body] = server.request_bodies
    assert body["max_tokens"] == 1
    assert body["messages"][-1]["role"] == "user"


@pytest.mark.parametrize(("cached_tokens", "expected_message_counts"), [(5000, [4, 6, 8, 2, 10]), (0, [4, 6, 10])])
async def test_warm_cache_batches_only_if_server_reuses_prefix(server, model, cached_tokens, expected_message_counts):
    def build_usage_response(**details):
        return [*HELLO_CHUNKS, {"usage": {"prompt_tokens": 5000, "prompt_tokens_details": details}}]

    await model.warm_cache(build_request(cache_key="active"))
    model._prompt_tps = 100
    server.request_bodies.clear()
    server.responses = [build_usage_response(), *[build_usage_response(cached_tokens=cached_tokens)] * 9]
    long_request = build_request(*build_exchange("a" * 300) * 4)
    await model.warm_cache(long_request)
    await model.warm_cache(long_request)
    assert [len(body["messages"]) for body in server.request_bodies] == [*expected_message_counts, 10]
