"""Joins the job that torchrun has started."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist

from halovae.errors import InputError
from halovae.runtime.ranks.processes import group_timeout, resolve_device


def in_job() -> bool:
    return all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR"))


@contextmanager
def joined(
    device: str | None, gpus: int | None, timeout: float
) -> Iterator[tuple[dist.ProcessGroup | None, str | None]]:
    """Yields the job's group and this rank's device. Outside a job, the group is None."""
    if not in_job():
        yield None, device
        return
    if gpus is not None and gpus != int(os.environ["WORLD_SIZE"]):
        raise InputError(f"--gpus {gpus} contradicts this job's {os.environ['WORLD_SIZE']} ranks; leave it out")
    own_device = resolve_device(device)
    if own_device.type == "cuda" and ":" not in (device or ""):
        own_device = resolve_device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}")

    if own_device.type == "cuda":
        torch.cuda.set_device(own_device)
        dist.init_process_group("nccl", timeout=group_timeout(timeout), device_id=own_device)
    else:
        dist.init_process_group("gloo", timeout=group_timeout(timeout))
    yield dist.group.WORLD, str(own_device)
    dist.destroy_process_group()  # not after an error, when it could wait for a rank that is gone
