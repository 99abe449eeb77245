"""The quick check at load. Each kernel runs one of the bundle's fused operators, and must match its body."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from halovae._util.devices import as_current_gpu
from halovae.bundle.graphs import FusedCall, spec_of
from halovae.bundle.sizes import Sizes
from halovae.errors import brief
from halovae.runtime.backends.torch.operators import translate
from halovae.runtime.backends.torch.weights import read_tensor
from halovae.runtime.backends.triton.common import empty
from halovae.runtime.backends.triton.copy import store_result
from halovae.runtime.backends.triton.errors import KernelCheckError
from halovae.runtime.backends.triton.graph import StageGraphs, Step
from halovae.runtime.backends.triton.stage import has_kernel, launch_fused

# The greatest error allowed, relative to the greatest value. A body rounds some values twice, and a kernel only once.
_TOLERANCES = {"float32": 2e-5, "float16": 4e-3, "bfloat16": 3e-2}
_SMALL_SIZES = {"h": 2, "w": 3, "full": 2, "n": 1}


def check_kernels(graphs: StageGraphs, device: torch.device) -> dict[str, float]:
    """Returns each kernel's error, by the name of its operator. Raises KernelCheckError if any kernel fails."""
    dtype = graphs.bundle.manifest.dtype
    if dtype not in _TOLERANCES:
        raise KernelCheckError(f"the kernels compute in float32, so they cannot run a bundle in {dtype}")
    measurements: dict[str, Callable[[], float]] = {}
    for name, step in _busiest_steps(graphs).items():
        measurements[name] = partial(kernel_error, step, _SMALL_SIZES, device)
    measurements["result"] = partial(_result_error, dtype, device)

    errors = {}
    for name, measure in measurements.items():
        try:
            with as_current_gpu(device), torch.autocast(device.type, enabled=False):
                error = measure()
        except Exception as raised:  # Triton's compiler, a C compiler or the driver: their errors share no base
            raise KernelCheckError(f"the {name} kernel does not run on {device}: {_root_cause(raised)}") from raised
        if math.isnan(error) or error > _TOLERANCES[dtype]:
            raise KernelCheckError(
                f"the {name} kernel is off by {error:.1e} from its definition on {device}, "
                f"where {dtype} allows {_TOLERANCES[dtype]:.0e}"
            )
        errors[name] = error
    return errors


def kernel_error(step: Step, sizes: Sizes, device: torch.device) -> float:
    """Returns how far a launch on seeded noise is from the operator's body, which torch computes on the CPU."""
    assert step.call is not None
    inputs = _noise(step.call, sizes)
    body, constants = translate(step.call.function.graph)
    weights = [read_tensor(constant) for constant in constants]
    expected = body(*weights, *inputs)

    def on_device(tensor: Tensor) -> Tensor:
        return empty(tensor.shape, tensor.dtype, device, step.channels_last).copy_(tensor)

    # The outputs start as NaN, so that an element which the kernel leaves unwritten is an error.
    outputs = [on_device(torch.full_like(tensor, math.nan)) for tensor in expected]
    launch_fused(step.call, [on_device(tensor) for tensor in inputs], outputs, sizes)
    return max(_relative_error(found, wanted) for found, wanted in zip(outputs, expected, strict=True))


def _busiest_steps(graphs: StageGraphs) -> dict[str, Step]:
    """Returns, for each kernel, the step with the most inputs and outputs in the last program of any part."""
    steps: list[Step] = []
    for part in graphs.bundle.manifest.parts.values():
        for run in part.programs[-1].runs:
            steps += graphs.of(part.stages[run.stage]).steps
    steps.sort(key=lambda step: len(step.node.inputs) + len(step.node.outputs))
    busiest = {}
    for step in steps:
        if step.call is not None and has_kernel(step.call):
            busiest[type(step.call.operator).__name__] = step  # it replaces a less busy one
    return busiest


def _noise(call: FusedCall, sizes: Sizes) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    inputs = []
    for name, value in call.inputs.items():
        spec = spec_of(value)
        tensor = torch.randn(spec.resolve(sizes), generator=generator, dtype=torch.float32, device="cpu")
        if name == "moments":  # means and then variances, which must be positive
            tensor[1] = tensor[1].abs() + 0.5
        if name == "mask":  # one halo line outside the frame, and one inside
            tensor = torch.tensor([0.0, 1.0], device="cpu").view_as(tensor)
        inputs.append(tensor.to(getattr(torch, spec.dtype)))
    return inputs


def _result_error(dtype: str, device: torch.device) -> float:
    """Returns the error of the kernel that stores a result. It must copy, clamp, and notice one infinity."""
    band = torch.linspace(-2, 2, 72, device="cpu").to(getattr(torch, dtype)).view(2, 1, 3, 3, 4)
    band[1, 0, 2, 1, 3] = math.inf
    result = torch.full_like(band, math.nan, device=device)
    not_finite = torch.zeros(1, dtype=torch.int32, device=device)
    store_result(result, band.to(device), (-1.0, 1.0), not_finite)
    if not_finite.item() != 1:
        return math.inf
    return _relative_error(result, band.clamp(-1, 1))


def _relative_error(found: Tensor, expected: Tensor) -> float:
    """Returns the error of the worst frame. Each has its own scale, since a time transform makes some much larger."""
    difference = (found.cpu().float() - expected.float()).abs().nan_to_num(nan=math.inf, posinf=math.inf)
    largest_difference = difference.flatten(1).amax(1)
    largest_value = expected.float().abs().flatten(1).amax(1).clamp_min(1e-30)
    return float((largest_difference / largest_value).max())


def _root_cause(error: BaseException) -> str:
    """Returns the innermost error's message. Triton wraps an error once for each function that it was compiling."""
    while error.__cause__ is not None:
        error = error.__cause__
    # The text of one of Triton's own errors starts with source code, so its message is taken from this attribute.
    message: str | None = getattr(error, "error_message", None)
    return message if message else brief(error)
