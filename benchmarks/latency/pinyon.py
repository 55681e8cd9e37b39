"""Pinyon's scenarios in the latency benchmark: the real application, timed from the inbox to the first visible text."""

import asyncio
import math
import multiprocessing
import random
import sys
import time
from contextlib import aclosing, asynccontextmanager
from dataclasses import replace
from itertools import count

from benchmarks.app_client import HeadlessChannel, run_app
from benchmarks.common import UNREACHABLE_URL, suppress_info_logs
from benchmarks.latency.measurements import TurnMeasurement, list_turn_start_indexes
from bot.app import App
from bot.settings import Settings
from engine.mlx.model import MlxModel
from engine.model import ModelMessage, ModelRequest, ModelResponse, Priority
from memory.home import DEFAULT_AGENT
from memory.repositories.inbox import InboundMessage

# Output is limited because a random-weight model never generates an end-of-sequence token.
MAX_REPLY_TOKENS = 48
MAX_BACKGROUND_TOKENS = 128
TOKENS_PER_EXCHANGE = 200  # With its date and template tokens, a seeded exchange takes slightly more.
IDLE_POLL_COUNT = 6  # The model counts as idle after this many consecutive polls without a request.
TOWN_NAMES = [
    prefix + suffix for prefix in ("Alder", "Brack", "Corn", "Dun", "Elm") for suffix in ("holm", "wick", "ford", "by")
]
_FILLER_WORDS = (
    "we they took left found made kept saw the a our their old new small green early late garden river kitchen letter "
    "table window winter market train road with from under near after before and but then because while again"
)


def generate_filler(rng, token_count):
    """Return about `token_count` tokens of text. Each filler word is about one token."""
    return " ".join(rng.choices(_FILLER_WORDS.split(), k=token_count - 1)) + "."


class InstrumentedModel(MlxModel):
    """Limits the output length, and records the last interactive request and the prefill work."""

    active_request_count = 0
    prefilled_tokens = 0
    last_request = None
    last_usage = None

    def install_prefill_counter(self):
        """Count all prefilled tokens. A request's own usage omits background prefill that its user waits for."""
        from engine.mlx.prompt_cache import PromptCache

        prefill_tokens = PromptCache.prefill_tokens

        def count_and_prefill(cache, tokens, *args, **kwargs):
            self.prefilled_tokens += len(tokens)
            return prefill_tokens(cache, tokens, *args, **kwargs)

        PromptCache.prefill_tokens = count_and_prefill

    async def stream_response(self, request):
        is_interactive = request.priority == Priority.INTERACTIVE
        if is_interactive:
            request = replace(request, max_tokens=MAX_REPLY_TOKENS)
            self.last_request = request
        else:
            request = replace(request, max_tokens=min(request.max_tokens, MAX_BACKGROUND_TOKENS))
        self.active_request_count += 1
        try:
            async with aclosing(super().stream_response(request)) as events:
                async for event in events:
                    if is_interactive and isinstance(event, ModelResponse):
                        self.last_usage = event.usage
                    yield event
        finally:
            self.active_request_count -= 1

    async def warm_cache(self, request):
        self.active_request_count += 1
        try:
            await super().warm_cache(request)
        finally:
            self.active_request_count -= 1

    async def wait_until_idle(self):
        idle_poll_count = 0
        while idle_poll_count < IDLE_POLL_COUNT:
            await asyncio.sleep(0.05)
            idle_poll_count = 0 if self.active_request_count else idle_poll_count + 1


