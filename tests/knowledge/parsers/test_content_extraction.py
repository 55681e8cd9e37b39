"""Each parser extracts a format's content as the authoring application displays it, or reports it as omitted."""

import io
import zipfile
from datetime import date, datetime, time, timedelta
from email.message import EmailMessage

import docx
import openpyxl
import pptx
import pytest
import xlwt
from docx.oxml import parse_xml
from docx.oxml.ns import nsdecls
from openpyxl.comments import Comment
from PIL import Image
from reportlab.pdfgen.canvas import Canvas
from reportlab.platypus import Paragraph, SimpleDocTemplate, Table

from knowledge.errors import ParseError
from knowledge.parsers import formats
from knowledge.parsers.chunking import iter_sections
from knowledge.parsers.office.number_formats import apply_number_format
from knowledge.tabular import database

ODF_NAMESPACES = " ".join(
    f'xmlns:{prefix}="urn:oasis:names:tc:opendocument:xmlns:{prefix.replace("draw", "drawing")}:1.0"'
    for prefix in ("office", "text", "table", "style", "draw")
)


def extract_text(path, content=None):
    """Write `content` to `path` if it is given, and return the file's sections as "<location> text"."""
    if content is not None:
        path.write_bytes(content)
    formats.validate_file(path)
    return "\n".join(f"<{section.location}> {section.text}" for section in iter_sections(path))


def run_query(path, sql):
    return "".join(database.run_query({path.name: str(path)}, sql))


def build_zip(parts):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, text in parts.items():
            archive.writestr(name, text)
    return buffer.getvalue()


def build_opendocument(document_type, body):
    superscript_properties = '<style:text-properties style:text-position="super 58%"/>'
    content = f"""<office:document-content {ODF_NAMESPACES}><office:automatic-styles>
        <style:style style:name="up" style:family="text">{superscript_properties}</style:style>
        </office:automatic-styles>
        <office:body><office:{document_type}>{body}</office:{document_type}></office:body></office:document-content>"""
    return build_zip({"mimetype": f"application/vnd.oasis.opendocument.{document_type}", "content.xml": content})


def build_png_stream():
    buffer = io.BytesIO()
    Image.new("RGB", (9, 9)).save(buffer, "PNG")
    return buffer


@pytest.mark.parametrize("drawing_order", ["by row", "by column", "rotated"])
def test_pdf_table_preserves_rows_and_empty_cells(tmp_path, drawing_order):
    rows = [["Date", "Item", "Out", "In"], ["3 May", "Garage", "120.00", ""], ["4 May", "The insurer", "", "7.50"]]
    cells = [
        (row_index, column_index, text)
        for row_index, row in enumerate(rows)
        for column_index, text in enumerate(row)
        if text
    ]
    if drawing_order == "by column":
        cells.sort(key=lambda cell: cell[1])
    path = tmp_path / "a.pdf"
    canvas = Canvas(str(path))
    if drawing_order == "rotated":
        canvas.transform(0, 1, -1, 0, 800, 0)
    for row_index, column_index, text in cells:
        x = 50 + 110 * column_index
        y = 700 - 16 * row_index
        is_amount = row_index > 0 and column_index > 1
        if is_amount:
            canvas.drawRightString(x + 80, y, text)
        else:
            canvas.drawString(x, y, text)
    canvas.save()
    assert extract_text(path).splitlines()[1:] == [
        "Date: 3 May | Item: Garage | Out: 120.00",
        "Date: 4 May | Item: The insurer | In: 7.50",
    ]


@pytest.mark.parametrize("alignment", ["TOP", "MIDDLE", "BOTTOM"])
def test_pdf_wrapped_cell_is_joined_into_its_row(tmp_path, alignment):
    long_text = "Garage on the long road out of town, for tyres and the yearly test of the car"
    rows = [
        ["Date", "Item", "Out", "In"],
        ["3 May", Paragraph(long_text), "120.00", ""],
        ["4 May", "Insurer", "", "7.50"],
    ]
    table = Table(rows, [50, 140, 70, 70], style=[("VALIGN", (0, 0), (-1, -1), alignment)])
    path = tmp_path / "a.pdf"
    SimpleDocTemplate(str(path)).build([table])
    assert extract_text(path).splitlines()[1:] == [
        f"Date: 3 May | Item: {long_text} | Out: 120.00",
        "Date: 4 May | Item: Insurer | In: 7.50",
    ]


