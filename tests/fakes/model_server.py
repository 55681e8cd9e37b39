"""An OpenAI-compatible server on loopback whose responses come from scripts. It runs on the test's event loop.

    async with FakeModelServer() as model:  # Settings: model_url=model.url
        model.script = lambda request: "Hello."
        ...
        assert "hi" in model.turn_requests[-1].prompt

A script receives a `RecordedRequest`, and may be a coroutine function. It returns one response part, or a list or an
iterator of them. A part is text, the result of `build_tool_call`, raw bytes for the stream, an `asyncio.Event` to wait
for, or `DISCONNECT`. The default script responds with "Re: <the last user message>".
"""

import asyncio
import inspect
import json
import re
from collections.abc import Iterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

from aiohttp import web

DEFAULT_SUMMARY = "## Topics\n- what was said earlier\n## Open tasks\n- none"
DISCONNECT = object()


def build_tool_call(name, /, **arguments):
    return {"name": name, "arguments": json.dumps(arguments)}


async def write_event(response, **payload):
    """Write `payload` to a streaming response as one server-sent event."""
    await response.write(f"data: {json.dumps(payload)}\n\n".encode())


def _strip_injected_text(content):
    """Remove the quoted context and the timestamp that precede a user's own text in a message."""
    timestamped_text = re.split(r"</quoted>\n\n(?=\[\w{3} \d{4}-)", content)[-1]
    return re.sub(r"^\[\w{3} \d{4}-[^\]]*\] ?", "", timestamped_text)


def _extract_text(message):
    content = message.get("content") or ""
    return content if isinstance(content, str) else " ".join(part.get("text", "") for part in content)


class ScriptedHttpError(Exception):
    """Raised by a script to make the server respond with an HTTP error."""

    def __init__(self, status_code, message):
        self.status_code = status_code
        self.message = message


@dataclass
class RecordedRequest:
    """A chat completion request that the server received."""

    body: dict

    @property
    def messages(self):
        return self.body["messages"]

    @property
    def texts(self):
        return [_extract_text(message) for message in self.messages]

    @property
    def prompt(self):
        return "\n".join(self.texts)

    @property
    def system_prompt(self):
        return self.texts[0]

    @property
    def agent_name(self):
        return re.search(r"Your name here is (\w+)", self.system_prompt)[1]

    @property
    def last_user_content(self):
        """The text of the last user message, including injected context."""
        return next(_extract_text(message) for message in reversed(self.messages) if message["role"] == "user")

    @property
    def user_text(self):
        """The text of the last user message, without injected context or the timestamp."""
        return _strip_injected_text(self.last_user_content)

    @property
    def unanswered_texts(self):
        """The text of every user message since the last final reply, in the same form as `user_text`."""
        texts = []
        for message in self.messages:
            if message["role"] == "user":
                texts.append(_strip_injected_text(_extract_text(message)))
            elif message["role"] == "assistant" and not message.get("tool_calls"):
                texts.clear()
        return texts

    @property
    def tool_result(self):
        """The text of the last message if that is a tool result, and otherwise None."""
        return self.texts[-1] if self.messages[-1]["role"] == "tool" else None

    @property
    def is_continuation(self):
        """Whether the request asks the model to continue an interrupted response."""
        return self.last_user_content.startswith("You were cut off")

    @property
    def kind(self):
        """The purpose of the request, inferred from its prompt.

        It is "turn", "warm" (cache warming), "picture" (image captioning or transcription), "review" (fact extraction
        or profile compaction), "summary" or "note". A continuation has the kind of the request that it continues.
        """
        if self.is_continuation:
            return RecordedRequest({"messages": self.messages[:-2]}).kind
        if self.body.get("max_tokens") == 1:
            return "warm"
        content = self.last_user_content
        if "Describe the picture" in content or "Copy all the text on this page" in content:
            return "picture"
        if content.startswith(("Pause the conversation and review", "Pause the conversation: the profile")):
            return "review"
        if content.startswith("Pause the conversation"):
            return "summary" if "working summary" in content else "note"
        return "turn"


