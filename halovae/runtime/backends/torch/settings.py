"""The settings of torch under which stages run. A host may have chosen others, for its own model."""

import logging
from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext

import torch

from halovae._util.devices import has_native_allocator, lacks_bfloat16
from halovae._util.overrides import attribute_set, shared_by_threads
from halovae._util.precision import exact_products, full_precision
from halovae.bundle.manifest import Stage

log = logging.getLogger("halovae")

_WITHOUT_CUDNN = "torch's convolutions are then slow, and take memory that `memory` does not count"


class StageSettings:
    def __init__(self, dtypes: Collection[str], device: torch.device, memory: int | None) -> None:
        is_on_a_gpu = device.type == "cuda"
        self._may_round_float32 = is_on_a_gpu
        self._forbids_timing = is_on_a_gpu and not _may_time_convolutions(memory)
        if "bfloat16" in dtypes and lacks_bfloat16(device):
            log.warning("%s has no bfloat16, and %s; export with --dtype float32", device, _WITHOUT_CUDNN)
        elif is_on_a_gpu and not torch.backends.cudnn.enabled:
            log.warning("this program has set torch.backends.cudnn.enabled to False, and %s", _WITHOUT_CUDNN)

    @contextmanager
    def applied(self, stage: Stage) -> Iterator[None]:
        precision = full_precision if self._may_round_float32 and not stage.has_half_ports else exact_products
        with precision(), _untimed_convolutions() if self._forbids_timing else nullcontext():
            yield


def _may_time_convolutions(memory: int | None) -> bool:
    """Returns whether cuDNN may time its algorithms, if the host asks for that with `torch.backends.cudnn.benchmark`.

    The search takes as much workspace as the device can supply, whatever the budget. It does not go together with
    cudaMallocAsync. On ROCm, the same setting starts MIOpen's exhaustive search.
    """
    return memory is None and has_native_allocator() and torch.version.hip is None


@shared_by_threads
@contextmanager
def _untimed_convolutions() -> Iterator[None]:
    with attribute_set(torch.backends.cudnn, "benchmark", False) if torch.backends.cudnn.benchmark else nullcontext():
        yield
