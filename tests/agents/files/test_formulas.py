import csv
import io
import random

import pytest

from agents.files.formulas import escape_formulas


@pytest.mark.parametrize(
    ("text", "expected_text"),
    [
        ("Bob;1,50;=1+1\n", "Bob;1,50;'=1+1\n"),
        ("Bob\t1,50\t@SUM(A1)\n", "Bob\t1,50\t'@SUM(A1)\n"),
        ('Bob,"=1+1","a, b"\n', 'Bob,"\'=1+1","a, b"\n'),
        ("-5,2+cmd|x!A0\n", "'-5,2+cmd|x!A0\n"),
        ("sep=|\nBob|=1+1\n", "sep=|\nBob|'=1+1\n"),
        ("\ufeff=1+1\n", "\ufeff'=1+1\n"),
    ],
)
def test_escape_formulas_covers_every_delimiter(text, expected_text):
    assert escape_formulas(text, "") == expected_text


@pytest.mark.parametrize(
    "text",
    [
        "-5.20,Coffee (large)\n",
        "-5.20,2027-01-08,7-Eleven\n",
        "-5.20,2027-01-08,Coffee (large)\n",
        "-1,50;Bob;-2,00\n",
        '-5\t"a, b"\t-\n',
        '"-1,200.50",Rent\n',
    ],
)
def test_escape_formulas_keeps_rows_with_negative_amounts(text):
    assert escape_formulas(text, "") == text


def test_escape_formulas_keeps_original_formula_in_edited_row():
    assert escape_formulas("=B1*2,tea,=C1\n", "=B1*2,coffee,=C1\n") == "=B1*2,tea,=C1\n"


def test_escape_formulas_leaves_no_formula_and_only_inserts_apostrophes():
    generator = random.Random(1)
    tokens = [",", ";", "\t", "\n", '"', " ", "=A1", "@f()", "+f()", "-f()", "1", "Bob"]
    for _ in range(3000):
        text = "".join(generator.choices(tokens, k=10))
        escaped_text = escape_formulas(text, "")
        assert escaped_text.replace("'", "") == text
        for delimiter in ",;\t":
            cells = [cell for row in csv.reader(io.StringIO(escaped_text), delimiter=delimiter) for cell in row]
            assert not any(cell.lstrip().startswith(("=", "@", "+", "-")) for cell in cells), repr(text)
