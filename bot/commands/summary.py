"""/summary, which shows or edits the working summary. An edit has the same effect as editing the summary's file."""

import re

from bot.commands.context import CommandContext, CommandResult
from memory.summary_text import BULLET_PATTERN, parse_sections, render_sections
from runtime.errors import UserError

MAX_QUOTE_CHARS = 200
REPLACEMENT_ARROW_PATTERN = re.compile(r"\s*(?:->|=>|→)\s*")
USAGE_MESSAGE = (
    "`/summary old words -> new words` corrects it, `/summary add` and a sentence adds to it, "
    "and `/summary set` and a text replaces it."
)


def handle_summary(ctx: CommandContext) -> CommandResult:
    deps = ctx.deps
    conversation = ctx.conversation
    summary = (
        deps.memory.summaries.get_current_text(conversation)
        or deps.context.system_prompts.preview_context(conversation).segment.summary
    )
    if not summary:
        return CommandResult(
            "There is no summary yet. I write one once we have talked a while and paused; /compact makes one now."
        )
    if not ctx.argument:
        path = ctx.get_display_path(deps.memory.summaries.get_path(conversation))
        return CommandResult(f"{summary}\n\n{USAGE_MESSAGE} You can also edit `{path}`.", is_markdown=True)
    edited_summary = _apply_edit(summary, ctx.argument.strip()).strip()
    if not edited_summary:
        raise UserError("That would leave no summary, so nothing was changed. /new starts afresh, and /forget erases.")
    deps.memory.summaries.edit_summary(conversation, edited_summary)
    deps.background.scheduler.restart_task(conversation.id)
    return CommandResult(f"Corrected. The summary now reads:\n\n{edited_summary}", is_markdown=True)


def _apply_edit(summary: str, instruction: str) -> str:
    """Return `summary` after a replacement, "set" or "add" instruction. Raise UserError if it cannot be applied.

    A replacement that matches has precedence, because its old text may itself start with "set" or "add".
    """
    match instruction.split(maxsplit=1), REPLACEMENT_ARROW_PATTERN.split(instruction, maxsplit=1):
        case _, [old_text, new_text] if old_text and (matches := _find_phrase(old_text, summary)):
            if len(matches) > 1:
                raise UserError(
                    f"“{old_text}” stands {len(matches)} times in the summary, so nothing was changed: give more words."
                )
            return _remove_empty_bullets(summary[: matches[0].start()] + new_text + summary[matches[0].end() :])
        case [subcommand, text], _ if subcommand.lower() == "set" and not _has_arrow_in_first_line(text):
            return text
        case [subcommand, text], _ if subcommand.lower() == "add":
            return _add_key_fact(summary, text)
        case _, [old_text, _]:
            raise UserError(
                f"The summary does not say “{old_text[:MAX_QUOTE_CHARS]}”, so nothing was changed: /summary shows it."
            )
    raise UserError(f"Nothing was changed. {USAGE_MESSAGE.replace('`', '')}")


def _find_phrase(phrase: str, text: str) -> list[re.Match[str]]:
    """Return the case-insensitive matches of `phrase` in `text` that are not part of a longer word or number."""
    pattern = r"\s+".join(map(re.escape, phrase.split()))
    return list(re.finditer(rf"(?<![A-Za-z0-9]){pattern}(?![A-Za-z0-9])", text, re.IGNORECASE))


def _has_arrow_in_first_line(text: str) -> bool:
    first_line, _, _ = text.partition("\n")
    return bool(REPLACEMENT_ARROW_PATTERN.search(first_line))


def _remove_empty_bullets(summary: str) -> str:
    lines = summary.splitlines()
    return "\n".join(line for line in lines if not (line and BULLET_PATTERN.fullmatch(line.rstrip(". ") + " ")))


def _add_key_fact(summary: str, fact: str) -> str:
    sections = parse_sections(summary)
    key_facts = sections["Key facts"]
    line = f"- {' '.join(fact.split())}"
    if line not in key_facts:
        key_facts.append(line)
    return render_sections(sections)
