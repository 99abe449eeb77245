"""A request that runs out of memory in any of its first chunks starts again, and gives each frame once."""

import pytest
import torch
from families import sample
from support import error, quick_vae, run_part, slow, stream_part

from halovae.bundle.metrics import TOLERANCES
from halovae.errors import MemoryLimitError
from halovae.runtime.bands import BandRunner
from halovae.runtime.grids import GridRunner


def run_out_in_chunk(monkeypatch, number):
    """Makes the chunk of that number run out of memory, counted from now. Returns the chunks that have been run."""
    chunks = []

    def exhaust():
        raise torch.OutOfMemoryError

    for runner in (BandRunner, GridRunner):

        def compute(self, chunk, gathering, errors, real=runner.compute):
            if len(chunks) == number:
                errors.attempt(exhaust)
            chunks.append(chunk)
            real(self, chunk, gathering, errors)

        monkeypatch.setattr(runner, "compute", compute)
    return chunks


@pytest.mark.parametrize(
    ("family", "dtype", "part", "latents", "failing"),
    [
        ("wan2.1", "float32", "decoder", 4, 1),
        ("h3", "float32", "decoder", 12, 0),
        ("h3", "float32", "encoder", 12, 1),
        ("ltx0.9.5", "float32", "decoder", 3, 4),  # in the flush
        slow("ltx0.9.5", "float16", "decoder", 17, 2),  # after long chunks
    ],
)
@pytest.mark.parametrize("lengths", [None, 1, 100], ids=["whole", "frame by frame", "one tensor"])
def test_every_timeline(family_bundle, monkeypatch, family, dtype, part, latents, failing, lengths):
    vae, x = quick_vae(family_bundle(family, dtype), backend="torch"), sample(family, part, latents, 2, 2)
    wanted = run_part(vae, part, x)
    chunks = run_out_in_chunk(monkeypatch, failing)
    result = run_part(vae, part, x) if lengths is None else stream_part(vae, part, x, lengths)
    assert [chunk.step for chunk in chunks].count(0) == 2
    assert result.shape == wanted.shape and error(result, wanted) < TOLERANCES[dtype]


def test_a_stream_that_is_past_its_start_raises(family_bundle, monkeypatch):
    vae, z = quick_vae(family_bundle("wan2.1"), backend="torch"), sample("wan2.1", "decoder", 6, 2, 2)
    chunks = run_out_in_chunk(monkeypatch, 4)
    with pytest.raises(MemoryLimitError):
        stream_part(vae, "decoder", z, 1)
    assert [chunk.step for chunk in chunks] == [0, 1, 2, 3, 4]


def test_a_result_on_the_cpu_gets_the_memory_that_earlier_requests_have_left(family_bundle, monkeypatch):
    vae, z = quick_vae(family_bundle("wan2.1"), backend="torch"), sample("wan2.1", "decoder", 2, 2, 2)
    wanted, empty = vae.decode(z), torch.empty

    def empty_if_released(*sizes, **options):
        if sizes == (wanted.shape,) and vae._executor.backend.weight_bytes() > 0:
            raise RuntimeError("DefaultCPUAllocator: can't allocate memory")
        return empty(*sizes, **options)

    monkeypatch.setattr(torch, "empty", empty_if_released)
    assert torch.equal(vae.decode(z), wanted)
