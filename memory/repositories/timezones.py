"""The time zone of each tenant, stored in the `state` table."""

from zoneinfo import ZoneInfo

from memory.database import Database


class TimezoneRepository:
    def __init__(self, db: Database) -> None:
        self._db = db

    def get_configured_name(self, tenant: str) -> str:
        """Return the IANA name that was set with /timezone, or an empty string if the default time zone applies."""
        return str(self._db.get_state(f"timezone {tenant}", ""))

    def get(self, tenant: str, default: ZoneInfo) -> ZoneInfo:
        name = self.get_configured_name(tenant)
        return ZoneInfo(name) if name else default

    def set_timezone(self, tenant: str, timezone: ZoneInfo) -> None:
        self._db.set_state(f"timezone {tenant}", timezone.key)
