import csv
import random
import zipfile
from datetime import date

import docx
import openpyxl
import pytest
from reportlab.pdfgen.canvas import Canvas

from knowledge.errors import ParseError
from knowledge.parsers import formats
from knowledge.parsers.chunking import MAX_CHUNK_CHARS, iter_chunks
from knowledge.search.chunk import Chunk


def read_chunks(path, content=None):
    """Write `content` to `path` if it is given, and return the file's chunks."""
    if content is not None:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    formats.validate_file(path)
    return list(iter_chunks(path))


def write_pdf(path, pages, **canvas_options):
    """Write a PDF with a filled rectangle and a list of text lines on each page, and return `path`."""
    canvas = Canvas(str(path), **canvas_options)
    for lines in pages:
        canvas.rect(10, 10, 50, 50, fill=1)
        for index, line in enumerate(lines):
            canvas.drawString(50, 700 - 14 * index, line)
        canvas.showPage()
    canvas.save()
    return path


def test_pdf_chunks_have_page_numbers_and_whole_sentences(tmp_path):
    sentence_lines = ["The boiler in the cellar of the house has to be serviced once in", "every year."]
    path = write_pdf(tmp_path / "a.PDF", [["Contents"], [], sentence_lines])
    assert read_chunks(path) == [Chunk("Contents", "page 1"), Chunk(" ".join(sentence_lines), "page 3")]


def test_docx_preserves_order_of_headings_paragraphs_and_tables(tmp_path):
    document = docx.Document()
    document.add_heading("Trip", 1)
    document.add_heading("Costs", 2)
    document.add_paragraph("Before the table, file_name * 2.")
    table = document.add_table(3, 2)
    for cell, text in zip(table._cells, ["Day", "Item", "Monday", "Tea | milk", "", "Bus"], strict=True):
        cell.text = text
    table.cell(1, 0).merge(table.cell(2, 0))
    document.add_heading("Packing", 2)
    document.add_paragraph("Boots")
    document.save(tmp_path / "a.docx")
    assert read_chunks(tmp_path / "a.docx") == [
        Chunk("# Trip\n\n## Costs\n\nBefore the table, file_name * 2.", "Trip > Costs"),
        Chunk("Day | Item\nMonday | Tea | milk\nMonday | Bus", "Trip > Costs, rows 2-3"),
        Chunk("## Packing\n\nBoots", "Trip > Packing"),
    ]


def test_xlsx_cells_use_their_number_formats(tmp_path):
    workbook = openpyxl.Workbook()
    sheet = workbook.create_sheet("Rent")
    for row in (
        ["Ledger"],
        [],
        ["Due", "Rise", "Zip", "Sum", "Twice"],
        [date(2024, 2, 1), 0.07, 501, 0.1 + 0.2, "=D4*2"],
    ):
        sheet.append(row)
    for coordinate, number_format in {"B4": "0%", "C4": "00000", "D4": "[$€-407]#,##0.00"}.items():
        sheet[coordinate].number_format = number_format
    workbook.save(tmp_path / "a.xlsx")
    expected_row = "Due: 2024-02-01 | Rise: 7% | Zip: 00501 | Sum: €0.30 | Twice: =D4*2"
    assert read_chunks(tmp_path / "a.xlsx") == [Chunk(f"Ledger\n{expected_row}", "sheet Rent, rows 1-4")]


def test_xlsx_merged_cell_is_repeated_in_each_row(tmp_path):
    workbook = openpyxl.Workbook()
    for row in (["Trip"], [], ["Day", "Cost", "Payer"], ["Mon", 1, "Ann"], [None, 2], [None, 3]):
        workbook.active.append(row)
    for cell_range in ("A1:C2", "A4:A6", "C4:C5", "H1:I6"):
        workbook.active.merge_cells(cell_range)
    workbook.save(tmp_path / "a.xlsx")
    expected = ["Trip", "Day: Mon | Cost: 1 | Payer: Ann", "Day: Mon | Cost: 2 | Payer: Ann", "Day: Mon | Cost: 3"]
    assert read_chunks(tmp_path / "a.xlsx") == [Chunk("\n".join(expected), "sheet Sheet, rows 1-6")]


