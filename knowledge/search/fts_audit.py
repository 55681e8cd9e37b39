"""Finds deleted terms that remain in the stored pages of the FTS5 table `words`.

No FTS5 query returns a deleted term, so this module decodes the leaf pages in `words_data`. Their format is part of
SQLite's file format: https://www.sqlite.org/fts5.html#fts5_data_structures
"""

import sqlite3
from collections.abc import Iterator

# An id in `words_data` is segment_id << 37 | is_doclist_index << 36 | height << 31 | page_number.
_SELECT_LEAF_PAGES = "SELECT block FROM words_data WHERE id >> 37 > 0 AND (id >> 31) & 63 = 0"


def find_stale_terms(connection: sqlite3.Connection) -> set[bytes]:
    """Return the terms that are stored in a leaf page but occur in no row of `words`."""
    connection.execute("CREATE VIRTUAL TABLE temp.vocabulary USING fts5vocab (main, words, row)")
    connection.execute("BEGIN")  # Both queries must read the same snapshot.
    try:
        live_terms = {row[0] for row in connection.execute("SELECT CAST(term AS BLOB) FROM temp.vocabulary")}
        pages = (row[0] for row in connection.execute(_SELECT_LEAF_PAGES))
        return {term for page in pages for term in _decode_terms(page) if term not in live_terms}
    finally:
        connection.execute("ROLLBACK")
        connection.execute("DROP TABLE temp.vocabulary")


def _decode_terms(page: bytes) -> Iterator[bytes]:
    """Yield the terms of a leaf page. Its footer lists their offsets, and all but the first are prefix-compressed."""
    footer_offset = int.from_bytes(page[2:4])
    term_offset = 0
    key = b""
    while footer_offset < len(page):
        offset_delta, footer_offset = _decode_varint(page, footer_offset)
        term_offset += offset_delta
        prefix_length, offset = _decode_varint(page, term_offset) if key else (0, term_offset)
        suffix_length, offset = _decode_varint(page, offset)
        key = key[:prefix_length] + page[offset : offset + suffix_length]
        yield key[1:]  # The first byte of a key identifies the main index.


def _decode_varint(page: bytes, offset: int) -> tuple[int, int]:
    """Return the big-endian base-128 integer at `offset`, and the offset that follows it."""
    value = 0
    while page[offset] & 0x80:
        value = (value | page[offset] & 0x7F) << 7
        offset += 1
    return value | page[offset], offset + 1
