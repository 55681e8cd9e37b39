"""Generation of a conversation's title and working summary."""

from dataclasses import dataclass

from agents.context.background_client import BackgroundModelClient
from agents.context.compaction import get_summary_budget
from agents.context.context import ConversationContext
from agents.context.summary import compose_summary
from agents.prompts.maintenance import (
    CLOSED_TASKS_PROMPT,
    format_summary_instruction,
    format_thread_summary_instruction,
)
from engine.model import ModelMessage
from memory.summaries import SummaryService
from memory.summary_text import OPEN_TASKS_HEADING, is_well_formed, split_closed_tasks, split_title

SUMMARY_JOB_NAME = "summary"  # Both requests use this name, so that a compaction resumes an interrupted update.
MIN_SUMMARY_WORDS = 50
MAX_MESSAGE_PREFIX_CHARS = 60


@dataclass(kw_only=True)
class Summarizer:
    """Requests summaries from the model, for compactions and for the stored working summary."""

    background_client: BackgroundModelClient
    summaries: SummaryService

    async def summarize_for_compaction(self, context: ConversationContext) -> str:
        """Return the model's summary even if it is malformed, because the messages are about to leave the context."""
        max_tokens = _get_max_response_tokens(context)
        instruction = _build_instruction(context, max_tokens)
        response_text = await self.background_client.generate_text(context, instruction, max_tokens, SUMMARY_JOB_NAME)
        title, generated_summary = self._process_response(context, response_text)
        self.summaries.suggest_title(context.conversation, title)
        return generated_summary

    async def update_summary(self, context: ConversationContext) -> bool:
        """Replace the stored summary if the model's is well formed. Return False if the model did not respond.

        The system prompt of the conversation does not change.
        """
        max_tokens = _get_max_response_tokens(context)
        message = ModelMessage("user", _build_instruction(context, max_tokens))
        response = await self.background_client.generate_response(context, [message], max_tokens, SUMMARY_JOB_NAME)
        response_text = response.text if response and response.finish_reason != "loop" else ""
        title, generated_summary = self._process_response(context, response_text)
        if is_well_formed(generated_summary):
            summary = compose_summary(
                context.segment.summary,
                generated_summary,
                (),
                get_summary_budget(context),
                context.estimator.estimate_text_tokens,
            )
            self.summaries.write_summary(context.conversation, summary, context.transcript.head_id)
            self.summaries.suggest_title(context.conversation, title)
        return response is not None

    def _process_response(self, context: ConversationContext, response_text: str) -> tuple[str, str]:
        """Close the tasks that `response_text` lists as closed, and return its title and its summary."""
        titled_summary, closed_tasks = split_closed_tasks(response_text)
        self.summaries.close_tasks(context.conversation, closed_tasks)
        return split_title(titled_summary)


def _get_max_response_tokens(context: ConversationContext) -> int:
    """Return three quarters of the summary budget. The remainder is reserved for a list of identifiers."""
    return get_summary_budget(context) * 3 // 4


def _build_instruction(context: ConversationContext, max_tokens: int) -> str:
    conversation = context.conversation
    transcript = context.transcript
    max_words = max(max_tokens // 100 * 50, MIN_SUMMARY_WORDS)  # A word is assumed to take two tokens.
    parts = [format_summary_instruction(max_words=max_words)]
    if conversation.main_conversation_id:
        thread_messages = transcript.stored_messages[transcript.find_index_after(conversation.branch_message_id) :]
        first_question = next((message.text for message in thread_messages if message.is_question), "")
        if first_question:
            prefix = " ".join(first_question.split())[:MAX_MESSAGE_PREFIX_CHARS]
            parts.append(format_thread_summary_instruction(first_message_prefix=prefix))
    has_listed_schedules = any(
        call.name == "list_schedules" for message in transcript.stored_messages for call in message.metadata.tool_calls
    )
    if has_listed_schedules or OPEN_TASKS_HEADING in transcript.announced_sections["recent"]:
        parts.append(CLOSED_TASKS_PROMPT)
    return "\n\n".join(parts)
