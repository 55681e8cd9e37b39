"""Parsing of the durations, dates and times of day that models write.

An unknown word raises `ValueError` and is never skipped. The error messages are returned to the model.
"""

import re
from dataclasses import dataclass
from datetime import date, time, timedelta

SECONDS_PER_DAY = 86400
SECONDS_PER_WEEK = 7 * SECONDS_PER_DAY
# The key is the first letter of the unit.
SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600, "d": SECONDS_PER_DAY, "w": SECONDS_PER_WEEK}
QUANTITY_PATTERN = r"(\d{1,9}(?:\.\d+)?) ?(sec(?:ond)?|min(?:ute)?|hour|hr|day|week|month|year|[smhdw])s?(?![a-z])"
DURATION_PATTERN = rf"{QUANTITY_PATTERN}(?: ?(?:and )?{QUANTITY_PATTERN})*"
WEEKDAY_NAMES = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
MONTH_NAMES = (
    *("january", "february", "march", "april", "may", "june"),
    *("july", "august", "september", "october", "november", "december"),
)
RELATIVE_DAY_NAMES = ("today", "tomorrow", "overmorrow")  # The index is the offset in days.
NUMBER_WORDS = ("one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve")
DEFAULT_HOURS = {"morning": 9, "noon": 12, "afternoon": 15, "evening": 18, "night": 20}
NIGHT_START_HOUR = 17
MAX_SEARCH_DAYS = 9 * 366  # Two occurrences of 29 February are normally within this range.
NORMALIZATION_RULES = (
    (r"[,'\"`\[\]()]|\.$|\blocal(?: time)?\b|\bo.?clock\b", " "),
    (r"\b([ap])\.m\b\.?", r"\1m"),
    (r"(?<=\d)t(?=\d)", " "),
    *((rf"\b{word}\b", str(number)) for number, word in enumerate(NUMBER_WORDS, 1)),
    (r"\bhalf an hour\b", "30 minutes"),
    (r"\bhours? and a half\b|(?<=\d) and a half hours\b", " hours 30 minutes"),
    (r"\ban?\b", "1"),
    (r"\bother\b|(?<=every )second(?= \w+day\b)", "2"),
    (r"\beach\b", "every"),
    (r"^(?:tonight |today )?(?:at )?midnight(?: tonight)?$", "tomorrow 0:00"),
    (r"\btonight\b", "today night"),
    (r"\bnightly\b", "every night"),
    (r"\bdaily\b|\bevery(?= (?:morning|afternoon|evening|night)\b)", "every day"),
    (r"\b(hour|week|month|year)ly\b", r"every \1"),
    (r"\b(?:fortnightly|biweekly|every fortnight)\b", "every 2 weeks"),
    (r"^(?:on )?((?:week|[a-z]{3,6})days|weekends)\b", r"every \1"),
    (r"\b(?:starting|beginning)(?: from)?\b", "from"),
    (r" from now\b|^\+|^after\b", " "),
)
TIME_OF_DAY_PATTERN = re.compile(
    r"(?:\bat |(?<![\d/:+-])(?=\d\d?(?::| ?[ap]m\b)))(\d\d?)(?:[:.](\d\d))?(?::(\d\d)(?:\.\d+)?)? ?([ap]m)?"
    r" ?(?:(z|utc|gmt)?([+-]\d\d(?::?\d\d)?)?)(?!\S)"
)


def normalize_expression(expression: str) -> str:
    """Convert `expression` to lowercase and replace synonyms with their canonical form."""
    for pattern, replacement in NORMALIZATION_RULES:
        expression = " ".join(re.sub(pattern, replacement, expression.lower()).split())
    return expression


def parse_duration(text: str) -> tuple[int, float]:
    """Return the months and seconds of a `text` that matches `DURATION_PATTERN`."""
    months = 0.0
    seconds = 0.0
    for number, unit in re.findall(QUANTITY_PATTERN, text):
        if unit == "year":
            months += float(number) * 12
        elif unit == "month":
            months += float(number)
        else:
            seconds += float(number) * SECONDS_PER_UNIT[unit[0]]
    if months % 1:
        raise ValueError("part of a month")
    return int(months), seconds


