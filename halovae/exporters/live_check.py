"""Checks that a live module computes what its weights and its config say, since nothing else of it is exported."""

import logging
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from halovae.bundle.metrics import relative_error
from halovae.bundle.traits import PartName, Tiling
from halovae.errors import CheckpointError
from halovae.models.nn.autoencoder import Autoencoder
from halovae.models.source_module import SourceModule

log = logging.getLogger("halovae")

_TOLERANCE = 1e-3  # relative L2. Both sides run in float32, where rounding gives about 1e-6.


def check_live_module(
    module: nn.Module, model: Autoencoder, parts: Iterable[PartName], overrides: Mapping[str, Any]
) -> dict[PartName, tuple[Tensor, Tensor]]:
    """Raises CheckpointError unless `model`, which was loaded from `module`, gives the module's own results.

    Returns the input and the module's result for each part that could be checked.
    """
    samples: dict[PartName, tuple[Tensor, Tensor]] = {}
    source = SourceModule(module, model.traits)
    is_tiling_overridden = any(key.startswith("tile_") for key in overrides)
    if model.traits.tiling is not None and not is_tiling_overridden:
        _check_tiling(source, model.traits.tiling)
    for part in parts:
        try:
            x, expected = source.run_small(part, moments=samples["encoder"][1] if "encoder" in samples else None)
        except CheckpointError as error:
            log.warning("the %s is exported from its weights alone, and is not checked: %s", part, error)
            continue
        samples[part] = (x, expected)
        result = model.float_copy().run(part, x, **model.traits.sample_numbers(part))
        if result.shape == expected.shape:
            error_size = relative_error(result, expected)
            if error_size <= _TOLERANCE:
                continue
            difference = f"is off by {error_size:.2g} (relative L2)"
        else:
            difference = f"has the shape {tuple(result.shape)}, not {tuple(expected.shape)}"
        raise CheckpointError(
            f"this {source.name} does something that its weights and config do not describe: an export of its {part} "
            f"{difference}. Undo any changed padding mode, patched layer or hook, or give what differs in `config`. "
            "To export the weights alone, save its state dict and export that file"
        )
    return samples


def _check_tiling(source: SourceModule, tiling: Tiling) -> None:
    """Refuses a module whose tiles have been changed. A small input is a single tile, and so cannot show that."""
    expected_settings = {
        "use_tiling": True,
        "tile_sample_min_height": tiling.side,
        "tile_sample_min_width": tiling.side,
        "tile_sample_min_overlap_height": tiling.overlap,
        "tile_sample_min_overlap_width": tiling.overlap,
    }
    for name, expected in expected_settings.items():
        found = getattr(source.module, name, expected)
        if found != expected:
            raise CheckpointError(
                f"this {source.name} has {name} = {found}, and an export would have {expected}, as the model was "
                "trained; set it back"
            )
