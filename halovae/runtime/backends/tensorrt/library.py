"""What the builder and the backend share in their use of TensorRT.

`trt` is the module `tensorrt` or `tensorrt_rtx`. The two have the same API, and either may be absent.
"""

import logging
from functools import cache
from typing import Any, NamedTuple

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


@cache
def logger_for(trt: Any) -> Any:
    """Returns the logger of all builders and runtimes. TensorRT keeps the first that it gets, and ignores any other.

    The logger collects errors in its list `errors`, for the caller to quote when a call fails. While its `transcript`
    is a list, that gets every message.
    """

    class Logger(trt.ILogger):
        errors: list[str] = []
        transcript: list[str] | None = None

        def log(self, severity: Any, message: str) -> None:
            if self.transcript is not None:
                self.transcript.append(message)
            if int(severity) <= int(trt.ILogger.Severity.ERROR):  # a lower number is more severe
                self.errors.append(" ".join(message.split()))
            elif severity == trt.ILogger.Severity.WARNING:
                level = logging.DEBUG if _SHAPE_ONLY_INPUT in message else logging.WARNING
                log.log(level, "TensorRT: %s", message)

    return Logger()
