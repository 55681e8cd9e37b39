"""Discovery of a server's model and its profile.

The OpenAI API does not report the context window, so the native endpoints of known servers are queried too.
"""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import httpx

from engine.model import ModelProfile
from engine.remote.errors import classify_http_error, parse_json_object

# This applies if the server reports no context window. It is small because some servers silently truncate prompts.
DEFAULT_CONTEXT_WINDOW = 8192
MODEL_LOAD_TIMEOUT_SECONDS = 600

type JsonObject = dict[str, Any]


async def discover_model(
    client: httpx.AsyncClient, url: str, model_name: str | None, context_window: int | None
) -> tuple[str, ModelProfile]:
    """Return the model's name, or "" for the server's default model, and its profile.

    `model_name` and `context_window` are the configured values. The smallest known context window applies.
    """
    response = await client.get(f"{url}/models")
    if _is_json_success(response):
        models = parse_json_object(response.text).get("data") or []
    elif response.status_code == 404 and model_name:
        models = []
    else:
        error_body = response.text if response.status_code in (400, 429) else ""
        raise classify_http_error(response.status_code, error_body)
    if not model_name and len(models) == 1:  # If there are several models, the server selects its default.
        model_name = models[0].get("id")
    model_name = model_name or ""

    root_url = url.removesuffix("/v1")
    profile = (
        await _probe_llama_cpp(client, root_url)
        or await _probe_ollama(client, root_url, model_name)
        or await _probe_lm_studio(client, root_url, model_name)
        or ModelProfile(0)
    )
    listing = _find_model(models, "id", model_name)
    windows = (context_window, profile.context_window, listing.get("max_model_len"), listing.get("context_length"))
    effective_window = min(filter(None, windows), default=DEFAULT_CONTEXT_WINDOW)
    return model_name, replace(profile, context_window=effective_window, supports_response_prefix=False)


async def _probe_llama_cpp(client: httpx.AsyncClient, root_url: str) -> ModelProfile | None:
    properties = _parse_optional_json(await client.get(f"{root_url}/props"))
    if not properties.keys() & {"default_generation_settings", "modalities"}:
        return None
    return ModelProfile(
        context_window=properties.get("default_generation_settings", {}).get("n_ctx", 0),
        supports_images=properties.get("modalities", {}).get("vision", False),
    )


async def _probe_ollama(client: httpx.AsyncClient, root_url: str, model_name: str) -> ModelProfile | None:
    """Load the model and return its profile, or None if the server is not Ollama.

    Ollama selects the context window when it loads a model, and silently drops messages that do not fit.
    """
    if "models" not in _parse_optional_json(await client.get(f"{root_url}/api/ps")):
        return None
    load_response = await client.post(
        f"{root_url}/api/generate", json={"model": model_name}, timeout=MODEL_LOAD_TIMEOUT_SECONDS
    )
    if load_response.is_error:
        raise classify_http_error(load_response.status_code, load_response.text)
    loaded_models = _parse_optional_json(await client.get(f"{root_url}/api/ps")).get("models") or []
    model = _find_model(loaded_models, "name", model_name) or _find_model(loaded_models, "name", f"{model_name}:latest")
    details = _parse_optional_json(await client.post(f"{root_url}/api/show", json={"model": model_name}))
    return ModelProfile(
        context_window=model.get("context_length", 0),
        supports_images="vision" in details.get("capabilities", []),
        has_single_prompt_cache=True,
    )


async def _probe_lm_studio(client: httpx.AsyncClient, root_url: str, model_name: str) -> ModelProfile | None:
    models = _parse_optional_json(await client.get(f"{root_url}/api/v0/models")).get("data") or []
    model = _find_model(models, "id", model_name)
    if not model:
        return None
    return ModelProfile(
        context_window=model.get("loaded_context_length", 0), supports_images=model.get("type") == "vlm"
    )


def _find_model(models: list[JsonObject], key: str, model_name: str) -> JsonObject:
    """Return the model whose `key` equals `model_name`, ignoring case, or an empty object."""
    return next((model for model in models if str(model.get(key)).lower() == model_name.lower()), {})


def _is_json_success(response: httpx.Response) -> bool:
    return response.is_success and "json" in response.headers.get("content-type", "")


def _parse_optional_json(response: httpx.Response) -> JsonObject:
    """Return the JSON object in `response`, or an empty object if the server does not implement the endpoint."""
    with suppress(ValueError, TypeError):
        return dict(response.json()) if response.is_success else {}
    return {}
