"""The decision whether an upload is a revision of a stored file, or another file with the same name.

A chat drops a file's directory, a browser numbers repeated downloads, and a bank gives every statement one name, so
the decision compares contents. A revision hides its predecessor from search, so any doubt means another file.
These functions block.
"""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

from agents.files.archives import NamedContent
from agents.files.catalog import CatalogFile, normalize_name
from agents.files.name_matching import iter_numbered_names, strip_copy_number
from knowledge.parsers import formats
from memory.home import compute_bytes_fingerprint, compute_file_fingerprint

MIN_LINE_SIMILARITY = 0.5
MIN_RETAINED_FRACTION = 0.5
MAX_CHANGED_FIGURES_FRACTION = 0.25
MAX_COMPARED_CHARS = 500_000
TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".xlsm", ".xls", ".ods")
MIN_ROW_CELLS = 3  # In a table with at least this many columns, a line with fewer cells is a preamble or a note.
CELL_SEPARATOR_PATTERN = re.compile(r"[,;\t|]")
DIGIT_PATTERN = re.compile(r"\d")


def list_same_name_files(name: str, files: Sequence[CatalogFile]) -> list[CatalogFile]:
    """Return the files that are called `name`, or that were numbered because `name` was in use."""
    key = normalize_name(name)
    return [file for file in files if key in (normalize_name(file.name), normalize_name(strip_copy_number(file.name)))]


def find_working_file(name: str, data: bytes, tenant_files: Sequence[CatalogFile]) -> CatalogFile | None:
    """Return the one working file, in any directory, that has the base name `name` and most lines of `data`."""
    base_names = {normalize_name(name), normalize_name(strip_copy_number(name))}
    similarities = {
        file: _compute_line_similarity(file, data)
        for file in tenant_files
        if normalize_name(file.name).rpartition("/")[2] in base_names and _is_working_file(file)
    }
    threshold = max([MIN_LINE_SIMILARITY, *similarities.values()])
    best_files = [file for file, similarity in similarities.items() if similarity >= threshold]
    return best_files[0] if len(best_files) == 1 else None


def compute_revision_score(path: Path, old_text: str, new_text: str) -> float:
    """Return the fraction of `old_text` that `new_text` retains, or 0 if it is no revision of the file at `path`."""
    old_lines = _split_lines(old_text)
    new_lines = _split_lines(new_text)
    if path.suffix.lower() in TABLE_SUFFIXES:
        old_rows = _get_data_rows(old_lines)
        fraction = _compute_retained_fraction(old_rows, set(new_lines))
        has_one_changed_row = len(old_rows - set(new_lines)) == 1
        return fraction if fraction > MIN_RETAINED_FRACTION or has_one_changed_row else 0
    # Two invoices or statements share their boilerplate, and differ in the lines that have figures.
    figure_lines = set() if _is_source_code(path) else set(filter(DIGIT_PATTERN.search, old_lines))
    if len(figure_lines - set(new_lines)) > max(1, MAX_CHANGED_FIGURES_FRACTION * len(figure_lines)):
        return 0
    fraction = max(
        _compute_retained_fraction(set(old_lines), set(new_lines)) if len(old_lines) > 2 else 0,
        _compute_retained_fraction(_get_word_bigrams(old_lines), _get_word_bigrams(new_lines)),
    )
    return fraction if fraction >= MIN_RETAINED_FRACTION else 0


def compute_text_revision_score(file: CatalogFile, data: bytes) -> float:
    """Return `compute_revision_score` for a text file, and 0 for a binary format."""
    if not formats.is_text_format(file.path):
        return 0
    with file.path.open("rb") as stream:
        old_data = stream.read(MAX_COMPARED_CHARS)
    return compute_revision_score(file.path, _decode_prefix(old_data), _decode_prefix(data))


def allocate_file_name(name: str, files: Sequence[CatalogFile], *, is_strict: bool) -> str:
    """Return `name`, numbered if it is the name of one of `files` or of a directory.

    With `is_strict`, the name must not shadow a file that a lookup without directory or suffix finds.
    """
    used_keys = {normalize_name(file.name).partition("/")[0] for file in files}
    if is_strict:
        base_names = [normalize_name(file.name).rpartition("/")[2] for file in files]
        used_keys.update(base_names, (Path(base_name).stem for base_name in base_names))

    def is_available(candidate: str) -> bool:
        key = normalize_name(candidate)
        return key not in used_keys and not (is_strict and Path(key).stem in used_keys)

    return next(filter(is_available, iter_numbered_names(name)))


