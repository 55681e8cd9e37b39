"""Loaders for public chat data sets with labelled questions, and for small talk that should retrieve nothing."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from memory.home import DEFAULT_AGENT
from memory.repositories.chats import OWNER_TENANT
from memory.repositories.messages import MessageRole
from memory.store import Store

LOCOMO_ADVERSARIAL_CATEGORY = 5  # These questions have no answer in the chat.


@dataclass(frozen=True)
class DatasetMessage:
    id: str
    role: MessageRole
    speaker: str
    text: str
    created_at: float


@dataclass(frozen=True)
class Question:
    text: str
    evidence_ids: frozenset[str]


@dataclass(frozen=True)
class Observation:
    """A third-person sentence that a model wrote about one LoCoMo message."""

    text: str
    message_index: int


@dataclass(frozen=True)
class DatasetChat:
    name: str
    messages: list[DatasetMessage]
    questions: list[Question] = field(default_factory=list)
    observations: list[Observation] = field(default_factory=list)

    def save_messages(self, store: Store) -> None:
        """Store the messages as an imported conversation of the owner."""
        conversation = store.conversations.get_or_create_by_origin(0, OWNER_TENANT, DEFAULT_AGENT, "import")
        with store.db.begin_transaction():
            for message in self.messages:
                store.messages.append_message(
                    conversation,
                    message.role,
                    message.text,
                    speaker=message.speaker,
                    created_at=message.created_at,
                    source_id=message.id,
                )


def load_locomo(data_directory: Path) -> list[DatasetChat]:
    """Return the LoCoMo chats with the questions of categories 1 to 4, and without image captions."""
    chats = []
    for sample in json.loads((data_directory / "locomo10.json").read_text()):
        messages = list(_iter_locomo_messages(sample["conversation"]))
        labelled_questions = [
            (qa["question"], re.findall(r"D\d+:\d+", str(qa["evidence"])))
            for qa in sample["qa"]
            if qa["category"] < LOCOMO_ADVERSARIAL_CATEGORY
        ]
        questions = _build_questions(messages, labelled_questions)
        observations = list(_iter_observations(messages, sample["observation"]))
        chats.append(DatasetChat(sample["sample_id"], messages, questions, observations))
    return chats


def _iter_locomo_messages(conversation: dict) -> Iterator[DatasetMessage]:
    for key, turns in conversation.items():
        if re.fullmatch(r"session_\d+", key):
            started_at = _parse_timestamp(conversation[f"{key}_date_time"], "%I:%M %p on %d %B, %Y")
            for index, turn in enumerate(turns):
                yield DatasetMessage(turn["dia_id"], "user", turn["speaker"], turn["text"], started_at + index)


def _iter_observations(messages: list[DatasetMessage], sessions: dict) -> Iterator[Observation]:
    """Yield the observations whose source is exactly one existing message."""
    index_by_id = {message.id: index for index, message in enumerate(messages)}
    for session in sessions.values():
        for speaker_observations in session.values():
            for text, source_id in speaker_observations:
                if isinstance(source_id, str) and source_id in index_by_id:
                    yield Observation(text, index_by_id[source_id])


def load_beam(data_directory: Path) -> list[DatasetChat]:
    return [_load_beam_chat(path) for path in sorted((data_directory / "beam-100k").glob("*.chat.json"))]


def _load_beam_chat(path: Path) -> DatasetChat:
    turns = [turn for batch in json.loads(path.read_text()) for exchange in batch["turns"] for turn in exchange]
    messages = []
    created_at = 0.0
    for turn in turns:
        created_at = _parse_timestamp(turn["time_anchor"], "%B-%d-%Y") if turn.get("time_anchor") else created_at + 60
        text = turn["content"].split("->->")[0].strip()  # BEAM appends an index to user messages, after this marker.
        messages.append(DatasetMessage(str(turn["id"]), turn["role"], "", text, created_at))
    questions_by_category = json.loads(path.with_name(path.name.replace("chat", "questions")).read_text())
    labelled_questions = [
        (question["question"], _flatten_ids(question.get("source_chat_ids")))
        for questions in questions_by_category.values()
        for question in questions
    ]
    return DatasetChat(f"beam-{path.name.split('.')[0]}", messages, _build_questions(messages, labelled_questions))


def _flatten_ids(nested_ids: object) -> list[str]:
    if isinstance(nested_ids, dict):
        nested_ids = list(nested_ids.values())
    if isinstance(nested_ids, list):
        return [message_id for child in nested_ids for message_id in _flatten_ids(child)]
    return [] if nested_ids is None else [str(nested_ids)]


def _parse_timestamp(text: str, date_format: str) -> float:
    return datetime.strptime(text, date_format).replace(tzinfo=UTC).timestamp()


def _build_questions(messages: list[DatasetMessage], labelled_questions: list[tuple[str, list[str]]]) -> list[Question]:
    """Drop evidence ids that are not in `messages`, and then questions that have no evidence left."""
    message_ids = frozenset(message.id for message in messages)
    questions = [Question(text, message_ids.intersection(evidence_ids)) for text, evidence_ids in labelled_questions]
    return [question for question in questions if question.evidence_ids]


def load_small_talk() -> list[str]:
    """Return model-written small talk."""
    return json.loads(Path(__file__).with_name("small_talk.json").read_text())
