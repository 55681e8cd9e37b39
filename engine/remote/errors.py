"""Classification of a model server's error responses by how the client can recover from them."""

import json
import re
from typing import Any

from engine.model import ContextLengthError, ModelConnectionError, ModelError, RequestRejectedError

_CONTEXT_OVERFLOW_PATTERN = re.compile(
    r"context[ _](?:length|size|window)|maximum model length|prompt is too long|too many tokens|input token count",
    re.IGNORECASE,
)
_TOKEN_COUNT_PATTERN = re.compile(
    r"(?:n_prompt_tokens\W+|resulted in |request has |contains (?:at least )?|prompt \(length |too long: "
    r"|keep the first |token count \()(\d+)|(\d+) in the messages"
)
_CONTEXT_WINDOW_PATTERN = re.compile(
    r"(?:n_ctx\W+|maximum context length is |maximum model length of |tokens > |length of only |tokens allowed \(?)"
    r"(\d+)"
)
# The word "quota" is not sufficient, because Gemini also uses it for per-minute rate limits, which are transient.
_QUOTA_EXHAUSTED_PATTERN = re.compile(r"insufficient_quota|PerDay|limit: 0\b|credits are depleted")
_MODEL_NOT_FOUND_PATTERN = re.compile(
    r"model.{0,200}(not found|not exist)|(invalid|unknown) model|model_not_found|model is required|repo", re.IGNORECASE
)
_TOOL_SUPPORT_HINTS_BY_SUBSTRING = {
    "--enable-auto-tool-choice": "start vLLM with --enable-auto-tool-choice and --tool-call-parser",
    "requires --jinja": "start llama-server with --jinja",
    "does not support tools": "set PINYON_MODEL to a model that can call them",
}


class ModelServerError(ModelError):
    """The server failed to process a request. The client retries it a limited number of times."""


def parse_json_object(text: str) -> dict[str, Any]:
    """Parse a JSON object from the server. Raise ModelServerError if `text` is not one."""
    try:
        return dict(json.loads(text))
    except (ValueError, TypeError) as error:
        raise ModelServerError("The model server's answer is not OpenAI's format: check PINYON_MODEL_URL.") from error


def classify_http_error(status_code: int, body: str) -> ModelError:
    """Return the exception for an error response. Its message never includes `body`, which may quote the prompt."""
    if status_code in (401, 403) or (status_code == 400 and "API key" in body):
        return ModelError("The model server refused the key: check PINYON_MODEL_API_KEY.")
    if status_code == 402 or (status_code == 429 and _QUOTA_EXHAUSTED_PATTERN.search(body)):
        return ModelError("The quota or credit for PINYON_MODEL_API_KEY is used up: see your plan with its provider.")
    for substring, hint in _TOOL_SUPPORT_HINTS_BY_SUBSTRING.items():
        if substring in body:
            return ModelError(f"The model server takes no tools: {hint}.")
    if status_code in (408, 429, 502, 503, 504):
        return ModelConnectionError(f"the model server is busy or starting (HTTP {status_code})")
    if status_code == 413 or _CONTEXT_OVERFLOW_PATTERN.search(body):
        return ContextLengthError(
            token_count=_find_integer(_TOKEN_COUNT_PATTERN, body),
            context_window=_find_integer(_CONTEXT_WINDOW_PATTERN, body),
        )
    if status_code >= 500:
        return ModelServerError(f"The model server keeps failing on this request (HTTP {status_code}): see its log.")
    if _MODEL_NOT_FOUND_PATTERN.search(body):
        return ModelError("The model server does not have that model: set PINYON_MODEL to a name that it serves.")
    if status_code in (404, 405) or status_code < 400:
        return ModelError(
            f"No chat model answers at that address (HTTP {status_code}): check PINYON_MODEL_URL, which ends in /v1, "
            "and PINYON_MODEL."
        )
    return RequestRejectedError(
        f"The model server refused the request (HTTP {status_code}): check PINYON_MODEL, and see its log."
    )


def _find_integer(pattern: re.Pattern[str], body: str) -> int | None:
    match = pattern.search(body)
    return int(match[match.lastindex or 0]) if match else None
