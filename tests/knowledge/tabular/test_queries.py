import asyncio
from datetime import datetime

import docx
import openpyxl
import pytest
from reportlab.platypus import SimpleDocTemplate, Table

from knowledge.errors import ParseError
from knowledge.tabular import database, query_service

HEADER = "Date,Shop,Amount\n"
ROWS = "2024-01-15,Mill,1200.10\n2024-02-20,Total,0.20\n2024-03-25,Café,-50\n"
TOTALS_SQL = 'SELECT count(*), sum("Amount"), max(Date) FROM t'
EXPECTED_TOTALS = "3 | 1150.3 | 2024-03-25"


def query_file(path, sql=TOTALS_SQL):
    """Return the result of `sql` without its header line."""
    result = "".join(database.run_query({"t": str(path)}, sql))
    return result.split("\n", 1)[1]


@pytest.fixture
def query_csv(tmp_path):
    """Return a function that writes its first argument to t.csv and queries that file."""

    def write_and_query(content, sql=TOTALS_SQL):
        path = tmp_path / "t.csv"
        path.write_text(content)
        return query_file(path, sql)

    return write_and_query


@pytest.mark.parametrize(
    ("content", "expected_note"),
    [
        (HEADER + ROWS, ""),
        ("Spending\nAccount,12345\n\n" + HEADER + ROWS.replace("\n", "\n,,\n"), ""),
        (HEADER + ROWS + "Total,,1150.30\n", "Left out as a total: row 5"),
        (HEADER + ROWS + ",,1150.30\n", "Left out as a total: row 5"),
        (HEADER + ROWS + "Yhteensä,,1150.30\n", "Left out as a total: row 5"),
        (HEADER + ",Total,1150.30\n" + ROWS, "Left out as a total: row 2"),
        (HEADER + ROWS.replace("0.20\n", "0.20\n,Subtotal,1200.3\n") + ",Subtotal,-50\n,Sum,1150.3", "row 7"),
        (HEADER + ROWS + ",Total,999\n", "Doubt: left out as a total, but it is not the sum"),
        (HEADER + ",,EUR\n" + ROWS + HEADER + "\nPrinted by the bank\n", "Left out as a remark: row 2 (EUR), row 8"),
        ("Date;Shop;Amount\n15.01.2024;Mill;1.200,10 €\n20.02.24;Total;0,20 €\n25. März 2024;Café;-50 €\n", ""),
    ],
)
def test_query_excludes_and_reports_non_data_rows(query_csv, content, expected_note):
    result = query_csv(content)
    assert result.startswith(EXPECTED_TOTALS + "\n")
    assert expected_note in result
    assert ("Doubt" in result) == ("Doubt" in expected_note)


@pytest.mark.parametrize(
    ("rows", "expected_warning"),
    [
        ("a,1.250\nb,2.500", "'1.250' in row 2 is read as 1.25 but may mean 1250"),
        ("a,5\nb,about 7\nc,1", "'about 7' in row 3 is no number"),
        ("Total,45\nb,6\nc,7", "not the sum of the other rows: row 2"),
        ("a,$5\nb,€7", "it mixes $/€"),
        ("a,5\nb,6\nc,7\nd,1,200.50", "more cells than the header has"),
        ("a,1\nb,2\nc,4\nAll of it,7", "counted, but may be a total: row 5"),
    ],
)
def test_query_warns_about_ambiguous_data(query_csv, rows, expected_warning):
    assert expected_warning in query_csv(f"Shop,Amount\n{rows}\n", "SELECT sum(Amount) FROM t")


@pytest.mark.parametrize(
    ("content", "sql", "expected_prefix"),
    [
        (ROWS, "SELECT sum(column3) FROM t", "1150.3\n"),
        ("Item,2023,2024\nRent,10,20\nFood,1,2\n", 'SELECT sum("2024") FROM t', "22\n"),
        ('a,A,"b""c",\n1,2,x,007\n', "SELECT a + A_2, column4 FROM t", "3 | 007\n"),
        ("Town,Code\nA,10115\nB,80331\nC,01067\n", "SELECT min(Code) FROM t", "01067\n"),
        ("Amount\n1\n2\n3\n", "SELECT sum(Amount) FROM t", "6\n"),
        ("Name,Diet\nAnn,vegan\nBob,\nCy,\n", "SELECT count(*) FROM t", "3\n"),
    ],
)
def test_header_detection_preserves_all_data_rows(query_csv, content, sql, expected_prefix):
    assert query_csv(content, sql).startswith(expected_prefix)


