import asyncio
import random
import shutil
from contextlib import aclosing
from dataclasses import replace

import numpy as np
import pytest

from engine.catalog import FALLBACK_MODEL, download_snapshot, estimate_footprint
from engine.mlx import cache_files, disk_cache, template
from engine.model import ModelMessage, PrefillProgress, Priority
from engine.remote.model import RemoteModel
from tests.engine.mlx.logits_recorder import LogitsRecorder
from tests.engine.request_helpers import (
    build_exchange,
    build_request,
    count_prefilled_tokens,
    generate_words,
    get_response,
)
from tests.fakes import tiny_qwen

HISTORY = [message for turn in range(6) for message in build_exchange(generate_words(120, turn))]


class UncachedModel:
    """The reference for text: mlx-lm alone, which processes the whole rendered prompt in one pass without a cache."""

    def __init__(self, directory):
        from tests.fakes.mlx_server import load_model

        self._model, self._tokenizer = load_model(str(directory))

    def assert_logits_match(self, request, actual_logits):
        import mlx.core as mx

        messages = [{"role": message.role, "content": message.text} for message in request.messages]
        tokens = self._tokenizer.apply_chat_template(messages, add_generation_prompt=True, enable_thinking=False)
        tokens += [int(logits.argmax()) for logits in actual_logits[:-1]]
        if hasattr(self._model, "language_model"):
            backbone = self._model.language_model.model
            lm_head = self._model.language_model.lm_head
        else:
            backbone = self._model.model
            lm_head = backbone.embed_tokens.as_linear
        hidden_states = backbone(mx.array(tokens)[None])[0, -len(actual_logits) :]
        np.testing.assert_allclose(np.array(actual_logits), np.array(lm_head(hidden_states)), atol=1e-3)


@pytest.fixture
def recorder():
    return LogitsRecorder()


async def get_cache_memory_bytes(model):
    caches = model._runtime.pool._caches.values()
    return await model._on_thread(model._runtime, lambda: sum(cache.nbytes for cache in caches))


async def count_cached_tokens(model, request):
    response = await get_response(model, request)
    return response.usage.cached_tokens


def list_cache_files(tmp_path):
    return sorted(path for path in (tmp_path / "cache").rglob("*") if path.is_file())


async def test_restored_cache_matches_uncached_logits(create_model, tiny_model_directory, recorder):
    model = create_model(sampler_factory=recorder)
    await get_response(model, build_request(*HISTORY, "Recalled: a goose. Where?"))
    request = build_request(*HISTORY, *build_exchange("Where?"), "And then?")
    assert await count_prefilled_tokens(model, request) < 40
    UncachedModel(tiny_model_directory).assert_logits_match(request, recorder.logits[request])
    assert await model.measure_restore_divergence() < 1e-4


@pytest.mark.parametrize("restart", [False, True])
async def test_reused_cache_key_leaks_no_old_state(create_model, tiny_model_directory, recorder, restart):
    """Keys are reused after the database is restored from a backup, when new conversations get the IDs of lost ones."""
    model = create_model(sampler_factory=recorder)
    await model.warm_cache(build_request(*HISTORY))
    if restart:
        await model.close()
        model = create_model(sampler_factory=recorder)
    assert await count_cached_tokens(model, build_request(*HISTORY, "Where?", tenant="bob")) == 0
    request = build_request(*HISTORY[:2], *build_exchange(generate_words(700, 99)), "Where?")
    await get_response(model, request)
    UncachedModel(tiny_model_directory).assert_logits_match(request, recorder.logits[request])


async def test_attention_only_cache_is_reloaded_and_trimmed_exactly(create_model, recorder):
    history = build_exchange(generate_words(30))
    model = create_model(FALLBACK_MODEL, sampler_factory=recorder)
    await get_response(model, build_request(*history, "Recalled: a goose. Where?"))
    await model.close()
    model = create_model(FALLBACK_MODEL, sampler_factory=recorder)
    assert await count_prefilled_tokens(model, build_request(*history, "Where was the old ferry?")) < 20
    request = build_request(*history, "Where was the old town?")
    assert await count_prefilled_tokens(model, request) < 10
    UncachedModel(download_snapshot(FALLBACK_MODEL)).assert_logits_match(request, recorder.logits[request])