@pytest.mark.parametrize(
    "content",
    [
        'Name,Town,Fee\nZoë,Köln,12\n"Li, Wei",Málaga,7\n',
        "\ufeffName;Town;Fee\r\nZoë;Köln;12\r\nLi, Wei;Málaga;7",
        "sep=;\nName;Town;Fee;\n;;;\nZoë;Köln;12;\n\nLi, Wei;Málaga;7;\n",
        "Name\tTown\tFee\rZoë\tKöln\t12\rLi, Wei\tMálaga\t7\r",
        'Name, Town, Fee\nZoe\u0308, Köln , 12\n"Li,\nWei", "Málaga", 7\n',
    ],
)
def test_csv_dialects_produce_identical_chunks(tmp_path, content):
    expected = "Name: Zoë | Town: Köln | Fee: 12\nName: Li, Wei | Town: Málaga | Fee: 7"
    assert [chunk.text for chunk in read_chunks(tmp_path / "a.csv", content)] == [expected]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("tea,3.50\nmilk,2", ["tea | 3.50\nmilk | 2"]),
        (
            ",2023,,2024,\nShop,In,Out,In,Out\nA,1,2,3,4",
            ["| 2023 |  | 2024\nShop | In | Out | In | Out\nA | 1 | 2 | 3 | 4"],
        ),
        ("Account,Home\n\nDay,What,Sum\nMon,tea,3", ["Account | Home\nDay: Mon | What: tea | Sum: 3"]),
        (",2023,2024\ntea,1,2", ["tea | 2023: 1 | 2024: 2"]),
        ("Item,Cost\ntea,3\n\nGuest,Age\nAnn,40", ["Item | Cost\ntea | 3", "Guest | Age\nAnn | 40"]),
        ("Tenant,Mara\nLandlord,Otto\nRent,950", ["Tenant | Mara\nLandlord | Otto\nRent | 950"]),
        ("Name,Mara,Town,Köln\nAge,40,Zip,50667", ["Name | Mara | Town | Köln\nAge | 40 | Zip | 50667"]),
        ("Ann,Köln,tea\nBob,Rome,jam", ["Ann | Köln | tea\nBob | Rome | jam"]),
    ],
)
def test_table_values_are_labeled_only_with_a_certain_header(tmp_path, content, expected):
    assert [chunk.text for chunk in read_chunks(tmp_path / "a.csv", content)] == expected


@pytest.mark.parametrize("seed", range(40))
def test_random_table_rows_have_labels_and_row_numbers(tmp_path, seed):
    rng = random.Random(seed)
    header = [f"column{index}" for index in range(rng.randint(3, 12))]
    title_rows = [["A title, with a comma"], []] if rng.randint(0, 1) else []
    rows = [
        [rng.choice(["", f"v{index}x{name}", f'v{index}, "{name}"; é']) for name in header[1:]] + [f"id{index}"]
        for index in range(rng.randint(3, 60))
    ]
    path = tmp_path / "a.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=rng.choice(",;\t|")).writerows([*title_rows, header, *rows])
    chunks = read_chunks(path)
    for row_number, row in enumerate(rows, len(title_rows) + 2):
        expected_line = " | ".join(f"{name}: {value}" for name, value in zip(header, row, strict=True) if value)
        (location,) = [chunk.location for chunk in chunks if expected_line in chunk.text.split("\n")]
        row_range = location.split()[1].split("-")
        assert int(row_range[0]) <= row_number <= int(row_range[-1])


def test_html_includes_only_visible_content(tmp_path):
    html = """<meta charset="windows-1252"><style>p{}</style><nav>Home</nav><script>track()</script>
        <table><tr><td><h1>Café</h1><p>Open &amp; <a href="/x">warm</a>.<!-- draft -->
        <table><tr><th>Day<th>From<th>To<tr><td colspan=2>Monday<td>12:00</table></table>"""
    assert read_chunks(tmp_path / "a.html", html.encode("cp1252")) == [
        Chunk("# Café\n\nOpen & warm.", "Café"),
        Chunk("Day: Monday | To: 12:00", "Café, row 2"),
    ]


