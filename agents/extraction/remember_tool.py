"""The `remember` tool. In a turn and in background extraction, it saves only quotations of a user's trusted text."""

import asyncio
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime, tzinfo
from itertools import islice

from pydantic.json_schema import SkipJsonSchema

from agents.extraction.quotation import (
    QUESTION_MARKS,
    Quotation,
    contains_phrase,
    find_phrase,
    find_quotation,
    tokenize_text,
)
from agents.extraction.supersession import find_superseded_line
from agents.tool import ToolContext, ToolEffect, ToolSpec
from knowledge.search.sentences import CLAUSE_BOUNDARY_PATTERNS
from memory.profile import ProfileService, format_profile_line, parse_line_date, strip_date_prefix
from memory.repositories.chats import is_group_tenant
from memory.repositories.messages import StoredMessage
from memory.store import Store
from runtime.errors import ToolError

REMEMBER_TOOL_NAME = "remember"
FACT_SAVED_MESSAGE = "Saved. The user will be shown it."
FACT_KNOWN_MESSAGE = "That is known already."
MAX_QUOTATION_CHARS = 500
MAX_SUBJECT_CHARS = 40
MAX_LOOKBACK_MESSAGES = 200  # In a turn, this many recent messages are searched for the quote.
PRECEDING_MESSAGE_COUNT = 3  # This many of the speaker's earlier messages may supply the subject.
MAX_SHORT_REPLY_CHARS = 60
MAX_QUESTION_SEARCH_CHARS = 400
# This matches consecutive questions. A period inside a word or a number does not end a sentence.
QUESTION_PATTERN = re.compile(r"(?:(?:[^.!?。！？\n]|\.(?=\S))++[?？])+")


@dataclass(frozen=True)
class Excerpt:
    """A part of a message that a profile line includes."""

    text: str
    message_id: int


@dataclass(frozen=True)
class Statement:
    """A user's quotation, with the question that it answers if it is a short reply."""

    message: StoredMessage
    quotation: Quotation
    question: Excerpt | None

    @property
    def text(self) -> str:
        quoted_text = f"“{self.quotation.text}”"
        return f"{quoted_text} (asked “{self.question.text}”)" if self.question else quoted_text

    @property
    def speaker(self) -> str:
        """The name with which the line starts. Only a group's lines have one."""
        return self.message.speaker if is_group_tenant(self.message.tenant) else ""

    @property
    def stored_quote(self) -> str:
        """The value of `Fact.quote`. It includes the question if the quotation has no meaning without it."""
        return self.text if self.is_single_token else self.quotation.text

    @property
    def is_single_token(self) -> bool:
        return len(tokenize_text(self.quotation.text)) == 1


