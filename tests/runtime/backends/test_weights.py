"""A weight that several stages share is on the device once."""

import pytest

import halovae
from halovae.runtime.backends.torch.weights import DeviceWeights
from halovae.runtime.planning.division import Geometry


@pytest.mark.usefixtures("interpreter")
@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_programs_share_their_weights(exported, monkeypatch, backend):
    placed = []
    place = DeviceWeights._placed

    def note_and_place(weights, constant):
        placed.append(constant)
        return place(weights, constant)

    with halovae.load(exported("float16"), backend=backend, device="cpu") as vae:
        monkeypatch.setattr(DeviceWeights, "_placed", note_and_place)
        executor = vae._executor
        plan = executor.plan(executor.plan_request("decoder", Geometry(2, 2), still=False), None)
        for key, stage in plan.stages.items():
            executor.backend.stage_function(key, stage, None)
        files = [constant for constant in placed if hasattr(constant, "location")]
        assert len({constant.location for constant in files}) == len(files)
        assert sum(constant.nbytes for constant in files) == plan.weight_bytes == executor.backend.weight_bytes()
        assert sum(len(stage.weights) for stage in plan.stages.values()) > len(files) > 50
