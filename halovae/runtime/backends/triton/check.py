"""The quick check at load: each kernel against the body of a fused operator that the bundle really holds."""

import math

import torch
from torch import Tensor

from halovae.bundle.graphs import FusedCall, spec_of
from halovae.bundle.manifest import Run
from halovae.bundle.sizes import Sizes
from halovae.errors import brief
from halovae.runtime.backends.torch.operators import translate
from halovae.runtime.backends.torch.weights import read_tensor
from halovae.runtime.backends.triton.common import empty
from halovae.runtime.backends.triton.copy import store_result
from halovae.runtime.backends.triton.errors import KernelCheckError
from halovae.runtime.backends.triton.graph import StageGraphs, Step
from halovae.runtime.backends.triton.stage import KERNELS, launch_fused

# Of the largest error, over the largest value. A body rounds some values more than once, and a kernel only once.
_TOLERANCES = {"float32": 2e-5, "float16": 4e-3, "bfloat16": 3e-2}
_SIZES = {"h": 2, "w": 3, "full": 2, "n": 1}


def check_kernels(graphs: StageGraphs, device: torch.device) -> dict[str, float]:
    """Each kernel's error, by the name of its operator. Raises KernelCheckError if any fails."""
    dtype = graphs.bundle.manifest.dtype
    if dtype not in _TOLERANCES:
        raise KernelCheckError(f"the kernels compute in float32, so they cannot run a bundle in {dtype}")
    samples: dict[str, Step | None] = {**_busiest_steps(graphs), "result": None}
    errors = {}
    for name, step in samples.items():
        try:
            with torch.cuda.device(device if device.type == "cuda" else -1), torch.autocast(device.type, enabled=False):
                error = _result_error(dtype, device) if step is None else kernel_error(step, _SIZES, device)
        except Exception as raised:  # Triton's compiler, a C compiler or the driver: their errors share no base
            raise KernelCheckError(f"the {name} kernel does not run on {device}: {_root_cause(raised)}") from raised
        if not error <= _TOLERANCES[dtype]:
            raise KernelCheckError(
                f"the {name} kernel is off by {error:.1e} from its definition on {device}, "
                f"where {dtype} allows {_TOLERANCES[dtype]:.0e}"
            )
        errors[name] = error
    return errors


def kernel_error(step: Step, sizes: Sizes, device: torch.device) -> float:
    """How far a launch on seeded noise is from the operator's body, which torch computes on the CPU."""
    assert step.call is not None
    inputs = _noise(step.call, sizes)
    body, constants = translate(step.call.function.graph)
    expected = body(*map(read_tensor, constants), *inputs)

    def placed(tensor: Tensor) -> Tensor:
        return empty(tensor.shape, tensor.dtype, device, step.channels_last).copy_(tensor)

    outputs = [placed(torch.full_like(tensor, math.nan)) for tensor in expected]
    launch_fused(step.call, [placed(tensor) for tensor in inputs], outputs, sizes)
    return max(map(_error, outputs, expected))


def _busiest_steps(graphs: StageGraphs) -> dict[str, Step]:
    """For each kernel, the step of the steady programs that has the most inputs and outputs."""
    parts = graphs.bundle.manifest.parts.values()
    stages = [part.stages[step.stage] for part in parts for step in part.programs[-1].steps if isinstance(step, Run)]
    steps = [step for stage in stages for step in graphs.of(stage).steps]
    steps.sort(key=lambda step: len(step.node.inputs) + len(step.node.outputs))
    return {type(s.call.operator).__name__: s for s in steps if s.call and type(s.call.operator) in KERNELS}


def _noise(call: FusedCall, sizes: Sizes) -> list[Tensor]:
    generator, inputs = torch.Generator().manual_seed(0), []
    for name, value in call.inputs.items():
        spec = spec_of(value)
        tensor = torch.randn(spec.resolve(sizes), generator=generator, dtype=torch.float32, device="cpu")
        if name == "moments":
            tensor[1] = tensor[1].abs() + 0.5
        if name == "mask":
            tensor = torch.tensor([0.0, 1.0], device="cpu").view_as(tensor)
        inputs.append(tensor.to(getattr(torch, spec.dtype)))
    return inputs


def _result_error(dtype: str, device: torch.device) -> float:
    """The last kernel must copy, clamp, and notice one infinity."""
    band = torch.linspace(-2, 2, 72, device="cpu").to(getattr(torch, dtype)).view(2, 1, 3, 3, 4)
    band[1, 0, 2, 1, 3] = math.inf
    result = torch.full_like(band, math.nan, device=device)
    not_finite = torch.zeros(1, dtype=torch.int32, device=device)
    store_result(result, band.to(device), (-1.0, 1.0), not_finite)
    return _error(result, band.clamp(-1, 1)) if not_finite.item() == 1 else math.inf


def _error(found: Tensor, expected: Tensor) -> float:
    """Frame by frame, since a time transform makes some frames much larger than others."""
    difference = (found.cpu().float() - expected.float()).abs().nan_to_num(math.inf, math.inf)
    largest = expected.float().abs().flatten(1).amax(1).clamp_min(1e-30)
    return float((difference.flatten(1).amax(1) / largest).max())


def _root_cause(error: BaseException) -> str:
    """Triton wraps an error once for each function that it was compiling, and quotes their source first."""
    while error.__cause__ is not None:
        error = error.__cause__
    return getattr(error, "error_message", None) or brief(error)
