"""Starts each kind of child process from an environment with secrets, and checks which of them it inherits.

The MCP tests cover MCP servers.
"""

import asyncio
import sys

import psutil
import pytest

from bot.cli import doctor
from bot.cli.models import download_embedder
from bot.daemon import process as daemon
from bot.settings import Settings
from knowledge.documents import DocumentStore
from knowledge.errors import ParseError
from knowledge.search.index import SearchIndex
from knowledge.speech.transcriber import SpeechTranscriber
from launchd import service
from memory.database import Database
from memory.home import Home
from runtime.tasks import cancel_and_wait
from tests.harness.polling import wait_until

SECRET_VALUE = "secret-value"
SECRET_NAMES = ["TELEGRAM_BOT_TOKEN", "TELEGRAM_BOT_TOKEN_CODER", "PINYON_MODEL_API_KEY", "SOME_SERVICE_KEY"]
HUB_SECRET_NAMES = {"HF_TOKEN", "https_proxy"}


@pytest.fixture(autouse=True)
def secret_variables(monkeypatch):
    for name in [*SECRET_NAMES, "HF_TOKEN"]:
        monkeypatch.setenv(name, f"1:{SECRET_VALUE}")
    monkeypatch.setenv("https_proxy", f"http://me:{SECRET_VALUE}@127.0.0.1:9")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


@pytest.fixture
def home(tmp_path):
    return Home(tmp_path)


@pytest.fixture
def db(home):
    db = Database(home.database_path)
    yield db
    db.close()


@pytest.fixture
def wait_for_child():
    """Return a function that waits for a new child process with a given command-line argument."""
    existing_children = set(psutil.Process().children())

    def find_child(argument):
        new_children = set(psutil.Process().children()) - existing_children
        return next((process for process in new_children if argument in process.cmdline()), None)

    return lambda argument: wait_until(lambda: find_child(argument))


def get_secret_names(process):
    environment = process.environ()
    assert "PATH" in environment
    return {name for name, value in environment.items() if SECRET_VALUE in value}


async def test_parser_worker_inherits_no_secrets(home, db, wait_for_child):
    index = SearchIndex(db.connection, db.path, home.index_directory, "")
    document_store = DocumentStore(db.connection, index, home.agents_directory, home.indexed_directory_globs)
    directory = home.get_knowledge_directory("a")
    directory.mkdir(parents=True)
    (directory / "a.txt").write_text("walnut")
    assert await document_store.sync_directory(directory) == []
    assert get_secret_names(await wait_for_child("runtime.process_pool")) == set()
    await document_store.close()


async def test_whisper_worker_inherits_only_hub_secrets(tmp_path, wait_for_child):
    transcriber = SpeechTranscriber(str(tmp_path))
    with pytest.raises(ParseError, match="damaged"):
        await transcriber.transcribe_audio(tmp_path / "missing.ogg")
    assert get_secret_names(await wait_for_child("runtime.process_pool")) == HUB_SECRET_NAMES
    await transcriber.close()


async def test_vector_worker_inherits_only_hub_secrets(home, db, wait_for_child):
    task = asyncio.create_task(SearchIndex(db.connection, db.path, home.index_directory, "no-such/model").run())
    try:
        assert get_secret_names(await wait_for_child("no-such/model")) == HUB_SECRET_NAMES
    finally:
        await cancel_and_wait([task])


async def test_embedder_download_inherits_only_hub_secrets(wait_for_child):
    task = asyncio.create_task(asyncio.to_thread(download_embedder, Settings(embedding_model="no-such/model")))
    process = await wait_for_child("no-such/model")
    secret_names = get_secret_names(process)
    process.kill()
    await task
    assert secret_names == HUB_SECRET_NAMES


async def test_caffeinate_inherits_no_secrets(tmp_path, monkeypatch):
    script_path = tmp_path / "caffeinate"
    output_path = tmp_path / "environment"
    script_path.write_text(f"#!/bin/sh\nenv > {output_path}.new && mv {output_path}.new {output_path}\n")
    script_path.chmod(0o700)
    monkeypatch.setattr(daemon, "CAFFEINATE_PATH", str(script_path))
    monkeypatch.setattr(sys, "platform", "darwin")
    task = asyncio.create_task(daemon._prevent_system_sleep())
    await wait_until(output_path.exists)
    task.cancel()
    assert "PATH=" in output_path.read_text()
    assert SECRET_VALUE not in output_path.read_text()


def test_system_commands_inherit_no_secrets():
    for output in doctor._capture_stdout("env"), service._run_process(["env"]).stdout:
        assert "PATH=" in output
        assert SECRET_VALUE not in output
