"""Starts ranks through torch's launcher, and joins the job that a launcher has started."""

import ctypes
import logging
import os
import signal
import sys
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
import torch.distributed as dist

from halovae._util.signals import _terminating_signals as ending_signals
from halovae.errors import InputError, RankError
from halovae.runtime.ranks.devices import resolve_device
from halovae.runtime.ranks.wire import group_timeout

_LAUNCHER_PID = "HALOVAE_LAUNCHER"  # an environment variable
_PR_SET_PDEATHSIG = 1


def in_job() -> bool:
    return all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR"))


def launch(argv: Sequence[str], ranks: int) -> int:
    """Runs `halovae *argv` on `ranks` local ranks. Returns the exit code of the first that fails, or 0."""
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.launcher.api import LaunchConfig, elastic_launch

    _silence_torchs_launcher()
    with _restoring_environment_and_signals(), tempfile.TemporaryDirectory(prefix="halovae-") as logs:
        os.environ.setdefault("OMP_NUM_THREADS", str(max(torch.get_num_threads() // ranks, 1)))
        os.environ[_LAUNCHER_PID] = str(os.getpid())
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
            signals_to_handle=",".join(number.name for number in (signal.SIGINT, *ending_signals())),
        )
        try:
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
    return 0


def check_enough_gpus(ranks: int, device: str | None) -> None:
    if device is not None and resolve_device(device).type != "cuda":
        return
    if _names_an_index(device):
        raise InputError(f"{ranks} ranks cannot share {device}; choose GPUs with CUDA_VISIBLE_DEVICES")
    gpus = torch.cuda.device_count()
    if gpus < ranks:
        raise InputError(f"--gpus {ranks} needs as many GPUs, found {gpus}; for ranks on the CPU, add --device cpu")


def _names_an_index(device: str | None) -> bool:
    return device is not None and ":" in device


def _silence_torchs_launcher() -> None:
    """A rank prints its own error, so the launcher's account of it would only be noise."""
    names = [name for name in logging.root.manager.loggerDict if name.startswith("torch.distributed.")]
    for name in ("torch.distributed", *names):
        logging.getLogger(name).setLevel(logging.CRITICAL)


@contextmanager
def _restoring_environment_and_signals() -> Iterator[None]:
    environment = dict(os.environ)
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, *ending_signals())}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        os.environ.clear()
        os.environ.update(environment)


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
    if _LAUNCHER_PID in os.environ and sys.platform == "linux":
        _end_with_the_launcher()
    own_device = resolve_device(device)
    if own_device.type == "cuda" and not _names_an_index(device):
        own_device = resolve_device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}")

    if own_device.type == "cuda":
        torch.cuda.set_device(own_device)
        dist.init_process_group("nccl", timeout=group_timeout(timeout), device_id=own_device)
    else:
        dist.init_process_group("gloo", timeout=group_timeout(timeout))
    yield dist.group.WORLD, str(own_device)
    dist.destroy_process_group()  # not after an error, when it could wait for a rank that is gone


def _end_with_the_launcher() -> None:
    """Asks Linux to send SIGTERM when the launcher dies, even if it is killed outright."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
    died_already = os.getppid() != int(os.environ[_LAUNCHER_PID])
    if died_already:
        raise KeyboardInterrupt
