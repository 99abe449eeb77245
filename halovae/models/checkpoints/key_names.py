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
# Checkpoints keep these layers beside the encoder and the decoder, and the models keep them inside.
QUANT_CONV_NAMES = (
    (r"^quant_conv", "encoder.quant_conv"),
    (r"^post_quant_conv", "decoder.post_quant_conv"),
)
