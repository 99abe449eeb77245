"""The plug-in for vLLM-Omni. It replaces the `vae` of each diffusion pipeline, once that has its weights."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import wraps
from types import MethodType
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from diffusers.models.autoencoders.vae import DecoderOutput, DiagonalGaussianDistribution
from diffusers.models.modeling_outputs import AutoencoderKLOutput
from torch import Tensor, nn
from vllm_omni.diffusion.distributed.parallel_state import get_sp_group
from vllm_omni.diffusion.distributed.utils import get_local_device
from vllm_omni.diffusion.model_loader.diffusers_loader import DiffusersPipelineLoader
from vllm_omni.diffusion.profiler.diffusion_pipeline_profiler import wrap_methods_by_paths
from vllm_omni.experimental.ar_diffusion.streaming_decode import StreamingDecodeState, WanStreamingDecoder

from halovae._util.overrides import attribute_set
from halovae.bundle.traits import PartName, Traits
from halovae.errors import InputError
from halovae.integrations.hosted import HostedVAE
from halovae.integrations.modules import AbsentLayer
from halovae.integrations.stacks.drop_in import FramesHook, StackVAE, pieces_of
from halovae.integrations.stacks.entry_points import InterfaceError, expecting_interface
from halovae.integrations.stacks.replacement import Stack, check_options, replaced
from halovae.runtime.pushing import PushStream

log = logging.getLogger("vllm.halovae")  # the stack shows only the loggers below its own

_PACKAGE = "vllm-omni"
_FAST_PATHS = ("vae_fast_path", "vae_encode_fast_path")
_PROFILED_CALLS = ("encode", "decode")


class DiffusersLikeVAE(StackVAE):
    """Has the calls of diffusers' AutoencoderKL and AutoencoderKLQwenImage, and of vLLM-Omni's subclasses."""

    probes = {
        "encoder": {"encode": lambda vae, x: vae.encode(x).latent_dist.parameters},
        "decoder": {"decode": lambda vae, z: vae.decode(z).sample},
    }

    def __init__(self, hosted: Mapping[PartName, HostedVAE], stock: Any, keeps_buffers: bool) -> None:
        super().__init__(hosted, stock, keeps_buffers)
        self.use_tiling = False  # with it, a pipeline decodes a session's blocks each by itself

    def is_distributed_enabled(self) -> bool:
        """Tells the stack whether all ranks must call `decode`, with the same latents."""
        return self.vae.ranks > 1

    def encode(self, x: Tensor, return_dict: bool = True) -> Any:
        posterior = DiagonalGaussianDistribution(self.run("encoder", x))
        return AutoencoderKLOutput(latent_dist=posterior) if return_dict else (posterior,)

    def decode(self, z: Tensor, return_dict: bool = True, generator: Any = None) -> Any:
        sample = self.run("decoder", z)
        return DecoderOutput(sample=sample) if return_dict else (sample,)


def _decoded_in_chunks(vae: Any, z: Tensor) -> Tensor:
    return pieces_of(lambda hook: vae.decode_with_chunks(z, on_chunk=hook))


def _outline_of(layer: nn.Module) -> nn.Module:
    """Returns layers with the same names and sizes, which have no weights and cannot be called."""
    if isinstance(layer, nn.ModuleList):
        return nn.ModuleList(_outline_of(each) for each in layer)
    public = {name: value for name, value in vars(layer).items() if not name.startswith("_")}
    settings = {name: value for name, value in public.items() if isinstance(value, int | str | None)}
    return AbsentLayer(**settings, **{name: _outline_of(child) for name, child in layer.named_children()})


class WanVAE(DiffusersLikeVAE):
    """Also has vLLM-Omni's `SupportsChunkedVAEDecode`."""

    chunk_value_range: ClassVar[tuple[float, float]] = (-1.0, 1.0)
    probes = {
        "encoder": DiffusersLikeVAE.probes["encoder"],
        "decoder": {**DiffusersLikeVAE.probes["decoder"], "decode_with_chunks": _decoded_in_chunks},
    }

    def __init__(self, hosted: Mapping[PartName, HostedVAE], stock: Any, keeps_buffers: bool) -> None:
        super().__init__(hosted, stock, keeps_buffers)
        # The real-time pipelines call these layers themselves, with caches that they keep and copy.
        self.encoder, self.quant_conv = stock.encoder, stock.quant_conv
        self.decoder = _outline_of(stock.decoder)  # ABot World works out a session's memory from its sizes
        # The stack gives a VAE's chunks to every rank, unless it has asked for patch parallelism.
        self._gets_chunks = _patch_group(stock) is None or self.vae.rank == 0

    def decode_with_chunks(self, z: Tensor, *, on_chunk: FramesHook) -> None:
        self.decode_in_pieces(z, on_chunk if self._gets_chunks else lambda frames: None)


