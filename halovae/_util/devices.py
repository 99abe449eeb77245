"""Makes a device torch's current one."""

import torch

_NO_GPU = -1  # with this, torch.cuda.device changes nothing


def as_current_gpu(device: torch.device) -> torch.cuda.device:
    """Returns a context manager within which `device` is the current GPU. For any other device it does nothing."""
    return torch.cuda.device(device if device.type == "cuda" else _NO_GPU)
