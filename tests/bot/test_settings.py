import os
import random
import re
from pathlib import Path

import pytest

from bot.cli import root_group
from bot.env_file import read_env, write_env
from bot.settings import AGENT_TOKEN_PREFIX, Settings, get_format_hints, load_settings
from runtime.errors import ConfigurationError

REPOSITORY_ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    for name in list(os.environ):
        if name.startswith(("PINYON_", "TELEGRAM_")):
            monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / ".pinyon").mkdir()
    return tmp_path / ".pinyon"


def test_precedence_is_environment_then_working_directory_then_home(tmp_path, monkeypatch):
    (tmp_path / "other").mkdir()
    Path("other/.env").write_text("PINYON_MODEL=home\nPINYON_WHISPER_MODEL=home\nTELEGRAM_BOT_TOKEN=1:home\n")
    Path(".env").write_text("PINYON_HOME=other\nPINYON_MODEL=cwd\nPINYON_WHISPER_MODEL=cwd\nTELEGRAM_BOT_TOKEN=\n")
    monkeypatch.setenv("PINYON_MODEL", "environment")
    settings = load_settings()
    assert settings.model == "environment"
    assert settings.whisper_model == "cwd"
    assert settings.bot_token == "1:home"
    assert settings.home == tmp_path / "other"

    monkeypatch.setenv("TELEGRAM_BOT_TOKEN", "")
    assert load_settings().bot_token is None


def test_load_settings_accepts_env_file_syntax_variants():
    lines = [
        "export TELEGRAM_BOT_TOKEN_Coder = '12:ab-C' # the coder's",
        "telegram_allowed_users=7, 8;9,",
        'PINYON_MODEL_API_KEY="a${HOME}#b"',
        "PINYON_MODEL_URL=http://127.0.0.1:1/v1/",
        "PINYON_EMBEDDING_MODEL=None",
        "ANOTHER_PROGRAMS=setting",
    ]
    Path(".env").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    settings = load_settings()
    assert settings.agent_tokens == {"coder": "12:ab-C"}
    assert settings.allowed_users == [7, 8, 9]
    assert settings.model_api_key == "a${HOME}#b"
    assert settings.model_url == "http://127.0.0.1:1/v1"
    assert settings.embedding_model == ""
    assert "ab-C" not in repr(settings)
    assert "#b" not in repr(settings)


@pytest.mark.parametrize(
    ("line", "expected_message"),
    [
        ("TELEGRAM_BOT_TOKEN=hunter2", "TELEGRAM_BOT_TOKEN is not valid"),
        ("TELEGRAM_BOT_TOKEN_CODER=hunter2", "TELEGRAM_BOT_TOKEN_CODER is not valid"),
        ("TELEGRAM_ALLOWED_USERS=7,@hunter2", "numeric user ids"),
        ("TELEGRAM_ALLOWED_USERS=-5", "numeric user ids"),
        ("PINYON_CONTEXT_WINDOW=64k", "plain digits"),
        ("PINYON_CACHE_DISK_GB=nan", "PINYON_CACHE_DISK_GB"),
        ("PINYON_MODEL_URL=localhost:8080", "PINYON_MODEL_URL"),
        ("PINYON_TIMEZONE=Mars/Olympus", "Europe/Paris"),
        ("PINYON_TIMEZONE=Europe", "Europe/Paris"),
        ("PINYON_TIMEZONE=../x", "Europe/Paris"),
        ("PINYON_HOME=~nobody-of-this-name/x", "PINYON_HOME"),
        ("TELEGRAM_ALLOWED_USER=7", "did you mean TELEGRAM_ALLOWED_USERS"),
        ("# a\n\n\nTELEGRAM_BOT_TOKEN: 1:hunter2", "Line 4 of"),
        ("1:hunter2", "Line 1 of"),
        ("PINYON_MODEL=caf\udce9", "save it again as UTF-8"),
    ],
)
def test_invalid_setting_raises_one_line_error_without_value(line, expected_message):
    Path(".env").write_bytes(line.encode(errors="surrogateescape"))
    with pytest.raises(ConfigurationError, match=expected_message) as exc_info:
        load_settings()
    assert "hunter2" not in str(exc_info.value)
    assert "\n" not in str(exc_info.value)


def test_write_env_round_trips_values_and_preserves_other_lines(home):
    (home / ".env").write_text("# comment\nUNRELATED=1")
    rng = random.Random(1)
    for _ in range(200):
        value = "".join(rng.choices("ab \\'\"#$={}ü:/", k=rng.randint(1, 8)))
        write_env(home, {"PINYON_MODEL": value})
        assert read_env(home) == {"UNRELATED": "1", "PINYON_MODEL": value}
    assert (home / ".env").read_text().startswith("# comment\n")
    assert (home / ".env").stat().st_mode & 0o777 == 0o600


def test_env_example_lists_every_setting_and_keeps_defaults(home):
    example = (REPOSITORY_ROOT / ".env.example").read_text()
    listed_names = set(re.findall(r"^#?(\w+)=", example, re.MULTILINE))
    assert listed_names == {*get_format_hints(), AGENT_TOKEN_PREFIX + "CODER"}

    Path(".env").write_text(example)
    assert load_settings() == Settings(home=home)

    uncommented_example = re.sub(r"^#(?=\w+=)", "", example, flags=re.MULTILINE)
    Path(".env").write_text(uncommented_example)
    assert load_settings().context_window == 65536


def test_docs_list_every_setting():
    page = (REPOSITORY_ROOT / "docs/settings.md").read_text()
    documented_names = set(re.findall(r"^\| `([A-Z_<>]+)`", page, re.MULTILINE))
    assert documented_names == {*get_format_hints(), AGENT_TOKEN_PREFIX + "<AGENT>"}


def test_docs_list_every_command_and_option():
    commands = dict(root_group.commands)
    service_group = commands.pop("service")
    commands |= {f"service {name}": command for name, command in service_group.commands.items()}
    expected_options = {
        name: {flag for parameter in command.params for flag in parameter.opts if flag.startswith("--")}
        for name, command in commands.items()
    }
    page = (REPOSITORY_ROOT / "docs/settings.md").read_text()
    rows = re.findall(r"^\| `pinyon ([a-z][a-z -]*?[a-z])( [\[A-Z][^`]*)?`", page, re.MULTILINE)
    documented_options = {name: set(re.findall(r"--[a-z]+", usage)) for name, usage in rows}
    assert documented_options == expected_options
