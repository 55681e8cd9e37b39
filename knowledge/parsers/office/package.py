"""Read the ZIP container that most office formats use."""

import io
import posixpath
import re
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from lxml import etree

from knowledge.errors import ParseError
from knowledge.parsers.formats import MEGABYTE, OMISSION_MARKER
from knowledge.search.chunk import Chunk

# Office uses compound files for encrypted documents and for its formats from before 2007.
COMPOUND_FILE_SIGNATURE = b"\xd0\xcf\x11\xe0"
ENCRYPTED_MESSAGE = "It is encrypted or in an old Office format: save it in today's format, without a password."
MEDIA_PART_PATTERN = re.compile(
    r"(?!docProps/|Thumbnails/)(.*\.(png|jpe?g|gif|bmp|tiff?|webp|svg|emf|wmf)|(.*/)?(media|Pictures)/.+)", re.I
)
# The embedded workbook of a chart is not an omission, because its values are read from the chart part.
EMBEDDED_PART_PATTERN = re.compile(r".*/embeddings/(?!Microsoft_(Office_)?Excel_(Work)?sheet).+|word/afchunk.*", re.I)


def read_file_header(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(64)


class OfficePackage(zipfile.ZipFile):
    def __init__(self, path: Path, max_xml_bytes: int) -> None:
        """Open `path`. Raise `ParseError` if it is encrypted, or its uncompressed content exceeds `max_xml_bytes`."""
        if read_file_header(path).startswith(COMPOUND_FILE_SIGNATURE):
            raise ParseError(ENCRYPTED_MESSAGE)
        super().__init__(path)
        self.part_names = set(self.namelist())
        self._content_part_names = [
            name
            for name in self.namelist()
            if not (MEDIA_PART_PATTERN.fullmatch(name) or EMBEDDED_PART_PATTERN.fullmatch(name))
        ]
        if sum(self.getinfo(name).file_size for name in self._content_part_names) > max_xml_bytes:
            raise ParseError(f"It unpacks to more than {max_xml_bytes // MEGABYTE} MB: split it into smaller files.")
        if "META-INF/manifest.xml" in self.part_names and b"encryption-data" in self.read("META-INF/manifest.xml"):
            raise ParseError(ENCRYPTED_MESSAGE)

    def parse_part(self, part_name: str) -> Any:
        """Return the root XML element of a part."""
        return etree.fromstring(self.read(part_name), etree.XMLParser(resolve_entities=False, huge_tree=True))

    def iter_related_parts(self, part_name: str, *relationship_types: str) -> Iterator[Any]:
        """Yield the root element of each part that an OOXML part references with one of `relationship_types`."""
        directory, filename = posixpath.split(part_name)
        relationships_name = posixpath.join(directory, "_rels", f"{filename}.rels")
        if relationships_name not in self.part_names:
            return
        for relationship in self.parse_part(relationships_name):
            target = unquote(relationship.get("Target", ""))
            target_name = posixpath.normpath(posixpath.join("/", directory, target))[1:]
            relationship_type = posixpath.basename(relationship.get("Type", ""))
            if relationship_type in relationship_types and target_name in self.part_names:
                yield self.parse_part(target_name)

    def repack_parts(self, read_part: Callable[[OfficePackage, str], bytes]) -> bytes:
        """Return a ZIP archive that holds the result of `read_part` for each content part.

        Media and embedded files are excluded, because they are not parsed and can be most of the file.
        """
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w") as archive:
            for name in dict.fromkeys(self._content_part_names):
                archive.writestr(name, read_part(self, name))
        return buffer.getvalue()

    def iter_omissions(self) -> Iterator[Chunk]:
        """Yield warnings about the media and embedded files, which are not parsed."""
        media_count = sum(1 for name in self.part_names if MEDIA_PART_PATTERN.fullmatch(name))
        embedded_file_count = sum(1 for name in self.part_names if EMBEDDED_PART_PATTERN.fullmatch(name))
        return build_omission_chunks(media_count, embedded_file_count)


def build_omission_chunks(media_count: int, embedded_file_count: int) -> Iterator[Chunk]:
    if media_count:
        warning = f"Its pictures or recordings ({media_count:,}) were not read: add any text in them apart."
        yield Chunk(warning, OMISSION_MARKER)
    if embedded_file_count:
        warning = f"The files embedded in it ({embedded_file_count:,}) were not read: save them apart and add them."
        yield Chunk(warning, OMISSION_MARKER)
