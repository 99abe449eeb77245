"""Writes a traced chunk as a program: the stages to run, and the exchanges between them."""

from collections.abc import Sequence

from halovae.bundle.manifest import Exchange, Halo, Program, Run, Stage
from halovae.exporters.ir.graph import Node, Value, needed_nodes
from halovae.exporters.ir.weights import WeightStore
from halovae.exporters.trace.chunks import TracedChunk
from halovae.exporters.trace.tracer import TracedStage
from halovae.exporters.write.stages import write_stage


class _TensorNames:
    """Names a program's tensors in the order in which they are first asked for."""

    def __init__(self) -> None:
        self.by_value: dict[Value, str] = {}

    def of(self, value: Value) -> str:
        return self.by_value.setdefault(value, f"t{len(self.by_value)}")

    def of_all(self, values: Sequence[Value]) -> tuple[str, ...]:
        return tuple(self.of(value) for value in values)


def write_program(name: str, chunk: TracedChunk, store: WeightStore) -> tuple[Program, dict[str, Stage]]:
    """Writes a chunk's stages into the store, and returns its program and those stages by their keys."""
    tracer, caches_out = chunk.tracer, _exclusive_caches(chunk)
    names = _TensorNames()
    stages: dict[str, Stage] = {}

    # The walk goes from the end backwards, and keeps only what a later step needs.
    wanted = {chunk.output, *caches_out.values()}
    steps_backwards: list[Run | Exchange] = []
    for traced in reversed(tracer.stages):
        if traced.exchanged:
            wanted.update(item.source for item in traced.exchanged)
            steps_backwards.append(_exchange(traced, names))
        outputs = [value for node in traced.nodes for value in node.outputs if value in wanted]
        nodes = needed_nodes(traced.nodes, outputs)
        if nodes:
            inputs = _inputs(nodes)
            wanted.update(inputs)
            key, stage = write_stage(store, nodes, inputs, outputs, sliced=traced.sliced)
            stages[key] = stage
            steps_backwards.append(Run(key, names.of_all(inputs), names.of_all(outputs), traced.period))

    input_name, output_name = names.of(chunk.input), names.of(chunk.output)
    probes = {}
    for value, tensor_name in names.by_value.items():
        if value.layer and value not in caches_out.values():
            probes[tensor_name] = value.layer
    program = Program(
        name=name,
        frames=(chunk.input_frames, chunk.result.frame_count),
        input=input_name,
        output=output_name,
        tensors={tensor_name: value.spec for value, tensor_name in names.by_value.items()},
        steps=tuple(reversed(steps_backwards)),
        caches_in={path: names.by_value[value] for path, value in chunk.caches_in.items()},
        caches_out={path: names.by_value[value] for path, value in caches_out.items()},
        mask=names.by_value.get(tracer.mask),
        probes=probes,
        numbers={name: names.by_value[value] for name, value in tracer.numbers.items() if value in names.by_value},
        stores={name: names.by_value[value] for name, value in tracer.stores.items()},
    )
    return program, stages


def _exclusive_caches(chunk: TracedChunk) -> dict[str, Value]:
    """Returns each new cache as an output that has no other use, so that it can be written straight into its bank.

    Where a value has another use, a copy of it is appended to the first stage that holds it.
    """
    sent = {item.source for stage in chunk.tracer.stages for item in stage.exchanged}
    caches: dict[str, Value] = {}
    for path, value in chunk.caches_out.items():
        home = next(stage for stage in chunk.tracer.stages if stage.makes(value) or stage.reads(value))
        is_read_elsewhere = any(stage.reads(value) for stage in chunk.tracer.stages if stage is not home)
        has_other_use = is_read_elsewhere or value in sent or value is chunk.output or value in caches.values()
        if home.makes(value) and not has_other_use:
            caches[path] = value
        else:
            caches[path] = Value(value.dtype, value.shape)
            home.nodes.append(Node("Identity", inputs=[value], outputs=[caches[path]], attributes={}, layer=""))
    return caches


def _exchange(stage: TracedStage, names: _TensorNames) -> Exchange:
    return Exchange(
        halos=tuple(Halo(names.of(halo.source), names.of(halo.target), halo.before, halo.edge) for halo in stage.halos),
        moments={names.of(item.source): names.of(item.target) for item in stage.moments},
        gathers={names.of(item.source): names.of(item.target) for item in stage.gathers},
        appends={names.of(item.source): names.of(item.target) for item in stage.appends},
    )


def _inputs(nodes: Sequence[Node]) -> list[Value]:
    """Returns the values that the nodes read and do not make, apart from constants, in the order of first use."""
    made = {value for node in nodes for value in node.outputs}
    read = [value for node in nodes for value in node.inputs]
    return [value for value in dict.fromkeys(read) if value.weight is None and value not in made]
