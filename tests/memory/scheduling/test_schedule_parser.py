import random
from datetime import datetime, timedelta
from itertools import pairwise
from zoneinfo import ZoneInfo

import pytest

from memory.scheduling.recurrence import describe_recurrence, get_next_run_time
from memory.scheduling.schedule_parser import parse_schedule
from runtime.errors import UserError

PARIS = ZoneInfo("Europe/Paris")
FRIDAY_NOON = datetime(2027, 3, 5, 12, tzinfo=PARIS).timestamp()
TIMEZONES = [ZoneInfo(name) for name in ("Europe/Paris", "America/New_York", "Australia/Lord_Howe", "Asia/Kathmandu")]


def list_run_times(expression, now=FRIDAY_NOON, timezone=PARIS, max_count=3):
    due_at, recurrence = parse_schedule(expression, now, timezone)
    run_times = [due_at]
    while recurrence and len(run_times) < max_count:
        run_times.append(get_next_run_time(recurrence, run_times[-1], timezone))
    return run_times


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("2030-03-06 9:00", "2030-03-06 09:00"),
        ("[Wed 2030-03-06 09:00]", "2030-03-06 09:00"),
        ("2030-03-06T09:00:00.000Z", "2030-03-06 10:00"),
        ("2030-03-06 09:00+02", "2030-03-06 08:00"),
        ("Saturday 6 March 2027 at 09:30 CET", "2027-03-06 09:30"),
        ("in 1 hour 30 minutes", "13:30"),
        ("in an hour and a half", "13:30"),
        ("tonight at 8", "03-05 20:00"),
        ("tonight", "03-05 20:00"),
        ("21:30 tonight", "03-05 21:30"),
        ("tomorrow at 11 at night", "03-06 23:00"),
        ("Sunday night", "03-07 20:00"),
        ("tonight at midnight", "03-06 00:00"),
        ("every night at 9", "03-05 21:00, 03-06 21:00, 03-07 21:00"),
        ("in 2 days at 7pm", "03-07 19:00"),
        ("in 3 months", "06-05 12:00"),
        ("tomorrow", "03-06 09:00"),
        ("tomorrow evening at 8", "03-06 20:00"),
        ("00:00", "03-06 00:00"),
        ("Friday 15:00", "03-05 15:00"),
        ("next Friday 3 p.m.", "03-12 15:00"),
        ("every 90 minutes", "03-05 13:30, 03-05 15:00, 03-05 16:30"),
        ("every 24 hours", "03-06 12:00, 03-07 12:00, 03-08 12:00"),
        ("every 2 hours from 15:00", "03-05 15:00, 03-05 17:00, 03-05 19:00"),
        ("every other Tuesday", "03-09 09:00, 03-23 09:00, 04-06 09:00"),
        ("Every second Tuesday at 18:30 starting 2027-03-16", "03-16 18:30, 03-30 18:30, 04-13 18:30"),
        ("every 2 weeks on Tuesday from 2027-03-02", "03-16 09:00, 03-30 09:00, 04-13 09:00"),
        ("every morning at 7", "03-06 07:00, 03-07 07:00, 03-08 07:00"),
        ("weekdays at 8 from 1 April", "04-01 08:00, 04-02 08:00, 04-05 08:00"),
        ("every Mon, Wed and Fri at 7pm", "03-05 19:00, 03-08 19:00, 03-10 19:00"),
        ("every month on the 31st", "03-31 09:00, 04-30 09:00, 05-31 09:00"),
        ("every year on 29 February", "2028-02-29 09:00, 2029-02-28 09:00, 2030-02-28 09:00"),
        ("0 8 * * mon-fri", "03-08 08:00, 03-09 08:00, 03-10 08:00"),
    ],
)
def test_parse_schedule_accepts_common_expressions(expression, expected):
    for run_time, expected_suffix in zip(list_run_times(expression), expected.split(", "), strict=True):
        assert f"{datetime.fromtimestamp(run_time, PARIS):%F %R}".endswith(expected_suffix)


