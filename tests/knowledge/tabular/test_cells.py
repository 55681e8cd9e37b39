import random
from datetime import date, timedelta
from decimal import Decimal

import pytest

from knowledge.parsers.table import Grid
from knowledge.tabular.cells import UNPARSEABLE_CELL, parse_date, parse_number
from knowledge.tabular.database import TableDatabase
from knowledge.tabular.layout import extract_tables

# Each pair is a group separator and a decimal separator.
SEPARATORS = [("", "."), (",", "."), ("'", "."), (" ", "."), ("", ","), (".", ","), ("\u202f", ","), ("\xa0", ",")]
UNIT_FORMATS = ["{}", "${}", "{} €", "€ {}", "EUR {}", "{} zł", "R$ {}", "{}%"]
NEGATIVE_FORMATS = ["-{}", "−{}", "({})", "{}-"]
DATE_FORMATS = [
    "%Y-%m-%d",
    "%d.%m.%Y",
    "%d/%m/%y",
    "%m/%d/%Y",
    "%Y/%m/%d",
    "%d %b %Y",
    "%A, %B %d, %Y",
    "%d-%b-%y",
    "%Y%m%d",
]


def generate_table(seed):
    """Return rows in random regional formats, and the expected values of their Amount and Date columns."""
    rng = random.Random(seed)
    group_separator, decimal_separator = rng.choice(SEPARATORS)
    unit_format = rng.choice(UNIT_FORMATS)
    negative_format = rng.choice(NEGATIVE_FORMATS)
    date_format = rng.choice(DATE_FORMATS)
    if unit_format == "${}" and decimal_separator == ",":  # The comma in $1,200 is parsed as a group separator.
        unit_format = "{}"
    decimal_digits = rng.randrange(4)
    row_count = rng.randint(1, 6)
    amounts = [Decimal(rng.randint(-999, 10 ** rng.randint(3, 9))).scaleb(-decimal_digits) for _ in range(row_count)]
    dates = [date(1990, 1, 1) + timedelta(rng.randrange(20_000)) for _ in amounts]
    rows = [["Date", "Shop", "Amount"]]
    for amount, row_date in zip(amounts, dates, strict=True):
        digits = f"{abs(amount):,f}".translate({ord(","): group_separator, ord("."): decimal_separator})
        amount_text = unit_format.format(digits)
        if amount < 0:
            amount_text = negative_format.format(amount_text)
        rows.append([row_date.strftime(date_format), "Mill", amount_text])
    return rows, {"Amount": list(map(float, amounts)), "Date": [row_date.isoformat() for row_date in dates]}


def test_regional_formats_parse_correctly_or_add_alternate_column():
    ambiguous_count = 0
    for seed in range(600):
        rows, expected_columns = generate_table(seed)
        (table,) = extract_tables(Grid(rows))
        for name, expected_values in expected_columns.items():
            source_column, *derived_columns = (column for column in table.columns if column.name.startswith(name))
            if list(source_column.values) != expected_values:
                ambiguous_count += 1
                assert [list(column.values) for column in derived_columns] == [expected_values], rows
                result = TableDatabase([table]).execute_query(f"SELECT max({name}) FROM t")
                assert f'"{derived_columns[0].name}"' in result, rows
    assert 0 < ambiguous_count < 60


@pytest.mark.parametrize(
    ("cell", "expected_primary", "expected_alternate"),
    [
        ("1,234", 1234, 1.234),
        ("0,125", None, 0.125),
        ("12,34,567.50", 1234567.5, None),
        ("$(1,200.00)", -1200, None),
        ("-£.50", -0.5, None),
        ("45,- €", 45, 45),
        ("1.5E+03", 1500, None),
        ("２５９．１１", 259.11, None),
    ],
)
def test_parse_number_returns_value_for_each_convention(cell, expected_primary, expected_alternate):
    parsed_cell = parse_number(cell)
    assert parsed_cell.primary == expected_primary
    assert parsed_cell.alternate == expected_alternate


@pytest.mark.parametrize(
    "cell", ["007", "4111111111111111", "1.2.3", "12 34", "A12", "M8", "5k", "10²", "(5", "-5-", "3-4", "1e999"]
)
def test_parse_number_rejects_non_numbers(cell):
    parsed_cell = parse_number(cell)
    assert parsed_cell.primary is None
    assert parsed_cell.alternate is None


@pytest.mark.parametrize("cell", ["31/02/2024", "12 Main Street 2024", "March 2024", "1.2.3", "10.0.0.1", "2024-13-01"])
def test_parse_date_rejects_non_dates(cell):
    assert parse_date(cell) == UNPARSEABLE_CELL


@pytest.mark.parametrize(
    "cell", ["March 3rd, 2024", "3. März 2024", "3 de marzo de 2024", "3 марта 2024 г.", "2024年3月3日", "03MAR24"]
)
def test_parse_date_accepts_localized_formats(cell):
    assert parse_date(cell).primary == "2024-03-03"


def test_parse_date_normalizes_time():
    assert parse_date("3/13/2024 12:05 AM").alternate == "2024-03-13 00:05:00"
    assert parse_date("2024-03-03T17:30:09.5+01:00").primary == "2024-03-03 17:30:09"
