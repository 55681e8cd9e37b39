"""The tool policy. It alone decides whether a call may run, from the tool's effect, the trust labels and the user."""

import asyncio
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from urllib.parse import unquote

import httpx

from agents.context.context import ConversationContext
from agents.context.retrieval import RetrievedContext
from agents.personas import PersonaRegistry
from agents.tool import Tool, ToolArguments, ToolContext, ToolEffect
from agents.tools.private_terms import TermSources, find_private_terms
from agents.tools.turn_evidence import TurnEvidence, collect_turn_evidence
from agents.tools.web import get_page_origin, list_search_result_urls
from agents.web.addresses import is_url_in_list, is_url_in_text
from memory.repositories.users import UserRepository
from memory.store import Store
from runtime.errors import ToolError

MAX_LOOKBACK_MESSAGES = 20_000  # A URL that occurs only in older messages counts as unknown.
# The choice among a site's links tells the site something, so a turn follows few of them without approval.
MAX_SAME_SITE_READS_PER_TURN = 3
LINE_EDGE_CHARS = " -*•.,;:!\"'“”‘’。！"


@dataclass(frozen=True, kw_only=True)
class PolicyDecision:
    needs_approval: bool = False
    reason: str = ""  # It is added to the approval request.
    notice: str = ""  # It is shown in the chat before a call that needs no approval.


@dataclass(kw_only=True)
class ToolPolicy:
    store: Store
    users: UserRepository
    personas: PersonaRegistry
    get_rarities: Callable[[list[str]], list[float]]

    def check_access(self, tool: Tool, tool_context: ToolContext) -> None:
        """Raise ToolError if the user on whose behalf the turn runs may not use `tool`."""
        if tool.spec.effect is not ToolEffect.EXTERNAL_ACTION:
            return
        run_context = tool_context.run_context
        persona = self.personas.get(tool_context.conversation.agent)
        is_owner = self.users.is_owner(run_context.chat, run_context.user_id)
        if not persona.allows_external_tools(run_context.user_id, is_owner=is_owner):
            raise ToolError(
                f"{tool.spec.name} was not run: only the owner, and the users whom the owner lists under `users` in "
                f"the persona of {persona.name}, may use it. Tell the user."
            )

    async def evaluate_call(
        self,
        tool: Tool,
        arguments: ToolArguments,
        tool_context: ToolContext,
        context: ConversationContext,
        retrieved_context: RetrievedContext,
    ) -> PolicyDecision:
        """Return what must happen before the call runs. Raise ToolError if it is forbidden or invalid."""
        self.check_access(tool, tool_context)
        spec = tool.spec
        server_name = spec.name.partition("__")[0]
        is_preapproved = spec.name in context.persona.trusted or server_name in context.persona.trusted
        if spec.effect is ToolEffect.EXTERNAL_ACTION:
            return PolicyDecision(needs_approval=not is_preapproved)
        if spec.effect in (ToolEffect.READ, ToolEffect.WRITE):
            return PolicyDecision()

        payload = await tool.get_payload(tool_context, arguments)
        notice = ""
        if spec.effect is ToolEffect.SEND:
            notice = f"Reading {payload}" if isinstance(payload, httpx.URL) else f"Searching the web for: {payload}"
        if is_preapproved or not payload:
            return PolicyDecision(notice=notice)

        evidence = collect_turn_evidence(self.store, context, retrieved_context)
        if isinstance(payload, httpx.URL):
            reason = await self._check_url(payload, context.conversation.tenant, evidence)
        elif spec.effect is ToolEffect.SEND:
            reason = await self._check_query(payload, context.conversation.tenant, evidence)
        else:
            reason = _check_instruction(payload, evidence)
        return PolicyDecision(needs_approval=bool(reason), reason=reason, notice=notice)

    async def _check_url(self, url: httpx.URL, tenant: str, evidence: TurnEvidence) -> str:
        """Return the reason why `url` needs approval, or an empty string."""
        texts = evidence.list_request_texts()
        for message in self.store.messages.find_by_substring(tenant, url.host, MAX_LOOKBACK_MESSAGES):
            texts += [message.text] if message.is_trusted else list_search_result_urls(message)
        if await asyncio.to_thread(is_url_in_text, url, "\n".join(texts)):
            return ""
        fetched_urls = self.store.messages.list_sent_arguments(tenant, "read_web", "url", MAX_LOOKBACK_MESSAGES)
        if await asyncio.to_thread(is_url_in_list, url, fetched_urls):
            return ""
        if evidence.has_untrusted_text and not await asyncio.to_thread(_is_same_site_link, url, evidence):
            return "You did not write this address, and no search found it. An address can carry your data to its site."
        return await self._check_private_terms(unquote(str(url)), evidence.build_term_sources(), evidence)

    async def _check_query(self, query: str, tenant: str, evidence: TurnEvidence) -> str:
        """Return the reason why `query` needs approval, or an empty string.

        The search engine already has the tenant's earlier queries, so each may be repeated and its words reused.
        """
        sources = evidence.build_term_sources()
        if not await self._check_private_terms(query, sources, evidence):
            return ""
        sent_queries = self.store.messages.list_sent_arguments(tenant, "search_web", "query", MAX_LOOKBACK_MESSAGES)
        if query in sent_queries:
            return ""
        sources = replace(sources, topic_text="\n".join([sources.topic_text, *sent_queries]))
        return await self._check_private_terms(query, sources, evidence)

    async def _check_private_terms(self, text: str, sources: TermSources, evidence: TurnEvidence) -> str:
        """Return the reason why sending `text` needs approval, or an empty string."""
        terms = await asyncio.to_thread(
            find_private_terms,
            text,
            sources,
            self.get_rarities,
            current_year=datetime.fromtimestamp(self.store.clock(), UTC).year,
            include_unknown_codes=evidence.has_untrusted_text,
        )
        return f"This would send what may be private, and is not in your request: {', '.join(terms)}" if terms else ""


def _is_same_site_link(url: httpx.URL, evidence: TurnEvidence) -> bool:
    """Return whether a page on the host of `url` contains it, and the turn has read few pages of that host."""
    pages = [
        result for _, result in evidence.web_calls if (origin := get_page_origin(result)) and origin.host == url.host
    ]
    turn_start_id = evidence.questions[0].id if evidence.questions else 0
    if sum(page.id > turn_start_id for page in pages) >= MAX_SAME_SITE_READS_PER_TURN:
        return False
    return any(is_url_in_text(url, page.text) for page in pages)


def _check_instruction(text: str, evidence: TurnEvidence) -> str:
    """Return the reason why storing `text` for a later prompt needs approval, or an empty string."""
    if not evidence.has_untrusted_text:
        return ""
    trusted_texts = [
        _normalize_line(line)
        for trusted_text in evidence.list_recent_trusted_texts()
        for line in trusted_text.splitlines()
    ]
    lines = filter(None, map(_normalize_line, text.splitlines()))
    if all(any(_starts_clause(trusted_text, line) for trusted_text in trusted_texts) for line in lines):
        return ""
    return f"The agent will follow this later. It is not in your own words, and could come from another text:\n{text}"


def _normalize_line(text: str) -> str:
    return " ".join(text.casefold().split()).strip(LINE_EDGE_CHARS)


def _starts_clause(text: str, phrase: str) -> bool:
    """Return whether a clause of `text` starts with `phrase`, without splitting a Latin word or a number.

    A match inside a clause does not count, because it could omit a negation, as in "never send my files".
    """
    return bool(re.search(rf"(?:^|[.,;:!?。，；：！？]\s*){re.escape(phrase)}(?![a-z0-9])", text))
