"""Reading and changing user-editable files that were saved in an encoding other than plain UTF-8."""

import pytest

from memory.home import Home, iter_encoding_warnings, read_editable_file
from memory.wiki import remove_lines


@pytest.mark.parametrize(("encoding", "expected_warning_count"), [("utf-8-sig", 0), ("utf-16", 0), ("cp1252", 1)])
@pytest.mark.parametrize(
    ("remaining_line", "removed_line"),
    [
        ("- Zoë has the key", "- The rent is £950"),
        ("- Þór", "- Ðað"),
        ("- ñ", "- è"),
        ("- <meta charset=koi8-r>", "- é"),
    ],
)
def test_remove_lines_preserves_other_lines_in_any_encoding(
    tmp_path, encoding, expected_warning_count, remaining_line, removed_line
):
    home = Home(tmp_path)
    page_path = home.get_wiki_directory("chef", "owner") / "notes.md"
    page_path.parent.mkdir(parents=True)
    page_path.write_bytes(f"{remaining_line}\r\n{removed_line}".encode(encoding))
    assert len(list(iter_encoding_warnings(home))) == expected_warning_count
    assert read_editable_file(page_path, [removed_line]) == f"{remaining_line}\n{removed_line}"

    remove_lines(page_path, {removed_line})

    byte_order_mark = "\ufeff" if encoding == "utf-8-sig" else ""
    assert page_path.read_text(encoding="utf-8") == f"{byte_order_mark}{remaining_line}\n"


def test_remove_lines_preserves_invalid_byte_in_utf8_file(tmp_path):
    page_path = tmp_path / "notes.md"
    page_path.write_bytes("- Zoë\n- Köln\n".encode() + b"- caf\xe9\n")

    remove_lines(page_path, {"- Zoë"})

    assert page_path.read_bytes() == "- Köln\n".encode() + b"- caf\xe9\n"
