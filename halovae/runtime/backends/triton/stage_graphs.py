"""A bundle's stages as this backend runs them: after all passes, and joined if asked. It needs no Triton."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

from msgspec import structs

from halovae.bundle.folder import Bundle
from halovae.bundle.manifest import SPATIAL_WINOGRAD, Exchange, Program, Run, Stage
from halovae.bundle.traits import PartName
from halovae.runtime.backends.triton.graph import StageGraph, read_stage_graph
from halovae.runtime.backends.triton.passes import tiling
from halovae.runtime.backends.triton.passes.joining import Join, find_join, handing_over, taking_over, with_inner_joins
from halovae.runtime.backends.triton.passes.rearranging import with_direct_delays, with_fewer_copies
from halovae.runtime.backends.triton.winograd import ConvChoice, choose_files, files_of, widths_of
from halovae.runtime.backends.tuning import UNTUNED, Tuning
from halovae.runtime.planning.plan import JoinedPrograms


class JoinedStage(Stage, frozen=True, kw_only=True):
    """One of the manifest's stages, which takes work over from the stage before it or hands some to the next."""

    as_run: StageGraph


class StageGraphs:
    """Each graph is read when it is first asked for."""

    def __init__(self, bundle: Bundle, memory: int | None = None, tuning: Tuning = UNTUNED) -> None:
        """`memory` is the bytes that the VAE has on its device. With None, every wide filter is tiled."""
        self.bundle, self._memory, self.tuning = bundle, memory, tuning
        self._is_tiled = ConvChoice(tuning)
        self._as_stored: dict[str, StageGraph] = {}  # by the stage's `graph`, like the next
        self._as_run: dict[str, StageGraph] = {}
        self._joined: dict[tuple[str, Join | None, Join | None], tuple[str, JoinedStage]] = {}  # each with its key

    def of(self, stage: Stage) -> StageGraph:
        if isinstance(stage, JoinedStage):
            return stage.as_run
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
        return choose_files(self.bundle, self._memory, self._files_to_tile)

    def _files_to_tile(self, stage: Stage) -> set[str]:
        tiled = tiling.with_tiled_filters(self._stored(stage), self._is_tiled)
        return files_of(stage, (constant for constant, _ in tiled.tiled_weights))

    def tunable_widths(self) -> dict[str, bool]:
        if SPATIAL_WINOGRAD not in self.bundle.manifest.rewrites:
            return {}
        convolutions = []
        for part in self.bundle.manifest.parts.values():
            for stage in part.stages.values():
                graph = tiling.with_tiled_filters(self._stored(stage), lambda node: widths_of(node) is not None)
                convolutions += [convolution.node for step in graph.steps for convolution, _ in step.tiled_convolutions]
        return self._is_tiled.by_widths(convolutions)

    def joined(self, part: PartName, programs: Iterable[Program]) -> JoinedPrograms:
        """Returns some of a part's programs with their stages joined wherever they can be."""
        exported = self.bundle.manifest.parts[part].stages
        by_name, stages, exported_keys = {}, {}, {}
        for program in programs:
            joins, steps = self._joins(program, exported), []
            for index, step in enumerate(program.steps):
                if isinstance(step, Run):
                    key, stage = step.stage, exported[step.stage]
                    before, after = joins.get(index - 1), joins.get(index + 1)
                    if before is not None or after is not None:
                        step, stage = self._joined_run(program, step, stage, before, after)
                        exported_keys[step.stage] = key
                    stages[step.stage] = stage
                steps.append(step)
            by_name[program.name] = structs.replace(program, steps=tuple(steps))
        return JoinedPrograms(by_name, stages, exported_keys)

    def _joins(self, program: Program, stages: Mapping[str, Stage]) -> dict[int, Join | None]:
        """Returns the join across each exchange that lies between two stages, by the exchange's index."""
        joins = {}
        for index in range(1, len(program.steps) - 1):
            before, step, after = program.steps[index - 1 : index + 2]
            if isinstance(before, Run) and isinstance(step, Exchange) and isinstance(after, Run):
                first, second = stages[before.stage], stages[after.stage]
                if not first.sliced and not second.sliced:
                    joins[index] = find_join(program, index, self.of(first), self.of(second))
        return joins

    def _joined_run(
        self, program: Program, run: Run, stage: Stage, before: Join | None, after: Join | None
    ) -> tuple[Run, Stage]:
        """Returns the run and the stage that take over from one join and hand over to another."""
        inputs = run.inputs if before is None or before.residual is None else (*run.inputs, before.residual)
        if (run.stage, before, after) not in self._joined:
            graph = self.of(stage)
            if after is not None:
                graph = handing_over(graph, after)
            if before is not None:
                graph = taking_over(graph, before)
            fields: dict[str, Any] = structs.asdict(stage) | {"inputs": tuple(program.tensors[name] for name in inputs)}
            new_key = f"{run.stage}, joined {len(self._joined)}"
            self._joined[run.stage, before, after] = new_key, JoinedStage(**fields, as_run=graph)
        key, joined_stage = self._joined[run.stage, before, after]
        return structs.replace(run, stage=key, inputs=inputs), joined_stage
