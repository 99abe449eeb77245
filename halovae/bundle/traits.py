"""What the runtime and the hosts must know about a VAE. The model states it, and the bundle carries it."""

from typing import Annotated, Any, Literal, TypeAlias

from msgspec import Meta, Struct

from halovae._util.quantities import ceil_div, next_power_of_two

PartName: TypeAlias = Literal["encoder", "decoder"]
Padding: TypeAlias = Literal["zeros", "reflect", "replicate", "circular"]
Positive: TypeAlias = Annotated[int, Meta(gt=0)]

PARTS: tuple[PartName, ...] = ("encoder", "decoder")


class LatentSpace(Struct, frozen=True):
    """diffusion latent = ((z - mean) / std - shift) * scale, once `pack` x `pack` blocks have moved into channels."""

    scale: float = 1.0
    shift: float = 0.0
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    pack: Positive = 1


class Tiling(Struct, frozen=True):
    """How a model divides space, if it is defined on overlapping tiles that are blended, and not on whole frames."""

    side: Positive  # in pixels
    overlap: int  # the least overlap of two tiles, in pixels

    def tiles(self, length: int, stride: int) -> list[range]:
        """Returns the fewest full tiles that cover `length` latent lines."""
        side = self.side // stride
        if length <= side:
            return [range(length)]
        longest_step = side - self.overlap // stride
        steps = ceil_div(length - side, longest_step)
        # Steps that long would overshoot the end. All are shortened alike, and the first ones by one line more.
        overshoot = side + steps * longest_step - length
        shortening, steps_shortened_more = divmod(overshoot, steps)
        step = longest_step - shortening
        starts = [index * step - min(index, steps_shortened_more) for index in range(steps + 1)]
        return [range(start, start + side) for start in starts]


class Windows(Struct, frozen=True):
    """How a model divides time, if it is defined on windows of frames that share no state, and not on whole clips."""

    frames: Positive  # pixel frames that the encoder sees at once
    latents: Positive  # latent frames that it makes of them
    drop: int  # latent frames cut from the end of an encoded clip

    @property
    def span(self) -> int:
        """The latent frames that the decoder sees at once: a window's, and those that it shares with the next."""
        return 2 * self.latents - self.drop


class Segments(Struct, frozen=True):
    """How a model divides time, if its norms span all frames of a chunk, so that the chunks define its result.

    Segments that overlap share no state, and are blended. Others lie end to end, and pass their caches on.
    """

    step: Positive  # latent frames from the start of one to the start of the next
    overlap: Annotated[int, Meta(ge=0)] = 0  # latent frames that two neighbours share

    def __post_init__(self) -> None:
        if self.overlap == 1 or self.overlap > self.step or (self.overlap == 0 and self.step % 2 == 1):
            raise ValueError(
                "segments must overlap by 2 to `step` latent frames, or lie end to end with an even `step`"
            )


class CausalFrames(Struct, frozen=True):
    """Counts the frames of a model that sees whole clips.

    The first latent frame stands for one frame, and each later one for `stride` frames. An image model has stride 1.
    """

    stride: int
    lookahead: int  # a latent frame is also made of this many frames after its own

    def latent_frames(self, frames: int) -> int:
        """Returns the fewest latent frames that decode to at least `frames` frames."""
        return 1 + ceil_div(frames - 1, self.stride)

    def pixel_frames(self, latents: int) -> int:
        """Returns the frames that `latents` latent frames decode to."""
        return 0 if latents == 0 else 1 + (latents - 1) * self.stride

    def source_latent_frames(self, frames: int) -> int:
        """Returns the latent frames that the source's code makes of a clip. It drops frames where halovae pads."""
        return 1 + (frames - 1) // self.stride

    def encoded_frames(self, frames: int) -> int:
        """Returns the latent frames that halovae makes of a clip: the fewest that read all its frames."""
        if self.lookahead:
            return 1 + ceil_div(max(frames - 1 - self.lookahead, 0), self.stride)
        return self.latent_frames(frames)

    def frames_read(self, latents: int) -> int:
        """Returns how many of a clip's frames its first `latents` latent frames may be made of."""
        return self.pixel_frames(latents) + self.lookahead

    def chunk_frames(self, part: PartName, chunk: int) -> int:
        """Returns the input frames of a clip's chunk. The exporter traces these, and records them in each program."""
        if part == "decoder":
            return 1
        return 1 + self.lookahead if chunk == 0 else self.stride

    def window_frames(self, part: PartName) -> int | None:
        """Returns the most input frames that a part's layers see at once, or None if that is the whole clip."""
        return None

    def with_one_more_window(self, latents: int) -> int:
        """Returns the latent frames of a clip that is longer by a window, if the model has any."""
        return latents


