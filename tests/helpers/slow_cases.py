"""The slow cases that get the mark `exhaustive`. For each, a quicker case of the same test runs by default."""

from fnmatch import fnmatchcase

# A test's name, and patterns for the ids of its cases.
SLOW_CASES = {
    "test_a_batch_on_three_ranks": ["pixel-float32-height"],
    "test_a_clip_of_chunks_of_every_length": ["cpu-group-float32-height-zeros-2"],
    "test_each_family_keeps_its_conventions": ["seedvr2-accelerate", "wan2.2-accelerate"],
    "test_every_family": ["*no rewrites, by width", "wan2.2-*no rewrites*"],
    "test_every_stage_builds": ["wan2.1-*"],
    "test_float16_on_two_ranks": ["h3-encoder", "wan2.1-*"],
    "test_float32": ["cpu-seedvr2-3-decoder", "cpu-wan2.1-3-*", "cpu-qwen-image-*", "cpu-sdxl-*", "cpu-flux1-*"],
    "test_float32_on_two_ranks": ["seedvr2-decoder"],
    "test_graphs_are_standard_onnx_that_suits_tensorrt": ["float16"],
    "test_h3_tiles_and_windows": ["encoder-7-18-30-2-1"],
    "test_released_architectures_pass_the_check_of_each_kernel_that_they_use": ["wan2.2-*"],
    "test_tensorrt_builds_every_stage": ["bfloat16"],
    "test_the_eager_model_and_the_torch_backend": ["h3-encoder"],
    "test_the_stated_scratch_is_what_each_stage_takes": ["ltx2.3-*", "hunyuan1.5-*"],
    "test_torch_moves_no_activation": ["ltx2.3-*", "hunyuan1.5-*"],
    "test_validate": ["cpu-seedvr2-bfloat16"],
}


def is_slow(item):
    if not hasattr(item, "callspec"):
        return False
    return any(fnmatchcase(item.callspec.id, pattern) for pattern in SLOW_CASES.get(item.originalname, ()))
