"""Parse and edit the text of a conversation summary: a title, then fixed sections of lines made of sentences."""

import re
from collections.abc import Sequence, Set
from itertools import chain

OPEN_TASKS_HEADING = "Open tasks"
TOPICS_HEADING = "Topics"
KEY_FACTS_HEADING = "Key facts"
REQUIRED_HEADINGS = (TOPICS_HEADING, "Decisions", "Preferences", OPEN_TASKS_HEADING, KEY_FACTS_HEADING)
EXCERPTS_HEADING = "Excerpts"
IDENTIFIERS_HEADING = "Identifiers"
ALL_HEADINGS = (*REQUIRED_HEADINGS, EXCERPTS_HEADING, IDENTIFIERS_HEADING)
MIN_HEADING_COUNT = 2
MAX_TITLE_CHARS = 80
# A task is truncated to this length in the prompts of other conversations.
MAX_TASK_CHARS = 160

HEADING_PATTERN = re.compile(rf"[#*\s]*({'|'.join(ALL_HEADINGS)})[*:\s]*", re.IGNORECASE)
TITLE_PATTERN = re.compile(r"[#*\s]*Title[*\s]*:[*\s]*(.*)|# (.*)", re.IGNORECASE)
TASK_PLACEHOLDER_PATTERN = re.compile(r"\W*(none|nothing|n/a|no open tasks)?\W*", re.IGNORECASE)
CLOSED_TASKS_HEADING_PATTERN = re.compile(r"^[#* ]*Closed tasks[*: ]*$", re.IGNORECASE | re.MULTILINE)
SENTENCE_END_PATTERN = re.compile(r"(?<=\w\w[.;!?])\s+|(?<=[。；！？])")
BULLET_PATTERN = re.compile(r"\s*(?:[-*•]\s+|\d+\.\s+)?")

type SummarySections = dict[str, list[str]]


def normalize_title(text: str) -> str:
    return " ".join(text.split())[:MAX_TITLE_CHARS].rstrip()


def split_title(generated_text: str) -> tuple[str, str]:
    """Return the title on the first line, which is empty if there is none, and the remaining text."""
    first_line, _, body = generated_text.strip().partition("\n")
    match = TITLE_PATTERN.fullmatch(first_line)
    if not match or HEADING_PATTERN.fullmatch(first_line):
        return "", generated_text
    title = match[1] or match[2] or ""
    return normalize_title(title.strip('*"“”<> ')), body


def parse_sections(text: str) -> SummarySections:
    """Return the non-blank lines by heading. Lines before the first known heading go under "Topics"."""
    sections: SummarySections = {heading: [] for heading in ALL_HEADINGS}
    current_heading = TOPICS_HEADING
    for line in text.splitlines():
        if match := HEADING_PATTERN.fullmatch(line):
            current_heading = match[1].capitalize()
        elif line.strip():
            sections[current_heading].append(line.rstrip())
    return sections


def render_sections(sections: SummarySections) -> str:
    """Render `sections` as Markdown, omitting the optional sections that are empty."""
    return "\n\n".join(
        "\n".join([f"## {heading}", *lines])
        for heading, lines in sections.items()
        if lines or heading in REQUIRED_HEADINGS
    )


def is_well_formed(generated_text: str) -> bool:
    """Return whether the text has list items and headings, unlike an unrelated response or an empty template."""
    lines = generated_text.splitlines()
    has_list_items = any(re.match(r"\s*([-*•]|\d+\.) +\S", line) for line in lines)
    heading_count = sum(bool(HEADING_PATTERN.fullmatch(line)) for line in lines)
    return has_list_items and heading_count >= MIN_HEADING_COUNT


def list_open_tasks(summary: str) -> list[str]:
    tasks = map(_strip_bullet, parse_sections(summary)[OPEN_TASKS_HEADING])
    return [task for task in tasks if not TASK_PLACEHOLDER_PATTERN.fullmatch(task)]


def split_closed_tasks(generated_text: str) -> tuple[str, list[str]]:
    """Return the summary without its "Closed tasks" section, and that section's lines.

    The model uses the section to report that tasks of other conversations are closed.
    """
    prefix, *remainder = CLOSED_TASKS_HEADING_PATTERN.split(generated_text, maxsplit=1)
    lines = remainder[0].splitlines() if remainder else []
    end_index = next((index for index, line in enumerate(lines) if HEADING_PATTERN.fullmatch(line)), len(lines))
    summary = "\n".join([prefix, *lines[end_index:]]).strip()
    return summary, [_strip_bullet(line) for line in lines[:end_index]]


