"""Checks the arguments of the public functions, so that a wrong type is an InputError that names the argument."""

import numbers
import operator
import os
import reprlib
from collections.abc import Iterable
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Literal, TypeAlias, TypeVar, get_args, get_origin

import msgspec
from msgspec import Meta, Struct

from halovae.errors import InputError, check_choice

Count: TypeAlias = Annotated[int, Meta(ge=1)]
FrameSize: TypeAlias = tuple[Count, Count]  # height and width
OptionsT = TypeVar("OptionsT", bound=Struct)


def checked(kind: type[OptionsT], **arguments: object) -> OptionsT:
    """Returns a function's arguments as a struct, whose fields say what each may be."""
    types = {field.name: field.type for field in msgspec.structs.fields(kind)}
    return kind(**{name: converted(name, value, types[name]) for name, value in arguments.items()})


def converted(name: str, value: object, kind: Any) -> Any:
    """Returns one argument as `kind`, which is any type that msgspec knows. NumPy's values count as Python's."""
    if get_origin(kind) is Literal:
        check_choice(name, value, get_args(kind))
    try:
        return msgspec.convert(msgspec.to_builtins(value, enc_hook=operator.methodcaller("tolist")), kind)
    except msgspec.ValidationError as error:
        raise InputError(f"`{name}` cannot be {reprlib.repr(value)}. {error}") from error
    except AttributeError as error:
        raise InputError(f"`{name}` cannot be a {type(value).__name__}") from error


def wrong_argument(name: str, expected: str, found: object) -> InputError:
    return InputError(f"`{name}` must be {expected}, found {type(found).__name__} {reprlib.repr(found)}")


def check_type(name: str, value: object, kind: type | UnionType, expected: str) -> None:
    if not isinstance(value, kind):
        raise wrong_argument(name, expected, value)


def check_flags(**flags: object) -> None:
    """Refuses text and containers, since "no" would count as true."""
    for name, value in flags.items():
        if isinstance(value, str | bytes | list | tuple | dict | set):
            raise wrong_argument(name, "True or False", value)


def check_function(name: str, value: object) -> None:
    if not callable(value):
        raise wrong_argument(name, "a function", value)


def as_path(name: str, value: Any) -> Path:
    if not isinstance(value, str | os.PathLike) or "\0" in os.fsdecode(value):
        raise wrong_argument(name, "a path", value)
    return Path(os.path.expanduser(os.fsdecode(value)))  # noqa: PTH111, as Path's raises for an unknown ~name


def as_count(name: str, value: Any) -> int:
    if not isinstance(value, numbers.Integral) or value < 1:
        raise wrong_argument(name, "a whole number of at least 1", value)
    return int(value)


def as_size(name: str, value: Any) -> tuple[int, int]:
    expected = "(height, width), in whole numbers of at least 1"
    try:
        height, width = (operator.index(side) for side in value)
    except (TypeError, ValueError) as error:
        raise wrong_argument(name, expected, value) from error
    if min(height, width) < 1:
        raise wrong_argument(name, expected, value)
    return height, width


def as_choices(name: str, what: str, value: Any, allowed: tuple[str, ...]) -> list[Any]:
    """Returns one of the `allowed` names, or several, as a list. `what` is the word for one of them."""
    check_type(name, value, Iterable, f"one or more of {', '.join(allowed)}")
    chosen = [value] if isinstance(value, str) else list(value)
    for choice in chosen:
        check_choice(what, choice, allowed)
    return chosen