@dataclass(kw_only=True)
class RememberTool:
    """Adds the sentences that the model selects to the tenant's profile. The model's own wording is never stored."""

    store: Store
    profiles: ProfileService
    get_timezone: Callable[[str], tzinfo]  # The argument is the tenant.

    @ToolSpec(
        name="remember",
        effect=ToolEffect.INSTRUCT,
        idempotent=True,
        priority=170,
        is_available=lambda persona: persona.profile,
    )
    async def remember_fact(
        self,
        tool_context: ToolContext,
        quote: str,
        subject: str = "",
        replaces: str = "",
        fact: SkipJsonSchema[str] = "",  # Calls stored by earlier releases have this, and may have an empty `quote`.
    ) -> str:
        """Keep a lasting fact about the user, for all agents. quote: their exact words. subject: who "she" or "he" is.
        replaces: a wholly outdated line.
        """
        branch = self.store.messages.iter_branch_reversed(tool_context.conversation.tenant, tool_context.message_id)
        recent_messages = list(islice(branch, MAX_LOOKBACK_MESSAGES))[::-1]
        selection = quote.strip() or fact
        return await self.save_quotation(selection, subject, replaces, recent_messages, is_extraction=False)

    async def save_quotation(
        self, selection: str, subject: str, replaces: str, messages: Sequence[StoredMessage], *, is_extraction: bool
    ) -> str:
        """Save the sentences that contain `selection`, and return the tool result. Raise ToolError on rejection.

        `selection` must occur in a trusted message among `messages`, which are ordered oldest first.
        """
        trusted_messages = [message for message in messages if message.is_trusted]
        statement = await self._find_statement(selection, trusted_messages)
        _validate_statement(statement, selection)
        subject_excerpt = await self._find_subject(subject, statement)
        result = self._add_fact(statement, subject_excerpt, selection, replaces, is_extraction=is_extraction)
        if subject.strip() and not subject_excerpt and not contains_phrase(statement.text, subject):
            return f"{result}\nsubject was left out, because they did not write it before the quote."
        return result

    async def _find_statement(self, selection: str, messages: list[StoredMessage]) -> Statement:
        """Return the newest statement that contains `selection`. Raise ToolError if there is none.

        Several speakers can say the same words, and "yes" can answer several questions. Among those, a statement that
        the profile lacks is preferred.
        """
        matches = await asyncio.to_thread(
            lambda: [message for message in reversed(messages) if find_phrase(message.text, selection)]
        )
        statements: dict[tuple[str, str], Statement] = {}
        for match in matches:
            message = self.store.messages.get_latest_edit(match)
            quotation = await asyncio.to_thread(find_quotation, message.text, selection)
            if quotation and message.is_trusted:
                statement = Statement(message, quotation, self._find_preceding_question(message))
                key = (statement.speaker, statement.text if statement.is_single_token else "")
                statements.setdefault(key, statement)
        if not statements:
            raise ToolError("Not saved: quote must be copied exactly from what the person wrote themselves.")
        profile_lines = self.profiles.read_lines(matches[0].tenant)
        return min(
            statements.values(),
            key=lambda statement: bool(_find_equal_line(self._format_line(statement, None), profile_lines)),
        )

    def _find_preceding_question(self, reply: StoredMessage) -> Excerpt | None:
        """Return the assistant's question that a short `reply` such as "yes" answers.

        A question is not returned if its turn had untrusted input, which may have dictated it.
        """
        if len(reply.text) > MAX_SHORT_REPLY_CHARS:
            return None
        branch = self.store.messages.list_branch(reply.tenant, reply.parent_id, limit=4)
        messages = [message for message in branch if message.role != "note"]
        if len(messages) < 2:
            return None
        user_message, assistant_message = messages[-2:]
        if assistant_message.role != "assistant" or assistant_message.metadata.cited_files:
            return None
        if not user_message.is_trusted or user_message.metadata.files or user_message.metadata.images:
            return None
        questions = QUESTION_PATTERN.findall(assistant_message.text[-MAX_QUESTION_SEARCH_CHARS:])
        if not questions:
            return None
        question = " ".join(questions[-1].split())
        if reply.quote and not contains_phrase(reply.quote, question):  # The user replied to another message.
            return None
        return Excerpt(question, assistant_message.id)

    async def _find_subject(self, subject: str, statement: Statement) -> Excerpt | None:
        """Return `subject` as the speaker wrote it shortly before `statement`, unless the statement contains it."""
        if not 0 < len(subject.strip()) <= MAX_SUBJECT_CHARS or contains_phrase(statement.text, subject):
            return None
        source = statement.message
        branch = self.store.messages.iter_branch_reversed(source.tenant, source.parent_id)
        earlier_messages = (
            message
            for message in islice(branch, MAX_LOOKBACK_MESSAGES)
            if message.is_trusted and message.speaker == source.speaker
        )
        excerpts = [Excerpt(statement.quotation.preceding_text, source.id)]
        excerpts += [Excerpt(message.text, message.id) for message in islice(earlier_messages, PRECEDING_MESSAGE_COUNT)]
        for excerpt in excerpts:
            if phrase := await asyncio.to_thread(find_phrase, excerpt.text, subject):
                return Excerpt(phrase, excerpt.message_id)
        return None

    def _format_line(self, statement: Statement, subject: Excerpt | None) -> str:
        source = statement.message
        fact_date = datetime.fromtimestamp(source.created_at, self.get_timezone(source.tenant)).date()
        text = f"{subject.text}: {statement.text}" if subject else statement.text
        return format_profile_line(fact_date, statement.speaker, text)

    def _add_fact(
        self, statement: Statement, subject: Excerpt | None, selection: str, replaces: str, *, is_extraction: bool
    ) -> str:
        source = statement.message
        line = self._format_line(statement, subject)
        profile_lines = self.profiles.read_lines(source.tenant)
        equal_line = _find_equal_line(line, profile_lines)
        replaceable_lines = [
            profile_line
            for profile_line in profile_lines
            if profile_line != equal_line and not _has_other_speaker(profile_line, statement.speaker)
        ]
        superseded_line = find_superseded_line(replaces, line, replaceable_lines, self._list_retracted_lines(source))
        if not equal_line and self._was_removed(statement, selection, profile_lines, is_extraction=is_extraction):
            raise ToolError("Not saved: this has been taken out of the profile before. Leave it.")
        if superseded_line and parse_line_date(superseded_line) > parse_line_date(line):
            raise ToolError("Not saved: the line that it would replace is newer.")
        is_known = equal_line or self._was_saved(statement, selection, profile_lines)
        # A repeated statement that contradicts a line which stays is added again, so that it is the newer of the two.
        is_reaffirmed = replaces.strip() and equal_line and not self._was_saved(statement, selection, profile_lines)
        if is_known and not (superseded_line or is_reaffirmed):
            return FACT_KNOWN_MESSAGE
        if equal_line and parse_line_date(equal_line) > parse_line_date(line):
            return FACT_KNOWN_MESSAGE
        self.profiles.add_fact(
            source.tenant,
            line,
            source.id,
            statement.stored_quote,
            [replaced_line for replaced_line in (superseded_line, equal_line) if replaced_line],
            context_message_ids=[excerpt.message_id for excerpt in (subject, statement.question) if excerpt],
        )
        result = f"{FACT_SAVED_MESSAGE}\n{strip_date_prefix(line)}"
        if replaces.strip() and not superseded_line:
            return f"{result}\nNo line was removed, because none is superseded in full. The newer line holds."
        return result

    def _list_retracted_lines(self, message: StoredMessage) -> list[str]:
        """Return the lines that quote an earlier version of the edited `message`, with words that it no longer has."""
        if not message.edited_message_id:
            return []
        facts = self.profiles.facts.list_for_tenant(message.tenant)
        sources = self.store.messages.get_many(message.tenant, [fact.message_id for fact in facts])
        version_ids = {
            source.id for source in sources if message.edited_message_id in (source.id, source.edited_message_id)
        }
        return [
            fact.line
            for fact in facts
            if fact.message_id in version_ids and not contains_phrase(message.text, fact.quote)
        ]

    def _was_saved(self, statement: Statement, selection: str, profile_lines: list[str]) -> bool:
        """Return whether a current line was made from `selection` in this message, possibly by an earlier release."""
        return any(
            fact.message_id == statement.message.id
            and fact.line in profile_lines
            and contains_phrase(fact.quote, selection)
            for fact in self.profiles.facts.list_for_tenant(statement.message.tenant)
        )

    def _was_removed(
        self, statement: Statement, selection: str, profile_lines: list[str], *, is_extraction: bool
    ) -> bool:
        """Return whether `statement` would restore a fact that was removed from the profile.

        The original message never restores a fact. A new message can restore a rejected one, but only in a turn.
        """
        speaker_prefix = f"{statement.speaker}: " if statement.speaker else ""
        for fact in self.profiles.facts.list_for_tenant(statement.message.tenant):
            if fact.line in profile_lines:
                continue
            is_same_message = fact.message_id == statement.message.id
            is_rejected = fact.state in ("undone", "current") and strip_date_prefix(fact.line).startswith(
                speaker_prefix
            )
            if not (is_same_message or (is_extraction and is_rejected)):
                continue
            if contains_phrase(fact.quote, selection) and contains_phrase(statement.stored_quote, fact.quote):
                return True
        return False


