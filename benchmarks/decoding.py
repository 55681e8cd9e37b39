"""Measure decode speed on MLX against mlx-lm, and with speculative decoding on and off.

python -m benchmarks.decoding [--model NAME] [--beam DATA]
"""

import asyncio
import json
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from unittest.mock import patch

from benchmarks.common import create_argument_parser
from engine import catalog
from engine.mlx.model import MlxModel
from engine.mlx.speculative import SpeculationBudget
from engine.model import ModelMessage, ModelRequest, SamplingParams
from tests.fakes import tiny_qwen

SYSTEM_MESSAGE = ModelMessage("system", "You are a helpful assistant.")
REPOSITORY_ROOT = Path(__file__).parents[1]
REPLACED_WORD_BY_PATH = {
    "engine/streaming.py": "producer",
    "agents/delegation_limits.py": "chain",
    "docs/commands.md": "agent",
}
MAX_TEXT_CHARS = 1600
MAX_STORY_TOKENS = 96


def disable_speculation():
    return patch.object(SpeculationBudget, "is_available", False)


async def measure_decode(model, request):
    """Cache the prompt of `request`, and then return the output token count and elapsed seconds of a response."""
    async for _ in model.stream_response(replace(request, max_tokens=1)):
        pass
    start_time = time.perf_counter()
    events = [event async for event in model.stream_response(request)]
    return events[-1].usage.output_tokens, time.perf_counter() - start_time


async def measure_pinyon_tps(model, request):
    token_count, elapsed_seconds = await measure_decode(model, request)
    return token_count / elapsed_seconds


def measure_mlx_lm_tps(loaded_model, request, sampling=None):
    """Return mlx-lm's generation speed, which is greedy if `sampling` is None. Call this on the model's thread."""
    from mlx_lm import sample_utils, stream_generate

    options = {}
    if sampling:
        options["sampler"] = sample_utils.make_sampler(sampling.temperature, sampling.top_p, top_k=sampling.top_k or 0)
        options["logits_processors"] = sample_utils.make_logits_processors(presence_penalty=sampling.presence_penalty)
    template = loaded_model.template
    prompt_tokens = template.tokenize_prompt(request).tokens.tolist()
    responses = list(
        stream_generate(loaded_model.model, template._tokenizer, prompt_tokens, request.max_tokens, **options)
    )
    return responses[-1].generation_tps


async def compare_with_mlx_lm(model_directory, cache_directory, repeat_count):
    model = MlxModel(str(model_directory), cache_directory)
    await model.wait_until_ready()
    runtime = model._runtime
    messages = (SYSTEM_MESSAGE, ModelMessage("user", "Tell me a long story."))
    request = ModelRequest(messages, "a", "a", max_tokens=MAX_STORY_TOKENS)
    greedy_request = replace(request, sampling=SamplingParams(0, presence_penalty=0))
    sampling = catalog.resolve_sampling_params(str(model_directory), request)
    measure_baseline = partial(measure_mlx_lm_tps, runtime.loaded_model, request)
    # A model that repeats itself would get most of its draft tokens accepted, which would inflate Pinyon's speed.
    with disable_speculation():
        runs = [
            (
                await measure_pinyon_tps(model, greedy_request),
                await measure_pinyon_tps(model, request),
                await model._on_thread(runtime, measure_baseline),
                await model._on_thread(runtime, partial(measure_baseline, sampling)),
            )
            for _ in range(repeat_count)
        ]
    await model.close()
    greedy_tps, sampled_tps, baseline_greedy_tps, baseline_sampled_tps = map(median, zip(*runs, strict=True))
    print(
        f"Tokens per second, greedy: {greedy_tps:.1f}, against mlx-lm's {baseline_greedy_tps:.1f} "
        f"({greedy_tps / baseline_greedy_tps:.0%})."
    )
    print(
        f"Sampled: {sampled_tps:.1f}, which is {sampled_tps / baseline_greedy_tps:.0%} of mlx-lm greedy "
        f"and {sampled_tps / baseline_sampled_tps:.0%} of mlx-lm with the same sampling."
    )


