"""A stream that repairs the invalid JSON escapes found in exports, so that a strict streaming parser accepts them."""

import codecs
import re
from typing import IO

READ_SIZE_BYTES = 65_536
MAX_ESCAPE_BYTES = len(rb"\ud83c\udf32")
ESCAPE_PATTERN = re.compile(
    rb"\\(?:\\|u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w"
    rb"|x(?P<control>[0-9a-fA-F]{2})|(?P<lone_surrogate>u[dD][89a-fA-F]\w\w))"
)


class JsonStream:
    r"""A binary file wrapper that removes a byte order mark and repairs two kinds of escape.

    Telegram Desktop writes control characters as `\xNN`, and a truncated text can end in a lone surrogate.
    """

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._peeked_chunk = self._read_chunk().removeprefix(codecs.BOM_UTF8)
        self.first_byte = self._peeked_chunk.lstrip()[:1]

    def read(self, size: int = -1) -> bytes:
        """Return the next chunk, whose length is independent of `size`.

        A `size` of 0 consumes nothing. ijson passes it first, to check whether the stream returns bytes.
        """
        if not size:
            return b""
        chunk = self._peeked_chunk or self._read_chunk()
        self._peeked_chunk = b""
        return chunk

    def _read_chunk(self) -> bytes:
        chunk = bytearray(self._file.read(READ_SIZE_BYTES))
        # The chunk is extended until no escape can span its end.
        while b"\\" in chunk[-MAX_ESCAPE_BYTES:] and (extra_bytes := self._file.read(MAX_ESCAPE_BYTES)):
            chunk += extra_bytes
        return ESCAPE_PATTERN.sub(_repair_escape, bytes(chunk))


def _repair_escape(match: re.Match[bytes]) -> bytes:
    if match["control"]:
        return rb"\u00" + match["control"]
    if match["lone_surrogate"]:
        return rb"\ufffd"
    return match[0]
