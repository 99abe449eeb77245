"""The plug-ins of SGLang and vLLM-Omni, through their entry points, in stand-ins for the stacks."""

import json
import os
import pickle
import subprocess
import sys
import types

import diffusers
import pytest
import stack_doubles
import torch
from families import CONFIGS, expected, sample
from stack_doubles import (
    OmniSeedVR,
    OmniWan,
    Pipeline,
    RealTimePipeline,
    ServerArgs,
    SGLangKL,
    SGLangQwenImage,
    SGLangWan,
    StagedPipeline,
    WanStreamingDecoder,
    stock,
)
from support import error, noise, slow

from halovae.errors import CheckpointError, HalovaeError, InputError
from halovae.integrations.stacks.entry_points import InterfaceError
from halovae.runtime.vae import VAE

pytestmark = pytest.mark.usefixtures("shared_cache")

SGLANG, OMNI = "sglang.multimodal_gen.plugins", "vllm_omni.general_plugins"
WAN = "wan2.1"


def opt_in(monkeypatch, group, **options):
    monkeypatch.setenv("HALOVAE_ACCELERATE", "1")
    monkeypatch.setenv("HALOVAE_OPTIONS", json.dumps({"backend": "torch", **options}))
    stack_doubles.entry_point(group)()


def in_sglang(monkeypatch, folder, module, group=None, component="vae", arguments=None, device="cpu", **options):
    sglang = stack_doubles.install_sglang(monkeypatch, group, device)
    opt_in(monkeypatch, SGLANG, **options)
    return loaded_by(sglang, folder, module, component, arguments)


def loaded_by(sglang, folder, module, component="vae", arguments=None):
    module.save_config(folder)
    vae, memory = sglang.ComponentLoader(module).load(str(folder), arguments or ServerArgs(), component, "diffusers")
    assert memory == 0.5
    sglang.build_pipeline(types.SimpleNamespace(modules={component: vae}))
    return vae


def in_omni(monkeypatch, pipeline, group=None):
    loader = stack_doubles.install_vllm_omni(monkeypatch, group)(pipeline)
    opt_in(monkeypatch, OMNI)
    assert loader.load_model(load_device="cpu") is pipeline
    assert (loader.fast_path, loader.od_config.vae_fast_path) == ("off", "lossless")
    return pipeline


def inputs(name, latents=3):
    return sample(name, "encoder", latents, 2, 3), sample(name, "decoder", latents, 2, 3)


# Opting in


def test_without_the_switch_nothing_is_imported():
    program = (
        "import sys; from halovae.integrations.stacks.entry_points import *; for_sglang(); for_vllm_omni();"
        "print([name for name in sys.modules if name.startswith(('torch', 'sglang', 'vllm', 'halovae.runtime'))])"
    )
    environment = {**os.environ, "HALOVAE_ACCELERATE": "0", "HALOVAE_OPTIONS": "{}"}
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, env=environment)
    assert done.stdout.strip() == "[]", done.stderr


@pytest.mark.parametrize(("group", "raised"), [(SGLANG, SystemExit), (OMNI, InputError)])
def test_a_switch_that_is_neither_on_nor_off_stops_the_stack(monkeypatch, group, raised):
    monkeypatch.setenv("HALOVAE_ACCELERATE", "yes")
    with pytest.raises(raised, match="HALOVAE_ACCELERATE must be 1 or 0, found 'yes'"):
        stack_doubles.entry_point(group)()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("memory=8GiB", "must be a JSON object"),
        ("[]", "must be a JSON object"),
        ('{"gpus": 2}', "cannot set `gpus`"),
        ('{"memroy": 1}', "unknown option 'memroy'"),
        ('{"dtype": "int8"}', "int8"),
    ],
)
def test_bad_options_stop_the_stack_before_it_loads_a_model(monkeypatch, text, message):
    stack_doubles.install_vllm_omni(monkeypatch)
    monkeypatch.setenv("HALOVAE_ACCELERATE", "1")
    monkeypatch.setenv("HALOVAE_OPTIONS", text)
    with pytest.raises(InputError, match=f"HALOVAE_OPTIONS.*{message}"):
        stack_doubles.entry_point(OMNI)()


