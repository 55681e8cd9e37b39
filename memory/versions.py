"""Previous versions of a tenant's files, stored as regular files that keep their modification times."""

import glob
from pathlib import Path

from memory.home import Home

REMOVED_VERSION_PREFIX = "removed-"  # The versions of a removed file have this prefix instead of a plain number.


class FileVersionStore:
    """Locates and restores file versions. All methods perform blocking I/O.

    Version 2 of `<agent>/<kind>/<tenant>/a.py` is stored as `<agent>/versions/<tenant>/<kind>/a.py/2.py`.
    """

    def __init__(self, home: Home, tenant: str) -> None:
        self._home = home
        self._tenant = tenant

    def list_versions(self, name: str, *, is_wiki: bool = False) -> dict[int, Path]:
        """Return the previous versions by number, oldest first. `name` is relative to the tenant's directory."""
        kinds = ("wiki",) if is_wiki else ("uploads", "written")
        patterns = (f"*/versions/{self._tenant}/{kind}/{glob.escape(name)}/*" for kind in kinds)
        paths = (path for pattern in patterns for path in self._home.agents_directory.glob(pattern))
        return dict(sorted((int(path.stem), path) for path in paths if path.stem.isdecimal() and path.is_file()))

    def list_previous_versions(self, current_path: Path) -> dict[int, Path]:
        _, kind, name = self._home.parse_file_path(current_path)
        return self.list_versions(name, is_wiki=kind == "wiki")

    def get_version_path(self, current_path: Path, stem: str) -> Path:
        """Return the path at which `current_path` is archived as the version `stem`."""
        agent, kind, name = self._home.parse_file_path(current_path)
        return self._home.get_versions_directory(agent, self._tenant) / kind / name / f"{stem}{current_path.suffix}"

    def get_current_path(self, version_path: Path) -> Path:
        """Return the path that the archived `version_path` had as the current version."""
        agent, kind, name = self._home.parse_file_path(version_path)
        return self._home.agents_directory / agent / kind / self._tenant / name

    def restore_latest_version(self, deleted_path: Path) -> None:
        """Restore the newest previous version if `deleted_path` was a current file and no other file has its name."""
        directories = self._home.list_current_directories(self._tenant)
        if not any(deleted_path.is_relative_to(directory) for directory in directories):
            return
        _, kind, name = self._home.parse_file_path(deleted_path)
        for directory in directories:
            _, directory_kind, _ = self._home.parse_file_path(directory)
            # Uploads and written files share one set of names, and wiki pages have another.
            can_collide = (directory_kind == "wiki") == (kind == "wiki")
            if can_collide and (directory / name).exists():
                return
        if versions := self.list_previous_versions(deleted_path):
            latest_path = versions[max(versions)]
            current_path = self.get_current_path(latest_path)
            current_path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
            latest_path.replace(current_path)
