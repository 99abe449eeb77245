"""Real pipelines of diffusers with tiny components. Each builder returns (class, components but the VAE, call)."""

from types import SimpleNamespace

import diffusers
import torch
from diffusers.pipelines.ltx2 import LTX2Vocoder
from families import narrow
from PIL import Image
from support import noise

PICTURE = Image.fromarray((noise(32, 48, 3).sigmoid() * 255).byte().numpy())
NO_TEXT = {"tokenizer": None, "text_encoder": None}
NO_TEXT_2 = {**NO_TEXT, "tokenizer_2": None, "text_encoder_2": None}


def flow_parts(transformer, text=NO_TEXT):
    return {**text, "transformer": transformer, "scheduler": diffusers.FlowMatchEulerDiscreteScheduler()}


def wan(kind, channels, **call):
    transformer = diffusers.WanTransformer3DModel(
        num_attention_heads=2,
        attention_head_dim=12,
        in_channels=channels,
        out_channels=4,
        text_dim=8,
        freq_dim=16,
        ffn_dim=16,
        num_layers=1,
    )
    return (
        kind,
        flow_parts(transformer),
        {"prompt_embeds": noise(1, 4, 8), "guidance_scale": 1, "num_frames": 9, **call},
    )


def qwen_image(kind=diffusers.QwenImagePipeline, **more):
    transformer = diffusers.QwenImageTransformer2DModel(
        in_channels=16,
        out_channels=4,
        num_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=8,
        axes_dims_rope=(8, 4, 4),
    )
    call = {
        "prompt_embeds": noise(1, 4, 8),
        "prompt_embeds_mask": torch.ones(1, 4, dtype=torch.long),
        "true_cfg_scale": 1,
    }
    return kind, flow_parts(transformer), call | more


def qwen_image_2_1():
    transformer = diffusers.QwenImage21Transformer2DModel(
        in_channels=4,
        out_channels=4,
        num_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        context_in_dim=8,
        axes_dims_rope=(8, 4, 4),
    )
    parts = flow_parts(transformer, {"text_encoder": None, "processor": Processor()})
    return diffusers.QwenImage21Pipeline, parts, {"prompt_embeds": noise(1, 4, 8), "width": 64}


class Processor:
    """As much of a text processor as Qwen-Image 2.1's pipeline needs when it is given embeddings."""

    tokenizer = SimpleNamespace(encode=lambda text: [0])

    def apply_chat_template(self, *messages, **options):
        return [[0]]


def ltx_image_to_video():
    transformer = diffusers.LTXVideoTransformer3DModel(
        in_channels=8,
        out_channels=8,
        num_attention_heads=1,
        attention_head_dim=12,
        cross_attention_dim=12,
        num_layers=1,
        caption_channels=8,
    )
    call = {
        "prompt_embeds": noise(1, 4, 8),
        "prompt_attention_mask": torch.ones(1, 4),
        "guidance_scale": 1,
        "image": PICTURE,
        "num_frames": 9,
        "width": 64,
        "decode_timestep": 0.05,
    }
    return diffusers.LTXImageToVideoPipeline, flow_parts(transformer), call


def ltx_2_image_to_video():
    transformer = diffusers.LTX2VideoTransformer3DModel(
        in_channels=8,
        out_channels=8,
        num_attention_heads=1,
        attention_head_dim=12,
        cross_attention_dim=12,
        audio_in_channels=8,
        audio_out_channels=8,
        audio_num_attention_heads=1,
        audio_attention_head_dim=12,
        audio_cross_attention_dim=12,
        num_layers=1,
        caption_channels=8,
    )
    connectors = diffusers.LTX2TextConnectors(
        caption_channels=8,
        text_proj_in_factor=1,
        video_connector_num_attention_heads=1,
        video_connector_attention_head_dim=8,
        video_connector_num_learnable_registers=None,
        audio_connector_num_attention_heads=1,
        audio_connector_attention_head_dim=8,
        audio_connector_num_learnable_registers=None,
    )
    audio_vae = diffusers.AutoencoderKLLTX2Audio(base_channels=8, num_res_blocks=1, latent_channels=4, mel_bins=8)
    vocoder = LTX2Vocoder(in_channels=16, hidden_channels=4, upsample_kernel_sizes=[4], upsample_factors=[2])
    parts = flow_parts(transformer) | {"connectors": connectors, "audio_vae": audio_vae, "vocoder": vocoder}
    embeds, mask = noise(1, 4, 8), torch.ones(1, 4)
    call = {
        "prompt_embeds": embeds,
        "prompt_attention_mask": mask,
        "negative_prompt_embeds": -embeds,
        "negative_prompt_attention_mask": mask,
        "spatio_temporal_guidance_blocks": [0],
        "image": PICTURE,
        "image_crf": 0,
        "num_frames": 9,
        "width": 64,
    }
    return diffusers.LTX2ImageToVideoPipeline, parts, call


