"""Approval requests for tool calls, and the stored state that shows which calls have started."""

import asyncio
import json
from contextlib import suppress

from agents.tool import RunContext, ToolContext
from engine.model import ToolCall
from memory.repositories.calls import PendingToolCall, ToolCallState
from memory.repositories.inbox import InboundMessage
from memory.repositories.provenance import build_message_refs
from memory.store import Store
from runtime.errors import ToolError, UserError

APPROVAL_TIMEOUT_SECONDS = 24 * 3600
GROUP_APPROVAL_TIMEOUT_SECONDS = 600  # It is shorter because the request blocks the other members' messages.
COMMAND_GRACE_PERIOD_SECONDS = 1  # A command that is still open after this time is queued behind the request.
MAX_POLL_INTERVAL_SECONDS = 60  # The event loop's timers do not advance while the machine sleeps.


def escape_invisible_characters(text: str) -> str:
    """Replace each character that a chat would hide, although the model reads it, with its escape sequence."""
    return "".join(
        character if character.isprintable() or character in "\n\t" else ascii(character)[1:-1] for character in text
    )


class ApprovalService:
    """Blocks a tool call until a user approves it."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._calls = store.calls
        self._events_by_chat_id: dict[int, asyncio.Event] = {}  # A chat has an event while a request waits in it.
        store.inbox.listeners.append(self._notify_waiters)

    def has_started(self, tool_context: ToolContext) -> bool:
        call = self._get_pending_call(tool_context)
        return call is not None and call.state == "started"

    def has_request(self, tool_context: ToolContext) -> bool:
        return self._get_pending_call(tool_context) is not None

    def set_call_state(self, tool_context: ToolContext, state: ToolCallState) -> int:
        """Store the state of the call, and return the id of its row."""
        run_context = tool_context.run_context
        return self._calls.set_state(
            tool_context.message_id,
            tool_context.call_index,
            state,
            chat_id=run_context.chat.id,
            user_id=run_context.user_id,
        )

    def close_call(self, tool_context: ToolContext) -> None:
        self._calls.delete(tool_context.message_id, tool_context.call_index)

    def cancel_requests(self, chat_id: int, user_id: int = 0) -> None:
        """Cancel the user's requests in the chat, or those of all users if `user_id` is 0."""
        self._calls.delete_for_chat(chat_id, user_id)
        self._notify_waiters(chat_id)

    async def wait_for_approval(self, tool_context: ToolContext, call: ToolCall, reason: str) -> None:
        """Return once `call` is approved. Raise ToolError if the request is declined, is cancelled or expires."""
        if not self.has_request(tool_context):
            self._request_approval(tool_context, call, reason)
        request = self._get_pending_call(tool_context)
        while request and request.state == "asked":
            remaining_seconds = self._compute_deadline(tool_context.run_context, request) - self._store.clock()
            if remaining_seconds <= 0:
                break
            with suppress(TimeoutError):
                async with asyncio.timeout(min(remaining_seconds, MAX_POLL_INTERVAL_SECONDS)):
                    await self._events_by_chat_id.setdefault(request.chat_id, asyncio.Event()).wait()
            request = self._get_pending_call(tool_context)
        if request is None or request.state != "approved":
            decision = "declined" if request and request.state == "declined" else "did not approve"
            raise ToolError(f"The user {decision} this call, so it was not run.")

    def record_decision(self, chat_id: int, argument: str, command: InboundMessage, *, is_approved: bool) -> None:
        """Approve or decline the request whose id is `argument`, or the only open one if `argument` is empty."""
        open_requests = self._calls.list_awaiting_approval(chat_id)
        requests = [request for request in open_requests if argument in ("", str(request.id))]
        if not requests:
            raise UserError("That request is no longer open.")
        if len(requests) > 1:
            raise UserError("Several requests are open: give the number.")
        (request,) = requests
        if not command.is_from_owner and command.user_id != request.user_id:
            raise UserError("Only the person who asked, or the owner, can answer that request.")
        state: ToolCallState = "approved" if is_approved else "declined"
        self._calls.set_state(request.message_id, request.call_index, state, chat_id=chat_id, user_id=request.user_id)
        self._notify_waiters(chat_id)

    def _get_pending_call(self, tool_context: ToolContext) -> PendingToolCall | None:
        return self._calls.get(tool_context.message_id, tool_context.call_index)

    def _notify_waiters(self, chat_id: int) -> None:
        if event := self._events_by_chat_id.pop(chat_id, None):
            event.set()

    def _request_approval(self, tool_context: ToolContext, call: ToolCall, reason: str) -> None:
        arguments = json.dumps(dict(call.arguments), ensure_ascii=False, indent=2)
        text = f"{tool_context.conversation.agent} wants to run {call.name} with:\n{arguments}\n\n{reason}".rstrip()
        with self._store.db.begin_transaction():
            request_id = self.set_call_state(tool_context, "asked")
            self._store.outbox.add(
                tool_context.run_context.chat.id,
                escape_invisible_characters(text),
                buttons=[("Approve", f"/approve {request_id}"), ("Decline", f"/decline {request_id}")],
                sources=build_message_refs([tool_context.message_id]),
            )
        # The scheduled tasks that are queued behind this turn can now be detached from it.
        self._store.inbox.notify_listeners(tool_context.run_context.chat.id)

    def _compute_deadline(self, run_context: RunContext, request: PendingToolCall) -> float:
        """Return the time at which `request` expires.

        It expires early if its user sends another message instead of a decision, since it would block that message.
        """
        is_group = run_context.chat.is_group
        timeout_seconds = GROUP_APPROVAL_TIMEOUT_SECONDS if is_group else APPROVAL_TIMEOUT_SECONDS
        deadline = request.created_at + timeout_seconds
        if run_context.is_delegated_task:
            return deadline
        for item in self._store.inbox.list_open_items(request.chat_id, ("message", "command")):
            is_from_requester = item.inbound.user_id == request.user_id or not is_group
            if is_from_requester and item.received_at > request.created_at:
                grace_period_seconds = COMMAND_GRACE_PERIOD_SECONDS if item.inbound.kind == "command" else 0
                deadline = min(deadline, item.received_at + grace_period_seconds)
        return deadline
