"""Joins an Epilogue with the Prologue that reads its result, so that the tensor between them need not be in memory.

Only a group norm needs all of that tensor first. Usually an exchange lies between the two. Then the first stage makes
only the lines that the band's neighbours get, and hands its products over. The second does the Epilogue's work inside
its Prologue. The products wait in torch's allocator, so this is for a rank of one band.
"""

from dataclasses import dataclass, replace

import onnx_ir as ir

from halovae.bundle.manifest import Exchange, Program, Run
from halovae.bundle.operators import Epilogue, Operator, Prologue
from halovae.runtime.backends.triton.graph import (
    EpilogueAndPrologue,
    EpilogueEdges,
    GraphStep,
    ShortcutEpilogue,
    StageGraph,
    compound_step,
)
from halovae.runtime.backends.triton.patterns import averaged_places
from halovae.runtime.backends.triton.repeats import most_repeats

_MOST_FRAMES = 4  # of one repeat of a joined kernel, whose threads hold the products of them all


def with_inner_joins(graph: StageGraph) -> StageGraph:
    """Joins those that lie in one stage."""
    for prologue in list(graph.steps):
        if isinstance(prologue.operator, Prologue):
            epilogue = graph.maker_for_one_reader(prologue.inputs[0])
            if epilogue is not None and _fit_one_kernel(epilogue.operator, prologue.operator):
                graph = graph.with_compound(_joined_step(epilogue, prologue, keeps_result=False))
    return graph


@dataclass(frozen=True)
class Join:
    epilogue: GraphStep
    prologue: GraphStep
    keeps_result: bool  # something besides the Prologue reads the Epilogue's result
    residual: str | None  # the program's name for the Epilogue's residual, if that comes from outside the first stage

    @property
    def handed_over(self) -> list[ir.Value]:
        """The Epilogue's inputs that the first stage has made."""
        return [value for value in self.epilogue.inputs if value.producer() is not None]


def find_join(program: Program, index: int, first: StageGraph, second: StageGraph) -> Join | None:
    """Returns the join across the exchange that is step `index` of the program, if the stages around it allow one."""
    first_run, exchange, second_run = program.steps[index - 1 : index + 2]
    assert isinstance(first_run, Run) and isinstance(exchange, Exchange) and isinstance(second_run, Run)
    if len(exchange.halos) != 1 or not exchange.halos[0].is_thin or exchange.needs_all_bands:
        return None
    if first_run.period != second_run.period:  # one would run without the other
        return None
    name = exchange.halos[0].source
    if exchange.halos[0].edge != "zeros" or name not in first_run.outputs or name not in second_run.inputs:
        return None
    if name in program.caches_out.values():
        return None

    result = first.outputs[first_run.outputs.index(name)]
    epilogue = first.maker(result)
    if epilogue is None or first.readers(result) or not all(_can_wait(value, first) for value in epilogue.inputs):
        return None
    x = second.inputs[second_run.inputs.index(name)]
    prologue, *other_readers = second.readers(x)
    if not isinstance(prologue.operator, Prologue) or not _fit_one_kernel(epilogue.operator, prologue.operator):
        return None
    if prologue.operator.halo_axis == 0 or prologue.inputs[0] is not x:
        return None

    outer_inputs = [value for value in epilogue.inputs if value in first.inputs]
    assert epilogue.call is not None
    if outer_inputs not in ([], [epilogue.call.inputs.get("residual")]):
        return None
    residual = first_run.inputs[first.inputs.index(outer_inputs[0])] if outer_inputs else None
    if residual in program.caches_in.values():
        return None  # its room is free once the first stage has run
    is_read_later = name == program.output or any(name in step.inputs for step in program.steps[index + 2 :])
    return Join(epilogue, prologue, is_read_later or bool(other_readers), residual)


def _fit_one_kernel(first: Operator | None, second: Prologue) -> bool:
    if not isinstance(first, Epilogue) or first.groups or second.norm == "group":
        return False
    if isinstance(first, ShortcutEpilogue) and len(averaged_places(first.shortcut)) > 1:
        return False  # the loads of its means would leave the Prologue too few registers
    return second.frames // most_repeats(first, second) <= _MOST_FRAMES


def _can_wait(value: ir.Value, graph: StageGraph) -> bool:
    """Whether a tensor can outlive its stage. A view or an output lies in a buffer that the next stage may reuse."""
    maker = graph.maker(value)
    return maker is None or (maker.kind != "view" and not value.is_graph_output())


def handing_over(graph: StageGraph, join: Join) -> StageGraph:
    """Returns the first stage of a join."""
    call, prologue = join.epilogue.call, join.prologue.operator
    assert call is not None and isinstance(call.operator, Epilogue) and isinstance(prologue, Prologue)
    operator = EpilogueEdges(call.operator, prologue.halo_axis)
    edges = compound_step(operator, call.inputs, call.outputs, [join.epilogue])
    steps = [edges if step is join.epilogue else step for step in graph.steps]
    return replace(graph, steps=steps, handed_over=join.handed_over)


def taking_over(graph: StageGraph, join: Join) -> StageGraph:
    """Returns the second stage of a join. If the join names a residual, that is one more input."""
    # The two stages may be one graph, so the second gets values of its own.
    own = {
        value: ir.Value(type=value.type, shape=value.shape, const_value=value.const_value)
        for value in join.epilogue.inputs
    }
    epilogue = join.epilogue.renamed(own | {join.epilogue.outputs[0]: join.prologue.inputs[0]})
    both = _joined_step(epilogue, join.prologue, join.keeps_result)
    assert both.call is not None
    return replace(
        graph,
        inputs=graph.inputs if join.residual is None else [*graph.inputs, both.call.inputs["residual"]],
        steps=[both if step is join.prologue else step for step in graph.steps],
        taken_over=[own[value] for value in join.handed_over],
    )


def _joined_step(epilogue: GraphStep, prologue: GraphStep, keeps_result: bool) -> GraphStep:
    first, second = epilogue.call, prologue.call
    assert first is not None and isinstance(first.operator, Epilogue)
    assert second is not None and isinstance(second.operator, Prologue)
    inputs = first.inputs | {name: value for name, value in second.inputs.items() if name != "x" or keeps_result}
    operator = EpilogueAndPrologue(first.operator, second.operator)
    return compound_step(operator, inputs, second.outputs, [epilogue, prologue])
