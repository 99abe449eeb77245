"""What a request asks of the ranks, whatever its input: which part runs, and what becomes of the result."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from halovae.bundle.traits import PartName
from halovae.runtime.execution.executor import Executor
from halovae.runtime.planning.division import Division
from halovae.runtime.ranks.gathering import Gather
from halovae.runtime.requests.band_runner import BandRunner
from halovae.runtime.requests.chunk_runner import ChunkRunner
from halovae.runtime.requests.frames import FrameFormat, Output, frame_format
from halovae.runtime.requests.inputs import latent_size_of
from halovae.runtime.requests.tile_runner import TileRunner
from halovae.runtime.requests.timeline import CausalTimeline, Timeline
from halovae.runtime.requests.windows import DecoderWindows, EncoderWindows


@dataclass(frozen=True)
class Task:
    executor: Executor
    division: Division
    loaded_gather: Gather
    part: PartName
    output: Output
    is_stream: bool
    intent: Mapping[str, Any]  # what must be the same on all ranks
    timestep: float | None = None

    @property
    def dtype(self) -> torch.dtype:
        return self.executor.dtypes[self.part]

    def gather(self, is_followed: bool) -> Gather:
        """Ranks that follow have no caller to give a result to."""
        return "rank0" if is_followed else self.loaded_gather

    def gives_result_to(self, rank: int, is_followed: bool) -> bool:
        return rank == 0 or self.gather(is_followed) != "rank0"

    def frame_format(self) -> FrameFormat | None:
        """Returns None if the result is to stay in floats."""
        return frame_format(self.executor.manifest.traits, self.part) if self.output == "uint8" else None

    def new_timeline(self, longest: Callable[[], int], is_still: bool = False) -> Timeline:
        """Chooses how time is divided. `longest()` gives the steps that a chunk may have."""
        manifest = self.executor.manifest
        if manifest.traits.windows is None:
            return CausalTimeline(manifest.traits, self.part, self.executor.part_for(self.part, is_still), longest)
        return EncoderWindows(manifest.traits) if self.part == "encoder" else DecoderWindows(manifest.traits)

    def new_runner(self, is_followed: bool) -> ChunkRunner:
        """Chooses how space is divided."""
        gather = self.gather(is_followed)
        if self.division.uses_grid:
            return TileRunner(self.executor, self.division, self.part, gather, self.timestep or 0.0)
        settings = (self.is_stream, self.frame_format(), self.timestep or 0.0)
        return BandRunner(self.executor, self.division, self.part, gather, *settings)

    def finished(self, output: Tensor) -> Tensor:
        """Converts what a grid has made, which must be blended in floats first. Bands are converted on their ranks."""
        format = self.frame_format()
        return output if format is None or output.dtype == torch.uint8 else format.as_frames(output)

    def new_result(self, clips: Tensor, device: torch.device, is_followed: bool) -> Tensor | None:
        """Returns an empty (B, C, T, H, W) for all that this rank gets of whole clips, or None if that is nothing."""
        manifest, rank = self.executor.manifest, self.executor.link.rank
        if not self.gives_result_to(rank, is_followed):
            return None
        traits, part = manifest.traits, self.part
        rows, columns = latent_size_of(traits, part, clips)
        if self.gather(is_followed) == "none":
            geometry = self.division.frame_geometry((rows, columns), rank)
            rows, columns = manifest.oriented(len(geometry.own_share), geometry.across)
        frames, scale = traits.output_frames(part, clips.shape[2]), traits.output_scale(part)
        shape = (len(clips), traits.output_channels(part), frames, rows * scale, columns * scale)
        format = self.frame_format()
        if format is None:
            return torch.empty(shape, dtype=self.dtype, device=device)
        return torch.empty(format.shape_of(shape), dtype=torch.uint8, device=device).movedim(-1, 1)
