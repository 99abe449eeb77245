"""The plug-in for SGLang's diffusion runtime. It replaces each VAE of pictures that SGLang loads."""

import inspect
import logging
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from weakref import WeakSet

import torch
import torch.distributed as dist
from diffusers.models.autoencoders.vae import DiagonalGaussianDistribution
from diffusers.models.modeling_outputs import AutoencoderKLOutput
from sglang.multimodal_gen.runtime.cache.conditioning import cached_vae_encode
from sglang.multimodal_gen.runtime.distributed import (
    get_decode_parallel_group_coordinator,
    get_local_torch_device,
    get_sp_group,
    model_parallel_is_initialized,
)
from sglang.multimodal_gen.runtime.layers.parallel_conv import spatial_parallel_decode_disabled
from sglang.multimodal_gen.runtime.loader.component_loaders.component_loader import ComponentLoader
from sglang.multimodal_gen.runtime.managers.memory_managers.component_residency import LAYERWISE_OFFLOAD
from sglang.multimodal_gen.runtime.models.vaes.common import DiagonalGaussianDistribution as WanPosterior
from sglang.multimodal_gen.runtime.pipelines_core import build_pipeline
from sglang.multimodal_gen.runtime.platforms.plugins import HookType, plugin_hook
from sglang.multimodal_gen.runtime.post_training.weights_updater import WeightsUpdater
from torch import Tensor, nn

from halovae.bundle.traits import PartName, Traits
from halovae.errors import CheckpointError, InputError
from halovae.integrations.hosted import HostedVAE
from halovae.integrations.stacks.drop_in import FramesHook, StackVAE, pieces_of
from halovae.integrations.stacks.entry_points import WAY_OUT, expecting_interface
from halovae.integrations.stacks.replacement import Stack, check_options, replaced
from halovae.models.checkpoints.readers import read_json
from halovae.runtime.pushing import PushStream

_PACKAGE = "sglang"
_VAES_OF_PICTURES = ("vae", "video_vae")  # among SGLang's types of component

_handed_out: WeakSet[nn.Module] = WeakSet()  # the drop-ins, and any stock that has stayed with a warning


class ImageVAE(StackVAE):
    """Has the calls of SGLang's AutoencoderKL."""

    probes = {
        "encoder": {"encode": lambda vae, x: vae.encode(x).latent_dist.parameters},
        "decoder": {"decode": lambda vae, z: vae.decode(z)},
    }

    @cached_vae_encode
    def encode(self, x: Tensor, return_dict: bool = True) -> Any:
        posterior = DiagonalGaussianDistribution(self.run("encoder", x))
        return AutoencoderKLOutput(latent_dist=posterior) if return_dict else (posterior,)

    def decode(self, z: Tensor) -> Tensor:
        return self.run("decoder", z)


class QwenImageVAE(StackVAE):
    """Has the calls of SGLang's AutoencoderKLQwenImage, which ignore `return_dict`."""

    probes = {
        "encoder": {"encode": lambda vae, x: vae.encode(x).parameters},
        "decoder": {"decode": lambda vae, z: vae.decode(z)},
    }

    @cached_vae_encode
    def encode(self, x: Tensor, return_dict: bool = True) -> DiagonalGaussianDistribution:
        return DiagonalGaussianDistribution(self.run("encoder", x))

    def decode(self, z: Tensor, return_dict: bool = True) -> Tensor:
        return self.run("decoder", z)


def _encoded_in_groups(vae: Any, x: Tensor) -> Tensor:
    return vae.encode_causal_groups([x[:, :, :1], *x[:, :, 1:].split(4, dim=2)]).parameters


def _encoded_as_video(vae: Any, x: Tensor) -> Tensor:
    _, log_variance = vae.encode(x).parameters.chunk(2, dim=1)
    return torch.cat([vae.encode_video(x), log_variance], dim=1)


def _decoded_in_blocks(vae: Any, z: Tensor) -> Tensor:
    blocks = [vae.causal_decode(block) for block in z.split(2, dim=2)]
    vae.reset_causal_decode_state()
    return torch.cat(blocks, dim=2)


