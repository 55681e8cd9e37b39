"""Formats the results as a Markdown table that compares Pinyon with the best baseline in each row."""

from dataclasses import dataclass

from benchmarks.latency.baselines import Baseline
from benchmarks.latency.measurements import get_median_prefilled_tokens, get_median_seconds

# Each row has a label, the kind of Pinyon's turns, and the kind of the baselines' turns.
ROWS = (
    ("Ordinary turn; the same messages", "ordinary", "ordinary"),
    ("Ordinary turn; baselines append-only", "ordinary", "ordinary, appended"),
    ("Back-to-back turns; baselines append-only", "back-to-back", "back-to-back, appended"),
    ("First after a compaction; the same messages", "compaction", "compaction"),
    ("First after `kill -9`; baselines append-only", "restart", "restart"),
    ("{conversation_count} conversations, memory for half; baselines append-only", "sharing", "sharing"),
    ("The same, back-to-back for Pinyon only", "sharing, back-to-back", "sharing"),
)


@dataclass(frozen=True)
class Comparison:
    baseline: Baseline
    speedup: float  # The baseline's seconds divided by Pinyon's, or its prefilled tokens if it is not timed.
    target_speedup: int

    @property
    def meets_target(self):
        return self.speedup >= self.target_speedup


def compare_turns(pinyon_turns, baseline, baseline_turns):
    get_metric = get_median_seconds if baseline.is_timed else get_median_prefilled_tokens
    # A speedup of 2 is impossible against a baseline that prefills nothing from before the last exchange.
    has_optimal_cache = get_median_prefilled_tokens(baseline_turns) <= max(turn.recent_tokens for turn in pinyon_turns)
    return Comparison(baseline, get_metric(baseline_turns) / get_metric(pinyon_turns), 1 if has_optimal_cache else 2)


def format_turns(turns, *, is_timed=True):
    tokens = f"{get_median_prefilled_tokens(turns):,.0f}"
    if not is_timed:
        return f"({tokens})"
    if any(turn.request.cache_key.endswith(":short") for turn in turns):
        tokens += ", short window"
    return f"{get_median_seconds(turns):.3f} s ({tokens})"


def format_comparison(comparison):
    speedup = f"{comparison.speedup:.2f}×"
    if not comparison.meets_target:
        speedup = f"**{speedup}**"
    metric_suffix = "" if comparison.baseline.is_timed else " by tokens"
    return f"{speedup} {comparison.baseline.name}{metric_suffix}, target {comparison.target_speedup}×"


def build_row(label, pinyon_turns, baseline_results):
    """Return the cells of one row. `baseline_results` has pairs of a baseline and its turns.

    The row names the best baseline, the best timed one, and every baseline against which the target is missed.
    """
    comparisons = [compare_turns(pinyon_turns, baseline, turns) for baseline, turns in baseline_results]
    comparisons.sort(key=lambda comparison: comparison.speedup)
    best_timed = next(comparison for comparison in comparisons if comparison.baseline.is_timed)
    misses = [comparison for comparison in comparisons if not comparison.meets_target]
    reported = [comparison for comparison in comparisons if comparison in (comparisons[0], best_timed, *misses)]
    return [
        label,
        format_turns(pinyon_turns),
        *(format_turns(turns, is_timed=baseline.is_timed) for baseline, turns in baseline_results),
        "; ".join(map(format_comparison, reported)),
        "**missed**" if misses else "met",
    ]


def format_row(cells):
    return f"| {' | '.join(cells)} |"


def format_report(config, pinyon_turns, baseline_results):
    """Return Markdown. `pinyon_turns` has turns by kind, and `baseline_results` pairs each baseline with the same."""
    names = [baseline.name for baseline, _ in baseline_results]
    lines = [
        f"The history is {config.history_tokens:,} tokens or slightly more, "
        f"in a context window of {config.context_window:,}.",
        "",
        format_row(["Time to first token (prefilled tokens)", "Pinyon", *names, "Speedup over the best", "Target"]),
        f"|---|{'--:|' * (1 + len(names))}---|---|",
    ]
    for label_template, pinyon_kind, baseline_kind in ROWS:
        if pinyon_kind in pinyon_turns:
            label = label_template.format(conversation_count=config.conversation_count)
            row_results = [(baseline, turns_by_kind[baseline_kind]) for baseline, turns_by_kind in baseline_results]
            lines.append(format_row(build_row(label, pinyon_turns[pinyon_kind], row_results)))
    if "background prefill" in pinyon_turns:
        max_busy_seconds = max(turn.first_token_seconds for turn in pinyon_turns["background prefill"])
        max_idle_seconds = max(turn.first_token_seconds for turn in pinyon_turns["ordinary"])
        lines.append(
            f"\nThe slowest turn during a background prefill took {max_busy_seconds:.3f} s, "
            f"and the slowest ordinary turn {max_idle_seconds:.3f} s."
        )
    return "\n".join(lines)
