"""Finds the GPU that an NCCL group is bound to. Such a group refuses tensors on any other."""

import re

import torch
import torch.distributed as dist

_REFUSAL = re.compile(r"(?:is bound to device|Expected tensor on) (cuda:\d+)")


def stated_gpu(group: dist.ProcessGroup) -> torch.device | None:
    """Returns the GPU that `init_process_group` was given as `device_id`, if any."""
    device = group.bound_device_id
    return device if device is not None and device.type == "cuda" else None


def gpu_named_by(error: RuntimeError) -> torch.device | None:
    """Returns the group's GPU, if this error is its refusal of a tensor on another.

    From torch 2.15, a group with no `device_id` chooses a GPU by itself, and its refusal is what says which. Before
    that it takes the GPU of its first tensor. So a guess from the rank would turn away programs that work.
    """
    match = _REFUSAL.search(str(error))
    return None if match is None else torch.device(match[1])
