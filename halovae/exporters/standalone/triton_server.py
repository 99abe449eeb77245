"""Makes an image model's standalone folder a model repository of Triton Inference Server. Each part is a model."""

import shutil
from importlib.resources import files
from pathlib import Path

import jinja2

from halovae.bundle.traits import PartName, Traits

MAX_BATCH = 4
_CONFIG = "config.pbtxt"
_DATA_TYPES = {"float32": "TYPE_FP32", "float16": "TYPE_FP16", "bfloat16": "TYPE_BF16"}


def can_be_served(traits: Traits) -> bool:
    """Whether one call of one graph, with nothing but a batch of pictures, gives the model's result."""
    return traits.is_image_model and traits.tiling is None and not traits.takes_timestep


def served_copies(graph: Path, part: PartName) -> dict[Path, Path]:
    """Returns where the server looks for a part's first graph, and for its weights if they have a file of their own."""
    version = graph.parent / part / "1"
    weights = graph.with_name(f"{graph.name}.data")
    return {graph: version / "model.onnx"} | ({weights: version / weights.name} if weights.exists() else {})


def write_served_model(graph: Path, part: PartName, dtype: str, traits: Traits) -> None:
    """Writes the part's model beside `graph`, which is its first."""
    copies = served_copies(graph, part)
    copies[graph].parent.mkdir(parents=True)
    if len(copies) == 1:
        _link_or_copy(graph, copies[graph])
    else:  # ONNX refuses weights that lie behind a link
        for source, target in copies.items():
            shutil.copyfile(source, target)

    source_text = (files("halovae.exporters.standalone") / f"{_CONFIG}.jinja").read_text()
    config = jinja2.Template(source_text, keep_trailing_newline=True).render(
        part=part,
        title=" ".join(traits.title.split()),  # it stands in a comment of one line
        max_batch=MAX_BATCH,
        data_type=_DATA_TYPES[dtype],
        input_channels=traits.input_channels(part),
        output_channels=traits.output_channels(part),
    )
    (graph.parent / part / _CONFIG).write_text(config, encoding="utf-8")


def _link_or_copy(source: Path, target: Path) -> None:
    """A hard link takes no room. Unlike a symbolic one, it survives any copy or upload of the model's folder."""
    try:
        target.hardlink_to(source)
    except OSError:  # the file system has none
        shutil.copyfile(source, target)
