"""The quick check at load. Each kernel runs one of the bundle's fused operators, and must match its body."""

import math
from functools import partial

import onnx_ir as ir
import torch
from torch import Tensor, fx

from halovae._util.devices import as_current_gpu
from halovae.bundle.graphs import attributes_of, spec_of
from halovae.bundle.manifest import Sizes
from halovae.runtime.backends.base import KernelCheckError
from halovae.runtime.backends.torch.operators import conv, translate
from halovae.runtime.backends.torch.weights import read_tensor
from halovae.runtime.backends.triton.graph import EpilogueAndPrologue, EpilogueEdges, GraphStep, TiledFilter
from halovae.runtime.backends.triton.kernels.common import empty, root_cause
from halovae.runtime.backends.triton.kernels.copy import store_result
from halovae.runtime.backends.triton.stage import KERNELS, fused_function
from halovae.runtime.backends.triton.stage_graphs import StageGraphs
from halovae.runtime.backends.triton.winograd import tiled_weights
from halovae.runtime.backends.tuning import UNTUNED, Tuning

# The greatest error allowed, relative to the greatest value. A body rounds some values twice, and a kernel only once.
_TOLERANCES = {"float32": 2e-5, "float16": 4e-3, "bfloat16": 3e-2}
# Winograd's transforms along three axes amplify the rounding of operands and products: float16 in both half types.
_TILED_TOLERANCES = {"float32": 1e-4, "float16": 3e-2, "bfloat16": 3e-2}
_SMALL_SIZES = {"h": 2, "w": 3, "full": 4, "n": 1, "t": 1}


def check_kernels(graphs: StageGraphs, device: torch.device) -> dict[str, float]:
    """Returns each kernel's error, by the name of its operator. Raises KernelCheckError if any kernel fails."""
    errors: dict[str, float] = {}
    for dtype in sorted(set(graphs.bundle.manifest.dtypes.values())):
        for name, error in _check_in(dtype, graphs, device).items():
            errors[name] = max(error, errors.get(name, 0.0))
    return errors


def _check_in(dtype: str, graphs: StageGraphs, device: torch.device) -> dict[str, float]:
    if dtype not in _TOLERANCES:
        raise KernelCheckError(f"the kernels compute in float32, so they cannot run a bundle in {dtype}")
    steps = _busiest_steps(graphs, dtype).items()
    least = max(part.min_side for part in graphs.bundle.manifest.parts.values())
    sizes = _SMALL_SIZES | {side: max(_SMALL_SIZES[side], least) for side in ("h", "w", "full")}
    measurements = {name: partial(kernel_error, step, sizes, device, graphs.tuning) for name, step in steps}
    measurements["result"] = partial(_result_error, dtype, device)

    errors = {}
    for name, measure in measurements.items():
        try:
            with as_current_gpu(device), torch.autocast(device.type, enabled=False):
                error = measure()
        except torch.OutOfMemoryError:
            raise  # it is no fault of the kernel's
        except Exception as raised:
            raise KernelCheckError(f"the {name} kernel does not run on {device}: {root_cause(raised)}") from raised
        tolerance = _TILED_TOLERANCES[dtype] if name == TiledFilter.__name__ else _TOLERANCES[dtype]
        if math.isnan(error) or error > tolerance:
            raise KernelCheckError(
                f"the {name} kernel is off by {error:.1e} from its definition on {device}, "
                f"where {dtype} allows {tolerance:.0e}"
            )
        errors[name] = error
    return errors


def kernel_error(step: GraphStep, sizes: Sizes, device: torch.device, tuning: Tuning = UNTUNED) -> float:
    """Returns how far a launch on seeded noise is from the operator's body, which torch computes on the CPU.

    For a compound, the reference is the bodies and the convolutions that it stands for, one after another.
    """
    assert step.call is not None
    generator = torch.Generator().manual_seed(0)
    values: dict[ir.Value, Tensor] = {}
    filters = []
    for plain in step.plain_steps or [step]:
        if plain.call is None:
            filters.append(_noise("filter", plain.inputs[1], sizes, generator))
            x = values[plain.inputs[0]]  # it is convolved in float32: a CPU may have no fast kernel for the half types
            values[plain.outputs[0]] = conv(x.float(), filters[-1].float(), **attributes_of(plain.node)).to(x.dtype)
            continue
        for name, value in plain.call.inputs.items():
            if value not in values:
                values[value] = _noise(name, value, sizes, generator)
        graph, constants = translate(plain.call.body())
        body = fx.GraphModule(torch.nn.Module(), graph)
        results = body(*map(read_tensor, constants), *(values[value] for value in plain.inputs))
        values.update(zip(plain.outputs, results, strict=True))

    def on_device(tensor: Tensor) -> Tensor:
        return empty(tensor.shape, tensor.dtype, device, step.channels_last).copy_(tensor)

    # The outputs start as NaN, so that an element which the kernel leaves unwritten is an error.
    def unwritten(tensor: Tensor) -> Tensor:
        return on_device(torch.full_like(tensor, math.nan))

    inputs = {name: on_device(values[value]) for name, value in step.call.inputs.items() if value in values}
    for index, filter in enumerate(filters):
        inputs[f"filter{index}"], inputs[f"scale{index}"] = tiled_weights(filter.to(device))
    outputs = [unwritten(values[value]) for value in step.outputs]
    pairs = [(output, values[value]) for output, value in zip(outputs, step.outputs, strict=True)]
    if isinstance(step.operator, EpilogueAndPrologue) and "x" in step.call.inputs:
        x = values[step.call.inputs["x"]]
        inputs["x"] = unwritten(x)
        pairs.append((inputs["x"], x))
    fused_function(step.call, tuning)([inputs[name] for name in step.call.inputs], outputs, sizes)
    if isinstance(step.operator, EpilogueEdges):
        edges = (slice(None),) * step.operator.axis + ([0, -1],)
        pairs = [(found[edges], expected[edges]) for found, expected in pairs]
    return max(_relative_error(found, expected) for found, expected in pairs)


def _busiest_steps(graphs: StageGraphs, dtype: str) -> dict[str, GraphStep]:
    """Returns, for each kernel, the step with the most inputs and outputs in the last program of any such part."""
    steps: list[GraphStep] = []
    for name, part in graphs.bundle.manifest.parts.items():
        if part.dtype != dtype:
            continue
        last = part.programs[-1]
        joined_stages = graphs.joined(name, [last]).stages
        for stage in (*part.stages_of([last]).values(), *joined_stages.values()):
            steps += graphs.of(stage).steps
    steps.sort(key=lambda step: len(step.inputs) + len(step.outputs))
    # Each step replaces a less busy one of its kind.
    return {type(step.operator).__name__: step for step in steps if type(step.operator) in KERNELS}


def _noise(name: str, value: ir.Value, sizes: Sizes, generator: torch.Generator) -> Tensor:
    spec = spec_of(value)
    tensor = torch.randn(spec.resolve(sizes), generator=generator, dtype=torch.float32, device="cpu")
    if name == "moments":  # means and then variances, which must be positive
        tensor[1] = tensor[1].abs() + 0.5
    if name == "mask":  # one halo line outside the frame, and one inside
        tensor = torch.tensor([0.0, 1.0], device="cpu").view_as(tensor)
    if name in ("step", "flush"):  # they count chunks
        tensor = torch.ones_like(tensor)
    if name == "filter":
        tensor /= math.sqrt(tensor[0].numel())
    return tensor.to(getattr(torch, spec.dtype))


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
