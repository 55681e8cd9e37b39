"""Load the tables of files into a read-only, in-memory SQLite database, and query it.

The most recent database is cached until one of its files changes.
"""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from pathlib import Path

from knowledge.errors import ParseError
from knowledge.parsers import formats
from knowledge.parsers.chunking import translate_parser_errors
from knowledge.parsers.table import Grid
from knowledge.tabular import dialect
from knowledge.tabular.columns import Column, format_value
from knowledge.tabular.concatenation import concatenate_tables
from knowledge.tabular.grids import extract_grids
from knowledge.tabular.layout import Table, deduplicate_column_names, extract_tables
from knowledge.tabular.query_service import SPREADSHEET_SUFFIXES

MAX_RESULT_ROWS = 100
MAX_RESULT_CHARS = 6000
MAX_CELL_CHARS = 300
MAX_DESCRIPTION_CHARS = 3000
SAMPLE_ROW_COUNT = 60
MIN_DESCRIBED_ROWS = 10  # A shorter table in a document is often a form, and the model can read it as text.
MAX_VALUE_BYTES = 1_000_000
MAX_EXAMPLE_VALUES = 6  # The schema lists every distinct value of a text column that has at most this many.
MAX_EXAMPLE_CHARS = 30
READ_ONLY_ACTIONS = {sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION, sqlite3.SQLITE_RECURSIVE}
NO_TABLE_MESSAGE = "It has no table that can be queried: read it, and put its figures into the SQL itself."
SCHEMA_MISMATCH_MESSAGE = (
    "These have other columns, so they are not in this result. Add those that count with UNION ALL:"
)
ERROR_HINTS = {  # Each key is a substring of an SQLite error message.
    "not authorized": "Only SELECT is allowed",
    "authorization denied": "Only SELECT is allowed",
    "user-defined": "A value is not a number that this function can take",
    '"^"': "Write powers as pow(x, y)",
}


