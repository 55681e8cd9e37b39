"""Measure how often an XQuAD question's paragraph is in the top 3, in four languages, with one file per paragraph.

    python -m benchmarks.xquad DATA

DATA/xquad contains xquad.<language>.json (google-deepmind/xquad). The ranking constants were tuned on the questions
of the first, third, ... articles. The other questions are held out.
"""

import asyncio
import json
from dataclasses import dataclass
from pathlib import Path
from statistics import mean

from benchmarks.chat_datasets import load_small_talk
from benchmarks.common import create_argument_parser
from benchmarks.search_stack import ChromaBaseline, open_search_stack
from knowledge.documents import DocumentStore

LANGUAGES = ("en", "de", "ru", "zh")
RESULT_LIMIT = 3
MAX_EXCERPT_CHARS = 600


@dataclass(frozen=True)
class XquadQuestion:
    text: str
    expected_filename: str
    is_held_out: bool


def load_xquad(data_directory: Path, language: str) -> tuple[dict[str, str], list[XquadQuestion]]:
    """Return the paragraphs by filename, and the questions."""
    articles = json.loads((data_directory / "xquad" / f"xquad.{language}.json").read_text())["data"]
    paragraphs_by_filename: dict[str, str] = {}
    questions: list[XquadQuestion] = []
    for index, article in enumerate(articles):
        for paragraph in article["paragraphs"]:
            filename = f"{len(paragraphs_by_filename)}.txt"
            paragraphs_by_filename[filename] = paragraph["context"]
            questions += [XquadQuestion(qa["question"], filename, index % 2 == 1) for qa in paragraph["qas"]]
    return paragraphs_by_filename, questions


def format_hit_rate(questions: list[XquadQuestion], rankings: list[list[str]]) -> str:
    hits = [question.expected_filename in ranking for question, ranking in zip(questions, rankings, strict=True)]
    held_out_hits = [is_hit for is_hit, question in zip(hits, questions, strict=True) if question.is_held_out]
    return f"{mean(hits):.1%} (held out {mean(held_out_hits):.1%})"


async def search_filenames(
    document_store: DocumentStore, directory: Path, queries: list[str], *, relevant_only: bool
) -> list[list[str]]:
    """Return the ranked filenames for each query."""
    rankings = []
    for query in queries:
        excerpts = await document_store.search_excerpts(
            [directory], query, RESULT_LIMIT, MAX_EXCERPT_CHARS, relevant_only=relevant_only
        )
        rankings.append([excerpt.filename for excerpt in excerpts])
    return rankings


async def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("data", type=Path)
    options = parser.parse_args()
    baseline = ChromaBaseline()
    async with open_search_stack() as stack, stack.run_vector_worker():
        document_store = stack.create_document_store()
        for language in LANGUAGES:
            paragraphs_by_filename, questions = load_xquad(options.data, language)
            queries = [question.text for question in questions]
            directory = stack.home.get_knowledge_directory(language)
            directory.mkdir(parents=True)
            for filename, text in paragraphs_by_filename.items():
                (directory / filename).write_text(text)
            await document_store.sync_directory(directory)
            await stack.search_index.wait_until_embedded()
            rankings = await search_filenames(document_store, directory, queries, relevant_only=False)
            print(f"{language}: Pinyon {format_hit_rate(questions, rankings)}")
            rankings = await search_filenames(document_store, directory, queries, relevant_only=True)
            print(f"    relevant chunks only {format_hit_rate(questions, rankings)}")
            rankings = baseline.search_texts(paragraphs_by_filename, queries, RESULT_LIMIT)
            print(f"    plain Chroma {format_hit_rate(questions, rankings)}")
            rankings = await search_filenames(document_store, directory, load_small_talk(), relevant_only=True)
            print(f"    small talk that retrieves a chunk {mean(map(bool, rankings)):.1%}")
        await document_store.close()


if __name__ == "__main__":
    asyncio.run(main())
