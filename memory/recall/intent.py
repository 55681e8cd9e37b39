"""Classifies the intent of a message with regular expressions, to decide what kind of recall it needs."""

import re

from knowledge.search.sentences import QUESTION_MARK_PATTERN
from memory.recall.dates import Period

# Information content is the total weight of a text's terms, where one rare word weighs 1.
MIN_INFORMATION_CONTENT = 0.5
MIN_REFERENTIAL_INFORMATION_CONTENT = 2  # A text that refers to an earlier message needs this much to stand alone.
MAX_FOLLOW_UP_CHARS = 80
MAX_LOOKUP_CHARS = 120  # A longer sentence supplies more information than it requests.
QUESTION_WORD_PATTERN = re.compile(
    r"^\W*(?:wh(?:at|en|ere|ich|om?|y)|how|tell|w(?:as|ann|o|er|ie|elche\w?)\b(?! i\b)"
    # The lookahead excludes requests to set a reminder.
    r"|remind(?! \w+ (?:to|at|in|on|every|each|next|this|today|tonight|tomorrow|\w+day)\b)"
    r"|что|где|когда|кто|как\w*|сколько|напомни)\b|什么|哪|谁|多少|[呢吗]",
    re.IGNORECASE,
)
CONTINUATION_PATTERN = re.compile(r"^\W*(?:and|but|what about|how about|und|а|и|y|et)\b|呢", re.IGNORECASE)
ANAPHORA_PATTERN = re.compile(
    r"[他她它]|\b(?:its?|that|those|them|they|their|s?he|his|her|him|ones?|sie|er|он[аи]?|его|её|это)\b", re.IGNORECASE
)
RECALL_REQUEST_PATTERN = re.compile(
    r"\b(?:did|had) (?:i|we|you)\b|\bhave (?:i|we)\b|\bwere we\b|\bwas i\b|\b(?:do|can) you (?:remember|recall)"
    r"|\bremind me (?:wh|how|of)|\brecap\b|\b(?:our|previous|earlier|past) (?:conversation|chat|discussion|session)"
    r"|\b(?:haben wir|habe ich|hast du)\b.*\b(?:ge|be|er)\w+(?:t|en)\b|\bпомнишь|\bhablamos|\bdijiste|\bparlé|记得",
    re.IGNORECASE,
)
REPORTED_SPEECH_PATTERN = re.compile(
    r"\b(?:i|we|you)(?:'ve| have)? (?:said|told|talked|discussed|mentioned|asked|wrote|sent|decided|agreed|suggested"
    r"|recommended|gave)|\bhappened|\blast time|\bso far|gesagt|gesprochen|besprochen|geschrieben|erzählt"
    r"|говорил|сказал|обсужда?[аи]л|писал|решили|советовал|\bdij|\bdit\b|说了|说过|说的|聊|讨论",
    re.IGNORECASE,
)
PAST_TENSE_PATTERN = re.compile(r"\b(?:did|was|were|had|been|war|waren|был[аио]?|\w+[аеи]ли?)\b|[了过]", re.IGNORECASE)
SUMMARY_REQUEST_PATTERN = re.compile(
    r"summar|\bsum up|recap|rundown|overview|catch me up"
    r"|zusammen|rückblick|итог|перескаж|résume[rz-]|resumen|总结|回顾",
    re.IGNORECASE,
)
FIRST_PERSON_PATTERN = re.compile(
    r"\b(?:i|my|mine|we|our|us|ich|mein\w*|wir|unser\w*|я|меня|мне|мо[йяеёию]\w*|мы|нас|наш\w*|mis?|m(?:on|a|es))\b|我",
    re.IGNORECASE,
)
ADVICE_REQUEST_PATTERN = re.compile(
    r"\b(?:(?:can|could|would) (?:you|i|we)|how (?:do|should) (?:i|we)|some|best|good|recommend|suggest"
    r"|kannst|könnte\w*|можешь|посоветуй)\b|推荐|建议",
    re.IGNORECASE,
)
STATEMENT_PATTERN = re.compile(r"^\W*(?:(?:i|we|my|our|s?he|they|it|the|ich|wir|mein\w*|я|мы|он[аи]?|мо[йяи]|у)\b|我)")
INDIRECT_REQUEST_PATTERN = re.compile(
    r"\b(?:want|need|like|wonder\w*|forg[eo]t\w*|remember|möchte|хочу|забыл\w?)\b|想|忘"
)
# This matches the remainder of a request such as "a report of last week" after the date expression is removed.
TRAILING_PREPOSITION_PATTERN = re.compile(r"\b(?:about|of|for|through)\W*$")


