"""Queries over bank statements: PDFs without ruling lines, several files at once, and uppercase text in a code page."""

import pytest
from reportlab.pdfgen.canvas import Canvas
from reportlab.platypus import Paragraph, SimpleDocTemplate, Table

from knowledge.parsers.chunking import iter_sections
from knowledge.tabular import database
from runtime.encodings import decode_bytes

HEADER = ("Date", "Details", "Paid out", "Paid in")
MERCHANTS = ("MILL STORES", "FIRST BUS", "CAFÉ RENÉ")
TRANSACTIONS = [
    (f"{index // 3 + 1:02} Mar 2027", MERCHANTS[index % 3], f"{index * 97 + 0.25:,.2f}", "") for index in range(18)
]
TRANSACTIONS[1] = (TRANSACTIONS[1][0], "SALARY", "", "2,000.00")
TRANSACTIONS_PER_PAGE = 9
MERCHANT_TOTALS_SQL = (
    """SELECT count(*), sum("Paid out"), count(DISTINCT Date), (SELECT sum("Paid in") FROM t)"""
    " FROM t WHERE Details LIKE '%mill%'"
)
GRID_STYLE = [("GRID", (0, 0), (-1, -1), 1, "black")]
TABLE_STYLES = {
    "ruled": GRID_STYLE,
    "shaded rows": [("ROWBACKGROUNDS", (0, 0), (-1, -1), ["white", "lightgrey"])],
    "shaded cells": [("BACKGROUND", (x, y), (x, y), "lightgrey") for x in range(3) for y in range(0, 13, 2)],
    **{alignment: [("VALIGN", (0, 0), (-1, -1), alignment)] for alignment in ("TOP", "MIDDLE", "BOTTOM")},
}


def run_query(sql, *paths):
    """Return the result of `sql` over `paths` without its header line."""
    result = "".join(database.run_query({path.name: str(path) for path in paths}, sql))
    return result.split("\n", 1)[1]


def write_files(directory, contents_by_name):
    """Write each text file to `directory` and return the paths."""
    for name, content in contents_by_name.items():
        (directory / name).write_text(content)
    return [directory / name for name in contents_by_name]


def build_statement_lines(page_index, layout):
    """Return the cells of each line on a page, with the line's distance below the previous one."""
    lines = [(HEADER, 15)] if page_index == 0 or layout != "single header" else []
    start = page_index * TRANSACTIONS_PER_PAGE
    for index, (date, merchant, *amounts) in enumerate(TRANSACTIONS[start : start + TRANSACTIONS_PER_PAGE]):
        is_first_of_day = index % 3 == 0
        if not is_first_of_day and layout in ("reference lines", "amount last"):
            date = ""
        if layout == "amount last":
            lines += [((date, merchant, "", ""), 15), (("", "BRISTOL", *amounts), 10)]
        else:
            follows_gap = layout == "gaps between days" and index > 0 and is_first_of_day
            lines.append(((date, merchant, *amounts), 60 if follows_gap else 15))
        if layout == "reference lines" and merchant == "FIRST BUS":
            lines.append((("", "Ref ticket", "", ""), 10))
    return lines


def write_statement_pdf(path, layout):
    canvas = Canvas(str(path))
    for page_index in range(2):
        canvas.setFont("Helvetica", 9)
        for y, address, account in ((780, "Ms N Field", "Sort code 20-45-11"), (768, "14 Alder Road", "Account 5501")):
            canvas.drawString(50, y, address)
            canvas.drawString(380, y, account)
        canvas.drawString(50, 725, "Your statement for March 2027, with all payments made and received in that month")
        y = 700
        for cells, line_spacing in build_statement_lines(page_index, layout):
            y -= line_spacing
            for x, cell in zip((50, 130, 400, 480), cells, strict=True):
                draw_text = canvas.drawString if x < 400 else canvas.drawRightString
                draw_text(x, y, cell)
        if layout == "ruled columns":
            canvas.grid([45, 125, 330, 410, 490], [696, 681, y - 5])
        canvas.showPage()
    canvas.save()
    return path


@pytest.mark.parametrize(
    "layout", ["plain", "single header", "reference lines", "amount last", "gaps between days", "ruled columns"]
)
def test_pdf_statement_is_one_table_with_one_row_per_transaction(tmp_path, layout):
    path = write_statement_pdf(tmp_path / "march.pdf", layout)
    result = run_query(MERCHANT_TOTALS_SQL, path)
    assert result.startswith("6 | 4366.5 | 6 | 2000\nQueried table t (pages 1-2, 18 rows)"), result
    assert "Doubt" not in result
    assert "Not queried" not in result


@pytest.mark.parametrize("style_name", TABLE_STYLES)
@pytest.mark.parametrize("has_summary", [False, True])
def test_styled_pdf_table_preserves_rows_across_page_break(tmp_path, style_name, has_summary):
    details = " card payment to a merchant with a long name in Bristol"
    rows = [
        [f"{index + 1:02} Apr", Paragraph(f"SHOP{index}{details * (index % 3)}"), f"{index}.25"] for index in range(13)
    ]
    summary = Table([["Statement of 2027", ""], ["Opening", "1,000.00"], ["Closing", "2,000.00"]], style=GRID_STYLE)
    row_heights = [None] * 13 + [600]  # The last row is alone on the second page.
    table = Table([["Date", "Details", "Amount"], *rows], (90, 170, 90), row_heights, style=TABLE_STYLES[style_name])
    path = tmp_path / "a.pdf"
    SimpleDocTemplate(str(path), pagesize=(600, 840)).build([summary, table] if has_summary else [table])
    result = run_query("SELECT count(*), sum(Amount), sum(Details LIKE 'SHOP%'), max(Date) FROM t", path)
    expected_date = "2027-04-13" if has_summary else "13 Apr"
    assert result.startswith(f"13 | 81.25 | 13 | {expected_date}\n"), result
    assert "pages 1-2" in result


