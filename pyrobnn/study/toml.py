"""TOML files, and their tables as dataclasses."""

import dataclasses
import tomllib
import types
import typing
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from pyrobnn.errors import SettingError
from pyrobnn.settings import check_keys

T = TypeVar("T")

_WORDS = {str: "text", bool: "true or false", int: "a whole number", float: "a number"}


def read_toml(path: Path) -> dict[str, Any]:
    """Read a TOML file, also one that Windows saved with a byte-order mark or as UTF-16."""
    try:
        content = path.read_bytes()
        is_wide = content.startswith((b"\xff\xfe", b"\xfe\xff"))
        return tomllib.loads(content.decode("utf-16" if is_wide else "utf-8-sig"))
    except OSError as error:
        raise SettingError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeError:
        raise SettingError(f"{path} is not UTF-8 text; save it again as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise SettingError(f"{path} is not valid TOML: {error}.") from None


def construct(kind: type[T], table: Any, where: str) -> T:
    """Build the dataclass `kind` from a table whose keys and types must match its fields."""
    if not isinstance(table, Mapping):
        raise SettingError(f"{where} must be a table, not {table!r}.")
    fields = dataclasses.fields(kind)  # type: ignore[arg-type]
    check_keys(table, (field.name for field in fields), where)
    hints = typing.get_type_hints(kind)
    for field in fields:
        if field.name in table and not _fits(table[field.name], hints[field.name]):
            wanted, found = _spell(hints[field.name]), table[field.name]
            raise SettingError(f"{field.name!r} in {where} must be {wanted}, not {found!r}.")
        required = field.default is field.default_factory is dataclasses.MISSING
        if required and field.name not in table:
            raise SettingError(f"{where} needs the key {field.name!r}.")
    try:
        return kind(**table)
    except SettingError as error:
        raise SettingError(f"In {where}: {error}") from None


def _fits(value: Any, hint: Any) -> bool:
    origin, parts = typing.get_origin(hint) or hint, typing.get_args(hint)
    if origin is types.UnionType:
        return any(_fits(value, part) for part in parts)
    if origin is Sequence:
        return isinstance(value, list | tuple) and all(_fits(item, parts[0]) for item in value)
    if origin in (int, float):
        return isinstance(value, int | origin) and not isinstance(value, bool)
    return isinstance(value, origin)


def _spell(hint: Any) -> str:
    origin, parts = typing.get_origin(hint) or hint, typing.get_args(hint)
    if origin is types.UnionType:
        return " or ".join(_spell(part) for part in parts if part is not type(None))
    if origin is Sequence:
        return f"a list in which each entry is {_spell(parts[0])}"
    return _WORDS.get(origin, "a table")
