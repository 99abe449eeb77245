"""What the tests share besides fixtures."""

import functools
import multiprocessing
import os
import resource
import time
import traceback
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist
from quick_interpreter import skip_idle_work

import halovae
from halovae.bundle.folder import Bundle
from halovae.runtime.planning.division import Division
from halovae.runtime.planning.footprint import UNFUSED
from halovae.runtime.planning.planner import plan_offline

DATA = Path(__file__).parents[1] / "data"
TINY = DATA / "seedvr2_tiny.safetensors"


def error(result, reference):
    """Relative L2 error."""
    assert result.shape == reference.shape
    return float((result.double().cpu() - reference.double().cpu()).norm() / reference.double().norm())


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


needs_interpreter = pytest.mark.skipif(torch.cuda.is_available(), reason="Triton's interpreter is off with a GPU")


@contextmanager
def file_size_limit(nbytes):
    """Makes every write past this size of a file fail, as on a full disk."""
    soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft, hard))


@contextmanager
def buffers_of_nan():
    """In this mode torch fills new floats with NaN, and new bytes with 0xFF, which is NaN in every float type."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        assert torch.empty(4, dtype=torch.uint8).view(torch.float16).isnan().all() and torch.empty(1).isnan()
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)


def has_ended(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Trap:
    """Creates `path` if it is ever unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


class OnTheCpu(torch.overrides.TorchFunctionMode):
    """Makes on the CPU every tensor that is meant for a GPU, and notes the latest such GPU."""

    latest_gpu = None

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = {name: self.moved(value) for name, value in (kwargs or {}).items() if name != "pin_memory"}
        return function(*map(self.moved, args), **kwargs)

    def moved(self, value):
        if isinstance(value, torch.device) and value.type == "cuda":
            self.latest_gpu = value
            return torch.device("cpu")
        return value


def run_part(vae, part, x):
    result = vae.decode(x) if part == "decoder" else vae.encode(x)
    return result if part == "decoder" or result is None else result.moments


def stream_part(vae, part, x, lengths):
    if part == "decoder":
        return torch.cat(list(vae.decode_stream(x.split(lengths, dim=2))), dim=2)
    return torch.cat([posterior.moments for posterior in vae.encode_stream(x.split(lengths, dim=2))], dim=2)


@functools.cache
def _loaded(bundle, group, options):
    return halovae.load(bundle, group=group, **{"device": "cpu", **dict(options)})


def set_tiles(vae, tiles):
    vae._handler.division = replace(vae._handler.division, tiles=tiles)


def shared_vae(bundle, group=None, tiles=None, **options):
    """A VAE that stays loaded, since starting its sessions takes longer than most tests."""
    vae = _loaded(bundle, group, tuple(sorted(options.items())))
    set_tiles(vae, tiles)
    return vae


def plan_for(manifest, part, size, ranks=1, tiles=None, budget=None, strategy="exact", footprint=UNFUSED):
    return plan_offline(Division(manifest, strategy, ranks, tiles), part, size, budget, footprint)


def overflow_the_result(bundle, part="decoder"):
    """A hook for `vae.trace` that fills the last stage's result of a first chunk with infinity."""
    name = Bundle(bundle).part(part).programs[0].output

    def hook(step):
        if step.call is not None and name in step.call.outputs:
            step.call.outputs[name].fill_(torch.inf)

    return hook


def run_on_rank(group, bundle, part, x, lengths=None, **options):
    vae = shared_vae(bundle, group, **options)
    return run_part(vae, part, x) if lengths is None else stream_part(vae, part, x, lengths)


def _join(rank, size, store, backend):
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
    skip_idle_work()
    _join(rank, size, store, backend)
    groups = {tuple(range(size)): dist.group.WORLD}
    while (task := connection.recv()) is not None:
        members, function, args, kwargs = task
        if members not in groups:
            groups[members] = dist.new_group(list(members))
        try:
            result = function(groups[members], *args, **kwargs) if rank in members else None
        except halovae.HalovaeError as raised:
            result = raised
        except Exception:
            result = AssertionError(traceback.format_exc())
        connection.send(result)


class Ranks:
    """Real processes in one process group. `run` gives each member's result, or its HalovaeError."""

    def __init__(self, size, folder, backend="gloo"):
        context = multiprocessing.get_context("spawn")
        self.connections, self.processes = [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(rank, size, folder / "store", theirs, backend), daemon=True)
            process.start()
            theirs.close()
            self.connections.append(ours)
            self.processes.append(process)

    def start(self, members, function, *args, **kwargs):
        members = tuple(range(members) if isinstance(members, int) else members)
        for connection in self.connections:
            connection.send((members, function, args, kwargs))
        return members

    def result(self, rank):
        assert self.connections[rank].poll(300), f"rank {rank} hangs"
        return self.connections[rank].recv()

    def run(self, members, function, *args, **kwargs):
        members = self.start(members, function, *args, **kwargs)
        results = [self.result(rank) for rank in range(len(self.processes))]
        for result in results:
            if isinstance(result, AssertionError):
                raise result
        return [results[rank] for rank in members]

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for process in self.processes:
            process.kill()
            process.join()
