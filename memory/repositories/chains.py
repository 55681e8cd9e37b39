"""The resource usage of each delegation chain. A chain's id is the id of the inbox item that started it."""

from dataclasses import dataclass
from typing import Annotated

from memory.database import Database
from runtime.serialization import StoredAs


@dataclass(frozen=True)
class ChainUsage:
    hop_count: Annotated[int, StoredAs("hops")] = 0
    token_count: Annotated[int, StoredAs("tokens")] = 0
    elapsed_seconds: Annotated[float, StoredAs("seconds")] = 0


class ChainRepository:
    def __init__(self, db: Database) -> None:
        self._db = db

    def get_usage(self, chain_id: int) -> ChainUsage:
        usage = self._db.fetch_one(ChainUsage, "SELECT hops, tokens, seconds FROM chains WHERE id = ?", chain_id)
        return usage or ChainUsage()

    def add_usage(self, chain_id: int, usage: ChainUsage) -> None:
        sql = """INSERT INTO chains VALUES (?1, ?2, ?3, ?4)
                 ON CONFLICT DO UPDATE SET hops = hops + ?2, tokens = tokens + ?3, seconds = seconds + ?4"""
        self._db.execute(sql, chain_id, usage.hop_count, usage.token_count, usage.elapsed_seconds)