def hunyuan_video():
    transformer = diffusers.HunyuanVideo15Transformer3DModel(
        in_channels=9,
        out_channels=4,
        num_attention_heads=1,
        attention_head_dim=12,
        num_layers=1,
        num_refiner_layers=1,
        text_embed_dim=8,
        text_embed_2_dim=8,
        image_embed_dim=8,
        rope_axes_dim=(4, 4, 4),
        task_type="t2v",
    )
    parts = flow_parts(transformer, NO_TEXT_2) | {"guider": diffusers.ClassifierFreeGuidance(enabled=False)}
    embeds, mask = noise(1, 4, 8), torch.ones(1, 4)
    call = {
        "prompt_embeds": embeds,
        "prompt_embeds_mask": mask,
        "prompt_embeds_2": embeds,
        "prompt_embeds_mask_2": mask,
    }
    return diffusers.HunyuanVideo15Pipeline, parts, call | {"num_frames": 9}


def hunyuan_video_1_0():
    transformer = diffusers.HunyuanVideoTransformer3DModel(
        in_channels=4,
        out_channels=4,
        num_attention_heads=1,
        attention_head_dim=12,
        num_layers=1,
        num_single_layers=1,
        num_refiner_layers=1,
        text_embed_dim=8,
        pooled_projection_dim=8,
        rope_axes_dim=(4, 4, 4),
    )
    call = {
        "prompt_embeds": noise(1, 4, 8),
        "pooled_prompt_embeds": noise(1, 8),
        "prompt_attention_mask": torch.ones(1, 4),
        "num_frames": 21,  # two segments
    }
    return diffusers.HunyuanVideoPipeline, flow_parts(transformer, NO_TEXT_2), call


def cogvideox(kind, channels, **more):
    transformer = diffusers.CogVideoXTransformer3DModel(
        num_attention_heads=1,
        attention_head_dim=16,
        in_channels=channels,
        out_channels=4,
        time_embed_dim=8,
        text_embed_dim=8,
        num_layers=1,
        sample_height=4,
        sample_width=6,
        sample_frames=17,
        max_text_seq_length=4,
    )
    parts = {**NO_TEXT, "transformer": transformer.eval(), "scheduler": diffusers.CogVideoXDDIMScheduler()}
    return kind, parts, {"prompt_embeds": noise(1, 4, 8), "guidance_scale": 1, **more}


def sdxl():
    unet = diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(8, 8),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        norm_num_groups=2,
        attention_head_dim=2,
        cross_attention_dim=8,
        addition_embed_type="text_time",
        addition_time_embed_dim=2,
        projection_class_embeddings_input_dim=20,
    )
    parts = {**NO_TEXT_2, "unet": unet, "scheduler": diffusers.EulerDiscreteScheduler(), "add_watermarker": False}
    call = {"prompt_embeds": noise(1, 4, 8), "pooled_prompt_embeds": noise(1, 8), "guidance_scale": 1}
    return diffusers.StableDiffusionXLPipeline, parts, call


def flux_image_to_image():
    transformer = diffusers.FluxTransformer2DModel(
        in_channels=16,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=8,
        pooled_projection_dim=8,
        axes_dims_rope=(4, 4, 8),
    )
    call = {"prompt_embeds": noise(1, 4, 8), "pooled_prompt_embeds": noise(1, 8), "image": PICTURE, "strength": 0.5}
    return diffusers.FluxImg2ImgPipeline, flow_parts(transformer, NO_TEXT_2), call


def sd_image_to_image():
    unet = diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=[8],
        down_block_types=["DownBlock2D"],
        up_block_types=["UpBlock2D"],
        layers_per_block=1,
        norm_num_groups=2,
        cross_attention_dim=8,
    )
    scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    no_checker = {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}
    call = {"prompt_embeds": noise(1, 4, 8), "guidance_scale": 1, "image": PICTURE, "strength": 0.5}
    return (
        diffusers.StableDiffusionImg2ImgPipeline,
        {**NO_TEXT, **no_checker, "unet": unet, "scheduler": scheduler},
        call,
    )


