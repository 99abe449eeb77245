"""`halovae.check_family`: whether a model gives one result, however its clip and its frames are divided."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from halovae._util.arguments import check_type
from halovae.bundle.metrics import TOLERANCES, relative_error
from halovae.bundle.traits import PartName
from halovae.errors import CheckpointError, reporting_memory
from halovae.exporters.export import export
from halovae.models.nn.autoencoder import Autoencoder
from halovae.runtime.backends.names import TORCH
from halovae.runtime.vae import load
from halovae.tools.measuring import run_part

_LATENT_SIZE = (7, 4)  # three tiles of unequal heights
_LATENT_FRAMES = 6  # more than the programs that a part may have

# What each comparison suggests if it fails.
_CAUSES = {
    "eager chunks against the whole clip": (
        "a layer needs earlier frames that its state does not hold, or treats each chunk's first frame as the clip's"
    ),
    "a bundle against the whole clip": (
        "a layer does something that tracing cannot see, such as a branch on a size or a change made in place"
    ),
    "three tiles against one": "a layer mixes rows by other means than Conv, GroupNorm and attention",
}


@reporting_memory()
def check_family(model: Autoencoder) -> dict[str, float]:
    """Compares chunks with the whole clip, and three tiles with one, in float32 on the CPU. Use a narrow model.

    Returns each comparison's relative L2 error. Raises CheckpointError for one that rounding does not explain, or if
    the model cannot be exported.
    """
    check_type("model", model, Autoencoder, "an instance of a subclass of halovae.nn.Autoencoder")
    model = model.float_copy().cpu()
    errors = {}
    for part in model.parts:
        for comparison, result, expected in _comparisons(model, part):
            title = f"{part}: {comparison}"
            if result.shape != expected.shape:
                shapes = f"{tuple(result.shape)} and {tuple(expected.shape)}"
                raise CheckpointError(f"{title} gives the shapes {shapes}; {_CAUSES[comparison]}")
            errors[title] = relative_error(result, expected)
            if errors[title] > TOLERANCES["float32"]:
                raise CheckpointError(f"{title} is off by {errors[title]:.2g} (relative L2); {_CAUSES[comparison]}")
    return errors


def _comparisons(model: Autoencoder, part: PartName) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Yields each comparison's name, its result, and what that should be."""
    traits = model.traits
    latent_frames = 1 if traits.time_stride is None else traits.sample_length(_LATENT_FRAMES)
    shape = traits.input_shape(part, latent_frames, _LATENT_SIZE)
    x = 2 * torch.rand(shape, generator=torch.Generator().manual_seed(0)) - 1
    numbers = traits.sample_numbers(part)
    whole = model.run(part, x, **numbers)
    if not whole.isfinite().all() or whole.min() == whole.max():
        raise CheckpointError(f"the {part}'s result is constant or not finite, so it shows nothing; try `model.seed()`")
    if model.runs_in_chunks(part):
        yield "eager chunks against the whole clip", model.run_in_chunks(part, x, **numbers), whole

    with tempfile.TemporaryDirectory() as folder:
        bundle = export(model, Path(folder), dtype="float32", parts=[part])
        results = []
        for tiles in (1, 3):
            with load(bundle, backend=TORCH, device="cpu", tiles=tiles) as vae:
                results.append(run_part(vae, part, x))
    one_tile, three_tiles = results
    yield "a bundle against the whole clip", one_tile, whole
    yield "three tiles against one", three_tiles, one_tile
