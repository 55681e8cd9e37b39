"""Stored keys are SQL columns, JSON keys and wire formats. Renaming a field must not change them."""

import json
import random
from collections.abc import Mapping, Sequence
from dataclasses import fields, is_dataclass
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

import pytest

from agents.channel import Activity
from agents.dispatch.branches import RestoreResult
from agents.personas import Persona
from bot.control.locks import RANK_NAMES, Rank
from bot.daemon.restarts import LastRun
from engine.model import SamplingParams, ToolSchema
from engine.selftest import CheckResult
from knowledge.documents.filesystem import FileIssue
from knowledge.documents.ingest import IngestReport, StagedFile
from knowledge.documents.repository import Document
from memory.erasure.plan import ErasurePlan, ErasureProposal, ErasureTarget
from memory.importers.records import ImportedMessage, ImportedSkill
from memory.repositories.calls import PendingToolCall
from memory.repositories.chains import ChainUsage
from memory.repositories.chats import Chat
from memory.repositories.checkpoints import Checkpoint
from memory.repositories.conversations import ContextSegment, Conversation, ConversationUpdate
from memory.repositories.edits import EditRecord
from memory.repositories.facts import Fact
from memory.repositories.inbox import Attachment, InboundMessage
from memory.repositories.message_metadata import MessageMetadata, StoredToolCall
from memory.repositories.messages import OptionalMessageFields, StoredMessage
from memory.repositories.outbox import OutboundMessage
from memory.repositories.schedules import Schedule
from memory.repositories.summaries import ConversationOverview, Summary
from memory.wiki import WikiNote
from runtime.serialization import deserialize_record, get_stored_keys, serialize_record

EXPECTED_KEYS = {
    RestoreResult: "request checkpoint conversation same_window rewound replaced left",
    Activity: "draft status",
    LastRun: "unfinished quick_crashes cause",
    ToolSchema: "name description parameters",
    CheckResult: "name ok detail",
    Document: "folder name key stamp digest parts passages problem source source_digest scan",
    FileIssue: "name cause",
    IngestReport: "added updated unchanged passages problems gaps",
    StagedFile: "source name staged",
    ErasurePlan: (
        "audience everything rows repetitions quotations citations checkpoints files wiki_lines former_notes "
        "summary_sentences"
    ),
    ErasureProposal: "id targets made",
    ErasureTarget: "audience message conversation words newest",
    ImportedMessage: (
        "program kind chat title source_id created edited role text speaker context author own attachment about_owner"
    ),
    ImportedSkill: "name files",
    PendingToolCall: "id message position chat person state created",
    ChainUsage: "hops tokens seconds",
    Chat: "id door address topic audience agent",
    Checkpoint: "id audience conversation head window thinking label created memo automatic",
    ConversationUpdate: (
        "chat active head window next_window thinking warned compaction_asked crashes summary_digest main branch"
    ),
    Conversation: (
        "id audience agent chat active head window next_window thinking warned compaction_asked crashes "
        "summary_digest main branch origin imported"
    ),
    ContextSegment: "id conversation after covers persona standing summary compactions strategy profile recent",
    MessageMetadata: (
        "overheard continues generated secondhand is_sender_unauthorized caption_length relay named joined "
        "quote_length files long_files images photos_withheld unfetched received_documents chat timezone "
        "window calls sources has_file_chunks call_id outside copies_summary describes shows_file part value"
    ),
    StoredToolCall: "id name arguments error",
    EditRecord: "id audience agent chat item name change fingerprint replaced note notice",
    Fact: "id audience line message quote state successor notice",
    Attachment: "kind file_id name size",
    InboundMessage: (
        "kind text sent_at speaker person by_owner source_id reply_to context secondhand album attachments "
        "replied_attachments agents conversation file chain callers preface"
    ),
    StoredMessage: (
        "id parent conversation audience agent role text created speaker source_id context corrects details "
        "searchable abandoned"
    ),
    OptionalMessageFields: "created speaker source_id context corrects details searchable",
    OutboundMessage: "id chat text markdown buttons filename reply_to message pieces_sent silent file",
    Schedule: "id audience chat agent person message position text task repeat due planned queued",
    ConversationOverview: "id agent is_thread title named summary opening last_used",
    Summary: "conversation title named text written covers memo due",
    WikiNote: "id audience agent page line message is_duplicate",
    SamplingParams: "temperature top_p top_k presence_penalty",
}


def generate_value(annotation, rng):
    """Return a random value of the type `annotation`."""
    origin = get_origin(annotation)
    type_arguments = get_args(annotation)
    if is_dataclass(annotation):
        annotations = get_type_hints(annotation)
        return annotation(**{field.name: generate_value(annotations[field.name], rng) for field in fields(annotation)})
    if origin is Literal:
        return rng.choice(type_arguments)
    if origin in (Union, UnionType):
        return generate_value(rng.choice(type_arguments), rng)
    if origin is Sequence:
        return [generate_value(str, rng) for _ in range(rng.randrange(3))]
    if origin in (tuple, list):
        return origin(generate_value(type_arguments[0], rng) for _ in range(rng.randrange(3)))
    if origin in (dict, Mapping):
        key_type, value_type = type_arguments
        return {generate_value(key_type, rng): generate_value(value_type, rng) for _ in range(rng.randrange(3))}
    text = "".join(rng.choices('a1 é語"\n', k=rng.randrange(5)))
    scalars = {
        str: text,
        Path: text,  # A Path field is never written as JSON, and passes through unconverted.
        Any: [text, {"nested": rng.random()}],
        int: rng.randrange(-5, 1000),
        float: rng.random(),
        bool: rng.random() < 0.5,
        NoneType: None,
    }
    return scalars[annotation]


@pytest.mark.parametrize("record_type", EXPECTED_KEYS)
def test_stored_keys_match_released_keys(record_type):
    assert list(get_stored_keys(record_type).values()) == EXPECTED_KEYS[record_type].split()


@pytest.mark.parametrize("record_type", list(filter(is_dataclass, EXPECTED_KEYS)))
def test_record_round_trips_through_json(record_type):
    for seed in range(50):
        record = generate_value(record_type, random.Random(seed))
        mapping = json.loads(json.dumps(serialize_record(record)))
        assert list(mapping) == EXPECTED_KEYS[record_type].split()
        assert deserialize_record(record_type, mapping) == record, f"seed {seed}"


def test_persona_aliases_match_documented_keys():
    aliases = " ".join(field.validation_alias for field in Persona.model_fields.values())
    assert aliases == "name prompt description tools trusted sampling thinking profile window users"


def test_lock_file_names_match_released_names():
    assert [RANK_NAMES[rank] for rank in Rank] == ["command", "chat", "daemon"]
