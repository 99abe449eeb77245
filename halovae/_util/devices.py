"""Makes a device torch's current one, and finds its free memory."""

import psutil
import torch

_NO_GPU = -1  # with this, torch.cuda.device changes nothing


def as_current_gpu(device: torch.device) -> torch.cuda.device:
    """Returns a context manager within which `device` is the current GPU. For any other device it does nothing."""
    return torch.cuda.device(device if device.type == "cuda" else _NO_GPU)


def available_bytes(device: torch.device) -> int:
    """Returns what this process could still allocate."""
    if device.type != "cuda":
        return int(psutil.virtual_memory().available)
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    free, _ = torch.cuda.mem_get_info(device)
    return free + cached
