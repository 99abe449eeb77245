"""Runs the workers of one machine: one in this process, or one process for each of several devices."""

import logging
import multiprocessing
import os
import threading
import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from functools import partial
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import TypeAlias

import torch

from halovae._util.devices import usable_cores
from halovae._util.signals import children_ignoring_ctrl_c, ignore_termination
from halovae.errors import HalovaeError, RankLostError
from halovae.io.datasets.jobs import Outcome, Task
from halovae.io.datasets.worker import Setup, Worker, lanes_for

log = logging.getLogger("halovae")

_Lane: TypeAlias = Callable[[list[Task]], list[Outcome]]  # takes one batch at a time to its worker


def convert_on_devices(
    devices: list[torch.device], setup: Setup, batches: Iterator[list[Task]]
) -> Generator[list[Outcome], None, None]:
    """Gives each batch to the next free lane. The first batches go round the devices, so each gets a long one."""
    cores = max(usable_cores() // len(devices), 1)
    count = lanes_for(cores)
    with (
        ExitStack() as closing,
        ThreadPoolExecutor(count * len(devices), "halovae-lane") as threads,
        ExitStack() as stopping,  # it makes the lanes return, so that their threads can end
    ):
        if len(devices) == 1:
            worker = Worker(setup, devices[0], cores)
            stopping.callback(worker.stop)
            closing.callback(worker.close)
            free: deque[_Lane] = deque([worker.convert] * count)
        else:
            threads_each = max(torch.get_num_threads() // len(devices), 1)
            by_device = [_start_process(setup, device, cores, threads_each, stopping) for device in devices]
            free = deque(lane for lanes in zip(*by_device, strict=True) for lane in lanes)

        busy: dict[Future[list[Outcome]], _Lane] = {}
        while True:
            while free and (batch := next(batches, None)) is not None:
                lane = free.popleft()
                busy[threads.submit(lane, batch)] = lane
            if not busy:
                return
            for call in wait(busy, return_when=FIRST_COMPLETED).done:
                free.append(busy.pop(call))
                yield call.result()


def _start_process(setup: Setup, device: torch.device, cores: int, threads: int, ending: ExitStack) -> list[_Lane]:
    """Starts a worker in a process of its own, which `ending` kills. One interpreter cannot feed several GPUs."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = zip(*(context.Pipe() for _ in range(lanes_for(cores))), strict=True)
    process = context.Process(target=_serve, args=(setup, device, cores, threads, log.level, theirs), daemon=True)
    with children_ignoring_ctrl_c():
        process.start()
    ending.callback(process.join)
    ending.callback(process.kill)
    for connection in theirs:
        connection.close()
    return [partial(_call, connection, process, device) for connection in ours]


def _call(connection: Connection, process: BaseProcess, device: torch.device, tasks: list[Task]) -> list[Outcome]:
    try:
        connection.send(tasks)
        answer = connection.recv()
    except (EOFError, OSError) as error:
        raise RankLostError(
            f"the worker on {device} (process {process.pid}) has died; run the command again to go on from here"
        ) from error
    if isinstance(answer, Exception):
        raise answer
    return answer


def _serve(
    setup: Setup, device: torch.device, cores: int, threads: int, level: int, connections: list[Connection]
) -> None:
    """The program of a worker's process. It ends with its parent, even if that is killed outright."""
    ignore_termination()
    log.addHandler(logging.StreamHandler())
    log.setLevel(level)
    torch.set_num_threads(threads)
    worker = Worker(setup, device, cores)
    for connection in connections:
        threading.Thread(target=_serve_lane, args=(worker, connection), daemon=True).start()
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(0)


def _serve_lane(worker: Worker, connection: Connection) -> None:
    with suppress(EOFError, OSError), connection:  # the parent has gone
        while True:
            tasks = connection.recv()
            try:
                answer: object = worker.convert(tasks)
            except HalovaeError as error:
                answer = error
            except Exception:
                answer = RuntimeError(traceback.format_exc())
            connection.send(answer)
