"""Decoding of text whose character encoding is unknown, and repair of invalid Unicode."""

import codecs
import re
from typing import NamedTuple

BYTE_ORDER_MARK = "\ufeff"
LINE_ENDING_PATTERN = re.compile(r"\r\n|\r|\n")
DETECTED_ENCODING_MESSAGE = "encoding was guessed to be {}: if letters look wrong, save it as UTF-8."
# These Python codecs are not character sets, and the first two take quadratic time.
NON_CHARSET_CODECS = ("punycode", "idna", "unicode-escape", "raw-unicode-escape", "undefined")


class DecodedText(NamedTuple):
    text: str  # Line endings are normalized to "\n".
    detected_encoding: str  # Empty for a Unicode encoding, whose detection is reliable.


def decode_bytes(data: bytes) -> DecodedText:
    """Decode `data` as UTF-8, or with the encoding that chardet detects if it is not valid UTF-8."""
    encoding = "utf-8-sig"
    try:
        # UTF-8 is tried first because chardet obeys a `<meta charset>` even where the text only quotes one.
        text = data.decode(encoding)
    except UnicodeDecodeError:
        encoding = _detect_encoding(data)
        text = data.decode(encoding, "replace")
    is_valid_unicode = encoding.lower().startswith("utf") and "\ufffd" not in text
    is_reliable = is_valid_unicode or encoding == "utf-8-sig"
    return DecodedText(re.sub(r"\r\n?", "\n", text), "" if is_reliable else encoding)


def _detect_encoding(data: bytes) -> str:
    import chardet

    era = chardet.EncodingEra.MODERN_WEB  # Excludes the DOS code pages, which often score higher on short texts.
    sample = data.lower()  # In uppercase text, such as a bank statement, chardet detects £ as a Thai letter.
    return chardet.detect(sample, encoding_era=era, prefer_superset=True)["encoding"] or "windows-1252"


def get_codec_name(charset: str) -> str:
    """Return the Python codec for `charset`. Raise LookupError if `charset` is not a known character set."""
    codec_name = codecs.lookup(charset).name
    if codec_name in NON_CHARSET_CODECS:
        raise LookupError(f"charset must name a character set, got {charset!r}")
    return codec_name


def replace_lone_surrogates(text: str) -> str:
    """Replace each unpaired surrogate with U+FFFD. JSON can contain one, but UTF-8 cannot encode it."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