class TableDatabase:
    def __init__(
        self, tables: Sequence[Table], file_warnings: Sequence[str] = (), *, is_concatenated: bool = False
    ) -> None:
        """Load `tables` as t, t2, t3 and so on, longest first. `file_warnings` name the files that failed to parse."""
        self._file_warnings = file_warnings
        self._is_concatenated = is_concatenated
        self.max_row_count = max((table.row_count for table in tables), default=0)
        # The statement cache is disabled, because the authorizer runs only when a statement is compiled.
        self._connection = sqlite3.connect(":memory:", cached_statements=0)
        self._connection.execute("PRAGMA temp_store = MEMORY")
        self._table_labels: dict[str, str] = {}
        self._table_schemas: dict[str, str] = {}
        # Both are keyed by table name and column name. An empty column name stands for the whole table.
        self._notes: dict[tuple[str, str], list[str]] = {}
        self._accessed_columns: set[tuple[str, str]] = set()
        for number, table in enumerate(sorted(tables, key=lambda table: -table.row_count), 1):
            self._create_table(f"t{number}" if number > 1 else "t", table)
        self._connection.commit()
        self._connection.execute("PRAGMA query_only = ON")
        self._connection.setlimit(sqlite3.SQLITE_LIMIT_ATTACHED, 0)
        self._connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MAX_VALUE_BYTES)
        dialect.register_functions(self._connection)
        self._connection.set_authorizer(self._authorize_action)

    def describe_schema(self) -> str:
        description = "\n".join([*self._file_warnings, *self._table_schemas.values()])
        if len(description) <= MAX_DESCRIPTION_CHARS:
            return description
        hint = "SELECT name, sql FROM sqlite_master lists them all"
        return f"{description[:MAX_DESCRIPTION_CHARS]}… (cut short: {hint})"

    def execute_query(self, sql: str) -> str:
        """Return the result as text, followed by the notes on the tables and columns that `sql` reads.

        Raises `ParseError`, whose message includes the schema, if the query fails.
        """
        self._accessed_columns.clear()
        try:
            cursor = self._connection.execute(dialect.rewrite_sql(sql))
            column_names = [description[0] for description in cursor.description or ()]
            rows = cursor.fetchmany(MAX_RESULT_ROWS)
            row_count = len(rows) + sum(1 for _ in cursor)
        except (sqlite3.Error, ValueError) as error:
            hints = (hint for substring, hint in ERROR_HINTS.items() if substring in str(error))
            cause = next(hints, f"SQLite says: {error}")
            schema = self.describe_schema() or "There is no table unless you name a file."
            raise ParseError(
                f"{cause.rstrip('.')}. Names go in \"double\" quotes, text in 'single'.\n{schema}"
            ) from error
        header = " | ".join(column_names).replace(dialect.FLOAT_DIVISION, "/")
        lines: list[str] = []
        remaining_chars = MAX_RESULT_CHARS
        for row in rows:
            line = " | ".join(_truncate_text(format_value(value), MAX_CELL_CHARS) for value in row)
            remaining_chars -= len(line)
            if remaining_chars < 0 and lines:
                break
            lines.append(line)
        if len(lines) < row_count:
            lines.append(
                f"Only the first {len(lines)} of {row_count:,} rows: aggregate, or go on with LIMIT and OFFSET."
            )
        if all(value is None for row in rows for value in row):
            return "\n".join([header, *lines, "No value came of it.", self.describe_schema()]).strip()
        return "\n".join([header, *lines, *self._iter_result_notes()])

    def _iter_result_notes(self) -> Iterator[str]:
        """Yield the notes on what the latest query read, and list the tables that it did not read."""
        queried_tables = {table_name for table_name, _ in self._accessed_columns if table_name in self._table_labels}
        yield from self._file_warnings
        for table_name, column_name in sorted(self._accessed_columns):
            if table_name in queried_tables and not column_name:
                yield f"Queried {self._table_labels[table_name]}."
            yield from self._notes.get((table_name, column_name), ())
        other_tables = [table_name for table_name in self._table_labels if table_name not in queried_tables]
        if not queried_tables or not other_tables:
            return
        if self._is_concatenated:
            schemas = "\n".join(self._table_schemas[table_name] for table_name in other_tables)
            yield SCHEMA_MISMATCH_MESSAGE
            yield _truncate_text(schemas, MAX_DESCRIPTION_CHARS)
        else:
            labels = "; ".join(self._table_labels[table_name] for table_name in other_tables)
            yield _truncate_text(f"Not queried: {labels}.", MAX_CELL_CHARS)

    def _create_table(self, table_name: str, table: Table) -> None:
        """Create and fill an SQL table, and record its label, schema and notes."""
        column_names = deduplicate_column_names([column.name for column in table.columns])
        columns = dict(zip(column_names, table.columns, strict=True))
        definitions = []
        for column_name, column in columns.items():
            sql_type = "REAL" if column.data_type == "number" else "TEXT COLLATE NOCASE"
            definitions.append(f'"{column_name}" {sql_type}')
        self._connection.execute(f"CREATE TABLE {table_name} ({', '.join(definitions)})")
        rows = zip(*(column.values for column in table.columns), strict=True)
        placeholders = ", ".join("?" * len(columns))
        self._connection.executemany(f"INSERT INTO {table_name} VALUES ({placeholders})", rows)

        row_count_text = "1 row" if table.row_count == 1 else f"{table.row_count:,} rows"
        label = f"table {table_name} ({', '.join(filter(None, [table.location, row_count_text]))})"
        column_descriptions = [_describe_column(column_name, column) for column_name, column in columns.items()]
        self._table_labels[table_name] = label
        self._table_schemas[table_name] = f"{label}: " + ", ".join(column_descriptions)
        self._notes[table_name, ""] = [f"{note}." for note in table.notes]
        for column_name, column in columns.items():
            self._notes[table_name, column_name] = _build_column_notes(column_name, column)

    def _authorize_action(self, action: int, table_name: str | None, column_name: str | None, *_: str | None) -> int:
        """Allow only read-only actions, and record the columns that the query reads."""
        if action == sqlite3.SQLITE_READ and table_name:
            self._accessed_columns.add((table_name, ""))
            self._accessed_columns.add((table_name, column_name or ""))
        return sqlite3.SQLITE_OK if action in READ_ONLY_ACTIONS else sqlite3.SQLITE_DENY


def _describe_column(name: str, column: Column) -> str:
    """Return the column's name and type, with its unit, date range or example values."""
    values = [value for value in dict.fromkeys(column.values) if value is not None]
    if column.data_type == "number" or not values:
        return f'"{name}" {column.data_type} {column.unit}'.rstrip()
    if column.data_type == "date":
        return f"\"{name}\" date ('{min(map(str, values))}' to '{max(map(str, values))}')"
    lists_all_values = len(values) <= MAX_EXAMPLE_VALUES
    example_values = values if lists_all_values else values[:1]
    examples = ", ".join(f"'{_truncate_text(str(value), MAX_EXAMPLE_CHARS)}'" for value in example_values)
    qualifier = "" if lists_all_values else "such as "
    return f'"{name}" text ({qualifier}{examples})'


