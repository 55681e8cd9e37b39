"""Compatibility with the behavior of specific servers. The error bodies quote those servers' own messages."""

import json

import pytest
from aiohttp import web

from engine.model import BackendUnavailable, ContextLengthError, ModelError
from engine.remote.completion import CompletionAccumulator
from tests.engine.request_helpers import NOTE_TOOL, build_chunk, build_request, collect_events, get_response
from tests.fakes.model_server import FakeModelServer, ScriptedHttpError

UNSUPPORTED_PARAMETER_MESSAGE = "Unsupported parameter: '{}' is not supported with this model."
OPENAI_FIELD_ERRORS = {
    "top_k": "Unknown parameter: 'top_k'.",
    "chat_template_kwargs": "Unknown parameter: 'chat_template_kwargs'.",
    "max_tokens": UNSUPPORTED_PARAMETER_MESSAGE.format("max_tokens") + " Use 'max_completion_tokens' instead.",
    "temperature": "Unsupported value: 'temperature' does not support 0 with this model.",
    "top_p": UNSUPPORTED_PARAMETER_MESSAGE.format("top_p"),
    "presence_penalty": UNSUPPORTED_PARAMETER_MESSAGE.format("presence_penalty"),
    "reasoning_effort": "Unsupported value: 'reasoning_effort' does not support 'none' with this model.",
}
GEMINI_FIELD_ERRORS = {
    "top_k": 'Invalid JSON payload received. Unknown name "top_k": Cannot find field.',
    "presence_penalty": "Penalty is not enabled for models/gemini-2.5-flash",
}
QUOTA_MESSAGE = "You exceeded your current quota, please check your plan and billing details."
ARGUMENTS_A = json.dumps({"text": "a"})
ARGUMENTS_B = json.dumps({"text": "b"})


class FakeOllama(FakeModelServer):
    """A server that, like Ollama, reports the context window only after it has loaded the model."""

    loaded_models = ()

    def build_routes(self):
        return [
            web.get("/v1/models", build_json_handler(lambda: {"data": [{"id": "qwen:latest"}]})),
            web.get("/api/ps", build_json_handler(lambda: {"models": self.loaded_models})),
            web.post("/api/show", build_json_handler(lambda: {"capabilities": ["completion", "vision"]})),
            web.post("/api/generate", self._handle_generate),
            *select_post_routes(super().build_routes()),
        ]

    async def _handle_generate(self, request):
        body = await request.json()
        if body["model"] not in ("qwen", "qwen:latest"):
            return web.json_response({"error": f"model '{body['model']}' not found"}, status=404)
        self.loaded_models = [
            {"name": "other:latest", "context_length": 9},
            {"name": "qwen:latest", "context_length": 4096},
        ]
        return web.json_response({"done": True, "done_reason": "load"})


class FakeLmStudio(FakeModelServer):
    """A server that, like LM Studio, responds to an unknown endpoint with an error body and status 200."""

    def build_routes(self):
        model = {"id": "qwen", "type": "vlm", "max_context_length": 262_144, "loaded_context_length": 4096}
        return [
            web.get("/v1/models", build_json_handler(lambda: {"data": [{"id": "qwen"}]})),
            web.get("/api/v0/models", build_json_handler(lambda: {"data": [model]})),
            web.get("/{other:.*}", build_json_handler(lambda: {"error": "Unexpected endpoint or method."})),
            *select_post_routes(super().build_routes()),
        ]


def select_post_routes(routes):
    return [route for route in routes if route.method == "POST"]


def build_json_handler(get_body):
    async def handle_request(_):
        return web.json_response(get_body())

    return handle_request


def build_error_script(*errors):
    """Return a script that fails once with each `(status_code, message)` in `errors`, and then succeeds."""
    pending_errors = list(errors)

    def generate_response(_):
        if pending_errors:
            raise ScriptedHttpError(*pending_errors.pop(0))
        return "Hello"

    return generate_response


@pytest.fixture
async def server():
    async with FakeModelServer() as server:
        yield server


@pytest.fixture
def model(server, create_remote_model):
    return create_remote_model(server.url)


@pytest.mark.parametrize(
    ("server_class", "model_name"), [(FakeOllama, None), (FakeOllama, "qwen"), (FakeLmStudio, "qwen")]
)
async def test_client_discovers_loaded_window_and_disables_thinking(create_remote_model, server_class, model_name):
    async with server_class() as server:
        model = create_remote_model(server.url, model_name, context_window=65_536)
        profile = await model.wait_until_ready()
        assert profile.context_window == 4096
        assert profile.supports_images is True
        await get_response(model, build_request("Hi"))
        await get_response(model, build_request("Hi", max_thinking_tokens=9))
        assert [request.body.get("reasoning_effort") for request in server.requests] == ["none", None]


async def test_discovery_reports_model_missing_from_ollama(create_remote_model):
    async with FakeOllama() as server:
        with pytest.raises(ModelError, match="does not have that model"):
            await create_remote_model(server.url, "llama").wait_until_ready()


