import pytest

from runtime.encodings import replace_lone_surrogates
from runtime.files import atomic_write


@pytest.mark.parametrize("name", ["notes.md", "😀" * 63])
def test_atomic_write_creates_private_file_on_exit(tmp_path, name):
    path = tmp_path / "new" / name
    with atomic_write(path) as temporary_path:
        temporary_path.write_text("complete")
        assert not path.exists()
    assert path.read_text() == "complete"
    assert path.stat().st_mode & 0o777 == 0o600
    assert list(path.parent.iterdir()) == [path]


def test_failed_atomic_write_leaves_only_the_original_file(tmp_path):
    path = tmp_path / "notes.md"
    path.write_text("old")
    (tmp_path / ".notes.md.partial").write_text("left by a crash")
    with pytest.raises(OSError, match="full"), atomic_write(path) as temporary_path:
        assert temporary_path.read_text() == ""
        temporary_path.write_text("incomplete")
        raise OSError("full")
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


def test_only_lone_surrogates_are_replaced():
    assert replace_lone_surrogates("é 😀 \ud83d\ude00 \ud83d!") == "é 😀 😀 \ufffd!"
