"""Starting ranks through torch's launcher, and joining the job that a launcher started."""

import ctypes
import logging
import os
import signal
import sys
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

from halovae.errors import InputError, RankError
from halovae.runtime.ranks.devices import resolve_device

_LAUNCHER = "HALOVAE_LAUNCHER"
_PR_SET_PDEATHSIG = 1


def in_job() -> bool:
    return all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR"))


def launch(argv: Sequence[str], ranks: int, device: str | None) -> int:
    """Run `halovae *argv` on `ranks` local ranks. Returns the exit code of the first that fails."""
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.launcher.api import LaunchConfig, elastic_launch

    gpus = torch.cuda.device_count()
    if device is None or resolve_device(device, None).type == "cuda":
        if device is not None and ":" in device:
            raise InputError(f"{ranks} ranks cannot share {device}; choose GPUs with CUDA_VISIBLE_DEVICES")
        if gpus < ranks:
            raise InputError(f"--gpus {ranks} needs as many GPUs, found {gpus}; for ranks on the CPU, add --device cpu")
    logging.getLogger("torch.distributed").setLevel(logging.CRITICAL)  # a rank's error is told by that rank
    for name in [name for name in logging.root.manager.loggerDict if name.startswith("torch.distributed.")]:
        logging.getLogger(name).setLevel(logging.CRITICAL)
    before = dict(os.environ)
    os.environ.setdefault("OMP_NUM_THREADS", str(max(torch.get_num_threads() // ranks, 1)))
    os.environ[_LAUNCHER] = str(os.getpid())
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        with tempfile.TemporaryDirectory(prefix="halovae-") as logs:
            config = LaunchConfig(
                min_nodes=1,
                max_nodes=1,
                nproc_per_node=ranks,
                logs_specs=DefaultLogsSpecs(logs),
                run_id=uuid.uuid4().hex,
                rdzv_backend="c10d",
                rdzv_endpoint="127.0.0.1:0",
                local_addr="127.0.0.1",
                max_restarts=0,
                monitor_interval=0.1,
            )
            elastic_launch(config, sys.executable)("-m", "halovae", *argv)
    except SignalException as error:
        raise KeyboardInterrupt from error
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        if failure.exitcode < 0:
            raise RankError(
                f"rank {rank} was killed by {failure.signal_name()}; if by the system, it lacked memory"
            ) from error
        return int(failure.exitcode)
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        os.environ.clear()
        os.environ.update(before)
    return 0


@contextmanager
def joined(
    device: str | None, gpus: int | None, timeout: float
) -> Iterator[tuple[dist.ProcessGroup | None, str | None]]:
    """The job's group and this rank's device; outside a job, no group."""
    if not in_job():
        yield None, device
        return
    if gpus not in (None, int(os.environ["WORLD_SIZE"])):
        raise InputError(f"--gpus {gpus} contradicts this job's {os.environ['WORLD_SIZE']} ranks; leave it out")
    if _LAUNCHER in os.environ and sys.platform == "linux":  # end with the launcher, even if it is killed outright
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
        if os.getppid() != int(os.environ[_LAUNCHER]):
            raise KeyboardInterrupt
    own = resolve_device(device, None)
    if own.type == "cuda" and ":" not in (device or ""):
        own = resolve_device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}", None)
    patience = timedelta(seconds=max(timeout, 60))  # ranks start at their own pace
    if own.type == "cuda":
        torch.cuda.set_device(own)
        dist.init_process_group("nccl", timeout=patience, device_id=own)
    else:
        dist.init_process_group("gloo", timeout=patience)
    yield dist.group.WORLD, str(own)
    dist.destroy_process_group()  # not after an error, when it could wait for a rank that is gone
