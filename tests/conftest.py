"""Fixtures that all tests share."""

import ssl
from functools import cache

import pytest

from knowledge.search.index import SearchIndex
from memory.home import Home
from memory.store import Store
from runtime.environment import clamp_hub_timeouts

clamp_hub_timeouts()  # This must precede the first import of huggingface_hub.


@pytest.fixture(autouse=True)
def isolate_home_and_telegram(monkeypatch, tmp_path_factory):
    """Set defaults that keep every test away from the developer's home directory and from Telegram."""
    monkeypatch.setenv("PINYON_HOME", str(tmp_path_factory.getbasetemp() / "unused-home"))
    monkeypatch.setenv("TELEGRAM_API_URL", "http://127.0.0.1:9")


@pytest.fixture(autouse=True, scope="session")
def cache_ssl_context():
    """Share SSL contexts, because every HTTP client would otherwise spend 30 ms loading the CA certificates."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(ssl, "create_default_context", cache(ssl.create_default_context))
        yield


@pytest.fixture
def home(tmp_path):
    return Home(tmp_path)


@pytest.fixture
def store(home):
    store = Store(home.database_path)
    store.db.execute("PRAGMA synchronous=OFF")
    yield store
    store.db.close()


@pytest.fixture
def keyword_index(store, home):
    """A search index with no embedding model, and therefore no vector worker."""
    return SearchIndex(store.db.connection, home.database_path, home.index_directory, "")


@pytest.fixture(scope="session")
def tiny_model_directory(tmp_path_factory):
    from tests.fakes import tiny_qwen

    return tiny_qwen.build_model(tmp_path_factory.mktemp("tiny"))
