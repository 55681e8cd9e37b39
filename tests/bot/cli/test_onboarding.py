"""Pairing, model selection and the setup wizard of `pinyon run`."""

import asyncio
import json
import plistlib
import re
from unittest.mock import Mock

import pytest

from bot.cli import models, onboarding
from bot.env_file import read_env
from bot.settings import Settings
from engine import catalog
from tests.harness.cli import REPOSITORY_ROOT


def extract_pairing_code(output):
    return re.search(r"code (\S+)", output)[1]


async def test_pair_admits_owner_before_start_and_second_user_after(cli_harness):
    cli_harness.env["TELEGRAM_ALLOWED_USERS"] = None
    result = await cli_harness.run("pair", TELEGRAM_BOT_TOKEN=None)
    assert result.exit_code == 1
    assert result.stdout == ""
    assert "no bot" in result.stderr

    owner_invitation = (await cli_harness.run("pair")).stdout
    assert "become the owner" in owner_invitation
    assert "pinyon run" in owner_invitation
    await cli_harness.start_daemon()
    await cli_harness.owner.send_and_wait(extract_pairing_code(owner_invitation))

    user_invitation = (await cli_harness.run("pair")).stdout
    assert "owner" not in user_invitation
    assert "pinyon run" not in user_invitation
    await cli_harness.bot.get_private_user(8, "Bob").send_and_wait(extract_pairing_code(user_invitation))
    user_lines = (await cli_harness.owner.send_and_wait("/people")).splitlines()
    assert [(line.split()[0], "(owner)" in line) for line in user_lines[:2]] == [("7", True), ("8", False)]


async def test_run_resumes_setup_that_stopped_before_pairing(cli_harness):
    terminal = await cli_harness.start_in_terminal("run", TELEGRAM_ALLOWED_USERS=None)
    await terminal.expect_output("minutes)")
    await cli_harness.owner.send_and_wait(extract_pairing_code(terminal.output))
    assert await cli_harness.owner.send_and_wait("hello") == "You said hello"
    assert "agents: assistant, coder, researcher\n" in (await cli_harness.run("status")).stdout


async def test_setup_wizard_pairs_owner_and_installs_working_service(cli_harness, launchctl):
    terminal = await cli_harness.start_in_terminal("run", TELEGRAM_BOT_TOKEN=None, TELEGRAM_ALLOWED_USERS=None)
    await terminal.expect_output("[y/N]", then_send="y\n")
    await terminal.expect_output("Paste the token", then_send="123:wrong\n")
    await terminal.expect_output("Paste the token", then_send=f"{cli_harness.bot.token}\n")
    await terminal.expect_output("minutes)")
    cli_harness.owner.send_text("/start " + re.search(r"start=([\d-]+)", terminal.output)[1])
    await terminal.expect_output("search the web", then_send="y\n")
    await terminal.expect_output("as a service", then_send="y\n")
    await terminal.expect_output("at boot", then_send="n\n")
    assert await terminal.process.wait() == 0, terminal.output
    assert cli_harness.owner.received_texts
    assert (cli_harness.home / ".env").stat().st_mode & 0o777 == 0o600
    saved_settings = read_env(cli_harness.home)
    assert saved_settings["PINYON_WEB"] == "true"
    assert saved_settings["TELEGRAM_API_URL"] == cli_harness.telegram.url

    # Start the job as launchd would, configured only by the plist and the home directory.
    [plist] = [job["plist"] for job in launchctl.jobs.values()]
    environment = plist["EnvironmentVariables"] | {
        "PYTHONPATH": str(REPOSITORY_ROOT),
        "TELEGRAM_API_URL": cli_harness.telegram.url,
    }
    service_process = await asyncio.create_subprocess_exec(
        *plist["ProgramArguments"], cwd=plist["WorkingDirectory"], env=environment
    )
    cli_harness.processes.append(service_process)
    cli_harness.owner.send_text("hello")
    await cli_harness.owner.wait_for_reply("You said hello")

    assert plistlib.loads((await cli_harness.run("service", "install", "--print")).stdout.encode()) == plist
    assert '"daemon_started"' in (await cli_harness.run("service", "logs")).stdout
    subcommands = ("restart", "status", "uninstall", "status")
    exit_codes = [(await cli_harness.run("service", subcommand)).exit_code for subcommand in subcommands]
    assert exit_codes == [0, 0, 0, 1]
    assert launchctl.jobs == {}


@pytest.mark.parametrize(("load_error", "expected_warning_count"), [(None, 0), (OSError, 1)])
def test_select_model_warns_once_if_openblas_is_missing(
    tmp_path, monkeypatch, capsys, load_error, expected_warning_count
):
    monkeypatch.setattr(catalog, "is_cpu_backend", lambda: True)
    monkeypatch.setattr("ctypes.CDLL", Mock(side_effect=load_error))
    models._warn_if_openblas_missing.cache_clear()
    models.select_model(models.select_model(Settings(home=tmp_path)))
    assert capsys.readouterr().err.count("libopenblas0") == expected_warning_count


def test_low_memory_mac_gets_smaller_model_and_reduced_window_offer(tmp_path, monkeypatch, capsys):
    from tests.fakes.tiny_qwen import TEXT_CONFIG

    monkeypatch.setattr(catalog, "is_cpu_backend", lambda: False)
    monkeypatch.setattr(catalog, "get_total_memory_bytes", lambda: 24 * 2**30)
    settings = models.select_model(Settings(home=tmp_path))
    assert settings.model == "mlx-community/Qwen3.5-9B-4bit"
    assert settings.model in capsys.readouterr().err

    (tmp_path / "config.json").write_text(json.dumps(TEXT_CONFIG | {"max_position_embeddings": 262_144}))
    monkeypatch.setattr("click.termui.visible_prompt_func", lambda _: "quick")
    assert onboarding.prompt_context_window(settings, tmp_path).context_window == 65_536
    assert "262,144 tokens" in capsys.readouterr().out
    assert read_env(tmp_path) == {"PINYON_MODEL": settings.model, "PINYON_CONTEXT_WINDOW": "65536"}
