"""Construction of a chat completion request body, and removal of the optional fields that a server rejects."""

import base64
import json
import mimetypes
import re
from collections.abc import Set
from pathlib import Path
from typing import Any

from engine.catalog import resolve_sampling_params
from engine.chat_format import ChatFormatter
from engine.model import InvalidImageError, ModelMessage, ModelRequest
from runtime.serialization import serialize_record

# Each optional field maps to a regex that matches the error responses that reject it.
_REJECTION_REGEXES_BY_FIELD = {
    "top_k": "top_k",
    "top_p": "top_p",
    "temperature": "temperature",
    "presence_penalty": "presence_penalty|penalty is not enabled",
    "stream_options": "stream_options|include_usage",
    "chat_template_kwargs": "chat_template_kwargs|enable_thinking",
    "reasoning_effort": r"\breasoning|\bthink(ing)? (value|mode|level)|support thinking",
    "max_tokens": "max_completion_tokens",
}
_FIELD_ALIASES = {"max_tokens": "max_completion_tokens"}


def build_request_body(request: ModelRequest, model_name: str | None, *, include_images: bool) -> dict[str, Any]:
    """Return the body of a streaming request. Without `model_name`, the server uses its default model."""
    formatter = ChatFormatter()
    body: dict[str, Any] = {}
    if model_name:
        body["model"] = model_name
    body["messages"] = [_format_message(formatter, message, include_images) for message in request.messages]
    if request.tools:
        body["tools"] = formatter.format_tools(request.tools)
    body["max_tokens"] = request.max_tokens + request.max_thinking_tokens
    body["stream"] = True
    body["stream_options"] = {"include_usage": True}
    body["chat_template_kwargs"] = {"enable_thinking": request.max_thinking_tokens > 0}
    if not request.max_thinking_tokens:
        body["reasoning_effort"] = "none"  # Only this field disables thinking in Ollama and LM Studio.
    sampling = resolve_sampling_params(model_name or "", request)
    return body | serialize_record(sampling)


def find_rejected_fields(error_body: str) -> set[str]:
    """Return the optional fields that a server's error response mentions."""
    return {
        field for field, regex in _REJECTION_REGEXES_BY_FIELD.items() if re.search(regex, error_body, re.IGNORECASE)
    }


def remove_rejected_fields(body: dict[str, Any], rejected_fields: Set[str]) -> dict[str, Any]:
    """Return `body` without `rejected_fields`. A rejected field that has an alias is renamed instead."""
    accepted_fields = {field: value for field, value in body.items() if field not in rejected_fields}
    renamed_fields = {alias: body[field] for field, alias in _FIELD_ALIASES.items() if field in rejected_fields}
    return accepted_fields | renamed_fields


def _format_message(formatter: ChatFormatter, message: ModelMessage, include_images: bool) -> dict[str, Any]:
    payload = formatter.format_message(message)
    for call in payload.get("tool_calls", []):
        call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    if include_images:
        image_parts = [_build_image_part(path) for path in message.image_paths if path.is_file()]
        if image_parts:
            payload["content"] = [*image_parts, {"type": "text", "text": payload["content"]}]
    return payload


def _build_image_part(path: Path) -> dict[str, Any]:
    media_type = mimetypes.guess_type(path)[0] or "image/jpeg"
    try:
        image_bytes = path.read_bytes()
    except OSError as error:
        raise InvalidImageError(path, "cannot be opened: send it again") from error
    data_url = f"data:{media_type};base64,{base64.b64encode(image_bytes).decode()}"
    return {"type": "image_url", "image_url": {"url": data_url}}
