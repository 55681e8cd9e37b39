import random
import tracemalloc
from contextlib import suppress
from pathlib import PurePosixPath

import pytest

from agents.files.archives import extract_zip
from agents.files.catalog import normalize_name, sanitize_stored_name
from knowledge.errors import ParseError
from tests.harness.files import build_zip

PATH_PARTS = ["a", "A", "a (2)", "a.", "a\t", "app", "..", "é", "e\u0301", "b\\a", "x" * 179 + " y", "x" * 179, "a.txt"]


@pytest.mark.parametrize(
    ("paths", "expected_error"),
    [
        ([f"{number}/{'a/' * 16_000}b.txt" for number in range(4)], "more than 64 levels"),
        (["a\\" * 100 + "b.txt"], "more than 64 levels"),
        (["a" * 60_000], "4,096 characters"),
        ([f"{number:04000}" for number in range(1000)], "list of files is too long"),
    ],
)
def test_extract_zip_rejects_excessive_metadata_in_bounded_memory(paths, expected_error):
    data = build_zip(dict.fromkeys(paths, "text"))
    tracemalloc.start()
    try:
        with pytest.raises(ParseError, match=expected_error):
            extract_zip("app.zip", data)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 2_000_000


def test_extract_zip_gives_distinct_paths_distinct_storable_names():
    generator = random.Random(0)
    for _ in range(100):
        paths = {"/".join([*generator.choices(PATH_PARTS), generator.choice(PATH_PARTS[:5])]) for _ in range(30)}
        paths |= set(PATH_PARTS) - {".."}

        contents = dict(extract_zip("app.zip", build_zip({path: path for path in sorted(paths)})).named_contents)

        keys = {normalize_name(name) for name in contents}
        assert {content.decode() for content in contents.values()} == paths
        assert len(keys) == len(paths)
        assert all(sanitize_stored_name(name, "uploads") == name for name in contents)
        assert keys.isdisjoint(parent.as_posix() for key in keys for parent in PurePosixPath(key).parents)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_extract_zip_returns_intact_contents_or_raises_parse_error():
    generator = random.Random(0)
    original_data = build_zip({"a.txt": "apples", "b/c.txt": "pears"})
    for _ in range(2000):
        data = bytearray(original_data)
        for _ in range(3):
            data[generator.randrange(len(data))] = generator.choice([0, 255, generator.randrange(256)])
        with suppress(ParseError):
            archive = extract_zip("app.zip", bytes(data))
            assert {content for _, content in archive.named_contents} <= {b"apples", b"pears"}
