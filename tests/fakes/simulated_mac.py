"""A model server with a Mac's throughput and a prefix cache, and a user who converses with it, on a simulated clock.

Only the server's work advances the clock, so results do not depend on the host machine. Responses are scripted.
Like most servers, it cannot continue a partial assistant message unless a further user message requests that.
"""

import asyncio
import json
import re
from bisect import bisect
from contextlib import suppress
from dataclasses import dataclass
from types import SimpleNamespace
from unittest.mock import patch

from aiohttp import web

from memory.summary_text import REQUIRED_HEADINGS
from tests.fakes.model_server import FakeModelServer, RecordedRequest, build_tool_call, write_event
from tests.harness.polling import wait_until

PROMPT_TPS = 1000
GENERATION_TPS = 85
REQUEST_OVERHEAD_SECONDS = 0.05
CHARS_PER_TOKEN = 4
CHARS_PER_DELTA = 16
TOOL_CALL_TAG_TOKENS = 30  # This is approximately the size of the tags around a tool call in Qwen's format.
WORDS_PER_SUMMARY_LINE = 12
DELIVERY_DELAY_SECONDS = 0.005  # This is real time, in which the client receives what the server has written.
RESPONSE_TEXT = "That is worth thinking over, and here is how I would go about it. " * 12
SUMMARY_LAST_LINE = "- This is the last point."
_FACT_PATTERN = re.compile(r"My cousin \w+ keeps \d+ goats\.")


@dataclass(frozen=True)
class CachePolicy:
    """The prompt cache behavior of a server.

    Attributes:
        max_prompt_count: The number of prompts that the cache holds.
        prefill_step_tokens: The number of tokens that the server prefills before it detects a disconnected client.
        is_ollama: Whether the server has Ollama's endpoints. Ollama does not report cached tokens.
    """

    max_prompt_count: int
    prefill_step_tokens: int
    retains_interrupted_prefill: bool
    is_ollama: bool = False


LLAMA_CPP_POLICY = CachePolicy(max_prompt_count=32, prefill_step_tokens=2048, retains_interrupted_prefill=True)
MLX_LM_POLICY = CachePolicy(max_prompt_count=5, prefill_step_tokens=2048, retains_interrupted_prefill=False)
OLLAMA_POLICY = CachePolicy(
    max_prompt_count=1, prefill_step_tokens=512, retains_interrupted_prefill=True, is_ollama=True
)


def build_fact(index):
    """Return a sentence that is unique to `index`, which the extraction script recognizes as a fact."""
    name = "".join("bdfgklmnpr"[int(digit)] + "a" for digit in f"{index:03}").title()
    return f"My cousin {name} keeps {index} goats."


