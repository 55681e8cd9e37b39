"""Document digests are stored. If one changes, an upgraded home no longer recognizes its files."""

import subprocess
import sys
from collections.abc import Iterator

import pytest

from knowledge.documents import filesystem
from knowledge.parsers import formats

SUFFIXES_BY_DIGEST = {
    "c455c1eb357b03720a90e6f3a57d80cb9f6f1eeb99c9b86b8a91c3d54e8b4d0e": (".pdf"),
    "b29229c7590b0eaf6977862bf72a3291707a76423c71387216cf12f193e6c040": (
        ".docx .docm .pptx .pptm .ppsx .odt .odp .epub"
    ),
    "8e73435451bbe9ec977b32454c0f53b83c0c8c4644b0e53f7532dc676f9eed54": (".xlsx .xlsm"),
    "41ddb0e23f86c53f6531a9e2a49ecd689fd8a5e45f928fc0a5e862bd91276941": (".xls"),
    "944abdd9169d73dc339b4ee4004768569129d37eaf5c462e3e68bd9db581c153": (".ods"),
    "e543824c14a20c297324bbeca5a821e2d5b441a7f325fe4192f5f88eef99f65d": (".rtf"),
    "8f0efc36a2596300708ced2158a04f1019794cbb40c7bedee7a111aae7cfce9d": (
        ".jpg .jpeg .png .webp .heic .heif .avif .gif .bmp .tif .tiff"
    ),
    "4c4325d10d121e3126a95a6265f1c96560ee39624c6d0f07f2eb5122a9905759": (".eml"),
    "f9f25ccb7fba41934782f48b6ffe5e3a92daa5748ef42c674733f212684eb37e": (".csv .tsv"),
    "968a11f213df0909d196dc636cebf3a9824054de3c7285a52584662111096a8b": (".html .htm .xhtml"),
    "d6542956137f2aae8eb65e79fb4fe9be4980f230af19f35952826fc2f4e4c919": (".md .markdown"),
    "602e51a90332ca0d1fc2ab1a4e6d8120c777588266f47412a33a122fd80e15dd": (".txt .py"),
}
EXPECTED_DIGESTS = {suffix: digest for digest, suffixes in SUFFIXES_BY_DIGEST.items() for suffix in suffixes.split()}


@pytest.mark.parametrize(("suffix", "expected_digest"), EXPECTED_DIGESTS.items())
def test_digest_matches_released_digest(tmp_path, suffix, expected_digest):
    path = tmp_path / f"sample{suffix}"
    path.write_bytes(b"sample content\n")
    version_suffix = "" if suffix in (".txt", ".py") else f":{formats.PARSER_VERSION}"
    assert filesystem.compute_file_digest(path) == expected_digest
    assert filesystem.compute_parse_digest(path) == expected_digest + version_suffix


def test_parser_entry_points_import_their_implementations(tmp_path):
    path = tmp_path / "sample"
    path.write_text("sample content\n")
    for parser in {*formats.PARSERS_BY_SUFFIX.values(), formats.TEXT_PARSER}:
        assert isinstance(parser.parse(path), Iterator), parser.frozen_id


def test_importing_formats_loads_no_parser():
    program = "import sys, knowledge.parsers.formats; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    parser_modules = {name for name in modules if name.startswith("knowledge.parsers.")}
    assert parser_modules == {"knowledge.parsers.entry_points", "knowledge.parsers.formats"}
