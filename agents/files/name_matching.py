"""Detection of the file names that a message mentions, and numbering of files that share a name."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import count
from pathlib import PurePosixPath

from agents.files.catalog import normalize_name
from knowledge.documents.filesystem import MAX_STEM_BYTES, MAX_SUFFIX_CHARS

WORD_PATTERN = re.compile(r"[^\W\d_]+|\d+")
COPY_NUMBER_PATTERN = re.compile(r" ?\(\d{1,3}\)(?=(\.\w+)?$)")
MIN_PARTIAL_MATCH_CHARS = 4
MAX_CACHED_NAMES = 50_000


@dataclass
class FileNameMatches:
    """File names, grouped by the confidence that the message refers to them."""

    # The message has the name or all of its words: "lease-2024.pdf" or "lease 2024".
    exact_matches: list[str] = field(default_factory=list)
    # The message has the only word of the name: "shopping" for shopping.md.
    single_word_matches: list[str] = field(default_factory=list)
    # The message has one word of the name, in the singular or the plural: "leases" for lease-2024.pdf.
    partial_matches: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _LiteralMatch:
    """An occurrence of a base name, including its suffix, in a message."""

    name: str
    base_name: str
    end_index: int
    has_full_path: bool

    @property
    def specificity(self) -> tuple[int, bool]:
        return len(self.base_name), self.has_full_path


def strip_copy_number(name: str) -> str:
    """Return "a.csv" for "a (2).csv"."""
    return COPY_NUMBER_PATTERN.sub("", name)


def iter_numbered_names(name: str) -> Iterator[str]:
    """Yield `name`, and then "a (2).csv", "a (3).csv" and so on. A long stem is truncated so that the number fits."""
    yield name
    directory, separator, base_name = strip_copy_number(name).rpartition("/")
    suffix = PurePosixPath(base_name).suffix
    if len(suffix) > MAX_SUFFIX_CHARS:
        suffix = ""
    stem_bytes = (base_name.removesuffix(suffix) or "file").encode()
    for number in count(2):
        label = f" ({number})"
        stem = stem_bytes[: MAX_STEM_BYTES - len(label)].decode(errors="ignore")
        yield f"{directory}{separator}{stem}{label}{suffix}"


def match_file_names(message: str, names: Iterable[str]) -> FileNameMatches:
    """Return those of `names` that `message` mentions. "a.csv" also mentions "a (2).csv"."""
    text = normalize_name(message)
    message_words = WORD_PATTERN.findall(text)
    padded_message = f" {' '.join(message_words)} "
    message_singulars = {word.removesuffix("s") for word in message_words}
    matches = FileNameMatches()
    literal_matches = []
    phrase_matches = []
    numbered_names = []
    for name in names:
        base_name, name_words, name_singulars = _tokenize_name(name)
        if message_singulars.isdisjoint(name_singulars) and base_name not in text:
            continue
        if COPY_NUMBER_PATTERN.search(base_name):
            numbered_names.append(name)
        if "." in base_name and base_name in text and (match := _search_whole_name(base_name, text)):
            has_full_path = text[: match.end()].endswith(normalize_name(name))
            literal_matches.append(_LiteralMatch(name, base_name, match.end(), has_full_path))
        elif name_words and f" {' '.join(name_words)} " in padded_message:
            phrase_matches.append((name, base_name.rpartition(".")[0], len(name_words)))
        elif any(
            len(word) >= MIN_PARTIAL_MATCH_CHARS and word.isalpha() and word.removesuffix("s") in message_singulars
            for word in name_words
        ):
            matches.partial_matches.append(name)
    # The most specific name wins, so "old lease.pdf" does not match lease.pdf, nor "src/a.py" another a.py.
    for literal_match in literal_matches:
        overlapping_matches = (other for other in literal_matches if other.end_index == literal_match.end_index)
        if not any(other.specificity > literal_match.specificity for other in overlapping_matches):
            matches.exact_matches.append(literal_match.name)
    # A literal match suppresses phrase matches of its stem, so "a-1.pdf" does not match a-1.docx.
    for name, stem, word_count in phrase_matches:
        if any(stem in literal_match.base_name for literal_match in literal_matches):
            continue
        if word_count > 1:
            matches.exact_matches.append(name)
        else:
            matches.single_word_matches.append(name)
    matches.exact_matches += [
        name
        for name in numbered_names
        if name not in matches.exact_matches and strip_copy_number(name) in matches.exact_matches
    ]
    return matches


@lru_cache(MAX_CACHED_NAMES)
def _tokenize_name(name: str) -> tuple[str, list[str], list[str]]:
    """Return the normalized base name, the words of its stem, and their singular forms.

    The result is cached, because every message is compared with every name.
    """
    base_name = normalize_name(name).rpartition("/")[2]
    words = WORD_PATTERN.findall(base_name.rpartition(".")[0] or base_name)
    return base_name, words, [word.removesuffix("s") for word in words]


def _search_whole_name(base_name: str, text: str) -> re.Match[str] | None:
    """Return the first occurrence of `base_name` that is not part of a longer name."""
    return re.search(rf"(?<![a-z0-9_.-]){re.escape(base_name)}(?![a-z0-9_])", text)
