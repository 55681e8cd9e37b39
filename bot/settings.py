"""Defines, loads and validates the settings.

The sources, in order of precedence, are the environment, `.env` in the working directory and `.env` in the home.
"""

import difflib
import os
import re
from ipaddress import ip_network
from pathlib import Path
from typing import Annotated, Any
from zoneinfo import ZoneInfo

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, HttpUrl, ValidationError
from tzlocal import get_localzone

from bot.env_file import DEFAULT_HOME, find_home, read_env
from runtime.errors import ConfigurationError

AGENT_TOKEN_PREFIX = "TELEGRAM_BOT_TOKEN_"
BOT_TOKEN_PATTERN = r"[0-9]+:[A-Za-z0-9_-]+"
BOT_TOKEN_FORMAT_HINT = "the token that @BotFather gave you, such as 123456:ABC-def"
MIN_MISSPELLING_SIMILARITY = 0.9  # An unknown variable that is this similar to a setting's name is reported as a typo.


def _validate_url(url: str) -> str:
    HttpUrl(url)
    return url.rstrip("/")


def _validate_host_or_network(host: str) -> str:
    return host.lower() if re.fullmatch(r"[\w.-]+", host) else str(ip_network(host, strict=False))


def _split_list(value: object) -> object:
    return re.findall(r"[^\s,;]+", value) if isinstance(value, str) else value


def _get_system_timezone() -> ZoneInfo:
    try:
        return get_localzone()
    except (KeyError, ValueError) as error:
        raise ConfigurationError(
            "This machine's time zone is unclear: set PINYON_TIMEZONE, such as Europe/Paris."
        ) from error


def _define_setting(variable_name: str, format_hint: str, **field_options: Any) -> Any:
    """Return a field that is read from `variable_name`. `format_hint` completes the error message "it must be ..."."""
    return Field(validation_alias=variable_name, description=format_hint, **field_options)


