"""Lay out a PDF page's fragments as text: prose in whole sentences, and tables in rows that keep their empty cells.

The y axis points up, so a fragment that is higher on the page has larger `bottom` and `top` values.
"""

import math
import re
from collections.abc import Iterable, Iterator
from itertools import groupby, pairwise
from operator import itemgetter
from statistics import median

from knowledge.parsers.pdf.fragments import TextFragment
from knowledge.parsers.table import format_table_lines

type TextLine = list[TextFragment]
type ColumnBounds = tuple[float, float]  # The left and right edges.

MIN_PROSE_LINE_CHARS = 28  # Consecutive lines with at least this median length are prose, not table cells.
MAX_LINES_BETWEEN_ROWS = 4  # Such lines hold, for example, the wrapped text of a cell.
MAX_LOOKBACK_LINES = 200
# Matches a line break that follows a long line without final punctuation, and precedes a letter.
MID_SENTENCE_BREAK_PATTERN = re.compile(r"\n(?<=[^\n]{50}\n)(?<![.!?:。\d\]]\n)(?=[^\W\d])")


def render_page_text(source_lines: list[TextLine], form_fields: Iterable[TextFragment]) -> str:
    """Return the text of a page, given its lines in drawing order."""
    ordered_fragments = [fragment for line in source_lines for fragment in line]
    lines = _merge_rows(source_lines)
    for form_field in form_fields:
        _insert_form_field(form_field, lines)
    texts = []
    for is_table, region in _iter_regions(lines):
        if is_table:
            texts += format_table_lines(split_into_cells(_join_wrapped_cells(region, ordered_fragments)))
        else:
            text = "\n".join(" ".join(fragment.text for fragment in line) for line in region)
            # Join the lines of a sentence, so that chunks end at sentence boundaries.
            texts.append(MID_SENTENCE_BREAK_PATTERN.sub(" ", text))
    return "\n".join(texts)


def detect_tables(source_lines: list[TextLine]) -> list[list[TextLine]]:
    """Return the lines of each table on a page.

    An isolated row is returned as a table too, because it may be the last row of a table on the previous page.
    """
    ordered_fragments = [fragment for line in source_lines for fragment in line]
    tables = []
    for is_table, region in _iter_regions(_merge_rows(source_lines)):
        if is_table:
            tables.append(_join_wrapped_cells(region, ordered_fragments))
        else:
            tables += [[line] for line in region if len(line) > 1]
    return tables


def is_aligned_with_columns(lines: list[TextLine], table: list[TextLine], *, allow_outliers: bool) -> bool:
    """Return whether all fragments of `lines` (90% with `allow_outliers`) overlap exactly one column of `table`."""
    columns = _detect_columns(table)
    aligned_flags = [
        len(_find_overlapping_columns(fragment, columns)) == 1 for line in lines if len(line) > 1 for fragment in line
    ]
    if allow_outliers:
        return sum(aligned_flags) >= 0.9 * len(aligned_flags)
    return all(aligned_flags) and max(map(len, lines)) >= min(3, len(columns))


def _merge_rows(source_lines: list[TextLine]) -> list[TextLine]:
    """Merge cells that are on one line but were not drawn consecutively. Columns of prose are not merged."""
    lines: list[TextLine] = []
    rows: list[TextLine] = []
    for group in _group_stacked_lines(source_lines):
        is_prose = len(group) > 2 and median(len(line[0].text) for line in group) >= MIN_PROSE_LINE_CHARS
        if is_prose:
            lines += group
            continue
        for line in group:
            if row := _find_row_for_line(line, rows):
                row += line
                row.sort(key=lambda fragment: fragment.left)
            else:
                lines.append(line)
                rows.append(line)
    return lines


def _find_row_for_line(line: TextLine, rows: list[TextLine]) -> TextLine | None:
    """Return the most recent row that has the same vertical position as `line` and does not overlap it."""
    for row in reversed(rows[-MAX_LOOKBACK_LINES:]):
        if row[0].is_on_same_line(line[0]) and _is_horizontally_disjoint(line, row):
            return row
    return None