class TimingChannel(HeadlessChannel):
    """Sends messages as any user, and records when the first text of a reply is shown."""

    def __init__(self, app, first_town_index):
        super().__init__(app)
        self.model = app.model
        self._town_indexes = count(first_town_index)
        self._first_text_time = None
        self._prefilled_tokens_at_first_text = 0
        self._output_event = asyncio.Event()

    def list_agents(self):
        return [DEFAULT_AGENT]

    def show_activity(self, chat, activity):
        if activity and activity.partial_text and not self._first_text_time:
            self._first_text_time = time.perf_counter()
            # The last prompt token bypasses `prefill_tokens`, because its logits are needed.
            self._prefilled_tokens_at_first_text = self.model.prefilled_tokens + 1
        if self._first_text_time or not activity:
            self._output_event.set()

    async def send_and_wait(self, text, user_id=0, kind="message"):
        chat = self._get_chat(user_id)
        self._output_event.clear()
        self.app.store.inbox.add(chat.id, InboundMessage(kind, text, time.time()))
        await self._output_event.wait()  # Polling the inbox before the first output would slow the timed turn.
        while self.app.store.inbox.list_open_items(chat.id, limit=1):
            await asyncio.sleep(0.01)

    async def measure_turn(self, user_id=0, *, wait_for_idle=True):
        """Ask about the next town, so that every turn retrieves different chunks."""
        if wait_for_idle:
            await self.model.wait_until_idle()
        town_name = TOWN_NAMES[next(self._town_indexes) % len(TOWN_NAMES)]
        self._first_text_time = None
        initial_prefilled_tokens = self.model.prefilled_tokens
        start_time = time.perf_counter()
        await self.send_and_wait(f"When does the {town_name} ferry sail?", user_id)
        if not self._first_text_time:
            raise RuntimeError(f"The turn of user_id {user_id} streamed no text")
        if self._get_conversation(user_id).is_context_warning_sent:
            raise RuntimeError(
                "The context window is nearly full, which reduces retrieval: lower --tokens or --repeats"
            )
        return TurnMeasurement(
            first_token_seconds=self._first_text_time - start_time,
            prefilled_tokens=self._prefilled_tokens_at_first_text - initial_prefilled_tokens,
            cached_tokens=self.model.last_usage.cached_tokens,
            request=replace(self.model.last_request, on_scheduled=tuple),  # `tuple` is a no-op that can be pickled.
        )

    async def seed_history(self, token_count, user_id=0):
        """Append and prefill a history of `token_count` tokens, and return a turn whose prompt has all of it."""
        await self.send_and_wait("Hello", user_id)
        await self.model.wait_until_idle()
        store = self.app.store
        conversation = self._get_conversation(user_id)
        rng = random.Random(user_id)
        with store.db.begin_transaction():
            for _ in range(math.ceil(token_count / TOKENS_PER_EXCHANGE)):
                store.messages.append_message(conversation, "user", generate_filler(rng, 50))
                store.messages.append_message(conversation, "assistant", generate_filler(rng, 120))
        # The first turn may be answered from a short window, while the full history is prefilled in the background.
        await self.measure_turn(user_id)
        return await self.measure_turn(user_id)

    async def measure_turn_during_prefill(self, rng):
        """Measure a turn that arrives while the model prefills long background prompts."""
        await self.model.wait_until_idle()
        profile = await self.model.wait_until_ready()
        text = generate_filler(rng, profile.context_window // 3)

        async def prefill_forever():
            for index in count():
                messages = (ModelMessage("system", f"{index} {text}"),)
                request = ModelRequest(messages, "background", "background", priority=Priority.BACKGROUND)
                await self.model.warm_cache(request)

        prefill_task = asyncio.create_task(prefill_forever())
        await asyncio.sleep(rng.uniform(0.3, 0.6))
        if prefill_task.done():
            raise RuntimeError("The background prefill failed") from prefill_task.exception()
        turn = await self.measure_turn(wait_for_idle=False)
        prefill_task.cancel()
        return turn

    def _get_conversation(self, user_id):
        chat = self._get_chat(user_id)
        return self.app.store.conversations.get_or_create_active(chat.id, chat.tenant, DEFAULT_AGENT)

    def _get_chat(self, user_id):
        return self.app.store.chats.get_or_create(self.name, user_id, 0, f"user{user_id}")


def add_recent_token_counts(model, turns_by_kind):
    """Return the turns with `recent_tokens` set. Counting between turns would delay the back-to-back ones."""
    template = model._runtime.loaded_model.template

    def count_recent_tokens(request):
        previous_turn_index = list_turn_start_indexes(request.messages)[-2]
        older_prompt = template.tokenize_history(replace(request, messages=request.messages[:previous_turn_index]))
        return len(template.tokenize_prompt(request).tokens) - len(older_prompt.tokens)

    return {
        kind: [replace(turn, recent_tokens=count_recent_tokens(turn.request)) for turn in turns]
        for kind, turns in turns_by_kind.items()
    }


def write_documents(directory):
    """Write three documents per town, unless an earlier process has written them."""
    directory.mkdir(parents=True, exist_ok=True)
    rng = random.Random(0)
    for town_name in TOWN_NAMES:
        for index in range(3):
            path = directory / f"{town_name}-{index}.md"
            if not path.exists():
                path.write_text(f"The {town_name} ferry sails from {town_name} pier. {generate_filler(rng, 95)}")


@asynccontextmanager
async def open_timing_channel(config, first_town_index=0, cache_memory_bytes=None):
    model = InstrumentedModel(
        str(config.model_directory),
        config.home_directory / "cache",
        context_window=config.context_window,
        cache_memory_bytes=cache_memory_bytes,
    )
    app = App(Settings(home=config.home_directory, embedding_model="", api_url=UNREACHABLE_URL), model=model)
    knowledge_directory = app.home.get_knowledge_directory(DEFAULT_AGENT)
    write_documents(knowledge_directory)
    await app.knowledge.document_store.sync_directory(knowledge_directory)
    channel = TimingChannel(app, first_town_index)
    async with run_app(app, channel):
        # As in the daemon, the other services start while the model loads.
        app.request_model_load()
        await model.wait_until_ready()
        model.install_prefill_counter()
        yield channel


async def measure_ordinary_turns(config, send_result):
    async with open_timing_channel(config) as channel:
        turns_by_kind = {"seed": [await channel.seed_history(config.history_tokens)]}
        turns_by_kind["ordinary"] = [await channel.measure_turn() for _ in range(config.repeat_count)]
        send_result(turns_by_kind)


async def measure_until_killed(config, send_result):
    """Measure one conversation, and then keep the application running so that it ends without a clean shutdown."""
    rng = random.Random(1)
    repeats = range(config.repeat_count)
    async with open_timing_channel(config) as channel:
        turns_by_kind = {"seed": [await channel.seed_history(config.history_tokens)]}
        turns_by_kind["ordinary"] = [await channel.measure_turn() for _ in repeats]
        turns_by_kind["back-to-back"] = [await channel.measure_turn(wait_for_idle=False) for _ in repeats]
        turns_by_kind["background prefill"] = [await channel.measure_turn_during_prefill(rng) for _ in repeats]
        await channel.model.wait_until_idle()
        send_result(add_recent_token_counts(channel.model, turns_by_kind))
        await asyncio.Event().wait()


async def measure_after_restart(config, send_result):
    """Continue the conversation of `measure_until_killed`, and then compact it."""
    previous_turn_count = 3 * config.repeat_count + 2
    async with open_timing_channel(config, first_town_index=previous_turn_count) as channel:
        restart_turn = await channel.measure_turn(wait_for_idle=False)
        await channel.send_and_wait("/compact", kind="command")
        compaction_turn = await channel.measure_turn()
        if compaction_turn.request.cache_key == restart_turn.request.cache_key:
            raise RuntimeError(f"/compact did not change cache_key {restart_turn.request.cache_key!r}")
        turns_by_kind = {"restart": [restart_turn], "compaction": [compaction_turn]}
        send_result(add_recent_token_counts(channel.model, turns_by_kind))


async def measure_cache_sharing(config, send_result):
    """Measure conversations that alternate, with cache memory for half of them."""
    config = replace(config, home_directory=config.home_directory / "shared")
    user_ids = range(config.conversation_count)
    async with open_timing_channel(config, cache_memory_bytes=config.cache_memory_bytes) as channel:
        turns_by_kind = {
            "sharing, seed": [await channel.seed_history(config.history_tokens, user_id) for user_id in user_ids],
            "sharing": [await channel.measure_turn(user_id) for user_id in user_ids],
            "sharing, back-to-back": [await channel.measure_turn(user_id, wait_for_idle=False) for user_id in user_ids],
        }
        send_result(add_recent_token_counts(channel.model, turns_by_kind))


def run_in_subprocess(scenario, config):
    """Run `scenario` in a new process, return the result that it sends, and stop the process with SIGKILL."""
    print(f"Pinyon: {scenario.__name__}", file=sys.stderr)
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_run_scenario, args=(scenario, config, sender))
    process.start()
    sender.close()
    try:
        return receiver.recv()
    finally:
        process.kill()
        process.join()


def _run_scenario(scenario, config, sender):
    suppress_info_logs()
    asyncio.run(scenario(config, sender.send))
