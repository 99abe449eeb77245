"""The state dicts of diffusers' VAEs, under the names that each model's original code gives them."""

import itertools
import re

import torch

# Each table leads from diffusers' names to the original ones. Its replacements apply in order.
WAN_NAMES = {
    "down_blocks": "downsamples",
    "mid_block.resnets.0": "middle.0",
    "mid_block.attentions.0": "middle.1",
    "mid_block.resnets.1": "middle.2",
    ".norm1": ".residual.0",
    ".conv1": ".residual.2",
    ".norm2": ".residual.3",
    ".conv2": ".residual.6",
    "conv_shortcut": "shortcut",
    "conv_in": "conv1",
    "norm_out": "head.0",
    "conv_out": "head.2",
    "post_quant_conv": "conv2",
    "quant_conv": "conv1",
}
LDM_NAMES = {
    "down_blocks": "down",
    "mid_block.resnets.0": "mid.block_1",
    "mid_block.resnets.1": "mid.block_2",
    "resnets": "block",
    "samplers.0": "sample",
    "conv_shortcut": "nin_shortcut",
    "mid_block.attentions.0": "mid.attn_1",
    "attentions": "attn",
    "to_out.0": "proj_out",
    "to_": "",
    "group_norm": "norm",
    "conv_norm_out": "norm_out",
}
H3_NAMES = {
    "down_blocks": "down",
    "resnets": "block",
    "conv_shortcut": "nin_shortcut",
    "downsamplers.0": "downsample",
    "proj_in": "x_embedder",
    "to_out.0": "to_out",
    "to_q": "to_qkv",
    "net.0.proj": "w1",
    "net.2": "w2",
}


def replaced(key, replacements):
    for old, new in replacements.items():
        key = key.replace(old, new)
    return key


def original_wan(module):
    return {
        replaced(original_wan_level(key, module.config), WAN_NAMES): tensor
        for key, tensor in module.state_dict().items()
    }


def original_wan_level(key, config):
    """Numbers a level's layer as the original code does: the level's resnets, and then its resampler.

    Wan 2.2 has a list for each level, and Wan 2.1 has one list for all of them.
    """
    is_nested = config.get("is_residual")
    is_decoder = key.startswith("decoder")
    if "_blocks." not in key or not (is_nested or is_decoder):  # diffusers keeps Wan 2.1's encoder in one list too
        return key
    part, blocks, level, kind, *rest = key.split(".")
    list_name = blocks.replace("_blocks", "samples")
    resnets = config.num_res_blocks + 1 if is_decoder else config.num_res_blocks
    index = int(rest[0]) if kind == "resnets" else resnets
    if rest[0].isdigit():
        rest = rest[1:]
    place = f"{level}.{list_name}.{index}" if is_nested else str(int(level) * (resnets + 1) + index)
    return ".".join([part, list_name, place, *rest])


def original_ldm(module):
    levels = len(module.config.block_out_channels)
    reversed_levels = {f"up_blocks.{level}": f"up.{levels - 1 - level}" for level in range(levels)}
    tensors = {}
    for key, tensor in module.state_dict().items():
        is_linear = tensor.ndim == 2  # the original has 1x1 convolutions there
        tensors[replaced(key, reversed_levels | LDM_NAMES)] = tensor[:, :, None, None] if is_linear else tensor
    return tensors


def original_h3(module):
    state = module.state_dict()
    heads = module.config.decoder_num_attention_heads
    tensors = {"decoder.mask_token": torch.zeros(1, 1, 32)}
    for key, tensor in state.items():
        if ".to_k." in key or ".to_v." in key:
            continue
        if ".to_q." in key:  # it takes in the other two, head by head
            projections = [state[key.replace("to_q", name)].chunk(heads) for name in ("to_q", "to_k", "to_v")]
            tensor = torch.cat([projection[head] for head in range(heads) for projection in projections])
        elif ".net.0." in key:
            hidden, gate = tensor.chunk(2)
            tensor = torch.cat([gate, hidden])
        tensors[replaced(key, H3_NAMES)] = tensor
    return tensors


def original_taesd(module, part):
    """Each part has a file of its own. The decoder's first layer, which diffusers does not count, has no weights."""
    offset = 1 if part == "decoder" else 0
    tensors = {}
    for key, tensor in getattr(module, part).layers.state_dict().items():
        number, _, rest = key.partition(".")
        tensors[f"{int(number) + offset}.{rest}"] = tensor
    return tensors


