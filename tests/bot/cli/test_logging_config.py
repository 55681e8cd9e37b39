"""Logging configuration is global to a process, so each test runs in a subprocess."""

import json
import subprocess
import sys

from tests.harness.cli import REPOSITORY_ROOT

SETUP_SCRIPT = """
import logging, sys, threading, warnings, pathlib, structlog
from bot.cli import logging_config

logging_config.MAX_LOG_BYTES = 20_000
logging_config.configure_logging(pathlib.Path(sys.argv[1]), ["my-api-key"])
log = structlog.get_logger()
"""


def run_with_logging(log_directory, script):
    """Run `script` with logging configured, and assert that it succeeds without any console output."""
    command = [sys.executable, "-c", SETUP_SCRIPT + script, log_directory]
    result = subprocess.run(command, capture_output=True, text=True, cwd=REPOSITORY_ROOT)
    assert result.stderr == ""
    assert result.stdout == ""
    assert result.returncode == 0


def test_log_contains_no_secrets_or_message_text(tmp_path):
    script = """
def raise_error():
    try:
        raise KeyError("private words")
    except KeyError as error:
        raise ExceptionGroup("private words", [ValueError("private words")]) from error

try:
    raise_error()
except Exception as error:
    log.exception("turn_failed", error=error)
    logging.getLogger("asyncio").exception("Task with private words")
logging.getLogger("httpx").warning("GET %s", "private words")
logging.getLogger("httpx").info("routine")
warnings.warn("private words")
thread = threading.Thread(target=raise_error)
thread.start()
thread.join()
log.info("request_sent", url="http://x/bot123456789:AAEabcdefghijklmnopqrstuvwxyz/getMe", key="my-api-key")
"""
    run_with_logging(tmp_path, script)
    log_text = (tmp_path / "pinyon.log").read_text()
    records = [json.loads(line) for line in log_text.splitlines()]
    expected_events = ["turn_failed", *["library_log"] * 3, "thread_failed", "request_sent"]
    assert [record["event"] for record in records] == expected_events
    assert [secret for secret in ("private", "AAE", "my-api-key") if secret in log_text] == []
    assert records[0]["exception"]["causes"][0]["type"] == "ValueError"
    assert records[0]["exception"]["frames"]


def test_log_is_rotated_at_size_limit(tmp_path):
    run_with_logging(tmp_path, "for index in range(3000): log.info('tick', index=index)")
    file_sizes = [path.stat().st_size for path in tmp_path.iterdir()]
    assert len(file_sizes) == 5
    assert max(file_sizes) <= 20_000


def test_logging_resumes_after_write_failures(tmp_path):
    script = """
import resource

soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
resource.setrlimit(resource.RLIMIT_FSIZE, (100, hard_limit))
for index in range(500):
    log.info("tick", index=index)
resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))
log.info("limit_restored")
"""
    run_with_logging(tmp_path, script)
    assert "limit_restored" in (tmp_path / "pinyon.log").read_text()
