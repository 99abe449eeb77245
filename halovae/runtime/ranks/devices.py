"""Which device to run on."""

import torch
import torch.distributed as dist

from halovae.errors import InputError
from halovae.runtime.ranks.link import transport


def resolve_device(device: str | torch.device | None, group: dist.ProcessGroup | None) -> torch.device:
    """By default the current GPU, if there is one and the group can reach it. A device that is named must exist."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() and (group is None or transport(group, "cuda")) else "cpu"
    try:
        resolved = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise InputError(f"unknown device {device!r}; name one like cpu, cuda or cuda:1") from error
    if resolved.type == "cpu":
        return torch.device("cpu")
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    count = torch.accelerator.device_count() if accelerator and accelerator.type == resolved.type else 0
    if (resolved.index or 0) >= count:
        raise InputError(f"there is no device {resolved}: torch {torch.__version__} sees {count} of that kind")
    return (
        resolved
        if resolved.index is not None
        else torch.device(resolved.type, torch.accelerator.current_device_index())
    )
