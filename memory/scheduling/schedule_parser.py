"""Parsing of schedule expressions into a due time and a recurrence, and formatting of due times.

The messages of the `ValueError`s in this module become part of a `UserError`, which the model or the user reads.
"""

import re
from datetime import UTC, date, datetime, time, timedelta
from itertools import islice, pairwise
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError

from memory.scheduling.recurrence import Interval, add_months, get_next_run_time
from memory.scheduling.time_expressions import (
    DURATION_PATTERN,
    SECONDS_PER_DAY,
    SECONDS_PER_WEEK,
    DateSpec,
    extract_time_of_day,
    normalize_expression,
    parse_duration,
)
from runtime.errors import UserError

CRON_PATTERN = re.compile(r"(?!\d{4})[\d*,/-]+ [\d*,/-]+ \S+ \S+ \S+")
SUPPORTED_FORMATS_HINT = (
    "write 'YYYY-MM-DD HH:MM', 'in 1 hour 30 minutes', 'every 90 minutes', 'every other Tuesday at 9:00', "
    "'every 3 days from YYYY-MM-DD HH:MM', or five cron fields such as '0 8 * * 1-5'"
)
DEFAULT_TIME_OF_DAY = time(9)  # This applies when an expression specifies only a date.
MIN_INTERVAL_MINUTES = 5
MAX_YEARS_AHEAD = 20
MAX_EXPRESSION_CHARS = 200
SECONDS_PER_LEAP_YEAR = 366 * SECONDS_PER_DAY
INTERVAL_TOO_SHORT_MESSAGE = f"That repeats too often: leave at least {MIN_INTERVAL_MINUTES} minutes between runs."
TOO_FAR_AHEAD_MESSAGE = f"That does not come within {MAX_YEARS_AHEAD} years: choose a nearer time."


def parse_schedule(expression: str, now: float, timezone: ZoneInfo) -> tuple[float, str]:
    """Return the first due timestamp of `expression` and its recurrence, which is empty for a one-time schedule.

    Raises:
        UserError: The expression is invalid or ambiguous, repeats too often, or is due in the past or too far ahead.
    """
    expression = " ".join(expression.split()).strip("'\"`")
    try:
        due_at, recurrence = _parse_expression(expression, now, timezone)
    except (CronSimError, ValueError, OverflowError) as error:
        reason = str(error)[:80].lower()
        raise UserError(f"{expression[:80]!r} is not a time ({reason}): {SUPPORTED_FORMATS_HINT}.") from error
    if due_at is None or due_at > now + MAX_YEARS_AHEAD * SECONDS_PER_LEAP_YEAR:
        raise UserError(TOO_FAR_AHEAD_MESSAGE)
    if due_at <= now:
        raise UserError(f"That time has passed: choose one after {format_timestamp(now, timezone)}.")
    return due_at, recurrence


def format_timestamp(timestamp: float, timezone: ZoneInfo) -> str:
    """Format `timestamp` like "Friday 5 March 2027 at 12:00 CET"."""
    local_time = datetime.fromtimestamp(timestamp, timezone)
    return f"{local_time:%A} {local_time.day} {local_time:%B %Y at %H:%M %Z}"


def _parse_expression(expression: str, now: float, timezone: ZoneInfo) -> tuple[float | None, str]:
    if len(expression) > MAX_EXPRESSION_CHARS:
        raise ValueError("too long")
    if CRON_PATTERN.fullmatch(expression):
        _validate_cron_interval(expression)
        return get_next_run_time(expression, now, timezone), expression
    text = normalize_expression(_remove_local_timezone_names(expression, now, timezone))
    if match := re.fullmatch(rf"(?:in )?({DURATION_PATTERN})", text):
        return _add_duration(now, match[1], timezone), ""
    time_of_day, text = extract_time_of_day(text)
    if text.startswith("every "):
        return _parse_recurrence(text.removeprefix("every "), time_of_day, now, timezone)
    date_spec = _parse_date_spec(text, now, timezone)
    if time_of_day is None and not (date_spec.day or date_spec.weekdays):
        raise ValueError("it names no day or hour")
    return _resolve_datetime(date_spec, time_of_day, now, timezone).timestamp(), ""


def _remove_local_timezone_names(expression: str, now: float, timezone: ZoneInfo) -> str:
    """Remove the key and abbreviations of `timezone`, which are redundant and which `format_timestamp` outputs."""
    year = datetime.fromtimestamp(now).year
    # January and July cover both standard time and daylight saving time.
    abbreviations = {datetime(year, month, 1, tzinfo=timezone).tzname() for month in (1, 7)}
    local_names = {timezone.key, *abbreviations} - {"UTC", "GMT"}
    return " ".join(word for word in expression.split() if word not in local_names)


def _add_duration(timestamp: float, duration: str, timezone: ZoneInfo) -> float:
    months, seconds = parse_duration(duration)
    if months:
        timestamp = add_months(datetime.fromtimestamp(timestamp, timezone), months).timestamp()
    return timestamp + seconds


def _parse_date_spec(text: str, now: float, timezone: ZoneInfo) -> DateSpec:
    """Parse a date expression, which may be relative, such as "in 2 days"."""
    local_now = datetime.fromtimestamp(now, timezone)
    if match := re.fullmatch(rf"in ({DURATION_PATTERN})(?: at)?", text):
        months, seconds = parse_duration(match[1])
        if seconds % SECONDS_PER_DAY:
            raise ValueError("it names two times")
        text = f"{add_months(local_now, months) + timedelta(seconds=seconds):%Y-%m-%d}"
    return DateSpec.from_text(text, local_now.date())


