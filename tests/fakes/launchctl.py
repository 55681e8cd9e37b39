"""A fake launchctl with the real exit codes and an asynchronous bootout.

`FakeLaunchctl(directory)` installs it, and a sudo that only logs and runs its command, in a directory for the PATH.
The executable runs this file with `python -I -S`, so the file may import only the standard library.
"""

import json
import os
import plistlib
import sys
from pathlib import Path

BOOTOUT_PRINT_COUNT = 2  # After `bootout`, a job stays loaded for this many `print` commands.

PERMISSION_DENIED_EXIT_CODE = 1
NO_SUCH_PROCESS_EXIT_CODE = 3
IO_ERROR_EXIT_CODE = 5
NOT_FOUND_EXIT_CODE = 113
DISABLED_EXIT_CODE = 119
NO_SESSION_EXIT_CODE = 125


class FakeLaunchctl:
    def __init__(self, directory):
        self.directory = directory
        directory.mkdir()
        self.state_path = directory / "state.json"
        state = {"jobs": {}, "last_pid": 100, "has_session": True, "is_disabled": False, "bootstrap_failure_count": 0}
        self.state_path.write_text(json.dumps(state))
        self.install_executable("launchctl", f'exec "{sys.executable}" -I -S "{__file__}" "{self.state_path}" "$@"')
        self.install_executable("sudo", f'echo "$1" >> "{directory}/sudo.log"; AS_ROOT=1 exec "$@"')

    def install_executable(self, name, script):
        path = self.directory / name
        path.write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)

    @property
    def jobs(self):
        return json.loads(self.state_path.read_text())["jobs"]

    def update_state(self, **changes):
        state = json.loads(self.state_path.read_text())
        self.state_path.write_text(json.dumps(state | changes))


def run_subcommand(state, subcommand, *arguments):
    """Apply one launchctl command to `state`, and return its exit code."""
    target = f"{arguments[0]}/{Path(arguments[1]).stem}" if subcommand == "bootstrap" else arguments[-1]
    job = state["jobs"].get(target)
    if target.startswith("gui/") and not state["has_session"]:
        return NO_SESSION_EXIT_CODE
    if target.startswith("system/") and subcommand != "print" and "AS_ROOT" not in os.environ:
        return PERMISSION_DENIED_EXIT_CODE
    if subcommand == "enable":
        state["is_disabled"] = False
        return 0
    if subcommand == "bootstrap":
        return bootstrap_job(state, target, Path(arguments[1]))
    if not job:
        return NO_SUCH_PROCESS_EXIT_CODE if subcommand == "bootout" else NOT_FOUND_EXIT_CODE
    if subcommand == "bootout":
        job["prints_until_unloaded"] = BOOTOUT_PRINT_COUNT
    elif subcommand == "kickstart" and "-k" in arguments:
        job["pid"] = allocate_pid(state)
    elif subcommand == "print":
        print_job(state, target)
    return 0


def bootstrap_job(state, target, plist_path):
    if state["is_disabled"]:
        return DISABLED_EXIT_CODE
    is_writable_by_others = plist_path.stat().st_mode & 0o022
    if target in state["jobs"] or is_writable_by_others:
        return IO_ERROR_EXIT_CODE
    if state["bootstrap_failure_count"]:
        state["bootstrap_failure_count"] -= 1
        return IO_ERROR_EXIT_CODE
    plist = plistlib.loads(plist_path.read_bytes())
    state["jobs"][target] = {"pid": allocate_pid(state), "program": plist["ProgramArguments"][0], "plist": plist}
    return 0


def print_job(state, target):
    job = state["jobs"][target]
    status = f"state = running\n\tpid = {job['pid']}" if Path(job["program"]).exists() else "last exit code = 78"
    print(f"{target} = {{\n\t{status}\n}}")
    if "prints_until_unloaded" in job:
        job["prints_until_unloaded"] -= 1
        if not job["prints_until_unloaded"]:
            del state["jobs"][target]


def allocate_pid(state):
    state["last_pid"] += 1
    return state["last_pid"]


def main():
    state_path = Path(sys.argv[1])
    state = json.loads(state_path.read_text())
    exit_code = run_subcommand(state, *sys.argv[2:])
    state_path.write_text(json.dumps(state))
    if exit_code:
        print(f"{sys.argv[2]} failed: {exit_code}", file=sys.stderr)
    sys.exit(exit_code)


if __name__ == "__main__":
    main()