# SGLang


@pytest.mark.parametrize(("kind", "name"), [(SGLangKL, "flux1"), slow(SGLangQwenImage, "qwen-image")])
def test_sglangs_image_vaes(monkeypatch, tmp_path, kind, name):
    vae, (x, z) = in_sglang(monkeypatch, tmp_path, stock(kind, name)), inputs(name, latents=1)
    assert isinstance(vae, kind) and type(vae).__name__ == kind.__name__ and vae.vae.backend == "torch"
    encoded = vae.encode(x)
    posterior = encoded.latent_dist if kind is SGLangKL else encoded
    assert error(posterior.parameters, expected(name, "encoder", x)) < 1e-4
    assert error(vae.decode(z), expected(name, "decoder", z)) < 1e-4
    with pytest.raises(InputError, match="no layers to call"):
        vae.decoder(z)


def test_sglangs_wan(monkeypatch, tmp_path):
    own, (x, z) = stock(SGLangWan, WAN), inputs(WAN)
    vae, pixels = in_sglang(monkeypatch, tmp_path, own), expected(WAN, "decoder", z)
    assert error(vae.encode(x, latent_frames=5).parameters, own.encode(x, latent_frames=5).parameters) < 1e-4
    assert error(vae.encode_video(x), own.encode_video(x)) < 1e-4
    groups = iter(x.split([1, 4, 4], dim=2))
    assert error(vae.encode_causal_groups(groups).parameters, expected(WAN, "encoder", x)) < 1e-4
    with pytest.raises(InputError, match="no frames"):
        vae.encode_causal_groups([])
    assert error(vae.decode(z), pixels) < 1e-4 and vae.decode(z.bfloat16()).dtype == torch.float32

    start, pieces, made = vae.vae.counters.frames_decoded, [], []

    def on_frames(frames):
        pieces.append(frames)
        made.append(vae.vae.counters.frames_decoded - start)

    assert error(vae.decode(z, on_frames=on_frames), pixels) < 1e-4 and error(torch.cat(pieces, 2), pixels) < 1e-4
    assert made == [1, 5, 9]

    for _ in range(2):
        first = vae.causal_decode(z[:, :, :2])
        vae.encode(x)
        assert error(torch.cat([first, vae.causal_decode(z[:, :, 2:])], 2), pixels) < 1e-4
        vae.reset_causal_decode_state()
    vae.causal_decode(z)
    with pytest.raises(InputError, match="NaN"):
        vae.causal_decode(z * torch.nan)
    assert error(vae.causal_decode(z), pixels) < 1e-4  # an error starts a new clip


def test_a_cast_that_sglang_has_undone_does_not_round_the_results(monkeypatch, tmp_path):
    vae, (_, z) = in_sglang(monkeypatch, tmp_path, stock(SGLangKL, "flux1")), inputs("flux1")
    assert error(vae.to(torch.bfloat16).decode(z), expected("flux1", "decoder", z)) < 1e-4


@pytest.mark.parametrize(("options", "releases"), [({}, [True]), ({"memory": "1GiB"}, [])])
def test_buffers_go_back_after_a_call_unless_there_is_a_budget(monkeypatch, tmp_path, options, releases):
    vae, found = in_sglang(monkeypatch, tmp_path, stock(SGLangKL, "flux1"), **options), []
    monkeypatch.setattr(VAE, "release", lambda self, keep_weights=False: found.append(keep_weights))
    vae.decode(inputs("flux1")[1])
    assert found == releases


def test_an_audio_vae_stays(monkeypatch, tmp_path):
    own = stock(SGLangKL, "flux1")
    assert in_sglang(monkeypatch, tmp_path, own, component="audio_vae") is own


