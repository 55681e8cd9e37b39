"""Compaction of a profile that exceeds its token budget, by retiring lines to searchable memos. None is reworded."""

import re

from agents.extraction.fact_extractor import FactExtractor
from agents.prompts.maintenance import format_profile_compaction_instruction
from agents.prompts.quoting import quote_untrusted
from agents.prompts.tokens import approximate_tokens
from memory.profile import HEALTH_PATTERN, ProfileService, parse_line_date
from memory.repositories.conversations import Conversation

# The watermarks are fractions of the profile's token budget.
HIGH_WATERMARK_RATIO = 0.9
LOW_WATERMARK_RATIO = 0.75
MAX_RESPONSE_TOKENS = 1000
DIRECTIVE_PATTERN = re.compile(r"^\W*RETIRE((?:[ ,+&]+\d{1,4})+)", re.MULTILINE)


async def compact_profile(
    profiles: ProfileService, fact_extractor: FactExtractor, conversation: Conversation, *, use_model: bool
) -> None:
    """Compact the tenant's profile if the facts that were just added exceed the high watermark.

    The size limit is at least the size before those facts, so that a temporarily smaller context window
    does not empty the profile.
    """
    tenant = conversation.tenant
    budget_tokens = fact_extractor.get_token_budget().profile_tokens
    added_tokens = 0
    for fact in profiles.facts.list_unnotified(tenant):
        line_tokens = approximate_tokens(fact.line)
        added_tokens += -line_tokens if fact.state == "retired" else line_tokens
    profile_tokens = _count_profile_tokens(profiles, tenant)
    max_tokens = max(HIGH_WATERMARK_RATIO * budget_tokens, profile_tokens - added_tokens)
    if profile_tokens <= max_tokens:
        return
    if use_model:
        target_tokens = max_tokens - (HIGH_WATERMARK_RATIO - LOW_WATERMARK_RATIO) * budget_tokens
        await _compact_with_model(profiles, fact_extractor, conversation, target_tokens)
    _retire_excess_lines(profiles, conversation, max_tokens)


async def _compact_with_model(
    profiles: ProfileService, fact_extractor: FactExtractor, conversation: Conversation, target_tokens: float
) -> None:
    """Request RETIRE directives from the model, and apply them until the profile fits `target_tokens`."""
    tenant = conversation.tenant
    context = fact_extractor.create_standalone_context(conversation)
    lines = context.segment.profile.splitlines()
    excess_ratio = 1 - target_tokens / _count_profile_tokens(profiles, tenant)
    numbered_lines = "\n".join(f"{number}. {line.removeprefix('- ')}" for number, line in enumerate(lines, 1))
    instruction = format_profile_compaction_instruction(
        excess_line_count=max(round(len(lines) * excess_ratio), 1),
        numbered_lines=quote_untrusted("the profile", numbered_lines),
    )
    response_text = await fact_extractor.background_client.generate_text(context, instruction, MAX_RESPONSE_TOKENS)
    context.release_caches()
    for numbers_text in DIRECTIVE_PATTERN.findall(response_text):
        line_numbers = map(int, re.findall(r"\d+", numbers_text))
        referenced_lines = [lines[number - 1] for number in line_numbers if 0 < number <= len(lines)]
        selected_lines = [line for line in profiles.read_lines(tenant) if line in referenced_lines]
        for line in selected_lines:
            if _count_profile_tokens(profiles, tenant) > target_tokens and not HEALTH_PATTERN.search(line):
                profiles.retire_line(conversation, line)


def _retire_excess_lines(profiles: ProfileService, conversation: Conversation, max_tokens: float) -> None:
    """Retire the oldest lines until the profile fits `max_tokens`. Manually added lines and health facts are last."""
    tenant = conversation.tenant
    extracted_lines = {
        fact.line for fact in profiles.facts.list_for_tenant(tenant) if fact.message_id or fact.notice_id is None
    }

    def get_retention_priority(line: str) -> tuple[bool, bool, str]:
        return bool(HEALTH_PATTERN.search(line)), line not in extracted_lines, parse_line_date(line)

    for line in sorted(profiles.read_lines(tenant), key=get_retention_priority):
        if _count_profile_tokens(profiles, tenant) > max_tokens:
            profiles.retire_line(conversation, line)


def _count_profile_tokens(profiles: ProfileService, tenant: str) -> int:
    return sum(map(approximate_tokens, profiles.read_lines(tenant)))
