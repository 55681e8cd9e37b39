"""/timezone, which shows or sets the time zone of a tenant's dates and schedules."""

import difflib
import unicodedata
from functools import cache
from zoneinfo import ZoneInfo, available_timezones

from bot.commands.context import CommandContext
from memory.scheduling.schedule_parser import format_timestamp
from runtime.errors import UserError

# Names outside these regions are misleading: EST has no daylight saving time, and Etc/GMT+2 is two hours behind UTC.
TIMEZONE_REGIONS = (
    "Africa",
    "America",
    "Antarctica",
    "Arctic",
    "Asia",
    "Atlantic",
    "Australia",
    "Europe",
    "Indian",
    "Pacific",
)
# These large cities and countries have no time zone of their own name.
CITY_ALIASES_BY_TIMEZONE = {
    "Asia/Shanghai": "Beijing, Shenzhen, Guangzhou, Chengdu, Hangzhou, China, 北京, 上海",
    "Asia/Kolkata": "Mumbai, Delhi, New Delhi, Bangalore, Bengaluru, Chennai, Hyderabad, India",
    "Asia/Tokyo": "Osaka, Japan",
    "Asia/Dubai": "Abu Dhabi",
    "Asia/Ho_Chi_Minh": "Hanoi, Ho Chi Minh City",
    "Asia/Jerusalem": "Tel Aviv",
    "Africa/Johannesburg": "Cape Town",
    "America/Los_Angeles": "San Francisco, Seattle, San Diego, Las Vegas",
    "America/Chicago": "Houston, Dallas, Austin",
    "America/New_York": "New York City, Boston, Washington DC, Philadelphia, Atlanta, Miami",
    "America/Sao_Paulo": "Rio de Janeiro",
    "Europe/Berlin": "Munich, Hamburg, Frankfurt",
    "Europe/Madrid": "Barcelona",
    "Europe/Rome": "Milan",
    "Europe/Zurich": "Geneva",
}
MAX_NAME_CHARS = 80
MIN_SUGGESTION_SIMILARITY = 0.8
USAGE_MESSAGE = (
    "name a large city that keeps your time, as in /timezone New York, or a zone, as in /timezone Europe/Paris"
)


def handle_timezone(ctx: CommandContext) -> str:
    store = ctx.deps.store
    schedules = ctx.deps.agents.schedules
    tenant = ctx.chat.tenant
    previous_timezone = ctx.timezone
    timezone = _parse_timezone(ctx.argument) if ctx.argument else previous_timezone
    possessive = "This group's" if ctx.chat.is_group else "Your"
    text = f"{possessive} time zone is {timezone.key}, where it is {format_timestamp(store.clock(), timezone)}."
    if not ctx.argument:
        return f"{text} To change it, {USAGE_MESSAGE}."
    store.timezones.set_timezone(tenant, timezone)
    if timezone == previous_timezone or not schedules.describe_schedules(tenant):
        return text
    schedules.recompute_due_times(tenant)
    heading = "What repeats now goes by this clock, and what comes once keeps its moment. /schedules cancels any:"
    lines = [f"{schedule_id}. {description}" for schedule_id, description in schedules.describe_schedules(tenant)]
    return "\n".join([text, "", heading, *lines])


def _parse_timezone(name: str) -> ZoneInfo:
    """Return the time zone for a city or an IANA key. Raise UserError, with a hint, if `name` is unknown."""
    keys_by_name = _load_timezone_keys()
    normalized_name = _normalize_name(name)
    if key := keys_by_name.get(normalized_name):
        return ZoneInfo(key)
    similar_names = difflib.get_close_matches(
        normalized_name[:MAX_NAME_CHARS], keys_by_name, n=1, cutoff=MIN_SUGGESTION_SIMILARITY
    )
    is_offset = any(map(str.isdigit, name))  # An offset such as UTC+2 is not a misspelling of UTC.
    if similar_names and not is_offset:
        hint = f"did you mean /timezone {keys_by_name[similar_names[0]]}?"
    else:
        hint = f"{USAGE_MESSAGE}."
    raise UserError(f"I know no time zone called {name[:MAX_NAME_CHARS]}: {hint}")


@cache
def _load_timezone_keys() -> dict[str, str]:
    """Return IANA keys by normalized key or city. The result is cached, because the listing opens about 600 files."""
    keys = sorted(key for key in available_timezones() if key == "UTC" or key.partition("/")[0] in TIMEZONE_REGIONS)
    keys_by_name = {_normalize_name(name): key for key in keys for name in (key, key.rpartition("/")[2])}
    keys_by_alias = {
        _normalize_name(city): key for key, cities in CITY_ALIASES_BY_TIMEZONE.items() for city in cities.split(",")
    }
    return keys_by_name | keys_by_alias


def _normalize_name(name: str) -> str:
    """Remove case, accents and punctuation from `name`, so that "São Paulo" equals "Sao_Paulo"."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKD", name))).casefold()
