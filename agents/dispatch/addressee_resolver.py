"""Inference of whether a group message that names no agent is intended for one."""

import re
from itertools import islice

from agents.context.mentions import find_addressed_names
from agents.personas import PersonaRegistry
from memory.repositories.conversations import Conversation
from memory.repositories.inbox import InboundMessage
from memory.repositories.messages import StoredMessage, get_last_questions
from memory.store import Store

MAX_LOOKBACK_MESSAGES = 50
REPLY_TIMEOUT_SECONDS = 600  # An agent's question stays open for this long.
MENTION_PATTERN = re.compile(r"(?<![\w/])@\w")
QUESTION_PATTERN = re.compile(r"(?:\?(?!\w)|[？؟]).{0,80}$")
LIST_ITEM_PATTERN = re.compile(r"\s*(?:[-*•]|\d+[.)]) ")
YES_OR_NO_PATTERN = re.compile(
    r"\W*(?:(?:yes|yeah|yep|yup|sure|ok|okay|please|go ahead|do it|no|nope|not now"
    r"|sí|oui|non|ja|nein|да|нет)\b|好|是|要|不)",
    re.IGNORECASE,
)


def is_addressed_to_other(
    store: Store, personas: PersonaRegistry, inbound: InboundMessage, conversation: Conversation
) -> bool:
    """Return whether `inbound` is a reply, or addresses a user or an agent other than that of `conversation`."""
    if inbound.reply_to_source_id:
        return True
    if inbound.is_third_party:  # The names in a forwarded text do not say whom its sender addresses.
        return False
    speakers = {message.speaker for message in _list_recent_messages(store, conversation)} - {inbound.speaker}
    first_names = (first_name for speaker in speakers for first_name in speaker.split()[:1])
    other_names = {*personas.list_names(), *first_names} - {conversation.agent}
    return bool(MENTION_PATTERN.search(inbound.text) or find_addressed_names(inbound.text, sorted(other_names)))


def is_reply_to_agent_question(
    store: Store, personas: PersonaRegistry, inbound: InboundMessage, received_at: float, conversation: Conversation
) -> bool:
    """Return whether `inbound` directly follows a question of the conversation's agent and answers it.

    It does if it comes from the user who was asked, or if it is any user's yes or no.
    """
    recent_messages = _list_recent_messages(store, conversation)
    agent_reply = next((message for message in recent_messages if message.is_answer), None)
    if agent_reply is None or received_at < agent_reply.created_at:
        return False
    if inbound.sent_at - agent_reply.created_at > REPLY_TIMEOUT_SECONDS:
        return False
    # A message that was sent during the turn is stored after the reply. Telegram's timestamps are whole seconds.
    has_intervening_message = any(
        message.created_at > agent_reply.created_at - 1
        for message in recent_messages
        if message.id > agent_reply.id and message.role == "user" and not message.is_reminder
    )
    if has_intervening_message or is_addressed_to_other(store, personas, inbound, conversation):
        return False
    user_questions = get_last_questions(message for message in recent_messages if message.id < agent_reply.id)
    is_same_speaker = any(question.speaker == inbound.speaker for question in user_questions)
    is_yes_or_no = not inbound.is_third_party and bool(YES_OR_NO_PATTERN.match(inbound.text))
    return (is_same_speaker or is_yes_or_no) and _ends_with_question(agent_reply.text)


def _list_recent_messages(store: Store, conversation: Conversation) -> list[StoredMessage]:
    """Return the last messages of `conversation`, newest first."""
    branch = store.messages.iter_branch_reversed(conversation.tenant, conversation.head_id)
    return list(islice(branch, MAX_LOOKBACK_MESSAGES))


def _ends_with_question(text: str) -> bool:
    """Return whether `text` ends with a question, optionally followed by a short remark or a list of choices."""
    for line in reversed(text.splitlines()):
        if QUESTION_PATTERN.search(line):
            return True
        if line.strip() and not LIST_ITEM_PATTERN.match(line):
            break
    return False