BotToken = Annotated[str, Field(pattern=f"^{BOT_TOKEN_PATTERN}$")]
Url = Annotated[str, AfterValidator(_validate_url)]
AbsolutePath = Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())]
UserIdList = Annotated[list[Annotated[int, Field(gt=0, lt=2**63)]], BeforeValidator(_split_list)]
HostList = Annotated[list[Annotated[str, AfterValidator(_validate_host_or_network)]], BeforeValidator(_split_list)]
OptionalModelName = Annotated[str, AfterValidator(lambda name: "" if name.lower() == "none" else name)]
Gigabytes = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class Settings(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", validate_by_name=True, validate_default=True, hide_input_in_errors=True
    )

    home: AbsolutePath = _define_setting("PINYON_HOME", "a directory", default=DEFAULT_HOME)
    timezone: ZoneInfo = _define_setting(
        "PINYON_TIMEZONE", "a zone's name, such as Europe/Paris", default_factory=_get_system_timezone
    )

    bot_token: BotToken | None = _define_setting("TELEGRAM_BOT_TOKEN", BOT_TOKEN_FORMAT_HINT, default=None, repr=False)
    agent_tokens: dict[str, BotToken] = Field(default_factory=dict, description=BOT_TOKEN_FORMAT_HINT, repr=False)
    allowed_users: UserIdList = _define_setting(
        "TELEGRAM_ALLOWED_USERS", "numeric user ids separated by commas", default=[]
    )
    api_url: Url = _define_setting(
        "TELEGRAM_API_URL", "an http:// or https:// address", default="https://api.telegram.org"
    )

    model: str | None = _define_setting("PINYON_MODEL", "a hub name or a directory", default=None)
    context_window: int | None = _define_setting(
        "PINYON_CONTEXT_WINDOW", "a number of tokens in plain digits, 1024 or more", default=None, ge=1024
    )
    cache_memory_gb: Gigabytes | None = _define_setting("PINYON_CACHE_MEMORY_GB", "a number, such as 7.5", default=None)
    cache_disk_gb: Gigabytes = _define_setting("PINYON_CACHE_DISK_GB", "a number, such as 7.5", default=20)
    wire_memory: bool = _define_setting("PINYON_WIRE_MEMORY", "true or false", default=False)

    model_url: Url | None = _define_setting(
        "PINYON_MODEL_URL", "an address such as http://127.0.0.1:8080/v1", default=None
    )
    model_api_key: str | None = _define_setting(
        "PINYON_MODEL_API_KEY", "the server's key, without spaces", default=None, repr=False, pattern="^[!-~]+$"
    )
    model_concurrency: int = _define_setting("PINYON_MODEL_CONCURRENCY", "a whole number, 1 or more", default=1, ge=1)
    model_warm: bool = _define_setting("PINYON_MODEL_WARM", "true or false", default=True)
    review: bool | None = _define_setting("PINYON_REVIEW", "true or false", default=None)
    model_sees_images: bool | None = _define_setting("PINYON_MODEL_SEES_IMAGES", "true or false", default=None)

    embedding_model: OptionalModelName = _define_setting(
        "PINYON_EMBEDDING_MODEL",
        "a hub name, a directory or none",
        default="sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    )
    whisper_model: str = _define_setting(
        "PINYON_WHISPER_MODEL", "a hub name or a directory", default="openai/whisper-small"
    )
    chroma_url: Url | None = _define_setting(
        "PINYON_CHROMA_URL", "an address such as http://127.0.0.1:8000", default=None
    )

    web: bool = _define_setting("PINYON_WEB", "true or false", default=False)
    search_url: Url | None = _define_setting(
        "PINYON_SEARCH_URL", "an address such as http://127.0.0.1:8888", default=None
    )
    web_local: HostList = _define_setting(
        "PINYON_WEB_LOCAL", "names, addresses or networks separated by commas: nas.local, 192.168.1.0/24", default=[]
    )

    watchdog_seconds: float = _define_setting(
        "PINYON_WATCHDOG_SECONDS", "a number of seconds, 1 or more", default=180, ge=1
    )

    @property
    def is_extraction_enabled(self) -> bool:
        """Whether background fact extraction runs.

        It defaults to `model_warm`: an owner who disables cache warming pays for tokens, so extra requests are opt-in.
        """
        return self.model_warm if self.review is None else self.review

    @property
    def bot_tokens(self) -> dict[str, str]:
        """All bot tokens, keyed by the name of their environment variable."""
        shared_tokens = {"TELEGRAM_BOT_TOKEN": self.bot_token} if self.bot_token else {}
        agent_tokens = {AGENT_TOKEN_PREFIX + agent.upper(): token for agent, token in self.agent_tokens.items()}
        return shared_tokens | agent_tokens


def to_agent_token_key(agent: str) -> str:
    """Return the key of `agent` in `Settings.agent_tokens`."""
    return agent.lower().replace("-", "_")


def get_bot_id(token: str) -> str:
    return token.partition(":")[0]


def get_format_hints() -> dict[str, str]:
    """Return a description of each setting's valid values, keyed by the name of its environment variable."""
    fields = Settings.model_fields.values()
    return {str(field.validation_alias): str(field.description) for field in fields if field.validation_alias}


def load_settings() -> Settings:
    """Read and validate the settings.

    Raises:
        ConfigurationError: If a setting is invalid or misspelled, or a `.env` file cannot be read.
    """
    values: dict[str, object] = {}
    agent_tokens = {}
    for name, value in read_explicit_settings().items():
        if name.startswith(AGENT_TOKEN_PREFIX):
            agent_tokens[name.removeprefix(AGENT_TOKEN_PREFIX).lower()] = value
        else:
            values[name] = value
    try:
        return Settings.model_validate(values | {"agent_tokens": agent_tokens, "PINYON_HOME": find_home()})
    except ValidationError as error:
        # The message omits the value, because it may be a secret that was pasted on the wrong line.
        location = error.errors()[0]["loc"]
        name = AGENT_TOKEN_PREFIX + str(location[1]).upper() if location[0] == "agent_tokens" else str(location[0])
        format_hint = get_format_hints().get(name, BOT_TOKEN_FORMAT_HINT)
        raise ConfigurationError(f"{name} is not valid: it must be {format_hint}.") from None


def read_explicit_settings() -> dict[str, str]:
    """Return the unvalidated values of the settings that are set, except PINYON_HOME, keyed by variable name.

    An empty environment variable overrides the `.env` files and restores the default.

    Raises:
        ConfigurationError: If a setting's name is misspelled, or a `.env` file cannot be read.
    """
    setting_names = get_format_hints().keys()
    variables = read_env(find_home()) | read_env(Path.cwd()) | dict(os.environ)
    values = {
        name: value.strip()
        for name, value in variables.items()
        if name in setting_names or name.startswith(AGENT_TOKEN_PREFIX)
    }
    for name in variables.keys() - values.keys():
        if suggestions := difflib.get_close_matches(name, setting_names, n=1, cutoff=MIN_MISSPELLING_SIMILARITY):
            raise ConfigurationError(f"{name} is not a setting: did you mean {suggestions[0]}?")
    return {name: value for name, value in values.items() if value and name != "PINYON_HOME"}
