import asyncio
import os
import random
import shutil
from contextlib import suppress

import psutil
import pytest
from PIL import Image
from reportlab.pdfgen.canvas import Canvas

from knowledge.documents import DocumentStore, Excerpt, allocate_unique_path, repository
from knowledge.documents.ingest import stage_files
from knowledge.parsers import formats
from memory.home import Home
from runtime.tasks import cancel_and_wait
from tests.harness.polling import wait_until


def write_file(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    return path


def build_markdown(section_count, word="chapter"):
    return "".join(f"# Part {number}\n{word}{number} begins.\n" for number in range(section_count))


async def search_filenames(document_store, directory, query):
    return sorted(excerpt.filename for excerpt in await document_store.search_excerpts([directory], query, 20, 600))


async def ingest_paths(document_store, directory, paths):
    with stage_files(paths, directory.parents[2] / "staging") as (files, issues):
        report = await document_store.ingest_files(directory, files)
    report.errors.extend(issues)
    return report


@pytest.fixture
def indexed_chunks(search_index, monkeypatch):
    """Record every chunk that is written to the index, and would therefore be embedded."""
    recorded_chunks = []
    replace_chunks = search_index.replace_chunks

    def record_chunks(namespace, key, chunks):
        recorded_chunks.extend(chunks)
        replace_chunks(namespace, key, chunks)

    monkeypatch.setattr(search_index, "replace_chunks", record_chunks)
    return recorded_chunks


async def test_sync_reports_invalid_files_and_indexes_the_rest(document_store, knowledge_directory):
    write_file(knowledge_directory / "house" / "notes.md", "# Boiler\nServiced in March.")
    write_file(knowledge_directory / "broken.pdf", "%PDF-1.4")
    write_file(knowledge_directory / "letter.pages" / "Index.xml", "serviced")
    issues = await document_store.sync_directory(knowledge_directory)
    assert [issue.name for issue in issues] == ["broken.pdf", "letter.pages"]
    assert await document_store.sync_directory(knowledge_directory) == issues
    assert await document_store.search_excerpts([knowledge_directory], "serviced", 3, 600) == [
        Excerpt("# Boiler\nServiced in March.", "notes.md", "Boiler", document_name="house/notes.md")
    ]


async def test_ingest_indexes_text_and_reports_scanned_pages(document_store, knowledge_directory, tmp_path):
    canvas = Canvas(str(tmp_path / "lease.pdf"))
    for text, image_size in (("Walnut, beside a logo", 40), ("", 200), ("", 0), ("Scanned by an app", 590)):
        canvas.drawString(50, 800, text)
        if image_size:
            canvas.drawInlineImage(Image.new("L", (8, 8)), 0, 0, image_size, image_size)
        canvas.showPage()
    canvas.save()
    for expected_added_count in (1, 0):
        report = await ingest_paths(document_store, knowledge_directory, [tmp_path / "lease.pdf"])
        assert report.added_count == expected_added_count
        assert report.unchanged_count == 1 - expected_added_count
        assert report.errors == []
        assert report.warnings[0].reason == "Not read yet: scanned pages 2, 4."
    assert await document_store.sync_directory(knowledge_directory) == []
    assert await search_filenames(document_store, knowledge_directory, "walnut") == ["lease.pdf"]
    assert (await document_store.get_contents(knowledge_directory / "lease.pdf")).pending_pages == [2, 4]


async def test_parser_upgrade_reindexes_files_without_search_downtime(
    document_store, knowledge_directory, db, indexed_chunks, tmp_path
):
    csv_path = write_file(tmp_path / "rent.csv", "Tenant,walnut")
    await ingest_paths(document_store, knowledge_directory, [csv_path, write_file(tmp_path / "plain.txt", "quince")])
    version_suffix = f":{formats.PARSER_VERSION}"
    db.execute("UPDATE documents SET stamp = substr(stamp, 1, length(stamp) - ?)", len(version_suffix))
    db.execute("UPDATE documents SET digest = replace(digest, ?, '')", version_suffix)
    indexed_chunks.clear()
    sync_task = asyncio.create_task(document_store.sync_directory(knowledge_directory))
    while not sync_task.done():
        assert await search_filenames(document_store, knowledge_directory, "walnut") == ["rent.csv"]
        await asyncio.sleep(0.002)
    await document_store.sync_directory(knowledge_directory)
    assert [chunk.text for chunk in indexed_chunks] == ["Tenant | walnut"]
    report = await ingest_paths(document_store, knowledge_directory, [write_file(csv_path, "Tenant,hazel")])
    assert report.updated_count == 1


async def test_sync_skips_ignored_names_symlinks_and_fifos(document_store, knowledge_directory, tmp_path):
    for name in (".DS_Store", "~$report.docx", ".~lock.a.csv#", ".git/config", "a.pdf.crdownload", "notes.txt"):
        write_file(knowledge_directory / name, "walnut")
    (knowledge_directory / "file-link.txt").symlink_to(write_file(tmp_path / "outside" / "secret.txt", "walnut"))
    (knowledge_directory / "directory-link").symlink_to(tmp_path / "outside")
    os.mkfifo(knowledge_directory / "pipe.txt")
    assert await document_store.sync_directory(knowledge_directory) == []
    assert [document.name for document in document_store.list_documents(knowledge_directory)] == ["notes.txt"]


async def test_touched_and_renamed_files_are_not_reindexed(document_store, knowledge_directory, indexed_chunks):
    first_path = write_file(knowledge_directory / "a.txt", "walnut")
    second_path = write_file(knowledge_directory / "b.txt", "quince")
    await document_store.sync_directory(knowledge_directory)
    first_path.touch()
    await document_store.sync_directory(knowledge_directory)
    first_path.rename(knowledge_directory / "c.txt")
    second_path.rename(first_path)
    await document_store.sync_directory(knowledge_directory)
    assert await search_filenames(document_store, knowledge_directory, "walnut") == ["c.txt"]
    assert await search_filenames(document_store, knowledge_directory, "quince") == ["a.txt"]
    assert len(indexed_chunks) == 2


async def test_deleted_file_leaves_no_bytes_in_database(document_store, knowledge_directory, db, search_index):
    path = write_file(knowledge_directory / "xylophone.md", build_markdown(120, "zanzibar"))
    await document_store.sync_directory(knowledge_directory)
    assert "zanzibar119" in "".join(db.connection.iterdump())
    path.unlink()
    await document_store.sync_directory(knowledge_directory)
    await search_index.purge_deleted()
    db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    assert b"zanzibar" not in db.path.read_bytes()
    assert b"xylophone" not in db.path.read_bytes()


def apply_random_change(rng, directory, words):
    path = directory / f"{rng.choice('abcd')}.md"
    rename_target = directory / f"{rng.choice('abcd')}.md"
    if not path.exists() or rng.random() < 0.4:
        write_file(path, build_markdown(rng.choice([0, 1, 60]), rng.choice(words)))
    else:
        rng.choice([path.unlink, path.touch, lambda: path.replace(rename_target)])()


@pytest.mark.parametrize("seed", range(4))
async def test_index_converges_after_random_changes_and_failed_commits(
    document_store, knowledge_directory, monkeypatch, seed
):
    rng = random.Random(seed)
    commit_pending = repository.DocumentRepository.commit_pending
    commits_until_failure = 0

    def commit_or_fail(self):
        nonlocal commits_until_failure
        commits_until_failure -= 1
        if commits_until_failure < 0:
            self._pending_rows.clear()
            self._pending_batches.clear()
            raise OSError
        commit_pending(self)

    monkeypatch.setattr(repository.DocumentRepository, "commit_pending", commit_or_fail)
    monkeypatch.setattr(repository, "WRITES_PER_COMMIT", 1)
    words = ["walnut", "quince", "medlar"]
    for step in range(12):
        for _ in range(3):
            apply_random_change(rng, knowledge_directory, words)
        is_interrupted = step % 3 < 2
        commits_until_failure = rng.randint(1, 4) if is_interrupted else 1000
        with suppress(OSError):
            await document_store.sync_directory(knowledge_directory)
        if is_interrupted:
            continue
        paths = sorted(knowledge_directory.iterdir())
        documents = document_store.list_documents(knowledge_directory)
        assert [document.name for document in documents] == [path.name for path in paths]
        for term in (f"{word}{number}" for word in words for number in (0, 59)):
            expected_names = [path.name for path in paths if f"{term} " in path.read_text()]
            excerpts = await document_store.search_excerpts([knowledge_directory], term, 20, 600)
            assert sorted(excerpt.filename for excerpt in excerpts if f"{term} " in excerpt.text) == expected_names


async def test_file_modified_during_parsing_is_reindexed(
    document_store, knowledge_directory, search_index, monkeypatch
):
    path = write_file(knowledge_directory / "a.md", build_markdown(60))
    replace_chunks = search_index.replace_chunks

    def modify_file_and_replace_chunks(*arguments):
        write_file(path, build_markdown(60) + "walnut")
        replace_chunks(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(search_index, "replace_chunks", modify_file_and_replace_chunks)
        await document_store.sync_directory(knowledge_directory)
    assert await search_filenames(document_store, knowledge_directory, "walnut") == []
    await document_store.sync_directory(knowledge_directory)
    assert await search_filenames(document_store, knowledge_directory, "walnut") == ["a.md"]


async def test_watcher_syncs_created_modified_renamed_and_moved_files(db, search_index, tmp_path):
    root = tmp_path / "later" / "agents"
    document_store = DocumentStore(db.connection, search_index, root, Home(root.parent).indexed_directory_globs)
    watcher_task = asyncio.create_task(document_store.run())
    directory = root / "new" / "uploads" / "owner"

    async def has_results(query, expected_names):
        return await search_filenames(document_store, directory, query) == expected_names

    try:
        await wait_until(root.exists)
        path = write_file(directory / "deep" / "er" / "a.txt", "walnut")
        await wait_until(lambda: has_results("walnut", ["a.txt"]))
        write_file(path, "quince")
        await wait_until(lambda: has_results("quince", ["a.txt"]))
        path.rename(directory / "b.txt")
        await wait_until(lambda: has_results("quince", ["b.txt"]))
        shutil.move(root / "new", tmp_path / "trash")
        await wait_until(lambda: has_results("quince", []))
    finally:
        await cancel_and_wait([watcher_task])
    assert watcher_task.cancelled()


async def test_worker_crash_is_reported_and_retried_at_startup(document_store, knowledge_directory):
    existing_children = set(psutil.Process().children())
    write_file(knowledge_directory / "big.md", build_markdown(30_000))
    sync_task = asyncio.create_task(document_store.sync_directory(knowledge_directory))
    await wait_until(lambda: document_store.list_documents(knowledge_directory))
    [worker] = set(psutil.Process().children()) - existing_children
    worker.kill()
    assert "stopped unexpectedly" in (await sync_task)[0].reason
    assert await search_filenames(document_store, knowledge_directory, "chapter0") == []
    watcher_task = asyncio.create_task(document_store.run())
    await wait_until(lambda: search_filenames(document_store, knowledge_directory, "chapter0"))
    await cancel_and_wait([watcher_task])


async def test_upload_sync_does_not_wait_for_large_directory(document_store, knowledge_directory):
    write_file(knowledge_directory / "big.md", build_markdown(50_000))
    uploads_directory = knowledge_directory.parent / "uploads" / "owner"
    write_file(uploads_directory / "upload.txt", "walnut")
    large_sync_task = asyncio.create_task(document_store.sync_directory(knowledge_directory))
    await wait_until(lambda: document_store.list_documents(knowledge_directory))
    await document_store.sync_directory(uploads_directory)
    assert await search_filenames(document_store, uploads_directory, "walnut") == ["upload.txt"]
    assert not large_sync_task.done()
    await cancel_and_wait([large_sync_task])


async def test_search_in_paths_returns_matches_or_leading_chunks(document_store, knowledge_directory):
    long_path = write_file(knowledge_directory / "long.md", build_markdown(80))
    short_path = write_file(knowledge_directory / "short.txt", "chapter70 is a walnut")
    await document_store.sync_directory(knowledge_directory)
    assert (await document_store.get_contents(short_path)).lines == ["chapter70 is a walnut"]
    excerpts = await document_store.search_excerpts([knowledge_directory], "chapter70", 3, 600, paths=[long_path])
    assert [(excerpt.filename, excerpt.location) for excerpt in excerpts] == [("long.md", "Part 70")]
    excerpts = await document_store.search_excerpts([knowledge_directory], "summarise", 2, 600, paths=[long_path])
    assert [excerpt.location for excerpt in excerpts] == ["Part 0", "Part 1"]
    other_directory = knowledge_directory.parent / "uploads" / "other"
    assert await document_store.search_excerpts([other_directory], "chapter70", 3, 600, paths=[long_path]) == []


async def test_ingest_overwrites_only_unmodified_copy_of_same_source(document_store, knowledge_directory, tmp_path):
    async def ingest_and_count(*paths):
        report = await ingest_paths(document_store, knowledge_directory, paths)
        return report.added_count, report.updated_count, report.unchanged_count

    home_path = write_file(tmp_path / "home" / "notes.txt", "walnut")
    work_path = write_file(tmp_path / "work" / "notes.txt", "quince")
    assert await ingest_and_count(home_path, work_path) == (2, 0, 0)
    assert await ingest_and_count(work_path, home_path) == (0, 0, 2)
    write_file(work_path, "medlar")
    assert await ingest_and_count(home_path, work_path) == (0, 1, 1)
    assert {path.name: path.read_text() for path in knowledge_directory.iterdir()} == {
        "notes.txt": "walnut",
        "notes (2).txt": "medlar",
    }
    write_file(knowledge_directory / "notes.txt", "edited in place")
    assert await ingest_and_count(home_path) == (0, 0, 1)
    write_file(home_path, "damson")
    assert await ingest_and_count(home_path) == (1, 0, 0)
    assert await ingest_and_count(home_path, knowledge_directory) == (0, 0, 3)
    assert (knowledge_directory / "notes.txt").read_text() == "edited in place"


async def test_ingest_reads_staged_copy_and_cleans_staging_root(document_store, knowledge_directory, tmp_path):
    staging_root = tmp_path / "staging"
    write_file(staging_root / "99999999-killed" / "1.txt", "quince")
    with stage_files([write_file(tmp_path / "Downloads" / "a.txt", "walnut")], staging_root) as (files, _):
        shutil.rmtree(tmp_path / "Downloads")
        assert (await document_store.ingest_files(knowledge_directory, files)).added_count == 1
    assert await search_filenames(document_store, knowledge_directory, "walnut") == ["a.txt"]
    assert list(staging_root.iterdir()) == []


async def test_ingest_copies_directory_and_reports_only_its_errors(document_store, knowledge_directory, tmp_path):
    write_file(knowledge_directory / "earlier.doc", "x")
    for name in ("sub/a.txt", ".hidden", "old.doc", "broken.pdf"):
        write_file(tmp_path / "papers" / name, "walnut")
    report = await ingest_paths(document_store, knowledge_directory, [tmp_path / "papers", tmp_path / "missing.txt"])
    assert report.added_count == 1
    assert report.chunk_count == 1
    assert {issue.name for issue in report.errors} == {"papers/old.doc", "papers/broken.pdf", "missing.txt"}
    assert (knowledge_directory / "papers" / "sub" / "a.txt").read_text() == "walnut"


async def test_allocated_paths_are_unique_and_indexed(document_store, knowledge_directory):
    rng = random.Random(1)
    tokens = ["..", "/", "\\", ".", "~$", "~", "\0", "\n", " ", "a", "é" * 150, ".txt", ".tmp", "\ud83d", "Thumbs.db"]
    for _ in range(300):
        path = allocate_unique_path(knowledge_directory, "".join(rng.choices(tokens, k=rng.randint(0, 5))))
        assert path.parent == knowledge_directory
        path.touch(exist_ok=False)
    await document_store.sync_directory(knowledge_directory)
    assert len(document_store.list_documents(knowledge_directory)) == 300
