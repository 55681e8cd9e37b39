"""The diagnostic checks of `pinyon doctor`. Each warning or failure states its fix."""

import re
import shlex
import shutil
import sqlite3
import subprocess
import sys
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from agents.personas import PersonaRegistry
from agents.skills import SkillRegistry
from bot.channels.telegram.bot_info import fetch_bot_info
from bot.control.client import ControlClient
from bot.control.locks import Rank, is_rank_locked
from bot.daemon.restarts import RestartTracker
from bot.settings import Settings, to_agent_token_key
from engine import catalog
from engine.memory_plan import GIB
from engine.model import ModelError
from launchd.service import get_services
from memory.agent_renamer import AgentRenamer
from memory.database import Database, check_database
from memory.home import ENV_FILE_NAME, Home, iter_encoding_warnings
from memory.repositories.users import UserRepository
from memory.store import Store
from runtime.environment import build_base_environment
from runtime.errors import ActionableError

LOW_DISK_THRESHOLD_BYTES = 5 * GIB
CRITICAL_DISK_THRESHOLD_BYTES = GIB // 4

type Severity = Literal["ok", "warn", "FAIL"]


@dataclass(frozen=True)
class CheckResult:
    """One line of the report."""

    severity: Severity
    component: str
    message: str


async def run_checks(load_settings: Callable[[], Settings], *, quick: bool) -> AsyncIterator[CheckResult]:
    """Yield the result of every check. `quick` skips the checks that load the search index and the model."""
    try:
        settings = load_settings()
    except ActionableError as error:
        yield CheckResult("FAIL", "settings", str(error))
        return
    home = Home(settings.home)
    yield CheckResult("ok", "settings", f"They are valid, and the home is {home.root}.")
    async for result in _check_bots(settings):
        yield result

    database_result = _check_database(home)
    memory_result = _check_model_memory(settings)
    for result in (
        *_check_env_permissions(home),
        *_check_agents(settings),
        memory_result,
        _check_disk_space(home),
        database_result,
        _check_service(home),
        *_check_power_settings(),
    ):
        yield result

    if database_result.severity == "ok":
        if home.database_path.exists():
            for result in check_orphaned_agents(home):
                yield result
        if settings.bot_tokens and not (settings.allowed_users or _is_paired(home)):
            hint = "run `pinyon pair`, or set TELEGRAM_ALLOWED_USERS"
            yield CheckResult("warn", "telegram", f"Nobody is admitted yet: {hint}.")
    if not quick and database_result.severity != "FAIL":
        async for result in _run_host_checks(settings, include_model=memory_result.severity == "ok"):
            yield result


async def _check_bots(settings: Settings) -> AsyncIterator[CheckResult]:
    if not settings.bot_tokens:
        yield CheckResult("warn", "telegram", "There is no bot token: `pinyon run` on a terminal sets one up.")
    for variable, token in settings.bot_tokens.items():
        try:
            bot_info = await fetch_bot_info(token, settings.api_url)
        except ActionableError as error:
            yield CheckResult("FAIL", variable, str(error))
            continue
        yield CheckResult("ok", variable, f"It belongs to @{bot_info.username}.")
        if bot_info.webhook_url:
            hint = "stop the program that set it and call deleteWebhook, or use another bot"
            yield CheckResult("FAIL", variable, f"A webhook takes this bot's messages: {hint}.")
        if not bot_info.can_read_group_messages:
            hint = "send /setprivacy to @BotFather, choose Disable, and add the bot to each group again"
            yield CheckResult("warn", variable, f"Privacy mode hides @mentions in groups: {hint}.")
        if bot_info.has_topics and bot_info.can_users_create_topics:
            hint = "turn on “Disallow users to create new threads” in the bot's settings at @BotFather"
            yield CheckResult("warn", variable, f"In threaded mode each message can start a new conversation: {hint}.")