class SimulatedMacServer(FakeModelServer):
    """A `FakeModelServer` that charges simulated time for prefill and decode.

    Attributes:
        now: The simulated time in seconds.
        first_token_latencies: For each turn, the simulated seconds from the user's message to the end of prefill.
    """

    def __init__(self, context_window, cache_policy):
        super().__init__(context_window)
        self.cache_policy = cache_policy
        self.now = 0.0
        self.first_token_latencies = []
        self.script = lambda _: RESPONSE_TEXT
        self.summary_script = _generate_summary
        self.extraction_script = _extract_facts
        self._cached_prompts = []
        self._prefill_step_end_time = 0.0
        self._next_message_time = 0.0
        self._user_delay_seconds = 0.0
        self._is_background_interrupted = False

    async def simulate_conversation(self, harness, delay_seconds, build_text, should_stop):
        """Send `build_text(turn_index)` as the user, `delay_seconds` after each reply, until `should_stop()`."""
        self._user_delay_seconds = delay_seconds
        with patch("engine.remote.completion.time", SimpleNamespace(monotonic=lambda: self.now)):
            while not (self.first_token_latencies and should_stop()):
                await self._simulate_turn(harness, build_text)

    async def _simulate_turn(self, harness, build_text):
        """Run one turn, and then the background work that fits before the user's next message."""
        app = harness.app
        turn_index = len(self.first_token_latencies)
        self.now = self._next_message_time
        harness.ann.send_text(build_text(turn_index))
        await wait_until(
            lambda: len(self.first_token_latencies) > turn_index and not app.store.inbox.count_open_items()
        )
        await wait_until(lambda: self._is_background_interrupted or not app.background.scheduler.tasks)

    def build_routes(self):
        routes = super().build_routes()
        if self.cache_policy.is_ollama:
            routes += [
                web.get("/api/ps", self._list_loaded_models),
                web.post("/api/generate", self._list_loaded_models),
            ]
        return routes

    async def _list_loaded_models(self, http_request):
        return web.json_response({"models": [{"name": "scripted", "context_length": self.context_window}]})

    async def _complete(self, http_request):
        request = RecordedRequest(await http_request.json())
        self.requests.append(request)
        # Qwen's chat template puts the tools before the messages.
        prompt = json.dumps([request.body.get("tools"), *request.messages], ensure_ascii=False)
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        with suppress(ConnectionResetError):
            await response.prepare(http_request)
            cached_tokens = await self._simulate_prefill(request, prompt)
            completion_tokens = await self._simulate_decode(request, response)
            if request.kind == "turn":
                self._next_message_time = self.now + self._user_delay_seconds
                self._is_background_interrupted = False
            usage = {"prompt_tokens": len(prompt) // CHARS_PER_TOKEN, "completion_tokens": completion_tokens}
            if not self.cache_policy.is_ollama:
                usage["prompt_tokens_details"] = {"cached_tokens": cached_tokens}
            await write_event(response, choices=[{"delta": {}, "finish_reason": "stop"}], usage=usage)
            await response.write(b"data: [DONE]\n\n")
        return response

    async def _simulate_prefill(self, request, prompt):
        """Prefill the uncached part of `prompt`, and return the number of cached tokens."""
        # The server finishes the prefill step of an interrupted request before it starts on this one.
        self.now = max(self.now, self._prefill_step_end_time)
        await self._advance_clock(request, REQUEST_OVERHEAD_SECONDS)
        cached_chars = max(
            (_get_common_prefix_length(prompt[:-1], cached_prompt) for cached_prompt in self._cached_prompts), default=0
        )
        step_chars = self.cache_policy.prefill_step_tokens * CHARS_PER_TOKEN
        for start in range(cached_chars, len(prompt), step_chars):
            end = start + step_chars
            step_seconds = len(prompt[start:end]) / CHARS_PER_TOKEN / PROMPT_TPS
            self._prefill_step_end_time = self.now + step_seconds
            if self.cache_policy.retains_interrupted_prefill or end >= len(prompt):
                self._cache_prompt(prompt[:end])
            await self._advance_clock(request, step_seconds)
        if request.kind == "turn":
            self.first_token_latencies.append(self.now - self._next_message_time)
        return cached_chars // CHARS_PER_TOKEN

    async def _simulate_decode(self, request, response):
        """Stream the scripted output, and return the number of generated tokens."""
        completion_tokens = 0
        for index, part in enumerate(await self._words(request)):
            for delta, token_count in _split_into_deltas(index, part):
                await self._advance_clock(request, token_count / GENERATION_TPS)
                await write_event(response, choices=[{"delta": delta}])
                if not completion_tokens:
                    await asyncio.sleep(DELIVERY_DELAY_SECONDS)  # The client reads the clock at the first token.
                completion_tokens += token_count
        return round(completion_tokens)

    def _cache_prompt(self, prompt):
        """Cache `prompt`, replacing the cached prompts that are its prefixes and evicting the oldest ones."""
        prompts = [cached_prompt for cached_prompt in self._cached_prompts if not prompt.startswith(cached_prompt)]
        prompts.append(prompt)
        self._cached_prompts = prompts[-self.cache_policy.max_prompt_count :]

    async def _advance_clock(self, request, seconds):
        """Advance the clock. A background request that would pass the next user message blocks until cancelled."""
        if request.kind != "turn" and self.now + seconds > self._next_message_time:
            await asyncio.sleep(DELIVERY_DELAY_SECONDS)
            self._is_background_interrupted = True
            await asyncio.Event().wait()
        self.now += seconds


def _get_common_prefix_length(first, second):
    return bisect(range(1, len(first) + 1), False, key=lambda length: not second.startswith(first[:length]))


def _split_into_deltas(index, part):
    """Return the stream deltas of a response part, each with its token count."""
    if isinstance(part, str):
        fragments = [part[start : start + CHARS_PER_DELTA] for start in range(0, len(part), CHARS_PER_DELTA)]
        return [({"content": fragment}, len(fragment) / CHARS_PER_TOKEN) for fragment in fragments]
    tool_call = {"index": index, "id": f"call_{index}", "function": part}
    return [({"tool_calls": [tool_call]}, TOOL_CALL_TAG_TOKENS + len(part["arguments"]) / CHARS_PER_TOKEN)]


def _generate_summary(request):
    """Return a summary of the maximum length that the prompt allows, or its remaining lines for a continuation."""
    max_words = int(re.search(r"at most (\d+) words", request.prompt)[1])
    lines_per_section = max_words // WORDS_PER_SUMMARY_LINE // len(REQUIRED_HEADINGS)
    lines = ["Title: Goats and plans"]
    for heading in REQUIRED_HEADINGS:
        lines.append(f"## {heading}")
        lines += [f"- {heading} {index}: we went over it and agreed to carry on." for index in range(lines_per_section)]
    lines.append(SUMMARY_LAST_LINE)
    previous_lines = request.texts[-2].splitlines() if request.is_continuation else []
    return "\n".join(line for line in lines if line not in previous_lines)


def _extract_facts(request):
    """Return a `remember` call for each fact in the messages under extraction that has no such call yet."""
    count_match = re.search(r"the last (\d+) of the messages", request.last_user_content)
    if count_match:
        user_texts = [text.split("</quoted>")[-1] for text in request.texts if "Message " in text]
        source_text = " ".join(user_texts[-int(count_match[1]) :])
    else:
        source_text = request.last_user_content
    previous_calls_json = json.dumps([message.get("tool_calls") for message in request.messages])
    new_facts = [fact for fact in _FACT_PATTERN.findall(source_text) if fact not in previous_calls_json]
    return [build_tool_call("remember", fact=fact, quote=fact) for fact in new_facts] or "none"
