"""What the tracer records: the operators of each stage, and what the bands exchange after it."""

from dataclasses import dataclass, field

from halovae.bundle.manifest import Period
from halovae.bundle.traits import Padding
from halovae.exporters.ir.graph import Node, Value


@dataclass(frozen=True)
class Transfer:
    """In an exchange, each band offers its `source`, and receives `target` for its next stage."""

    source: Value
    target: Value


@dataclass(frozen=True)
class HaloTransfer(Transfer):
    before: bool  # whether the halo has a line before the band, as well as the one after it
    edge: Padding  # what stands in for a line outside the frame


@dataclass(eq=False)
class TracedStage:
    """The operators of one stage, and the exchange that follows them."""

    nodes: list[Node]
    sliced: bool = False  # its lines are independent, so a band may go through it in slices
    halos: list[HaloTransfer] = field(default_factory=list)
    moments: list[Transfer] = field(default_factory=list)
    gathers: list[Transfer] = field(default_factory=list)
    appends: list[Transfer] = field(default_factory=list)  # each source is the target of one of `gathers`
    period: Period | None = None  # in a delay line, the chunks that need the stage

    @property
    def transfers(self) -> list[Transfer]:
        return [*self.halos, *self.moments, *self.gathers]

    def reads(self, value: Value) -> bool:
        return any(value in node.inputs for node in self.nodes)

    def makes(self, value: Value) -> bool:
        return any(value in node.outputs for node in self.nodes)