@pytest.mark.parametrize(("warm_between_turns", "turn_count", "token_limit"), [(True, 50, 30), (False, 10, 50)])
async def test_prefill_per_turn_does_not_grow_with_history(create_model, warm_between_turns, turn_count, token_limit):
    model = create_model()
    history = []
    prefilled_counts = []
    for turn in range(turn_count):
        question = f"Is it {turn % 10}?"
        request = build_request(*history, f"Recalled: {turn % 7} geese.\n{question}", max_tokens=1)
        prefilled_counts.append(await count_prefilled_tokens(model, request))
        history += build_exchange(question)
        if warm_between_turns:
            await model.warm_cache(build_request(*history, priority=Priority.BACKGROUND))
    assert max(prefilled_counts[2:]) <= prefilled_counts[1]
    assert prefilled_counts[1] < token_limit


async def test_background_requests_add_no_prefill_to_next_turn(create_model):
    model = create_model()
    await model.warm_cache(build_request(*HISTORY))
    baseline_count = await count_prefilled_tokens(model, build_request(*HISTORY, "Hello!"))
    for instruction in ("Summarise.", "Write a note.", "Summarise again.", "Once more."):
        request = build_request(*HISTORY, instruction, priority=Priority.BACKGROUND)
        assert await count_prefilled_tokens(model, request) < 25
    assert await count_prefilled_tokens(model, build_request(*HISTORY, "Hello?")) == baseline_count


async def test_outdated_warm_request_does_not_trim_cache(create_model):
    model = create_model(cache_disk_bytes=0)
    await model.warm_cache(build_request(*HISTORY))
    await model.warm_cache(build_request(*HISTORY[:-2]))
    assert await count_prefilled_tokens(model, build_request(*HISTORY, "Hello?")) < 20


async def test_fork_preserves_source_and_stays_within_tenant(create_model):
    model = create_model(cache_disk_bytes=0)
    system_prompt = generate_words(200)

    async def count_prefill(*messages, **options):
        return await count_prefilled_tokens(model, build_request(*messages, system_prompt=system_prompt, **options))

    await model.warm_cache(build_request(*HISTORY, system_prompt=system_prompt))
    assert await count_prefill(*HISTORY[:-2], "Aside", cache_key="thread") < 20
    assert await count_prefill("Afresh", cache_key="new") < 20
    assert await count_prefill(*HISTORY, "On we go") < 20
    assert await count_prefill("Afresh", tenant="bob") > 200


async def test_early_divergence_resumes_from_periodic_snapshot(create_model, monkeypatch):
    monkeypatch.setattr(template, "SNAPSHOT_INTERVAL_TOKENS", 256)
    model = create_model(cache_disk_bytes=0)
    await model.warm_cache(build_request(*HISTORY))
    assert await count_cached_tokens(model, build_request(*HISTORY[:4], "Back then")) == 256


async def test_cancelled_prefill_keeps_its_progress(create_model):
    model = create_model()
    request = build_request(generate_words(4000))
    async with aclosing(model.stream_response(request)) as stream:
        async for progress in stream:
            if progress.processed_tokens > 20:
                break
    assert isinstance(progress, PrefillProgress)
    assert progress.processed_tokens < progress.total_tokens
    assert await count_cached_tokens(model, request) >= progress.processed_tokens


