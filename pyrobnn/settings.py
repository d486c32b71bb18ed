"""Checks on settings, and their plain-dict form, which TOML files and saved posteriors share.

An object is declared as `{"type": "SGHMC", "num_chains": 2}`: a class name and its arguments.
"""

import dataclasses
import difflib
import functools
import inspect
import types
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Annotated, Any, Literal, TypeVar

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError

from pyrobnn.errors import SettingError

T = TypeVar("T")

_Finite = functools.partial(Field, allow_inf_nan=False)
Whole = Annotated[int, Field(ge=0, description="a whole number of at least 0")]
Count = Annotated[int, Field(ge=1, description="a whole number of at least 1")]
Several = Annotated[int, Field(ge=2, description="a whole number of at least 2")]
Positive = Annotated[float, _Finite(gt=0, description="a positive number")]
NonNegative = Annotated[float, _Finite(ge=0, description="zero or a positive number")]
Share = Annotated[float, Field(gt=0, lt=1, description="between 0 and 1")]

_STRICT = ConfigDict(strict=True, arbitrary_types_allowed=True)
_WORDS = {str: "text", bool: "true or false", int: "a whole number", float: "a number"}


class Settings:
    """A dataclass whose fields pydantic checks against their annotations. None is converted."""

    def __post_init__(self) -> None:
        for name, hint in field_hints(type(self)).items():  # type: ignore[arg-type]
            check(f"{type(self).__name__}({name}=...)", getattr(self, name), hint)


def check(label: str, value: Any, hint: Any) -> None:
    """Raise unless `value` has the type `hint`, such as `Count` or `Literal["a", "b"] | None`."""
    if isinstance(hint, type) and hint not in _WORDS and isinstance(value, hint):
        return
    try:
        _adapter(hint).validate_python((_plain(value),))
    except ValidationError:
        parts = [part for part in _alternatives(hint) if part is not type(None)]
        if typing.get_origin(parts[0]) is Sequence and isinstance(value, list | tuple):
            for item in value:
                check(f"Each entry of {label}", item, typing.get_args(parts[0])[0])
        words = [part for part in parts if typing.get_origin(part) is Literal]
        if words == parts or (words and isinstance(value, str)):
            known = [str(choice) for part in words for choice in typing.get_args(part)]
            raise SettingError(f"{label} cannot be {value!r}. {suggest(value, known)}") from None
        raise SettingError(f"{label} must be {_spell(hint)}, not {value!r}.") from None


def _plain(value: Any) -> Any:
    """Turn NumPy's and torch's scalars into Python's, also within a list."""
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    return value.tolist() if getattr(value, "shape", None) in ((), (1,)) else value


@functools.cache
def field_hints(kind: type) -> dict[str, Any]:
    """Return the annotations of a dataclass's fields."""
    hints = typing.get_type_hints(kind, include_extras=True)
    return {field.name: hints[field.name] for field in dataclasses.fields(kind)}


@functools.cache
def _adapter(hint: Any) -> TypeAdapter:
    return TypeAdapter(tuple[hint], config=_STRICT)  # a bare dataclass would take no config


def _alternatives(hint: Any) -> tuple[Any, ...]:
    is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    return typing.get_args(hint) if is_union else (hint,)


def _spell(hint: Any) -> str:
    origin, parts = typing.get_origin(hint) or hint, typing.get_args(hint)
    if len(either := _alternatives(hint)) > 1:
        return " or ".join(_spell(part) for part in either if part is not type(None))
    if origin is Annotated:
        return getattr(parts[1], "description", None) or _spell(parts[0])
    if origin is Literal:
        return " or ".join(map(repr, parts))
    if origin is Sequence:
        return f"a list in which each entry is {_spell(parts[0])}"
    if origin in (Mapping, dict):
        return "a table"
    return _WORDS.get(origin) or f"like {origin.__name__}(...)"


def suggest(name: object, known: Iterable[str]) -> str:
    """Return a sentence with the known names nearest to `name`, or else the first dozen."""
    names = {option.lower(): option for option in known}
    close = difflib.get_close_matches(str(name).lower(), names, n=3, cutoff=0.6)
    if close:
        return f"Did you mean {' or '.join(repr(names[match]) for match in close)}?"
    listed = ", ".join(repr(option) for option in list(names.values())[:12])
    return f"Known: {listed or 'none'}{', ...' if len(names) > 12 else ''}."


def check_choice(label: str, value: object, choices: Iterable[str]) -> None:
    """Raise unless `value` is one of `choices`."""
    choices = list(choices)
    if value not in choices:
        raise SettingError(f"{label} cannot be {value!r}. {suggest(value, choices)}")


def check_keys(keys: Iterable[str], known: Iterable[str], where: str) -> None:
    """Raise on the first key that is not `known`, suggesting the nearest."""
    known = list(known)
    for key in keys:
        if key not in known:
            raise SettingError(f"Unknown key {key!r} in {where}. {suggest(key, known)}")


def declare(value: Any) -> Any:
    """Turn a dataclass, and whatever it holds, into JSON-ready values; `build` reverses it."""
    if hasattr(value, "declaration"):
        return value.declaration()
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {f.name: declare(getattr(value, f.name)) for f in dataclasses.fields(value)}
        return {"type": type(value).__name__, **fields}
    if isinstance(value, Mapping):
        return {str(key): declare(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [declare(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


def build(declared: Any, classes: Mapping[str, Callable[..., T]], where: str) -> T:
    """Construct the object that a `{"type": ..., **arguments}` table declares.

    Only `classes` can be named, so a file never causes an import. An argument that is itself
    such a table is built from the same classes. `where` names the place for error messages.
    """
    if not isinstance(declared, Mapping) or "type" not in declared:
        raise SettingError(f"{where} needs a 'type' key: one of {', '.join(classes)}.")
    check_choice(f"'type' in {where}", declared["type"], classes)
    constructor = classes[declared["type"]]
    arguments = {key: value for key, value in declared.items() if key != "type"}
    parameters = inspect.signature(constructor).parameters
    check_keys(arguments, parameters, f"{where} ({declared['type']})")
    for name, parameter in parameters.items():
        if parameter.default is parameter.empty and name not in arguments:
            raise SettingError(f"{where} ({declared['type']}) needs the key {name!r}.")
    for key, value in arguments.items():
        if isinstance(value, Mapping) and "type" in value:
            arguments[key] = build(value, classes, f"{key!r} of {where}")
    try:
        return constructor(**arguments)
    except SettingError as error:
        raise SettingError(f"In {where}: {error}") from None
