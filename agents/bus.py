"""Delegation between agents. The target agent runs in a subagent conversation within the caller's tenant."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace

from agents.context.context import ContextFactory
from agents.delegation_limits import DelegationLimits
from agents.loop import AgentLoop
from agents.personas import PersonaRegistry
from agents.prompts.quoting import quote_untrusted
from agents.prompts.turns import SUBAGENT_QUESTION_PROMPT, format_handoff_result_header
from agents.tool import RunContext, ToolContext, ToolEffect, ToolSpec
from engine.model import ModelError
from memory.repositories.conversations import DELEGATION_ORIGIN_PREFIX, Conversation
from memory.repositories.inbox import InboundMessage, InboxItem
from memory.repositories.message_metadata import MessageMetadata
from memory.repositories.provenance import build_message_refs
from memory.repositories.users import UserRepository
from memory.store import Store
from runtime.errors import ActionableError, ToolError

# It performs a task in its subagent conversation in place of a turn, and returns the result text.
type TaskHandler = Callable[[Conversation, RunContext], Awaitable[str]]

MAX_TASK_PREVIEW_CHARS = 300


@dataclass(kw_only=True)
class MessageBus:
    """Provides the tools with which an agent asks another agent a question or delegates a task to it."""

    store: Store
    users: UserRepository
    personas: PersonaRegistry
    context_factory: ContextFactory
    agent_loop: AgentLoop
    delegation_limits: DelegationLimits

    # Both tools resume from the store, so calling them again after a crash repeats no work.
    @ToolSpec(name="ask_agent", effect=ToolEffect.WRITE, idempotent=True, priority=20)
    async def ask_agent(self, tool_context: ToolContext, agent: str, question: str) -> str:
        """Ask another agent, also for what it remembers, and wait for the answer. It cannot see this chat."""
        caller = tool_context.conversation.agent
        conversation = self._open_subagent_conversation(tool_context, agent, question, f"{caller} is asking {agent}…")
        run_context = replace(tool_context.run_context, callers=(*tool_context.run_context.callers, caller))
        return quote_untrusted(agent, await self._run_subagent_turn(conversation, run_context))

    @ToolSpec(name="hand_off", effect=ToolEffect.WRITE, idempotent=True, priority=10)
    async def hand_off(self, tool_context: ToolContext, agent: str, task: str) -> str:
        """Give another agent a long task, with all it needs to know. Its result comes back later."""
        run_context = tool_context.run_context
        caller = tool_context.conversation.agent
        if run_context.callers:
            raise ToolError("You were asked by another agent, so you cannot hand off: use ask_agent, or answer.")

        def enqueue_task(conversation: Conversation) -> None:
            inbound = InboundMessage(
                "task",
                "",
                self.store.clock(),
                user_id=run_context.user_id,
                conversation_id=conversation.id,
                chain_id=run_context.chain_id,
                caller_agents=(caller,),
            )
            self.store.inbox.add(run_context.chat.id, inbound, sources=build_message_refs([tool_context.message_id]))

        notice = f"{caller} has handed a task to {agent}."
        self._open_subagent_conversation(tool_context, agent, task, notice, on_start=enqueue_task)
        return "Handed off. Tell the user that the result will follow."

    async def run_delegated_task(
        self, item: InboxItem, run_context: RunContext, handler: TaskHandler | None = None
    ) -> None:
        """Run a delegated task, and enqueue its result as a turn of the agent that delegated it."""
        conversation = self.store.conversations.get(item.inbound.conversation_id)
        handler = handler or self._run_subagent_turn
        try:
            result_text = await handler(conversation, run_context)
        except (ActionableError, ModelError) as error:
            result_text = f"It failed: {error}"
        with self.store.db.begin_transaction():
            self.store.inbox.finish_item(item.id)
            if messages := list(self.store.messages.iter_for_conversation(conversation)):
                inbound = replace(
                    item.inbound,
                    kind="result",
                    text=quote_untrusted(conversation.agent, result_text),
                    context_text=format_handoff_result_header(task=messages[0].text[:MAX_TASK_PREVIEW_CHARS]),
                    speaker=conversation.agent,
                    agents=run_context.callers,
                    caller_agents=(),
                    sent_at=self.store.clock(),
                )
                sources = build_message_refs(message.id for message in messages if message.role != "tool")
                self.store.inbox.add(item.chat_id, inbound, sources=sources)

    def _open_subagent_conversation(
        self,
        tool_context: ToolContext,
        agent: str,
        text: str,
        notice: str,
        on_start: Callable[[Conversation], None] = lambda _: None,
    ) -> Conversation:
        """Return the subagent conversation of this tool call.

        If it is still empty, store `text` as its first message, send `notice` to the chat and call `on_start`, all in
        one transaction. Raise ToolError if the user may not use `agent`, or if it is already in the delegation chain.
        """
        run_context = tool_context.run_context
        caller_conversation = tool_context.conversation
        persona = self.personas.get(agent)
        agent = persona.name
        is_owner = self.users.is_owner(run_context.chat, run_context.user_id)
        if not persona.allows_user(run_context.user_id, is_owner=is_owner):
            raise ToolError(f"The owner has not allowed this user to use {agent}: answer with what you have.")
        if agent in (*run_context.callers, caller_conversation.agent):
            raise ToolError(f"{agent} is already working on this, and is waiting for you: answer with what you have.")
        origin = f"{DELEGATION_ORIGIN_PREFIX}{tool_context.message_id}:{tool_context.call_index}"
        with self.store.db.begin_transaction():
            conversation = self.store.conversations.get_or_create_by_origin(
                run_context.chat.id, caller_conversation.tenant, agent, origin
            )
            if not conversation.head_id:
                self.delegation_limits.record_hop(run_context)
                self.store.messages.append_message(
                    conversation,
                    "user",
                    text,
                    sources=build_message_refs([tool_context.message_id]),
                    speaker=caller_conversation.agent,
                    context_text=SUBAGENT_QUESTION_PROMPT,
                    metadata=MessageMetadata(is_speaker_shown=True, is_generated=True),
                    is_searchable=False,
                )
                self.store.outbox.add(run_context.chat.id, notice)
                on_start(conversation)
        return conversation

    async def _run_subagent_turn(self, conversation: Conversation, run_context: RunContext) -> str:
        """Run the turn without output to the chat, and return the text of all its rounds."""
        await self.agent_loop.run_turn(
            conversation.id, run_context, on_activity=lambda _: None, on_answer=lambda *_: None
        )
        context = self.context_factory.create_context(conversation.id)
        context.release_caches()
        return "\n\n".join(message.text for message in context.transcript.list_turn_responses() if message.text)
