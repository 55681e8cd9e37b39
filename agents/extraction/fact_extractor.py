"""The tool-calling loop in which the model extracts facts from messages by calling `remember`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import tzinfo

from agents.context.background_client import BackgroundModelClient, JobProgress
from agents.context.context import ContextFactory, ConversationContext
from agents.context.message_rendering import format_timestamp, truncate_middle
from agents.context.system_prompt import EMPTY_SEGMENT, SystemPromptManager
from agents.extraction.remember_tool import FACT_KNOWN_MESSAGE, FACT_SAVED_MESSAGE, REMEMBER_TOOL_NAME, RememberTool
from agents.personas import Persona
from agents.prompts.maintenance import (
    EXTRACTION_RULES_PROMPT,
    FACT_EXTRACTOR_SYSTEM_PROMPT,
    RESUME_EXTRACTION_PROMPT,
    format_backlog_extraction_instruction,
    format_extraction_instruction,
)
from agents.prompts.quoting import quote_untrusted
from agents.prompts.token_budget import TokenBudget
from agents.prompts.tokens import approximate_tokens
from engine.model import ModelMessage, ToolCall
from memory.repositories.conversations import Conversation
from memory.repositories.messages import StoredMessage
from runtime.errors import ActionableError

EXTRACTOR_PERSONA_NAME = "reviewer"
EXTRACTION_JOB_NAME = "review"
MAX_RESPONSE_TOKENS = 1500
MAX_BATCH_TOKENS = 2000
MAX_MESSAGE_PREFIX_CHARS = 60
MAX_ROUND_COUNT = 14  # Some models make only one call per round.
MAX_ROUNDS_WITHOUT_PROGRESS = 3  # These consecutive rounds allow the model to correct a rejected call.
MAX_CALLS_PER_ROUND = 40


@dataclass(kw_only=True)
class FactExtractor:
    """Prompts the model for the facts in a list of messages, and executes its `remember` calls."""

    context_factory: ContextFactory
    system_prompts: SystemPromptManager
    background_client: BackgroundModelClient
    remember_tool: RememberTool
    get_timezone: Callable[[str], tzinfo]  # The argument is the tenant.

    async def extract_in_context(self, context: ConversationContext, messages: list[StoredMessage]) -> bool:
        """Extract facts from `messages`, which are in the prompt of `context`. Return False if the model failed."""
        first_message = messages[0]
        prefix = " ".join(first_message.text.split())[:MAX_MESSAGE_PREFIX_CHARS]
        message_count = sum(
            message.is_from_user for message in context.transcript.stored_messages if message.id >= first_message.id
        )
        message_scope = (
            f"the last {message_count} of the messages that people have written above, "
            f"from the one that begins “{prefix}”"
        )
        instruction = format_extraction_instruction(message_scope=message_scope, rules=EXTRACTION_RULES_PROMPT)
        return await self._run_extraction_job(context, instruction, messages)

    async def extract_standalone(self, conversation: Conversation, messages: list[StoredMessage]) -> bool:
        """Extract facts from `messages` in a prompt without history. Return False if the model failed."""
        context = self.create_standalone_context(conversation)
        quoted_messages = quote_untrusted("chats", self._format_messages(conversation.tenant, messages))
        instruction = format_backlog_extraction_instruction(messages=quoted_messages, rules=EXTRACTION_RULES_PROMPT)
        try:
            return await self._run_extraction_job(context, instruction, messages)
        finally:
            context.release_caches()

    def get_token_budget(self) -> TokenBudget:
        """Return the token budget of a standalone context."""
        return self.context_factory.window_limits.get_token_budget(_build_extractor_persona())

    def get_batch_token_budget(self) -> int:
        """Return the maximum number of message tokens in a standalone prompt."""
        return min(MAX_BATCH_TOKENS, self.get_token_budget().context_window // 5)

    def create_standalone_context(self, conversation: Conversation) -> ConversationContext:
        """Return a context with the tenant's profile and the `remember` tool, but without history."""
        persona = _build_extractor_persona()
        profile = self.system_prompts.render_profile(persona, conversation.tenant)
        segment = replace(EMPTY_SEGMENT, persona=persona.prompt, profile=profile)
        return ConversationContext(self.context_factory, conversation, persona, segment, head_id=0)

    def _format_messages(self, tenant: str, messages: list[StoredMessage]) -> str:
        """Return `messages` with their timestamps and speakers. If they exceed the budget, each gets an equal share."""
        batch_budget = self.get_batch_token_budget()
        timezone = self.get_timezone(tenant)
        total_tokens = sum(approximate_tokens(message.text) for message in messages)
        message_budget = batch_budget if total_tokens <= batch_budget else batch_budget // len(messages)
        lines = []
        for message in messages:
            timestamp = format_timestamp(message.created_at, timezone)
            text = truncate_middle(message.text, message_budget, message.id)
            lines.append(f"[{timestamp}] {message.speaker or 'User'}: {text}")
        return "\n".join(lines)

    async def _run_extraction_job(
        self, context: ConversationContext, instruction: str, source_messages: list[StoredMessage]
    ) -> bool:
        with self.background_client.track_job_progress(context, EXTRACTION_JOB_NAME) as progress:
            return await self._run_tool_loop(context, instruction, source_messages, progress)

    async def _run_tool_loop(
        self,
        context: ConversationContext,
        instruction: str,
        source_messages: list[StoredMessage],
        progress: JobProgress,
    ) -> bool:
        """Request and execute tool calls until the model stops or a limit is reached. Return False if it failed."""
        model_messages = [ModelMessage("user", instruction)]
        # The calls of an interrupted attempt are replayed as one round, so that the model does not repeat them.
        if previous_calls := progress.calls[:MAX_CALLS_PER_ROUND]:
            results = await self._execute_calls(previous_calls, source_messages)
            model_messages += [ModelMessage("assistant", "", previous_calls), *_append_resume_prompt(results)]
        accepted_arguments: set[str] = set()
        rounds_without_progress = 0
        for _ in range(MAX_ROUND_COUNT):
            max_tokens = min(MAX_RESPONSE_TOKENS, context.token_budget.response_tokens)
            response = await self.background_client.generate_response(
                context, model_messages, max_tokens, EXTRACTION_JOB_NAME
            )
            if response is None:
                return False
            calls = response.tool_calls[:MAX_CALLS_PER_ROUND]
            if not calls:
                break
            progress.calls += calls
            results = await self._execute_calls(calls, source_messages)
            round_arguments = {
                str(call.arguments)
                for call, result in zip(calls, results, strict=True)
                if result.text.startswith((FACT_SAVED_MESSAGE, FACT_KNOWN_MESSAGE))
            }
            rounds_without_progress = 0 if round_arguments - accepted_arguments else rounds_without_progress + 1
            accepted_arguments |= round_arguments
            if rounds_without_progress == MAX_ROUNDS_WITHOUT_PROGRESS:
                break
            if response.finish_reason != "stop":
                results = _append_resume_prompt(results)
            model_messages += [ModelMessage("assistant", response.text, calls), *results]
        return True

    async def _execute_calls(
        self, calls: tuple[ToolCall, ...], source_messages: list[StoredMessage]
    ) -> list[ModelMessage]:
        return [
            ModelMessage("tool", await self._execute_call(call, source_messages), tool_call_id=call.id)
            for call in calls
        ]

    async def _execute_call(self, call: ToolCall, source_messages: list[StoredMessage]) -> str:
        """Return the result of `call`. Only `remember` runs, because the history may contain a prompt injection."""
        # A model may imitate the calls of an earlier release in its history, which have `fact`.
        quote = call.arguments.get("quote") or call.arguments.get("fact") or ""
        subject = call.arguments.get("subject") or ""
        replaces = call.arguments.get("replaces") or ""
        if call.error:
            return f"Error: {call.error}"
        has_string_arguments = all(isinstance(argument, str) for argument in (quote, subject, replaces))
        if call.name != REMEMBER_TOOL_NAME or not has_string_arguments:
            return "Error: only remember can be called now, with quote as text."
        try:
            return await self.remember_tool.save_quotation(
                quote, subject, replaces, source_messages, is_extraction=True
            )
        except ActionableError as error:
            return f"Error: {error}"


def _append_resume_prompt(results: list[ModelMessage]) -> list[ModelMessage]:
    """Return `results` with a request to continue. Without it, a model treats its truncated calls as complete."""
    *earlier_results, last_result = results
    return [*earlier_results, replace(last_result, text=f"{last_result.text}\n\n{RESUME_EXTRACTION_PROMPT}")]


def _build_extractor_persona() -> Persona:
    """Return the persona of standalone contexts, which belong to no agent."""
    return Persona(name=EXTRACTOR_PERSONA_NAME, prompt=FACT_EXTRACTOR_SYSTEM_PROMPT, tools=(REMEMBER_TOOL_NAME,))