def _group_stacked_lines(lines: list[TextLine]) -> list[list[TextLine]]:
    """Group consecutive single-fragment lines that descend the page. Any other line forms its own group."""
    groups: list[list[TextLine]] = []
    previous_line: TextLine = []
    for line in lines:
        continues_group = len(line) == len(previous_line) == 1 and line[0].bottom < previous_line[0].top
        if not continues_group:
            groups.append([])
        groups[-1].append(line)
        previous_line = line
    return groups


def _is_horizontally_disjoint(line: TextLine, other_line: TextLine) -> bool:
    return all(
        fragment.left >= other.right or fragment.right <= other.left for fragment in line for other in other_line
    )


def _count_overlapping_fragments(line: TextLine, fragments: list[TextFragment]) -> int:
    """Return how many of `fragments` overlap `line` horizontally."""
    return sum(not _is_horizontally_disjoint(line, [fragment]) for fragment in fragments)


def _insert_form_field(form_field: TextFragment, lines: list[TextLine]) -> None:
    """Insert `form_field` into the nearest line at its vertical position, or else below the line above it."""

    def get_horizontal_distance(line: TextLine) -> float:
        return min(max(fragment.left - form_field.right, form_field.left - fragment.right) for fragment in line)

    if candidate_lines := [line for line in lines if line[0].is_on_same_line(form_field)]:
        nearest_line = min(candidate_lines, key=get_horizontal_distance)
        fragment_index = sum(fragment.left <= form_field.left for fragment in nearest_line)
        nearest_line.insert(fragment_index, form_field)
    else:
        indexes_above = [index for index, line in enumerate(lines) if line[0].bottom > form_field.bottom]
        previous_index = min(indexes_above, key=lambda index: lines[index][0].bottom, default=-1)
        lines.insert(previous_index + 1, [form_field])


def _iter_regions(lines: list[TextLine]) -> Iterator[tuple[bool, list[TextLine]]]:
    """Split `lines` into tables and prose, and yield `(is_table, lines)` for each region.

    A table is two or more lines that have several fragments, together with the short lines between them.
    """
    table_ids = [0] * len(lines)  # A line outside any table has the id 0.
    row_indexes = [index for index, line in enumerate(lines) if len(line) > 1]
    for upper_index, lower_index in pairwise(row_indexes):
        upper_row = lines[upper_index]
        inner_lines = lines[upper_index + 1 : lower_index]
        line_spacing = lines[lower_index - 1][0].bottom - lines[lower_index][0].bottom
        is_adjacent = 0 < line_spacing < 4 * (upper_row[0].top - upper_row[0].bottom)
        inner_lines_are_cells = all(_count_overlapping_fragments(line, upper_row) < 2 for line in inner_lines)
        if (is_adjacent or inner_lines) and inner_lines_are_cells and len(inner_lines) <= MAX_LINES_BETWEEN_ROWS:
            table_id = table_ids[upper_index] or upper_index + 1
            table_ids[upper_index : lower_index + 1] = [table_id] * (lower_index + 1 - upper_index)
    # Extend each table over the wrapped text of its last row.
    for row_index in row_indexes:
        if not table_ids[row_index]:
            continue
        for index in range(row_index + 1, min(len(lines), row_index + 1 + MAX_LINES_BETWEEN_ROWS)):
            if table_ids[index] or not _is_cell_continuation(lines[index], lines[row_index:index]):
                break
            table_ids[index] = table_ids[row_index]
    for table_id, labeled_lines in groupby(zip(table_ids, lines, strict=True), key=itemgetter(0)):
        yield bool(table_id), [line for _, line in labeled_lines]


def _is_cell_continuation(line: TextLine, row_lines: list[TextLine]) -> bool:
    """Return whether `line` is the wrapped text of a cell, other than the first, in the row made up of `row_lines`."""
    fragment = line[0]
    first_cell, *other_cells = row_lines[0]
    height = fragment.top - fragment.bottom
    row_bottom = min(row_line[0].bottom for row_line in row_lines)
    is_adjacent = row_bottom - fragment.top < height / 4
    is_within_row_height = fragment.top < first_cell.top + MAX_LINES_BETWEEN_ROWS * 1.3 * height
    is_in_one_column = (
        _count_overlapping_fragments(line, other_cells) < 2 and first_cell.right < fragment.left < other_cells[-1].right
    )
    return len(line) == 1 and is_adjacent and is_within_row_height and is_in_one_column


