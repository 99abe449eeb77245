"""A batch of stills or small clips runs as one, and each item gets the result that it gets alone."""

import pytest
import torch
from layer_bundles import layer_vae, load
from support import error, noise, quick_vae, run_on_rank, run_part

from halovae.exporters.rewrites.table import REWRITES
from halovae.models.nn.layers import Chain, Conv, FrameAttention, GroupNorm, NearestUp, ShuffleUp

STILLS = {"decoder": noise(8, 4, 1, 4, 3), "encoder": noise(8, 3, 1, 32, 24)}


def with_steps(vae, part, x):
    """Returns the result, and the kind of each step that made it."""
    steps = []
    with vae.trace(lambda step: steps.append(step.kind)):
        return run_part(vae, part, x), steps


@pytest.mark.parametrize("part", STILLS)
@pytest.mark.parametrize("tiles", [1, 2])
def test_eight_stills_take_the_steps_of_one(model, bundle, part, tiles):
    vae, x = quick_vae(bundle, tiles=tiles), STILLS[part]
    together, steps = with_steps(vae, part, x)
    assert error(together, model.run(part, x)) < 1e-4
    for index, still in enumerate(x.split(1)):
        alone, its_steps = with_steps(vae, part, still)
        assert steps == its_steps and error(together[index], alone[0]) < 1e-5


def test_stills_on_ranks(model, bundle, ranks):
    for result in ranks.run(3, run_on_rank, bundle, "decoder", STILLS["decoder"]):
        assert error(result, model.decode(STILLS["decoder"])) < 1e-4


def test_a_batch_is_divided_to_keep_the_budget(model, bundle):
    vae, x = quick_vae(bundle, backend="torch"), STILLS["decoder"][:7]
    stages_of_one = with_steps(vae, "decoder", x[:1])[1].count("stage")
    vae.decode(x[:3])
    with load(bundle, memory=vae.last_plan.device_bytes) as limited:
        result, steps = with_steps(limited, "decoder", x)
        assert limited._executor.pools["device"].peak_bytes == vae._executor.last_plan.pooled_bytes
    assert steps.count("stage") == 3 * stages_of_one  # of three items, three and one
    assert error(result, model.decode(x)) < 1e-4


def test_small_clips_run_as_one_in_a_gpus_layout(tmp_path):
    def make():
        attention = FrameAttention(8, GroupNorm(2, 8))
        return Chain(Conv(4, 8), attention, ShuffleUp(8, 2), GroupNorm(2, 8), Conv(8, 8), NearestUp(8, 8), Conv(8, 3))

    model, bundle = layer_vae(
        tmp_path, make, (4, 3), stride=4, time_stride=2, rewrites=REWRITES, layout="channels-last"
    )
    x = noise(3, 4, 8, 4, 3).double()
    with load(bundle, tiles=2) as vae:
        together, steps = with_steps(vae, "decoder", x)
        assert steps == with_steps(vae, "decoder", x[:1])[1]
    assert error(together, torch.cat([model.decode(item) for item in x.split(1)])) < 1e-12
