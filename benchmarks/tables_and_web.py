"""Measure query_table, read_web and search_web on a small and a large input. The web is a fake server on loopback.

python -m benchmarks.tables_and_web
"""

import asyncio
import json
import tempfile
from functools import partial
from pathlib import Path
from statistics import median

from agents.web.addresses import parse_url
from agents.web.client import WebClient
from benchmarks.common import measure_with_polling
from benchmarks.synthetic_data import generate_expenses_csv
from knowledge.tabular.query_service import TableQueryService
from memory.repositories.chats import OWNER_TENANT
from tests.fakes.web import FakeWeb, build_html_response

WARM_CALL_COUNT = 5
POLL_INTERVAL_SECONDS = 0.005
QUERIES = {
    "sum": "SELECT sum(Amount) FROM t",
    "sums by month and shop": "SELECT substr(Date, 1, 7), Shop, sum(Amount) FROM t GROUP BY 1, 2",
}


async def measure_calls(label, create_coroutine):
    """Print one table row. The first call is cold: it starts a worker process and loads the file."""
    timings = [
        await measure_with_polling(create_coroutine(), POLL_INTERVAL_SECONDS) for _ in range(WARM_CALL_COUNT + 1)
    ]
    cold_seconds = timings[0].elapsed_seconds
    warm_seconds = median(timing.elapsed_seconds for timing in timings[1:])
    max_lag_seconds = max(0.0, *(timing.max_poll_seconds - POLL_INTERVAL_SECONDS for timing in timings))
    cells = [f"{seconds * 1000:,.0f} ms" for seconds in (cold_seconds, warm_seconds, max_lag_seconds)]
    print(f"| {label} | {' | '.join(cells)} |", flush=True)


async def measure_tables(directory):
    service = TableQueryService()
    await measure_calls("`query_table`, arithmetic", partial(service.run_query, OWNER_TENANT, {}, "1299 * 1.19 / 12"))
    for row_count in (150, 200_000):
        path = directory / f"{row_count}.csv"
        path.write_text(generate_expenses_csv(row_count))
        for query_name, sql in QUERIES.items():
            await service.close()  # Stopping the worker makes the next call cold.
            run_query = partial(service.run_query, OWNER_TENANT, {path.name: path}, sql)
            await measure_calls(f"`query_table`, {row_count:,} rows, {query_name}", run_query)
    await service.close()


async def measure_web():
    async with FakeWeb() as fake_web:
        client = WebClient(fake_web, [], "http://search.example")
        sentences = "the river ran slowly past the town. " * 7
        for paragraph_count in (20, 4000):
            page = build_html_response("Rivers", *(f"On day {index} {sentences}" for index in range(paragraph_count)))
            fake_web.pages["news.example/"] = page
            await client.close()  # Stopping the worker makes the next call cold.
            label = f"`read_web`, {len(page['text']) // 1000:,} KB of HTML"
            await measure_calls(label, partial(client.fetch_page, parse_url("news.example")))
        for result_count in (10, 1000):
            results = [
                {"url": f"https://news.example/{index}", "title": "Rivers", "content": "Slow. " * 50}
                for index in range(result_count)
            ]
            fake_web.pages["search.example/search"] = {"text": json.dumps({"results": results})}
            label = f"`search_web`, SearXNG with {result_count:,} results"
            await measure_calls(label, partial(client.run_search, "rivers"))
        await client.close()


async def main():
    print("| Call | Cold | Warm, median | Maximum event loop lag |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as temporary_directory:
        await measure_tables(Path(temporary_directory))
    await measure_web()


if __name__ == "__main__":
    asyncio.run(main())