def match_tasks(lines: Sequence[str], tasks: Sequence[str]) -> set[str]:
    """Return the `tasks` that `lines` refer to.

    A line matches the longest task that is a prefix of it, because the model may append text such as "(done)".
    """
    normalized_tasks = {_normalize_task(task) for task in tasks}
    matches = set()
    for normalized_line in map(_normalize_task, lines):
        prefixes = (task for task in normalized_tasks if normalized_line.startswith(task))
        matches.add(max(prefixes, key=len, default=""))
    return {task for task in tasks if _normalize_task(task) in matches}


def mark_tasks_closed(summary: str, tasks: Set[str]) -> str:
    """Move `tasks` from "Open tasks" to "Key facts", so that nothing is lost if the model closed one in error."""
    closed_tasks = [task for task in list_open_tasks(summary) if task in tasks]
    if not closed_tasks:
        return summary
    sections = parse_sections(summary)
    sections[OPEN_TASKS_HEADING] = [
        line for line in sections[OPEN_TASKS_HEADING] if _strip_bullet(line) not in closed_tasks
    ]
    sections[KEY_FACTS_HEADING] += [f"- Done or dropped later: {task}" for task in closed_tasks]
    return render_sections(sections)


def merge_corrections(new_text: str, base_text: str, corrected_text: str, only_section: str = "") -> str:
    """Apply to `new_text` the line additions and deletions that changed `base_text` into `corrected_text`.

    If `only_section` is a heading, ignore the corrections in all other sections.
    """
    base_sections = parse_sections(base_text)
    corrected_sections = parse_sections(corrected_text)
    if only_section:
        corrected_sections = base_sections | {only_section: corrected_sections[only_section]}
    if base_sections == corrected_sections:
        return new_text
    deleted_lines = set(chain(*base_sections.values())) - set(chain(*corrected_sections.values()))
    merged_sections = {
        heading: [line for line in lines if line not in deleted_lines]
        for heading, lines in parse_sections(new_text).items()
    }
    for heading, lines in corrected_sections.items():
        merged_sections[heading] += [
            line for line in lines if line not in base_sections[heading] and line not in merged_sections[heading]
        ]
    return render_sections(merged_sections)


def list_summary_sentences(summary: str) -> list[str]:
    return [sentence for line in summary.splitlines() for sentence in _split_sentences(line)]


def parse_excerpts(summary: str) -> dict[str, str]:
    """Map each sentence that was copied verbatim from a message to its original text, without the speaker prefix."""
    excerpts = {}
    current_heading = ""
    for line in summary.splitlines():
        if _is_rendered_heading(line):
            current_heading = line.removeprefix("## ")
        elif current_heading in (EXCERPTS_HEADING, IDENTIFIERS_HEADING):
            for index, sentence in enumerate(_split_sentences(line)):
                has_speaker = current_heading == EXCERPTS_HEADING and index == 0
                excerpts[sentence] = sentence.split(": ", 1)[-1] if has_speaker else sentence
    return excerpts


def strip_sentences(summary: str, sentences: Set[str]) -> str:
    """Remove `sentences`, leaving other lines unchanged. Return an empty string if only headings remain."""
    lines = []
    for line in summary.splitlines():
        line_sentences = _split_sentences(line)
        remaining_sentences = [sentence for sentence in line_sentences if sentence not in sentences]
        if remaining_sentences == line_sentences:
            lines.append(line)
        elif remaining_sentences:
            bullet = line.removesuffix(_strip_bullet(line))
            lines.append(bullet + " ".join(remaining_sentences))
    has_content = any(line.strip() and not _is_rendered_heading(line) for line in lines)
    return "\n".join(lines).strip() if has_content else ""


def _normalize_task(text: str) -> str:
    """Return the case-folded words of a task. The trailing space restricts a prefix match to whole words."""
    return " ".join(re.findall(r"\w+", text[:MAX_TASK_CHARS].casefold())) + " "


def _strip_bullet(line: str) -> str:
    return BULLET_PATTERN.sub("", line, count=1)


def _split_sentences(line: str) -> list[str]:
    """Return the sentences of `line` without its bullet. A heading has none."""
    if _is_rendered_heading(line):
        return []
    sentences = map(str.strip, SENTENCE_END_PATTERN.split(_strip_bullet(line)))
    return [sentence for sentence in sentences if sentence]


def _is_rendered_heading(line: str) -> bool:
    """Return whether `line` is an exact heading. `HEADING_PATTERN` also accepts a model's variations."""
    return line.removeprefix("## ") in ALL_HEADINGS
