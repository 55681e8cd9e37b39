"""The tool that runs SQL over tabular files, so that the model gets exact figures."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Annotated

from pydantic import BeforeValidator

from agents.files.catalog import CatalogFile, FileCatalog, UnknownFileError, normalize_name
from agents.files.name_matching import strip_copy_number
from agents.prompts.files import TABLE_DOUBT_PROMPT, format_unqueried_files_note
from agents.prompts.quoting import quote_untrusted
from agents.tool import ToolContext, ToolEffect, ToolSpec
from knowledge.errors import ParseError
from knowledge.tabular.query_service import TableQueryService
from runtime.errors import ToolError

# The model may pass several names as a list.
FileNamesArgument = Annotated[
    str, BeforeValidator(lambda value: "\n".join(map(str, value)) if isinstance(value, list) else value)
]

MAX_QUERY_FILES = 120  # This covers ten years of monthly statements.


@dataclass(kw_only=True)
class TableTools:
    file_catalog: FileCatalog
    table_queries: TableQueryService

    @ToolSpec(name="query_table", effect=ToolEffect.READ, idempotent=True, priority=100)
    async def query_table(self, tool_context: ToolContext, sql: str, file: FileNamesArgument = "") -> str:
        """Run SQLite on all rows of a file's table t, or of several: "a.csv, bank/*". With no file, exact
        arithmetic."""
        tenant = tool_context.conversation.tenant
        table_files = await self._resolve_files(tool_context.conversation.agent, tenant, file) if file.strip() else []
        if len(table_files) > MAX_QUERY_FILES:
            raise ToolError(f"That is {len(table_files)} files, and one query takes at most {MAX_QUERY_FILES}.")
        for table_file in table_files:
            tool_context.quoted_message_ids.extend(await self.file_catalog.list_source_message_ids(tenant, table_file))
        source_label = table_files[0].name if len(table_files) == 1 else f"{len(table_files)} files"
        paths_by_name = {table_file.name: table_file.path for table_file in table_files}
        try:
            output = await self.table_queries.run_query(tenant, paths_by_name, sql)
        except ParseError as error:
            raise ToolError(quote_untrusted(source_label, str(error)) if table_files else str(error)) from error
        if not table_files:
            return output
        result = quote_untrusted(source_label, output)
        if unqueried_files := await self._list_unqueried_files(tool_context.conversation.agent, tenant, table_files):
            for unqueried_file in unqueried_files:
                source_ids = await self.file_catalog.list_source_message_ids(tenant, unqueried_file)
                tool_context.quoted_message_ids.extend(source_ids)
            file_names = quote_untrusted("file names", ", ".join(file.name for file in unqueried_files))
            result += f"\n{format_unqueried_files_note(file_names=file_names)}"
        return f"{result}\n{TABLE_DOUBT_PROMPT}" if "\nDoubt" in output else result

    async def _list_unqueried_files(self, agent: str, tenant: str, table_files: list[CatalogFile]) -> list[CatalogFile]:
        """Return the tenant's other files whose names differ from one of `table_files` only in the copy number."""
        queried_names = {file.name for file in table_files}
        keys = {normalize_name(strip_copy_number(name)) for name in queried_names}

        def select_files() -> list[CatalogFile]:
            files = [
                file
                for file in self.file_catalog.list_tenant_files(agent, tenant)
                if file.name not in queried_names and normalize_name(strip_copy_number(file.name)) in keys
            ]
            return sorted(files, key=lambda file: file.name)[:MAX_QUERY_FILES]

        return await asyncio.to_thread(select_files)

    async def _resolve_files(self, agent: str, tenant: str, selector: str) -> list[CatalogFile]:
        """Resolve a comma- or newline-separated list of file names, directories and glob patterns.

        A file name may contain a comma, so `selector` is first tried as a single name.
        """
        if "*" not in selector:
            with suppress(UnknownFileError):
                file = await self.file_catalog.find_file(agent, tenant, selector)
                if "\n" not in selector and selector.count(",") <= file.name.count(","):
                    return [file]
        separator = "\n" if "\n" in selector else ","
        parts = [part for part in selector.split(separator) if part.strip()]
        if len(parts) > 1:
            files = [file for part in parts for file in await self._resolve_files(agent, tenant, part)]
            return list({file.path: file for file in files}.values())
        patterns = _build_glob_patterns(selector)
        matching_files = [
            file
            for file in await self.file_catalog.list_files(agent, tenant)
            if any(fnmatchcase(normalize_name(file.name), pattern) for pattern in patterns)
        ]
        if not matching_files:
            return [await self.file_catalog.find_file(agent, tenant, selector)]
        return sorted(matching_files, key=lambda file: file.name)


def _build_glob_patterns(selector: str) -> list[str]:
    """Return the patterns that match `selector` at any depth, both as a file and as a directory."""
    pattern = normalize_name(selector.strip(" \n\"'`,")).replace("[", "[[]")
    directory_suffix = "*" if pattern.endswith("/") else "/*"
    return [prefix + pattern + suffix for prefix in ("", "*/") for suffix in ("", directory_suffix)]