@pytest.mark.parametrize(
    ("component", "before", "after"),
    [
        ("vae", "layerwise-offload", "resident"),
        ("vae", "component-offload", "component-offload"),
        ("transformer", "layerwise-offload", "layerwise-offload"),
    ],
)
def test_sglang_does_not_offload_a_drop_in_layer_by_layer(monkeypatch, tmp_path, component, before, after):
    arguments = ServerArgs(before)
    in_sglang(monkeypatch, tmp_path, stock(SGLangKL, "flux1"), component=component, arguments=arguments)
    assert arguments.mode == after


def test_a_stock_that_is_faster_stays_with_a_warning(cuda, monkeypatch, tmp_path, caplog):
    for package in ("triton", "tensorrt_rtx"):
        monkeypatch.setitem(sys.modules, package, None)
    own = stock(SGLangKL, "flux1")
    assert in_sglang(monkeypatch, tmp_path, own, device="cuda:0", backend=None) is own
    assert "the original VAE stays" in caplog.text


def test_an_offloaded_wan_on_a_gpu(gpu, monkeypatch, tmp_path):
    own, (x, z), pieces = stock(SGLangWan, WAN), inputs(WAN), []
    vae = in_sglang(monkeypatch, tmp_path, own, device="cuda:0", dtype="float32")
    backend, pixels = vae.vae._executor.backend, expected(WAN, "decoder", z)
    assert vae.device.type == "cpu" and vae.vae.device.type == "cuda" and backend.weight_bytes() == 0
    vae.to("cuda")
    results = [vae.decode(z.cuda(), on_frames=pieces.append), torch.cat(pieces, 2), vae.causal_decode(z.cuda())]
    assert all(result.is_cuda and error(result.cpu(), pixels) < 1e-4 for result in results)
    padded = vae.encode(x.cuda(), latent_frames=4).parameters
    assert error(padded.cpu(), own.encode(x, latent_frames=4).parameters) < 1e-4
    vae.reset_causal_decode_state()
    assert backend.weight_bytes() > 0
    vae.to("cpu")
    assert backend.weight_bytes() == 0


def test_sglang_cannot_update_the_weights_of_a_drop_in(monkeypatch, tmp_path):
    vae = in_sglang(monkeypatch, tmp_path, stock(SGLangKL, "flux1"))
    updater = sys.modules["sglang.multimodal_gen.runtime.post_training.weights_updater"].WeightsUpdater()
    assert updater._collect_modules({"transformer": None}) == [("transformer", None)]
    with pytest.raises(ValueError, match="'vae' from a bundle"):
        updater._collect_modules({"vae": vae})


def test_a_pipeline_that_has_not_used_sglangs_loader_is_stopped(monkeypatch, tmp_path, caplog):
    sglang = stack_doubles.install_sglang(monkeypatch)
    opt_in(monkeypatch, SGLANG)
    wrapped = types.SimpleNamespace(modules={"vae": Pipeline(loaded_by(sglang, tmp_path, stock(SGLangKL, "flux1")))})
    assert sglang.build_pipeline(wrapped) is wrapped and "nothing to run" not in caplog.text
    own = stock(SGLangKL, "flux1")
    for members in [{"modules": {"video_vae": own}}, {"modules": {}, "diffusers_pipe": Pipeline(own)}]:
        with pytest.raises(CheckpointError, match=r"SGLangKL without the component loader.*unset HALOVAE_ACCELERATE"):
            sglang.build_pipeline(types.SimpleNamespace(**members))
    sglang.build_pipeline(types.SimpleNamespace(modules={"transformer": own}))
    assert "nothing to run in this worker" in caplog.text


