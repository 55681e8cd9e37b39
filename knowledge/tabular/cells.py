"""Parse numbers and dates in regional formats.

Each cell is parsed under two conventions, because only its whole column can determine which one applies.
"""

import re
from datetime import date
from functools import cache
from importlib import import_module
from typing import NamedTuple

type CellValue = float | str | None


class ParsedCell(NamedTuple):
    """The value of a cell under each convention, or None where the cell is invalid under that convention."""

    primary: CellValue  # The convention is a decimal point for numbers, and day first for dates.
    alternate: CellValue  # The convention is a decimal comma for numbers, and month first for dates.
    unit: str = ""

    @property
    def is_valid(self) -> bool:
        """Whether the cell has a value under at least one convention."""
        return self.primary is not None or self.alternate is not None


UNPARSEABLE_CELL = ParsedCell(None, None)

UNIT_NAMES = (
    "AED ARS AUD BGN BRL CAD CHF CLP CNY COP CZK DKK EGP EUR GBP HKD HUF IDR ILS INR ISK JPY KES KRW KZT MXN MYR NGN "
    "NOK NZD PHP PKR PLN RMB RON RSD RUB SAR SEK SGD THB TRY TWD UAH USD VND ZAR "
    "kr zł Kč Ft Fr Rs Rp lei руб грн р 円 元 euro euros kg g km m cm mm l ml h kWh pcs"
)
UNIT_PATTERN = rf"(?:[A-Z]{{0,2}}[$¢-¥₠-₿￥]|%|(?i:{UNIT_NAMES.replace(' ', '|')})\.?)"
SUFFIX_ONLY_UNITS = ("g", "m", "l", "h")  # As a prefix, these form an identifier such as M8.
NUMBER_PATTERN = re.compile(
    rf"(?P<before>[-+(]?) ?(?P<prefix>{UNIT_PATTERN})? ?(?P<sign>[-+(]?) ?"
    r"(?P<digits>[.,]?\d(?:[\d.,' ]*\d)?)(?:[.,]-|\.)?"
    rf"(?P<exponent>[eE][-+]\d\d?|(?<=\.\d)[eE]\d\d?)? ?(?P<close>\)?) ?(?P<suffix>{UNIT_PATTERN})? ?(?P<after>[-)]?)"
)
PLAIN_NUMBER_PATTERN = re.compile(r"-?(?:0|[1-9]\d{0,14})(\.\d\d?)?")
# Group 1 is the integer part, in digit groups of three (or of two, as in India). Group 3 is the fractional part.
DECIMAL_POINT_PATTERN, DECIMAL_COMMA_PATTERN = (
    re.compile(
        rf"(0?|[1-9]\d*|[1-9]\d{{0,2}}(?:([{group_separator}' ])\d{{2,3}}(?=\2))*[{group_separator}' ]\d{{3}})"
        rf"(?:[{decimal_separator}](\d+))?"
    )
    for group_separator, decimal_separator in (",.", ".,")
)
# Maps typographic dashes and apostrophes, and full-width characters, to ASCII.
ASCII_TRANSLATION = str.maketrans("−–’", "--'") | {code_point + 0xFEE0: code_point for code_point in range(0x21, 0x7F)}
MAX_SIGNIFICANT_DIGITS = 15  # A longer integer is a card or account number, which a float cannot represent exactly.

TIME_PATTERN = re.compile(
    r"(?:T|,? (?:at )?)(\d\d?):(\d\d)(?::(\d\d)(?:[.,]\d+)?)? ?(?:([ap])\.?m\.?)? ?(?:Z|UTC|GMT)?([-+]\d\d:?\d\d)?$",
    re.I,
)
DATE_TOKEN_PATTERN = re.compile(r"\d+|[^\W\d_]+")
NUMERIC_DATE_PATTERN = re.compile(r"\d{1,4}([-/.]) ?\d\d?\1 ?\d{1,4}\.?|\d{4}[年년] ?\d\d?[月월] ?\d\d?[日일]")
DATE_STOP_WORDS = {"st", "nd", "rd", "th", "of", "de", "er", "г"}
LANGUAGES = "en de fr es it pt nl sv da nb pl cs ru uk tr"
MONTH_NAMES = "january february march april may june july august september october november december"
WEEKDAY_NAMES = "monday tuesday wednesday thursday friday saturday sunday"
TWO_DIGIT_YEAR_PIVOT = 1969  # As in POSIX, 69 is 1969 and 68 is 2068.


