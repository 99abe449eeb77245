"""The commands and the server with their defaults on a GPU, on the stand-in for CUDA and on a real one."""

import pytest
import torch
from gpus import require_gpus
from support import cli, error, noise

import halovae
from halovae.bundle.folder import Bundle
from halovae.bundle.metrics import TOLERANCES
from halovae.demo import TOY
from halovae.demo.scenes import scenes
from halovae.models import load_model


def as_frames(pixels):
    return (pixels[0].permute(1, 2, 3, 0).clamp(-1, 1) + 1) / 2


@pytest.mark.exhaustive
def test_an_h264_file_through_the_toy(gpu, no_kernels_yet, tmp_path, capsys):
    av = pytest.importorskip("av")
    from media_files import read_frames

    from halovae.io.media import write_clip

    clip, latents, bundle = tmp_path / "in.mp4", tmp_path / "z.safetensors", tmp_path / "bundle"
    frames = scenes(1, 5, (32, 48), torch.Generator().manual_seed(1))[0]
    write_clip(clip, ((frames + 1) / 2).permute(1, 2, 3, 0).numpy(), None)
    with av.open(clip) as container:
        assert container.streams.video[0].codec.name == "h264"
    model, pixels = load_model(TOY).float(), 2 * read_frames(clip).permute(3, 0, 1, 2)[None] - 1
    expected = model.decode(model.encode(pixels).chunk(2, dim=1)[0])[0].permute(1, 2, 3, 0).clamp(-1, 1)

    assert cli("export", TOY, "-o", bundle, "--dtype", "float16") == 0
    for tiles in (1, 3):
        assert cli("encode", bundle, clip, "-o", latents, "--tiles", tiles) == 0
        assert cli("decode", bundle, latents, "-o", tmp_path / f"{tiles}", "--tiles", tiles) == 0
        assert error(2 * read_frames(tmp_path / f"{tiles}") - 1, expected) < TOLERANCES["float16"]
        assert cli("validate", bundle, "--checkpoint", TOY, "--input", clip, "--tiles", tiles) == 0
        printed = capsys.readouterr().out
        assert "backend triton" in printed and "float16" in printed
        with capsys.disabled():
            print(printed)


def test_bench(gpu, few_layers_bundle, capsys, monkeypatch):
    monkeypatch.setattr("halovae.tools.bench.matmul_ceiling", lambda device, dtype: 1e12)  # minutes on a CPU
    assert cli("bench", few_layers_bundle(), "--backend", "torch", "--size", "8x8", "--frames", 3) == 0
    assert torch.cuda.get_device_name() in capsys.readouterr().out


def test_doctor(gpu, capsys, monkeypatch, few_layers_bundle):
    monkeypatch.setattr("halovae.tools.doctor._export_toy_decoder", lambda _: Bundle(few_layers_bundle("float16")))
    assert cli("doctor") == 0
    printed = capsys.readouterr().out
    assert torch.cuda.get_device_name() in printed and "ready on cuda; in float16 its kernels match" in printed


def test_validate(gpu, few_layers, few_layers_bundle):
    report = halovae.validate(few_layers_bundle("float16"), checkpoint=few_layers, backend="torch", size=(8, 8))
    assert report.passed, report


def test_a_command_on_two_gpus(gpu, few_layers, few_layers_bundle, tmp_path):
    require_gpus(2)
    pytest.importorskip("av")
    from media_files import read_frames

    z = noise(1, 4, 3, 4, 4) / 4
    torch.save(z, tmp_path / "z.pt")
    flags = ("--gpus", 2, "--backend", "torch", "--latent-space", "vae", "--latent-layout", "BCTHW")
    assert cli("decode", few_layers_bundle(), tmp_path / "z.pt", "-o", tmp_path / "out", *flags) == 0
    assert (read_frames(tmp_path / "out") - as_frames(few_layers.decode(z))).abs().max() <= 1 / 255


def test_the_server_on_the_last_gpu(gpu, few_layers, few_layers_bundle):
    servers = pytest.importorskip("servers")
    z = noise(1, 4, 3, 2, 2)
    with (
        halovae.load(few_layers_bundle(), device=f"cuda:{torch.cuda.device_count() - 1}") as vae,
        servers.server_thread(vae) as url,
    ):
        answer = servers.post(f"{url}/decode", z, output_type="pt", partial_postprocess=True)
    assert answer.ok and vae.backend == "triton", answer.text
    frames = torch.frombuffer(bytearray(answer.content), dtype=torch.uint8).view(5, 4, 4, 3)
    assert (frames / 255 - as_frames(few_layers.decode(z))).abs().max() <= 1 / 255