@pytest.mark.parametrize(
    "expression",
    [
        "Thu 2030-03-06 09:00",
        "06/03/2030 9:00",
        "tomorrow 9",
        "13pm",
        "2030-03-06 9:00 EST",
        "March",
        "on",
        "tonight at 1",
        "tonight at 00:30",
        "Sunday night at 2am",
        "Sunday at midnight",
        "every 15",
        "every day at 8 and 20",
        "every day until Friday",
        "every 2 hours on weekdays",
        "every second Tuesday of the month",
        "every day from 9:00 to 17:00",
    ],
)
def test_parse_schedule_rejects_ambiguous_expressions(expression):
    with pytest.raises(UserError, match="is not a time"):
        parse_schedule(expression, FRIDAY_NOON, PARIS)


@pytest.mark.parametrize("seed", range(4))
def test_parse_schedule_round_trips_random_times_in_many_formats(seed):
    rng = random.Random(seed)
    timezone = TIMEZONES[seed]
    for _ in range(150):
        now = int(FRIDAY_NOON) + rng.randrange(365 * 86400)
        day = datetime.fromtimestamp(now, timezone) + timedelta(days=rng.randint(1, 300))
        # The hours 1 to 3 are excluded because daylight saving transitions skip or repeat them.
        due = day.replace(hour=rng.choice([0, *range(4, 24)]), minute=rng.randrange(60), second=0)
        date_text = due.strftime(rng.choice(["%F", "%a %F", f"%Y/{due.month}/{due.day}", "%B %d, %Y", "%d %b"]))
        time_text = rng.choice(
            [f"{due:%R}", f"{due.hour}:{due:%M}", f"at {due:%I:%M %p}", f"{due:%T}", f"{due:%I:%M%p}"]
        )
        expression = rng.choice([f"{date_text} {time_text}", f"{time_text} on {date_text}"])
        assert list_run_times(expression, now, timezone) == [due.timestamp()]

        hours = rng.randrange(23)
        minutes = rng.randint(5, 59)
        duration = rng.choice(["{} hours {} minutes", "{}h{}m", "{} hr and {} mins"]).format(hours, minutes)
        seconds = hours * 3600 + minutes * 60
        assert list_run_times(f"in {duration}", now, timezone) == [now + seconds]
        expected_times = [now + seconds * index for index in range(1, 41)]
        assert list_run_times(f"every {duration}", now, timezone, max_count=40) == expected_times

        weeks = rng.randint(1, 5)
        run_times = list_run_times(f"every {weeks} weeks on {due:%A} {time_text}", now, timezone, max_count=30)
        local_times = [datetime.fromtimestamp(run_time, timezone).replace(tzinfo=None) for run_time in run_times]
        assert {f"{local_time:%A %R}" for local_time in local_times} == {f"{due:%A %R}"}
        assert 0 < run_times[0] - now <= 7 * 86400 + 3600
        assert {later - earlier for earlier, later in pairwise(local_times)} == {timedelta(weeks=weeks)}


def test_fuzzed_expression_is_rejected_or_yields_future_runs():
    vocabulary = (
        "every other in at on from and next 0 2 31st 90 1.5 999999999 minutes hours day weeks month year tuesday "
        "weekdays feb tomorrow noon 9:00 24:00 7pm 2030-03-06 1000-01-01 9999-12-31 2030 utc +99:00 * ² ٣"
    )
    rng = random.Random(0)
    accepted_count = 0
    for _ in range(6000):
        prefix = rng.choice(["", "every ", "in "])
        expression = prefix + " ".join(rng.choices(vocabulary.split(), k=rng.randint(1, 4)))
        try:
            due_at, recurrence = parse_schedule(expression, FRIDAY_NOON, PARIS)
        except UserError:
            continue
        accepted_count += 1
        assert due_at > FRIDAY_NOON, expression
        if recurrence:
            assert describe_recurrence(recurrence), expression
            assert get_next_run_time(recurrence, due_at, PARIS) >= due_at + 300, expression
    assert accepted_count > 200
