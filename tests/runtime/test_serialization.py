from dataclasses import dataclass
from typing import Annotated, TypedDict

import pytest

from runtime.serialization import StoredAs, deserialize_record, get_stored_keys, serialize_record


@dataclass(frozen=True)
class Route:
    channel: Annotated[str, StoredAs("door")]
    hops: Annotated[tuple[Hop, ...], StoredAs("steps")] = ()  # A forward reference, which is evaluated lazily.
    fallback: Hop | None = None


@dataclass(frozen=True)
class Hop:
    chat_id: Annotated[int, StoredAs("chat")]


def test_nested_records_use_stored_keys():
    route = Route("terminal", (Hop(1), Hop(2)), Hop(3))
    mapping = {"door": "terminal", "steps": [{"chat": 1}, {"chat": 2}], "fallback": {"chat": 3}}
    assert serialize_record(route) == mapping
    assert deserialize_record(Route, mapping) == route


def test_missing_keys_take_field_defaults():
    assert deserialize_record(Route, {"door": "terminal", "fallback": None}) == Route("terminal")


def test_field_name_is_rejected_when_stored_key_differs():
    with pytest.raises(TypeError, match="Route has no field with the stored key 'channel'"):
        deserialize_record(Route, {"channel": "terminal"})


def test_duplicate_stored_keys_are_rejected():
    @dataclass
    class Ambiguous:
        chat: int
        chat_id: Annotated[int, StoredAs("chat")]

    with pytest.raises(TypeError, match="duplicate stored keys"):
        serialize_record(Ambiguous(1, 2))


def test_typed_dict_fields_have_stored_keys():
    class RouteUpdate(TypedDict, total=False):
        channel: Annotated[str, StoredAs("door")]
        is_active: bool

    assert get_stored_keys(RouteUpdate) == {"channel": "door", "is_active": "is_active"}
