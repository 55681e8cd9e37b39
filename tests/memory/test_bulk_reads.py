import pytest

from memory.bulk_reads import run_bulk_read, split_into_fragments
from runtime.errors import StorageError, UserError

LONG_TEXT = "🌲" * 2_000_000  # As JSON, this exceeds the size limit of one response.


def read_long_text(error_name):
    yield from split_into_fragments(LONG_TEXT)
    if error_name:
        raise {"UserError": UserError, "OSError": OSError}[error_name]("Too much.")


@pytest.fixture(autouse=True)
def importable_test_module(monkeypatch, request):
    """Let the worker import `read_long_text` from this module."""
    monkeypatch.setenv("PYTHONPATH", f"{request.config.rootpath}:{request.path.parent}")


async def test_worker_returns_text_longer_than_one_response():
    assert "".join(await run_bulk_read(read_long_text, "", message_count=10**6)) == LONG_TEXT


@pytest.mark.parametrize(
    ("error_name", "expected_class", "expected_message"),
    [("UserError", UserError, "^Too much"), ("OSError", StorageError, "could not read")],
)
async def test_worker_failure_raises_actionable_error(error_name, expected_class, expected_message):
    with pytest.raises(expected_class, match=expected_message):
        await run_bulk_read(read_long_text, error_name, message_count=10**6)
