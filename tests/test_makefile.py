"""`make run` with fake python3 and uv executables, which run the Makefile's interpreter check and install nothing."""

import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

PROJECT_ROOT = Path(__file__).parents[1]
# One script acts as both python and uv. A file named "offline" makes every installation fail.
FAKE_EXECUTABLE = """#!{python} -IS
import os, shutil, sys
from pathlib import Path

def create_venv(directory, interpreter):
    shutil.rmtree(directory, ignore_errors=True)
    Path(directory, "bin").mkdir(parents=True)
    Path(directory, "bin/python").symlink_to(Path(interpreter).resolve())

arguments = sys.argv[1:]
if arguments[0] == "-c":
    import sysconfig
    sysconfig.get_config_vars()
    sys.version_info = (3, {minor_version}, 0)
    os.uname = lambda: os.uname_result(("Darwin", "", "{darwin_version}.1.0", "", "{machine}"))
    exec(arguments[1])
elif arguments[:2] == ["-m", "venv"]:
    create_venv(arguments[-1], __file__)
elif arguments[0] == "venv":
    request = arguments[arguments.index("--python") + 1]
    create_venv(arguments[-1], shutil.which(request) or shutil.which("python" + request) or sys.exit("no interpreter"))
elif Path("offline").exists():
    sys.exit("no network")
elif "constraints.txt" not in arguments and not arguments[-1].startswith("uv=="):
    sys.exit("no pinned version")
elif arguments[:2] == ["-m", "pip"]:
    Path(".uv/bin/uv").symlink_to(Path(__file__).resolve())
else:
    Path(".venv/bin/pinyon").write_text("#!/bin/sh\\necho " + Path(".venv/bin/python").resolve().name)
    Path(".venv/bin/pinyon").chmod(0o755)
"""


class Checkout:
    """A directory with the Makefile, on a Mac that has Python 3.9 and no uv."""

    def __init__(self, directory):
        self.directory = directory
        self.bin_directory = directory / "bin"
        self.bin_directory.mkdir()
        for command in ("make", "touch", "rm", "cat", "grep"):
            (self.bin_directory / command).symlink_to(shutil.which(command))
        for file_name in ("Makefile", ".python-version", "pyproject.toml", "constraints.txt"):
            shutil.copy(PROJECT_ROOT / file_name, directory)
        self.add_executable("python3", minor_version=9)

    def add_executable(self, name, minor_version=14, machine="arm64", darwin_version=23):
        path = self.bin_directory / name
        path.write_text(
            FAKE_EXECUTABLE.format(
                python=sys.executable, minor_version=minor_version, machine=machine, darwin_version=darwin_version
            )
        )
        path.chmod(0o755)
        return path

    def run_make(self, *arguments):
        environment = {"PATH": str(self.bin_directory)}
        command = ["make", "run", *arguments]
        return subprocess.run(command, cwd=self.directory, env=environment, capture_output=True, text=True)


@pytest.fixture
def checkout(tmp_path):
    checkout = Checkout(tmp_path)
    checkout.add_executable("python3.14")
    return checkout


def test_make_run_bootstraps_uv_and_retries_after_a_failure(checkout, tmp_path):
    (tmp_path / "offline").touch()
    result = checkout.run_make()
    assert result.returncode
    assert "no network" in result.stderr
    assert "UV=uv" in result.stderr
    (tmp_path / "offline").unlink()
    assert checkout.run_make().stdout == "python3.14\n"


def test_make_run_recreates_a_venv_whose_first_install_failed(checkout, tmp_path):
    checkout.add_executable("uv")
    (tmp_path / "offline").touch()
    assert "no network" in checkout.run_make("UV=uv").stderr
    (tmp_path / ".venv/leftover").touch()
    (tmp_path / "offline").unlink()
    assert checkout.run_make("UV=uv").stdout == "python3.14\n"
    assert not (tmp_path / ".venv/leftover").exists()
    assert not (tmp_path / ".uv").exists()


def test_make_run_recreates_a_venv_with_an_older_python(checkout, tmp_path):
    old_python = checkout.add_executable("python3.11", minor_version=11)
    subprocess.run([old_python, "-m", "venv", ".venv"], cwd=tmp_path, check=True)
    (tmp_path / ".venv/installed").touch()
    assert checkout.run_make().stdout == "python3.14\n"


def test_make_run_recreates_a_venv_whose_python_was_removed(checkout):
    custom_python = checkout.add_executable("custom-python")
    assert checkout.run_make(f"PYTHON={custom_python}").stdout == "custom-python\n"
    custom_python.unlink()
    assert checkout.run_make().stdout == "python3.14\n"


@pytest.mark.parametrize("changed_file", ["pyproject.toml", "constraints.txt"])
def test_make_run_keeps_a_working_venv_when_an_upgrade_fails(checkout, tmp_path, changed_file):
    assert checkout.run_make().stdout == "python3.14\n"
    (tmp_path / "offline").touch()
    assert "no network" in checkout.run_make(f"--what-if={changed_file}").stderr
    assert checkout.run_make().stdout == "python3.14\n"


@pytest.mark.parametrize(
    "properties", [{"minor_version": 13}, {"minor_version": 15}, {"darwin_version": 22}, {"machine": "x86_64"}]
)
def test_make_run_rejects_an_unsupported_interpreter(checkout, tmp_path, properties):
    checkout.add_executable("custom-python", **properties)
    result = checkout.run_make("PYTHON=custom-python")
    assert result.returncode
    assert "needs Python 3.14" in result.stderr
    assert "macOS 14" in result.stderr
    assert not (tmp_path / ".venv/bin/pinyon").exists()


def test_constraints_pin_every_dependency_and_contain_no_url():
    text = (PROJECT_ROOT / "constraints.txt").read_text()
    assert "://" not in text
    pinned_versions = dict(re.findall(r"^([\w.-]+)==(\S+)", text, re.MULTILINE))
    project = tomllib.loads((PROJECT_ROOT / "pyproject.toml").read_text())["project"]
    for requirement in map(Requirement, [*project["dependencies"], *project["optional-dependencies"]["dev"], "uv"]):
        assert pinned_versions[canonicalize_name(requirement.name)] in requirement.specifier