def test_pdf_prose_columns_are_separated_and_dehyphenated(tmp_path):
    left_column = [
        "The tenant is said to be a well-",
        "known person who has the insur-",
        "ance that was sold to Smith-",
        "Jones.",
    ]
    right_column = [
        "On the right there is another text",
        "that has nothing to do with that",
        "one and goes on to its own end.",
    ]
    path = tmp_path / "a.pdf"
    canvas = Canvas(str(path))
    for x, lines in ((50, left_column), (320, right_column)):
        for index, line in enumerate(lines):
            canvas.drawString(x, 700 - 14 * index, line)
    canvas.save()
    expected = "The tenant is said to be a well-known person who has the insurance that was sold to Smith-Jones."
    assert extract_text(path).split() == f"<page 1> {expected} {' '.join(right_column)}".split()


def test_pdf_includes_form_fields_superscripts_and_comments(tmp_path):
    path = tmp_path / "a.pdf"
    canvas = Canvas(str(path))
    canvas.drawString(50, 700, "Policy number:")
    canvas.acroForm.textfield(name="f1", value="HX-1", x=150, y=695, height=18)
    text_object = canvas.beginText(50, 400)
    text_object.textOut("At most 10")
    text_object.setFont("Helvetica", 8)
    text_object.setRise(5)
    text_object.textOut("6")
    canvas.drawText(text_object)
    for y, name in ((600, "pets"), (570, "smoke")):
        canvas.acroForm.checkbox(name=name, checked=name == "pets", x=50, y=y)
    canvas.textAnnotation("Ask Zoë", Rect=(300, 300, 320, 320))
    canvas.save()
    expected = ["<page 1> Policy number: HX-1 [f1]", "☒ [pets]", "☐ [smoke]", "At most 10^6", "[note: Ask Zoë]"]
    assert extract_text(path).splitlines() == expected


def test_docx_includes_rich_content(tmp_path):
    document = docx.Document()
    document.sections[0].header.paragraphs[0].text = "Quill & Sons"
    paragraph = document.add_paragraph()
    for index, text in enumerate(["10", "-", "", "6", " g by the 1", "st", " for $250", "1"]):
        paragraph.add_run(text).font.superscript = index % 2 == 1
    document.add_comment(paragraph.runs[0], "Too low", "Kim")
    for clause in ("Rent", "Deposit"):
        document.add_paragraph(clause, "List Number")
        document.add_paragraph("As agreed.")
    link_id = document.part.relate_to("https://example.org/a", docx.opc.constants.RELATIONSHIP_TYPE.HYPERLINK, True)
    checkbox_xml = "<w:ffData><w:checkBox><w:checked/></w:checkBox></w:ffData>"
    paragraph = document.add_paragraph()
    for tag, inner_xml in (
        ("w:r", f'<w:fldChar w:fldCharType="begin">{checkbox_xml}</w:fldChar>'),
        ("w:r", "<w:instrText>FORMCHECKBOX</w:instrText>"),
        ("w:r", '<w:fldChar w:fldCharType="end"/>'),
        ("w:r", '<w:t>2</w:t><w:noBreakHyphen/><w:t>5</w:t><w:sym w:font="Symbol" w:char="F06D"/><w:t>g</w:t>'),
        (f'w:hyperlink r:id="{link_id}"', "<w:r><w:t>terms</w:t></w:r>"),
        ("m:oMath", "<m:f><m:num><m:r><m:t>1</m:t></m:r></m:num><m:den><m:r><m:t>2</m:t></m:r></m:den></m:f>"),
    ):
        paragraph._p.append(parse_xml(f"<{tag} {nsdecls('w', 'r', 'm')}>{inner_xml}</{tag.split()[0]}>"))
    document.add_picture(build_png_stream())
    path = tmp_path / "a.docx"
    document.save(path)
    text = extract_text(path)
    for expected in (
        "^-6 g by the 1st for $250^1",
        "[comment by Kim: Too low]",
        "1. Rent",
        "2. Deposit",
        "☒2-5μg",
        r"\frac{1}{2}",
        "terms (https://example.org/a)",
        "Page header: Quill & Sons",
        f"<{formats.OMISSION_MARKER}> Its pictures",
    ):
        assert expected in text


def test_pptx_sections_have_slide_numbers_and_notes(tmp_path):
    presentation = pptx.Presentation()
    for title in ("Plan", "", "Costs"):
        slide = presentation.slides.add_slide(presentation.slide_layouts[5])
        slide.shapes.title.text = title
    paragraph = slide.shapes.add_textbox(0, 0, 9, 9).text_frame.paragraphs[0]
    paragraph.add_run().text = "10"
    exponent_run = paragraph.add_run()
    exponent_run.text = "6"
    exponent_run.font._element.set("baseline", "30000")
    slide.notes_slide.notes_text_frame.text = "Say it slowly"
    path = tmp_path / "a.pptx"
    presentation.save(path)
    assert extract_text(path) == "<slide 1> ## Plan\n<slide 3> ## Costs\n\n10^6\n\n> Say it slowly"


