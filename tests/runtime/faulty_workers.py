"""Worker functions that fail in the ways that a parser can."""

import os
import re
import signal
import time

from knowledge.errors import ParseError
from runtime.errors import StorageError, UserError

ERROR_CLASSES = {error_class.__name__: error_class for error_class in (ParseError, StorageError, UserError, OSError)}


def yield_pid():
    print("library output that is not a response")
    yield os.getpid()


def raise_error(class_name):
    yield os.getpid()
    raise ERROR_CLASSES[class_name]("The input is invalid.")


def kill_process():
    yield os.getpid()
    os.kill(os.getpid(), signal.SIGKILL)


def consume_cpu():
    yield os.getpid()
    re.fullmatch("(a+)+b", "a" * 80)


def block_in_sleep():
    yield os.getpid()
    time.sleep(600)


def consume_memory():
    yield os.getpid()
    buffer = b"x" * 300_000_000
    time.sleep(600)
    yield len(buffer)