class SeedVRVAE(StackVAE):
    """Has the calls of SeedVR2VAE. `chunk_size` changes no result, and halovae chooses its own chunks."""

    probes = {
        "encoder": {"encode": lambda vae, x: vae.encode(x).parameters},
        "decoder": {"decode": lambda vae, z: vae.decode(z)},
    }

    def encode(self, x: Tensor, *, chunk_size: int | None = None) -> DiagonalGaussianDistribution:
        return DiagonalGaussianDistribution(self.run("encoder", x))

    def decode(self, z: Tensor, *, chunk_size: int | None = None) -> Tensor:
        return self.run("decoder", z)


@dataclass
class Session(StreamingDecodeState):
    """A real-time session, whose caches are in a stream."""

    vae: StackVAE = field(kw_only=True)
    stream: PushStream[Tensor] | None = None

    def release(self) -> None:
        super().release()
        stream, self.stream = self.stream, None
        if stream is not None:
            stream.close()
            self.vae.give_back()


class SessionDecoder:
    """Has vLLM-Omni's `SupportsStreamingDecode`. `own` is the stack's decoder that it takes the place of."""

    def __init__(self, vae: StackVAE, own: Any) -> None:
        self._vae, self._own = vae, own

    def new_decode_state(self, session_id: str) -> Session:
        return Session(session_id, feat_map=[], vae=self._vae)

    def decode_chunk(self, latent: Tensor, state: Session, **output_options: Any) -> Tensor:
        if output_options:
            raise InputError(f"halovae gives a session plain frames, and has no {' or '.join(output_options)}")
        if state.stream is None:
            state.stream = self._vae.open_stream("decoder", latent)
        frames = state.stream.push(latent)
        state.frames_decoded += latent.shape[2]
        state.chunks_decoded += 1
        return frames.to(latent.dtype)

    def release(self, state: Session) -> None:
        state.release()

    def declared_state_bytes(self, *, height: int, width: int, dtype: torch.dtype) -> int:
        """Returns the pipeline's own figure, for the wider of its type and the one that the caches are in."""
        widest = max(dtype, self._vae.vae.dtype, key=lambda each: each.itemsize)
        return self._own.declared_state_bytes(height=height, width=width, dtype=widest)


_DROP_INS: dict[str | None, type[StackVAE]] = {
    "AutoencoderKL": DiffusersLikeVAE,
    "AutoencoderKLQwenImage": DiffusersLikeVAE,
    "AutoencoderKLWan": WanVAE,
}


def _drop_in_for(traits: Traits) -> type[StackVAE] | None:
    return SeedVRVAE if traits.hosts.seedvr else _DROP_INS.get(traits.hosts.diffusers_class)


_STACK = Stack(_PACKAGE, "Wan, Qwen-Image, AutoencoderKL and SeedVR2", _drop_in_for, log)


def install() -> None:
    """Wraps the loader. The registry of pipelines comes too early: some get their VAE's weights only afterwards."""
    check_options()
    load_model = DiffusersPipelineLoader.load_model

    @wraps(load_model)
    def load_and_accelerate(loader: Any, *args: Any, **kwargs: Any) -> Any:
        with _without_fast_paths(getattr(loader, "od_config", None)):
            pipeline = load_model(loader, *args, **kwargs)
        _accelerate(pipeline)
        return pipeline

    DiffusersPipelineLoader.load_model = load_and_accelerate


@contextmanager
def _without_fast_paths(config: Any) -> Iterator[None]:
    """Keeps the stack's own kernels out of the stock, which is only to be the reference."""
    with ExitStack() as undo:
        for name in _FAST_PATHS:
            if hasattr(config, name):
                undo.enter_context(attribute_set(config, name, "off"))
        yield


