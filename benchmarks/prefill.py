"""Measure a long prefill on MLX against mlx-lm, and how much it delays concurrent interactive requests.

python -m benchmarks.prefill [--model NAME] [--tokens N]
"""

import asyncio
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.common import create_argument_parser
from benchmarks.synthetic_data import TextGenerator
from engine import catalog
from engine.mlx.model import MlxModel
from engine.mlx.throughput import ThroughputEstimator
from engine.model import ModelMessage, ModelRequest, Priority
from tests.fakes import metal, tiny_qwen

MLX_LM_PREFILL_STEP_SIZE = 2048
SYSTEM_MESSAGE = ModelMessage("system", "Be brief.")


def simulate_m4_pro(token_count):
    throughput = ThroughputEstimator()
    throughput.record_prefill(0, 80, metal.estimate_step_seconds(0, 80))
    step_durations = metal.simulate_prefill(throughput, token_count)
    pinyon_seconds = sum(step_durations)
    baseline_seconds = sum(
        metal.estimate_step_seconds(offset, MLX_LM_PREFILL_STEP_SIZE)
        for offset in range(0, token_count, MLX_LM_PREFILL_STEP_SIZE)
    )
    print(
        f"A simulated M4 Pro prefills {token_count:,} tokens in {pinyon_seconds:.1f} s, "
        f"against {baseline_seconds:.1f} s ({baseline_seconds / pinyon_seconds:.0%}). "
        f"The longest step takes {max(step_durations):.2f} s."
    )


async def measure_request_seconds(model, request):
    start_time = time.perf_counter()
    async for _ in model.stream_response(request):
        pass
    return time.perf_counter() - start_time


def measure_mlx_lm_seconds(loaded_model, request):
    """Return mlx-lm's time to first token. Call this on the model's thread."""
    import mlx.core as mx
    from mlx_lm.generate import generate_step

    prompt_tokens = mx.array(loaded_model.template.tokenize_prompt(request).tokens)
    start_time = time.perf_counter()
    next(generate_step(prompt_tokens, loaded_model.model, prefill_step_size=MLX_LM_PREFILL_STEP_SIZE))
    return time.perf_counter() - start_time


async def measure_interactive_delays(model, long_request, rng):
    """Send short requests at random intervals while `long_request` runs, and return the added latency of each."""
    short_request = ModelRequest((SYSTEM_MESSAGE, ModelMessage("user", "Hello")), "user", "a", max_tokens=1)
    idle_seconds = min([await measure_request_seconds(model, short_request) for _ in range(3)])
    prefill_task = asyncio.create_task(measure_request_seconds(model, long_request))
    delays = []
    while True:
        await asyncio.wait([prefill_task], timeout=rng.uniform(0.1, 0.6))
        if prefill_task.done():
            return delays
        delays.append(await measure_request_seconds(model, short_request) - idle_seconds)


async def measure_this_machine(model, token_count, repeat_count):
    await model.wait_until_ready()
    runtime = model._runtime
    template = runtime.loaded_model.template
    generator = TextGenerator()
    tokens = template.encode_text(generator.generate_text(token_count, token_count))[:token_count]
    messages = (SYSTEM_MESSAGE, ModelMessage("user", template.decode_tokens(tokens.tolist())))
    request = ModelRequest(messages, "", "a", priority=Priority.BACKGROUND, max_tokens=1)
    pinyon_durations = []
    baseline_durations = []
    for index in range(repeat_count):
        # Prompt caches are not shared between tenants, so a new tenant forces a full prefill.
        pinyon_durations.append(await measure_request_seconds(model, replace(request, tenant=str(index))))
        measure_baseline = partial(measure_mlx_lm_seconds, runtime.loaded_model, request)
        baseline_durations.append(await model._on_thread(runtime, measure_baseline))
    pinyon_seconds = median(pinyon_durations)
    baseline_seconds = median(baseline_durations)
    print(
        f"This machine prefills {token_count:,} tokens in {pinyon_seconds:.1f} s, "
        f"against {baseline_seconds:.1f} s ({baseline_seconds / pinyon_seconds:.0%})."
    )
    delays = await measure_interactive_delays(model, request, generator.rng)
    if delays:
        print(
            f"Delay of {len(delays)} concurrent requests: median {median(delays):.2f} s, maximum {max(delays):.2f} s."
        )
    else:
        print("The prefill ended before the first concurrent request. Raise --tokens to measure the delay.")


async def main():
    parser = create_argument_parser(__doc__)
    parser.add_argument("--model", help="default: a small random-weight model of Qwen's architecture")
    parser.add_argument("--tokens", type=int, default=16_384)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    for token_count in (32_768, 131_072):
        simulate_m4_pro(token_count)
    with tempfile.TemporaryDirectory() as temporary_directory:
        cache_directory = Path(temporary_directory)
        if options.model:
            model_directory = catalog.download_snapshot(options.model)
        else:
            model_directory = tiny_qwen.build_model(cache_directory / "model")
        model = MlxModel(str(model_directory), cache_directory)
        await measure_this_machine(model, options.tokens, options.repeats)
        await model.close()


if __name__ == "__main__":
    asyncio.run(main())
