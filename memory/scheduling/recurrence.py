"""Recurrences of schedules, stored as a cron expression or, where cron cannot express them, as an interval."""

import re
from calendar import monthrange
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import count
from zoneinfo import ZoneInfo

from cronsim import CronSim

MAX_UNIT_SECONDS = {"minute": 60, "day": 86400, "month": 31 * 86400}


@dataclass(frozen=True)
class Interval:
    """A recurrence every `length` units.

    Minutes count elapsed time. Days and months keep the wall-clock time, so their `anchor` is a naive datetime.
    """

    length: int
    unit: str  # This is a key of MAX_UNIT_SECONDS.
    anchor: datetime  # This is the time of any one run. Other runs both precede and follow it.

    def __str__(self) -> str:
        return f"every {self.length} {self.unit} from {self.anchor.isoformat()}"

    @staticmethod
    def from_string(recurrence: str) -> Interval | None:
        """Parse the output of `str(interval)`. Return None for any other text, such as a cron expression."""
        match = re.fullmatch(r"every (\d+) (\w+) from (\S+)", recurrence)
        return Interval(int(match[1]), match[2], datetime.fromisoformat(match[3])) if match else None

    def get_next_run_time(self, after: float, timezone: ZoneInfo) -> float:
        """Return the timestamp of the first run that is later than the timestamp `after`."""
        elapsed_seconds = after - self._get_run_time(0, timezone)
        start_index = int(elapsed_seconds // (self.length * MAX_UNIT_SECONDS[self.unit]))
        while self._get_run_time(start_index, timezone) > after:
            start_index -= 1
        run_times = (self._get_run_time(index, timezone) for index in count(start_index))
        return next(run_time for run_time in run_times if run_time > after)

    def format_description(self) -> str:
        """Describe the interval in English, for example "at 09:00 every 2 weeks on Tuesday"."""
        if self.unit == "minute":
            hours, minutes = divmod(self.length, 60)
            return _format_period(self.length, "minute") if minutes else _format_period(hours, "hour")
        if self.unit == "day":
            weeks, days = divmod(self.length, 7)
            if days:
                period = _format_period(self.length, "day")
            else:
                period = f"{_format_period(weeks, 'week')} on {self.anchor:%A}"
        else:
            years, months = divmod(self.length, 12)
            if months:
                period = f"{_format_period(self.length, 'month')} on day {self.anchor.day}"
            else:
                period = _format_period(years, "year")
        return f"at {self.anchor:%H:%M} {period}"

    def _get_run_time(self, index: int, timezone: ZoneInfo) -> float:
        """Return the timestamp of the run that is `index` intervals after the anchor."""
        offset = index * self.length
        if self.unit == "minute":
            return self.anchor.timestamp() + offset * 60
        local_time = self.anchor + timedelta(days=offset) if self.unit == "day" else add_months(self.anchor, offset)
        return local_time.replace(tzinfo=timezone).timestamp()


def get_next_run_time(recurrence: str, after: float, timezone: ZoneInfo) -> float | None:
    """Return the timestamp of the first run later than the timestamp `after`, or None if there is none."""
    if interval := Interval.from_string(recurrence):
        return interval.get_next_run_time(after, timezone)
    # In the hour that repeats at the end of daylight saving time, cronsim yields times from its first occurrence.
    run_times = (run.timestamp() for run in CronSim(recurrence, datetime.fromtimestamp(after, timezone)))
    return next((run_time for run_time in run_times if run_time > after), None)


def describe_recurrence(recurrence: str) -> str:
    """Describe a cron expression or interval in English, starting in lowercase."""
    if interval := Interval.from_string(recurrence):
        return interval.format_description()
    description = re.sub(r" on (?=[A-Z][a-z]+day)", " every ", CronSim(recurrence, datetime.min).explain())
    return description[0].lower() + description[1:]


def add_months(start: datetime, months: int) -> datetime:
    """Return `start` shifted by `months`, with the day clamped to the length of the resulting month."""
    year, month_index = divmod(start.year * 12 + start.month - 1 + months, 12)
    month = month_index + 1
    return start.replace(year=year, month=month, day=min(start.day, monthrange(year, month)[1]))


def _format_period(length: int, unit: str) -> str:
    return f"every {unit}" if length == 1 else f"every {length} {unit}s"
