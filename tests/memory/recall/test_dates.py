"""Tests the parsing of date expressions and of date range arguments."""

import random
from datetime import date, timedelta

import pytest

from memory.recall.dates import MIN_DATE, parse_date_range, parse_period
from runtime.errors import ToolError

TODAY = date(2025, 3, 12)  # This is a Wednesday.


def parse_period_range(text, today):
    period = parse_period(text, today)
    return period and period.date_range


@pytest.mark.parametrize(
    ("texts", "start_date", "day_count"),
    [
        ("yesterday|last night|gestern|вчера|我昨天说了什么|a day ago", "2025-03-11", 1),
        ("the day before yesterday|позавчера|2 days ago|vor zwei Tagen|два дня назад|两天前", "2025-03-10", 1),
        ("last Friday|on Friday|в прошлую пятницу|letzten Freitag|上周五|上个星期五", "2025-03-07", 1),
        ("two Fridays ago|the Friday before last|две пятницы назад", "2025-02-28", 1),
        ("last Wednesday", "2025-03-05", 1),
        ("this Monday|on Monday", "2025-03-10", 1),
        ("on 3 March|March 3rd|the 3rd of March|am 3. März|3 марта|3月3日|2025-03-03|3.3.2025", "2025-03-03", 1),
        ("on 24 December|Dec 24, 2024|24 de diciembre", "2024-12-24", 1),
        ("last week|a week ago|на прошлой неделе|la semaine dernière|上周", "2025-03-03", 7),
        ("the last three days|past few days|за последние 3 дня|最近三天", "2025-03-09", 4),
        ("the past week|recap the week|what have we been up to lately?|since 5 March", "2025-03-05", 8),
        ("last weekend|over the weekend|on Saturday and Sunday", "2025-03-08", 2),
        ("since Monday|seit Montag|from Monday until today", "2025-03-10", 3),
        ("yesterday and today|today and yesterday", "2025-03-11", 2),
        ("between 3 and 7 March|March 3-7|from 3 March to 7 March|с 3 по 7 марта|Monday to Friday", "2025-03-03", 5),
        ("from 27 February to 2 March 2023|2023-02-27 to 2023-03-02", "2023-02-27", 4),
        ("the first week of January|in the 1st week in Jan 2025", "2025-01-01", 7),
        ("the second week of November|second week of November, 2024", "2024-11-08", 7),
        ("in the last week of February", "2025-02-22", 7),
        ("the first weekend of January", "2025-01-04", 2),
        ("since February", "2025-02-01", 40),
        ("last month|in February|February 2025|上个月", "2025-02-01", 28),
        ("three months ago", "2024-12-01", 31),
        ("last year|去年|in 2024", "2024-01-01", 366),
    ],
)
def test_parse_period_resolves_date_expressions(texts, start_date, day_count):
    start = date.fromisoformat(start_date)
    for text in texts.split("|"):
        assert parse_period_range(text, TODAY) == (start, start + timedelta(days=day_count)), text


@pytest.mark.parametrize(
    "text", ["May I ask?", "3 marbles", "31 February", "2031-01-01", "999 years ago", "hier ist es", "the weekend trip"]
)
def test_parse_period_ignores_text_without_a_past_date(text):
    assert parse_period_range(text, TODAY) is None


def test_parse_period_returns_valid_started_ranges_for_random_text():
    rng = random.Random(1)
    tokens = "last this ago before 0 00 2 29 99 999 0000 2024 9999 ٣ feb may friday weekend years month in of to since"
    tokens += " the 月 前 - . first week"
    parsed_count = 0
    for _ in range(3000):
        today = TODAY + timedelta(days=rng.randrange(1500))
        separator = rng.choice([" ", ""])
        text = separator.join(rng.choices(tokens.split(), k=4))
        period = parse_period(text, today)
        if period is None:
            continue
        parsed_count += 1
        start, end = period.date_range
        assert start >= MIN_DATE, (text, today)
        assert start <= today, (text, today)
        assert start < end, (text, today)
        assert len(period.remaining_text) < len(text), (text, today)
    assert parsed_count > 300  # Without this, a parser that always returns None would pass.


def test_parse_date_range_accepts_inclusive_and_open_bounds():
    assert parse_date_range("2025-03-01", "2025-03-02", TODAY) == (date(2025, 3, 1), date(2025, 3, 3))
    assert parse_date_range("last week", "last week", TODAY) == (date(2025, 3, 3), date(2025, 3, 10))
    assert parse_date_range("", "2025-03-02T23:59", TODAY)[1] == date(2025, 3, 3)
    assert parse_date_range("0001-01-01", "9999-12-31", TODAY) == parse_date_range("1971-01-01", "", TODAY)
    assert parse_date_range("", "", TODAY) is None


@pytest.mark.parametrize(
    ("since", "until", "expected_error"),
    [("soon", "", "is not a date"), ("2025-03-05", "2025-03-01", "first date is after the last")],
)
def test_parse_date_range_rejects_invalid_bounds(since, until, expected_error):
    with pytest.raises(ToolError, match=expected_error):
        parse_date_range(since, until, TODAY)
