"""Concatenate tables that have the same header across several files, such as a year of bank statements."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from knowledge.tabular.cells import CellValue
from knowledge.tabular.columns import Column, format_value
from knowledge.tabular.layout import Table

type TableGroup = list[tuple[str, Table]]  # The tables to concatenate, each with the name of its file.

MAX_CITED_FILES = 3
DUPLICATE_FLAG_COLUMN = "in_earlier_file"
OVERLAP_MESSAGE = (
    "Doubt: an earlier file has {count:,} of these rows too (see {name}). "
    f"If the files overlap, add WHERE {DUPLICATE_FLAG_COLUMN} = 0, or those count twice"
)


def concatenate_tables(tables_by_file: Iterable[tuple[str, list[Table]]]) -> Iterator[Table]:
    """Yield one table for each group with the same header and column types, with an added `file` column.

    Tables from the same file are never concatenated, because one may be a summary of another.
    """
    # The key is a header and the number of times that it has occurred in the file.
    groups_by_header: defaultdict[tuple[frozenset[str], int], list[TableGroup]] = defaultdict(list)
    for filename, tables in tables_by_file:
        header_counts = Counter[frozenset[str]]()
        for table in tables:
            header = frozenset(column.name.lower() for column in table.columns if not column.is_derived)
            header_counts[header] += 1
            groups = groups_by_header[header, header_counts[header]]
            for group in groups:
                if all(_have_compatible_types(table, other_table) for _, other_table in group):
                    group.append((filename, table))
                    break
            else:
                groups.append([(filename, table)])
    return (_concatenate_group(group) for groups in groups_by_header.values() for group in groups)


def _have_compatible_types(table: Table, other_table: Table) -> bool:
    """Return whether each column that has values in both tables has the same type in both."""
    types_by_name = {column.name.lower(): column.data_type for column in table.columns if any(column.values)}
    return all(
        types_by_name.get(column.name.lower(), column.data_type) == column.data_type
        for column in other_table.columns
        if any(column.values)
    )


def _concatenate_group(group: TableGroup) -> Table:
    filenames = [filename for filename, _ in group]
    if len(filenames) <= MAX_CITED_FILES:
        location = ", ".join(filenames)
    else:
        location = f"{len(filenames)} files, {min(filenames)} to {max(filenames)}"
    column_maps = [{column.name.lower(): column for column in table.columns} for _, table in group]
    column_names = dict.fromkeys(name for column_map in column_maps for name in column_map)
    columns = [_concatenate_column(name, filenames, column_maps) for name in column_names]
    row_filenames = [filename for filename, table in group for _ in range(table.row_count)]
    columns.append(Column("file", "text", row_filenames, is_derived=True))
    filenames_by_note = defaultdict(list)
    for filename, table in group:
        for note in table.notes:
            filenames_by_note[note].append(filename)
    notes = [f"{note} (in {', '.join(note_filenames)})" for note, note_filenames in filenames_by_note.items()]
    duplicate_flags = list(_iter_duplicate_flags(table for _, table in group))
    if any(duplicate_flags):
        first_duplicate_filename = row_filenames[duplicate_flags.index(1)]
        notes.append(OVERLAP_MESSAGE.format(count=sum(duplicate_flags), name=first_duplicate_filename))
        columns.append(Column(DUPLICATE_FLAG_COLUMN, "number", duplicate_flags, is_derived=True))
    return Table(location, columns, notes)


def _concatenate_column(name: str, filenames: list[str], column_maps: list[dict[str, Column]]) -> Column:
    """Concatenate column `name` across files. `column_maps` holds each file's columns by lowercase name."""
    file_columns = [
        (filename, column_map[name])
        for filename, column_map in zip(filenames, column_maps, strict=True)
        if name in column_map
    ]
    template = max((column for _, column in file_columns), key=lambda column: any(column.values))
    values = [value for column_map in column_maps for value in _get_column_values(column_map, name, template)]
    warnings = [f"in {filename}, {warning}" for filename, column in file_columns for warning in column.warnings]
    units = list(dict.fromkeys(column.unit for _, column in file_columns if column.unit))
    unit = "/".join(units)
    if len(units) > 1:
        warnings.append(f"the files mix {unit}, which are not converted")
    return Column(template.name, template.data_type, values, unit, template.is_derived, warnings)


def _get_column_values(column_map: dict[str, Column], name: str, template: Column) -> Iterable[CellValue]:
    """Return one file's values for column `name`. A derived column that the file lacks uses its source column."""
    if name in column_map:
        return column_map[name].values
    source_names = (key for key, column in column_map.items() if name.startswith(f"{key}_") and not column.is_derived)
    source_values = column_map[max(source_names, key=len)].values
    if template.data_type != "text":
        return source_values
    return [None if value is None else format_value(value) for value in source_values]


def _iter_duplicate_flags(tables: Iterable[Table]) -> Iterator[int]:
    """Yield 1 for each row that an earlier table also contains, and 0 for any other.

    Rows of a table without a date column are never flagged, because equal rows may be recurring payments.
    """
    earlier_row_counts = Counter[tuple[CellValue, ...]]()
    for table in tables:
        row_counts = Counter[tuple[CellValue, ...]]()
        columns = [column for column in table.columns if not column.is_derived]
        has_date_column = any(column.data_type == "date" for column in columns)
        for row in zip(*(column.values for column in columns), strict=True):
            row_counts[row] += 1
            yield int(has_date_column and row_counts[row] <= earlier_row_counts[row])
        earlier_row_counts |= row_counts