def sana_video(kind=diffusers.SanaVideoPipeline, **more):
    transformer = diffusers.SanaVideoTransformer3DModel(
        in_channels=4,
        out_channels=4,
        num_attention_heads=1,
        attention_head_dim=12,
        num_layers=1,
        num_cross_attention_heads=1,
        cross_attention_head_dim=12,
        cross_attention_dim=12,
        caption_channels=4,
        rope_max_seq_len=16,
    )
    call = {
        "prompt_embeds": noise(1, 3, 4),
        "prompt_attention_mask": torch.ones(1, 3),
        "negative_prompt": None,
        "guidance_scale": 1,
        "frames": 5,
        "width": 64,
        "use_resolution_binning": False,
    }
    return kind, flow_parts(transformer.eval()), call | more


def mochi():
    transformer = diffusers.MochiTransformer3DModel(
        num_attention_heads=2,
        attention_head_dim=8,
        num_layers=2,
        pooled_projection_dim=16,
        text_embed_dim=16,
        time_embed_dim=4,
    )
    call = {"prompt_embeds": noise(1, 4, 16), "prompt_attention_mask": torch.ones(1, 4), "guidance_scale": 1}
    return diffusers.MochiPipeline, flow_parts(transformer), call | {"num_frames": 7}


PIPELINES = {
    "wan text to video": ("wan2.1", lambda: wan(diffusers.WanPipeline, 4)),
    "wan image to video": ("wan2.1", lambda: wan(diffusers.WanImageToVideoPipeline, 12, image=PICTURE)),
    "qwen-image": ("qwen-image", qwen_image),
    "sdxl": ("sdxl", sdxl),
    "flux image to image": ("flux1", flux_image_to_image),
    "sd image to image": ("sdxl", sd_image_to_image),
    "qwen-image image to image": (
        "qwen-image",
        lambda: qwen_image(diffusers.QwenImageImg2ImgPipeline, image=PICTURE, strength=0.5),
    ),
    "sana video": ("wan2.1", sana_video),
    "sana image to video": ("wan2.1", lambda: sana_video(diffusers.SanaImageToVideoPipeline, image=PICTURE)),
    "qwen-image 2.1": ("qwen-image2.1", qwen_image_2_1),
    "ltx image to video": ("ltx0.9.5", ltx_image_to_video),
    "ltx-2 image to video": ("ltx2.3", ltx_2_image_to_video),
    "hunyuan video 1.5": ("hunyuan1.5", hunyuan_video),
    "mochi": ("mochi", mochi),
    "hunyuan video 1.0": ("hunyuan1.0", hunyuan_video_1_0),
    "cogvideox image to video": (
        "cogvideox",
        lambda: cogvideox(diffusers.CogVideoXImageToVideoPipeline, 8, image=PICTURE, num_frames=17),
    ),
    "cogvideox video to video": (  # of a length that leaves frames over
        "cogvideox",
        lambda: cogvideox(diffusers.CogVideoXVideoToVideoPipeline, 4, video=[PICTURE.rotate(i) for i in range(19)]),
    ),
    "sd image to image, tiny": ("taesd", sd_image_to_image),
}


def make_pipeline(title, vae=None, dtype=torch.float32):
    """Returns a new pipeline and the arguments of its call. A `vae` that is given keeps its type."""
    torch.manual_seed(0)
    name, make = PIPELINES[title]
    kind, parts, call = make()
    pipe = kind(vae=narrow(name), **parts).to(dtype)
    if vae is not None:
        pipe = kind(vae=vae, **parts)
    return pipe, {key: value.to(dtype) if key.endswith("embeds") else value for key, value in call.items()}


def generate(pipe, call):
    pipe.set_progress_bar_config(disable=True)
    # LTX draws the noise for its decoder with torch.randn, which takes no generator of another device.
    is_ltx = isinstance(pipe, diffusers.LTXImageToVideoPipeline)
    generator = torch.Generator(pipe.device if is_ltx else "cpu").manual_seed(0)
    call = {"height": 32, "width": 48, **call}
    return pipe(**call, num_inference_steps=2, generator=generator, output_type="pt")[0]