class WindowedFrames(CausalFrames, frozen=True):
    """Counts the frames of a model that is defined on windows. Within a window, they count as in a whole clip."""

    windows: Windows

    def latent_frames(self, frames: int) -> int:
        if frames == 1:
            return 1
        last_window_latents = self.windows.latents - self.windows.drop
        whole_windows = ceil_div(frames - super().pixel_frames(last_window_latents), self.windows.frames)
        return whole_windows * self.windows.latents + last_window_latents

    def pixel_frames(self, latents: int) -> int:
        whole_windows, rest = divmod(latents, self.windows.latents)
        return whole_windows * self.windows.frames + super().pixel_frames(rest)

    def source_latent_frames(self, frames: int) -> int:
        if frames <= 1:
            return frames
        return ceil_div(frames, self.windows.frames) * self.windows.latents - self.windows.drop

    def frames_read(self, latents: int) -> int:
        return ceil_div(latents, self.windows.latents) * self.windows.frames

    def chunk_frames(self, part: PartName, chunk: int) -> int:
        return self.windows.span if part == "decoder" else super().chunk_frames(part, chunk)

    def window_frames(self, part: PartName) -> int | None:
        return self.windows.frames if part == "encoder" else self.windows.span

    def with_one_more_window(self, latents: int) -> int:
        return latents + self.windows.latents


class SegmentedFrames(CausalFrames, frozen=True):
    """Counts the frames of a model that is defined on segments. Padding would change its norms, so it adds none."""

    segments: Segments

    def encoded_frames(self, frames: int) -> int:
        return self.source_latent_frames(frames)

    def frames_read(self, latents: int) -> int:
        return latents * self.stride  # its norms also see the frames that fill no latent frame

    def step_frames(self, part: PartName) -> int:
        """Returns the input frames from the start of one segment to the start of the next."""
        return self.segments.step * (self.stride if part == "encoder" else 1)

    def full_frames(self, part: PartName) -> int:
        """Returns the input frames of a segment in the middle of a clip."""
        raise NotImplementedError

    def opening_lengths(self, part: PartName) -> range:
        """Returns all numbers of input frames that a segment may have if it starts with no caches."""
        raise NotImplementedError

    def is_usual(self, part: PartName, frames: int) -> bool:
        """Returns whether a segment of this many input frames leaves none of them over, as pipelines' clips do."""
        return part == "decoder" or (frames - 1) % self.stride == 0 or frames == self.full_frames(part)

    def padded_frames(self, frames: int) -> int:
        """Returns the length to pad a clip to, so that its latents decode to all its frames, each in its place."""
        raise NotImplementedError

    def spans(self, part: PartName, frames: int) -> list[range]:
        """Returns the input frames of each segment of a clip."""
        raise NotImplementedError

    def with_one_more_window(self, latents: int) -> int:
        return latents + self.segments.step


class OverlappingFrames(SegmentedFrames, frozen=True):
    """Each segment is a clip of its own, and the last is cut short. One fades into the next over what they share."""

    def full_frames(self, part: PartName) -> int:
        latents = self.segments.step + self.segments.overlap
        return self.pixel_frames(latents) if part == "encoder" else latents

    def opening_lengths(self, part: PartName) -> range:
        return range(1, self.full_frames(part) + 1)

    def padded_frames(self, frames: int) -> int:
        return self.pixel_frames(self.latent_frames(frames))

    def spans(self, part: PartName, frames: int) -> list[range]:
        full, step = self.full_frames(part), self.step_frames(part)
        last_start = max(frames - (full - step), 0)  # one that starts later would lie within the one before it
        return [range(start, min(start + full, frames)) for start in range(0, last_start + 1, step)]

    def step_outputs(self, part: PartName) -> int:
        """Returns the frames of output from the start of one segment to the start of the next."""
        return self.segments.step * (1 if part == "encoder" else self.stride)

    def window_frames(self, part: PartName) -> int | None:
        return self.full_frames(part)


