"""A tenant's profile: long-term facts about a user or a group, stored as dated lines in an editable Markdown file."""

import re
from collections.abc import Collection, Sequence
from datetime import date

from memory.home import Home, read_text_lenient, write_text_atomic
from memory.repositories.conversations import Conversation
from memory.repositories.facts import Fact, FactRepository, FactState
from memory.repositories.provenance import RowRef, build_message_refs
from memory.store import Store
from memory.wiki import remove_lines
from runtime.encodings import replace_lone_surrogates

LINE_PREFIX_PATTERN = re.compile(r"(?:[-*•]\s+)?(?:(?P<day>\d{4}-\d\d-\d\d)(?:: |, ))?")
HEALTH_PATTERN = re.compile(
    r"al+erg|аллерг|过敏|diab[eè]t|диабет|asth?m|астм|[eé]pilep|intoleran|c[o]?eliac|pregnan|medic|insulin"
    r"|алерг|αλλεργ|過敏|アレルギー|알레르기|حساسي|حساسی|אלרג|एलर्जी|dị ứng|uczul|糖尿|당뇨",
    re.I,
)


def format_profile_line(fact_date: date, speaker: str, text: str) -> str:
    attribution = f", {speaker}" if speaker else ""
    line = f"- {fact_date}{attribution}: {text}"
    return replace_lone_surrogates(" ".join(line.split()))


def strip_date_prefix(line: str) -> str:
    return LINE_PREFIX_PATTERN.sub("", line, count=1)


def parse_line_date(line: str) -> str:
    """Return the ISO date at the start of a profile line, or an empty string if it has none."""
    match = LINE_PREFIX_PATTERN.match(line)
    return match["day"] if match and match["day"] else ""