async def test_prefill_step_pauses_between_layer_groups(create_model):
    import mlx.core as mx

    from engine.mlx.prompt_cache import PromptCache

    model = create_model()
    await model.wait_until_ready()

    def run_interleaved_prefills():
        tokens = np.arange(100, dtype=np.int32)
        paused_cache = PromptCache(model._runtime.loaded_model)
        paused_cache.prefill_tokens(tokens)
        paused_cache.evaluate_pending(deadline=0)
        uninterrupted_cache = PromptCache(model._runtime.loaded_model)
        uninterrupted_cache.prefill_tokens(tokens)
        uninterrupted_cache.evaluate_pending()
        pause_count = 0
        while not paused_cache.is_evaluated:
            paused_cache.evaluate_pending(deadline=0)
            pause_count += 1
        logits = paused_cache.compute_logits(mx.array([5])).tolist()
        expected_logits = uninterrupted_cache.compute_logits(mx.array([5])).tolist()
        return pause_count, logits, expected_logits

    pause_count, logits, expected_logits = await model._on_thread(model._runtime, run_interleaved_prefills)
    assert pause_count == 3
    assert logits == expected_logits


async def test_disk_cache_survives_restart_and_saves_incrementally(create_model, tmp_path):
    model = create_model()
    request = build_request(*HISTORY, "Hello?")
    assert await model.estimate_prefill_seconds(request) > 0
    await model.warm_cache(build_request(*HISTORY))

    restarted_model = create_model()  # The first model is not closed, as after a SIGKILL.
    cached_seconds = await restarted_model.estimate_prefill_seconds(request)
    uncached_seconds = await restarted_model.estimate_prefill_seconds(replace(request, tenant="bob"))
    assert 0 < cached_seconds < uncached_seconds / 10
    assert await count_prefilled_tokens(restarted_model, request) < 20

    block_path = max(list_cache_files(tmp_path), key=lambda path: path.stat().st_size)
    block_inode = block_path.stat().st_ino
    history = list(HISTORY)
    for turn in range(6):
        history += build_exchange(f"More {turn}")
        await restarted_model.warm_cache(build_request(*history))
    assert block_path.stat().st_ino == block_inode
    assert len(list_cache_files(tmp_path)) == 5  # There is one block, and snapshots of the system prompt and 3 turns.
    assert not any(path.stat().st_mode & 0o077 for path in list_cache_files(tmp_path))


async def test_4_bit_bfloat16_cache_is_reloaded_bit_for_bit(create_model, tmp_path, monkeypatch):
    """This is the model format that is used on a Mac."""
    model_directory = tiny_qwen.build_quantized_model(tmp_path / "quantized")
    monkeypatch.setattr("engine.mlx.loaded_model.is_cpu_backend", lambda: False)  # Prevent the cast to float32.
    monkeypatch.setattr("engine.mlx.throughput.MIN_PREFILL_STEP_TOKENS", 100)  # Rounding depends on the step sizes.
    monkeypatch.setattr(disk_cache, "BLOCK_TOKENS", 32)
    history = build_exchange(generate_words(60))
    request = build_request(*history, "Hi", max_tokens=1)
    recorded_dtypes = set()
    recorded_logits = []

    def sample_token(logits):
        recorded_dtypes.add(str(logits.dtype))
        recorded_logits.append(logits.tolist())
        return logits.argmax()

    model = create_model(model_directory, sampler_factory=lambda _: sample_token)
    await model.warm_cache(build_request(*history))
    assert await count_prefilled_tokens(model, request) < 20
    restarted_model = create_model(model_directory, sampler_factory=lambda _: sample_token)
    assert await count_prefilled_tokens(restarted_model, request) < 20
    assert recorded_logits[0] == recorded_logits[1]
    assert recorded_dtypes == {"mlx.core.bfloat16"}
    assert await restarted_model.measure_restore_divergence() == 0


@pytest.mark.parametrize("corruption", ["flip", "truncate", "swap", "delete"])
async def test_corrupt_files_fall_back_to_prefill(create_model, tiny_model_directory, tmp_path, recorder, corruption):
    await create_model().warm_cache(build_request(*HISTORY[:8]))
    model = create_model(sampler_factory=recorder)
    await model.wait_until_ready()
    paths = list_cache_files(tmp_path)
    contents = [path.read_bytes() for path in paths]
    for path, data, other_data in zip(paths, contents, contents[1:] + contents[:1], strict=True):
        if corruption == "flip":
            path.write_bytes(bytes([data[0] ^ 1]) + data[1:])
        elif corruption == "truncate":
            path.write_bytes(data[:2])
        elif corruption == "swap":
            path.write_bytes(other_data)
    if corruption == "delete":
        shutil.rmtree(tmp_path / "cache")
    request = build_request(*HISTORY[:8], "Hello?")
    assert await count_cached_tokens(model, request) == 0
    UncachedModel(tiny_model_directory).assert_logits_match(request, recorder.logits[request])