def _resolve_datetime(date_spec: DateSpec, time_of_day: time | None, now: float, timezone: ZoneInfo) -> datetime:
    """Return the first matching datetime after `now`, or the earliest match if all are in the past."""
    if time_of_day is None:
        time_of_day = DEFAULT_TIME_OF_DAY
    candidates = [
        datetime.combine(day, time_of_day, time_of_day.tzinfo or timezone).replace(fold=fold)
        for day in date_spec.list_next_dates()
        for fold in (0, 1)
    ]
    resolved = next((candidate for candidate in candidates if candidate.timestamp() > now), candidates[0])
    if date_spec.weekdays - {resolved.weekday()}:
        raise ValueError("it names several days" if len(date_spec.weekdays) > 1 else f"{resolved:%Y-%m-%d is a %A}")
    return resolved


def _parse_recurrence(text: str, time_of_day: time | None, now: float, timezone: ZoneInfo) -> tuple[float | None, str]:
    """Return the first due timestamp and the recurrence for the `text` that follows "every".

    Examples of `text` are "90 minutes", "2 tuesday" and "month on the 1st from 2030-03-01".
    """
    period_text, _, start_text = (part.strip() for part in f"{text} ".partition("from "))
    duration, date_text = _split_period(period_text)
    months, seconds = parse_duration(duration)
    date_spec = _parse_date_spec(date_text, now, timezone)
    _validate_period(months, seconds, date_spec)
    start = _resolve_datetime(_parse_date_spec(start_text, now, timezone), time_of_day, now, timezone)

    # "every 24 hours" counts elapsed time, whereas "every day" keeps the wall-clock time.
    has_subday_unit = seconds and re.search(r"\d ?(?:h|min)", duration)
    if seconds % SECONDS_PER_DAY or (has_subday_unit and time_of_day is None):
        first_run_at = int(start.timestamp() if start_text or time_of_day is not None else now + seconds)
        recurrence = str(Interval(int(seconds // 60), "minute", datetime.fromtimestamp(first_run_at, UTC)))
        return get_next_run_time(recurrence, max(now, first_run_at - 1), timezone), recurrence

    if start.utcoffset() != start.astimezone(timezone).utcoffset():
        raise ValueError("a repeat takes local time")
    lower_bound = start.timestamp() - 1 if start_text else now  # The bound is exclusive.
    if seconds == SECONDS_PER_DAY or (seconds == SECONDS_PER_WEEK and date_spec.weekdays):
        recurrence = _build_cron_expression(start, date_spec.weekdays)
    else:
        anchor_spec = _parse_date_spec(date_text, lower_bound, timezone)
        anchor = _resolve_datetime(anchor_spec, time_of_day, lower_bound, timezone).replace(tzinfo=None, fold=0)
        if months:
            recurrence = str(Interval(months, "month", anchor))
        else:
            recurrence = str(Interval(int(seconds // SECONDS_PER_DAY), "day", anchor))
    return get_next_run_time(recurrence, max(now, lower_bound), timezone), recurrence


def _build_cron_expression(start: datetime, weekdays: frozenset[int]) -> str:
    """Return the cron expression for the time of day of `start` on `weekdays`, or on every day if that is empty."""
    # Python numbers the weekdays from Monday, and cron from Sunday.
    weekday_field = ",".join(str((weekday + 1) % 7) for weekday in sorted(weekdays)).replace("1,2,3,4,5", "1-5")
    return f"{start.minute} {start.hour} * * {weekday_field or '*'}"


def _split_period(text: str) -> tuple[str, str]:
    """Split `text` into a duration and a date expression. A weekday without a unit implies weeks."""
    if not text[:1].isdigit():
        text = f"1 {text}"
    if match := re.match(DURATION_PATTERN, text):
        return match[0], text[match.end() :].strip()
    match = re.fullmatch(r"(\d{1,9}) (.+)", text)
    if match and DateSpec.from_text(match[2], date.min).weekdays:
        return f"{match[1]} weeks", match[2]
    raise ValueError("it does not say how often")


def _validate_period(months: int, seconds: float, date_spec: DateSpec) -> None:
    if not months and seconds < MIN_INTERVAL_MINUTES * 60:
        raise UserError(INTERVAL_TOO_SHORT_MESSAGE)
    if months / 12 + seconds / SECONDS_PER_LEAP_YEAR > MAX_YEARS_AHEAD:
        raise UserError(TOO_FAR_AHEAD_MESSAGE)
    if (months and seconds) or seconds % 60:
        raise ValueError("repeat by whole minutes, days or months")
    is_whole_weeks = not (months or seconds % SECONDS_PER_WEEK)
    is_whole_years = months and not months % 12
    if (
        (date_spec.weekdays and not is_whole_weeks)
        or (date_spec.day and not months)
        or (date_spec.month and not is_whole_years)
    ):
        raise ValueError("the days do not fit the interval")


def _validate_cron_interval(cron_expression: str) -> None:
    # The sample starts at midnight and has more runs than one hour allows, so it covers every gap in the minute field.
    runs = islice(CronSim(cron_expression, datetime(2000, 1, 1)), 60 // MIN_INTERVAL_MINUTES + 2)
    if any(later - earlier < timedelta(minutes=MIN_INTERVAL_MINUTES) for earlier, later in pairwise(runs)):
        raise UserError(INTERVAL_TOO_SHORT_MESSAGE)
