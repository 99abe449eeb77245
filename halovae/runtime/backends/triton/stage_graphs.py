"""A bundle's stages as this backend runs them: after all passes, and joined if asked. It needs no Triton."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

import onnx_ir as ir
from msgspec import structs

from halovae.bundle.dtypes import item_bytes
from halovae.bundle.folder import Bundle
from halovae.bundle.manifest import SPATIAL_WINOGRAD, Exchange, Manifest, Program, Run, Stage, evaluate
from halovae.bundle.traits import PartName
from halovae.runtime.backends.triton import winograd
from halovae.runtime.backends.triton.graph import StageGraph, read_stage_graph
from halovae.runtime.backends.triton.passes.joining import Join, find_join, handing_over, taking_over, with_inner_joins
from halovae.runtime.backends.triton.passes.rearranging import with_direct_delays, with_fewer_copies
from halovae.runtime.backends.triton.passes.tiling import with_tiled_filters
from halovae.runtime.backends.tuning import UNTUNED, Tuning
from halovae.runtime.planning.plan import JoinedPrograms

_SHARE_FOR_TILING = 1 / 8  # of the memory, that the growth of the weights may take
_SOME_SIZES = {"h": 64, "w": 64, "full": 64, "n": 1, "t": 1}


class JoinedStage(Stage, frozen=True, kw_only=True):
    """One of the manifest's stages, which takes work over from the stage before it or hands some to the next."""

    as_run: StageGraph


class StageGraphs:
    """Each graph is read when it is first asked for."""

    def __init__(self, bundle: Bundle, memory: int | None = None, tuning: Tuning = UNTUNED) -> None:
        """`memory` is the bytes that the VAE has on its device. With None, every wide filter is tiled."""
        self.bundle, self._memory, self.tuning = bundle, memory, tuning
        self._as_stored: dict[str, StageGraph] = {}  # by the stage's `graph`, like the next
        self._as_run: dict[str, StageGraph] = {}
        self._joined: dict[tuple[str, Join | None, Join | None], tuple[str, JoinedStage]] = {}  # each with its key

    def of(self, stage: Stage) -> StageGraph:
        if isinstance(stage, JoinedStage):
            return stage.as_run
        if stage.graph not in self._as_run:
            graph = self._tiled(stage) if stage.graph in self.tiled_files else self._stored(stage)
            self._as_run[stage.graph] = with_direct_delays(with_inner_joins(with_fewer_copies(graph)))
        return self._as_run[stage.graph]

    def _stored(self, stage: Stage) -> StageGraph:
        if stage.graph not in self._as_stored:
            self._as_stored[stage.graph] = read_stage_graph(self.bundle.graph_alone(stage))
        return self._as_stored[stage.graph]

    @cached_property
    def tiled_files(self) -> dict[str, set[str]]:
        """The weights' files that are tiled, by the `graph` of each stage that has any, as far as the memory allows."""
        by_stage: dict[str, set[str]] = {}
        chosen: set[str] = set()
        for stage in _stages_worth_tiling(self.bundle.manifest):
            files = self._files_to_tile(stage)
            growth = (winograd.TILED_GROWTH - 1) * sum(self.bundle.file_size(name) for name in chosen | files)
            if files and (self._memory is None or growth <= _SHARE_FOR_TILING * self._memory):
                by_stage[stage.graph] = files
                chosen |= files
        return by_stage

    def _tiled(self, stage: Stage) -> StageGraph:
        return with_tiled_filters(self._stored(stage), lambda widths: widths.is_tiled(self.tuning))

    def _files_to_tile(self, stage: Stage) -> set[str]:
        constants = [value.const_value for step in self._tiled(stage).steps for value, _ in step.tiled_filters]
        locations = tuple(str(constant.location) for constant in constants if isinstance(constant, ir.ExternalTensor))
        return {name for name in stage.weights if name.endswith(locations)}

    def tunable_widths(self) -> dict[str, bool]:
        if SPATIAL_WINOGRAD not in self.bundle.manifest.rewrites:
            return {}
        found = set()
        for part in self.bundle.manifest.parts.values():
            for stage in part.stages.values():
                graph = with_tiled_filters(self._stored(stage), lambda widths: True)
                found |= {winograd.widths_of(plain.node) for step in graph.steps for plain in step.plain_steps}
        tunable = [widths for widths in found if widths is not None and widths.can_be_tuned]
        return {str(widths): widths.is_tiled(self.tuning) for widths in sorted(tunable)}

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


def _stages_worth_tiling(manifest: Manifest) -> list[Stage]:
    """Returns those of the longest programs first, which do most of a clip, and then by the use of their weights."""
    if SPATIAL_WINOGRAD not in manifest.rewrites:
        return []
    least_item_bytes = min(map(item_bytes, manifest.dtypes.values()))
    least_bytes = (winograd.WIDE // 2) ** 2 * 9 * least_item_bytes  # a lighter stage's graph need not be read
    parts = manifest.parts.values()
    stages = [stage for part in parts for stage in part.stages.values()]
    stages = [stage for stage in stages if stage.conv_multiplications != 0 and stage.weight_bytes >= least_bytes]
    of_longest = {part.stages[run.stage].graph for part in parts for run in part.all_programs[-1].runs}

    def priority(stage: Stage) -> tuple[bool, float]:
        return stage.graph in of_longest, evaluate(stage.conv_multiplications, _SOME_SIZES) / stage.weight_bytes

    return sorted(stages, key=priority, reverse=True)
