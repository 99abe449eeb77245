"""The families that a checkpoint may belong to: halovae's own, those of installed packages, and registered ones."""

import importlib
import logging
import pkgutil
import re
from functools import cache
from importlib.metadata import entry_points
from typing import TypeVar

from halovae._util.arguments import wrong_argument
from halovae.errors import InputError, brief
from halovae.models.nn.autoencoder import Autoencoder

log = logging.getLogger("halovae")

ENTRY_POINT_GROUP = "halovae.families"

Family = TypeVar("Family", bound=type[Autoencoder])

_OWN_PACKAGE = "halovae.models.families"
_NAME = re.compile(r"\w[\w.-]*")  # it becomes part of a folder's name
_registered: dict[str, type[Autoencoder]] = {}


def register(family: Family) -> Family:
    """Makes a subclass of `halovae.nn.Autoencoder` known to all that reads checkpoints. It can decorate the class."""
    if not isinstance(family, type) or not issubclass(family, Autoencoder):
        raise wrong_argument("family", "a subclass of halovae.nn.Autoencoder", family)
    name = getattr(family, "family", None)
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise InputError(
            f"{_path_of(family)} must set `family` to a name of letters, digits, dots and dashes, found {name!r}"
        )
    for method in ("recognises", "adapt"):
        if getattr(family, method).__func__ is getattr(Autoencoder, method).__func__:
            raise InputError(f"{_path_of(family)} must define the class method `{method}`")
    rival = _own_and_registered().get(name)
    if rival is not None and _path_of(rival) != _path_of(family):  # a notebook may define one class again and again
        raise InputError(f"{_path_of(family)} cannot take the name {name!r}, which {_path_of(rival)} has")
    _registered[name] = family
    return family


def families() -> dict[str, type[Autoencoder]]:
    """Returns the class of each family by its name, in alphabetical order."""
    _register_installed()
    return dict(sorted(_own_and_registered().items()))


@cache
def built_in_families() -> tuple[type[Autoencoder], ...]:
    """Returns each direct subclass of Autoencoder in halovae's own folder of families, in alphabetical order."""
    package = importlib.import_module(_OWN_PACKAGE)
    for module in pkgutil.iter_modules(package.__path__, prefix=f"{_OWN_PACKAGE}."):
        importlib.import_module(module.name)
    kinds = [kind for kind in Autoencoder.__subclasses__() if kind.__module__.startswith(f"{_OWN_PACKAGE}.")]
    return tuple(sorted(kinds, key=lambda kind: kind.family))


def _own_and_registered() -> dict[str, type[Autoencoder]]:
    return {kind.family: kind for kind in built_in_families()} | _registered


@cache
def _register_installed() -> None:
    """Registers the families of installed packages. A broken one gets a warning, and stops no other."""
    for entry in entry_points(group=ENTRY_POINT_GROUP):
        try:
            register(entry.load())
        except Exception as error:  # it is anybody's code
            log.warning("the installed family %s (%s) cannot be used: %s", entry.name, entry.value, brief(error))


def _path_of(family: type) -> str:
    return f"{family.__module__}.{family.__qualname__}"
