"""Parsing of `mcp.json`, which has the `mcpServers` format that other MCP clients use."""

import json
import re
from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field, HttpUrl, ValidationError

from runtime.errors import ConfigurationError

SERVER_NAME_PATTERN = re.compile(r"[A-Za-z0-9]+([_-][A-Za-z0-9]+)*")


class ServerConfig(BaseModel):
    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True)

    command: str = ""
    args: list[str] = []
    env: dict[str, str] = Field(default={}, repr=False)
    cwd: str | None = None
    url: HttpUrl | None = Field(default=None, repr=False)
    headers: dict[str, str] = Field(default={}, repr=False)
    type: str = ""  # "sse" selects the older HTTP transport. Any other value is ignored.
    timeout: float = Field(default=60, gt=0, le=3600)  # In seconds. It applies to the startup and to each call.
    disabled: bool = False


def read_server_configs(path: Path) -> tuple[dict[str, ServerConfig], list[str]]:
    """Return the configurations of the valid, enabled servers by name, and a message for each error."""
    try:
        servers = json.loads(path.read_bytes())["mcpServers"].items()
    except FileNotFoundError:
        return {}, []
    except OSError as error:
        return {}, [f"{path} cannot be read ({error.strerror}): check its owner and permissions."]
    except ValueError as error:
        return {}, [f"{path} is not valid JSON ({error}): fix it and restart Pinyon."]
    except KeyError, TypeError, AttributeError:
        return {}, [f'{path} lists no servers: write it as {{"mcpServers": {{"name": {{"command": "…"}}}}}}.']
    configs = {}
    error_messages = []
    for name, fields in servers:
        try:
            config = _parse_server_config(name, fields)
        except ConfigurationError as error:
            error_messages.append(f"The server {name!r} in {path} is left out ({error}): fix it and restart Pinyon.")
            continue
        if not config.disabled:
            configs[name] = config
    return configs, error_messages


def _parse_server_config(name: str, fields: object) -> ServerConfig:
    """Validate one entry, or raise ConfigurationError. The error never includes a value, which may be a secret."""
    if not SERVER_NAME_PATTERN.fullmatch(name):
        raise ConfigurationError("a name takes letters and digits, with single - or _ between them")
    try:
        config = ServerConfig.model_validate(fields)
    except ValidationError as error:
        detail = error.errors()[0]
        reason = f"{detail['loc'][0]}: {detail['msg'].lower()}" if detail["loc"] else "it must be an object"
        raise ConfigurationError(reason) from None
    if bool(config.command) == bool(config.url):
        raise ConfigurationError('it needs either "command" or "url"')
    return config