def is_question(text: str) -> bool:
    return bool(QUESTION_MARK_PATTERN.search(text) or QUESTION_WORD_PATTERN.search(text))


def is_follow_up(text: str, information_content: float) -> bool:
    """Return whether `text` is a short question with too little information to be searched without its context."""
    if len(text) > MAX_FOLLOW_UP_CHARS or not (is_question(text) or CONTINUATION_PATTERN.search(text)):
        return False
    if CONTINUATION_PATTERN.search(text) or ANAPHORA_PATTERN.search(text):
        return information_content < MIN_REFERENTIAL_INFORMATION_CONTENT
    return information_content < MIN_INFORMATION_CONTENT


def is_lookup(text: str) -> bool:
    """Return whether `text` is a short question about a fact, as opposed to a request for work or advice."""
    return len(text) <= MAX_LOOKUP_CHARS and is_question(text) and not ADVICE_REQUEST_PATTERN.search(text)


def is_factual_query(text: str) -> bool:
    """Return whether `text` is a lookup, or a first-person question or summary request of up to twice that length."""
    if is_lookup(text):
        return True
    if len(text) > 2 * MAX_LOOKUP_CHARS or not FIRST_PERSON_PATTERN.search(text):
        return False
    is_factual_question = QUESTION_WORD_PATTERN.search(text) and not ADVICE_REQUEST_PATTERN.search(text)
    return bool(is_factual_question or SUMMARY_REQUEST_PATTERN.search(text))


def is_first_person_lookup(text: str) -> bool:
    """Return whether `text` is a lookup about the user, such as "Which herb do I hate?".

    Only recall can answer such a question, however low its similarity to the answer is.
    """
    return is_lookup(text) and bool(FIRST_PERSON_PATTERN.search(text))


def is_past_tense_lookup(text: str) -> bool:
    """Return whether `text` is a first-person lookup in the past tense, such as "What was the fix for my boiler?".

    The answer to such a question may be in an assistant message as well as in a user message.
    """
    return is_first_person_lookup(text) and bool(PAST_TENSE_PATTERN.search(text))


def is_history_query(sentence: str) -> bool:
    """Return whether `sentence` explicitly asks about earlier conversations."""
    if RECALL_REQUEST_PATTERN.search(sentence):
        return True
    return bool(REPORTED_SPEECH_PATTERN.search(sentence)) and is_question(sentence)


def is_personal(sentence: str) -> bool:
    """Return whether `sentence` concerns the user or the chat history, unlike "What was the weather in Paris?"."""
    return bool(
        FIRST_PERSON_PATTERN.search(sentence) or SUMMARY_REQUEST_PATTERN.search(sentence) or is_history_query(sentence)
    )


def is_period_query(period: Period) -> bool:
    """Return whether the sentence that mentions `period` asks about it.

    The phrasings are too many to enumerate, so a short sentence about a past period counts unless it is a statement.
    """
    text = period.remaining_text
    if is_history_query(text) or SUMMARY_REQUEST_PATTERN.search(text):
        return True
    starts_as_statement = STATEMENT_PATTERN.search(text)
    text_after_comma = text.partition(",")[2]
    if starts_as_statement and ADVICE_REQUEST_PATTERN.search(text_after_comma):
        return False  # In "I was ill yesterday, can you …", the period is only context for a request.
    if is_question(text) and PAST_TENSE_PATTERN.search(text):
        return True
    is_statement = starts_as_statement and not (
        is_question(text) or INDIRECT_REQUEST_PATTERN.search(text) or TRAILING_PREPOSITION_PATTERN.search(text)
    )
    return period.is_past and len(text) <= MAX_LOOKUP_CHARS and not is_statement
