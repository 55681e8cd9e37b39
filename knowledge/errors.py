"""The error for a file that cannot be parsed, and its messages for failures of the worker process."""

from collections.abc import Iterator
from contextlib import contextmanager

from runtime.errors import PinyonError, WorkerCrashedError, WorkerMemoryError, WorkerTimeoutError

# Stored in `documents.problem`, where it identifies the files to retry at startup. It must not change.
WORKER_CRASHED_MESSAGE = "Its reader stopped unexpectedly: save a new copy and try again."


class ParseError(PinyonError):
    """No text can be extracted from a file or a recording. The message is one sentence with the cause and the fix."""


@contextmanager
def translate_worker_errors() -> Iterator[None]:
    """Raise a ParseError in place of a WorkerError, attributing the failure to the input file."""
    try:
        yield
    except WorkerCrashedError as error:
        raise ParseError(WORKER_CRASHED_MESSAGE) from error
    except WorkerTimeoutError as error:
        raise ParseError("It takes too long to read: split it into smaller files.") from error
    except WorkerMemoryError as error:
        raise ParseError("It takes too much memory to read: split it into smaller files.") from error