def resolve_zip_directory(named_contents: Sequence[NamedContent], tenant_files: Sequence[CatalogFile]) -> str | None:
    """Return the directory that replaces `get_root_directory` in the names, or None if a new one is needed.

    An existing directory is reused if its name starts with the same word and it matches most of the files.
    """
    root_directory = get_root_directory(named_contents)
    root_word = _get_first_word(root_directory)
    contents = {normalize_name(name.removeprefix(root_directory)): data for name, data in named_contents}
    collision_counts: Counter[str] = Counter()
    match_counts: Counter[str] = Counter()
    for file in tenant_files:
        if _get_first_word(file.name) != root_word:
            continue
        parts = file.name.split("/")
        for depth in range(1, len(parts)):
            data = contents.get(normalize_name("/".join(parts[depth:])))
            if data is None:
                continue
            directory = "/".join(parts[:depth]) + "/"
            unnumbered_directory = "/".join([strip_copy_number(parts[0]), *parts[1:depth], ""])
            has_same_name = normalize_name(root_directory) in map(normalize_name, (directory, unnumbered_directory))
            if normalize_name(directory) == normalize_name(root_directory):
                directory = root_directory
            collision_counts[directory] += 1
            match_counts[directory] += _is_member_revision(file, data, has_same_name=has_same_name)
    # A project may rewrite a few files, whereas a zip of documents must not replace an unrelated one.
    is_project = any(_is_source_code(Path(name)) for name in contents)

    def is_compatible(directory: str) -> bool:
        mismatch_count = collision_counts[directory] - match_counts[directory]
        return not mismatch_count or (is_project and mismatch_count < match_counts[directory])

    candidates = [
        directory
        for directory, count in match_counts.most_common()
        if count > len(contents) / 2 and is_compatible(directory)
    ]
    if candidates:
        return root_directory if root_directory in candidates else candidates[0]
    return root_directory if is_compatible(root_directory) else None


def compare_with_existing(
    directory: str, named_contents: Sequence[NamedContent], tenant_files: Sequence[CatalogFile]
) -> tuple[list[str], list[str], list[str]]:
    """Return the names of the files in `directory` that a zip leaves unchanged, that it replaces and that it lacks."""
    contents = {normalize_name(name): data for name, data in named_contents}
    unchanged_names: list[str] = []
    replaced_names: list[str] = []
    missing_names = []
    for file in sorted(tenant_files, key=lambda file: file.name):
        key = normalize_name(file.name)
        if key in contents:
            (unchanged_names if _has_content(file, contents[key]) else replaced_names).append(file.name)
        elif key.startswith(normalize_name(directory)):
            missing_names.append(file.name)
    return unchanged_names, replaced_names, missing_names


def get_root_directory(named_contents: Sequence[NamedContent]) -> str:
    """Return the directory that is named after the zip, or its subdirectory if that contains every file."""
    prefixes = {"/".join(name.split("/")[:-1][:2]) for name, _ in named_contents}
    directory = prefixes.pop() if len(prefixes) == 1 else named_contents[0][0].partition("/")[0]
    return f"{directory}/"


def _is_member_revision(file: CatalogFile, data: bytes, *, has_same_name: bool) -> bool:
    if _has_content(file, data):
        return True
    return (has_same_name or _is_working_file(file)) and bool(compute_text_revision_score(file, data))


def _has_content(file: CatalogFile, data: bytes) -> bool:
    return file.size_bytes == len(data) and compute_file_fingerprint(file.path) == compute_bytes_fingerprint(data)


def _is_working_file(file: CatalogFile) -> bool:
    """Return whether `file` is source code or was written by an agent.

    Other documents, such as two letters or bank statements, can be similar without being versions of one file.
    """
    return file.kind == "written" or (file.kind == "uploads" and _is_source_code(file.path))


def _is_source_code(path: Path) -> bool:
    return path.suffix.lower() not in (*formats.PARSERS_BY_SUFFIX, ".txt", ".log") and formats.is_text_format(path)


def _compute_line_similarity(file: CatalogFile, data: bytes) -> float:
    """Return the common lines as a fraction of the larger set of lines, or 0 if either side exceeds one megabyte."""
    if max(file.size_bytes, len(data)) > formats.MEGABYTE:
        return 0
    old_lines = set(_split_lines(_decode_prefix(file.path.read_bytes())))
    new_lines = set(_split_lines(_decode_prefix(data)))
    return len(old_lines & new_lines) / max(len(old_lines), len(new_lines), 1)


def _decode_prefix(data: bytes) -> str:
    """Decode the start of `data` for comparison. Removing NUL bytes makes the ASCII characters of UTF-16 readable."""
    return data[:MAX_COMPARED_CHARS].replace(b"\0", b"").decode("utf-8-sig", "surrogateescape")


def _split_lines(text: str) -> list[str]:
    return list(filter(None, map(str.strip, text[:MAX_COMPARED_CHARS].splitlines())))


def _get_data_rows(lines: list[str]) -> set[str]:
    """Return the lines of a table without its preamble and header, which all exports from one source share."""
    cell_counts = [sum(bool(cell.strip('" ')) for cell in CELL_SEPARATOR_PATTERN.split(line)) for line in lines]
    min_cell_count = min(MIN_ROW_CELLS, max(cell_counts, default=0))
    rows = [line for line, cell_count in zip(lines, cell_counts, strict=True) if cell_count >= min_cell_count][1:]
    return set(filter(DIGIT_PATTERN.search, rows)) or set(rows)


def _get_word_bigrams(lines: list[str]) -> set[tuple[str, str]]:
    return set(pairwise(" ".join(lines).split()))


def _compute_retained_fraction[Element](old_elements: set[Element], new_elements: set[Element]) -> float:
    return len(old_elements & new_elements) / max(len(old_elements), 1)


def _get_first_word(name: str) -> str:
    return re.split(r"[\W\d_]", normalize_name(name), maxsplit=1)[0]