def original_ltx(module):
    """Each part has one list, in which runs of resnets and resamplers take turns."""
    names = {}
    for level in range(len(module.encoder.down_blocks)):
        names[f"encoder.down_blocks.{level}.downsamplers.0"] = f"encoder.down.{2 * level + 1}"
        names[f"encoder.down_blocks.{level}"] = f"encoder.down.{2 * level}"
    numbers = itertools.count(1)
    for level, block in enumerate(module.decoder.up_blocks):
        if block.conv_in is not None:  # a pruned decoder's
            names[f"decoder.up_blocks.{level}.conv_in"] = f"decoder.up.{next(numbers)}"
        names[f"decoder.up_blocks.{level}.upsamplers.0"] = f"decoder.up.{next(numbers)}"
        names[f"decoder.up_blocks.{level}"] = f"decoder.up.{next(numbers)}"
    names |= {
        "encoder.mid_block": f"encoder.down.{2 * len(module.encoder.down_blocks)}",
        "decoder.mid_block": "decoder.up.0",
        ".down.": ".down_blocks.",
        ".up.": ".up_blocks.",
        "resnets": "res_blocks",
        "decoder.time_embedder": "decoder.last_time_embedder",
        "decoder.scale_shift_table": "decoder.last_scale_shift_table",
        "latents_mean": "per_channel_statistics.mean-of-means",
        "latents_std": "per_channel_statistics.std-of-means",
    }
    tensors = {replaced(key, names): tensor for key, tensor in module.state_dict().items()}
    return tensors | {"per_channel_statistics.channel": torch.arange(module.config.latent_channels)}


def original_hunyuan(module):
    names = {"up_blocks": "up", **LDM_NAMES}
    return {replaced(key, names): tensor for key, tensor in module.state_dict().items()}


def original_qwen_image_2_1(module):
    """ComfyUI's file has Wan 2.2's names, and its filters have a time axis."""
    tensors = {}
    for key, tensor in original_wan(module).items():
        is_in_3d = tensor.ndim == 4 and key.endswith("weight") and not re.search(r"resample|middle\.1", key)
        tensors[key] = tensor[:, :, None] if is_in_3d else tensor
    return tensors


MOCHI_NAMES = {
    "norm1.norm_layer": "stack.0",
    "conv1.conv": "stack.2",
    "norm2.norm_layer": "stack.3",
    "conv2.conv": "stack.5",
    "norm_out.norm_layer": "output_norm",
    ".norm_layer": "",
    "to_q": "qkv",
    "to_out.0": "out",
    "proj_out": "output_proj",
}


def original_mochi(module):
    """The encoder is one list, of its first and last resnets and of its levels. Attention lies in its resnet."""
    depths, levels = module.config.layers_per_block, len(module.config.temporal_expansions)
    names = {"encoder.proj_in.": "encoder.layers.0.", "decoder.conv_in.": "decoder.blocks.0.0."}
    # For each run of resnets: the list that holds it in the original, and the number there of its first.
    runs = {
        "encoder.block_in": ("encoder.layers", 1),
        "encoder.block_out": ("encoder.layers", 1 + depths[0] + levels),
        "decoder.block_in": ("decoder.blocks.0", 1),
        "decoder.block_out": (f"decoder.blocks.{levels + 1}", 0),
    }
    for level in range(levels):
        down, up = f"encoder.layers.{1 + depths[0] + level}.layers", f"decoder.blocks.{level + 1}"
        runs |= {f"encoder.down_blocks.{level}": (down, 1), f"decoder.up_blocks.{level}": (f"{up}.blocks", 0)}
        names[f"encoder.down_blocks.{level}.conv_in.conv."] = f"{down}.0."
        names[f"decoder.up_blocks.{level}.proj."] = f"{up}.proj."
    for run, (holder, first) in runs.items():
        for index in range(max(depths)):
            for kind, inner in {"resnets": "", "norms": "attn_block.norm.", "attentions": "attn_block.attn."}.items():
                names[f"{run}.{kind}.{index}."] = f"{holder}.{first + index}.{inner}"
    state, tensors = module.state_dict(), {}
    for key, tensor in state.items():
        if ".to_q." in key:
            tensor = torch.cat([state[key.replace("to_q", name)] for name in ("to_q", "to_k", "to_v")])
        if ".to_k." not in key and ".to_v." not in key:
            tensors[replaced(key, names | MOCHI_NAMES)] = tensor
    return tensors


def as_mochis_authors_run_it(module):
    """Has each upsampler drop the frames before the one that a clip's first latent frame stands for."""
    module.drop_last_temporal_frames = False
    for block in module.decoder.up_blocks:
        block.register_forward_hook(lambda block, _, out: (out[0][:, :, block.temporal_expansion - 1 :], out[1]))
    return module
