"""What the builder and the backend share in their use of TensorRT.

`trt` is the module `tensorrt` or `tensorrt_rtx`. The two have the same API, and either may be absent.
"""

import logging
from functools import cache
from typing import Any

import torch

from halovae.bundle.manifest import TensorSpec

log = logging.getLogger("halovae")


def tensor_format(trt: Any, spec: TensorSpec) -> Any:
    """Returns the layout in which an engine reads or writes this tensor."""
    return trt.TensorFormat.HWC8 if spec.channels_last else trt.TensorFormat.LINEAR


def gpu_name(device: torch.device) -> str:
    major, minor = torch.cuda.get_device_capability(device)
    return f"{torch.cuda.get_device_name(device)} (sm{major}{minor})"


@cache
def logger_for(trt: Any) -> Any:
    """Returns the logger of all builders and runtimes. TensorRT keeps the first that it gets, and ignores any other.

    The logger collects errors in its list `errors`, for the caller to quote when a call fails.
    """

    class Logger(trt.ILogger):
        errors: list[str] = []

        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.Severity.ERROR):  # a lower number is more severe
                self.errors.append(" ".join(message.split()))
            elif severity == trt.ILogger.Severity.WARNING:
                log.warning("TensorRT: %s", message)

    return Logger()
