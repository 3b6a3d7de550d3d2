"""Checks on the JSON that users bring: chip files, probe kits, ATK cases, dumps and sweep results."""

import json
from collections.abc import Collection
from typing import Any

from cubesim.errors import check_not_lfs_pointer, invalid

_KINDS = {dict: "an object", list: "a list", str: "text", int: "an integer", bool: "true or false"}
_REQUIRED: Any = object()
_SHOWN_CHARACTERS = 40


def parse_json(content: bytes) -> Any:
    check_not_lfs_pointer(content)
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise invalid(f"it is not JSON ({error})") from None


def typed(value: Any, kind: type, name: str) -> Any:
    """`value`, if it is of this JSON type. `object` stands for any."""
    if kind is not object and type(value) is not kind:
        raise invalid(f"{name} must be {_KINDS[kind]}, got {shown(value)}")
    return value


def field(record: Any, key: str, kind: type = object, default: Any = _REQUIRED) -> Any:
    """`record[key]`, which must be there unless it has a default."""
    if type(record) is not dict:
        raise invalid(f"expected an object with {key!r}, got {shown(record)}")
    if key in record:
        return typed(record[key], kind, repr(key))
    if default is _REQUIRED:
        raise invalid(f"{key!r} is missing")
    return default


def check_keys(record: Any, name: str, known: Collection[str]) -> None:
    for key in typed(record, dict, name):
        if key not in known:
            raise invalid(f"{name} has the unknown key {key!r}; it takes {', '.join(known)}")


def check_header(document: Any, format: str, newest: int) -> None:
    """Refuse a document of another format, or of a version that this release does not know."""
    if not isinstance(document, dict) or document.get("format") != format:
        raise invalid(f'it is not a {format} file: its "format" does not say so')
    version = document.get("version")
    if type(version) is not int or version < 1:
        raise invalid(f"its version must be a positive integer, got {version!r}")
    if version > newest:
        raise invalid(f"it has version {version}, and this cubesim reads up to {newest}; upgrade cubesim")


def shown(value: Any) -> str:
    """A value as the file spells it, short enough for a message."""
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[: _SHOWN_CHARACTERS - 3]}..."
