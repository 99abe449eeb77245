"""What the stacks call in each of their processes. Until the user opts in, it imports nothing more and does nothing."""

import importlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata

from halovae.errors import HalovaeError, InputError, brief, optional_dependencies

SWITCH = "HALOVAE_ACCELERATE"
WAY_OUT = f"to keep the stack's own VAE, unset {SWITCH}"


class InterfaceError(HalovaeError):
    """The installed version of a stack is not as its plug-in expects."""

    def __init__(self, package: str, difference: str) -> None:
        super().__init__(
            f"halovae's plug-in does not fit {package} {_version_of(package)}: {difference}. Install a version that "
            f"halovae's docs/stacks.md lists; or, {WAY_OUT}"
        )

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return HalovaeError, self.args  # a stack may send a worker's error to another process


def _version_of(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "of an unknown version"


@contextmanager
def expecting_interface(package: str, what: str) -> Iterator[None]:
    """Raises InterfaceError if the block finds that a name, an argument or a member of the stack is not there."""
    try:
        yield
    except (ImportError, AttributeError, TypeError, KeyError) as error:
        raise InterfaceError(package, f"{what} has failed with {type(error).__name__}: {brief(error)}") from error


def for_sglang() -> None:
    try:
        _install("sglang", module="sglang")
    except HalovaeError as error:
        raise SystemExit(str(error)) from error  # SGLang logs any other exception, and goes on with its own VAE


def for_vllm_omni() -> None:
    _install("vllm-omni", module="vllm_omni")


def _install(package: str, module: str) -> None:
    switch = os.environ.get(SWITCH) or "0"
    if switch not in ("0", "1"):
        raise InputError(f"{SWITCH} must be 1 or 0, found {switch!r}")
    if switch == "1":
        with expecting_interface(package, "hooking its loader"), optional_dependencies():
            importlib.import_module(f"{__package__}.{module}").install()
