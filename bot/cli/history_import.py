"""The client side of `pinyon import`. It reads the source itself, because macOS denies a service Downloads."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo

from bot.control.protocol import ProgressCallback
from memory.importers.records import ImportedAgent, ImportedMessage, ImportedSkill, ImportRecord, SkippedItem
from memory.importers.report import ImportReport
from memory.importers.sources import ImportSource
from runtime.serialization import serialize_record

type HostCall = Callable[..., Awaitable[Any]]  # This is the signature of `ControlClient.call_operation`.

# The host writes a batch in one transaction, which blocks its event loop.
MAX_BATCH_RECORDS = 200
MAX_BATCH_CHARS = 500_000


async def send_history(
    call_host: HostCall, path: Path, requested_agent: str | None, on_progress: ProgressCallback
) -> ImportReport:
    """Send the records of the source at `path` to the host, with only one batch in memory at a time."""
    timezone = ZoneInfo(await call_host("get_timezone"))
    source = ImportSource(path, timezone)
    records = source.iter_records()
    report = ImportReport()
    target_agent = requested_agent
    message_count = 0
    while batch := await asyncio.to_thread(_read_batch, records, report):
        messages = [serialize_record(record) for record in batch if isinstance(record, ImportedMessage)]
        skills = [serialize_record(record) for record in batch if isinstance(record, ImportedSkill)]
        if messages or skills:
            agent, counts = await call_host("import_batch", agent=target_agent, messages=messages, skills=skills)
            report.counts_by_agent[agent].update(counts)
        last_record = batch[-1]
        if isinstance(last_record, ImportedAgent):  # The records that follow belong to this agent.
            target_agent, counts = await call_host(
                "import_agent",
                requested_agent=requested_agent,
                name=last_record.name,
                description=last_record.description,
                prompt=last_record.prompt,
            )
            report.counts_by_agent[target_agent].update(counts)
        message_count += len(messages)
        if source.total_bytes:
            on_progress("Reading", source.processed_bytes, source.total_bytes)
        else:
            on_progress("Messages read", message_count, 0)
    report.source_description = source.description
    return report


def _read_batch(records: Iterator[ImportRecord], report: ImportReport) -> list[ImportRecord]:
    """Return the next batch, which a skill or an agent always ends. Skipped items are added to `report` instead."""
    batch: list[ImportRecord] = []
    char_count = 0
    for record in records:
        if isinstance(record, SkippedItem):
            report.record_skipped(record)
            continue
        batch.append(record)
        if not isinstance(record, ImportedMessage):
            break
        char_count += len(record.text)
        if len(batch) == MAX_BATCH_RECORDS or char_count >= MAX_BATCH_CHARS:
            break
    return batch
