"""The errors that a user can act on."""

import errno
import re
import traceback
from collections.abc import Collection, Iterator
from contextlib import contextmanager

FAMILY_GUIDE = "halovae's docs/adding-a-family.md"

# The extra of pyproject.toml that brings each optional package.
EXTRAS = {
    "onnx": "export",
    "onnx_ir": "export",
    "sympy": "export",
    "filelock": "export",
    "einops": "export",
    "gguf": "export",
    "huggingface_hub": "hub",
    "polygraphy": "build",
    "av": "media",
    "PIL": "media",
    "pi_heif": "media",
    "cv2": "datasets",
    "ray": "ray",
    "diffusers": "diffusers",
    "fastapi": "serve",
    "starlette": "serve",
    "pydantic": "serve",
    "uvicorn": "serve",
    "prometheus_client": "serve",
}


class HalovaeError(Exception):
    """The base of every error that a user can act on."""


class InputError(HalovaeError):
    """A tensor, an argument, or a media or latent file cannot be used."""


class CheckpointError(HalovaeError):
    """A checkpoint is missing, damaged, or not a supported VAE."""


class BundleError(HalovaeError):
    """A bundle is missing, damaged, or lacks what was asked of it."""


class BackendError(HalovaeError):
    """A backend cannot build or run here."""


class OutputError(HalovaeError):
    """A file or folder cannot be written."""


class MemoryLimitError(HalovaeError):
    """The work does not fit in the memory that it was given."""


class AllocationError(MemoryLimitError):
    """The device has run out of memory, though the plan fitted. A smaller plan may still work."""


class NonFiniteError(HalovaeError):
    """The result holds NaN or infinity."""


class RankError(HalovaeError):
    """Another rank failed, disagreed or did not answer."""


class RankInputError(RankError, InputError):
    """Another rank has refused the input."""


class RankMemoryError(RankError, MemoryLimitError):
    """Another rank lacks the memory."""


class RankLostError(RankError):
    """Another rank has died or stays silent. Unlike any other error, this leaves the ranks unusable."""


def check_choice(what: str, given: object, allowed: Collection[str]) -> None:
    if not isinstance(given, str) or given not in allowed:
        raise InputError(f"unknown {what} {given!r}; choose from {', '.join(allowed)}")


def brief(error: BaseException) -> str:
    """Returns another library's error, short enough to quote in one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:160] if lines else type(error).__name__


@contextmanager
def optional_dependencies() -> Iterator[None]:
    """Turns the absence of an optional package into an error that says how to get it."""
    try:
        yield
    except ModuleNotFoundError as error:
        package = str(error.name).partition(".")[0]
        if package not in EXTRAS:
            raise
        raise HalovaeError(
            f"this needs the package {package}; install halovae with its [{EXTRAS[package]}] extra"
        ) from error


_MEMORY_WORDINGS = re.compile("can't allocate memory|cannot allocate memory|out of memory|std::bad_alloc|_alloc_failed")
_OUT_OF_MEMORY = "the host or the device ran out of memory; free some, or use a smaller input"


def is_out_of_memory(error: Exception) -> bool:
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    if isinstance(error, RuntimeError):  # torch's, of which only some have a class of their own
        return type(error).__name__ == "OutOfMemoryError" or bool(_MEMORY_WORDINGS.search(str(error).lower()))
    return isinstance(error, MemoryError)


@contextmanager
def reporting_memory(message: str = _OUT_OF_MEMORY) -> Iterator[None]:
    """Raises MemoryLimitError if the block, or the function that this decorates, runs out of memory."""
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        traceback.clear_frames(error.__traceback__)  # their tensors would live for as long as the error does
        raise MemoryLimitError(message) from error