def build_rewrite_cases():
    """Return responses by history, where each history asks to replace one word throughout a file of this project."""
    responses_by_history = {}
    for path, word in REPLACED_WORD_BY_PATH.items():
        text = (REPOSITORY_ROOT / path).read_text()[:MAX_TEXT_CHARS]
        if word not in text:
            raise ValueError(f"{word!r} does not occur in the first {MAX_TEXT_CHARS} characters of {path}")
        history = (ModelMessage("user", f"Replace {word} by sender in this file:\n\n{text}"),)
        responses_by_history[history] = text.replace(word, "sender")
    return responses_by_history


def load_chat_cases(data_directory):
    """Return responses by history: the second assistant message of three BEAM chats."""
    responses_by_history = {}
    for path in sorted((data_directory / "beam-100k").glob("*.chat.json"))[:3]:
        turns = [turn for exchange in json.loads(path.read_text())[0]["turns"] for turn in exchange]
        *history, response = (ModelMessage(turn["role"], turn["content"][:MAX_TEXT_CHARS]) for turn in turns[:4])
        responses_by_history[tuple(history)] = response.text
    return responses_by_history


async def compare_speculation(model_directory, cache_directory, label, responses_by_history, repeat_count):
    """Decode with and without speculation. The model runs, but sampling is scripted so that both outputs are equal."""
    from engine.mlx.prompt_cache import PromptCache

    compute_logits = PromptCache.compute_logits
    forward_pass_count = 0

    def count_forward_pass(cache, tokens):
        nonlocal forward_pass_count
        forward_pass_count += 1
        return compute_logits(cache, tokens)

    def create_scripted_sampler(request):
        # The response is tokenized like the prompt, as a real model's copy of the prompt would be.
        template = model._runtime.loaded_model.template
        tokens = iter(template.encode_text(responses_by_history[request.messages[1:]]).tolist())
        # MLX is lazy, so the sampled token must depend on the logits for the forward pass to run.
        return lambda logits: logits.argmax() * 0 + next(tokens, min(template.eos_token_ids))

    model = MlxModel(str(model_directory), cache_directory, sampler_factory=create_scripted_sampler)
    total_token_count = 0
    baseline_seconds = 0.0
    speculative_seconds = 0.0
    for history in responses_by_history:
        request = ModelRequest((SYSTEM_MESSAGE, *history), "a", "a")
        baseline_durations = []
        speculative_durations = []
        for _ in range(repeat_count):
            with disable_speculation():
                _, elapsed_seconds = await measure_decode(model, request)
            baseline_durations.append(elapsed_seconds)
            with patch.object(PromptCache, "compute_logits", count_forward_pass):
                token_count, elapsed_seconds = await measure_decode(model, request)
            speculative_durations.append(elapsed_seconds)
            total_token_count += token_count + 1  # The request that caches the prompt generates one more token.
        baseline_seconds += median(baseline_durations)
        speculative_seconds += median(speculative_durations)
    await model.close()
    print(
        f"{label}: {total_token_count / forward_pass_count:.2f} tokens per forward pass; "
        f"{speculative_seconds:.2f} s with speculation and {baseline_seconds:.2f} s without, "
        f"so {baseline_seconds / speculative_seconds:.0%} of the speed."
    )


async def main():
    parser = create_argument_parser(__doc__)
    parser.add_argument("--model", help="default: a small random-weight model of Qwen's architecture")
    parser.add_argument("--beam", type=Path, help="a directory that contains beam-100k, for ordinary chat")
    parser.add_argument("--repeats", type=int, default=9)
    options = parser.parse_args()
    cases_by_label = {"Rewritten files": build_rewrite_cases()}
    if options.beam:
        cases_by_label["Chat"] = load_chat_cases(options.beam)
    with tempfile.TemporaryDirectory() as temporary_directory:
        cache_directory = Path(temporary_directory)
        if options.model:
            model_directory = catalog.download_snapshot(options.model)
        else:
            model_directory = tiny_qwen.build_model(cache_directory / "model")
        await compare_with_mlx_lm(model_directory, cache_directory, options.repeats)
        for label, responses_by_history in cases_by_label.items():
            await compare_speculation(model_directory, cache_directory, label, responses_by_history, options.repeats)


if __name__ == "__main__":
    asyncio.run(main())
