"""Processing of one stage of an inbox item: ingestion, a turn, or a delegated task."""

from dataclasses import dataclass, replace
from functools import partial

from agents.background.scheduler import BackgroundScheduler
from agents.bus import MessageBus
from agents.channel import Activity, Channel
from agents.crash_marker import MAX_CRASH_COUNT
from agents.dispatch.agent_access import AgentAccess
from agents.dispatch.fragments import collect_fragments
from agents.dispatch.ingestor import MessageIngestor, get_addressed_agents
from agents.files.editor import FileEditor
from agents.files.map_reduce import MapReduceReader
from agents.loop import AgentLoop
from agents.personas import PersonaRegistry
from agents.prompts.no_reply import (
    filter_partial_text,
    get_deliverable_text,
    has_no_reply_sentence,
    strip_no_reply_marker,
)
from agents.prompts.turns import format_detached_reply_note
from agents.tool import RunContext
from agents.tools.approvals import ApprovalService
from engine.model import Priority
from knowledge.search.index import SearchIndex
from memory.repositories.chats import Chat
from memory.repositories.inbox import SCHEDULED_KINDS, InboundMessage, InboxItem
from memory.repositories.messages import StoredMessage
from memory.repositories.provenance import RowRef
from memory.repositories.users import UserRepository
from memory.store import Store
from runtime.errors import UserError


