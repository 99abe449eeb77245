"""What the builder and the backend share in their use of TensorRT.

`trt` is the module `tensorrt` or `tensorrt_rtx`. The two have the same API, and either may be absent.
"""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import Any, ClassVar, NamedTuple

import torch

from halovae.bundle.manifest import TensorSpec

log = logging.getLogger("halovae")

# A stage may take a tensor only to read its shape. TensorRT warns of that, and the engine is as it should be.
_SHAPE_ONLY_INPUT = "is unused or used only at compile-time"


def tensor_format(trt: Any, spec: TensorSpec) -> Any:
    """Returns the layout in which an engine reads or writes this tensor."""
    return trt.TensorFormat.HWC8 if spec.channels_last else trt.TensorFormat.LINEAR


class Gpu(NamedTuple):
    model: str
    capability: tuple[int, int]
    memory: int

    @property
    def architecture(self) -> str:
        major, minor = self.capability
        return f"sm{major}{minor}"

    @property
    def is_ampere_or_later(self) -> bool:
        """Whether it has bfloat16, and runs portable engines."""
        return self.capability >= (8, 0)

    def __str__(self) -> str:
        return f"{self.model} ({self.architecture})"


def gpu_of(device: torch.device) -> Gpu:
    properties = torch.cuda.get_device_properties(device)
    return Gpu(properties.name, (properties.major, properties.minor), properties.total_memory)


@dataclass
class BuildLog:
    messages: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)


class _Listeners(threading.local):
    """Who gets the logger's messages."""

    call_errors: list[str] | None = None  # of the call of the runtime that this thread is in
    build: ClassVar[BuildLog | None] = None  # for all threads, since the builder starts some of its own
    build_lock: ClassVar = threading.Lock()


_listeners = _Listeners()


def call_with_errors(method: Callable[..., Any], *args: Any) -> tuple[Any, list[str]]:
    """Returns what a method of TensorRT's runtime returns, and the errors that it logs on this thread."""
    errors: list[str] = []
    _listeners.call_errors = errors
    try:
        return method(*args), errors
    finally:
        _listeners.call_errors = None


@contextmanager
def build_log() -> Iterator[BuildLog]:
    """Collects all that is logged outside the runtime's calls. Builds on several threads take turns."""
    with _Listeners.build_lock:
        _Listeners.build = BuildLog()
        try:
            yield _Listeners.build
        finally:
            _Listeners.build = None


@cache
def logger_for(trt: Any) -> Any:
    """Returns the logger of all builders and runtimes. TensorRT keeps the first that it gets, and ignores any other."""

    class Logger(trt.ILogger):
        def log(self, severity: Any, message: str) -> None:
            errors, build = _listeners.call_errors, _Listeners.build
            if errors is None and build is not None:
                build.messages.append(message)
                errors = build.errors
            if int(severity) <= int(trt.ILogger.Severity.ERROR):  # a lower number is more severe
                if errors is None:
                    log.error("TensorRT: %s", message)
                else:
                    errors.append(" ".join(message.split()))
            elif severity == trt.ILogger.Severity.WARNING:
                level = logging.DEBUG if _SHAPE_ONLY_INPUT in message else logging.WARNING
                log.log(level, "TensorRT: %s", message)

    return Logger()