class EndToEndFrames(SegmentedFrames, frozen=True):
    """The first segment also takes the frames that are left over. Its frame 0 stands alone only if its length is odd.

    So an even number of latent frames decodes to `stride` frames for each.
    """

    def latent_frames(self, frames: int) -> int:
        fewer = ceil_div(frames, self.stride)
        return fewer if self.pixel_frames(fewer) >= frames else fewer + 1

    def pixel_frames(self, latents: int) -> int:
        return latents * self.stride if latents % 2 == 0 else super().pixel_frames(latents)

    def full_frames(self, part: PartName) -> int:
        return self.step_frames(part)

    def opening_lengths(self, part: PartName) -> range:
        return range(1, 2 * self.step_frames(part))

    def padded_frames(self, frames: int) -> int:
        step = self.step_frames("encoder")
        return 1 + ceil_div(frames - 1, step) * step

    def spans(self, part: PartName, frames: int) -> list[range]:
        step = self.step_frames(part)
        first = min(step + frames % step, frames)
        return [range(first), *(range(start, start + step) for start in range(first, frames, step))]

    def window_frames(self, part: PartName) -> int | None:
        return self.step_frames(part) + 1


class CyclicFrames(WindowedFrames, frozen=True):
    """Counts the frames of a causal model that keeps to another VAE's windows. Its chunks are a causal model's."""

    def chunk_frames(self, part: PartName, chunk: int) -> int:
        return CausalFrames.chunk_frames(self, part, chunk)


class PairedFrames(CausalFrames, frozen=True):
    """Counts the frames of a causal model in whose clips of an even length the first latent frame is like any other."""

    def latent_frames(self, frames: int) -> int:
        """Returns an odd number, since only such a clip has each frame in its place."""
        return super().latent_frames(frames) | 1

    def pixel_frames(self, latents: int) -> int:
        return latents * self.stride if latents % 2 == 0 else super().pixel_frames(latents)

    def frames_read(self, latents: int) -> int:
        return super().pixel_frames(latents) + self.lookahead


class Hosts(Struct, frozen=True, kw_only=True):
    """How the programs that host a VAE treat it. A host reads these, and never a family's name."""

    diffusers_class: str | None = None  # the name of the class that a drop-in passes for, and whose calls it has
    comfy_normalises: bool = False  # ComfyUI's nodes exchange the diffusion model's latents, as they do all packed ones
    comfy_scale_is_known: bool = True  # False if ComfyUI's latents are another VAE's, at a scale that was not stated
    comfy_folds_time: bool = False  # its latents may also be (B, C * T, H, W)
    comfy_lacks_causal_mask: bool = False  # so only its stills are the model's
    comfy_divides_time_otherwise: bool = False  # its norms span other frames, so only its stills are the model's
    comfy_stills_differ: bool = False  # it decodes a lone latent frame in another way than the model does
    comfy_timestep: float = 0.05  # what it gives a decoder that takes one
    comfy_noise: float = 0.025  # the share of noise that it mixes into the latents of such a decoder
    seedvr: bool = False  # SeedVR's runners take this VAE


class FullVAE(Struct, frozen=True, kw_only=True):
    """What a tiny autoencoder knows of the VAE that it previews."""

    families: tuple[str, ...]  # those that it may be of
    title: str | None = None  # None if the checkpoint does not tell which VAE it is
    space: LatentSpace | None = None  # None if its statistics are not known
    pack: Positive = 1  # as in its space, which the tiny one takes unpacked
    shares_vae_space: bool = False  # the tiny one takes its own latents, and not the diffusion model's
    pixel_mean: tuple[float, ...] = (0.5,)  # as in `Traits`
    pixel_std: tuple[float, ...] = (0.5,)
    hosts: Hosts = Hosts()


