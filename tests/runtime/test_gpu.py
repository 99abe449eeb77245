"""What only a GPU can show: streams, pinned memory, CUDA graphs, engines' numbers, and NCCL."""

import importlib.util
import os
import shutil

import pytest
import torch
import torch.distributed as dist
from support import Ranks, error, noise, run_part, stream_part

import halovae
from halovae.errors import InputError
from halovae.tools.validation.metrics import TOLERANCES

pytestmark = pytest.mark.gpu

INPUTS = {"encoder": noise(1, 3, 17, 96, 64), "decoder": noise(1, 4, 5, 12, 8)}


def assert_matches(vae, model, dtype):
    for part, x in INPUTS.items():
        result = run_part(vae, part, x)
        assert result.is_cuda and error(result, model.run(part, x)) < TOLERANCES[dtype]


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("tiles", [1, 3])
@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_tiles_and_dtypes(model, exported, backend, dtype, tiles):
    with halovae.load(exported(dtype), backend=backend, tiles=tiles) as vae:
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


def test_cuda_graphs_replay_with_new_inputs(model, bundle):
    with halovae.load(bundle, cuda_graphs=True, tiles=2) as vae:
        for seed in range(3):
            x = noise(1, 4, 5, 12, 8, seed=seed)
            assert error(vae.decode(x), model.decode(x)) < 1e-4


def test_stages_are_nvtx_ranges(bundle, monkeypatch):
    titles, push = [], torch.cuda.nvtx.range_push
    monkeypatch.setattr(torch.cuda.nvtx, "range_push", lambda title: titles.append(title) or push(title))
    halovae.load(bundle, backend="torch").decode(noise(1, 4, 2, 2))
    assert (titles[0], titles[-1]) == ("decoder.conv_in", "decoder.conv_out")


def test_onnxruntime(model, bundle):
    if "CUDAExecutionProvider" not in pytest.importorskip("onnxruntime").get_available_providers():
        pytest.skip("needs onnxruntime-gpu")
    with halovae.load(bundle, backend="onnxruntime", device="cuda", tiles=2) as vae:
        assert_matches(vae, model, "float32")


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_tensorrt(model, exported, tmp_path, dtype):
    backend = next((n for n in ("tensorrt", "tensorrt-rtx") if importlib.util.find_spec(n.replace("-", "_"))), None)
    if backend is None:
        pytest.skip("needs tensorrt or tensorrt-rtx")
    own = shutil.copytree(exported(dtype), tmp_path / "bundle")
    halovae.build(own, backend=backend, max_size=(96, 64), tiles=2)
    with halovae.load(own, backend=backend) as vae:
        assert_matches(vae, model, dtype)


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_work_is_ordered_with_the_callers_stream(model, bundle, backend):
    x = INPUTS["decoder"]
    with halovae.load(bundle, backend=backend) as vae, torch.cuda.stream(torch.cuda.Stream()):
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
    rank, gpus = dist.get_rank(group), torch.cuda.device_count()
    if gpus < dist.get_world_size(group):  # NCCL refuses two ranks on one GPU, unless it takes them for two hosts
        os.environ |= {"NCCL_HOSTID": f"rank{rank}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    torch.cuda.set_device(rank % gpus)
    with halovae.load(bundle, backend=backend, group=group, tiles=tiles, timeout=60) as vae:
        with pytest.raises(halovae.HalovaeError, match=r"rank 1.*NaN") as raised:
            run_part(vae, part, x * torch.nan if rank == 1 else x)
        assert isinstance(raised.value, InputError) == (rank == 1)
        return run_part(vae, part, x).cpu(), stream_part(vae, part, x, 2).cpu()


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_nccl(model, exported, tmp_path, backend):
    with Ranks(3, tmp_path, "nccl") as ranks:
        for part, dtype, tiles in (("decoder", "float32", 1), ("encoder", "float32", 2), ("decoder", "float16", 3)):
            for results in ranks.run(3, on_gpu, exported(dtype), part, INPUTS[part], tiles, backend):
                assert all(error(result, model.run(part, INPUTS[part])) < TOLERANCES[dtype] for result in results)
