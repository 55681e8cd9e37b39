"""Convert dataclasses to and from mappings whose keys are independent of the Python field names.

A field's stored key (its SQL column or JSON key) is its name, unless its annotation carries a `StoredAs` marker:

    channel: Annotated[str, StoredAs("door")]
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, is_dataclass
from functools import cache, partial
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin, get_type_hints

type Decoder = Callable[[Any], Any]


@dataclass(frozen=True)
class StoredAs:
    """`Annotated` metadata that gives the stored key of a dataclass or TypedDict field."""

    key: str


@dataclass(frozen=True)
class _RecordSchema:
    stored_keys: dict[str, str]  # by field name
    field_names: dict[str, str]  # by stored key
    decoders: dict[str, Decoder]  # by field name, only for the types that JSON does not preserve


def serialize_record(record: Any) -> dict[str, Any]:
    """Return the fields of the dataclass instance `record` by stored key, with nested dataclasses as dicts."""
    record_type: type = type(record)
    schema = _get_schema(record_type)
    return {
        key: _encode_value(getattr(record, name)) if name in schema.decoders else getattr(record, name)
        for name, key in schema.stored_keys.items()
    }


def deserialize_record[Record](record_type: type[Record], mapping: Mapping[str, Any]) -> Record:
    """Build a `record_type` from `mapping`, restoring nested dataclasses, tuples and integer dict keys.

    A missing key takes the field's default. Raise TypeError for an unknown key or a missing required key.
    """
    schema = _get_schema(record_type)  # type: ignore[arg-type]
    field_names = schema.field_names
    try:
        arguments = {field_names[key]: value for key, value in {**mapping}.items()}
    except KeyError as error:
        raise TypeError(f"{record_type.__name__} has no field with the stored key {error}") from None
    for name, decode in schema.decoders.items():
        if name in arguments:
            arguments[name] = decode(arguments[name])
    return record_type(**arguments)


def get_stored_keys(record_type: type) -> Mapping[str, str]:
    """Return the stored key of each field of a dataclass or TypedDict, by field name, in declaration order."""
    return _get_schema(record_type).stored_keys


@cache
def _get_schema(record_type: type) -> _RecordSchema:
    annotations = get_type_hints(record_type, include_extras=True)
    if is_dataclass(record_type):
        annotations = {field.name: annotations[field.name] for field in fields(record_type)}
    stored_keys = {name: _get_stored_key(name, annotation) for name, annotation in annotations.items()}
    field_names = {key: name for name, key in stored_keys.items()}
    if len(field_names) != len(stored_keys):
        raise TypeError(f"{record_type.__name__} has duplicate stored keys: {stored_keys}")
    decoders = {name: decoder for name, annotation in annotations.items() if (decoder := _build_decoder(annotation))}
    return _RecordSchema(stored_keys, field_names, decoders)


def _get_stored_key(field_name: str, annotation: Any) -> str:
    metadata = get_args(annotation)[1:] if get_origin(annotation) is Annotated else ()
    return next((marker.key for marker in metadata if isinstance(marker, StoredAs)), field_name)


def _build_decoder(annotation: Any) -> Decoder | None:
    """Return the function that converts a JSON value to the type `annotation`, or None if it needs no conversion."""
    origin = get_origin(annotation)
    type_arguments = get_args(annotation)
    if origin is Annotated:
        return _build_decoder(type_arguments[0])
    if isinstance(annotation, type) and is_dataclass(annotation):
        return partial(_decode_record, annotation)
    if origin in (Union, UnionType) and type_arguments[1:] == (NoneType,):
        decode = _build_decoder(type_arguments[0])
        return (lambda value: None if value is None else decode(value)) if decode else None
    if origin in (tuple, list):
        if decode_element := _build_decoder(type_arguments[0]):
            return lambda elements: origin(map(decode_element, elements))
        return tuple if origin is tuple else None
    if origin is dict:
        decode_key = int if type_arguments[0] is int else str
        if decode_value := _build_decoder(type_arguments[1]):
            return lambda mapping: {decode_key(key): decode_value(value) for key, value in mapping.items()}
        if decode_key is int:
            return lambda mapping: {int(key): value for key, value in mapping.items()}
    return None


def _decode_record(record_type: type, value: Any) -> Any:
    return value if isinstance(value, record_type) else deserialize_record(record_type, value)


def _encode_value(value: Any) -> Any:
    if is_dataclass(value):
        return serialize_record(value)
    if isinstance(value, tuple | list):
        return [_encode_value(element) for element in value]
    if isinstance(value, dict):
        return {key: _encode_value(element) for key, element in value.items()}
    return value