def test_pptx_without_slides_reports_no_slides(tmp_path):
    path = tmp_path / "a.pptx"
    pptx.Presentation().save(path)
    with pytest.raises(ParseError, match="no slides"):
        extract_text(path)


ODF_PARAGRAPH = (
    '<text:p>Köln has 10<text:span text:style-name="up">6</text:span> people.<office:annotation><text:p>Check\n'
    "    </text:p></office:annotation></text:p>"
)
ODF_SLIDE = f"<draw:page><draw:frame><draw:text-box>{ODF_PARAGRAPH}</draw:text-box></draw:frame></draw:page>"
EPUB_PARTS = {
    "mimetype": "application/epub+zip",
    "META-INF/container.xml": '<container><rootfiles><rootfile full-path="a.opf"/></rootfiles></container>',
    "a.opf": """<package><manifest><item id="a" href="a.xhtml" media-type="application/xhtml+xml"/></manifest>
        <spine><itemref idref="a"/></spine></package>""",
    "a.xhtml": "<html><body><h1>Towns</h1><p>Köln has 10<sup>6</sup> people.</p></body></html>",
}
# Each value is a file's content and a substring of its expected text.
DOCUMENTS_BY_SUFFIX = {
    "odt": (build_opendocument("text", ODF_PARAGRAPH), "[comment: Check]"),
    "odp": (build_opendocument("presentation", ODF_SLIDE * 2), "<slide 2> Köln"),
    "epub": (build_zip(EPUB_PARTS), "<Towns>"),
    "rtf": (rb"{\rtf1\ansi K\'f6ln has 10{\super 6} people.{\*\annotation Check}\par}", "[comment] Check"),
    "html": ("<input type=checkbox checked>Köln has 10<sup>6</sup> people.".encode("utf-16"), "☒"),
}


@pytest.mark.parametrize("suffix", DOCUMENTS_BY_SUFFIX)
def test_document_formats_include_superscripts_and_markup(tmp_path, suffix):
    content, expected = DOCUMENTS_BY_SUFFIX[suffix]
    text = extract_text(tmp_path / f"a.{suffix}", content)
    assert "Köln has 10^6 people." in text
    assert expected in text
    assert formats.OMISSION_MARKER not in text


@pytest.mark.parametrize("suffix", ["pptx", "odt", "ods", "epub"])
def test_zip_formats_limit_uncompressed_size(tmp_path, suffix):
    path = tmp_path / f"a.{suffix}"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("content.xml", "")
        archive.infolist()[0].file_size = formats.MAX_SHEET_XML_BYTES + 1
    with pytest.raises(ParseError, match="unpacks to more"):
        extract_text(path)


@pytest.mark.parametrize(
    ("charset", "body", "expected_text"),
    [
        ("punycode", b"bcher-kva", "bcher-kva"),
        ("Unicode_Escape", rb"caf\xe9", r"caf\xe9"),
        ("iso-8859-1", b"caf\xe9 \x80", "café €"),
        ("koi8-r", "привет".encode("koi8-r"), "привет"),
    ],
)
def test_mail_body_is_decoded_only_with_character_sets(tmp_path, charset, body, expected_text):
    headers = f"Subject: Hello\nContent-Type: text/plain; charset={charset}\n\n"
    assert extract_text(tmp_path / "a.eml", headers.encode() + body).splitlines()[-1] == f"<> {expected_text}"


def test_mail_includes_headers_body_and_attachments(tmp_path):
    message = EmailMessage()
    message["From"] = "Zoë <z@example.org>"
    message["Subject"] = "Grüße"
    message.set_content("See the HTML.")
    message.add_alternative("<p>Köln is booked.</p>", subtype="html", charset="cp1252")
    message.add_attachment(b"Day,What,Sum\nMon,tea,3", "text", "csv", filename="../bill.csv")
    message.add_attachment(b"PK", "application", "zip", filename="rest.zip")
    assert extract_text(tmp_path / "a.eml", message.as_bytes()).splitlines() == [
        "<headers> From: Zoë <z@example.org>",
        "Subject: Grüße",
        "<> Köln is booked.",
        "<attachment ../bill.csv, row 2> Day: Mon | What: tea | Sum: 3",
        f"<{formats.OMISSION_MARKER}> Its attachment rest.zip was not read. "
        "Pinyon does not read .zip files: unpack it first.",
    ]


ACCOUNTING_FORMAT = '_("$"* #,##0.00_);_("$"* \\(#,##0.00\\);_("$"* "-"??_);_(@_)'
TELEPHONE_FORMAT = "[<=9999999]###-####;\\(###\\)\\ ###-####"


