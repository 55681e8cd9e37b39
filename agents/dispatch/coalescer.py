"""Coalescing of a burst: a message joins the turn of the same user's previous message while its reply is pending."""

from dataclasses import dataclass
from pathlib import Path

from agents.context.window_limits import ContextWindowLimits
from agents.crash_marker import MAX_CRASH_COUNT
from agents.dispatch.addressee_resolver import is_addressed_to_other
from agents.personas import PersonaRegistry
from agents.prompts.image_selection import count_patches
from agents.prompts.tokens import approximate_tokens
from memory.repositories.conversations import Conversation
from memory.repositories.inbox import SEQUENTIAL_KINDS, InboundMessage, InboxItem
from memory.repositories.messages import StoredMessage, get_last_questions
from memory.repositories.users import UserRepository
from memory.store import Store
from runtime.errors import ActionableError

MAX_COALESCED_MESSAGES = 30
MAX_LOOKAHEAD_ITEMS = 20  # In a group, other users' messages may be queued between those of a burst.
MAX_FOLLOW_UP_SECONDS = 60  # In a group, an unaddressed message joins a turn only within this time.


@dataclass(kw_only=True)
class MessageCoalescer:
    store: Store
    users: UserRepository
    personas: PersonaRegistry
    window_limits: ContextWindowLimits

    def list_items_to_coalesce(self, pending_item: InboxItem) -> list[InboxItem]:
        """Return the items to ingest before `pending_item` is answered.

        The last is the message that joins the turn, and any before it need no reply. The list is empty if none joins.
        """
        # A message that may be crashing the process gets its last attempt alone.
        is_last_attempt = pending_item.crash_count >= MAX_CRASH_COUNT - 1
        if pending_item.stage != "answer" or pending_item.inbound.kind not in ("message", "edit") or is_last_attempt:
            return []
        queued_items = self.store.inbox.list_open_items(
            pending_item.chat_id, SEQUENTIAL_KINDS, limit=MAX_LOOKAHEAD_ITEMS, after_id=pending_item.id
        )
        is_group = bool(queued_items) and self.store.chats.get(pending_item.chat_id).is_group
        for index, item in enumerate(queued_items):
            if item.stage == "intake" and self._can_join_turn(item.inbound, pending_item):
                return queued_items[: index + 1]
            # In a group, an edit neither joins a turn nor ends a burst.
            if not item.inbound.policy.is_passive and not (item.inbound.kind == "edit" and is_group):
                break
        return []

    def find_coalescing_target(self, item: InboxItem) -> InboxItem | None:
        """Return the pending item whose turn `item` joins, if there is one."""
        (queue_head,) = self.store.inbox.list_open_items(item.chat_id, SEQUENTIAL_KINDS, limit=1) or [item]
        coalescing_items = self.list_items_to_coalesce(queue_head)
        return queue_head if coalescing_items and coalescing_items[-1].id == item.id else None

    def _can_join_turn(self, inbound: InboundMessage, pending_item: InboxItem) -> bool:
        chat = self.store.chats.get(pending_item.chat_id)
        if inbound.kind not in ("message", "heard" if chat.is_group else "edit"):
            return False
        if inbound.user_id != pending_item.inbound.user_id or not self.users.is_authorized(chat, inbound.user_id):
            return False
        conversations = list(map(self.store.conversations.get, pending_item.pending_conversation_ids))
        agents = {conversation.agent for conversation in conversations}
        if inbound.kind == "heard":
            is_recent = inbound.sent_at - pending_item.inbound.sent_at <= MAX_FOLLOW_UP_SECONDS
            is_for_other = all(
                is_addressed_to_other(self.store, self.personas, inbound, conversation)
                for conversation in conversations
            )
            has_same_addressees = is_recent and not is_for_other and agents == set(pending_item.inbound.agents)
        else:
            has_same_addressees = not inbound.agents or agents == set(inbound.agents)
        return has_same_addressees and all(
            conversation.is_active and self._can_extend_turn(conversation, inbound.text)
            for conversation in conversations
        )

    def _can_extend_turn(self, conversation: Conversation, text: str) -> bool:
        """Return whether the turn has no unanswered tool call, and can take `text` without being truncated."""
        tool_result_count = 0
        for message in self.store.messages.iter_branch_reversed(conversation.tenant, conversation.head_id):
            if message.role == "tool":
                tool_result_count += 1
            elif not message.is_context_only:
                if len(message.metadata.tool_calls) > tool_result_count:
                    return False
                break
        branch = self.store.messages.iter_branch_reversed(conversation.tenant, conversation.head_id)
        questions = get_last_questions(branch)
        token_counts = sorted([*map(_estimate_message_tokens, questions), approximate_tokens(text)])
        try:
            token_budget = self.window_limits.get_token_budget(self.personas.get(conversation.agent), conversation.id)
        except ActionableError:  # The turn itself reports the invalid persona.
            return False
        # The longest message is excluded, because it would be truncated with or without the others.
        return 0 < len(questions) < MAX_COALESCED_MESSAGES and sum(token_counts[:-1]) <= token_budget.message_tokens


def _estimate_message_tokens(message: StoredMessage) -> int:
    image_tokens = sum(count_patches(Path(image_name)) for image_name in message.metadata.images)
    return approximate_tokens(message.context_text + message.text) + image_tokens
