"""Chooses the device that a rank runs on."""

import torch
import torch.distributed as dist

from halovae.errors import InputError
from halovae.runtime.ranks.link import transport


def resolve_device(device: str | torch.device | None, group: dist.ProcessGroup | None = None) -> torch.device:
    """The default is the current GPU, if there is one and the group can reach it. A device that is named must exist."""
    if device is None:
        use_gpu = torch.cuda.is_available() and (group is None or transport(group, "cuda") is not None)
        device = "cuda" if use_gpu else "cpu"
    try:
        resolved = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise InputError(f"unknown device {device!r}; name one like cpu, cuda or cuda:1") from error
    if resolved.type == "cpu":
        return torch.device("cpu")

    count = _device_count(resolved.type)
    if (resolved.index or 0) >= count:
        raise InputError(f"there is no device {resolved}: torch {torch.__version__} sees {count} of that kind")
    if resolved.index is None:
        return torch.device(resolved.type, torch.accelerator.current_device_index())
    return resolved


def _device_count(device_type: str) -> int:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or accelerator.type != device_type:
        return 0
    return torch.accelerator.device_count()
