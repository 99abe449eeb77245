"""Runs the workers on a Ray cluster. Ray Data places them, hands out the batches, and repeats those of a lost one."""

import logging
import os
import pickle
import socket
import threading
import time
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from halovae._util.signals import termination_as_interrupt
from halovae.errors import BackendError, HalovaeError, InputError, RankLostError, brief, optional_dependencies
from halovae.io.datasets.jobs import Outcome, Task
from halovae.io.datasets.ledger import OWN_FOLDER
from halovae.io.datasets.worker import Setup, Worker, lanes_for

log = logging.getLogger("halovae")

_SECONDS_TO_CONNECT = 10
_SECONDS_FOR_THREADS = 5
_MOST_CORES = 8  # that one GPU's worker reserves


def convert_on_ray(
    address: str, workers: int | None, device: str | None, setup: Setup, batches: Iterator[list[Task]]
) -> Generator[list[Outcome], None, None]:
    """Joins a running cluster. By default each of its GPUs gets a worker, or with the device "cpu" each node."""
    if device not in (None, "cpu", "cuda"):
        raise InputError(f"Ray chooses each worker's GPU, so --device can only be cpu or cuda, not {device}")
    with _joined(address) as nodes, _outliving_new_threads():
        workers, cores = _workers_and_cores(nodes, workers, on_gpus=device != "cpu")
        log.info("%d workers run on Ray, with %d cores each", workers, cores)
        for row in _dataset(setup, batches, workers, cores, device or "cuda").iter_rows():
            answer = pickle.loads(row["answer"])  # from our own worker
            if isinstance(answer, HalovaeError):
                raise answer
            yield answer


@contextmanager
def _joined(address: str) -> Iterator[list[dict[str, float]]]:
    """Yields the resources of each node. With any other kind of address, Ray would start a cluster of its own."""
    host, _, port = address.rpartition(":")
    if address != "auto" and not (host and port.isdecimal() and "/" not in host):
        raise InputError("--ray takes auto or HOST:PORT, on a node of a running cluster. One machine needs no Ray")
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")  # Ray's default is on
    with optional_dependencies():
        import ray.data

    try:
        if address != "auto":  # Ray would go on trying for many minutes
            socket.create_connection((host.strip("[]"), int(port)), _SECONDS_TO_CONNECT).close()
        ray.init(address, logging_level=_level_of_rays_log())
    except (OSError, OverflowError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        raise BackendError(f"cannot join the Ray cluster at {address}: {brief(error)}") from error
    try:
        with termination_as_interrupt():  # Ray has put its own handler in the command's place
            yield [node["Resources"] for node in ray.nodes() if node["Alive"]]
    except (ray.exceptions.RayActorError, ray.exceptions.WorkerCrashedError) as error:
        raise RankLostError(f"Ray has given up on a worker ({brief(error)}); run the command again to go on") from error
    finally:
        ray.shutdown()


@contextmanager
def _outliving_new_threads() -> Iterator[None]:
    """Ray Data's threads go on briefly after an early end. One that finds Ray shut down ends the process at once."""
    older = set(threading.enumerate())
    try:
        yield
    except BaseException:
        deadline = time.monotonic() + _SECONDS_FOR_THREADS
        while set(threading.enumerate()) - older and time.monotonic() < deadline:
            time.sleep(0.05)
        raise


def _level_of_rays_log() -> int:
    return logging.INFO if log.isEnabledFor(logging.DEBUG) else logging.ERROR


def _workers_and_cores(nodes: list[dict[str, float]], stated: int | None, on_gpus: bool) -> tuple[int, int]:
    """Returns the workers, and the cores that each can reserve on any node that is to have some."""
    if on_gpus:
        shares = [node.get("CPU", 0) // node["GPU"] for node in nodes for _ in range(int(node.get("GPU", 0)))]
        most, cores = len(shares), min([*shares, _MOST_CORES])
    else:
        shares = [node["CPU"] for node in nodes if node.get("CPU", 0) >= 1]
        most, cores = int(sum(shares)), min(shares, default=0)
        while cores > 1 and sum(share // cores for share in shares) < (stated or 0):
            cores -= 1
    if most < (stated or 1):
        unit, remedy = ("GPUs", "; for workers on its CPUs, add --device cpu") if on_gpus else ("cores", "")
        raise InputError(f"the Ray cluster has {most} {unit}, and this needs {stated or 1}{remedy}")
    return stated or len(shares), int(cores)


def _dataset(setup: Setup, batches: Iterator[list[Task]], workers: int, cores: int, device: str) -> Any:
    """Returns a data set with a row for each batch. It is pickled, since Arrow takes only paths that are text."""
    import ray.data

    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = context.print_on_execution_start = False
    logging.getLogger("ray.data").setLevel(_level_of_rays_log())
    rows, lanes = [{"tasks": pickle.dumps(batch)} for batch in batches], lanes_for(cores)
    pool = ray.data.ActorPoolStrategy(
        size=min(workers, len(rows)),
        max_tasks_in_flight_per_actor=lanes,
        max_concurrent_calls_per_actor=lanes,
        enable_true_multi_threading=True,
    )
    return ray.data.from_items(rows, override_num_blocks=len(rows)).map_batches(
        _Actor,
        fn_constructor_args=(setup, device, max(cores, 1)),
        compute=pool,
        batch_size=1,
        num_cpus=cores,
        num_gpus=int(device == "cuda"),
    )


class _Actor:
    def __init__(self, setup: Setup, device: str, cores: int) -> None:
        self._folder = setup.folder
        self._worker = Worker(setup, torch.device("cuda:0" if device == "cuda" else device), cores)  # it sees one GPU

    def __call__(self, rows: dict[str, np.ndarray]) -> dict[str, list[bytes]]:
        return {"answer": [pickle.dumps(self._answer(pickle.loads(tasks))) for tasks in rows["tasks"]]}

    def _answer(self, tasks: list[Task]) -> list[Outcome] | HalovaeError:
        """Returns an error that ends the run, since Ray would wrap it in pages of its own."""
        if not (self._folder / OWN_FOLDER).is_dir():  # or the outputs would go to this node's own disk
            return InputError(f"a node of the cluster does not see {self._folder}; name a folder on shared storage")
        try:
            return self._worker.convert(tasks)
        except HalovaeError as error:
            return error