def _build_column_notes(name: str, column: Column) -> list[str]:
    notes = [f'Doubt about "{name}": {warning}.' for warning in column.warnings]
    if column.data_type == "text":
        if _is_variable_width_numeric_text(column):
            notes.append(f'"{name}" is text: to compare it by size, use CAST("{name}" AS REAL).')
    elif null_count := column.values.count(None):
        notes.append(f'"{name}" is empty in {null_count:,} of the rows.')
    return notes


def _is_variable_width_numeric_text(column: Column) -> bool:
    """Return whether a text column holds numbers of different lengths, so that "20" sorts after "100".

    A numeric column has the type text if any of its values has a leading zero.
    """
    sample = [str(value) for value in column.values[:SAMPLE_ROW_COUNT] if value]
    return len(set(map(len, sample))) > 1 and all(text.replace(".", "").isdecimal() for text in sample)


def _truncate_text(text: str, max_chars: int) -> str:
    return text if len(text) <= max_chars else text[:max_chars] + "…"


def _read_tables(path: Path) -> list[Table]:
    """Return the tables in a file. Raise `ParseError` if it is invalid or has none."""
    with translate_parser_errors(path):
        formats.validate_file(path)
        tables = [table for grid in extract_grids(path) for table in extract_tables(grid)]
        if not tables:
            raise ParseError(NO_TABLE_MESSAGE)
        return tables


@lru_cache(maxsize=1)
def _load_database(
    paths: tuple[Path, ...], filenames: tuple[str, ...], _file_versions: tuple[object, ...]
) -> TableDatabase:
    """Load `paths` into a new database. `_file_versions` serves only as part of the cache key."""
    if len(paths) == 1:
        return TableDatabase(_read_tables(paths[0]))
    tables_by_file = []
    file_warnings = []
    for filename, path in zip(filenames, paths, strict=True):
        try:
            tables_by_file.append((filename, _read_tables(path)))
        except ParseError as error:
            file_warnings.append(f"Doubt: {filename} is left out. {error}")
    return TableDatabase(list(concatenate_tables(tables_by_file)), file_warnings, is_concatenated=True)


def _get_database(files: Sequence[str], filenames: Sequence[str] = ()) -> TableDatabase:
    """Return the database for the paths in `files`, from the cache if none of them has changed."""
    paths = tuple(map(Path, files))
    with translate_parser_errors(paths[0]):
        file_versions = tuple(
            (stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in map(Path.stat, paths)
        )
        # A single file's name is not part of the cache key, so `describe_tables` and `run_query` share the entry.
        return _load_database(paths, tuple(filenames) if len(paths) > 1 else (), file_versions)


def describe_tables(file: str) -> Iterator[str]:
    """Yield the schema if `file` is a spreadsheet or has a table of at least `MIN_DESCRIBED_ROWS` rows."""
    path = Path(file)
    suffix = path.suffix.lower()
    if suffix == ".pdf":
        from knowledge.tabular.pdf import is_short_pdf_with_table

        with translate_parser_errors(path):
            if not is_short_pdf_with_table(path, MIN_DESCRIBED_ROWS):
                return
    database = _get_database([file])
    if database.max_row_count >= MIN_DESCRIBED_ROWS or suffix in SPREADSHEET_SUFFIXES:
        yield database.describe_schema()


def read_headers(files: list[str]) -> Iterator[tuple[str, list[str]]]:
    """Yield each file's path and column names, from the first rows of its first sheet, without loading a database."""
    for path in map(Path, files):
        with suppress(ParseError), translate_parser_errors(path):
            formats.validate_file(path)
            for grid in islice(extract_grids(path), 1):
                tables = extract_tables(Grid(islice(grid.rows, SAMPLE_ROW_COUNT)))
                if table := max(tables, key=lambda table: table.row_count, default=None):
                    yield str(path), [column.name for column in table.columns if not column.is_derived]


def run_query(files: dict[str, str], sql: str) -> Iterator[str]:
    """Yield an empty string once `files`, which maps names to paths, is loaded. Then yield the result of `sql`."""
    database = _get_database(list(files.values()), list(files)) if files else TableDatabase([])
    yield ""
    yield database.execute_query(sql)
