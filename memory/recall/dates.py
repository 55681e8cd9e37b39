"""Parses past date expressions, such as "two Fridays ago", "yesterday", "on 3 March" and "last month"."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta, tzinfo
from typing import NamedTuple

from runtime.errors import ToolError

type DateRange = tuple[date, date]  # The start is inclusive and the end is exclusive.
type TimestampRange = tuple[float, float]  # The same half-open range, in Unix time.

MIN_DATE = date(1971, 1, 1)
SATURDAY = 5  # The value of `date.weekday()`.

# The patterns cover English, German, Russian, Spanish, French and Chinese. A pattern's index determines its value.
MONTH_PATTERNS = (
    r"jan(?:uary?)?|январ\w|enero|janvier",
    r"feb(?:ruary?)?|феврал\w|febrero|février",
    r"mar(?:ch|zo|s)?|märz|март\w?",
    r"apr(?:il)?|апрел\w|a[bv]ril",
    r"mayo?|mai|ма[йея]",
    r"jun[ei]?|июн\w|junio|juin",
    r"jul[yi]?|июл\w|julio|juillet",
    r"aug(?:ust)?|август\w?|agosto|août",
    r"sept?|septi?emb(?:er|re)|сентябр\w",
    r"oct|o[ck]t[ou]b(?:er|re)|октябр\w",
    r"nov|novi?emb(?:er|re)|ноябр\w",
    r"dec|d[eéi][cz]i?emb(?:er|re)|декабр\w",
)
WEEKDAY_PATTERNS = (
    r"mondays?|montag\w*|понедельник\w*|lunes|lundi|(?:周|星期)一",
    r"tuesdays?|dienstag\w*|вторник\w*|martes|mardi|(?:周|星期)二",
    r"wednesdays?|mittwoch\w*|сред[уы]|miércoles|mercredi|(?:周|星期)三",
    r"thursdays?|donnerstag\w*|четверг\w*|jueves|jeudi|(?:周|星期)四",
    r"fridays?|freitag\w*|пятниц\w*|viernes|vendredi|(?:周|星期)五",
    r"saturdays?|samstag\w*|суббот\w*|sábado|samedi|(?:周|星期)六",
    r"sundays?|sonntag\w*|воскресень\w|domingo|dimanche|(?:周|星期)[日天]",
)
UNIT_PATTERNS = (
    r"days?|tagen|tag|дн(?:я|ей)|день|días?|jours?|天",
    r"weeks?|wochen?|недел\w|semanas?|semaines?|周|星期",
    r"months?|monat(?:en)?|месяц\w*|mes(?:es)?|mois|月",
    r"years?|jahr(?:en)?|год\w?|лет|años?|ans?|年",
    r"weekends?|wochenende|выходны\w|周末",
)
DAYS_PER_UNIT = (1, 7, 31, 366)
COUNT_PATTERNS = (
    r"an?|one|eine[mr]|од(?:ин|ну)|una?|une|一",
    r"two|a couple of|zwei|дв[ае]|dos|deux|两",
    r"three|a few|drei|три|tres|trois|三",
    r"four|vier|четыре|cuatro|quatre|四",
    r"five|fünf|пять|cinco|cinq|五",
    r"six|sechs|шесть|seis|六",
    r"seven|sieben|семь|七",
    r"eight|acht|восемь|八",
    r"nine|neun|девять|九",
    r"ten|zehn|десять|十",
)
RELATIVE_DAY_PATTERNS = (
    r"today|this (?:morning|afternoon)|heute|сегодня|hoy|aujourd.hui|今天",
    r"yesterday|last night|gestern|вчера|ayer|anoche|hier soir|(?:dit|parlé|discuté) hier|昨[天晚]",
    r"day before yesterday|vorgestern|позавчера|anteayer|avant-hier|前天",
)
ORDINAL_PATTERNS = ("first|1st", "second|2nd", "third|3rd", "fourth|4th", "last|final")
WORD_START_PATTERN = r"(?<![a-zà-ÿа-я\d])"
WORD_END_PATTERN = r"(?![a-zà-ÿа-я\d])"
MONTH_PATTERN = rf"(?P<month>{'|'.join(MONTH_PATTERNS)})"
UNIT_PATTERN = rf"(?P<unit>{'|'.join(WEEKDAY_PATTERNS + UNIT_PATTERNS)})"
COUNT_PATTERN = rf"(?P<count>\d{{1,3}}|{'|'.join(COUNT_PATTERNS)})"
LATEST_PATTERN = "(?:last|past|letzten|последни[ех]|últim[oa]s|最近|过去)"
DAY_PATTERN = r"(?P<day>\d\d?)(?:st|nd|rd|th|er|\.|-?го)?"
YEAR_PATTERN = r"(?:,? ?(?:de )?(?P<year>\d{4}))?"
RANGE_SEPARATOR_PATTERN = re.compile(
    r" ?(?:[-–到至]|to|and|until|till|through|bis(?: zum)?|und|по|до|и|al?|y|au|et) ?(?:the )?"
)
DAY_RANGE_PATTERN = DAY_PATTERN + RANGE_SEPARATOR_PATTERN.pattern + DAY_PATTERN.replace("day", "last_day")
SINCE_PATTERN = re.compile(r"\b(?:since|seit|desde|depuis)(?: the| dem| el| le)? $")
MAX_SINCE_PREFIX_CHARS = 12


@dataclass(frozen=True)
class Period:
    """A date range parsed from a text."""

    date_range: DateRange
    remaining_text: str  # The text in lower case, without the date expression.
    is_past: bool  # True for "yesterday". False for "Friday", "this week" and "3 March", which may mean the future.


class _DateMention(NamedTuple):
    """A date expression and its offsets in a text."""

    start: int
    end: int
    date_range: DateRange
    is_past: bool


def to_timestamp_range(date_range: DateRange, timezone: tzinfo | None) -> TimestampRange:
    start, end = (datetime.combine(day, time(), timezone).timestamp() for day in date_range)
    return start, end


def parse_period(text: str, today: date) -> Period | None:
    """Return the period that `text` mentions, or None if it mentions none that has started by `today`.

    A date without a year, or a bare weekday, resolves to its most recent occurrence.
    """
    text = " ".join(text.lower().split())
    mention = _find_mention(text, today)
    if not mention:
        return None
    mention = _extend_to_range(text, mention, today)
    text_before = text[: mention.start]
    remaining_text = f"{text_before} {text[mention.end :]}".strip()
    if SINCE_PATTERN.search(text_before[-MAX_SINCE_PREFIX_CHARS:]):
        return Period((mention.date_range[0], today + timedelta(days=1)), remaining_text, is_past=True)
    return Period(mention.date_range, remaining_text, mention.is_past)


def parse_date_range(since: str, until: str, today: date) -> DateRange | None:
    """Return the range from `since` through `until`, or None if both are empty.

    Each bound is inclusive, and is empty, an ISO date or an expression such as "last week". Raise ToolError if a
    bound is invalid or the bounds are reversed.
    """
    if not (since or until):
        return None
    start = _parse_bound(since, today)[0] if since else MIN_DATE
    end = _parse_bound(until, today)[1] if until else today + timedelta(days=2)
    if start >= end:
        raise ToolError("The first date is after the last: swap them.")
    return start, end


def _parse_bound(text: str, today: date) -> DateRange:
    with suppress(ValueError, OverflowError):
        day = date.fromisoformat(text.strip()[:10])
        clamped_day = min(max(day, MIN_DATE), today + timedelta(days=1))
        return _build_day_range(clamped_day, 1)
    if period := parse_period(text, today):
        return period.date_range
    raise ToolError(f"“{text}” is not a date: write one as {today}.")


def _find_mention(text: str, today: date) -> _DateMention | None:
    """Return the first valid match in the order of `DATE_PARSERS` that starts between `MIN_DATE` and `today`."""
    for pattern, parse_groups in DATE_PARSERS:
        for match in re.finditer(f"{WORD_START_PATTERN}(?:{pattern}){WORD_END_PATTERN}", text):
            with suppress(ValueError, OverflowError):  # The patterns also match 31 February and the year 0.
                groups = {name: value for name, value in match.groupdict().items() if value}
                start_date, end_date = parse_groups(groups, today)
                if MIN_DATE <= start_date <= today:
                    has_ended = end_date <= today and bool({"year", "past", "relative_day"} & groups.keys())
                    is_past = "ambiguous" not in groups and (parse_groups is _parse_trailing_period or has_ended)
                    return _DateMention(match.start(), match.end(), (start_date, end_date), is_past)
    return None


def _extend_to_range(text: str, mention: _DateMention, today: date) -> _DateMention:
    """Merge `mention` with a second mention if a range separator joins them, as in "Monday to Friday"."""
    masked_text = text[: mention.start] + " " * (mention.end - mention.start) + text[mention.end :]
    other_mention = _find_mention(masked_text, today)
    if not other_mention:
        return mention
    first, last = sorted((mention, other_mention))
    if not RANGE_SEPARATOR_PATTERN.fullmatch(text, first.end, last.start):
        return mention
    first_start, first_end = first.date_range
    last_start, last_end = last.date_range
    if first_start > last_start and not first.is_past and first_start != today:
        # The first bound resolved to a later date than the second, so it is resolved again relative to the second.
        reparsed_mention = _find_mention(text[first.start : first.end], last_start)
        if reparsed_mention:
            first_start, first_end = reparsed_mention.date_range
    date_range = (min(first_start, last_start), max(first_end, last_end))
    return _DateMention(first.start, last.end, date_range, first.is_past or last.is_past)


def _parse_calendar_date(groups: dict[str, str], today: date) -> DateRange:
    """Parse a year, a month, a day, or a range of days within one month."""
    if "month" not in groups:
        return _build_month_range(date(int(groups["year"]), 1, 1), months_ago=0, month_count=12)
    month = _parse_number(groups["month"], MONTH_PATTERNS)
    day = int(groups.get("day", 1))
    default_year = today.year - 1 if (month, day) > (today.month, today.day) else today.year
    first_date = date(int(groups.get("year", default_year)), month, day)
    if "day" not in groups:
        return _build_month_range(first_date, months_ago=0, month_count=1)
    last_date = first_date.replace(day=max(int(groups.get("last_day", day)), day))
    return first_date, last_date + timedelta(days=1)


def _parse_week_of_month(groups: dict[str, str], today: date) -> DateRange:
    """Parse "the second week of May". Weeks count from the first day, and the last week is the last seven days."""
    month_start, month_end = _parse_calendar_date(groups, today)
    week_index = _find_pattern_index(groups["ordinal"], ORDINAL_PATTERNS)
    is_last_week = week_index == len(ORDINAL_PATTERNS) - 1
    week_start = month_end - timedelta(weeks=1) if is_last_week else month_start + timedelta(weeks=week_index)
    if "weekend" in groups:
        saturday = week_start + timedelta(days=(SATURDAY - week_start.weekday()) % 7)
        return _build_day_range(saturday, 2)
    return _build_day_range(week_start, 7)


def _parse_relative_period(groups: dict[str, str], today: date) -> DateRange:
    """Parse a weekday or calendar unit relative to `today`, such as "two Fridays ago" or "last month"."""
    if "count" in groups:
        units_ago = _parse_number(groups["count"], COUNT_PATTERNS)
    elif "this" in groups:
        units_ago = 0
    elif "before" in groups:
        units_ago = 2
    else:
        units_ago = 1
    unit_index = _find_pattern_index(groups["unit"], WEEKDAY_PATTERNS + UNIT_PATTERNS)
    if unit_index < len(WEEKDAY_PATTERNS):
        days_since_weekday = (today.weekday() - unit_index - 1) % 7 + 1
        return _build_day_range(today - timedelta(days=days_since_weekday, weeks=units_ago - 1), 1)
    monday = today - timedelta(days=today.weekday(), weeks=units_ago)
    ranges_by_unit = (  # The order is that of `UNIT_PATTERNS`.
        _build_day_range(today - timedelta(days=units_ago), 1),
        _build_day_range(monday, 7),
        _build_month_range(today, months_ago=units_ago, month_count=1),
        _build_month_range(today.replace(month=1), months_ago=12 * units_ago, month_count=12),
        _build_day_range(monday + timedelta(days=SATURDAY), 2),
    )
    return ranges_by_unit[unit_index - len(WEEKDAY_PATTERNS)]


def _parse_trailing_period(groups: dict[str, str], today: date) -> DateRange:
    """Parse a period that extends through `today`, such as "the last three days"."""
    unit = groups.get("unit", "week")
    unit_index = _find_pattern_index(unit, WEEKDAY_PATTERNS + UNIT_PATTERNS) - len(WEEKDAY_PATTERNS)
    if unit_index not in range(len(DAYS_PER_UNIT)):  # The unit is a weekday or a weekend.
        return _parse_relative_period(groups, today)
    default_count = "3" if "several" in groups else "1"
    day_count = DAYS_PER_UNIT[unit_index] * _parse_number(groups.get("count", default_count), COUNT_PATTERNS)
    return _build_day_range(today - timedelta(days=day_count), day_count + 1)


def _parse_relative_day(groups: dict[str, str], today: date) -> DateRange:
    days_ago = _find_pattern_index(groups["relative_day"], RELATIVE_DAY_PATTERNS)
    return _build_day_range(today - timedelta(days=days_ago), 1)


def _build_day_range(start: date, day_count: int) -> DateRange:
    return start, start + timedelta(days=day_count)


def _build_month_range(reference_date: date, months_ago: int, month_count: int) -> DateRange:
    """Return `month_count` whole months, starting `months_ago` months before the month of `reference_date`."""
    start_index = reference_date.year * 12 + reference_date.month - 1 - months_ago
    end_index = start_index + month_count
    return date(start_index // 12, start_index % 12 + 1, 1), date(end_index // 12, end_index % 12 + 1, 1)


def _parse_number(text: str, patterns: tuple[str, ...]) -> int:
    """Return the value of digits, or the 1-based index of the pattern that matches `text`."""
    return int(text) if text.isdigit() else _find_pattern_index(text, patterns) + 1


def _find_pattern_index(text: str, patterns: tuple[str, ...]) -> int:
    return next(index for index, pattern in enumerate(patterns) if re.fullmatch(pattern, text))


# Each pattern is paired with the function that parses its named groups. Earlier patterns take precedence.
DATE_PARSERS: tuple[tuple[str, Callable[[dict[str, str], date], DateRange]], ...] = (
    (r"(?P<year>\d{4})-(?P<month>\d\d)-(?P<day>\d\d)", _parse_calendar_date),
    (r"(?P<day>\d\d?)\.(?P<month>\d\d?)\.(?P<year>\d{4})", _parse_calendar_date),
    (r"(?:(?P<year>\d{4})年)?(?P<month>\d\d?)月(?:(?P<day>\d\d?)[日号])?", _parse_calendar_date),
    (
        rf"(?P<ordinal>{'|'.join(ORDINAL_PATTERNS)}) week(?P<weekend>end)? (?:of|in) {MONTH_PATTERN}{YEAR_PATTERN}",
        _parse_week_of_month,
    ),
    (rf"{DAY_RANGE_PATTERN} (?:of |de )?{MONTH_PATTERN}{YEAR_PATTERN}", _parse_calendar_date),
    (rf"{DAY_PATTERN} (?:of |de )?{MONTH_PATTERN}{YEAR_PATTERN}", _parse_calendar_date),
    (rf"{MONTH_PATTERN}\.? {DAY_RANGE_PATTERN}{YEAR_PATTERN}", _parse_calendar_date),
    (rf"{MONTH_PATTERN}\.? {DAY_PATTERN}{YEAR_PATTERN}", _parse_calendar_date),
    (rf"{MONTH_PATTERN},? (?P<year>\d{{4}})", _parse_calendar_date),
    (rf"(?:{COUNT_PATTERN}[ 个]?)?{UNIT_PATTERN} ?(?P<past>ago|назад|前)", _parse_relative_period),
    (rf"(?P<past>vor|hace|il y a) {COUNT_PATTERN} {UNIT_PATTERN}", _parse_relative_period),
    (rf"{UNIT_PATTERN} (?P<before>before (?P<past>last))", _parse_relative_period),
    (
        rf"{LATEST_PATTERN} ?(?:(?P<several>few|couple of|несколько|几)|{COUNT_PATTERN})[ 个]?{UNIT_PATTERN}",
        _parse_trailing_period,
    ),
    (rf"past {UNIT_PATTERN}", _parse_trailing_period),
    (rf"(?P<relative_day>{'|'.join(RELATIVE_DAY_PATTERNS)})", _parse_relative_day),
    (rf"(?P<past>last |previous |letzte\w? |vergangene\w? |прошл\w+ |上个?|去){UNIT_PATTERN}", _parse_relative_period),
    (rf"{UNIT_PATTERN} (?P<past>pasad[oa]|derni[eè]re?)", _parse_relative_period),
    (rf"(?P<this>this |diese\w? |эт(?:ой|ом) |这个?){UNIT_PATTERN}", _parse_relative_period),
    (rf"(?P<unit>{'|'.join(WEEKDAY_PATTERNS)})", _parse_relative_period),
    (rf"(?:in|(?P<past>last)|during|of|from|for|about|im|в|за|en) {MONTH_PATTERN}", _parse_calendar_date),
    (rf"(?:(?<=since )|(?<=seit )){MONTH_PATTERN}", _parse_calendar_date),
    (r"(?P<ambiguous>in|during) (?P<year>\d{4})", _parse_calendar_date),
    (r"(?P<ambiguous>the|my|our) (?P<unit>week|weekend|month)(?=\W*$| so far)", _parse_trailing_period),
    (r"(?:about|do|doing|done|up to|on|discuss(?:ed)?|happened) (?:lately|recently)", _parse_trailing_period),
)