class ProfileService:
    """Changes a profile file together with the `facts` table, which records each change so that it can be undone.

    A replaced fact that is its own successor has been retracted: no undo restores it, but it can be extracted again.
    """

    def __init__(self, store: Store, home: Home) -> None:
        self._store = store
        self._home = home
        self.facts = FactRepository(store.db)

    def read_lines(self, tenant: str) -> list[str]:
        """Return the stripped lines of the profile file, without blank lines and headings."""
        path = self._home.get_profile_path(tenant)
        if not path.is_file():
            return []
        lines = (line.strip() for line in read_text_lenient(path).splitlines())
        return [line for line in lines if line and not line.startswith("#")]

    def add_fact(
        self,
        tenant: str,
        line: str,
        message_id: int,
        quote: str,
        replaced_lines: Sequence[str] = (),
        *,
        context_message_ids: Sequence[int] = (),
    ) -> Fact:
        """Add `line` to the end of the profile, and remove `replaced_lines`.

        `context_message_ids` are the other messages from which `line` takes text, such as its subject.
        """
        with self._store.db.begin_transaction():
            predecessors = [self._get_or_create_fact(tenant, replaced_line) for replaced_line in replaced_lines]
            fact = self.facts.add(tenant, line, message_id, quote)
            self._store.provenance.add(fact.ref, build_message_refs([message_id, *context_message_ids]))
            for predecessor in predecessors:
                if predecessor.message_id and predecessor.notice_id is None:
                    # The predecessor was corrected before the user was notified of it. An undo must skip it and
                    # restore the facts that it replaced.
                    self._reassign_predecessors(predecessor, fact)
                    self.facts.set_state(predecessor, "replaced", successor_id=predecessor.id)
                else:
                    self.facts.set_state(predecessor, "replaced", successor_id=fact.id)
            self._append_line(tenant, line, replaced_lines)
        return fact

    def register_lines(self, tenant: str) -> list[Fact]:
        """Return the fact of each distinct profile line. A manually added line gets a row that needs no notice."""
        facts_by_line = {fact.line: fact for fact in self.facts.list_for_tenant(tenant) if fact.state == "current"}
        lines = dict.fromkeys(self.read_lines(tenant))
        for line in lines:
            if line not in facts_by_line:
                facts_by_line[line] = self.facts.add(tenant, line)
                self.facts.set_state(facts_by_line[line], "current")
        return [facts_by_line[line] for line in lines]

    def retire_line(self, conversation: Conversation, line: str) -> None:
        """Move `line` from the profile, and thus from the system prompt, to a searchable memo."""
        with self._store.db.begin_transaction():
            fact = self._get_or_create_fact(conversation.tenant, line)
            memo_id = self._store.messages.insert_message(
                conversation, 0, "memo", line.removeprefix("- "), speaker="The profile"
            )
            self._store.provenance.add(RowRef("messages", memo_id), [fact.ref])
            self._remove_fact(fact, "retired")

    def remove_line(self, tenant: str, line: str) -> None:
        with self._store.db.begin_transaction():
            self._remove_fact(self._get_or_create_fact(tenant, line), "undone")

    def restore_removed_fact(self, tenant: str, fact_id: int) -> str | None:
        """Revert `remove_line` and return the line. Return None if the fact is erased or was not removed."""
        for fact in self.facts.list_for_tenant(tenant):
            if fact.id == fact_id and fact.state == "undone" and fact.line not in self.read_lines(tenant):
                with self._store.db.begin_transaction():
                    self._restore_fact(fact)
                return fact.line
        return None

    def undo_notice(self, tenant: str, notice_id: int) -> bool:
        """Revert the changes that the notice reported. Return False if none of them is still in effect."""
        facts = self.facts.list_for_tenant(tenant)
        notified_facts = [
            fact for fact in facts if fact.notice_id == notice_id and fact.state in ("current", "retired")
        ]
        with self._store.db.begin_transaction():
            for fact in notified_facts:
                if fact.state == "retired":
                    self._restore_fact(fact)
                else:
                    self._remove_fact(fact, "undone")
                    self._restore_predecessors(fact, facts)
        return bool(notified_facts)

    def revert_facts(self, tenant: str, message_ids: Collection[int]) -> list[Fact]:
        """Retract and return the current facts that were extracted from `message_ids`.

        They are not marked as undone, because that would prevent their extraction from another message.
        """
        facts = self.facts.list_for_tenant(tenant)
        extracted_facts = [fact for fact in facts if fact.message_id in message_ids and fact.state == "current"]
        with self._store.db.begin_transaction():
            for fact in extracted_facts:
                self._retract_fact(fact)
                self._restore_predecessors(fact, facts)
        return extracted_facts

    def restore_replaced_facts(self, tenant: str) -> None:
        """Restore each replaced fact whose successor was erased by /forget."""
        facts_by_id = {fact.id: fact for fact in self.facts.list_for_tenant(tenant)}
        for fact in facts_by_id.values():
            if fact.state == "replaced" and fact.successor_id not in facts_by_id:
                self._restore_fact(fact)

    def _get_or_create_fact(self, tenant: str, line: str) -> Fact:
        """Return the current fact for `line`. A manually added line gets a row, so that a change can be undone."""
        matches = [fact for fact in self.facts.list_for_tenant(tenant) if fact.line == line and fact.state == "current"]
        return matches[-1] if matches else self.facts.add(tenant, line)

    def _reassign_predecessors(self, old_successor: Fact, new_successor: Fact) -> None:
        for fact in self.facts.list_for_tenant(old_successor.tenant):
            if fact.successor_id == old_successor.id:
                self.facts.set_state(fact, "replaced", successor_id=new_successor.id)

    def _retract_fact(self, fact: Fact) -> None:
        self._remove_fact(fact, "replaced", successor_id=fact.id)

    def _remove_fact(self, fact: Fact, state: FactState, *, successor_id: int = 0) -> None:
        self.facts.set_state(fact, state, successor_id=successor_id)
        remove_lines(self._home.get_profile_path(fact.tenant), {fact.line})

    def _restore_predecessors(self, successor: Fact, facts: Sequence[Fact]) -> None:
        for fact in facts:
            if fact.state == "replaced" and fact.successor_id == successor.id:
                self._restore_fact(fact)

    def _restore_fact(self, fact: Fact) -> None:
        self.facts.set_state(fact, "current")
        self._append_line(fact.tenant, fact.line)

    def _append_line(self, tenant: str, line: str, replaced_lines: Collection[str] = ()) -> None:
        """Append `line` unless it is present, and remove `replaced_lines`, in one atomic write."""
        path = self._home.get_profile_path(tenant)
        known_lines = [fact.line for fact in self.facts.list_for_tenant(tenant)]
        lines = read_text_lenient(path, known_lines).splitlines() if path.is_file() else []
        new_lines = [old_line for old_line in lines if old_line.strip() not in replaced_lines]
        if line not in new_lines:
            new_lines.append(line)
        if new_lines != lines:
            write_text_atomic(path, "\n".join([*new_lines, ""]))
