"""Checks on settings, and their plain-dict form, which TOML files and saved posteriors share.

An object is declared as `{"type": "SGHMC", "num_chains": 2}`: a class name and its arguments.
"""

import dataclasses
import difflib
import inspect
import math
import numbers
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from pyrobnn.errors import SettingError

T = TypeVar("T")


def suggest(name: object, known: Iterable[str]) -> str:
    """Return a sentence with the known names nearest to `name`, or else the first dozen."""
    names = {option.lower(): option for option in known}
    close = difflib.get_close_matches(str(name).lower(), names, n=3, cutoff=0.6)
    if close:
        return f"Did you mean {' or '.join(repr(names[match]) for match in close)}?"
    listed = ", ".join(repr(option) for option in list(names.values())[:12])
    return f"Known: {listed or 'none'}{', ...' if len(names) > 12 else ''}."


def check_count(label: str, value: object, minimum: int = 1) -> None:
    """Raise unless `value` is a whole number of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise SettingError(f"{label} must be a whole number of at least {minimum}, not {value!r}.")


def check_positive(label: str, value: object, zero: bool = False) -> None:
    """Raise unless `value` is a finite number above zero, or at zero if `zero` allows it."""
    if not isinstance(value, bool) and isinstance(value, numbers.Real):
        number = float(value)
        if math.isfinite(number) and (number > 0 or (zero and number == 0)):
            return
    wanted = "zero or a positive number" if zero else "a positive number"
    raise SettingError(f"{label} must be {wanted}, not {value!r}.")


def check_share(label: str, value: object) -> None:
    """Raise unless `value` is a number strictly between 0 and 1."""
    number = value.item() if getattr(value, "shape", None) in ((), (1,)) else value  # type: ignore[attr-defined]
    if not isinstance(number, numbers.Real) or not 0 < float(number) < 1:
        raise SettingError(f"{label} must lie between 0 and 1, not {value!r}.")


def check_choice(label: str, value: object, choices: Iterable[str]) -> None:
    """Raise unless `value` is one of `choices`."""
    choices = list(choices)
    if value not in choices:
        raise SettingError(f"{label} cannot be {value!r}. {suggest(value, choices)}")


def check_fields(owner: Any, check: Callable[..., None], *names: str, **arguments: Any) -> None:
    """Apply `check` to fields of a dataclass. `None` passes only where it is the default."""
    defaults = {field.name: field.default for field in dataclasses.fields(owner)}
    for name in names:
        value = getattr(owner, name)
        if value is not None or defaults[name] is not None:
            check(f"{type(owner).__name__}({name}=...)", value, **arguments)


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