def test_reference_line_is_merged_into_preceding_transaction(tmp_path):
    path = write_statement_pdf(tmp_path / "march.pdf", "reference lines")
    assert not any("ticket CAFÉ" in section.text for section in iter_sections(path))
    result = run_query("SELECT DISTINCT Details FROM t WHERE Details LIKE '%ticket%'", path)
    assert result.startswith("FIRST BUS Ref ticket\nQ")


def test_matching_files_are_concatenated_and_exclusions_reported(tmp_path):
    contents_by_name = {
        "jan.csv": "Date,Shop,Out,In\n15/01/2027,Mill,£10.10,\n16/01/2027,Bus,£1,\nTotal,,£11.10,",
        "feb.csv": "date,shop,in,out\n01/02/2027,Mill,,€20.20\n03/02/2027,Pay,900,",
        "card.csv": "Day,Where,Amount\n2027-02-20,Mill,5",
        "notes.md": "No table.",
    }
    paths = write_files(tmp_path, contents_by_name)
    sql = 'SELECT sum(Out), sum("In"), count(DISTINCT file), count(Date), max(Date_month_first) FROM t'
    result = run_query(sql, *paths)
    assert result.startswith("31.3 | 900 | 2 | 4 | 2027-03-02\n")
    assert "notes.md is left out" in result
    assert "mix £/€" in result
    assert "in feb.csv, '01/02/2027'" in result
    assert "row 4 (Total | £11.10) (in jan.csv)" in result
    assert 'UNION ALL:\ntable t2 (card.csv, 1 row): "Day" date' in result
    assert "UNION ALL" not in run_query("SELECT Out FROM t UNION ALL SELECT Amount FROM t2", *paths)


def test_rows_shared_by_overlapping_statements_are_flagged(tmp_path):
    contents_by_name = {
        "a.csv": "Date,Shop,Out\n2027-01-15,Mill,10\n2027-01-31,Bus,1\n2027-01-31,Bus,1",
        "b.csv": "Date,Shop,Out\n2027-01-31,Bus,1\n2027-01-31,Bus,1\n2027-01-31,Bus,1\n2027-02-15,Mill,10",
        "c.csv": "Date,Shop,Out\n2027-03-15,Mill,10",
    }
    paths = write_files(tmp_path, contents_by_name)
    result = run_query("SELECT sum(Out) FROM t", *paths)
    assert "\nDoubt: an earlier file has 2 of these rows too (see b.csv)" in result
    assert run_query("SELECT sum(Out) FROM t WHERE in_earlier_file = 0", *paths).startswith("33\n")
    assert "Doubt" not in run_query("SELECT sum(Out) FROM t", tmp_path / "a.csv", tmp_path / "c.csv")


def test_equal_rows_without_dates_are_not_flagged(tmp_path):
    contents_by_name = {"jan.csv": "Item,Cost\nRent,900\nGas,40", "feb.csv": "Item,Cost\nRent,900\nGas,45"}
    paths = write_files(tmp_path, contents_by_name)
    assert "Doubt" not in run_query("SELECT sum(Cost) FROM t", *paths)


@pytest.mark.parametrize(
    ("text", "pattern", "expected"),
    [
        ("CAFÉ RENÉ", "%cafe rene%", 1),
        ("ПЯТЁРОЧКА 12", "пятерочка%", 1),
        ("SQ *MILL [1]?", "sq *m_ll [1]?", 1),
        ("SQ MILL", "sq*", 0),
        ("mills", "mill", 0),
    ],
)
def test_like_ignores_case_and_accents_in_any_script(text, pattern, expected):
    assert run_query(f"SELECT '{text}' LIKE '{pattern}'") == str(expected)


def test_like_supports_null_numbers_and_escape_clause():
    assert run_query("SELECT NULL LIKE 'a', 12 LIKE '1%', '5%' LIKE '5!%' ESCAPE '!'") == "NULL | 1 | 1"


@pytest.mark.parametrize(
    ("encoding", "header", "merchants"),
    [
        ("cp1252", "Date,Details,Paid out (£)", ("TESCO STORES", "FIRST BUS", "CAFÉ RENÉ")),
        ("cp1252", "DATE,DETAILS,£", ("TESCO STORES", "FIRST BUS")),
        ("cp1252", "Date,Libellé,Débit €", ("PRÉLÈVEMENT LOYER", "CARTE BOULANGERIE DU MARCHÉ")),
        ("cp1250", "Data,Tytuł,Kwota", ("PRZELEW ŚRODKÓW", "OPŁATA ZA KARTĘ", "ŻABKA ŁÓDŹ")),
    ],
)
def test_decode_bytes_detects_code_page_of_uppercase_text(encoding, header, merchants):
    rows = [f"{index % 28 + 1:02}/01/2027,{merchants[index % len(merchants)]},{index * 7}.25" for index in range(60)]
    text = "\n".join([header, *rows])
    assert decode_bytes(text.encode(encoding)).text == text
