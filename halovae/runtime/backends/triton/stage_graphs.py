"""A bundle's stages as this backend runs them: after all passes, and joined if asked. It needs no Triton."""

from collections.abc import Mapping
from functools import cached_property

from msgspec import structs

from halovae.bundle.folder import Bundle
from halovae.bundle.manifest import SPATIAL_WINOGRAD, Exchange, Program, Run, Stage
from halovae.runtime.backends import spatial_winograd
from halovae.runtime.backends.spatial_winograd import widths_of
from halovae.runtime.backends.triton.graph import StageGraph, read_stage_graph
from halovae.runtime.backends.triton.passes import tiling
from halovae.runtime.backends.triton.passes.delaying import with_direct_delays
from halovae.runtime.backends.triton.passes.joining import Join, find_join, handing_over, taking_over, with_inner_joins
from halovae.runtime.backends.triton.passes.rearranging import with_fewer_copies
from halovae.runtime.backends.tuning import UNTUNED, Tuning
from halovae.runtime.planning.footprint import VARIANT_MARK


class StageGraphs:
    """Each graph is read when it is first asked for."""

    def __init__(self, bundle: Bundle, memory: int | None = None, tuning: Tuning = UNTUNED) -> None:
        """`memory` is the bytes that the VAE has on its device. With None, every wide filter is tiled."""
        self.bundle, self._memory, self.tuning = bundle, memory, tuning
        self._is_tiled = spatial_winograd.ConvChoice(tuning)
        self._as_stored: dict[str, StageGraph] = {}  # by the stage's `graph`, like the next
        self._as_run: dict[str, StageGraph] = {}
        self._variants: dict[tuple[str, Join | None, Join | None], str] = {}  # the mark that each has after its names

    def of(self, stage: Stage) -> StageGraph:
        if stage.graph not in self._as_run:
            graph = self._stored(stage)
            if stage.graph in self.tiled_files:
                graph = tiling.with_tiled_filters(graph, self._is_tiled)
            self._as_run[stage.graph] = with_direct_delays(with_inner_joins(with_fewer_copies(graph)))
        return self._as_run[stage.graph]

    def _stored(self, stage: Stage) -> StageGraph:
        if stage.graph not in self._as_stored:
            self._as_stored[stage.graph] = read_stage_graph(self.bundle.graph_alone(stage))
        return self._as_stored[stage.graph]

    @cached_property
    def tiled_files(self) -> dict[str, set[str]]:
        """The weights' files that are tiled, for each stage that has any."""
        return spatial_winograd.choose_files(self.bundle, self._memory, self._files_to_tile)

    def _files_to_tile(self, stage: Stage) -> set[str]:
        tiled = tiling.with_tiled_filters(self._stored(stage), self._is_tiled)
        return spatial_winograd.files_of(stage, (constant for constant, _ in tiled.tiled_weights))

    def tunable_widths(self) -> dict[str, bool]:
        if SPATIAL_WINOGRAD not in self.bundle.manifest.rewrites:
            return {}
        convolutions = []
        for part in self.bundle.manifest.parts.values():
            for stage in part.stages.values():
                graph = tiling.with_tiled_filters(self._stored(stage), lambda node: widths_of(node) is not None)
                convolutions += [convolution.node for step in graph.steps for convolution, _ in step.tiled_convolutions]
        return self._is_tiled.by_widths(convolutions)

    def joined(self, program: Program, stages: Mapping[str, Stage]) -> tuple[Program, dict[str, Stage]]:
        """Returns a program with its stages joined wherever they can be, and the stages that it then runs."""
        joins = {}  # by the index of the exchange that each crosses
        for index in range(1, len(program.steps) - 1):
            before, step, after = program.steps[index - 1 : index + 2]
            if isinstance(before, Run) and isinstance(step, Exchange) and isinstance(after, Run):
                first, second = stages[before.stage], stages[after.stage]
                if not first.sliced and not second.sliced:
                    joins[index] = find_join(program, index, self.of(first), self.of(second))

        steps, joined_stages = [], {}
        for index, step in enumerate(program.steps):
            if isinstance(step, Run):
                step, stage = self._variant(
                    program, step, stages[step.stage], joins.get(index - 1), joins.get(index + 1)
                )
                joined_stages[step.stage] = stage
            steps.append(step)
        return structs.replace(program, steps=tuple(steps)), joined_stages

    def _variant(
        self, program: Program, run: Run, stage: Stage, before: Join | None, after: Join | None
    ) -> tuple[Run, Stage]:
        """Returns the run and the stage that take over from one join and hand over to another."""
        if before is None and after is None:
            return run, stage
        mark = self._variants.setdefault((stage.graph, before, after), f"{VARIANT_MARK}{len(self._variants)}")
        graph = self.of(stage)
        if after is not None:
            graph = handing_over(graph, after)
        if before is not None:
            graph = taking_over(graph, before)
            if before.residual is not None:
                run = structs.replace(run, inputs=(*run.inputs, before.residual))
        self._as_run.setdefault(stage.graph + mark, graph)
        inputs = tuple(program.tensors[name] for name in run.inputs)
        variant = structs.replace(stage, graph=stage.graph + mark, inputs=inputs)
        return structs.replace(run, stage=run.stage + mark), variant