@pytest.mark.parametrize("field_errors", [OPENAI_FIELD_ERRORS, GEMINI_FIELD_ERRORS])
async def test_rejected_fields_are_permanently_dropped_or_renamed(server, model, field_errors):
    def reject_unsupported_field(request):
        for field, message in field_errors.items():
            if field in request.body:
                raise ScriptedHttpError(400, message)
        return "Hello"

    server.script = reject_unsupported_field
    for _ in range(2):
        response = await get_response(model, build_request("Hi"))
        assert response.text == "Hello"
    first_body = server.requests[0].body
    last_body = server.requests[-1].body
    assert first_body.keys() - last_body.keys() == field_errors.keys()
    assert len(server.requests) == len(field_errors) + 2
    assert last_body.get("max_completion_tokens") == (3 if "max_tokens" in field_errors else None)


async def test_field_name_quoted_from_prompt_is_not_dropped(server, model):
    server.script = build_error_script(*[(400, "Bad message: what is the temperature?")] * 2)
    with pytest.raises(ModelError, match="refused the request"):
        await get_response(model, build_request("what is the temperature?"))
    await get_response(model, build_request("Hi"))
    assert "temperature" in server.requests[-1].body


@pytest.mark.parametrize(
    ("status_code", "error_message", "expected_hint"),
    [
        (400, '"auto" tool choice requires --enable-auto-tool-choice and --tool-call-parser to be set', "start vLLM"),
        (500, "tools param requires --jinja flag", "with --jinja"),
        (400, "registry.ollama.ai/library/gemma:latest does not support tools", "takes no tools"),
        (429, f'{QUOTA_MESSAGE} "code": "insufficient_quota"', "quota"),
        (429, f'{QUOTA_MESSAGE} "quotaId": "GenerateRequestsPerDayPerProjectPerModel-FreeTier"', "quota"),
        (402, "Insufficient Balance", "credit"),
    ],
)
async def test_permanent_error_is_raised_without_retry(server, model, status_code, error_message, expected_hint):
    server.script = build_error_script((status_code, error_message))
    with pytest.raises(ModelError, match=expected_hint):
        await get_response(model, build_request("Hi"))


async def test_per_minute_quota_error_is_retried(server, model):
    error_message = f'{QUOTA_MESSAGE} limit: 20 "quotaId": "GenerateRequestsPerMinutePerProjectPerModel"'
    server.script = build_error_script((429, error_message))
    first_event, *_, response = await collect_events(model, build_request("Hi"))
    assert isinstance(first_event, BackendUnavailable)
    assert response.text == "Hello"


@pytest.mark.parametrize(
    "error_message",
    [
        "Trying to keep the first 5000 tokens when context the overflows. However, the model is loaded with context "
        "length of only 4096 tokens, which is not enough.",
        "The input token count (5000) exceeds the maximum number of tokens allowed (4096).",
        "'max_tokens' or 'max_completion_tokens' is too large: 600. This model's maximum context length is 4096 tokens "
        "and your request has 5000 input tokens",
    ],
)
async def test_context_length_error_has_token_count_and_window(server, model, error_message):
    server.script = build_error_script((400, error_message))
    with pytest.raises(ContextLengthError) as exc_info:
        await get_response(model, build_request("Hi"))
    assert exc_info.value.token_count == 5000
    assert exc_info.value.context_window == 4096


@pytest.mark.parametrize(
    "deltas",
    [
        [(0, "1", "note", ARGUMENTS_A), (0, "2", "note", ARGUMENTS_B)],
        [
            (0, "1", "note", ""),
            (0, None, None, ARGUMENTS_A),
            (0, "2", "note", ARGUMENTS_B[:5]),
            (0, None, None, ARGUMENTS_B[5:]),
        ],
        [
            (0, "1", "note", ARGUMENTS_A[:5]),
            (0, "2", "note", ARGUMENTS_B[:5]),
            (0, "1", None, ARGUMENTS_A[5:]),
            (0, "2", None, ARGUMENTS_B[5:]),
        ],
        [(0, "", "note", ARGUMENTS_A), (0, "", "note", ARGUMENTS_B)],
        [(None, "", "note", ARGUMENTS_A), (None, "", "note", ARGUMENTS_B)],
        # Here every delta has a new id.
        [(0, "1", "note", ARGUMENTS_A[:5]), (0, "2", "", ARGUMENTS_A[5:]), (1, "3", "note", ARGUMENTS_B)],
        [
            (0, None, "note", ARGUMENTS_A[:5]),
            (0, None, "note", ARGUMENTS_A[5:]),
            (0, None, "note", ""),
            (1, None, "note", ARGUMENTS_B),
        ],
    ],
)
def test_accumulator_separates_parallel_calls_for_any_numbering(deltas):
    accumulator = CompletionAccumulator(build_request("Hi", tools=(NOTE_TOOL,)))
    for index, call_id, name, arguments in deltas:
        call_delta = {"index": index, "id": call_id, "function": {"name": name, "arguments": arguments}}
        accumulator.add_chunk(build_chunk(tool_calls=[call_delta]))
    first_call, second_call = accumulator.build_response().tool_calls
    assert first_call.arguments == {"text": "a"}
    assert second_call.arguments == {"text": "b"}
    assert first_call.id != second_call.id
