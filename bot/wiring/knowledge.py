"""The components that index and query documents."""

from dataclasses import dataclass

from bot.wiring.core import CoreComponents
from knowledge.documents import DocumentStore
from knowledge.search.index import SearchIndex
from knowledge.speech.transcriber import SpeechTranscriber
from knowledge.tabular.query_service import TableQueryService


@dataclass(frozen=True, kw_only=True)
class KnowledgeComponents:
    search_index: SearchIndex
    document_store: DocumentStore
    table_queries: TableQueryService
    speech_transcriber: SpeechTranscriber


def build_knowledge_components(core: CoreComponents) -> KnowledgeComponents:
    home = core.home
    settings = core.settings
    connection = core.store.db.connection
    search_index = SearchIndex(
        connection, home.database_path, home.index_directory, settings.embedding_model, settings.chroma_url
    )
    return KnowledgeComponents(
        search_index=search_index,
        document_store=DocumentStore(connection, search_index, home.agents_directory, home.indexed_directory_globs),
        table_queries=TableQueryService(),
        speech_transcriber=SpeechTranscriber(settings.whisper_model),
    )