def _estimate_prompt_tokens(request):
    return (len(request.prompt) + len(json.dumps(request.body.get("tools", "")))) // 4


class FakeModelServer:
    def __init__(self, context_window=8192, record_requests=True):
        self.context_window = context_window
        self.record_requests = record_requests
        self.script = lambda request: f"Re: {request.user_text[:200]}"
        self.summary_script = lambda request: DEFAULT_SUMMARY
        self.extraction_script = lambda request: "none"
        self.image_script = lambda request: "A picture."
        self.count_tokens = _estimate_prompt_tokens
        self.requests = []
        self.overflow_count = 0

    @property
    def turn_requests(self):
        return [request for request in self.requests if request.kind == "turn"]

    def build_routes(self):
        return [web.get("/v1/models", self._list_models), web.post("/v1/chat/completions", self._complete)]

    async def __aenter__(self):
        app = web.Application(client_max_size=2**28)
        app.add_routes(self.build_routes())
        self._runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.1)
        await self._runner.setup()
        self._site = web.TCPSite(self._runner, "127.0.0.1", 0)
        await self._site.start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}/v1"
        return self

    async def __aexit__(self, *_):
        await self._runner.cleanup()

    @asynccontextmanager
    async def simulate_outage(self):
        """Stop listening for the duration of the block, and then listen again on the same port."""
        port = self._runner.addresses[0][1]
        await self._site.stop()
        yield
        self._site = web.TCPSite(self._runner, "127.0.0.1", port)
        await self._site.start()

    async def _list_models(self, http_request):
        return web.json_response({"data": [{"id": "scripted", "max_model_len": self.context_window}]})

    async def _complete(self, http_request):
        request = RecordedRequest(await http_request.json())
        if self.record_requests:
            self.requests.append(request)
        try:
            parts = await self._words(request)
        except ScriptedHttpError as error:
            return web.json_response({"error": {"message": error.message}}, status=error.status_code)
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        with suppress(ConnectionResetError):  # The client was killed, or it cancelled the request.
            await self._stream_parts(http_request, response, request, parts)
        return response

    async def _stream_parts(self, http_request, response, request, parts):
        await response.prepare(http_request)
        for index, part in enumerate(parts):
            if isinstance(parts, Iterator):  # An iterator may be infinite, so other tasks must get to run.
                await asyncio.sleep(0)
            if part is DISCONNECT:
                http_request.transport.close()
                return
            if isinstance(part, asyncio.Event):
                await part.wait()
            elif isinstance(part, bytes):
                await response.write(part)
            elif isinstance(part, str):
                await write_event(response, choices=[{"delta": {"content": part}}])
            else:
                tool_call = {"index": index, "id": f"call_{len(self.requests)}_{index}", "function": part}
                await write_event(response, choices=[{"delta": {"tool_calls": [tool_call]}}])
        await write_event(response, choices=[{"delta": {}, "finish_reason": "stop"}])
        usage = {"prompt_tokens": self.count_tokens(request), "completion_tokens": len(parts)}
        await write_event(response, choices=[], usage=usage)
        await response.write(b"data: [DONE]\n\n")

    async def _words(self, request):
        """Run the script for the kind of `request`, and return a list or an iterator of response parts."""
        token_count = self.count_tokens(request)
        if token_count > self.context_window:
            self.overflow_count += 1
            raise ScriptedHttpError(
                400,
                f"This model's maximum context length is {self.context_window} tokens. "
                f"However, your request has {token_count} input tokens.",
            )
        scripts_by_kind = {
            "turn": self.script,
            "summary": self.summary_script,
            "review": self.extraction_script,
            "picture": self.image_script,
            "note": lambda _: "Working on the plan.",
        }
        script = scripts_by_kind.get(request.kind, lambda _: ".")
        output = script(request)
        if inspect.isawaitable(output):
            output = await output
        return output if isinstance(output, list | Iterator) else [output]
