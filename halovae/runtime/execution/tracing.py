"""What `VAE.trace` tells its hook about each step of a chunk."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor

from halovae.bundle.manifest import Program, Sizes
from halovae.bundle.traits import PartName
from halovae.runtime.execution.binding import CallTensors
from halovae.runtime.execution.memory import ClipState
from halovae.runtime.planning.instructions import Instruction, RunStage, communication_of
from halovae.runtime.planning.plan import RankPlan


@dataclass(frozen=True)
class StageCall:
    """One stage on one band. The tensors are the runtime's own memory, and are valid only until the hook returns."""

    stage: str  # its hash, which is its key in the manifest
    lines: range  # the band's latent lines
    sizes: Sizes  # the values of the manifest's symbols
    inputs: dict[str, Tensor]  # by their names in the program
    outputs: dict[str, Tensor]


@dataclass(frozen=True)
class Step:
    """Something that a rank has just done for a chunk."""

    kind: Literal["stage", "exchange", "copy"]  # an exchange is two steps: its start, and the wait for it
    title: str | None  # None for a copy
    part: PartName
    chunk: int
    seconds: float
    call: StageCall | None = None  # for a stage
    latents: range = range(0)  # the clip's latent frames that the chunk covers, for a model that runs chunk by chunk


TraceHook: TypeAlias = Callable[[Step], object]


def title_of(plan: RankPlan, instruction: Instruction) -> str | None:
    """Returns the name of a stage or an exchange, for profiles."""
    if isinstance(instruction, RunStage):
        return plan.stages[instruction.run.stage].title
    communication = communication_of(instruction)
    return None if communication is None else f"exchange before {communication.title}"


def run_traced(
    state: ClipState, program: Program, instruction: Instruction, action: Callable[[], Any], device: torch.device
) -> Step | None:
    """Runs an instruction with nothing else on the device, so that its time is its own. A stage may be left out."""
    started = synchronized_clock(device)
    tensors = action()
    seconds = synchronized_clock(device) - started

    title, part = title_of(state.plan, instruction), state.plan.request.part
    latents = range(state.steps_done, state.steps_done + state.plan.part.length(program))
    if isinstance(instruction, RunStage):
        if tensors is None:
            return None
        call = _stage_call(state.plan, instruction, tensors, latents.stop)
        return Step("stage", title, part, state.chunk_index, seconds, call, latents)
    kind: Literal["exchange", "copy"] = "copy" if communication_of(instruction) is None else "exchange"
    return Step(kind, title, part, state.chunk_index, seconds, None, latents)


def synchronized_clock(device: torch.device) -> float:
    """Waits for the device to finish its work, and returns the time in seconds."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()


def _stage_call(plan: RankPlan, call: RunStage, tensors: CallTensors, frames_so_far: int) -> StageCall:
    return StageCall(
        plan.exported_key(call.run.stage),
        call.lines,
        {**plan.geometry.sizes(plan.manifest, len(call.lines)), "t": frames_so_far},
        inputs=dict(zip(call.run.inputs, tensors.inputs, strict=True)),
        outputs=dict(zip(call.run.outputs, tensors.outputs, strict=True)),
    )
