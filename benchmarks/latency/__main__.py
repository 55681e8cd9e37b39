"""Compare time to first token with mlx_lm.server, mlx-vlm's server and llama.cpp's, each with its prompt cache on.

    python -m benchmarks.latency [--mlx-vlm VENV] [--llama-server PROGRAM] [--model NAME [--gguf FILE]]

The default is a small random-weight model of Qwen 3.6's architecture. Pinyon is timed through the whole application,
with keyword retrieval, and its requests are then replayed to each baseline. Only one process loads the model at a time.
"""

import asyncio
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks.common import create_argument_parser
from benchmarks.latency import baselines, pinyon, replay
from benchmarks.latency.measurements import BenchmarkConfig
from benchmarks.latency.report import format_report
from engine import catalog

# Each suite has Pinyon's scenarios, each of which gets its own process, and the function that replays them.
SUITES = {
    "turns": ((pinyon.measure_until_killed, pinyon.measure_after_restart), replay.replay_conversation),
    "sharing": ((pinyon.measure_cache_sharing,), replay.replay_cache_sharing),
}


@dataclass(frozen=True)
class ModelPaths:
    mlx_directory: Path  # The model for Pinyon and mlx_lm.server.
    mlx_vlm_directory: Path
    gguf_path: Path | None


def parse_arguments():
    parser = create_argument_parser(__doc__)
    parser.add_argument("--mlx-vlm", type=Path, metavar="VENV", help="a virtual environment that has mlx-vlm")
    parser.add_argument("--llama-server", type=Path, metavar="PROGRAM", help="llama.cpp's server")
    parser.add_argument("--model", help="a Hugging Face repository or a directory")
    parser.add_argument("--gguf", type=Path, metavar="FILE", help="the same model, for llama.cpp")
    parser.add_argument("--tokens", type=int, default=16_384, help="history length, limited by the context window")
    parser.add_argument("--repeats", type=int, default=5, choices=range(2, 7), help="samples per kind of short turn")
    parser.add_argument("--only", choices=SUITES, help="run one suite")
    parser.add_argument("--plot", type=Path, help="plot latency against history length instead of printing the table")
    options = parser.parse_args()
    for path in (options.mlx_vlm and options.mlx_vlm / "bin/python", options.llama_server, options.gguf):
        if path and not path.is_file():
            parser.error(f"{path} does not exist")
    if options.llama_server and options.model and not options.gguf:
        parser.error("with --model, llama.cpp needs --gguf")
    return options


def prepare_models(options, output_directory):
    """Download the requested model, or build the random-weight model in each baseline's format."""
    if options.model:
        model_directory = catalog.download_snapshot(options.model, show_progress=True)
        return ModelPaths(model_directory, model_directory, options.gguf)
    from benchmarks.latency.model_conversion import convert_for_mlx_vlm, convert_to_gguf
    from tests.fakes import tiny_qwen

    model_directory = tiny_qwen.build_model(output_directory / "model")
    mlx_vlm_directory = convert_for_mlx_vlm(model_directory, output_directory / "with-vision")
    gguf_path = convert_to_gguf(model_directory, output_directory / "model.gguf") if options.llama_server else None
    return ModelPaths(model_directory, mlx_vlm_directory, gguf_path)


def build_config(options, model_directory, home_directory):
    footprint = catalog.estimate_footprint(model_directory)
    max_history_tokens = footprint.context_window // (8 if footprint.context_window < 32_768 else 3)
    history_tokens = min(options.tokens, max_history_tokens)
    context_window = min(footprint.context_window, 2 * history_tokens + 12_288)
    prompt_tokens = history_tokens + context_window // 9  # This includes the system prompt and the timed turns.
    # The budget fits two conversations, because mlx_lm.server exceeds its limit by the one that it last answered.
    cache_memory_bytes = max(
        footprint.get_cache_bytes(context_window),
        2 * footprint.get_cache_bytes(prompt_tokens + min(4096, context_window // 8)),
    )
    conversation_bytes = prompt_tokens * footprint.kv_bytes_per_token + footprint.snapshot_bytes
    return BenchmarkConfig(
        model_directory=model_directory,
        home_directory=home_directory,
        history_tokens=history_tokens,
        context_window=context_window,
        cache_memory_bytes=cache_memory_bytes,
        conversation_count=2 * (cache_memory_bytes // conversation_bytes),
        repeat_count=options.repeats,
    )


def build_selected_baselines(options, model_paths, config, cache_memory_bytes=None):
    selected = [baselines.build_mlx_lm(model_paths.mlx_directory, cache_memory_bytes)]
    if options.mlx_vlm:
        cache_directory = tempfile.mkdtemp(dir=config.home_directory)
        selected.append(
            baselines.build_mlx_vlm(
                options.mlx_vlm.absolute(), model_paths.mlx_vlm_directory, cache_directory, cache_memory_bytes
            )
        )
    if options.llama_server:
        gguf_path = model_paths.gguf_path.absolute()
        selected.append(
            baselines.build_llama_cpp(
                options.llama_server.absolute(), gguf_path, config.context_window, cache_memory_bytes
            )
        )
    return selected


def run_suites(config, build_baselines, suite_names):
    pinyon_turns = {}
    baselines_by_name = {}
    turns_by_baseline_name = defaultdict(dict)
    for suite_name in suite_names:
        scenarios, replay_turns = SUITES[suite_name]
        for scenario in scenarios:
            pinyon_turns |= pinyon.run_in_subprocess(scenario, config)
        for baseline in build_baselines(config, config.cache_memory_bytes if suite_name == "sharing" else None):
            baselines_by_name.setdefault(baseline.name, baseline)
            turns_by_baseline_name[baseline.name] |= asyncio.run(replay_turns(baseline, pinyon_turns))
    baseline_results = [(baseline, turns_by_baseline_name[name]) for name, baseline in baselines_by_name.items()]
    print(format_report(config, pinyon_turns, baseline_results))


def main():
    options = parse_arguments()
    with tempfile.TemporaryDirectory() as temporary_directory:
        model_paths = prepare_models(options, Path(temporary_directory))
        config = build_config(options, model_paths.mlx_directory, Path(temporary_directory, "home"))
        build_baselines = partial(build_selected_baselines, options, model_paths)
        if options.plot:
            from benchmarks.latency.plot import plot_latency

            plot_latency(config, build_baselines, options.plot)
        else:
            run_suites(config, build_baselines, [options.only] if options.only else list(SUITES))


if __name__ == "__main__":
    main()