def sglang_on_a_rank(group, cache, folder):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("XDG_CACHE_HOME", cache)
        own, (x, z), pieces = stock(SGLangWan, WAN), inputs(WAN), []
        own.use_parallel_decode = True
        sglang = stack_doubles.install_sglang(monkeypatch, group)
        opt_in(monkeypatch, SGLANG)
        vae, is_main = loaded_by(sglang, folder / str(group.rank()), own), group.rank() == 0
        if is_main:  # as when its MP4 encoder has failed
            sglang.decodes_alone = True
            with pytest.raises(InputError, match=r"decode alone.*divided over 2 ranks"):
                vae.decode(z)
            sglang.decodes_alone = False
        moments = vae.encode(x).parameters if is_main else None  # as in a stage that runs on one rank
        results = [vae.decode(z, on_frames=pieces.append if is_main else None), vae.decode(torch.cat([z, z]))[1:]]
        results.append(torch.cat([vae.causal_decode(block) for block in z.split(2, dim=2)], 2))
        vae.reset_causal_decode_state()
        return vae.vae.ranks, moments, pieces, results


def test_sglang_on_two_ranks_of_which_one_encodes_and_has_a_callback(ranks, tmp_path):
    first, second = ranks.run(2, sglang_on_a_rank, os.environ["XDG_CACHE_HOME"], tmp_path)
    (x, z), (size, moments, pieces, results) = inputs(WAN), first
    assert size == 2 and error(moments, expected(WAN, "encoder", x)) < 1e-4 and len(pieces) == 3
    for pixels in [torch.cat(pieces, 2), *results, *second[3]]:
        assert error(pixels, expected(WAN, "decoder", z)) < 1e-4


# vLLM-Omni


@pytest.mark.parametrize("name", ["flux1", slow("qwen-image"), slow("wan2.2")])
def test_omnis_diffusers_vaes(monkeypatch, name):
    kind = getattr(diffusers, CONFIGS[name][0])
    own, (x, z) = stock(kind, name), inputs(name)
    vae = in_omni(monkeypatch, Pipeline(own)).vae
    assert vae is not own and isinstance(vae, kind) and vae.config == own.config and vae.dtype == torch.float32
    assert error(vae.encode(x).latent_dist.parameters, expected(name, "encoder", x)) < 1e-4
    assert error(vae.decode(z, return_dict=False)[0], expected(name, "decoder", z)) < 1e-4


def test_omnis_seedvr(monkeypatch, model):
    vae, x = in_omni(monkeypatch, Pipeline(OmniSeedVR())).vae, noise(1, 3, 5, 16, 24)
    posterior = vae.encode(x, chunk_size=4)
    assert error(posterior.parameters, model.encode(x)) < 1e-4 and vae.vae.counters.frames_encoded > 0
    assert error(vae.decode(posterior.mean), model.decode(posterior.mean)) < 1e-4


def test_omnis_chunks_and_sessions(monkeypatch):
    own, (_, z), pieces = stock(OmniWan, WAN), inputs(WAN), []
    own.use_tiling = True
    pipeline = in_omni(monkeypatch, RealTimePipeline(own))
    vae, decoder, pixels = pipeline.vae, pipeline._streaming_decoder(), expected(WAN, "decoder", z)
    assert not vae.use_tiling and vae.encoder is own.encoder and vae.chunk_value_range == (-1, 1)
    vae.decode_with_chunks(z, on_chunk=pieces.append)
    assert len(pieces) == 3 and error(torch.cat(pieces, 2), pixels) < 1e-4

    one, other = decoder.new_decode_state("one"), decoder.new_decode_state("other")
    blocks = [(decoder.decode_chunk(block, one), decoder.decode_chunk(-block, other)) for block in z.split(2, dim=2)]
    of_one, of_other = (torch.cat(frames, 2) for frames in zip(*blocks, strict=True))
    assert error(of_one, pixels) < 1e-4 and error(of_other, expected(WAN, "decoder", -z)) < 1e-4
    assert (one.frames_decoded, one.chunks_decoded) == (3, 2)
    one.release()
    assert error(decoder.decode_chunk(z, one), pixels) < 1e-4
    assert decoder.declared_state_bytes(height=2, width=3, dtype=torch.bfloat16) == 24  # the caches are float32
    with pytest.raises(InputError, match="has no output_format"):
        decoder.decode_chunk(z, one, output_format="planar_uint8")