def _join_wrapped_cells(lines: list[TextLine], ordered_fragments: list[TextFragment]) -> list[TextLine]:
    """Join the lines of each wrapped cell, which are consecutive in the drawing order of `ordered_fragments`.

    Lines in the first column are not joined, because they could be separate rows.
    """
    lines_by_fragment = {fragment: line for line in lines for fragment in line}
    first_column_right = min(line[0].right for line in lines if len(line) > 1)
    fragments = [fragment for fragment in ordered_fragments if fragment in lines_by_fragment]
    for upper, lower in pairwise(fragments):
        upper_line = lines_by_fragment[upper]
        lower_line = lines_by_fragment[lower]
        precedes_new_row = len(upper_line) == 1 < len(lower_line) and lower is lower_line[0]
        if precedes_new_row and _belongs_to_upper_row(upper, lower, fragments):
            continue
        is_adjacent = abs(upper.bottom - lower.top) < (lower.top - lower.bottom) / 2
        is_directly_below = is_adjacent and not _is_horizontally_disjoint([upper], [lower])
        both_have_letters = all(re.search(r"[^\W\d]", fragment.text) for fragment in (upper, lower))
        is_after_first_column = min(upper.left, lower.left) > first_column_right
        has_single_fragment_line = 1 in (len(upper_line), len(lower_line))
        if is_directly_below and both_have_letters and is_after_first_column and has_single_fragment_line:
            lower.text = f"{upper.text} {lower.text}"
            if len(upper_line) == 1:
                upper_line.clear()
            else:
                moved_fragment = lower_line.pop()
                upper_line[upper_line.index(upper)] = moved_fragment
                lines_by_fragment[lower] = upper_line
    return sorted(filter(None, lines), key=lambda line: -line[0].top)


def _belongs_to_upper_row(middle: TextFragment, lower: TextFragment, fragments: list[TextFragment]) -> bool:
    """Return whether `middle` is at least as close to the line above it as to `lower`, like a payment's reference."""
    distances_above = (fragment.bottom - middle.bottom for fragment in fragments if fragment.bottom > middle.bottom + 1)
    return min(distances_above, default=math.inf) < middle.bottom - lower.bottom + 1


def split_into_cells(lines: list[TextLine]) -> list[list[str]]:
    """Return a row for each line, with each fragment in the first column that it overlaps."""
    columns = _detect_columns(lines)
    rows = [[""] * len(columns) for _ in lines]
    for row, line in zip(rows, lines, strict=True):
        for fragment in line:
            index = next(iter(_find_overlapping_columns(fragment, columns)), 0)
            row[index] = f"{row[index]} {fragment.text}".lstrip()
    # A left-aligned header may not overlap its right-aligned numbers, which produces two columns that must be merged.
    for index in reversed(range(len(columns) - 1)):
        if rows[0][index] and not rows[0][index + 1] and not any(row[index] for row in rows[1:]):
            for row in rows:
                row[index : index + 2] = [row[index] + row[index + 1]]
    return rows


def _detect_columns(lines: list[TextLine]) -> list[ColumnBounds]:
    """Return the bounds of each column, from left to right.

    Lines with more fragments are processed first, so that a title that spans two columns does not merge them.
    """
    columns: list[ColumnBounds] = []
    for line in sorted(lines, key=len, reverse=True):
        for fragment in line:
            match _find_overlapping_columns(fragment, columns):
                case []:
                    columns = sorted([*columns, (fragment.left, fragment.right)])
                case [index]:
                    left, right = columns[index]
                    columns[index] = (min(left, fragment.left), max(right, fragment.right))
    return columns


def _find_overlapping_columns(fragment: TextFragment, columns: list[ColumnBounds]) -> list[int]:
    return [index for index, (left, right) in enumerate(columns) if fragment.left <= right and left <= fragment.right]