async def test_loading_a_model_deletes_files_of_other_models(create_model, tiny_model_directory, tmp_path):
    await create_model().warm_cache(build_request(*HISTORY[:2]))
    assert list_cache_files(tmp_path)
    other_model = create_model(shutil.copytree(tiny_model_directory, tmp_path / "other"))
    await other_model.wait_until_ready()
    assert not list_cache_files(tmp_path)


async def test_disk_limit_evicts_least_recently_used_files(create_model, tmp_path):
    disk_limit_bytes = 400_000
    model = create_model(cache_disk_bytes=disk_limit_bytes)
    for tenant in "abc":
        await model.warm_cache(build_request(*HISTORY[:4], tenant=tenant))
        assert sum(path.stat().st_size for path in list_cache_files(tmp_path)) <= disk_limit_bytes
    await model.warm_cache(build_request(generate_words(2000), tenant="too large to save"))
    restarted_model = create_model(cache_disk_bytes=disk_limit_bytes)
    assert await count_prefilled_tokens(restarted_model, build_request(*HISTORY[:4], "Hi", tenant="c")) < 20
    assert await count_prefilled_tokens(restarted_model, build_request(*HISTORY[:4], "Hi", tenant="a")) > 200


@pytest.mark.parametrize("disk_state", ["full", "unwritable"])
async def test_memory_cache_works_when_disk_writes_fail(create_model, tmp_path, monkeypatch, disk_state):
    if disk_state == "full":
        monkeypatch.setattr(cache_files, "MIN_FREE_DISK_BYTES", 2**60)
    else:
        (tmp_path / "cache").write_text("a regular file instead of a directory")
    model = create_model()
    await model.warm_cache(build_request(*HISTORY[:2]))
    assert await count_prefilled_tokens(model, build_request(*HISTORY[:2], "Hello?")) < 20
    assert not list_cache_files(tmp_path)


async def test_erase_caches_deletes_one_tenant_even_during_prefill(create_model, tmp_path):
    model = create_model()
    await model.warm_cache(build_request(*HISTORY[:2], tenant="bob"))
    bob_paths = list_cache_files(tmp_path)
    assert bob_paths
    await model.warm_cache(build_request(*HISTORY[:2]))

    loop = asyncio.get_running_loop()
    prefill_started = asyncio.Event()
    long_request = build_request(
        generate_words(5000), cache_key="long", on_scheduled=lambda: loop.call_soon_threadsafe(prefill_started.set)
    )
    warm_task = asyncio.create_task(model.warm_cache(long_request))
    await prefill_started.wait()
    await model.erase_caches("ann")
    await warm_task
    assert list_cache_files(tmp_path) == bob_paths
    assert await count_cached_tokens(model, build_request(*HISTORY[:2], "Hi")) == 0
    await model.close()

    bob_paths[0].with_name(f".{cache_files.hash_name('ann')}-0.partial").write_bytes(b"left by a crash")
    unloaded_model = create_model()
    await unloaded_model.erase_caches("ann")
    assert list_cache_files(tmp_path) == bob_paths

    await RemoteModel("http://127.0.0.1:9/v1", cache_directory=tmp_path / "cache").erase_caches("bob")
    assert not list_cache_files(tmp_path)


