"""Turns a manifest's JSON into a Manifest: it brings an older one up to date, and checks that its entries agree."""

from typing import Any

import msgspec

from halovae.bundle.manifest import Exchange, Manifest, Part, Program, Run, evaluate
from halovae.bundle.migrate import migrate_manifest
from halovae.bundle.traits import PartName, Traits

_UNIT_SIZES = {"h": 1, "w": 1, "full": 1, "n": 1, "t": 1}


def parse_manifest(content: dict[str, Any]) -> Manifest:
    """Returns the manifest, or raises ValueError. Buffers are sized from it, so a wrong shape must not pass."""
    migrate_manifest(content)
    manifest = msgspec.convert(content, Manifest)
    for name, part in manifest.parts.items():
        _check_programs(manifest, name, part)
        if part.still is not None:
            _check_programs(manifest, name, part.for_stills())
        _check_caches(part)
    return manifest


def _check_programs(manifest: Manifest, name: PartName, part: Part) -> None:
    for program in (*part.all_programs, *part.rare_openings):
        _check_steps(part, program)
        _check_halos(manifest, program)
        _check_input_and_output(manifest, name, program)
    _check_frames(manifest.traits, name, part)
    _check_long_programs(part)
    _check_stores(manifest.traits, name, part)


def _check_steps(part: Part, program: Program) -> None:
    """Checks that each step reads only tensors that exist by then, and that a run's are what its stage takes."""
    known = {program.input, *program.caches_in.values(), *program.numbers.values()}
    if program.mask is not None:
        known.add(program.mask)
    for step in program.steps:
        if isinstance(step, Run):
            _check_run(part, program, step)
        for name in step.inputs:
            if name not in known:
                raise ValueError(f"the {program.name} program reads {name!r} before any step makes it")
        known.update(step.outputs)
    for name in (program.output, *program.caches_out.values(), *program.stores.values()):
        if name not in known:
            raise ValueError(f"no step of the {program.name} program makes {name!r}")
    for name in known:
        if name not in program.tensors:
            raise ValueError(f"the {program.name} program states no shape for {name!r}")


def _check_halos(manifest: Manifest, program: Program) -> None:
    for halo in (halo for step in program.steps if isinstance(step, Exchange) for halo in step.halos):
        shape = program.tensors[halo.target].shape
        if len(shape) != 4 or shape[manifest.band_dim] != halo.before + halo.after:
            raise ValueError(f"the halo {halo.target!r} of the {program.name} program does not fit its tensor")


def _check_run(part: Part, program: Program, run: Run) -> None:
    if run.stage not in part.stages:
        raise ValueError(f"the {program.name} program runs the unknown stage {run.stage!r}")
    stage = part.stages[run.stage]
    inputs = tuple(program.tensors.get(name) for name in run.inputs)
    outputs = tuple(program.tensors.get(name) for name in run.outputs)
    if (inputs, outputs) != (stage.inputs, stage.outputs):
        raise ValueError(f"the tensors of the {program.name} program do not fit the stage {stage.title}")


def _check_input_and_output(manifest: Manifest, part: PartName, program: Program) -> None:
    traits = manifest.traits
    dtype = manifest.dtype if part == "decoder" else manifest.parts[part].dtype
    ends = (
        (program.input, program.input_frames, traits.input_channels(part), traits.input_scale(part)),
        (program.output, program.output_frames, traits.output_channels(part), traits.output_scale(part)),
    )
    for name, frames, channels, scale in ends:
        spec = program.tensors[name]
        expected = (dtype, frames, channels, scale, scale)
        found = (spec.dtype, *spec.resolve(_UNIT_SIZES))
        if found != expected:
            raise ValueError(f"{name!r} in the {part}'s {program.name} program must be {expected}, found {found}")


def _check_caches(part: Part) -> None:
    """Checks that each chunk reads just the caches that the one before leaves. The last program follows itself."""
    last = part.programs[-1]
    order = [*part.programs, last]
    for program in part.long_programs:
        order += [program, last]
    for program in (*part.openings, *part.rare_openings):
        if program.caches_in or _caches(program, program.caches_out) != _caches(last, last.caches_in):
            raise ValueError(f"the {program.name} program does not start a clip for the {last.name} program")
    left = _caches(last, last.caches_out) if part.delay else {}  # a delay line starts with whatever its memory holds
    for program in order:
        if _caches(program, program.caches_in) != left:
            raise ValueError(f"the {program.name} program does not read the caches that the chunk before it leaves")
        left = _caches(program, program.caches_out)


def _caches(program: Program, tensors: dict[str, str]) -> dict[str, tuple[object, ...]]:
    """Returns each cache's type and shape for one item, since only some of the programs may take batches."""
    specs = {cache: program.tensors[name] for cache, name in tensors.items()}
    return {cache: (spec.dtype, evaluate(spec.shape[0], _UNIT_SIZES), *spec.shape[1:]) for cache, spec in specs.items()}


def _check_long_programs(part: Part) -> None:
    last, shorter = part.programs[-1], 1
    for program in part.long_programs:
        length = part.length(program)
        is_multiple = program.frames == (length * last.input_frames, length * last.output_frames)
        if not is_multiple or length <= shorter or program.takes_batches != last.takes_batches:
            raise ValueError(f"the {program.name} program is not a longer form of the {last.name} program")
        shorter = length


def _check_stores(traits: Traits, name: PartName, part: Part) -> None:
    """Checks that all programs add to the same stores, and that the model limits their length."""
    specs = [
        {store: program.tensors[tensor] for store, tensor in program.stores.items()} for program in part.all_programs
    ]
    if any(each != specs[0] for each in specs) or (part.grows and traits.most_latent_frames(name) is None):
        raise ValueError("the programs' stores differ from each other, or have no limit")


def _check_frames(traits: Traits, name: PartName, part: Part) -> None:
    if traits.windows is not None:
        return  # a window's result is cut and blended, so its programs' frames do not add up to the clip's
    if traits.segmented is not None:
        programs = (*part.all_programs, *part.rare_openings)
        found = sorted(program.frames for program in programs if not program.caches_in)
        if found != [(each, traits.output_frames(name, each)) for each in traits.segmented.opening_lengths(name)]:
            raise ValueError(f"the {name} must have one program for each length of a segment")
        return
    frames_in = sum(program.input_frames for program in part.programs)
    frames_out = sum(program.output_frames for program in part.programs)
    expected = frames_in * (traits.time_stride or 1) if part.delay else traits.output_frames(name, frames_in)
    if frames_out != expected:
        raise ValueError(f"the {name}'s programs must make {expected} frames of {frames_in}, found {frames_out}")
