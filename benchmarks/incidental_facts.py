"""Inputs for the recall benchmark: facts inserted into real messages, queries for them, and unrelated requests."""

import json
import random
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks.chat_datasets import DatasetChat, DatasetMessage

SENTENCE_BOUNDARY_PATTERN = re.compile(r"(?<=[.!?] )|(?<=[。！？])")
CLAUSE_BOUNDARY_PATTERN = re.compile("(?<=, )")
NON_CJK_WORD_PATTERN = re.compile(r"[^\W\d\u3040-\u9fff]{4,}")
KEYBOARD_LETTERS = "qwertyuiopasdfghjklzxcvbnm"
MAX_REQUEST_CHARS = 600
XQUAD_MESSAGE_ARTICLE_COUNT = 12


@dataclass(frozen=True)
class IncidentalFact:
    """A model-written fact. It counts as recalled if the prompt contains `answer`."""

    statement: str
    answer: str
    direct_question: str
    paraphrased_question: str


def load_facts(language: str = "en") -> list[IncidentalFact]:
    rows_by_language = json.loads(Path(__file__).with_name("incidental_facts.json").read_text())
    return [IncidentalFact(*row) for row in rows_by_language[language]]


def insert_facts(chat: DatasetChat, facts: Sequence[IncidentalFact]) -> DatasetChat:
    """Return a copy of `chat` with each fact inside a different user message."""
    rng = random.Random(chat.name)
    messages = list(chat.messages)
    candidate_indexes = [
        index
        for index, message in enumerate(messages)
        if message.role == "user" and _find_insertion_offsets(message.text)
    ]
    for fact, index in zip(facts, rng.sample(candidate_indexes, len(facts)), strict=True):
        text = messages[index].text
        offset = rng.choice(_find_insertion_offsets(text))
        messages[index] = replace(messages[index], text=f"{text[:offset]}{fact.statement} {text[offset:]}")
    return replace(chat, messages=messages)


def _find_insertion_offsets(text: str) -> list[int]:
    """Return the offsets between sentences, or between clauses if `text` is a single sentence."""
    sentence_offsets = [match.start() for match in SENTENCE_BOUNDARY_PATTERN.finditer(text[:-1])]
    return sentence_offsets or [match.start() for match in CLAUSE_BOUNDARY_PATTERN.finditer(text[:-1])]


def build_queries(fact: IncidentalFact, requests: Sequence[str]) -> dict[str, str]:
    """Return four queries for `fact`, by label. The longer message joins a question and one of `requests`."""
    rng = random.Random(fact.statement)
    request = rng.choice([request for request in requests if len(request) < MAX_REQUEST_CHARS])
    message_parts = [request, rng.choice([fact.direct_question, fact.paraphrased_question])]
    rng.shuffle(message_parts)
    return {
        "direct": fact.direct_question,
        "paraphrased": fact.paraphrased_question,
        "with typos": add_typos(fact.direct_question, rng),
        "inside a longer message": " ".join(message_parts),
    }


def add_typos(text: str, rng: random.Random) -> str:
    """Delete, duplicate, transpose or substitute one letter in each of the two longest words of `text`."""
    for word in sorted(NON_CJK_WORD_PATTERN.findall(text), key=len)[-2:]:
        index = rng.randrange(1, len(word) - 1)
        letter = word[index]
        next_letter = word[index + 1]
        if letter in KEYBOARD_LETTERS:
            substitute = KEYBOARD_LETTERS[KEYBOARD_LETTERS.index(letter) - 1]
        else:
            substitute = word[0].lower()
        edits = [next_letter, letter * 2 + next_letter, next_letter + letter, substitute + next_letter]
        text = text.replace(word, word[:index] + rng.choice(edits) + word[index + 2 :], 1)
    return text


def load_prefeval_requests(data_directory: Path) -> list[list[str]]:
    """Return one list of requests per PrefEval topic."""
    paths = sorted(data_directory.glob("prefeval/*.json"))
    return [[sample["question"] for sample in json.loads(path.read_text())] for path in paths]


def list_user_texts(chats: Sequence[DatasetChat]) -> list[str]:
    return [message.text for chat in chats for message in chat.messages if message.role == "user"]


def load_xquad_chat(data_directory: Path, language: str) -> tuple[DatasetChat, list[str]]:
    """Return a chat of XQuAD paragraphs, and the other articles' questions as unrelated requests.

    XQuAD substitutes for a chat in `language`, because the chat data sets are all in English.
    """
    articles = json.loads((data_directory / "xquad" / f"xquad.{language}.json").read_text())["data"]
    texts = [
        paragraph["context"]
        for article in articles[:XQUAD_MESSAGE_ARTICLE_COUNT]
        for paragraph in article["paragraphs"]
    ]
    messages = [DatasetMessage(str(index), "user", "", text, 1.7e9 + 3600 * index) for index, text in enumerate(texts)]
    requests = [
        qa["question"]
        for article in articles[XQUAD_MESSAGE_ARTICLE_COUNT:]
        for paragraph in article["paragraphs"]
        for qa in paragraph["qas"]
    ]
    return DatasetChat(f"xquad-{language}", messages), requests


def truncate_chat(chat: DatasetChat, message_count: int) -> DatasetChat:
    return DatasetChat(f"{chat.name}-{message_count}", chat.messages[:message_count])