class WanVAE(StackVAE):
    """Has the calls of SGLang's AutoencoderKLWan, whose pixels are always float32."""

    supports_decode_on_frames = True
    probes = {
        "encoder": {
            "encode": lambda vae, x: vae.encode(x).parameters,
            "encode_video": _encoded_as_video,
            "encode_causal_groups": _encoded_in_groups,
        },
        "decoder": {
            "decode": lambda vae, z: vae.decode(z),
            "supports_decode_on_frames": lambda vae, z: pieces_of(lambda hook: vae.decode(z, on_frames=hook)),
            "causal_decode": _decoded_in_blocks,
        },
    }

    def __init__(self, hosted: Mapping[PartName, HostedVAE], stock: Any, keeps_buffers: bool) -> None:
        super().__init__(hosted, stock, keeps_buffers)
        self._session: PushStream[Tensor] | None = None  # the stream of `causal_decode`
        # The stock pads a clip with zeros before its last layer, which makes this of them.
        self._moments_of_padding = stock.quant_conv.bias.detach().cpu().view(1, -1, 1, 1, 1)

    @cached_vae_encode
    def encode(self, x: Tensor, latent_frames: int | None = None) -> WanPosterior:
        moments = self.run("encoder", x)
        batch, channels, frames, rows, columns = moments.shape
        if latent_frames is not None and latent_frames > frames:
            tail = self._moments_of_padding.to(moments).expand(batch, channels, latent_frames - frames, rows, columns)
            moments = torch.cat([moments, tail], dim=2)
        return WanPosterior(moments)

    def encode_video(self, x: Tensor) -> Tensor:
        return self.run("encoder", x)[:, : self.hosted.traits.latent_channels]

    def encode_causal_groups(self, groups: Iterable[Tensor]) -> WanPosterior:
        """Encodes each group of frames as it arrives."""
        stream, moments = None, []
        with ExitStack() as cleanup:
            cleanup.callback(self.give_back)
            for group in groups:
                if stream is None:
                    stream = cleanup.enter_context(self.open_stream("encoder", group))
                moments.append(stream.push(group).moments.to(group.dtype))
        if not moments:
            raise InputError("`encode_causal_groups` has got no frames")
        return WanPosterior(torch.cat(moments, dim=2))

    def decode(self, z: Tensor, on_frames: FramesHook | None = None) -> Tensor:
        # Only the rank that writes the file has a callback, and all must make the same call. So a group streams the
        # one clip that a file holds, and no batch, whose items would all keep their caches at once.
        is_streamed = len(z) == 1 if self.vae.ranks > 1 else on_frames is not None
        if is_streamed:
            return self._decode_streamed(z.float(), on_frames)
        pixels = self.run("decoder", z.float())
        if on_frames is not None:
            on_frames(pixels)
        return pixels

    @torch.compiler.disable
    def _decode_streamed(self, z: Tensor, on_frames: FramesHook | None) -> Tensor:
        if self.vae.ranks > 1 and spatial_parallel_decode_disabled():  # the other ranks will not come
            raise InputError(
                f"SGLang wants this rank to decode alone, but halovae's decoder is divided over {self.vae.ranks} "
                "ranks; start it with `--vae-config.use-parallel-decode false`"
            )
        traits = self.hosted.traits
        size = traits.pixel_size("decoder", z.shape[-2:])
        pixels = z.new_empty(len(z), traits.output_channels("decoder"), traits.pixel_frames(z.shape[2]), *size)
        done = 0

        def take(frames: Tensor) -> None:
            nonlocal done
            pixels.narrow(2, done, frames.shape[2]).copy_(frames)
            done += frames.shape[2]
            if on_frames is not None:
                on_frames(frames)

        self.decode_in_pieces(z, take)
        return pixels

    def causal_decode(self, z: Tensor) -> Tensor:
        """Continues the clip that has been decoded since the last reset."""
        if self._session is None:
            self._session = self.open_stream("decoder", z)
        try:
            return self._session.push(z).float()
        except BaseException:
            self.reset_causal_decode_state()  # as the stock does
            raise

    def reset_causal_decode_state(self) -> None:
        session, self._session = self._session, None
        if session is not None:
            session.close()
            self.give_back()


_DROP_INS: dict[str | None, type[StackVAE]] = {
    "AutoencoderKL": ImageVAE,
    "AutoencoderKLQwenImage": QwenImageVAE,
    "AutoencoderKLWan": WanVAE,
}


def _drop_in_for(traits: Traits) -> type[StackVAE] | None:
    return _DROP_INS.get(traits.hosts.diffusers_class)


