"""Rules that several families use to rename a checkpoint's keys, as (pattern, replacement) for `re.sub`."""

# Early diffusers had other names for attention's projections.
OLD_ATTENTION_NAMES = (
    (r"\.query\.", ".to_q."),
    (r"\.key\.", ".to_k."),
    (r"\.value\.", ".to_v."),
    (r"\.proj_attn\.", ".to_out.0."),
)
# The latent-diffusion code had other names for levels.
LDM_LEVEL_NAMES = (
    (r"^encoder\.down\.", "encoder.down_blocks."),
    (r"\.block\.", ".resnets."),
    (r"\.(down|up)sample\.", r".\1samplers.0."),
    (r"\.nin_shortcut\.", ".conv_shortcut."),
)
# Likewise for the middle, and for attention.
LDM_MID_NAMES = (
    (r"\.mid\.block_1\.", ".mid_block.resnets.0."),
    (r"\.mid\.block_2\.", ".mid_block.resnets.1."),
    (r"\.mid\.attn_1\.", ".mid_block.attentions.0."),
    (r"\.attn\.(\d+)\.", r".attentions.\1."),
    (r"(\.attentions\.\d+)\.([qkv])\.", r"\1.to_\2."),
    (r"(\.attentions\.\d+)\.proj_out\.", r"\1.to_out.0."),
    (r"(\.attentions\.\d+)\.norm\.", r"\1.group_norm."),
)
# Some code wraps each convolution in a layer that pads its input.
INNER_CONV_NAME = (r"\.conv\.(weight|bias)$", r".\1")
# Checkpoints keep these layers beside the encoder and the decoder, and the models keep them inside.
QUANT_CONV_NAMES = (
    (r"^quant_conv", "encoder.quant_conv"),
    (r"^post_quant_conv", "decoder.post_quant_conv"),
)