def test_query_reads_tables_in_workbooks_and_documents(tmp_path):
    rows = [line.split(",") for line in (HEADER + ROWS).splitlines()]
    header, *body = rows

    workbook = openpyxl.Workbook()
    for row in (["Rate", "Value"], ["VAT", 1.125]):
        workbook.active.append(row)
    sheet = workbook.create_sheet("Spent")
    sheet.append(header)
    for iso_date, shop, amount in body:
        sheet.append([datetime.fromisoformat(iso_date), shop, float(amount)])
    sheet.append(["Total", None, "=SUM(C2:C4)"])
    workbook.save(tmp_path / "t.xlsx")

    document = docx.Document()
    for table_row, texts in zip(document.add_table(4, 3).rows, rows, strict=True):
        for cell, text in zip(table_row.cells, texts, strict=True):
            cell.paragraphs[0].add_run(text).bold = True
    document.save(tmp_path / "t.docx")

    ruled_table = Table(rows, rowHeights=250, repeatRows=1, style=[("GRID", (0, 0), (-1, -1), 1, "black")])
    SimpleDocTemplate(str(tmp_path / "t.pdf")).build([ruled_table])
    markdown_table = (HEADER + "-,-,-\n" + ROWS).replace(",", " | ").replace("- |", "--|")
    (tmp_path / "t.md").write_text("# Spent\n\n" + markdown_table)
    (tmp_path / "t.html").write_text("<table>" + "".join("<tr><td>" + "<td>".join(row) for row in rows))

    for suffix in ("xlsx", "docx", "pdf", "md", "html"):
        assert query_file(tmp_path / f"t.{suffix}").startswith(EXPECTED_TOTALS + "\n"), suffix
    assert "pages 1-3" in query_file(tmp_path / "t.pdf")
    rate_result = query_file(tmp_path / "t.xlsx", "SELECT Value FROM t2")
    assert rate_result.startswith("1.125\n")
    assert "Doubt" not in rate_result
    assert "Not queried: table t (sheet Spent, 3 rows)" in rate_result


@pytest.mark.parametrize(
    ("sql", "expected"),
    [("7/2", "3.5"), ("0.1 + 0.2", "0.3"), ("round(pow(1.05, 10), 3)", "1.629"), ("SELECT '1/2'", "1/2")],
)
def test_query_evaluates_expressions_without_files(sql, expected):
    assert "".join(database.run_query({}, sql)).endswith("\n" + expected)


def test_aggregates_are_exact_and_truncation_is_reported(query_csv):
    content = "n,Amount\n" + "x,0.1\n" * 3000 + "y,-299.99\n"
    assert query_csv(content, "SELECT sum(Amount), median(Amount) FROM t").startswith("0.01 | 0.1\n")
    assert "Only the first 100 of 3,001 rows" in query_csv(content, "SELECT sum(Amount) OVER (ORDER BY rowid) FROM t")


def test_invalid_or_writing_query_raises_with_schema(tmp_path):
    path = tmp_path / "t.csv"
    path.write_text(HEADER + ROWS)
    other_database_path = tmp_path / "other.db"
    invalid_queries = [
        'SELECT sum("Amout") FROM t',
        "SELECT sum(Shop) FROM t",
        "SELECT zeroblob(2e9)",
        "SELECT 1; SELECT 2",
        "\0",
    ]
    forbidden_queries = [
        "DELETE FROM t",
        "DROP TABLE t",
        "PRAGMA query_only = 0",
        f"ATTACH '{other_database_path}' AS o",
        f"VACUUM INTO '{other_database_path}'",
        "CREATE TEMP TABLE u (a)",
        f"SELECT load_extension('{other_database_path}')",
    ]
    assert query_file(path).startswith(EXPECTED_TOTALS)
    for sql in (*invalid_queries, *forbidden_queries):
        with pytest.raises(ParseError, match=r'table t \(3 rows\): "Date" date .*"Amount" number'):
            query_file(path, sql)
    assert query_file(path).startswith(EXPECTED_TOTALS)
    assert not other_database_path.exists()


async def test_service_reloads_changed_file_and_times_out_long_query(tmp_path, monkeypatch):
    service = query_service.TableQueryService()
    path = tmp_path / "t.csv"
    path.write_text(HEADER + ROWS)
    assert EXPECTED_TOTALS in await service.run_query("owner", {"t": path}, TOTALS_SQL)
    await asyncio.sleep(0.01)  # The file keeps its size, so its modification time must differ.
    path.write_text(HEADER + ROWS.replace("-50", "-40"))
    assert "1160.3" in await service.run_query("owner", {"t": path}, TOTALS_SQL)
    monkeypatch.setattr(query_service, "QUERY_TIMEOUT_SECONDS", 0.2)
    infinite_sql = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i FROM n) SELECT max(i) FROM n"
    with pytest.raises(ParseError, match="was stopped"):
        await service.run_query("owner", {"t": path}, infinite_sql)
    await service.close()


def test_single_column_with_decimal_commas_is_not_split(query_csv):
    result = query_csv("Amount\r\n1,50\r\n1.002,50\r\n3\r\n", "SELECT count(*), sum(Amount) FROM t")
    assert result.startswith("3 | 1007\n")


def test_invalid_amount_in_first_row_produces_warning(query_csv):
    result = query_csv("Item,Amount\na,10 CR\nb,20\nc,1\n", "SELECT count(*), sum(Amount) FROM t")
    assert "Doubt about \"Amount\": '10 CR' in row 2" in result


def test_numeric_text_column_produces_cast_hint(query_csv):
    result = query_csv("Item,Amount\na,05\nb,20\nc,100\n", "SELECT max(Amount) FROM t")
    assert 'use CAST("Amount" AS REAL)' in result
