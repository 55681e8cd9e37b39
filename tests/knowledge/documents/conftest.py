import pytest

from knowledge.documents import DocumentStore
from knowledge.search.index import SearchIndex
from memory.database import Database
from memory.home import Home


@pytest.fixture
def db(tmp_path):
    db = Database(tmp_path / "pinyon.db")
    yield db
    db.close()


@pytest.fixture
def search_index(db, tmp_path):
    return SearchIndex(db.connection, db.path, tmp_path / "index", "")


@pytest.fixture
async def document_store(db, search_index, tmp_path):
    document_store = DocumentStore(
        db.connection, search_index, tmp_path / "agents", Home(tmp_path).indexed_directory_globs
    )
    yield document_store
    await document_store.close()


@pytest.fixture
def knowledge_directory(tmp_path):
    directory = tmp_path / "agents" / "assistant" / "knowledge"
    directory.mkdir(parents=True)
    return directory
