"""What only a real GPU can show: the numbers of every backend, released widths, real graphs, and NCCL."""

import functools
import shutil
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from real_ranks import Ranks
from support import error, noise, run_part, stream_part

import halovae
from benchmarks.gpu_backends import build_engines
from benchmarks.gpu_check.cases import CASES
from halovae._util.devices import full_precision
from halovae.bundle.metrics import TOLERANCES
from halovae.errors import InputError
from halovae.runtime.backends.names import BACKEND_NAMES, TENSORRT_MODULES

pytestmark = pytest.mark.gpu

INPUTS = {"encoder": noise(1, 3, 17, 96, 64), "decoder": noise(1, 4, 5, 12, 8)}


def skip_unless_installed(backend):
    """A backend that is installed, but cannot start, fails its tests instead."""
    module = pytest.importorskip(TENSORRT_MODULES.get(backend, backend))
    if module.__file__ is None:  # pytest can import the folder of a backend's tests by that name
        pytest.skip(f"needs {backend}")
    if backend == "onnxruntime" and "CUDAExecutionProvider" not in module.get_available_providers():
        pytest.skip("needs onnxruntime-gpu")


@pytest.fixture(scope="module")
def bundle_for(exported, tmp_path_factory):
    """The tiny bundle in a dtype, with engines if the backend needs them."""

    @functools.cache
    def prepare(backend, dtype):
        skip_unless_installed(backend)
        if backend not in TENSORRT_MODULES:
            return exported(dtype)
        own = shutil.copytree(exported(dtype), tmp_path_factory.mktemp(backend) / "bundle")
        build_engines(own, backend, (96, 64), tiles=1)
        return own

    return prepare


def assert_matches(vae, model, dtype):
    for part, x in INPUTS.items():
        result = run_part(vae, part, x)
        assert result.is_cuda and error(result, model.run(part, x)) < TOLERANCES[dtype]


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("tiles", [1, 3])
@pytest.mark.parametrize("backend", BACKEND_NAMES)
def test_tiles_and_dtypes(model, bundle_for, backend, dtype, tiles):
    with halovae.load(bundle_for(backend, dtype), backend=backend, tiles=tiles) as vae:
        assert_matches(vae, model, dtype)


CLIPS = [noise(1, 4, 17, 12, 8, seed=seed) for seed in range(3)]  # long enough to replay the longest program


def decode_as_graphs(group, bundle, backend, tiles):
    with halovae.load(bundle, backend=backend, group=group, cuda_graphs=True, tiles=tiles, timeout=60) as vae:
        return [vae.decode(clip).cpu() for clip in CLIPS]


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_cuda_graphs_replay_with_new_inputs_on_one_rank_and_on_three(model, bundle_for, tmp_path, backend, dtype):
    bundle = bundle_for(backend, dtype)
    with Ranks(3, tmp_path, "nccl") as ranks:
        by_rank = ranks.run(3, decode_as_graphs, bundle, backend, 1)
    for results in (decode_as_graphs(None, bundle, backend, 2), *by_rank):
        for result, clip in zip(results, CLIPS, strict=True):
            assert error(result, model.decode(clip)) < TOLERANCES[dtype]


def held_outside_torch():
    torch.cuda.synchronize()
    free, total = torch.cuda.mem_get_info()
    return total - free - torch.cuda.memory_reserved()


@pytest.mark.exhaustive
@pytest.mark.parametrize("backend", ["onnxruntime"])
def test_onnxruntimes_arena_stays_within_the_plan(bundle_for, backend):
    """It reads the whole GPU's free memory, so no other program may be using the GPU."""
    x = noise(1, 4, 3, 136, 240)
    with halovae.load(bundle_for(backend, "float16"), backend=backend, tiles=1) as vae:
        vae.decode(x)  # loads the kernels, which take memory too
        planned, with_arena = vae._executor.last_plan.scratch_bytes, held_outside_torch()
        vae._executor.backend.trim_scratch(0)
        assert 0.9 * planned < with_arena - held_outside_torch() < 1.1 * planned


@pytest.mark.parametrize("backend", [*TENSORRT_MODULES, "onnxruntime"])
def test_work_is_ordered_with_the_callers_stream(model, bundle_for, backend):
    x = INPUTS["decoder"]
    with halovae.load(bundle_for(backend, "float32"), backend=backend) as vae, torch.cuda.stream(torch.cuda.Stream()):
        vae.decode(x)
        source, late = x.cuda(), torch.zeros_like(x, device="cuda")
        torch.cuda._sleep(500_000_000)
        late.copy_(source)
        assert error(vae.decode(late), model.decode(x)) < 1e-4


def on_gpu(group, bundle, part, x, tiles, backend):
    rank = dist.get_rank(group)
    with halovae.load(bundle, backend=backend, group=group, tiles=tiles, timeout=60) as vae:
        with pytest.raises(halovae.HalovaeError, match=r"rank 1.*NaN") as raised:
            run_part(vae, part, x * torch.nan if rank == 1 else x)
        assert isinstance(raised.value, InputError) == (rank == 1)
        return run_part(vae, part, x).cpu(), stream_part(vae, part, x, 2).cpu()


@pytest.mark.parametrize("backend", BACKEND_NAMES)
def test_nccl(model, bundle_for, tmp_path, backend):
    bundles = {dtype: bundle_for(backend, dtype) for dtype in ("float32", "float16")}
    with Ranks(3, tmp_path, "nccl") as ranks:
        for part, dtype, tiles in (("decoder", "float32", 1), ("encoder", "float32", 2), ("decoder", "float16", 3)):
            for results in ranks.run(3, on_gpu, bundles[dtype], part, INPUTS[part], tiles, backend):
                assert all(error(result, model.run(part, INPUTS[part])) < TOLERANCES[dtype] for result in results)


@pytest.mark.parametrize("name", ["seedvr2", "wan2.1", "flux"])
def test_released_widths_in_bands_of_an_odd_size(tmp_path, name):
    """`python -m benchmarks.gpu_check` has released sizes too, and Wan 2.2."""
    case = replace(CASES[name], size=(200, 136))
    model = case.model()
    with halovae.load(halovae.export(model, tmp_path, dtype="float16"), tiles=3) as vae, full_precision():
        for part in model.parts:
            x = case.input(model, part).cuda()
            assert error(run_part(vae, part, x), model.cuda().run_in_chunks(part, x)) < TOLERANCES["float16"]
