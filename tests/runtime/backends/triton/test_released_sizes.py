"""What the backend asks of a GPU for the released architectures: launches, traffic and memory, on the meta device."""

from collections import Counter

import pytest
import torch
from live_bytes import LiveBytes
from support import plan_for, slow, slow_except
from torch.utils._pytree import tree_leaves

from benchmarks import scaling
from benchmarks.costs import H100, Costs, least_work
from benchmarks.dry_run import DryRun, noting
from benchmarks.released import MODELS
from halovae.runtime.backends.triton.backend import Triton
from halovae.runtime.backends.triton.kernels import common
from halovae.runtime.planning.division import Division
from halovae.runtime.planning.planner import plan_offline

PARTS = ["encoder", "decoder"]
RELEASED = slow_except(MODELS, "seedvr2", "flux")


def work_of(launches):
    return [least_work(launch) for launch in launches]


@pytest.mark.parametrize(
    ("name", "part", "kilobytes"),
    [
        ("seedvr2", "decoder", 23),
        slow("wan2.1", "decoder", 10),
        ("seedvr2", "encoder", 13),
        slow("wan2.1", "encoder", 7),
    ],
)
def test_traffic_and_launches(hollow, name, part, kilobytes):
    run = DryRun(hollow(name))
    launches = run.chunks(run.plan(part, (720, 1280)))["steady-4"].launches
    between_products = sum(work.memory_bytes for work in work_of(launches) if not work.flop)
    assert kilobytes / 2 < between_products / (16 * 720 * 1280) / 1000 <= kilobytes
    assert 100 < len(launches) <= 350
    assert len(run.chunks(run.plan(part, (720, 1280), longest=1))["steady"].launches) <= 300


def test_only_the_kernels_get_a_tensor_of_over_2_to_the_31_elements(hollow):
    run = DryRun(hollow("seedvr2"))
    largest = {}
    for launch in run.chunks(run.plan("decoder", (720, 1280)))["steady-4"].launches:
        tensors = [x for x in tree_leaves((launch.args, launch.kwargs, launch.result)) if isinstance(x, torch.Tensor)]
        largest[launch.name] = max(largest.get(launch.name, 0), *map(torch.numel, tensors))
    beyond = {name for name, count in largest.items() if count >= 2**31}
    assert beyond == {"prologue_kernel", "epilogue_kernel", "tile_inputs_kernel"}


@pytest.mark.parametrize(
    ("name", "frames", "lengths"),
    [slow("wan2.1", 81, [1, 4, 4, 4, 4, 4]), slow("wan2.1", 17, [1, 1, 2, 1]), ("wan2.2", 33, [1, 1, 4, 2, 1])],
)
def test_only_a_long_clip_of_wan_2_1_goes_from_its_first_frame_to_a_long_chunk(hollow, name, frames, lengths):
    run = DryRun(hollow(name))
    plan = run.plan("decoder", (720, 1280), frames=frames)
    assert [plan.part.length(chunk.program) for chunk in run.clip(plan, frames)] == lengths
    assert plan.request.chunk_length == max(lengths)


@pytest.mark.exhaustive
def test_ltx_takes_a_still_for_a_fraction_of_a_chunk_and_a_long_clip_in_long_chunks(hollow):
    run = DryRun(hollow("ltx2.3"))

    def chunks_of(frames):
        return run.clip(run.plan("decoder", (704, 1280), frames=frames), frames)

    (still,) = chunks_of(1)
    steady = run.chunks(run.plan("decoder", (704, 1280), longest=1))["steady"]
    assert sum(work.flop for work in work_of(still.launches)) < sum(work.flop for work in work_of(steady.launches)) / 3
    assert [chunks_of(frames)[0].program.name for frames in (17, 25, 57)] == ["steady", "steady-2", "steady-4"]


@pytest.mark.parametrize("part", PARTS)
@pytest.mark.parametrize("name", ["flux", "seedvr2"])
def test_eight_stills_take_the_launches_of_one(hollow, name, part):
    run = DryRun(hollow(name))
    (one,), (eight,) = (run.clip(run.plan(part, (512, 512), batch, frames=1), frames=1) for batch in (1, 8))
    assert [launch.name for launch in eight.launches] == [launch.name for launch in one.launches]


@pytest.mark.exhaustive
def test_eight_ranks_share_the_arithmetic_of_one(hollow):
    """The scaling benchmark takes its counts from here. Only the rounding of bands to whole tiles adds any."""
    run, flop = DryRun(hollow("wan2.1")), {}
    for ranks in (1, 8):
        plan = run.plan("decoder", (1024, 1280), ranks=ranks, frames=17)
        chunks = run.clip(plan, 17)
        flop[ranks] = sum(work.flop for chunk in chunks for work in work_of(chunk.launches))
    seconds = scaling.clip_seconds(plan, chunks, Costs(H100), scaling.INTERCONNECTS["NVLink"], cuda_graphs=True)
    assert flop[8] / H100.flop_rate < seconds < 3 * flop[8] / H100.flop_rate
    assert flop[1] <= 8 * flop[8] < 1.1 * flop[1]