def extract_time_of_day(text: str) -> tuple[time | None, str]:
    """Return the time of day in `text`, or None if it has none, together with the remaining text."""
    day_period = ""
    if period_match := re.search(rf"(?:in the )?\b({'|'.join(DEFAULT_HOURS)})\b", text):
        day_period = period_match[1]
        text = text.replace(period_match[0], " ", 1)
    text = " ".join(text.split())
    match = TIME_OF_DAY_PATTERN.search(text)
    if not match:
        default_time = time(DEFAULT_HOURS[day_period]) if day_period else None
        return default_time, text
    hour, minute, second = (int(digits or 0) for digits in match.groups()[:3])
    meridiem, utc_name, utc_offset = match.groups()[3:]
    if meridiem and not 0 < hour <= 12:
        raise ValueError(f"there is no {hour} {meridiem}")
    if meridiem == "pm" or (not meridiem and day_period and day_period != "morning"):
        hour = hour % 12 + 12
    elif meridiem == "am":
        hour %= 12
    if day_period == "night" and hour < NIGHT_START_HOUR:
        raise ValueError("after midnight, the day is unclear")
    timezone = time.fromisoformat(f"00:00{utc_offset or 'Z'}").tzinfo if utc_name or utc_offset else None
    remaining_text = " ".join(text.replace(match[0], " ", 1).split())
    return time(hour, minute, second, tzinfo=timezone), remaining_text


@dataclass
class DateSpec:
    """The constraints on a date in a text such as "next Friday" or "6 March". A zero or empty field matches any."""

    earliest: date
    weekdays: frozenset[int] = frozenset()
    year: int = 0
    month: int = 0
    day: int = 0

    @staticmethod
    def from_text(text: str, today: date) -> DateSpec:
        """Parse a normalized date expression. Raise `ValueError` if it is incomplete, ambiguous or contradictory."""
        spec = DateSpec(today)
        for word in text.replace("day after tomorrow", "overmorrow").split():
            if word in RELATIVE_DAY_NAMES:
                spec._set_date(today + timedelta(days=RELATIVE_DAY_NAMES.index(word)))
            elif match := re.fullmatch(r"(\d{4})[-/](\d\d?)[-/](\d\d?)", word):
                spec._set_date(date(*map(int, match.groups())))
            elif weekdays := _parse_weekdays(word):
                spec.weekdays |= weekdays
            elif month := _find_ordinal(word, MONTH_NAMES):
                spec._set_fields(month=month)
            elif match := re.fullmatch(r"(0?[1-9]|[12]\d|3[01])(st|nd|rd|th)?", word):
                spec._set_fields(day=int(match[1]))
                has_month_name = any(_find_ordinal(other_word, MONTH_NAMES) for other_word in text.split())
                if not (match[2] or has_month_name):
                    raise ValueError(f"{word} may be a day or an hour")
            elif re.fullmatch(r"[1-9]\d{3}", word):
                spec._set_fields(year=int(word))
            elif word == "next":
                spec.earliest = today + timedelta(days=1)
            elif word not in ("on", "at", "the", "of", "this", "and"):
                raise ValueError(f"unknown word {word}")
        if (spec.year and not spec.month) or (spec.month and not spec.day):
            raise ValueError("the date is not whole")
        return spec

    def list_next_dates(self) -> list[date]:
        """Return the first two matching dates, since the time of day may have passed on the first.

        A specification with a year has only one date.
        """
        if self.year:
            return [date(self.year, self.month, self.day)]
        dates = []
        for offset_days in range(MAX_SEARCH_DAYS):
            candidate = self.earliest + timedelta(days=offset_days)
            if self._matches_date(candidate):
                dates.append(candidate)
            if len(dates) == 2:
                return dates
        raise ValueError("there is no such day")

    def _matches_date(self, candidate: date) -> bool:
        if self.day:
            return self.day == candidate.day and self.month in (0, candidate.month)
        return not self.weekdays or candidate.weekday() in self.weekdays

    def _set_date(self, value: date) -> None:
        self._set_fields(year=value.year, month=value.month, day=value.day)

    def _set_fields(self, *, year: int = 0, month: int = 0, day: int = 0) -> None:
        """Set the nonzero fields. Raise `ValueError` if one already has a different value."""
        for current, requested in ((self.year, year), (self.month, month), (self.day, day)):
            if current and requested and current != requested:
                raise ValueError("it names two days")
        self.year = year or self.year
        self.month = month or self.month
        self.day = day or self.day


def _parse_weekdays(word: str) -> frozenset[int]:
    """Return the weekdays that `word` denotes, with Monday as 0. The set is empty for any other word."""
    word = word.removesuffix("s")
    if word == "weekday":
        return frozenset(range(5))
    if word == "weekend":
        return frozenset((5, 6))
    ordinal = _find_ordinal(word, WEEKDAY_NAMES)
    return frozenset({ordinal - 1}) if ordinal else frozenset()


def _find_ordinal(prefix: str, names: tuple[str, ...]) -> int:
    """Return the 1-based position of the name that starts with `prefix` (three letters or more), or 0 if none does."""
    return next((ordinal for ordinal, name in enumerate(names, 1) if len(prefix) > 2 and name.startswith(prefix)), 0)
