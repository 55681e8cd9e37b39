"""Parsers that convert files into chunks. Every module except `formats` runs in a worker process.

To add a format, write a function that yields the file's text chunks and grids, wrap it with a lazy import in
`entry_points`, and register a `ParserSpec` for it in `formats.PARSERS_BY_SUFFIX`.

A spec's `frozen_id` is hashed into stored digests, so it must never change. Increment
`formats.PARSER_VERSION` whenever the output of a parser changes.
"""
