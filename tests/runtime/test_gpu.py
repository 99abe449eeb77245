"""What only a GPU can show: streams, pinned memory, CUDA graphs, engines' numbers, and NCCL."""

import functools
import shutil

import psutil
import pytest
import torch
import torch.distributed as dist
from gpu_skips import NOT_APPLICABLE
from real_ranks import Ranks
from support import error, noise, run_part, stream_part

import halovae
from halovae.errors import InputError, RankError, RankLostError
from halovae.runtime.backends.names import BACKEND_NAMES, TENSORRT_MODULES
from halovae.tools.validation.metrics import TOLERANCES
from scripts.gpu_backends import build_engines

pytestmark = pytest.mark.gpu

INPUTS = {"encoder": noise(1, 3, 17, 96, 64), "decoder": noise(1, 4, 5, 12, 8)}


def skip_unless_installed(backend):
    """A backend that is installed, but cannot start, fails its tests instead."""
    module = pytest.importorskip(TENSORRT_MODULES.get(backend, backend))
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


def test_triton_is_the_default_and_a_new_size_compiles_nothing(exported, monkeypatch):
    import triton

    with halovae.load(exported("float16")) as vae:
        assert vae.backend == "triton"
        vae.warmup((96, 64))
        compiled = []
        monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **what: compiled.append(what["repr"]))
        vae.warmup((8, 8), (128, 256), (104, 56))
    assert compiled == []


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


def test_stages_are_nvtx_ranges(bundle, monkeypatch):
    titles, push = [], torch.cuda.nvtx.range_push
    monkeypatch.setattr(torch.cuda.nvtx, "range_push", lambda title: titles.append(title) or push(title))
    halovae.load(bundle, backend="torch").decode(noise(1, 4, 2, 2))
    assert (titles[0], titles[-1]) == ("decoder.conv_in", "decoder.conv_out")


def held_outside_torch():
    torch.cuda.synchronize()
    free, total = torch.cuda.mem_get_info()
    return total - free - torch.cuda.memory_reserved()


@pytest.mark.parametrize("backend", ["onnxruntime"])
def test_onnxruntimes_arena_stays_within_the_plan(bundle_for, backend):
    """It reads the whole GPU's free memory, so no other program may be using the GPU."""
    x = noise(1, 4, 3, 136, 240)
    with halovae.load(bundle_for(backend, "float16"), backend=backend, tiles=1) as vae:
        vae.decode(x)  # loads the kernels, which take memory too
        planned, with_arena = vae._executor.last_plan.scratch_bytes, held_outside_torch()
        vae._executor.backend.trim_scratch(0)
        assert 0.9 * planned < with_arena - held_outside_torch() < 1.1 * planned


@pytest.mark.parametrize("backend", BACKEND_NAMES)
def test_work_is_ordered_with_the_callers_stream(model, bundle_for, backend):
    x = INPUTS["decoder"]
    with halovae.load(bundle_for(backend, "float32"), backend=backend) as vae, torch.cuda.stream(torch.cuda.Stream()):
        vae.decode(x)
        source, late = x.cuda(), torch.zeros_like(x, device="cuda")
        torch.cuda._sleep(500_000_000)
        late.copy_(source)
        assert error(vae.decode(late), model.decode(x)) < 1e-4


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_offload_changes_nothing(bundle, backend):
    x = noise(1, 4, 5, 32, 32)
    with halovae.load(bundle, backend=backend, tiles=8) as vae:
        expected, plan = vae.decode(x), vae._executor.last_plan
    for offload in (False, True):
        budget = plan.device_bytes - 1
        with halovae.load(bundle, backend=backend, tiles=8, memory=budget) as vae:
            assert torch.equal(vae.decode(x), expected)
            plan, pools = vae._executor.last_plan, vae._executor.pools
            assert (plan.arrangement.caches, plan.arrangement.offload_activations) == ("host", offload)
            assert pools["device"].peak_bytes <= budget and pools["host"].peak_bytes == plan.host_bytes > 0
            assert pools["host"]._idle.is_pinned()


def test_release_and_close_give_the_memory_back(model, bundle):
    x = INPUTS["decoder"]
    with halovae.load(bundle, backend="torch") as vae:
        vae.decode(x, device="cpu")  # cuBLAS takes a workspace for the stream, and keeps it
        vae.release()
        before = torch.cuda.memory_allocated()
        assert error(vae.decode(x, device="cpu"), model.decode(x)) < 1e-4
        assert torch.cuda.memory_allocated() > before + 2**20
    assert torch.cuda.memory_allocated() == before
    assert vae._executor.pools["device"].held_bytes == 0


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


def load_on_the_first_gpu(group, bundle):
    halovae.load(bundle, backend="torch", device="cuda:0", group=group, timeout=60)


def test_a_group_on_another_gpu_is_refused(bundle, tmp_path):
    if torch.cuda.device_count() < 2:
        pytest.skip(NOT_APPLICABLE + "there is only one GPU")
    with Ranks(2, tmp_path, "nccl") as ranks:
        errors = ranks.run(2, load_on_the_first_gpu, bundle)
    assert [type(raised) for raised in errors] == [RankError, InputError]
    assert all("bound to cuda:1, but the VAE is on cuda:0" in str(raised) for raised in errors)


def test_ranks_of_its_own_over_nccl(model, bundle):
    if torch.cuda.device_count() < 2:
        pytest.skip(NOT_APPLICABLE + "there is only one GPU")
    z = INPUTS["decoder"]
    with halovae.load(bundle, backend="torch", gpus=2, timeout=60) as vae:
        assert_matches(vae, model, "float32")
        for _ in vae.decode_stream([z]):
            break
        assert error(stream_part(vae, "decoder", z, 2), model.decode(z)) < TOLERANCES["float32"]
        max(psutil.Process().children(), key=psutil.Process.create_time).kill()
        with pytest.raises(RankLostError, match="rank 1 was lost"):
            vae.decode(z)
    assert not dist.is_initialized() and torch.ones(1, device="cuda").item() == 1  # the GPU is not stuck


@pytest.mark.parametrize("lengths", [1, 5])
def test_a_stream_delivers_frames_to_the_host(exported, lengths):
    z = INPUTS["decoder"]
    with halovae.load(exported("float16"), backend="torch") as vae:
        wanted = torch.cat(list(vae.decode_stream(z.split(lengths, dim=2), output="uint8")), dim=1)
        pieces = list(vae.decode_stream(z.split(lengths, dim=2), output="uint8", device="cpu"))
    assert all(piece.is_pinned() for piece in pieces) and torch.equal(torch.cat(pieces, dim=1), wanted.cpu())