_STACK = Stack(_PACKAGE, "Wan, Qwen-Image and AutoencoderKL", _drop_in_for, logging.getLogger("halovae"))


def install() -> None:
    """Registers the hooks. It looks their targets up itself, since SGLang only logs one that is missing."""
    check_options()
    _hook(ComponentLoader.load, HookType.AROUND, _load)
    _hook(build_pipeline, HookType.AFTER, _check_pipeline)
    _hook(WeightsUpdater._collect_modules, HookType.AFTER, _refuse_new_weights)


def _hook(target: Callable[..., Any], kind: Any, hook: Callable[..., Any]) -> None:
    plugin_hook(f"{target.__module__}.{target.__qualname__}", kind)(hook)


def _load(load: Callable[..., Any], loader: Any, *args: Any, **kwargs: Any) -> Any:
    """Has SGLang load a component, and replaces it if it is a VAE of pictures. Audio VAEs stay as they are."""
    with expecting_interface(_PACKAGE, "reading its loader's arguments"):
        given = inspect.signature(load).bind(loader, *args, **kwargs).arguments
        name = given["component_name"]
        is_for_pictures = loader.structural_component_type(name) in _VAES_OF_PICTURES
        # A drop-in has no layers to offload one by one, which is a default. If the user has asked for it, this raises.
        if is_for_pictures and given["server_args"].residency_mode(name) == LAYERWISE_OFFLOAD:
            given["server_args"].require_component_resident(name, feature_name="halovae")
    loaded = load(loader, *args, **kwargs)
    if not is_for_pictures:
        return loaded
    with expecting_interface(_PACKAGE, "reading what its loader has loaded"):
        stock, *rest = loaded
        config_file = Path(given["component_model_path"]) / "config.json"
        device, groups = get_local_torch_device(), _groups_of(stock)
    if type(stock).__module__.startswith("diffusers."):
        raise CheckpointError(
            f"SGLang has fallen back on diffusers' {type(stock).__name__}, and its log says why; halovae's plug-in "
            f"covers only SGLang's own classes, so {WAY_OUT}"
        )
    config = read_json(config_file) if config_file.is_file() else {}
    vae = replaced(_STACK, stock, config, device, groups)
    _handed_out.add(vae)
    return (vae, *rest)


def _check_pipeline(pipeline: Any, *args: Any, **kwargs: Any) -> None:
    """Stops a pipeline whose VAE has not come through `_load`, since it would run without halovae."""
    name = type(pipeline).__name__
    with expecting_interface(_PACKAGE, f"finding the VAE of {name}"):
        found = [pipeline.modules.get(component) for component in _VAES_OF_PICTURES]
    found.append(getattr(getattr(pipeline, "diffusers_pipe", None), "vae", None))
    vaes = [vae for vae in found if isinstance(vae, nn.Module)]
    for vae in vaes:
        if not any(module in _handed_out for module in vae.modules()):  # a pipeline may wrap its VAE
            raise CheckpointError(
                f"SGLang's {name} has built its {type(vae).__name__} without the component loader, so halovae's "
                f"plug-in cannot replace it; it covers {_STACK.covered} in SGLang's own pipelines "
                f"(`--backend sglang`); {WAY_OUT}"
            )
    if not vaes:
        _STACK.log.warning("halovae has nothing to run in this worker: %s has no `vae`", name)


def _groups_of(stock: Any) -> dict[PartName, dist.ProcessGroup]:
    """Returns the ranks that call each part together. Without these settings, a stage may call it on one rank only."""
    groups: dict[PartName, dist.ProcessGroup] = {}
    if model_parallel_is_initialized():
        if getattr(stock, "use_parallel_encode", False):
            groups["encoder"] = get_sp_group().device_group
        if getattr(stock, "use_parallel_decode", False):
            groups["decoder"] = get_decode_parallel_group_coordinator().device_group
    return groups


def _refuse_new_weights(modules: list[tuple[str, Any]], *args: Any, **kwargs: Any) -> None:
    """Stops an update that would report success and leave the VAE as it is. SGLang answers with a ValueError's text."""
    for name, module in modules:
        if isinstance(module, StackVAE):
            raise ValueError(
                f"halovae runs {name!r} from a bundle, whose weights cannot be updated; name the other modules in "
                "`target_modules`, or start the server again"
            )