def parse_number(cell: str) -> ParsedCell:
    """Return the value of `cell` with a decimal point and with a decimal comma, and its unit."""
    if plain_match := PLAIN_NUMBER_PATTERN.fullmatch(cell):
        value = float(cell)
        has_decimal_point = bool(plain_match[1])
        return ParsedCell(value, None if has_decimal_point else value)
    if len(cell) >= 50:
        return UNPARSEABLE_CELL
    match = NUMBER_PATTERN.fullmatch(cell.translate(ASCII_TRANSLATION).removeprefix("'"))
    if not match:
        return UNPARSEABLE_CELL
    signs = "".join(match.group("before", "sign", "close", "after"))
    if signs not in ("", "+", "-", "()") or (match["prefix"] or "").lower() in SUFFIX_ONLY_UNITS:
        return UNPARSEABLE_CELL

    def parse_digits(pattern: re.Pattern[str]) -> float | None:
        digits_match = pattern.fullmatch(match["digits"])
        if not digits_match:
            return None
        integer_part = re.sub(r"\D", "", digits_match[1])
        if len(integer_part) > MAX_SIGNIFICANT_DIGITS:
            return None
        magnitude = float(f"{integer_part or 0}.{digits_match[3] or 0}{match['exponent'] or ''}")
        return -magnitude if signs in ("-", "()") else magnitude

    unit = match["prefix"] or match["suffix"] or ""
    return ParsedCell(parse_digits(DECIMAL_POINT_PATTERN), parse_digits(DECIMAL_COMMA_PATTERN), unit)


def parse_date(cell: str) -> ParsedCell:
    """Return `cell` as an ISO 8601 date, read day first and month first. A time is kept, and its zone is ignored."""
    if len(cell) > 60:
        return UNPARSEABLE_CELL
    date_text, time_suffix = _split_time(cell.translate(ASCII_TRANSLATION))
    tokens = DATE_TOKEN_PATTERN.findall(date_text.lower())
    numbers = [token for token in tokens if token.isdecimal()]
    if NUMERIC_DATE_PATTERN.fullmatch(date_text):
        first, second, third = numbers
        if len(first) == 4:
            iso_date = _format_iso_date(first, second, third, time_suffix)
            return ParsedCell(iso_date, iso_date)
        day_first = _format_iso_date(third, second, first, time_suffix)
        month_first = _format_iso_date(third, first, second, time_suffix)
        return ParsedCell(day_first, month_first)
    if len(numbers) != 2 or not 2 < len(tokens) < 7:
        return UNPARSEABLE_CELL
    month = _parse_month_name(tokens)
    if not month:
        return UNPARSEABLE_CELL
    day, year = numbers[::-1] if len(numbers[0]) == 4 else numbers
    iso_date = _format_iso_date(year, month, day, time_suffix)
    return ParsedCell(iso_date, iso_date)


def _split_time(text: str) -> tuple[str, str]:
    """Return `text` without its trailing time, and that time as " HH:MM:SS" (empty if there is none)."""
    match = TIME_PATTERN.search(text) if ":" in text else None
    if not match:
        return text, ""
    hour_text, minute, second, meridiem, _ = match.groups()
    hour = int(hour_text)
    if meridiem:
        hour %= 12
        if meridiem.lower() == "p":
            hour += 12
    return text[: match.start()], f" {hour:02}:{minute}:{second or '00'}"


def _format_iso_date(year: str, month: str | int, day: str, time_suffix: str) -> str | None:
    """Return the date in ISO 8601 followed by `time_suffix`, or None if the date is invalid."""
    if len(year) not in (2, 4) or len(day) > 2:
        return None
    full_year = int(year) if len(year) == 4 else TWO_DIGIT_YEAR_PIVOT + (int(year) - TWO_DIGIT_YEAR_PIVOT) % 100
    try:
        return date(full_year, int(month), int(day)).isoformat() + time_suffix
    except ValueError:
        return None


def _parse_month_name(tokens: list[str]) -> int | None:
    """Return the month number if the words in `tokens` are one month name, optionally preceded by a weekday."""
    words = [token for token in tokens if not token.isdecimal() and token not in DATE_STOP_WORDS]
    if len(words) == 2 and words[0] in _load_calendar_names(WEEKDAY_NAMES):
        del words[0]
    return _load_calendar_names(MONTH_NAMES).get(words[0]) if len(words) == 1 else None


@cache
def _load_calendar_names(english_names: str) -> dict[str, int]:
    """Map each translation of the space-separated `english_names` to the 1-based position of that name.

    Earlier entries in `LANGUAGES` take precedence. Only dateparser's word lists are used, because its parser takes
    milliseconds per cell and fills missing fields from the current date.
    """
    vocabularies = [
        import_module(f"dateparser.data.date_translation_data.{language}").info for language in LANGUAGES.split()
    ]
    return {
        translation.lower(): number
        for vocabulary in reversed(vocabularies)
        for number, name in enumerate(english_names.split(), 1)
        for translation in vocabulary[name]
    }
