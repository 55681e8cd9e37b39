"""Detection of names in a group message, and of whether a name is addressed or only mentioned."""

import re
from collections.abc import Sequence

GREETING_PATTERN = (
    r"hi|hey|hello|yo|ok|okay|so|and|but|also|oh|well|yes|no|dear|please|sorry|thanks|thank you|cheers|morning"
    r"|good (?:morning|afternoon|evening|night)|hola|oye|gracias|salut|bonjour|merci|hallo|danke|ciao|привет|спасибо"
    r"|你好|请问|谢谢|嗨"
)
ONLY_GREETINGS_PATTERN = re.compile(rf"\W*(?:(?:{GREETING_PATTERN})\W*)*", re.IGNORECASE)
DELIMITER_BEFORE_PATTERN = re.compile(rf"(?:[,，—–]|\b(?:{GREETING_PATTERN}))\s*$", re.IGNORECASE)
DELIMITER_AFTER_PATTERN = re.compile(r"\s*(?:[^\w\s'’]|$|please\b)", re.IGNORECASE)
# After a sentence-initial name, these words show that it is the subject: "Coder said so", "Assistant manager wanted".
THIRD_PERSON_PATTERN = re.compile(
    r"['’]s\b|\s*(?:说|的)|\s+(?:is|was|has|had|will|would|did|does|can't|cannot|said|told|wrote|gave|got|made|thought"
    r"|manager|director|professor|teacher|coach|(?!(?:this|yes|thanks|pls|lets|whats|need|feed)\b)\w+(?:ed|[^\Ws]s))\b",
    re.IGNORECASE,
)
INVERTED_QUESTION_PATTERN = re.compile(
    r"\s+(?:is|was|has|will|would|did|does) (?:you|i|we|it|this|that|there|the|my|our)\b", re.IGNORECASE
)
# It matches the text after the name in "assistant is Paris big?" and "assistant thoughts?".
QUESTION_PATTERN = re.compile(r"\s+(?:(?:is|was|has|will|would|did|does) .*|\w+)\?\s*$", re.IGNORECASE)
# It matches the text after the name in "Assistant at the shop said no" and "Assistant never came".
NARRATIVE_PATTERN = re.compile(
    r"\s+(?:(?:at|in|from|of|friend)(?: \w+){1,4} (?:said|says|told|was)|never|came|went|took|left)\b", re.IGNORECASE
)
DETERMINER_PATTERN = re.compile(r"\b(?:the|an?|my|y?our|his|her|their|any|some|new)\s+(?:\w+\s+)?$", re.IGNORECASE)
SENTENCE_BOUNDARY_PATTERN = re.compile(r"(?<=[.!?])\s+|(?<=[。！？\n])")
MENTION_CONTEXT_CHARS = 200  # This many characters on each side of a name are used to classify it.


def find_mentioned_names(text: str, names: Sequence[str]) -> list[str]:
    return [name for name in names if re.search(_build_name_pattern(name), text)]


def find_addressed_names(text: str, names: Sequence[str]) -> list[str]:
    """Return the `names` that `text` addresses. "Coder, why?" addresses Coder, but "the coder said so" does not."""
    mentioned_names = find_mentioned_names(text, names)
    if not mentioned_names:
        return []
    name_pattern = f"(?:{'|'.join(map(_build_name_pattern, mentioned_names))})"
    name_list_pattern = re.compile(rf"@?{name_pattern}(?:\s*(?:,|&|and|or|, and)\s*@?{name_pattern})*")
    addressed_names = []
    for sentence in SENTENCE_BOUNDARY_PATTERN.split(text):
        for match in name_list_pattern.finditer(sentence):
            text_before = sentence[: match.start()][-MENTION_CONTEXT_CHARS:]
            text_after = sentence[match.end() :][:MENTION_CONTEXT_CHARS]
            if "@" in match[0] or _is_direct_address(text_before, text_after):
                addressed_names += find_mentioned_names(match[0], mentioned_names)
    return list(dict.fromkeys(addressed_names))


def strip_addressee(text: str, name: str) -> str:
    """Remove any bot @username from `text`, and also `name` if the text addresses it."""
    patterns = [r"(?<![\w/])@\w+bot\b"]
    if find_addressed_names(text, [name]):
        patterns.append(rf"@?{_build_name_pattern(name)}")
    return re.sub(rf"(?:{'|'.join(patterns)})[,:，]? *", "", text, flags=re.IGNORECASE).strip()


def _is_direct_address(text_before: str, text_after: str) -> bool:
    """Return whether a name between these two parts of a sentence is used to address its bearer."""
    if ONLY_GREETINGS_PATTERN.fullmatch(text_before):
        if INVERTED_QUESTION_PATTERN.match(text_after) or QUESTION_PATTERN.match(text_after):
            return True
        return not (THIRD_PERSON_PATTERN.match(text_after) or NARRATIVE_PATTERN.match(text_after))
    if DELIMITER_BEFORE_PATTERN.search(text_before):
        return bool(DELIMITER_AFTER_PATTERN.match(text_after))
    # The name can end a second-person question, as in "what do you think coder?".
    return (
        text_after.strip() == "?"
        and bool(re.search(r"\byou\b", text_before, re.IGNORECASE))
        and not DETERMINER_PATTERN.search(text_before)
    )


def _build_name_pattern(name: str) -> str:
    """Return a pattern that matches `name` as a whole word, except inside an email address, host name or path.

    An ASCII name uses ASCII word boundaries, because Chinese text has no spaces around a Latin name.
    """
    flags = "ia" if name.isascii() else "i"
    return rf"(?{flags}:(?<![\w/-])(?<!\w[.@]){re.escape(name)}(?![\w/-]|[.@]\w))"
