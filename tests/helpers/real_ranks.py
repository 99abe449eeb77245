"""Real processes in one process group, which run the functions that tests send them."""

import multiprocessing
import os
import tempfile
import traceback
from datetime import timedelta

import torch
import torch.distributed as dist

import halovae
from halovae.errors import RankLostError

# Starts processes as forks of one that has done the slow imports.
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(
    ["halovae.runtime.vae", "halovae.exporters.export", "diffusers.models.autoencoders", "triton", "pytest"]
)


def join(rank, size, store, backend):
    gpu = None
    if backend == "nccl":
        gpus = torch.cuda.device_count()
        # NCCL refuses two ranks on one GPU, unless it takes them for two hosts. It reads these as the group is made.
        if gpus < size:
            os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
        gpu = torch.device("cuda", rank % gpus)
        torch.cuda.set_device(gpu)
    dist.init_process_group(backend, f"file://{store}", timedelta(seconds=120), size, rank, device_id=gpu)


def _serve(rank, size, store, connection, backend):
    torch.set_num_threads(1)
    join(rank, size, store, backend)
    groups = {tuple(range(size)): dist.group.WORLD}
    while (task := connection.recv()) is not None:
        members, function, args, kwargs = task
        if members not in groups:
            groups[members] = dist.new_group(list(members))
        try:
            result = function(groups[members], *args, **kwargs) if rank in members else None
        except halovae.HalovaeError as raised:
            result = raised
        except BaseException:  # pytest's failures are no Exception
            result = AssertionError(traceback.format_exc())
        connection.send(result)


class Ranks:
    """`run` gives each member's result, or its HalovaeError. After any other outcome, the next run has new ranks."""

    def __init__(self, size, folder, backend="gloo"):
        self._size, self._folder, self._backend = size, folder, backend
        self._context = FORKS if backend == "gloo" else multiprocessing.get_context("spawn")
        self.connections, self.processes = [], []
        self._start_processes()

    def _start_processes(self):
        store = f"{tempfile.mkdtemp(dir=self._folder)}/store"
        for rank in range(self._size):
            ours, theirs = self._context.Pipe()
            arguments = (rank, self._size, store, theirs, self._backend)
            process = self._context.Process(target=_serve, args=arguments, daemon=True)
            process.start()
            theirs.close()
            self.connections.append(ours)
            self.processes.append(process)

    def _end_processes(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.connections, self.processes = [], []

    def start(self, members, function, *args, **kwargs):
        if not self.processes:
            self._start_processes()
        members = tuple(range(members) if isinstance(members, int) else members)
        for connection in self.connections:
            connection.send((members, function, args, kwargs))
        return members

    def result(self, rank):
        assert self.connections[rank].poll(180), f"rank {rank} hangs"
        return self.connections[rank].recv()

    def run(self, members, function, *args, **kwargs):
        try:
            members = self.start(members, function, *args, **kwargs)
            results = [self.result(rank) for rank in range(self._size)]
            for result in results:
                if isinstance(result, AssertionError):
                    raise result
        except BaseException:
            self._end_processes()
            raise
        if any(isinstance(result, RankLostError) for result in results):
            self._end_processes()
        return [results[rank] for rank in members]

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._end_processes()