@dataclass(kw_only=True)
class ItemProcessor:
    store: Store
    users: UserRepository
    personas: PersonaRegistry
    ingestor: MessageIngestor
    agent_loop: AgentLoop
    message_bus: MessageBus
    map_reduce_reader: MapReduceReader
    file_editor: FileEditor
    background_scheduler: BackgroundScheduler
    approvals: ApprovalService
    search_index: SearchIndex

    async def process_item(self, item: InboxItem, chat: Chat, channel: Channel) -> None:
        """Run the current stage of `item`, which must not be "command"."""
        try:
            await self._run_stage(item, chat, channel)
        finally:
            self.file_editor.notify_edits(item.id)  # A turn that ended without a reply may still have edited files.

    def cancel_item(self, item: InboxItem, chat: Chat, channel: Channel) -> None:
        """Finish `item` without a reply. A message that has not been stored yet is stored first."""
        if item.stage == "intake" and item.inbound.kind == "message":
            self.ingestor.ingest_without_attachments(item, chat, channel)
        self.store.inbox.finish_item(item.id)
        self.approvals.cancel_requests(chat.id)

    def is_authorized(self, chat: Chat, item: InboxItem | None = None) -> bool:
        """Return whether `chat` is authorized, and also the sender of `item` if its kind requires that."""
        user_id = item.inbound.user_id if item and item.inbound.policy.requires_authorized_user else 0
        return self.users.is_authorized(chat, user_id)

    def reject_item(self, item: InboxItem, chat: Chat) -> None:
        """Unblock a group's queue from an item whose sender is no longer authorized. A message becomes passive."""
        if item.stage == "intake" and item.inbound.kind == "message":
            self.store.inbox.update_inbound(item.id, replace(item.inbound, kind="heard", agents=()))
        else:
            self.store.inbox.finish_item(item.id)
        self.approvals.cancel_requests(chat.id, item.inbound.user_id)

    async def _run_stage(self, item: InboxItem, chat: Chat, channel: Channel) -> None:
        if item.crash_count >= MAX_CRASH_COUNT:
            raise UserError(
                "Pinyon went down three times while answering your message, so I have set it aside. "
                "It is stored: send /retry, or put it another way."
            )
        user_id = item.inbound.user_id
        access = AgentAccess(self.personas, channel.list_agents, user_id, self.users.is_owner(chat, user_id))
        if item.stage != "intake":
            conversation_id = next(iter(item.pending_conversation_ids), item.inbound.conversation_id)
            access.require_allowed(self.store.conversations.get(conversation_id).agent)
        elif self._remove_denied_addressees(item, chat, channel, access):
            return
        if item.stage == "answer" or item.inbound.kind == "message":
            _show_activity(item, chat, channel, Activity())
        match item.stage:
            case "task":
                read_file = partial(self.map_reduce_reader.run_task, item.inbound.file) if item.inbound.file else None
                await self.message_bus.run_delegated_task(item, _build_run_context(item, chat), read_file)
            case "intake":
                if item.inbound.kind == "detached":
                    item = self._assign_detached_conversation(item, chat)
                await self.ingestor.ingest_item(item, chat, channel)
            case "answer":
                await self._run_next_turn(item, chat, channel)

    def _remove_denied_addressees(self, item: InboxItem, chat: Chat, channel: Channel, access: AgentAccess) -> bool:
        """Remove the addressees of `item` that exclude its sender, notify the chat, and return whether there were any.

        If no addressee remains, a group message becomes passive, and any other item is finished without being stored.
        """
        inbound = item.inbound
        # The agents that answer an edit or a passive message are known only after ingestion, so each turn checks too.
        if inbound.kind == "edit" or inbound.policy.is_passive:
            return False
        agents = get_addressed_agents(inbound, chat, channel)
        denied_agents = [agent for agent in agents if access.is_denied(agent)]
        if not denied_agents:
            return False
        allowed_agents = tuple(agent for agent in agents if agent not in denied_agents)
        notice = access.format_denial(denied_agents)
        if inbound.kind in SCHEDULED_KINDS:
            notice = f"A scheduled task was not run. {notice} /schedules lists and cancels tasks."
        store = self.store
        with store.db.begin_transaction():
            store.outbox.add(chat.id, notice, reply_to_source_id=inbound.source_id if chat.is_group else "")
            if allowed_agents:
                store.inbox.update_inbound(item.id, replace(inbound, agents=allowed_agents))
            elif chat.is_group and inbound.kind == "message":
                store.inbox.update_inbound(item.id, replace(inbound, kind="heard", agents=()))
            else:
                fragments, _ = collect_fragments(store, item)
                for fragment in fragments:
                    store.inbox.finish_item(fragment.id)
        return True

    def _assign_detached_conversation(self, item: InboxItem, chat: Chat) -> InboxItem:
        """Store that the scheduled task `item` runs in a conversation of its own, and return the updated item."""
        (agent,) = item.inbound.agents
        origin = f"scheduled:{item.id}"
        with self.store.db.begin_transaction():
            conversation = self.store.conversations.get_or_create_by_origin(chat.id, chat.tenant, agent, origin)
            inbound = replace(item.inbound, conversation_id=conversation.id)
            self.store.inbox.update_inbound(item.id, inbound)
        return replace(item, inbound=inbound)

    async def _run_next_turn(self, item: InboxItem, chat: Chat, channel: Channel) -> None:
        """Run the turn of the item's first pending conversation."""
        conversation_id, *remaining_ids = item.pending_conversation_ids
        # Facts from the backlog are reported in batches, and the user must see them before a turn uses them.
        self.background_scheduler.extraction_service.notify_new_facts(self.store.conversations.get(conversation_id))
        show_activity = partial(_show_activity, item, chat, channel)
        deliver_reply = partial(self._deliver_reply, item, chat, remaining_ids)
        with self.background_scheduler.suspend_conversation(conversation_id), self.search_index.throttle_indexing():
            await self.agent_loop.run_turn(
                conversation_id, _build_run_context(item, chat), show_activity, deliver_reply
            )
            self.store.inbox.set_pending_conversations(item.id, remaining_ids)

    def _deliver_reply(
        self,
        item: InboxItem,
        chat: Chat,
        remaining_conversation_ids: list[int],
        reply: StoredMessage,
        turn_text: str,
        sources: list[RowRef],
    ) -> None:
        """Enqueue `turn_text` in the outbox, inside the transaction that stores `reply`."""
        self.file_editor.notify_edits(item.id)
        self.store.inbox.set_pending_conversations(item.id, remaining_conversation_ids)
        if item.inbound.kind in SCHEDULED_KINDS:
            text = "" if has_no_reply_sentence(reply.text) else strip_no_reply_marker(turn_text)
        else:
            text = get_deliverable_text(turn_text, self.store.messages.iter_branch_reversed(chat.tenant, reply.id))
        if not text:
            return
        if item.inbound.preface:
            self.store.outbox.add(chat.id, item.inbound.preface, sources=sources)
        reply_to_source_id = item.inbound.source_id if chat.is_group else ""
        self.store.outbox.add(
            chat.id, text, is_markdown=True, message_id=reply.id, reply_to_source_id=reply_to_source_id, sources=sources
        )
        relay = InboundMessage("relay", text, reply.created_at, speaker=reply.agent)
        if item.inbound.kind == "detached":
            # A relay skips the agent that is its speaker, but that agent's active conversation needs this reply too.
            note = format_detached_reply_note(agent=reply.agent)
            relay = replace(relay, speaker="Pinyon", context_text=note)
            if not chat.is_group:
                self.store.inbox.add(chat.id, replace(relay, agents=(reply.agent,)), sources=sources)
        if chat.is_group:
            # Telegram does not show a bot the messages of other bots. A relay is passive, so relays cannot loop.
            for group_chat in self.store.chats.list_for_tenant(chat.tenant):
                if group_chat.topic_id == chat.topic_id and group_chat.channel not in self.store.chats.retired_channels:
                    self.store.inbox.add(group_chat.id, relay, sources=sources)


def _show_activity(item: InboxItem, chat: Chat, channel: Channel, activity: Activity) -> None:
    """Show `activity`, except for a scheduled task, which no user waits for and which may end without a reply."""
    if item.inbound.kind not in SCHEDULED_KINDS:
        channel.show_activity(chat, replace(activity, partial_text=filter_partial_text(activity.partial_text)))


def _build_run_context(item: InboxItem, chat: Chat) -> RunContext:
    inbound = item.inbound
    return RunContext(
        chat,
        item.id,
        chain_id=inbound.chain_id or item.id,
        user_id=inbound.user_id,
        priority=Priority.INTERACTIVE if inbound.policy.is_interactive else Priority.SCHEDULED,
        callers=inbound.caller_agents,
        use_short_window=item.crash_count == MAX_CRASH_COUNT - 1,
        is_delegated_task=not inbound.policy.is_sequential,
    )