def test_the_merge_of_ranks_moments_has_a_cost(hollow):
    launches = DryRun(hollow("flux")).launches("decoder", (256, 256), ranks=4)[-1]
    merge = next(launch for launch in launches if launch.name == "merge_kernel")
    assert merge.kwargs["table"][:, 1].tolist() == [8] * 4  # the lines of each rank
    assert Costs(H100).work(merge).l2_bytes >= 5 * merge.kwargs["merged"].nbytes


@pytest.mark.parametrize("part", PARTS)
@pytest.mark.parametrize("name", RELEASED)
def test_torch_moves_no_activation(hollow, name, part):
    """Besides products it loads the chunk, fills halos and numbers, and computes the tables of a rotary embedding.

    It also scales the pixels and the latents of a tiny autoencoder, and adds channels of zeros to an encoder's pixels.
    Where a norm spans a segment, it pools the moments of the frames.
    """
    has_segments = hollow(name).manifest.traits.segments is not None
    ends = (3, hollow(name).manifest.traits.latent_channels)
    for load, *others in DryRun(hollow(name)).launches(part, (256, 256), batch=2 if name == "h3" else 1):
        assert load.name == "copy_"
        torch_launches = [launch for launch in others if launch.kernel is None]
        for launch in torch_launches:
            if launch.name == "convolution":
                x, filters, bias = launch.args[:3]
                assert bias is None and all(t.is_contiguous(memory_format=torch.channels_last) for t in (x, filters))
                assert x.shape[1] < 8 or x.shape[1] % 8 == 0
            elif launch.name == "constant_pad_nd":
                assert part == "encoder" and launch.result.shape[1] in (16, 40)
            elif has_segments and launch.name in ("mean", "sub", "mul", "add"):
                assert launch.result.dtype == torch.float32 and launch.result.numel() <= 2 * 17 * 32
            elif has_segments and launch.name == "copy_":  # a replicated halo line
                assert launch.result.shape[2] == 1
            elif launch.name == "copy_":  # a replicated halo line, or a chunk's keys on their way into the store
                assert name == "hunyuan1.5" and (launch.result.shape[2] == 1 or launch.result.shape[1:3] == (16, 16))
            elif launch.name == "fill_":
                assert launch.result.numel() == 1 or launch.result.shape[2] <= 2
            elif name in ("taesd", "taew2.1") and launch.name in ("add", "sub", "mul", "div"):
                assert launch.result.shape[1] in ends
            elif launch.name not in ("mm", "addmm", "bmm", "_softmax", "attention"):
                assert (name, part) == ("h3", "decoder") and launch.result.numel() <= (7 * 16 * 16 + 5) * 24


@pytest.mark.parametrize(
    ("name", "part", "copies"),
    [
        ("seedvr2", "decoder", 0),
        ("flux", "decoder", 0),
        slow("wan2.1", "decoder", 0),
        ("wan2.2", "decoder", 1),
        ("wan2.2", "encoder", 1),
    ],
)
def test_the_copy_kernel_adds_no_hidden_pass(hollow, name, part, copies):
    """A steady chunk needs it for the result, and Wan 2.2 for its patches of pixels, but for none of its shortcuts."""
    launches = DryRun(hollow(name)).launches(part, (256, 256))[-1]
    assert Counter(launch.name for launch in launches)["copy_kernel"] == 1 + copies
    assert launches[-1].name == "copy_kernel"


class Allocations(LiveBytes):
    """Counts only the operators whose result is one tensor of floats."""

    def counted(self, result):
        return [result] if isinstance(result, torch.Tensor) and result.is_floating_point() else []


@pytest.mark.parametrize("part", PARTS)
@pytest.mark.parametrize("name", RELEASED)
def test_the_stated_scratch_is_what_each_stage_takes(hollow, name, part):
    backend = DryRun(hollow(name)).backend
    sizes = {"h": 16, "w": 16, "full": 16, "n": 4} if name == "h3" else {"h": 45, "w": 160, "full": 90, "n": 1, "t": 8}

    def buffers(specs):
        return [common.empty(spec.resolve(sizes), getattr(torch, spec.dtype), backend.device, True) for spec in specs]

    for key, stage in hollow(name).part(part).stages.items():
        inputs, outputs = buffers(stage.inputs), buffers(stage.outputs)
        function, allocations = backend.stage_function(key, stage, None), Allocations()
        with noting(lambda launch: None), allocations:
            function(inputs, outputs, None, sizes)
        assert allocations.peak == backend.footprint.scratch_bytes(stage, sizes), stage.title
        assert allocations.now == 0


def test_the_planner_does_not_tile_for_tensors_that_no_longer_exist(hollow):
    bundle = hollow("seedvr2")
    job = (bundle.manifest, "decoder", (1080, 1920))
    footprint, joined = Triton.offline(bundle, "decoder", None)
    footprint.takes_long_chunks = False  # so that both plans are for the same chunk
    unfused, fused = plan_for(*job), plan_offline(Division(bundle.manifest), *job[1:], None, footprint, joined=joined)
    assert (
        fused.arrangement.bands_per_rank == unfused.arrangement.bands_per_rank
        and fused.scratch_bytes < unfused.scratch_bytes / 2
    )
    assert fused.arrangement.slice_lines == 135 > unfused.arrangement.slice_lines
    assert plan_for(*job, budget=fused.device_bytes).arrangement.bands_per_rank > fused.arrangement.bands_per_rank