async def test_requests_over_memory_budget_finish_and_reload_from_disk(create_model, tiny_model_directory):
    budget_bytes = estimate_footprint(tiny_model_directory).get_cache_bytes(2048)
    model = create_model(context_window=2048, cache_memory_bytes=budget_bytes)
    histories = {cache_key: build_exchange(generate_words(1100, cache_key)) for cache_key in "abc"}
    requests = [build_request(*history, cache_key=cache_key) for cache_key, history in histories.items()]
    await asyncio.gather(*map(model.warm_cache, requests))
    for cache_key, history in histories.items():
        assert await count_prefilled_tokens(model, build_request(*history, "Hi", cache_key=cache_key)) < 20
        assert await get_cache_memory_bytes(model) <= budget_bytes


async def test_released_cache_is_evicted_first(create_model, tiny_model_directory):
    budget_bytes = int(2.2 * estimate_footprint(tiny_model_directory).get_cache_bytes(700))
    model = create_model(context_window=1024, cache_memory_bytes=budget_bytes, cache_disk_bytes=0)
    histories = {cache_key: build_exchange(generate_words(400, cache_key)) for cache_key in "abc"}
    for cache_key, history in histories.items():
        await model.warm_cache(build_request(*history, cache_key=cache_key))
        model.release_cache("b")
    assert await count_prefilled_tokens(model, build_request(*histories["a"], "Hi", cache_key="a")) < 20
    assert await count_prefilled_tokens(model, build_request(*histories["b"], "Hi", cache_key="b")) > 400


@pytest.mark.parametrize("seed", [0, 1])
async def test_random_workload_matches_uncached_logits_within_budget(
    create_model, tiny_model_directory, monkeypatch, recorder, seed
):
    # Small blocks and short time slices make requests interleave, and make a load from disk span several slices.
    monkeypatch.setattr(disk_cache, "BLOCK_TOKENS", 32)
    monkeypatch.setattr("engine.mlx.scheduler.TIME_SLICE_SECONDS", 0.01)
    monkeypatch.setattr("engine.mlx.throughput.PREFILL_STEP_SECONDS", 0.02)
    rng = random.Random(seed)
    uncached_model = UncachedModel(tiny_model_directory)
    budget_bytes = 2 * estimate_footprint(tiny_model_directory).get_cache_bytes(400)
    options = {"context_window": 512, "cache_memory_bytes": budget_bytes, "cache_disk_bytes": 900_000}
    model = create_model(sampler_factory=recorder, **options)
    histories = {(tenant, cache_key): () for tenant in ("ann", "bob") for cache_key in "xyz"}
    cached_counts = []

    async def run_action(key, action, text, priority):
        tenant, cache_key = key
        warm_request = build_request(*histories[key], tenant=tenant, cache_key=cache_key, priority=priority)
        user_message = ModelMessage("user", f"Recalled: geese.\n{text}")
        turn_request = replace(warm_request, messages=(*warm_request.messages, user_message))
        if action == "warm":
            await model.warm_cache(warm_request)
        elif action == "cancel":
            async with aclosing(model.stream_response(replace(turn_request, max_tokens=50))) as stream:
                await anext(stream)
        else:
            cached_counts.append(await count_cached_tokens(model, turn_request))
            uncached_model.assert_logits_match(turn_request, recorder.logits[turn_request])
            histories[key] = (*histories[key][-12:], *build_exchange(text))

    for _ in range(30):
        keys = rng.sample(sorted(histories), 2)
        if rng.random() < 0.3:
            source_history = histories[rng.choice(sorted(histories))]
            histories[keys[0]] = source_history[: 2 * rng.randint(0, len(source_history) // 2)]
        keys.append(keys[0])  # Two of the concurrent requests use the same cache.
        actions = [rng.choice(["turn", "turn", "warm", "cancel"]) for _ in keys]
        texts = [generate_words(rng.randint(3, 30), rng.random()) for _ in keys]
        priorities = rng.choices(list(Priority), k=len(keys))
        await asyncio.gather(*map(run_action, keys, actions, texts, priorities, strict=True))
        assert await get_cache_memory_bytes(model) <= budget_bytes
        random_value = rng.random()
        if random_value < 0.08:
            await model.close()
            model = create_model(sampler_factory=recorder, **options)
        elif random_value < 0.12:
            await model.erase_caches("ann")
    assert sum(cached_counts) > 1000
