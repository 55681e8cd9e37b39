import random

from agents.files.text_edits import encode_text, normalize_text, replace_text


def apply_edit(stored_text, old_text, new_text):
    return encode_text("a.txt", replace_text(normalize_text(stored_text), old_text, new_text), stored_text).decode()


def test_editing_or_deleting_one_line_preserves_all_other_bytes():
    generator = random.Random(1)
    for _ in range(1000):
        lines = [generator.choice(["a", "b", " "]) + generator.choice(["\n", "\r\n", "\r"]) for _ in range(6)]
        index = generator.randrange(len(lines) + 1)
        prefix = generator.choice(["", "\ufeff"]) + "".join(lines[:index])
        suffix = "".join(lines[index:]) + generator.choice(["", "end"])
        line_ending = generator.choice(["\n", "\r\n", "\r"])
        stored_text = f"{prefix}height=2{line_ending}{suffix}"

        assert apply_edit(stored_text, "height=2", "height=5") == stored_text.replace("=2", "=5")
        assert apply_edit(stored_text, "height=2", "") == prefix + suffix
        assert apply_edit(stored_text, "height=2", "x\ny") == f"{prefix}x{line_ending}y{line_ending}{suffix}"


def test_rewriting_whole_file_preserves_endings_of_unchanged_lines():
    assert apply_edit("a\r\nb\nc\r\nd\n", "", "A\nb\nc\nD\ne\n") == "A\r\nb\nc\r\nD\ne\n"
