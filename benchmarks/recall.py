"""Measure what recall injects into the prompt during real turns: the evidence that it finds, and its token cost.

    python -m benchmarks.recall DATA [--split tuning] [--keywords-only] [--only SUITE ...]

DATA contains locomo10.json (snap-research/locomo), beam-100k/ (mohammadtavakoli78/BEAM), prefeval/
(amazon-science/PrefEval) and xquad/ (google-deepmind/xquad). Constants were tuned on the first, third, ... chats,
facts and topics. The others are the held-out split.
"""

import asyncio
import random
import tempfile
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import mean, median, quantiles
from unittest.mock import patch

from agents.prompts.tokens import approximate_tokens
from benchmarks.app_client import AppClient, open_app_client
from benchmarks.chat_datasets import DatasetChat, Question, load_beam, load_locomo, load_small_talk
from benchmarks.common import SPLITS, create_argument_parser, suppress_info_logs
from benchmarks.incidental_facts import (
    IncidentalFact,
    build_queries,
    insert_facts,
    list_user_texts,
    load_facts,
    load_prefeval_requests,
    load_xquad_chat,
    truncate_chat,
)
from benchmarks.instant_model import InstantModel
from benchmarks.search_stack import DEFAULT_EMBEDDING_MODEL, VECTOR_SEARCH_TIMEOUT_SECONDS, ChromaBaseline
from knowledge.search.index import SearchIndex
from memory.home import DEFAULT_AGENT
from memory.repositories.chats import OWNER_TENANT

REQUESTS_PER_SOURCE = 30  # The unrelated requests that each chat gets from each source.
SHORT_HISTORY_MESSAGE_COUNTS = (20, 60, 200)
MIN_QUOTED_CHARS = 40

type RequestsBySource = dict[str, list[str]]


class PromptRecordingModel(InstantModel):
    """Records the last message of a request if it ends with `expected_suffix`, which excludes background requests."""

    def __init__(self, context_window):
        super().__init__(context_window)
        self.expected_suffix = ""
        self.recorded_text = None

    async def stream_response(self, request):
        if request.messages[-1].text.endswith(self.expected_suffix):
            self.recorded_text = request.messages[-1].text
        async for event in super().stream_response(request):
            yield event


@dataclass
class RecallProbe:
    """Sends queries in a new conversation, and undoes each exchange so that it cannot affect later queries."""

    client: AppClient
    model: PromptRecordingModel

    async def get_injected_text(self, query: str) -> str:
        app = self.client.app
        self.model.expected_suffix = query.strip()[-20:]
        self.model.recorded_text = None
        await self.client.send_and_wait(query)
        exchange = app.store.messages.list_branch(OWNER_TENANT, self.client.conversation.head_id)
        await self.client.send_and_wait("/undo")
        await app.memory.recall.index_pending()
        app.memory.recall.remove_from_index(exchange)
        # The message consists of the injected text, a header in square brackets, and the query.
        return self.model.recorded_text.removesuffix(query.strip()).rpartition("[")[0].strip()


