"""The report that `pinyon import` prints of what it imported and skipped."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from memory.importers.records import UNCOUNTED, SkippedItem

# The keys are the outcomes that the host process counts for records that it does not store.
HOST_SKIP_DESCRIPTIONS = {
    "forgotten": "messages and notes that /forget has erased",
    "no room": "notes about you that are only in memory, since the profile has no more room",
    "present skill": "skills whose names you have already",
    "present persona": "personas, since the agent has its own",
}


@dataclass
class ImportReport:
    """Accumulates the host's outcome counts per agent, and the items that the importer skipped."""

    source_description: str = ""
    counts_by_agent: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    _skipped_counts: Counter[str] = field(default_factory=Counter)
    _uncounted_descriptions: list[str] = field(default_factory=list)

    def record_skipped(self, item: SkippedItem) -> None:
        if item.count == UNCOUNTED:
            self._uncounted_descriptions.append(item.description)
        else:
            self._skipped_counts[item.description] += item.count

    def render_text(self) -> str:
        lines = [f"This is {self.source_description}."]
        for agent, counts in self.counts_by_agent.items():
            lines += _format_agent_lines(agent, counts)
        if skipped_lines := self._format_skipped_lines():
            lines.append("Left out:")
            lines += [f"  {line}" for line in skipped_lines]
        return "\n".join(lines)

    def _format_skipped_lines(self) -> list[str]:
        totals = sum(self.counts_by_agent.values(), Counter[str]())
        host_counts = Counter({description: totals[outcome] for outcome, description in HOST_SKIP_DESCRIPTIONS.items()})
        skipped_counts = self._skipped_counts + host_counts  # Adding counters drops the zero counts.
        counted_lines = [f"{description}: {count:,}" for description, count in skipped_counts.items()]
        return counted_lines + self._uncounted_descriptions


def _format_agent_lines(agent: str, counts: Counter[str]) -> list[str]:
    totals = [_format_count(counts["message"], "new message")]
    for kind in ("edit", "conversation", "note", "profile line", "skill"):
        if counts[kind]:
            totals.append(_format_count(counts[kind], kind))
    duplicates_suffix = f"; {counts['present']:,} already there" if counts["present"] else ""
    lines = [f"Imported {', '.join(totals)} for {agent}{duplicates_suffix}."]
    if counts["persona"]:
        lines.append(f"{agent} is a new agent with its persona: /agent {agent} talks to it.")
    elif counts["conversation"]:
        lines.append(f"{agent} recalls them by itself, and other agents when they search.")
    if counts["profile line"]:
        lines.append("/memory shows the profile, which all your agents know, and removes a line.")
    if counts["conversation"]:
        lines.append("/conversations lists the conversations, and goes on with one.")
    return lines


def _format_count(count: int, noun: str) -> str:
    suffix = "" if count == 1 else "s"
    return f"{count:,} {noun}{suffix}"
