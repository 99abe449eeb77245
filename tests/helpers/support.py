"""What the tests share besides fixtures."""

import resource
import time
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch

import halovae
from halovae.bundle.folder import Bundle
from halovae.cli import main
from halovae.runtime.planning.division import Division
from halovae.runtime.planning.footprint import UNFUSED
from halovae.runtime.planning.planner import plan_offline

DATA = Path(__file__).parents[1] / "data"
TINY = DATA / "seedvr2_tiny.safetensors"


def cli(*words):
    return main([str(word) for word in words])


def error(result, reference):
    """Relative L2 error."""
    assert result.shape == reference.shape
    result, reference = result.cpu().double(), reference.cpu().double()
    return float((result - reference).norm() / reference.norm())


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


slow = partial(pytest.param, marks=pytest.mark.exhaustive)  # for a case that only `make test-all` runs


def slow_except(cases, *quick):
    """Marks all cases as slow but the quick ones."""
    cases = list(cases)
    assert all(case in cases for case in quick)
    return [case if case in quick else slow(*case) if isinstance(case, tuple) else slow(case) for case in cases]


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
    """In this mode torch fills new floats with NaN, and new bytes with 0xFF, which is NaN in every float type.

    It also keeps cuDNN to its deterministic algorithms. The tests of released widths run without it.
    """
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


def run_part(vae, part, x):
    result = vae.decode(x) if part == "decoder" else vae.encode(x)
    return result if part == "decoder" or result is None else result.moments


def stream_part(vae, part, x, lengths):
    segments, pieces = vae.info.traits.segments, x.split(lengths, dim=2)
    length = x.shape[2] if segments is not None and not segments.overlap else None  # only if the model needs it
    if part == "decoder":
        return torch.cat(list(vae.decode_stream(pieces, length=length)), dim=2)
    return torch.cat([posterior.moments for posterior in vae.encode_stream(pieces, length=length)], dim=2)


def set_tiles(vae, tiles):
    vae._runtime.division = replace(vae._runtime.division, tiles=tiles)


_LOADED_STAGES = {}  # the one that was used longest ago comes first
_MOST_LOADED_STAGES = 600


def quick_vae(bundle, group=None, **options):
    """A new VAE on the CPU. Loading stages takes longer than most tests, so all such VAEs share those of a bundle."""
    vae = halovae.load(bundle, group=group, device="cpu", **options)
    backend = vae._executor.backend
    load = backend.load

    def load_once(key, stage, limits):
        name = (bundle, vae.backend, options.get("memory"), key)
        _LOADED_STAGES[name] = _LOADED_STAGES.pop(name, None) or load(key, stage, limits)
        if len(_LOADED_STAGES) > _MOST_LOADED_STAGES:
            del _LOADED_STAGES[next(iter(_LOADED_STAGES))]
        return _LOADED_STAGES[name]

    backend.load = load_once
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
    vae = quick_vae(bundle, group, **options)
    return run_part(vae, part, x) if lengths is None else stream_part(vae, part, x, lengths)
