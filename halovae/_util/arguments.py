"""Checks the arguments of the public functions, so that a wrong type is an InputError that names the argument."""

import operator
import os
import reprlib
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


def check_function(name: str, value: object) -> None:
    if not callable(value):
        raise wrong_argument(name, "a function", value)


def as_path(name: str, value: Any) -> Path:
    if not isinstance(value, str | os.PathLike) or "\0" in os.fsdecode(value):
        raise wrong_argument(name, "a path", value)
    return Path(os.path.expanduser(os.fsdecode(value)))  # noqa: PTH111, as Path's raises for an unknown ~name
