"""JSON logging that records neither secrets nor the text of users' messages.

The message of an exception or of a library's log record may quote either, so only its type and location are logged.
"""

import logging
import re
import sys
import threading
import traceback
from collections.abc import Iterable
from logging.handlers import RotatingFileHandler
from pathlib import Path
from typing import Any

import structlog
from structlog.typing import EventDict

LOG_FILENAME = "pinyon.log"
MAX_LOG_BYTES = 5_000_000
LOG_BACKUP_COUNT = 4
BOT_TOKEN_PATTERN = r"[0-9]{5,}(?::|%3A)[A-Za-z0-9_-]{20,}"
MIN_SECRET_CHARS = 6  # A shorter value would also match unrelated text.
MAX_CAUSE_DEPTH = 4
MAX_TRACEBACK_FRAMES = 20


def configure_logging(log_directory: Path, secrets: Iterable[str]) -> None:
    """Send all logging to a rotating file in `log_directory`, with `secrets` and any bot token redacted."""
    log_directory.mkdir(parents=True, exist_ok=True)
    escaped_secrets = [re.escape(secret) for secret in secrets if len(secret) >= MIN_SECRET_CHARS]
    secret_pattern = re.compile("|".join([BOT_TOKEN_PATTERN, *escaped_secrets]))
    handler = RotatingFileHandler(
        log_directory / LOG_FILENAME, maxBytes=MAX_LOG_BYTES, backupCount=LOG_BACKUP_COUNT, delay=True
    )
    handler.setFormatter(
        structlog.stdlib.ProcessorFormatter(
            foreign_pre_chain=[_redact_library_message],
            processors=[
                structlog.stdlib.ProcessorFormatter.remove_processors_meta,
                structlog.processors.add_log_level,
                structlog.processors.TimeStamper(fmt="iso"),
                _redact_exc_info,
                structlog.processors.JSONRenderer(default=_format_log_value),
                lambda _logger, _level, line: secret_pattern.sub("[secret]", str(line)),
            ],
        )
    )
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.raiseExceptions = False  # If the disk is full, log lines are dropped silently.
    logging.captureWarnings(True)
    logging.getLogger("pinyon").setLevel(logging.INFO)
    structlog.configure(
        processors=[structlog.stdlib.ProcessorFormatter.wrap_for_formatter],
        logger_factory=lambda *_: logging.getLogger("pinyon"),
    )
    threading.excepthook = _log_thread_exception


def _log_thread_exception(hook_arguments: threading.ExceptHookArgs) -> None:
    structlog.get_logger().error("thread_failed", exc_info=hook_arguments.exc_value)


def _redact_library_message(_logger: Any, _level: str, event: EventDict) -> EventDict:
    """Replace the message of a standard `logging` record with its logger name and source location."""
    record = event["_record"]
    return {**event, "event": "library_log", "logger": record.name, "location": f"{record.filename}:{record.lineno}"}


def _redact_exc_info(_logger: Any, _level: str, event: EventDict) -> EventDict:
    """Replace `exc_info` with a traceback that contains no exception messages."""
    exc_info = event.pop("exc_info", None)
    if exc_info is True:
        exc_info = sys.exc_info()
    error = exc_info[1] if isinstance(exc_info, tuple) else exc_info
    if not isinstance(error, BaseException):
        return event
    return {**event, "exception": _serialize_exception(error, MAX_CAUSE_DEPTH)}


def _serialize_exception(error: BaseException, max_depth: int) -> dict[str, object]:
    """Return the type and the innermost frames of `error`, and of its causes down to `max_depth` levels."""
    frames = [
        f"{frame.f_code.co_filename}:{line_number}" for frame, line_number in traceback.walk_tb(error.__traceback__)
    ]
    causes = error.exceptions if isinstance(error, BaseExceptionGroup) else [error.__cause__ or error.__context__]
    return {
        "type": _format_log_value(error),
        "frames": frames[-MAX_TRACEBACK_FRAMES:],
        "causes": [_serialize_exception(cause, max_depth - 1) for cause in causes if cause and max_depth],
    }


def _format_log_value(value: object) -> str:
    """Return `str(value)`, or only the type and the error code if `value` is an exception."""
    if not isinstance(value, BaseException):
        return str(value)
    error_code = getattr(value, "sqlite_errorname", None) or getattr(value, "errno", None)
    return type(value).__name__ + (f" {error_code}" if error_code else "")