def _validate_statement(statement: Statement, selection: str) -> None:
    """Raise ToolError if `statement` is too long for a profile line, or cannot state a fact."""
    text = statement.quotation.text
    if len(text) > MAX_QUOTATION_CHARS:
        raise ToolError(
            f"Not saved: whole sentences are kept, and the text around quote exceeds {MAX_QUOTATION_CHARS} characters. "
            "Quote one sentence, or ask them to say it in a shorter one."
        )
    if statement.is_single_token and not statement.question:
        raise ToolError("Not saved: one word is not a fact. Ask them to say it in a sentence.")
    is_single_clause = not CLAUSE_BOUNDARY_PATTERNS[0].search(text)
    if text.endswith(QUESTION_MARKS) and is_single_clause and contains_phrase(selection, text):
        raise ToolError("Not saved: a question is not a fact. If it states one, quote only those words.")


def _has_other_speaker(line: str, speaker: str) -> bool:
    """Return whether a group's `line` is attributed to a member other than `speaker`."""
    is_attributed = bool(speaker) and line.startswith(f"- {parse_line_date(line)}, ")
    return is_attributed and not strip_date_prefix(line).startswith(f"{' '.join(speaker.split())}: ")


def _find_equal_line(line: str, profile_lines: list[str]) -> str | None:
    """Return the profile line that differs from `line` only in its date, case and punctuation other than "?"."""

    def build_key(text: str) -> tuple[list[str], int]:
        return tokenize_text(strip_date_prefix(text)), sum(map(text.count, QUESTION_MARKS))

    key = build_key(line)
    return next((profile_line for profile_line in profile_lines if build_key(profile_line) == key), None)