class RecallBenchmark:
    def __init__(self, data_directory: Path, split: slice, embedding_model: str) -> None:
        self._data_directory = data_directory
        self._split = split
        self._embedding_model = embedding_model
        self._chats_by_dataset = {
            "LoCoMo": load_locomo(data_directory)[split],
            "BEAM": load_beam(data_directory)[split],
        }
        self._samples_by_metric: dict[str, list[float]] = defaultdict(list)

    async def measure_questions(self) -> None:
        for dataset_name, chats in self._chats_by_dataset.items():
            for chat in chats:
                async with self._open_probe(chat) as probe:
                    await self._measure_evidence(dataset_name, chat, probe)
                    await self._measure_unrelated_requests(dataset_name, self._load_unrelated_requests(chat), probe)
                    for text in load_small_talk()[self._split][:REQUESTS_PER_SOURCE]:
                        self._record_sample("small talk with an injection", bool(await probe.get_injected_text(text)))

    async def measure_incidental_facts(self) -> None:
        for dataset_name, chats in self._chats_by_dataset.items():
            for index, chat in enumerate(chats):
                facts = load_facts()[self._split][index % 2 :: 2]
                await self._measure_facts(dataset_name, chat, facts, self._load_unrelated_requests(chat))

    async def measure_short_histories(self) -> None:
        for index, chat in enumerate(self._chats_by_dataset["LoCoMo"][:2]):
            requests = self._load_unrelated_requests(chat)
            for message_count in SHORT_HISTORY_MESSAGE_COUNTS:
                facts = load_facts()[self._split][index::2][: message_count // 2]
                short_chat = truncate_chat(chat, message_count)
                label = f"{message_count} messages"
                await self._measure_facts(label, short_chat, facts, requests, include_unrelated=True)

    async def measure_languages(self) -> None:
        for language in "de", "ru", "zh":
            chat, questions = load_xquad_chat(self._data_directory, language)
            requests = {"XQuAD": questions[self._split]}
            await self._measure_facts(language, chat, load_facts(language), requests, include_unrelated=True)

    async def measure_baseline(self) -> None:
        baseline = ChromaBaseline()
        for dataset_name, chats in self._chats_by_dataset.items():
            for chat in chats:
                texts_by_id = {
                    message.id: f"{message.speaker}: {message.text}" if message.speaker else message.text
                    for message in chat.messages
                }
                rankings = baseline.search_texts(texts_by_id, [question.text for question in chat.questions], 10)
                for question, ranked_ids in zip(chat.questions, rankings, strict=True):
                    self._record_ranking(f"{dataset_name}, plain Chroma", question, ranked_ids)

    def flush_metrics(self) -> None:
        """Print the recorded metrics and clear them."""
        for metric, samples in self._samples_by_metric.items():
            if "tokens" in metric:
                p90 = quantiles(samples, n=10)[-1]
                summary = f"median {median(samples):.0f}, mean {mean(samples):.0f}, p90 {p90:.0f}"
            else:
                summary = f"{mean(samples):.3f}"
            print(f"{metric}: {summary} (of {len(samples)})", flush=True)
        self._samples_by_metric.clear()

    @asynccontextmanager
    async def _open_probe(self, chat: DatasetChat) -> AsyncIterator[RecallProbe]:
        """Run an application that has `chat` stored and embedded."""
        model = PromptRecordingModel(65_536)
        create_search_index = partial(SearchIndex, timeout_seconds=VECTOR_SEARCH_TIMEOUT_SECONDS)
        with (
            tempfile.TemporaryDirectory() as home_directory,
            patch("bot.wiring.knowledge.SearchIndex", create_search_index),
        ):
            async with open_app_client(Path(home_directory), model, embedding_model=self._embedding_model) as client:
                chat.save_messages(client.app.store)
                await client.app.memory.recall.index_pending()
                await client.app.knowledge.search_index.wait_until_embedded()
                yield RecallProbe(client, model)

    def _load_unrelated_requests(self, chat: DatasetChat) -> RequestsBySource:
        other_chats = [other for other in self._chats_by_dataset["BEAM"] if other.name != chat.name]
        topics = load_prefeval_requests(self._data_directory)[self._split]
        return {"BEAM": list_user_texts(other_chats), "PrefEval": [request for topic in topics for request in topic]}

    def _record_sample(self, metric: str, value: float) -> None:
        self._samples_by_metric[metric].append(value)

    def _record_ranking(self, label: str, question: Question, ranked_ids: list[str]) -> None:
        for rank in 3, 5, 10:
            recall = mean(message_id in ranked_ids[:rank] for message_id in question.evidence_ids)
            self._record_sample(f"{label}: recall@{rank}", recall)

    async def _measure_evidence(self, label: str, chat: DatasetChat, probe: RecallProbe) -> None:
        recall_service = probe.client.app.memory.recall
        texts_by_id = {message.id: message.text for message in chat.messages}
        for question in chat.questions:
            results = await recall_service.search_messages(OWNER_TENANT, question.text, agent=DEFAULT_AGENT)
            self._record_ranking(label, question, [result.message.source_id for result in results])
            injected_text = await probe.get_injected_text(question.text)
            evidence_texts = [texts_by_id[message_id] for message_id in question.evidence_ids]
            quoted_fraction = mean(is_quoted(text, injected_text) for text in evidence_texts)
            complete_fraction = mean(text.strip() in injected_text for text in evidence_texts)
            self._record_sample(f"{label}: evidence injected", quoted_fraction)
            self._record_sample(f"{label}: evidence injected in full", complete_fraction)
            self._record_sample(f"{label}: tokens per question", approximate_tokens(injected_text))

    async def _measure_facts(
        self,
        label: str,
        chat: DatasetChat,
        facts: Sequence[IncidentalFact],
        requests_by_source: RequestsBySource,
        *,
        include_unrelated: bool = False,
    ) -> None:
        all_requests = [request for requests in requests_by_source.values() for request in requests]
        async with self._open_probe(insert_facts(chat, facts)) as probe:
            for fact in facts:
                for query_kind, query in build_queries(fact, all_requests).items():
                    injected_text = await probe.get_injected_text(query)
                    self._record_sample(f"{label}: facts recalled, {query_kind}", fact.answer in injected_text)
                    self._record_sample(f"{label}: tokens per fact query", approximate_tokens(injected_text))
            if include_unrelated:
                await self._measure_unrelated_requests(label, requests_by_source, probe)

    async def _measure_unrelated_requests(
        self, label: str, requests_by_source: RequestsBySource, probe: RecallProbe
    ) -> None:
        for source, requests in requests_by_source.items():
            metric = f"{label}: tokens per request from {source}"
            rng = random.Random(len(self._samples_by_metric[metric]))  # Each chat gets a different sample.
            for request in rng.sample(requests, REQUESTS_PER_SOURCE):
                self._record_sample(metric, approximate_tokens(await probe.get_injected_text(request)))


SUITES = {
    "questions": RecallBenchmark.measure_questions,
    "facts": RecallBenchmark.measure_incidental_facts,
    "short": RecallBenchmark.measure_short_histories,
    "languages": RecallBenchmark.measure_languages,
    "baseline": RecallBenchmark.measure_baseline,
}


def is_quoted(message_text: str, injected_text: str) -> bool:
    """Return whether a line of `injected_text` quotes all of `message_text`, or at least MIN_QUOTED_CHARS of it."""
    quotes = (line.partition(' said "')[2].rpartition('"')[0] for line in injected_text.split("\n- "))
    fragments = (fragment.strip() for quote in quotes for fragment in quote.split("\n</quoted>")[0].split("…"))
    return any(
        fragment == message_text.strip() or (len(fragment) >= MIN_QUOTED_CHARS and fragment in message_text)
        for fragment in fragments
    )


async def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--split", choices=SPLITS, default="held-out")
    parser.add_argument("--keywords-only", action="store_true")
    parser.add_argument("--only", nargs="+", choices=SUITES, default=list(SUITES))
    options = parser.parse_args()
    suppress_info_logs()
    embedding_model = "" if options.keywords_only else DEFAULT_EMBEDDING_MODEL
    benchmark = RecallBenchmark(options.data, SPLITS[options.split], embedding_model)
    for suite_name in options.only:
        await SUITES[suite_name](benchmark)
        benchmark.flush_metrics()


if __name__ == "__main__":
    asyncio.run(main())
