"""TOML files, and their tables as dataclasses."""

import dataclasses
import json
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from pyrobnn.errors import SettingError
from pyrobnn.settings import check, check_keys, field_hints

T = TypeVar("T")


def read_toml(path: Path) -> dict[str, Any]:
    """Read a TOML file, also one that Windows saved with a byte-order mark or as UTF-16."""
    try:
        content = path.read_bytes()
        return tomllib.loads(content.decode(json.detect_encoding(content)))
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
    for field in fields:
        if field.name in table:
            check(f"{field.name!r} in {where}", table[field.name], field_hints(kind)[field.name])  # type: ignore[arg-type]
        required = field.default is field.default_factory is dataclasses.MISSING
        if required and field.name not in table:
            raise SettingError(f"{where} needs the key {field.name!r}.")
    try:
        return kind(**table)
    except SettingError as error:
        raise SettingError(f"In {where}: {error}") from None