@pytest.mark.parametrize("is_made_at_the_start", [True, False])
def test_omnis_other_real_time_pipelines(monkeypatch, is_made_at_the_start):
    own, (_, z) = stock(OmniWan, WAN), inputs(WAN)
    pipeline, layers = Pipeline(own), own.decoder
    pipeline._streaming_decoder = WanStreamingDecoder(own) if is_made_at_the_start else None
    vae, decoder = in_omni(monkeypatch, pipeline).vae, pipeline._streaming_decoder
    state, before = decoder.new_decode_state("one"), vae.vae.counters.frames_decoded
    frames = torch.cat([decoder.decode_chunk(block, state) for block in z.split(2, dim=2)], 2)
    assert error(frames, expected(WAN, "decoder", z)) < 1e-4 and vae.vae.counters.frames_decoded == before + 9

    def sizes(decoder):
        return [[resnet.conv1.in_channels for resnet in block.resnets] for block in decoder.up_blocks]

    assert sizes(vae.decoder) == sizes(layers) and not list(vae.decoder.parameters())
    for call in (vae.decoder.conv_in, own.decode):
        with pytest.raises(InputError, match="no layers to call"):
            call(z)


def omni_in_a_later_stage(group, cache, patch_parallel_size):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("XDG_CACHE_HOME", cache)
        own, (_, z) = stock(OmniWan, WAN), inputs(WAN)
        own.distributed_executor = types.SimpleNamespace(group=group, parallel_size=patch_parallel_size)
        stale = z + group.rank()
        return in_omni(monkeypatch, StagedPipeline(own, z), group).vae.decode(stale)[0]


def test_omnis_pipeline_parallelism_settles_who_decodes_what(ranks):
    cache, pixels = os.environ["XDG_CACHE_HOME"], expected(WAN, "decoder", inputs(WAN)[1])
    assert ranks.run(2, omni_in_a_later_stage, cache, 1) == [None, None]
    assert all(error(found, pixels) < 1e-4 for found in ranks.run(2, omni_in_a_later_stage, cache, 2))


def test_omnis_profiler_and_other_holders_get_the_drop_in(monkeypatch):
    own = stock(diffusers.AutoencoderKL, "flux1")
    pipeline, (_, z) = Pipeline(own), inputs("flux1")
    pipeline.inner, pipeline.enable_diffusion_pipeline_profiler = Pipeline(own), True
    pipeline.alias = own
    own.decode = own.decode  # where the profiler puts its wrapper
    vae = in_omni(monkeypatch, pipeline).vae
    before = vae.vae.counters.frames_decoded
    vae.decode(z)
    assert pipeline.inner.vae is pipeline.alias is vae and pipeline.profiled == ["vae.decode"]
    assert vae.vae.counters.frames_decoded == before + 1
    sys.modules["vllm_omni.diffusion.model_loader.diffusers_loader"].DiffusersPipelineLoader(pipeline).load_model("cpu")
    assert pipeline.vae is vae


def test_a_stage_without_a_vae_gets_a_warning(monkeypatch, caplog):
    assert in_omni(monkeypatch, Pipeline(None)).vae is None and "Pipeline has no `vae`" in caplog.text


def omni_on_a_rank(group, cache, patch_parallel_size):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("XDG_CACHE_HOME", cache)
        own, (x, z), pieces = stock(OmniWan, WAN), inputs(WAN), []
        own.distributed_executor = types.SimpleNamespace(group=group, parallel_size=patch_parallel_size)
        vae, has_failed = in_omni(monkeypatch, Pipeline(own), group).vae, False
        try:
            vae.decode_with_chunks(z, on_chunk=lambda frames: 1 / 0)
        except ZeroDivisionError:
            has_failed = True
        vae.decode_with_chunks(z, on_chunk=pieces.append)
        return vae.vae.ranks, has_failed, pieces, vae.encode(x).latent_dist.parameters


