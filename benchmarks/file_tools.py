"""Measure each file tool on a small and a large input, with an instant model.

    python -m benchmarks.file_tools

Search uses keywords only, so the figures exclude embedding.
"""

import asyncio
import tempfile
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from statistics import median

from agents.files.uploads import UploadWriter
from agents.tool import RunContext, ToolContext
from benchmarks.app_client import open_app_client
from benchmarks.common import measure_with_polling, suppress_info_logs
from benchmarks.instant_model import InstantModel
from benchmarks.synthetic_data import TextGenerator
from memory.home import DEFAULT_AGENT
from memory.repositories.chats import OWNER_TENANT

REPEAT_COUNT = 5


@dataclass(frozen=True, kw_only=True)
class InputSize:
    pdf_pages: int
    uploaded_lines: int
    written_lines: int
    zipped_files: int
    shared_files: int


INPUT_SIZES = {
    "Small": InputSize(pdf_pages=2, uploaded_lines=20, written_lines=20, zipped_files=3, shared_files=10),
    "Large": InputSize(pdf_pages=300, uploaded_lines=100_000, written_lines=2000, zipped_files=200, shared_files=5000),
}


async def measure_calls(label, coroutines):
    """Await `coroutines` in sequence, and print their median duration and the maximum event loop lag."""
    timings = []
    for coroutine in coroutines:
        timing = await measure_with_polling(coroutine, poll_interval_seconds=0.002)
        assert not str(timing.result).startswith("Error"), f"{label} failed: {timing.result}"
        timings.append(timing)
    median_seconds = median(timing.elapsed_seconds for timing in timings)
    max_lag_seconds = max(timing.max_poll_seconds for timing in timings)
    print(f"{label:58} {median_seconds * 1000:8.1f} ms   loop lag {max_lag_seconds * 1000:6.1f} ms", flush=True)


async def measure_once(label, coroutine):
    await measure_calls(label, [coroutine])


async def measure_repeated(label, create_coroutine):
    await measure_calls(label, (create_coroutine() for _ in range(REPEAT_COUNT)))


async def measure_uploads(app, uploads):
    """Measure `uploads`, which are tuples of a label, a filename and the file's bytes."""
    writer = UploadWriter(
        file_catalog=app.agents.file_catalog,
        agent=DEFAULT_AGENT,
        tenant=OWNER_TENANT,
        can_replace=True,
        record_fingerprints=lambda _: None,
    )
    uploads_directory = app.home.get_uploads_directory(DEFAULT_AGENT, OWNER_TENANT)
    for label, filename, content in uploads:
        await measure_once(f"upload {label}", writer.save_upload(filename, content))
        await app.knowledge.document_store.sync_directory(uploads_directory)


async def measure_tools(client, size, written_text):
    tools = client.app.agents.file_tools
    unused_ids = count(10**6)

    def create_context():
        return ToolContext(RunContext(client.chat, 0, next(unused_ids)), client.conversation, next(unused_ids), 0)

    async def read_uncached_page():
        (client.app.home.get_uploads_directory(DEFAULT_AGENT, OWNER_TENANT) / "report.pdf").touch()
        return await tools.read_file(create_context(), "report.pdf", pages=str(size.pdf_pages))

    async def read_with_task():
        await tools.read_file(create_context(), "report.pdf", task="Summarise it")
        await client.wait_until_inbox_empty()

    shared_files = f"{size.shared_files:,} files"
    await measure_repeated(
        f"a turn that names none of {shared_files}", lambda: client.send_and_wait("thanks, that will do")
    )
    await measure_once("a turn that names the PDF", client.send_and_wait("What is in report.pdf?"))
    await measure_repeated(f"list_files, {shared_files}", lambda: tools.list_files(create_context()))
    await measure_repeated(f"read_file, one of {shared_files}", lambda: tools.read_file(create_context(), "paper-3.md"))
    await measure_once("read_file, the PDF's last page, uncached", read_uncached_page())
    await measure_repeated(
        "read_file, the PDF, cached", lambda: tools.read_file(create_context(), "report.pdf", pages="2")
    )
    await measure_once(
        "read_file, the last line, uncached",
        tools.read_file(create_context(), "log.txt", lines=str(size.uploaded_lines)),
    )
    await measure_once("read_file with a task, the whole PDF", read_with_task())
    writes = (tools.write_file(create_context(), f"new{index}.txt", written_text) for index in range(3))
    await measure_calls(f"write_file, {size.written_lines:,} lines", writes)
    replacements = (
        tools.write_file(create_context(), "new0.txt", f"\n{line_index}! ", old=f"\n{line_index} ")
        for line_index in range(1, REPEAT_COUNT + 1)
    )
    await measure_calls("write_file, one replacement in that file", replacements)
    await measure_repeated("send_file, the PDF", lambda: tools.send_file(create_context(), "report.pdf"))


async def run_benchmark(home_directory, generator, size):
    async with open_app_client(home_directory, InstantModel(262_144), embedding_model="") as client:
        app = client.app
        knowledge_directory = app.home.get_knowledge_directory(DEFAULT_AGENT)
        knowledge_directory.mkdir(exist_ok=True)
        for index in range(size.shared_files):
            (knowledge_directory / f"paper-{index}.md").write_text(generator.generate_text(20, 30))
        await app.knowledge.document_store.sync_directory(knowledge_directory)
        await client.send_and_wait("hello")
        pdf_bytes = generator.generate_pdf(size.pdf_pages)
        uploaded_text = generator.generate_numbered_lines(size.uploaded_lines)
        written_text = generator.generate_numbered_lines(size.written_lines)
        uploads = [
            (f"a PDF of {size.pdf_pages} pages", "report.pdf", pdf_bytes),
            (f"{size.uploaded_lines:,} lines", "log.txt", uploaded_text.encode()),
            (f"a zip of {size.zipped_files} files", "code.zip", generator.generate_zip(size.zipped_files)),
        ]
        await measure_uploads(app, uploads)
        await measure_tools(client, size, written_text)


async def main():
    suppress_info_logs()
    generator = TextGenerator()
    with tempfile.TemporaryDirectory() as temporary_directory:
        for name, size in INPUT_SIZES.items():
            print(name)
            await run_benchmark(Path(temporary_directory, name.lower()), generator, size)


if __name__ == "__main__":
    asyncio.run(main())