def test_html_with_deeply_nested_unclosed_tags_is_parsed(tmp_path):
    chunks = read_chunks(tmp_path / "a.html", "<div><font>line" * 1500 + " end")
    assert chunks[-1].text.endswith("line end")


def test_markdown_ignores_headings_in_code_and_front_matter(tmp_path):
    markdown = "---\ntags: home\n---\n# Setup\n```sh\n# not a heading\n```\n\nUse\n===\nRun it."
    assert [chunk.location for chunk in read_chunks(tmp_path / "a.md", markdown)] == ["", "Setup", "Use"]


@pytest.mark.parametrize("seed", range(30))
@pytest.mark.parametrize("filename", ["a.md", "a.py"])
def test_chunks_contain_every_word_and_respect_size_limit(tmp_path, filename, seed):
    rng = random.Random(seed)
    separators = [" "] * 20
    separators += [". ", "\n", "\n\n", "\n# ", "\n## ", "\n- ", "\n> ", "\n```\n", "\n---\n", "\n    ", " | "]
    separators.append("\n\n| h | i |\n|---|---|\n| ")
    words = [f"w{index}ö" for index in range(rng.choice([1, 30, 900, 4000]))]
    chunks = read_chunks(tmp_path / filename, "".join(word + rng.choice(separators) for word in words))
    assert max(len(chunk.text) for chunk in chunks) <= MAX_CHUNK_CHARS
    output_text = " ".join(chunk.text for chunk in chunks)
    assert [word for word in words if word not in output_text] == []


@pytest.mark.parametrize(
    ("filename", "content", "expected_message"),
    [
        ("a.txt", b"", "empty"),
        ("a.md", b" \n\n", "no text"),
        ("a.bin", bytes(range(256)), "not text"),
        ("a.txt", b"a\0b\0", "NUL bytes"),
        ("a.csv", b'Item,Cost\n"tea,3\nmilk,2\n', "row 2 is never closed"),
        ("a.doc", b"x", "save it as DOCX"),
        ("a.xlsb", b"x", "save it as XLSX"),
        ("a.docx", b"\xd0\xcf\x11\xe0" + bytes(600), "encrypted"),
        ("a.xlsx", b"PK\x03\x04 and no more", "cut short"),
        ("a.pdf", b"<html>Please sign in</html>", "not really PDF"),
    ],
)
def test_invalid_file_error_states_the_cause(tmp_path, filename, content, expected_message):
    with pytest.raises(ParseError, match=expected_message):
        read_chunks(tmp_path / filename, content)


def test_invalid_pdf_error_states_the_cause(tmp_path):
    truncated_path = write_pdf(tmp_path / "truncated.pdf", [["Words"]])
    data = truncated_path.read_bytes()
    truncated_path.write_bytes(data[: len(data) // 2])
    blank_path = tmp_path / "blank.pdf"
    canvas = Canvas(str(blank_path))
    canvas.showPage()
    canvas.save()
    encrypted_path = write_pdf(tmp_path / "encrypted.pdf", [["Words"]], encrypt="password")
    oversized_path = write_pdf(tmp_path / "oversized.pdf", [[]] * (formats.MAX_PAGE_COUNT + 1))
    for path, expected_message in (
        (truncated_path, "cut"),
        (blank_path, "no text"),
        (encrypted_path, "encrypted"),
        (oversized_path, "pages"),
    ):
        with pytest.raises(ParseError, match=expected_message):
            read_chunks(path)


def test_oversized_file_is_rejected_before_parsing(tmp_path):
    with (tmp_path / "a.txt").open("wb") as file:
        file.truncate(formats.MAX_TEXT_FILE_BYTES + 1)
    with pytest.raises(ParseError, match="larger than 50 MB"):
        read_chunks(tmp_path / "a.txt")
    with zipfile.ZipFile(tmp_path / "a.docx", "w") as archive:
        archive.writestr("word/document.xml", "")
        archive.infolist()[0].file_size = formats.MAX_DOCUMENT_XML_BYTES + 1
    with pytest.raises(ParseError, match="unpacks to more"):
        read_chunks(tmp_path / "a.docx")