class Traits(Struct, frozen=True):
    title: str
    latent_channels: Positive
    stride: Positive
    time_stride: Positive | None  # None for an image model
    half: Literal["float16", "bfloat16"]  # the 16-bit type that export tries first
    space: LatentSpace | None  # None if the checkpoint does not tell
    pixel_channels: tuple[int, int] = (3, 3)  # into the encoder, and out of the decoder
    pixel_mean: tuple[float, ...] = (0.5,)  # VAE pixels = (RGB in [0, 1] - mean) / std
    pixel_std: tuple[float, ...] = (0.5,)
    sample_size: int | None = None  # the tile side of the approximate strategies, where they apply
    tiling: Tiling | None = None  # None if the model sees whole frames
    windows: Windows | None = None  # None if the model sees whole clips
    has_variance: bool = True  # the encoder gives a log-variance after the mean
    encoder_lookahead: Annotated[int, Meta(ge=0)] = 0  # a latent frame is also made of this many frames after its own
    max_latent_frames: Positive | None = None  # of a clip, for a model whose state grows with every latent frame
    growing_parts: tuple[PartName, ...] = PARTS  # those that have such state, and so that limit
    takes_timestep: bool = False  # the decoder is conditioned on the timestep of its latents
    stills_have_time_axis: bool = False  # the source's code takes an image as a clip of one frame
    is_for_stills: bool = False  # it has a time stride, but was made for images, so pictures are not a clip to it
    hosts: Hosts = Hosts()
    segments: Segments | None = None  # None if it makes no difference how a clip is divided into chunks
    full_vae: FullVAE | None = None  # of a tiny autoencoder
    # The windows of another VAE that a causal model keeps to. In each, its encoder starts anew, and the first latent
    # frame stands for one frame.
    cycle: Windows | None = None
    # The decoder makes `time_stride` frames of the first latent frame too. Only a clip of even length keeps them.
    pairs_frames: bool = False

    def __post_init__(self) -> None:
        # The runtime keeps no caches for a tile from one chunk to the next, and always keeps them for a band.
        is_video = self.time_stride is not None
        if (self.windows is not None) != (is_video and self.tiling is not None):
            raise ValueError("a video model must state both `tiling` and `windows` or neither; an image has no windows")
        if self.segments is not None and (not is_video or self.windows or self.max_latent_frames):
            raise ValueError("`segments` are for a video model that has neither `windows` nor `max_latent_frames`")

    @property
    def segmented(self) -> SegmentedFrames | None:
        """The arithmetic of a clip's frames, if the model is defined on segments."""
        if self.segments is None:
            return None
        kind = OverlappingFrames if self.segments.overlap else EndToEndFrames
        return kind(self.time_stride or 1, self.encoder_lookahead, self.segments)

    @property
    def frames(self) -> CausalFrames:
        """The arithmetic of a clip's frames, in the form that the model has."""
        if self.segmented is not None:
            return self.segmented
        if self.pairs_frames:
            return PairedFrames(self.time_stride or 1, self.encoder_lookahead)
        if self.cycle is not None:
            return CyclicFrames(self.time_stride or 1, self.encoder_lookahead, self.cycle)
        if self.windows is None:
            return CausalFrames(self.time_stride or 1, self.encoder_lookahead)
        return WindowedFrames(self.time_stride or 1, self.encoder_lookahead, self.windows)

    @property
    def is_image_model(self) -> bool:
        return self.time_stride is None or self.is_for_stills

    @property
    def pack(self) -> int:
        """The side of the blocks of latents that the diffusion model takes as one. It is 1 if none are packed."""
        return 1 if self.space is None else self.space.pack

    @property
    def stored_pack(self) -> int:
        """The side of the blocks in which files and hosts may have these latents. A tiny one's are its full VAE's."""
        return self.pack if self.full_vae is None else self.full_vae.pack

    @property
    def diffusion_channels(self) -> int:
        """The channels of the diffusion model's latents. They are more than the VAE's if blocks are packed."""
        return self.latent_channels * self.pack**2

    def input_channels(self, part: PartName) -> int:
        return self.pixel_channels[0] if part == "encoder" else self.latent_channels

    def output_channels(self, part: PartName) -> int:
        """The encoder gives a mean for each latent channel, and then a log-variance if it has any."""
        if part == "decoder":
            return self.pixel_channels[1]
        return 2 * self.latent_channels if self.has_variance else self.latent_channels

    def input_scale(self, part: PartName) -> int:
        """Returns the lines of a part's input for each latent line."""
        return self.stride if part == "encoder" else 1

    def output_scale(self, part: PartName) -> int:
        """Returns the lines of a part's output for each latent line."""
        return 1 if part == "encoder" else self.stride

    def input_shape(self, part: PartName, latent_frames: int, latent_size: tuple[int, int]) -> tuple[int, ...]:
        """Returns the (1, C, T, H, W) of a part's input for a clip with these latents."""
        frames = self.pixel_frames(latent_frames) if part == "encoder" else latent_frames
        rows, columns = (side * self.input_scale(part) for side in latent_size)
        return (1, self.input_channels(part), frames, rows, columns)

    def pixel_size(self, part: PartName, input_size: tuple[int, ...]) -> tuple[int, int]:
        """Returns the height and width in pixels that the rows and columns of a part's input stand for."""
        rows, columns = input_size
        pixels_per_line = self.stride // self.input_scale(part)
        return rows * pixels_per_line, columns * pixels_per_line

    def latent_size(self, size: tuple[int, int]) -> tuple[int, int]:
        """Returns the fewest latent rows and columns that decode to at least `size` pixels."""
        height, width = size
        return ceil_div(height, self.stride), ceil_div(width, self.stride)

    def latent_frames(self, frames: int) -> int:
        return self.frames.latent_frames(frames)

    def pixel_frames(self, latents: int) -> int:
        return self.frames.pixel_frames(latents)

    def output_frames(self, part: PartName, input_frames: int) -> int:
        return self.frames.encoded_frames(input_frames) if part == "encoder" else self.pixel_frames(input_frames)

    def covered_latent_frames(self, part: PartName, input_frames: int) -> int:
        """Returns the latent frames that a part takes, or makes, in a clip with this many frames of input."""
        return self.frames.encoded_frames(input_frames) if part == "encoder" else input_frames

    def most_latent_frames(self, part: PartName) -> int | None:
        """Returns the length of the longest clip that a part takes, if it has any limit."""
        return self.max_latent_frames if part in self.growing_parts else None

    def frames_to_keep(self, latent_frames: int | None) -> int:
        """Returns the latent frames that growing state needs room for, in a clip of this length or of any.

        It is rounded up to a power of two, so that clips of similar lengths share a plan.
        """
        if self.max_latent_frames is None:
            return 1
        if latent_frames is None:
            return self.max_latent_frames
        return min(next_power_of_two(latent_frames), self.max_latent_frames)

    def sample_numbers(self, part: PartName) -> dict[str, Any]:
        """Returns the keyword arguments with which checks run a part. At 0, half of a timestep's embedding is zeros."""
        return {"timestep": 0.05} if part == "decoder" and self.takes_timestep else {}

    def sample_length(self, wanted: int) -> int:
        """Returns the latent frames of a clip for a check: those `wanted`, as far as the model allows."""
        if self.segments is not None:  # at least two of them, the first of which starts with a frame on its own
            step = self.segments.step
            return 1 + max(ceil_div(wanted - 1, step), 2) * step
        if self.cycle is not None:
            return self.cycle.span
        return min(wanted, self.max_latent_frames or wanted) if self.windows is None else self.windows.span

    def is_causal(self, part: PartName) -> bool:
        """Whether a part runs chunk by chunk, with caches. A windowed decoder sees each window all at once."""
        return self.time_stride is not None and (self.windows is None or part == "encoder")

    def starts_anew(self, part: PartName, step: int) -> bool:
        """Whether a causal part has no state before this step of a clip."""
        return step == 0 or (part == "encoder" and self.cycle is not None and step % self.cycle.latents == 0)

    def chunk_frames(self, part: PartName, chunk: int) -> int:
        return self.frames.chunk_frames(part, chunk)

    def chunk_lengths(self, part: PartName, input_frames: int) -> list[int]:
        """Returns the input frames of each chunk of a causal part's clip. The last chunk takes what is left."""
        lengths: list[int] = []
        while input_frames > 0:
            lengths.append(min(self.chunk_frames(part, len(lengths)), input_frames))
            input_frames -= lengths[-1]
        return lengths