def _accelerate(pipeline: nn.Module) -> None:
    if not isinstance(pipeline, nn.Module):
        raise InterfaceError(_PACKAGE, f"its loader returns a {type(pipeline).__name__}, and no pipeline")
    stock = getattr(pipeline, "vae", None)
    if isinstance(stock, StackVAE):  # the loader calls itself to try again
        return
    if not isinstance(stock, nn.Module):
        log.warning("halovae has nothing to run in this stage: %s has no `vae`", type(pipeline).__name__)
        return
    with expecting_interface(_PACKAGE, "finding the VAE's ranks"):
        device, groups = get_local_device(), _groups_of(stock)
    with _with_plain_decode(stock):
        drop_in = replaced(_STACK, stock, _config_of(stock), device, groups)
    if isinstance(drop_in, StackVAE):
        with expecting_interface(_PACKAGE, f"putting the VAE into {type(pipeline).__name__}"):
            _swap(pipeline, stock, drop_in)


@contextmanager
def _with_plain_decode(stock: Any) -> Iterator[None]:
    """Lifts a pipeline's wrapper of `decode`. Under pipeline parallelism, that decodes on the first stage alone."""
    with ExitStack() as undo:
        if "decode" in vars(stock):
            undo.enter_context(attribute_set(stock, "decode", MethodType(type(stock).decode, stock)))
        yield


def _config_of(stock: nn.Module) -> Mapping[str, Any]:
    """SeedVR2VAE has no config, and its norms have the one value that its weights do not show."""
    config = getattr(stock, "config", None)
    if isinstance(config, Mapping):
        return config
    norms = [layer for layer in stock.modules() if isinstance(layer, nn.GroupNorm)]
    return {"norm_num_groups": norms[0].num_groups} if norms else {}


def _patch_group(stock: Any) -> dist.ProcessGroup | None:
    """Returns the ranks over which `vae_patch_parallel_size` divides one of the stack's diffusers VAEs."""
    executor = getattr(stock, "distributed_executor", None)
    return executor.group if executor is not None and executor.parallel_size > 1 else None


def _groups_of(stock: Any) -> dict[PartName, dist.ProcessGroup | None]:
    """Returns the ranks that the stock divides each part over. Any others may have inputs of their own, or no call."""
    if hasattr(stock, "_spatial_group"):  # SeedVR2VAE
        return {"encoder": stock._spatial_group, "decoder": stock._spatial_group}
    group = _patch_group(stock)
    if group is None and getattr(stock, "_vllm_omni_wan_spatial_shard_installed", False):  # by a real-time pipeline
        return {"decoder": get_sp_group().device_group}
    return {"encoder": group if hasattr(stock, "encode_tile_split") else None, "decoder": group}


def _swap(pipeline: Any, stock: nn.Module, drop_in: StackVAE) -> None:
    for path, module in list(pipeline.named_modules(remove_duplicate=False)):
        if module is stock:
            pipeline.set_submodule(path, drop_in)
    if pipeline.vae is not drop_in:
        raise InterfaceError(_PACKAGE, f"{type(pipeline).__name__} keeps its `vae` where it cannot be replaced")
    if getattr(pipeline, "enable_diffusion_pipeline_profiler", False):
        wrap_methods_by_paths(pipeline, [f"vae.{name}" for name in _PROFILED_CALLS if name in vars(stock)])
    if hasattr(pipeline, "_wrapped_vae_decode"):  # for pipeline parallelism, where some stages have stale latents
        pipeline._wrapped_vae_decode()
    _swap_session_decoder(pipeline, drop_in)
    stock.decoder = AbsentLayer()  # whatever still holds the stock must not decode with it unnoticed


def _swap_session_decoder(pipeline: Any, drop_in: StackVAE) -> None:
    if hasattr(pipeline, "_cached_streaming_decoder"):  # LingBot World
        pipeline._cached_streaming_decoder = None  # one that is there would keep the stock alive
        pipeline._cached_streaming_decoder = SessionDecoder(drop_in, pipeline._streaming_decoder())
    elif "_streaming_decoder" in vars(pipeline):  # ABot World and CausVid
        pipeline._streaming_decoder = SessionDecoder(drop_in, WanStreamingDecoder(drop_in))
