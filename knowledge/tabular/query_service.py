"""Queries the tables in files. Each tenant has its own worker processes, which cache the loaded tables."""

import asyncio
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import aclosing, suppress
from pathlib import Path

from knowledge.errors import ParseError, translate_worker_errors
from runtime.errors import WorkerError
from runtime.process_pool import ProcessPool, WorkerLimits

TABLE_WORKER_LIMITS = WorkerLimits(result_timeout_seconds=180, max_memory_bytes=2**31, idle_timeout_seconds=600)
QUERY_TIMEOUT_SECONDS = 10
HEADER_TIMEOUT_SECONDS = 5
SPREADSHEET_SUFFIXES = (".csv", ".tsv", ".xlsx", ".xlsm", ".xls", ".ods")  # Formats that contain only tables.
DOCUMENT_SUFFIXES = (".docx", ".docm", ".odt", ".rtf", ".pptx", ".odp", ".md", ".markdown", ".html", ".htm", ".pdf")


class TableQueryService:
    def __init__(self) -> None:
        self._pools: defaultdict[str, ProcessPool] = defaultdict(lambda: ProcessPool(TABLE_WORKER_LIMITS))

    async def run_query(self, tenant: str, paths_by_name: Mapping[str, Path], sql: str) -> str:
        """Return the result of `sql` as text, with any warnings.

        Raise ParseError on failure. For an invalid query, its message lists the columns.
        """
        files = {name: str(path) for name, path in paths_by_name.items()}
        with translate_worker_errors():
            async with aclosing(self._pools[tenant].run(_run_query_in_worker, files, sql)) as results:
                await anext(results)  # The first result signals that the files are loaded, and starts the timeout.
                try:
                    async with asyncio.timeout(QUERY_TIMEOUT_SECONDS):
                        return "".join([text async for text in results])
                except TimeoutError:
                    raise ParseError(
                        f"The query was stopped after {QUERY_TIMEOUT_SECONDS} seconds: write a simpler one."
                    ) from None

    async def describe_tables(self, tenant: str, path: Path) -> str:
        """Return the row count and columns of each table in the file, or "" if it has none.

        This also loads the tables for the first query.
        """
        if path.suffix.lower() in (*SPREADSHEET_SUFFIXES, *DOCUMENT_SUFFIXES):
            with suppress(ParseError, WorkerError):
                results = self._pools[tenant].run(_describe_tables_in_worker, str(path))
                return "".join([text async for text in results])
        return ""

    async def read_headers(self, tenant: str, paths: Sequence[Path]) -> dict[Path, list[str]]:
        """Return the column names of each spreadsheet in `paths` that is read within HEADER_TIMEOUT_SECONDS."""
        spreadsheet_paths = [str(path) for path in paths if path.suffix.lower() in SPREADSHEET_SUFFIXES]
        if not spreadsheet_paths:
            return {}
        headers: dict[Path, list[str]] = {}
        with suppress(TimeoutError, ParseError, WorkerError):
            async with asyncio.timeout(HEADER_TIMEOUT_SECONDS):
                async for path, column_names in self._pools[tenant].run(_read_headers_in_worker, spreadsheet_paths):
                    headers[Path(path)] = column_names
        return headers

    async def close_tenant_pool(self, tenant: str) -> None:
        await self._pools[tenant].close()

    async def close(self) -> None:
        for tenant in list(self._pools):
            await self.close_tenant_pool(tenant)


# The worker entry points import `database` lazily, which keeps the parsers out of the daemon.


def _run_query_in_worker(paths_by_name: dict[str, str], sql: str) -> Iterator[str]:
    from knowledge.tabular import database

    return database.run_query(paths_by_name, sql)


def _describe_tables_in_worker(path: str) -> Iterator[str]:
    from knowledge.tabular import database

    return database.describe_tables(path)


def _read_headers_in_worker(paths: list[str]) -> Iterator[tuple[str, list[str]]]:
    from knowledge.tabular import database

    return database.read_headers(paths)
