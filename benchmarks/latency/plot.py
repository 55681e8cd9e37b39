"""A plot of time to first token against history length, for Pinyon and each timed baseline."""

import asyncio
from collections import defaultdict
from dataclasses import replace

from matplotlib.figure import Figure

from benchmarks.latency.measurements import get_median_seconds
from benchmarks.latency.pinyon import measure_ordinary_turns, run_in_subprocess
from benchmarks.latency.replay import replay_ordinary_turns


def plot_latency(config, build_baselines, output_path):
    prompt_lengths = []
    latencies_by_name = defaultdict(list)
    for divisor in (8, 4, 2, 1):
        point_config = replace(
            config, history_tokens=config.history_tokens // divisor, home_directory=config.home_directory / str(divisor)
        )
        pinyon_turns = run_in_subprocess(measure_ordinary_turns, point_config)
        [seed_turn] = pinyon_turns["seed"]
        prompt_lengths.append(seed_turn.cached_tokens + seed_turn.prefilled_tokens)
        latencies_by_name["Pinyon"].append(get_median_seconds(pinyon_turns["ordinary"]))
        for baseline in build_baselines(point_config):
            if baseline.is_timed:
                baseline_turns = asyncio.run(replay_ordinary_turns(baseline, pinyon_turns))
                latencies_by_name[baseline.name].append(get_median_seconds(baseline_turns))
    figure = Figure(figsize=(7.5, 4), layout="constrained")
    axes = figure.subplots()
    for (name, latencies), marker in zip(latencies_by_name.items(), "os^", strict=False):
        axes.plot(prompt_lengths, latencies, marker=marker, label=name)
    axes.set(xlabel="Tokens in the conversation", ylabel="Seconds to the first token", xlim=0, yscale="log")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.legend(frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(output_path)