@pytest.mark.parametrize("size", [2, slow(1)])
def test_omni_on_two_ranks_with_and_without_patch_parallelism(ranks, size):
    x, z = inputs(WAN)
    for rank, found in enumerate(ranks.run(2, omni_on_a_rank, os.environ["XDG_CACHE_HOME"], size)):
        ranks_of_the_vae, has_failed, pieces, moments = found
        gets_chunks = rank == 0 or size == 1
        assert ranks_of_the_vae == size and has_failed == bool(pieces) == gets_chunks
        assert error(moments, expected(WAN, "encoder", x)) < 1e-4
        assert not pieces or error(torch.cat(pieces, 2), expected(WAN, "decoder", z)) < 1e-4


# What is refused


def test_vaes_that_are_not_covered_stop_the_stack(monkeypatch, tmp_path):
    with pytest.raises(CheckpointError, match=r"covers Wan.*and not this AutoencoderKLFlux2.*unset HALOVAE_ACCELERATE"):
        in_omni(monkeypatch, Pipeline(stock(diffusers.AutoencoderKLFlux2, "flux2")))
    with pytest.raises(CheckpointError, match=r"cannot read this Linear.*unset HALOVAE_ACCELERATE"):
        in_omni(monkeypatch, Pipeline(torch.nn.Linear(2, 2)))
    with pytest.raises(CheckpointError, match="fallen back on diffusers' AutoencoderKL"):
        in_sglang(monkeypatch, tmp_path, stock(diffusers.AutoencoderKL, "flux1"))


def test_a_stack_without_the_hooks_target_is_stopped(monkeypatch):
    del stack_doubles.install_sglang(monkeypatch).ComponentLoader.load
    with pytest.raises(SystemExit, match=r"does not fit sglang.*no attribute 'load'"):
        opt_in(monkeypatch, SGLANG)
    with pytest.raises(InterfaceError, match=r"does not fit vllm-omni.*No module named") as raised:
        opt_in(monkeypatch, OMNI)
    sent = pickle.loads(pickle.dumps(raised.value))
    assert isinstance(sent, HalovaeError) and str(sent) == str(raised.value)


def test_a_vae_that_cannot_be_replaced_stops_the_stack(monkeypatch):
    pipeline = torch.nn.Module()
    vars(pipeline)["vae"] = stock(diffusers.AutoencoderKL, "flux1")
    with pytest.raises(InterfaceError, match="Module keeps its `vae` where it cannot be replaced"):
        in_omni(monkeypatch, pipeline)


class WithAnotherArgument(SGLangKL):
    def decode(self, z, clamp=False):
        return super().decode(z)


class WithAnotherResult(SGLangKL):
    def decode(self, z):
        return (super().decode(z),)


class WithAnotherRange(SGLangKL):
    def decode(self, z):
        return super().decode(z) / 2 + 0.5


class WithForgetfulSessions(SGLangWan):
    def causal_decode(self, z):
        return self.decode(z)


@pytest.mark.parametrize(
    ("kind", "name", "raised", "message"),
    [
        (WithAnotherArgument, "flux1", InterfaceError, r"decode takes \(z, clamp\), not \(z\)"),
        (WithAnotherResult, "flux1", InterfaceError, "decode has failed.*returns a tuple"),
        (WithAnotherRange, "flux1", CheckpointError, "decoder.*is off the original"),
        (WithForgetfulSessions, WAN, InterfaceError, "causal_decode does not give what its decoder gives"),
    ],
)
def test_a_stock_whose_calls_differ_is_refused(monkeypatch, tmp_path, kind, name, raised, message):
    with pytest.raises(raised, match=message):
        in_sglang(monkeypatch, tmp_path, stock(kind, name))
