"""Describes the root cause of an exception that libraries have wrapped in their own exceptions."""

import re

MAX_MESSAGE_LENGTH = 300
_URL_CREDENTIALS = re.compile(r"(?<=://)[^/\s]*@")
_URL_QUERY = re.compile(r"(://[^\s?]*)\?[^\s'\"]*")


def get_root_cause(error: BaseException) -> BaseException:
    """Return the last exception in the `__cause__` chain of `error`."""
    while error.__cause__:
        error = error.__cause__
    return error


def describe_root_cause(error: BaseException) -> str:
    """Return the root cause's type and message on one line, without the credentials and query strings of URLs.

    For an HTTP error response, return only the status.
    """
    cause = get_root_cause(error)
    response = getattr(cause, "response", None)
    if response is not None and hasattr(response, "reason_phrase"):
        return f"HTTP {response.status_code} {response.reason_phrase}"
    message = _URL_QUERY.sub(r"\1", _URL_CREDENTIALS.sub("", " ".join(str(cause).split())))
    return f"{type(cause).__name__}: {message[:MAX_MESSAGE_LENGTH]}".rstrip(":. ")
