"""The daemon as a real process: locking, shutdown, restarts, database checks and privacy."""

import asyncio
import json
import sqlite3
from contextlib import closing

import pytest

from bot.daemon.restarts import LastRun, RestartTracker
from memory.store import Store
from tests.harness.polling import wait_until

# As `sitecustomize`, this logs the network addresses that the daemon and its workers use, and blocks all but loopback.
NETWORK_AUDIT_SCRIPT = """
import os, sys

def audit_socket_event(event, arguments):
    if event in ("socket.connect", "socket.sendto", "socket.getaddrinfo", "socket.gethostbyname"):
        address = arguments[1] if event in ("socket.connect", "socket.sendto") else arguments[:2]
        if isinstance(address, tuple):
            with open(os.path.join(os.path.dirname(__file__), "addresses.log"), "a") as file:
                print(":".join(map(str, address[:2])), file=file)
            if address[0] not in ("127.0.0.1", b"127.0.0.1"):
                raise OSError(f"address must be loopback, got {address[0]!r}")

sys.addaudithook(audit_socket_event)
"""


def assert_one_line_error(result, expected_text):
    assert result.exit_code == 1
    assert expected_text in result.stderr
    assert result.stderr.count("\n") == 1


async def test_daemon_is_exclusive_and_resumes_turn_after_clean_stop(cli_harness):
    cli_harness.home = cli_harness.directory / ("long" * 40)  # This exceeds the length limit of a socket path.
    cli_harness.env["PINYON_HOME"] = cli_harness.home
    assert json.loads((await cli_harness.run("status", "--json")).stdout)["running"] is False
    assert not cli_harness.home.exists()

    daemon = await cli_harness.start_daemon()
    second_run, status_result = await asyncio.gather(cli_harness.run("run"), cli_harness.run("status", "--json"))
    assert_one_line_error(second_run, "already running")
    assert json.loads(status_result.stdout)["pid"] == daemon.pid
    assert (cli_harness.home / "run/control.sock").stat().st_mode & 0o777 == 0o600

    cli_harness.owner.send_text("answer slowly")
    await wait_until(lambda: cli_harness.model.stalled_count)
    daemon.terminate()
    assert await daemon.wait() == 0
    assert '"daemon_stopped"' in (cli_harness.home / "logs/pinyon.log").read_text()

    cli_harness.model.resume_event.set()
    await cli_harness.start_daemon()
    await cli_harness.owner.wait_for_reply()
    assert cli_harness.owner.received_texts == ["You said slowly"]


async def test_owner_is_notified_of_one_unplanned_restart_per_hour(cli_harness):
    for word in ("one", "two", "three"):
        daemon = await cli_harness.start_daemon()
        cli_harness.owner.send_text(word)
        await cli_harness.owner.wait_for_reply(word)
        await cli_harness.owner.send_and_wait("/help")  # This ensures that no notification is in flight at the kill.
        daemon.kill()
        await daemon.wait()
    assert sum(text.startswith("Pinyon restarted") for text in cli_harness.owner.received_texts) == 1
    assert RestartTracker(cli_harness.home).read_last_run().backoff_seconds == 0


async def test_service_backs_off_in_crash_loop_and_reports_cause(cli_harness):
    for _ in range(3):
        result = await cli_harness.run("run", "--service", PINYON_CONTEXT_WINDOW="lots")
        assert_one_line_error(result, "PINYON_CONTEXT_WINDOW")

    service_process = await cli_harness.start("run", "--service")
    backoff_message = (await service_process.stderr.readline()).decode()
    assert "waits 15 s" in backoff_message
    assert "PINYON_CONTEXT_WINDOW" in backoff_message
    assert backoff_message in (await cli_harness.run("status")).stdout

    service_process.terminate()
    assert await service_process.wait() == 0
    assert RestartTracker(cli_harness.home).read_last_run().backoff_seconds == 0


@pytest.mark.parametrize(("crash_count", "expected_seconds"), [(2, 0), (3, 15), (4, 30), (10_000, 300)])
def test_backoff_doubles_from_threshold_up_to_maximum(crash_count, expected_seconds):
    assert LastRun(consecutive_crash_count=crash_count).backoff_seconds == expected_seconds


@pytest.mark.parametrize("database_state", ["damaged", "newer"])
async def test_daemon_rejects_invalid_database_without_modifying_it(cli_harness, database_state):
    cli_harness.home.mkdir()
    database_path = cli_harness.home / "pinyon.db"
    with closing(Store(database_path).db) as db:
        db.set_state("filler", "x" * 50_000)
    if database_state == "newer":
        with closing(sqlite3.connect(database_path)) as connection:
            connection.execute("PRAGMA user_version=999")
    else:
        corrupt_byte_count = 5 * 4096
        database_path.write_bytes(database_path.read_bytes()[:-corrupt_byte_count] + b"\xff" * corrupt_byte_count)
    original_bytes = database_path.read_bytes()

    assert_one_line_error(await cli_harness.run("run"), database_state)
    assert database_path.read_bytes() == original_bytes


async def test_daemon_contacts_only_configured_hosts_and_keeps_data_private(cli_harness):
    from huggingface_hub import snapshot_download

    from tests.fakes import tiny_qwen

    embedding_model = "sentence-transformers/all-MiniLM-L6-v2"
    await asyncio.to_thread(snapshot_download, embedding_model, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    model_directory = await asyncio.to_thread(tiny_qwen.build_model, cli_harness.directory / "model")
    (cli_harness.directory / "sitecustomize.py").write_text(NETWORK_AUDIT_SCRIPT)
    (cli_harness.directory / "tea.md").write_text("Oolong is steeped for three minutes.")
    cli_harness.env = {name: value for name, value in cli_harness.env.items() if "OFFLINE" not in name}
    cli_harness.env |= {
        "PYTHONPATH": f"{cli_harness.directory}:{cli_harness.env['PYTHONPATH']}",
        "PINYON_MODEL_URL": None,
        "PINYON_MODEL": model_directory,
        "PINYON_CONTEXT_WINDOW": 4096,
        "PINYON_EMBEDDING_MODEL": embedding_model,
    }

    daemon = await cli_harness.start_daemon()
    cli_harness.owner.send_text("my private words")
    assert (await cli_harness.run("ingest", "tea.md")).exit_code == 0
    await cli_harness.owner.wait_for_reply(timeout_seconds=180)
    await wait_until(lambda: list((cli_harness.home / "backups").glob("daily-*.db")))
    daemon.terminate()
    await daemon.wait()

    contacted_addresses = set((cli_harness.directory / "addresses.log").read_text().split())
    assert contacted_addresses == {cli_harness.telegram.url.removeprefix("http://")}
    assert [path for path in (cli_harness.home, *cli_harness.home.rglob("*")) if path.stat().st_mode & 0o077] == []
    log_text = (cli_harness.home / "logs/pinyon.log").read_text() + (await daemon.stderr.read()).decode()
    assert [secret for secret in ("private words", "Oolong", cli_harness.bot.token) if secret in log_text] == []