def _check_env_permissions(home: Home) -> Iterator[CheckResult]:
    for path in {Path.cwd() / ENV_FILE_NAME, home.env_file}:
        if path.is_file() and path.stat().st_mode & 0o077:
            yield CheckResult("warn", "settings", f"Other users may read {path}: run `chmod 600` on it.")


def _check_agents(settings: Settings) -> Iterator[CheckResult]:
    """Check the personas, including those that a bot token refers to, the skills, and the files' encodings."""
    home = Home(settings.home)
    personas = PersonaRegistry(home)
    personas.install_starters()
    names_without_persona = settings.agent_tokens.keys() - set(map(to_agent_token_key, personas.list_names()))
    for name in [*personas.list_names(), *names_without_persona]:
        try:
            personas.get(name)
        except ActionableError as error:
            yield CheckResult("FAIL", "agents", str(error))
        else:
            yield CheckResult("ok", "agents", f"The persona of {name} is valid.")
    for error_message in SkillRegistry(home).list_errors():
        yield CheckResult("warn", "skills", error_message)
    for warning in iter_encoding_warnings(home):
        yield CheckResult("warn", "files", warning)


def check_orphaned_agents(home: Home) -> Iterator[CheckResult]:
    """Warn about agents that have conversations but no directory, which a manual rename of the directory causes."""
    personas = PersonaRegistry(home)
    prompts_by_agent = {}
    for name in personas.list_names():
        with suppress(ActionableError):
            prompts_by_agent[name] = personas.get(name).prompt
    with closing(Database(home.database_path, read_only=True)) as db:
        orphaned_agents = AgentRenamer(db, home).find_orphaned_agents(prompts_by_agent)
    for old_name, new_name in orphaned_agents.items():
        command = shlex.join(["pinyon", "rename-agent", old_name, new_name or "NEW"])
        if new_name:
            message = f"The directory of {old_name} is now {new_name}, without its memory: run `{command}`."
        else:
            message = f"{old_name} has memory but no directory: if that was renamed to NEW, run `{command}`."
        yield CheckResult("warn", "agents", message)


def _check_model_memory(settings: Settings) -> CheckResult:
    """Check that the model is downloaded, and that it fits in memory together with its context window."""
    if settings.model_url:
        return CheckResult("ok", "memory", "The model runs on a server and takes none here.")
    model_name = settings.model or catalog.select_default_model()
    total_gib = catalog.get_total_memory_bytes() / GIB
    if not catalog.fits_in_memory(model_name):
        hint = f"set PINYON_MODEL={catalog.select_default_model()}"
        return CheckResult("FAIL", "memory", f"{model_name} does not fit this machine: {hint}.")
    model_directory = catalog.find_local_directory(model_name)
    if not model_directory:
        hint = "check the name, and `pinyon run` downloads it"
        return CheckResult("warn", "model", f"{model_name} is not on this disk: {hint}.")
    cache_bytes = None if settings.cache_memory_gb is None else int(settings.cache_memory_gb * 10**9)
    try:
        plan = catalog.plan_host_memory(
            catalog.estimate_footprint(model_directory), settings.context_window, cache_bytes
        )
    except ModelError as error:
        return CheckResult("FAIL", "memory", str(error))
    message = f"{model_name} fits in {total_gib:.0f} GB with a window of {plan.context_window:,} tokens."
    return CheckResult("ok", "memory", message)


def _check_disk_space(home: Home) -> CheckResult:
    free_bytes = shutil.disk_usage(home.root).free
    if free_bytes >= LOW_DISK_THRESHOLD_BYTES:
        return CheckResult("ok", "disk", f"{free_bytes / GIB:.0f} GB are free.")
    severity: Severity = "FAIL" if free_bytes < CRITICAL_DISK_THRESHOLD_BYTES else "warn"
    hint = f"free some disk space; {home.cache_directory} is safe to delete, and PINYON_CACHE_DISK_GB caps it"
    return CheckResult(severity, "disk", f"Only {free_bytes / GIB:.1f} GB are free: {hint}.")


