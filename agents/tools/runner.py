"""Execution of the model's tool calls. An error is returned to the model as the result of the call."""

import sqlite3
from dataclasses import dataclass
from itertools import takewhile

import structlog

from agents.context.context import ConversationContext
from agents.context.message_rendering import get_tool_calls
from agents.context.prompt_builder import TurnPlan
from agents.context.retrieval import RetrievedContext
from agents.prompts.turns import UNKNOWN_OUTCOME_PROMPT
from agents.tool import RunContext, Tool, ToolContext
from agents.tools.approvals import ApprovalService, escape_invisible_characters
from agents.tools.policy import ToolPolicy
from engine.model import ModelError, ToolCall
from memory.repositories.message_metadata import MessageMetadata
from memory.repositories.provenance import RowRef, build_message_refs
from memory.store import Store
from runtime.errors import ActionableError, ToolError

MAX_CALLS_PER_ROUND = 8


@dataclass(kw_only=True)
class ToolRunner:
    store: Store
    policy: ToolPolicy
    approvals: ApprovalService

    async def run_pending_calls(
        self, context: ConversationContext, run_context: RunContext, plan: TurnPlan, max_rounds: int
    ) -> None:
        """Run the calls that have no result yet, in order, and store each result."""
        context.refresh_from_store()
        while pending_calls := context.transcript.pending_calls:
            responses = context.transcript.list_turn_responses()
            call = pending_calls[0]
            call_index = len(get_tool_calls(responses[-1])) - len(pending_calls)
            tool_context = ToolContext(
                run_context,
                context.conversation,
                responses[-1].id,
                call_index,
                in_context_message_ids=_get_in_context_message_ids(context, plan.short_window_start_id),
            )
            is_external = False
            try:
                if len(responses) > max_rounds or call_index >= MAX_CALLS_PER_ROUND:
                    raise ToolError("That is too many calls: answer now with what you have.")
                tool = _resolve_tool(call, context)
                result = await self._run_tool(tool, call, tool_context, context, plan.retrieved_context)
                is_external = tool.is_external
            except (ActionableError, ModelError) as error:
                result = f"Error: {error}"
            except sqlite3.OperationalError:
                raise
            except Exception as error:
                structlog.get_logger().exception("tool_failed", tool=call.name)
                result = f"Error: the tool failed ({type(error).__name__})."
            self._store_result(call, tool_context, result, is_external=is_external)
            context.refresh_from_store()

    async def _run_tool(
        self,
        tool: Tool,
        call: ToolCall,
        tool_context: ToolContext,
        context: ConversationContext,
        retrieved_context: RetrievedContext,
    ) -> str:
        """Run `call` if the policy allows it. A non-idempotent call that a crash interrupted is not repeated."""
        if not tool.spec.idempotent and self.approvals.has_started(tool_context):
            raise ToolError(UNKNOWN_OUTCOME_PROMPT)
        decision = await self.policy.evaluate_call(tool, call.arguments, tool_context, context, retrieved_context)
        # A request from before a restart stays binding, even if the policy would no longer make it.
        if decision.needs_approval or self.approvals.has_request(tool_context):
            await self.approvals.wait_for_approval(tool_context, call, decision.reason)
            self.policy.check_access(tool, tool_context)  # The persona may have changed during the wait.
        elif decision.notice:
            self.store.outbox.add(
                tool_context.run_context.chat.id,
                escape_invisible_characters(decision.notice),
                sources=build_message_refs([tool_context.message_id]),
                is_silent=True,
            )
        if not tool.spec.idempotent:
            self.approvals.set_call_state(tool_context, "started")
        return await tool.run(tool_context, call.arguments)

    def _store_result(self, call: ToolCall, tool_context: ToolContext, result: str, *, is_external: bool) -> None:
        with self.store.db.begin_transaction():
            message_id = self.store.messages.append_message(
                tool_context.conversation,
                "tool",
                result,
                sources=build_message_refs([tool_context.message_id]),
                speaker=call.name,
                metadata=MessageMetadata(tool_call_id=call.id, is_external=is_external),
                is_searchable=is_external,
            )
            quoted_refs = build_message_refs(tool_context.quoted_message_ids)
            self.store.provenance.add(RowRef("messages", message_id), quoted_refs, "quotes")
            self.approvals.close_call(tool_context)


def _get_in_context_message_ids(context: ConversationContext, window_start_id: int) -> set[int]:
    """Return the ids of the messages whose full text is in the prompt."""
    message_pairs = zip(context.transcript.stored_messages, context.transcript.model_messages, strict=True)
    return {
        stored_message.id
        for stored_message, model_message in message_pairs
        if stored_message.id >= window_start_id and stored_message.text in model_message.text
    }


def _resolve_tool(call: ToolCall, context: ConversationContext) -> Tool:
    """Return the tool for `call`.

    Raise ToolError if the call is malformed, repeats a call whose result is still valid, or names an unavailable tool.
    """
    if call.error:
        raise ToolError(call.error)
    responses = context.transcript.list_turn_responses()
    turn_calls = [turn_call for response in responses for turn_call in get_tool_calls(response)]
    completed_calls = turn_calls[: len(turn_calls) - len(context.transcript.pending_calls)]
    tools_by_name = {tool.spec.name: tool for tool in context.tools}
    invalidating_names = {name for name, tool in tools_by_name.items() if call.name in tool.spec.invalidates}
    recent_calls = takewhile(lambda other: other.name not in invalidating_names, reversed(completed_calls))
    if any(other.name == call.name and other.arguments == call.arguments for other in recent_calls):
        raise ToolError("You have already made this very call: use its result, and answer.")
    if call.name not in tools_by_name:
        raise ToolError("That tool has been taken away since you called it.")
    return tools_by_name[call.name]
