import os
import plistlib
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import launchd
from launchd.plist import ServiceDefinition
from launchd.service import get_services
from runtime.errors import ConfigurationError
from tests.fakes.launchctl import FakeLaunchctl

# These keys and types are from launchd.plist(5). launchd silently ignores a misspelled key.
PLIST_KEY_TYPES = {
    "Label": str,
    "ProgramArguments": list,
    "WorkingDirectory": str,
    "EnvironmentVariables": dict,
    "RunAtLoad": bool,
    "KeepAlive": bool,
    "ProcessType": str,
    "ExitTimeOut": int,
    "SoftResourceLimits": dict,
    "Umask": int,
    "StandardOutPath": str,
    "StandardErrorPath": str,
}
EXAMPLE_DEFINITION = ServiceDefinition(
    python_path=Path("/Users/you/pinyon/.venv/bin/python"),
    home=Path("/Users/you/.pinyon"),
    username="you",
    user_home=Path("/Users/you"),
    environment={},
)
RUNNABLE_DEFINITION = replace(EXAMPLE_DEFINITION, python_path=Path(sys.executable))


@pytest.fixture
def launchctl(tmp_path, monkeypatch):
    launchctl = FakeLaunchctl(tmp_path / "bin")
    monkeypatch.setenv("PATH", f"{launchctl.directory}:{os.environ['PATH']}")
    return launchctl


@pytest.fixture
def launch_agent(tmp_path, launchctl):
    return get_services(tmp_path / "user", tmp_path)[0]


def test_plist_has_only_valid_keys_and_no_secrets():
    environment = {"PATH": ".:/node/bin", "HF_HOME": "/models", "TELEGRAM_BOT_TOKEN": "1:secret"}
    definition = replace(EXAMPLE_DEFINITION, home=Path("/Users/you/a <b> & ü"), environment=environment)
    plist = plistlib.loads(definition.render_plist(is_system_daemon=False))
    assert {key: type(value) for key, value in plist.items()} == PLIST_KEY_TYPES
    assert plist["Label"] == "local.pinyon"
    assert plist["KeepAlive"] is True
    assert plist["ProcessType"] == "Interactive"
    variables = plist["EnvironmentVariables"]
    assert variables["PINYON_HOME"] == str(definition.home)
    assert variables["HF_HOME"] == "/models"
    assert variables["PATH"].startswith("/node/bin:/opt/homebrew/bin")
    daemon_plist_bytes = definition.render_plist(is_system_daemon=True)
    assert b"secret" not in daemon_plist_bytes
    assert plistlib.loads(daemon_plist_bytes) == plist | {"UserName": "you"}


def test_example_plist_matches_rendered_plist():
    example_bytes = Path(launchd.__file__).with_name("local.pinyon.plist").read_bytes()
    assert plistlib.loads(example_bytes) == plistlib.loads(EXAMPLE_DEFINITION.render_plist(is_system_daemon=False))


def test_list_protected_paths_reports_home_in_documents():
    assert EXAMPLE_DEFINITION.list_protected_paths() == []
    home = Path("/Users/you/Documents/p")
    assert replace(EXAMPLE_DEFINITION, home=home).list_protected_paths() == [home]


def test_reinstall_waits_for_bootout_and_loads_new_plist(launch_agent, launchctl):
    launch_agent.install_job(RUNNABLE_DEFINITION)
    launch_agent.install_job(replace(RUNNABLE_DEFINITION, home=Path("/elsewhere")))
    job = launchctl.jobs[launch_agent.service_target]
    assert job["plist"]["WorkingDirectory"] == "/elsewhere"
    assert "prints_until_unloaded" not in job
    state = launch_agent.get_state()
    assert state.is_running
    assert "process 102" in state.message
    assert not (launchctl.directory / "sudo.log").exists()


def test_install_enables_disabled_job_and_retries_bootstrap(launch_agent, launchctl):
    launchctl.update_state(is_disabled=True, bootstrap_failure_count=1)
    launch_agent.install_job(RUNNABLE_DEFINITION)
    assert launch_agent.get_state().is_running


def test_install_reports_persistent_bootstrap_failure(launch_agent, launchctl, monkeypatch):
    monkeypatch.setattr("launchd.service.time.sleep", lambda _: None)
    launchctl.update_state(bootstrap_failure_count=99)
    with pytest.raises(ConfigurationError, match=r"bootstrap .* status 5"):
        launch_agent.install_job(RUNNABLE_DEFINITION)


def test_restart_replaces_process_or_loads_unloaded_job(launch_agent, launchctl):
    launch_agent.install_job(RUNNABLE_DEFINITION)
    launch_agent.restart_job()
    assert launchctl.jobs[launch_agent.service_target]["pid"] == 102
    launchctl.update_state(jobs={})
    assert "not loaded" in launch_agent.get_state().message
    launch_agent.restart_job()
    assert launch_agent.get_state().is_running


def test_uninstall_removes_job_and_is_idempotent(launch_agent, launchctl):
    launch_agent.install_job(RUNNABLE_DEFINITION)
    launch_agent.uninstall_job()
    launch_agent.uninstall_job()
    assert launchctl.jobs == {}
    assert not launch_agent.plist_path.exists()


def test_only_daemon_installs_without_gui_session(tmp_path, launchctl):
    launchctl.update_state(has_session=False)
    launch_agent, launch_daemon = get_services(tmp_path / "user", tmp_path)
    with pytest.raises(ConfigurationError, match="--daemon"):
        launch_agent.install_job(RUNNABLE_DEFINITION)
    assert not launch_agent.plist_path.exists()
    launch_daemon.install_job(RUNNABLE_DEFINITION)
    launch_daemon.restart_job()
    assert launchctl.jobs["system/local.pinyon"]["plist"]["UserName"] == "you"
    assert launch_daemon.plist_path == tmp_path / "Library/LaunchDaemons/local.pinyon.plist"
    assert "install" in (launchctl.directory / "sudo.log").read_text().split()


def test_get_state_reports_missing_program(launch_agent):
    launch_agent.install_job(EXAMPLE_DEFINITION)
    state = launch_agent.get_state()
    assert not state.is_running
    assert "may have moved" in state.message
