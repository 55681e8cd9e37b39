"""Files that Finder and editors create in the checkout must not be loaded as package data."""

import shutil
from importlib.resources import files

from agents import personas
from memory import database


def copy_with_artifacts(source_directory, parent_directory):
    directory = shutil.copytree(source_directory, parent_directory / source_directory.name)
    original = max(directory.iterdir())
    for file_name in (".DS_Store", f"._{original.name}", f"{original.name}~", f"{original.stem} 2{original.suffix}"):
        (directory / file_name).write_bytes(b"\0\xff")


def test_load_migrations_ignores_editor_artifacts(tmp_path, monkeypatch):
    expected = database.load_migrations()
    assert len(expected) == len(list(files("memory").glob("migrations/[0-9]*.sql")))
    copy_with_artifacts(files("memory") / "migrations", tmp_path)
    monkeypatch.setattr(database, "files", lambda _: tmp_path)
    assert database.load_migrations() == expected


def test_install_starters_ignores_editor_artifacts(tmp_path, home, monkeypatch):
    copy_with_artifacts(files("agents") / "starters", tmp_path)
    monkeypatch.setattr(personas, "files", lambda _: tmp_path)
    registry = personas.PersonaRegistry(home)
    registry.install_starters()
    assert registry.list_names() == ["assistant", "coder", "researcher"]