def _check_database(home: Home) -> CheckResult:
    if not home.database_path.exists():
        return CheckResult("ok", "database", "It will be created at the first start.")
    try:
        check_database(home.database_path)
    except ActionableError as error:
        return CheckResult("FAIL", "database", str(error))
    except sqlite3.Error as error:
        return CheckResult("FAIL", "database", f"It cannot be read ({error}): check its permissions and the disk.")
    newest_backup = max((path.name for path in home.list_daily_backups()), default="none yet")
    return CheckResult("ok", "database", f"It is intact. Newest daily copy: {newest_backup}.")


def _is_paired(home: Home) -> bool:
    """Return whether the home has an owner."""
    if not home.database_path.exists():
        return False
    with closing(Store(home.database_path, read_only=True)) as store:
        return UserRepository(store, []).owner_id is not None


def _check_service(home: Home) -> CheckResult:
    if crash_loop_message := RestartTracker(home.root).read_last_run().crash_loop_message:
        return CheckResult("FAIL", "service", crash_loop_message)
    for service in get_services(Path.home()):
        if service.plist_path.exists():
            state = service.get_state()
            return CheckResult("ok" if state.is_running else "FAIL", "service", state.message)
    daemon_state = "running" if is_rank_locked(home.root, Rank.DAEMON) else "not running"
    if not shutil.which("launchctl"):
        message = f"Pinyon is {daemon_state}. There is no launchd here; the docs give a systemd unit."
        return CheckResult("ok", "service", message)
    message = f"Pinyon is {daemon_state}, and nothing will restart it: run `pinyon service install`."
    return CheckResult("warn", "service", message)


def _check_power_settings() -> Iterator[CheckResult]:
    """Check the macOS settings that could leave Pinyon stopped: system sleep, automatic restart and FileVault."""
    if not shutil.which("pmset"):
        yield CheckResult("ok", "sleep", f"Its settings are checked on macOS only, and this is {sys.platform}.")
        return
    power_settings = dict(re.findall(r"^\s*(\w+)\s+(\d+)", _capture_stdout("pmset", "-g"), re.MULTILINE))
    if power_settings.get("sleep", "0") == "0":
        yield CheckResult("ok", "sleep", "The Mac does not sleep by itself.")
    else:
        yield CheckResult("warn", "sleep", "The Mac may sleep while Pinyon is stopped: run `sudo pmset -a sleep 0`.")
    if power_settings.get("autorestart") == "0":
        yield CheckResult("warn", "sleep", "The Mac stays off after a power cut: run `sudo pmset -a autorestart 1`.")
    if shutil.which("fdesetup") and "is On" in _capture_stdout("fdesetup", "status"):
        hint = "unlock it after each restart, or turn FileVault off in System Settings"
        yield CheckResult("warn", "sleep", f"FileVault holds a restarted Mac at the password prompt: {hint}.")


def _capture_stdout(*command: str) -> str:
    """Run `command` in an environment without secrets, and return its stdout regardless of the exit code."""
    return subprocess.run(
        command, capture_output=True, text=True, errors="replace", check=False, env=build_base_environment()
    ).stdout


async def _run_host_checks(settings: Settings, *, include_model: bool) -> AsyncIterator[CheckResult]:
    """Have the host check the search index and, if `include_model` is true, run the model's self-test."""
    async with ControlClient(settings, Rank.CHAT if include_model else Rank.COMMAND) as client:
        try:
            index_status = await client.call_operation("check_index")
        except ActionableError as error:
            yield CheckResult("FAIL", "index", str(error))
        else:
            yield CheckResult("ok", "index", f"Search is {index_status}.")
        if not include_model:
            return
        try:
            selftest_results = await client.call_operation("check_model")
        except ActionableError as error:
            yield CheckResult("FAIL", "model", str(error))
            return
        for result in selftest_results:
            # Agents can still chat with a model that cannot call tools.
            failure_severity: Severity = "warn" if result["name"] == "tool call" else "FAIL"
            yield CheckResult("ok" if result["ok"] else failure_severity, result["name"], result["detail"])