@pytest.mark.parametrize(
    ("value", "number_format", "expected"),
    [
        (12.5, "[$R$-416] #,##0.00", "R$ 12.50"),
        (-1234.565, "#,##0.00\\ [$kr-41D]", "-1,234.57 kr"),
        (-5, ACCOUNTING_FORMAT, "$(5.00)"),
        (0, ACCOUNTING_FORMAT, "$-"),
        (-5, "0;[Red]0", "-5"),
        (3, 'General "kg"', "3 kg"),
        (0.5, "#.##", "0.5"),
        (0.075, "0.0%", "7.5%"),
        (201234567, "000-000-0000", "020-123-4567"),
        (5551234, TELEPHONE_FORMAT, "555-1234"),
        (2025551234, TELEPHONE_FORMAT, "(202) 555-1234"),
        (12_345_678, '0.0,,"M"', "12.3M"),
        (12345, "0.00E+00", "1.23E+04"),
        (1.5, "# ?/?", "1 1/2"),
        (7, ";;;", "7"),
        (timedelta(hours=37.5), "[h]:mm", "37:30"),
        (time(0, 4, 5), "mm:ss", "04:05"),
        (datetime(2026, 3, 1), "mmm-yy", "2026-03"),
    ],
)
def test_apply_number_format_returns_display_text(value, number_format, expected):
    assert apply_number_format(value, number_format) == expected


def build_fee_ods(header, body):
    """Return a spreadsheet with one blank row, `header`, the (date, postal code, fee) rows and many blank rows."""
    rows = [[], [("", name) for name in header]]
    for day, postal_code, fee in body:
        date_cell = (f'office:date-value="{day}"', "1/2/24")
        postal_code_cell = (f'office:value="{postal_code}"', f"00{postal_code}")
        fee_cell = (f'office:value="{fee}"', f"CHF {fee:,.2f}")
        rows.append([date_cell, postal_code_cell, fee_cell])
    rows_xml = ""
    for row in rows:
        cells_xml = "".join(
            f"<table:table-cell {attribute}><text:p>{text}</text:p></table:table-cell>" for attribute, text in row
        )
        rows_xml += f"<table:table-row>{cells_xml}</table:table-row>"
    rows_xml += '<table:table-row table:number-rows-repeated="999999"><table:table-cell/></table:table-row>'
    return build_opendocument("spreadsheet", f'<table:table table:name="Sheet">{rows_xml}</table:table>')


def test_spreadsheets_display_formatted_values_and_sum_exact_ones(tmp_path):
    rows = [["Day", "Zip", "Fee"], [date(2024, 2, 1), 501, 1.004], [date(2024, 2, 2), 502, 1000.004]]
    number_formats = ["dd/mm/yy", "00000", '"CHF" #,##0.00']
    xlsx_workbook = openpyxl.Workbook()
    xls_workbook = xlwt.Workbook()
    xls_sheet = xls_workbook.add_sheet("Sheet")
    for row_index, row in enumerate(rows):
        for column_index, (value, number_format) in enumerate(zip(row, number_formats, strict=True)):
            xlsx_workbook.active.cell(row_index + 2, column_index + 1, value).number_format = number_format
            xls_sheet.write(row_index + 1, column_index, value, xlwt.easyxf(num_format_str=number_format))
    xlsx_workbook.active["C3"].comment = Comment("Estimate", "Kim")
    xlsx_workbook.save(tmp_path / "a.xlsx")
    xls_workbook.save(tmp_path / "a.xls")
    (tmp_path / "a.ods").write_bytes(build_fee_ods(rows[0], rows[1:]))
    assert "CHF 1.00 [comment: Estimate]" in extract_text(tmp_path / "a.xlsx")
    for path in tmp_path.iterdir():
        assert extract_text(path).replace(" [comment: Estimate]", "").splitlines() == [
            "<sheet Sheet, rows 3-4> Day: 2024-02-01 | Zip: 00501 | Fee: CHF 1.00",
            "Day: 2024-02-02 | Zip: 00502 | Fee: CHF 1,000.00",
        ]
        assert "\n1001.008 | 00501\n" in run_query(path, "SELECT sum(Fee), min(Zip) FROM t"), path


@pytest.mark.parametrize(
    ("filename", "encoding", "expects_warning"),
    [("a.csv", "cp1252", True), ("a.csv", "utf-16", False), ("a.xls", "utf-16", False), ("a.tsv", "utf-8", False)],
)
def test_detected_encoding_is_reported_in_text_and_query_result(tmp_path, filename, encoding, expects_warning):
    path = tmp_path / filename
    text = extract_text(path, "Name\tTown\tFee\r\nZoë\tKöln\t€3\r\n".encode(encoding))
    result = run_query(path, "SELECT Town, Fee FROM t")
    assert "Name: Zoë | Town: Köln | Fee: €3" in text
    assert "\nKöln | 3\n" in result
    assert ("guessed to be Windows-125" in text) == expects_warning
    assert ("guessed to be Windows-125" in result) == expects_warning
