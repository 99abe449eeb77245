"""An argument of the wrong type is an InputError that names it, in every public function."""

import numpy as np
import pytest
import torch
from support import TINY, noise, quick_vae

import halovae
from halovae.errors import InputError

Z = noise(1, 4, 1, 2, 2)

WRONG = {
    "export": {
        "out": [None, 3, "a\0b"],
        "family": [3, ["wan"]],
        "dtype": [16, np.float16, ["float16"]],
        "parts": [None, 1, [["decoder"]]],
        "whole": ["no"],
        "axis": [0, ["height"]],
        "rewrites": [False, [1]],
        "config": ["config.json", [1]],
        "standalone": ["false"],
    },
    "load": {
        "bundle": [None, 3, b"bundle"],
        "backend": [3, ["torch"]],
        "device": [1.5, ["cpu"]],
        "group": ["world"],
        "gpus": ["2", 1.5, 0],
        "tiles": ["2", 1.5, 0],
        "memory": [[1], 0.5],
        "strategy": [None, ["exact"]],
        "gather": [True, ["all"]],
        "timeout": ["60", None],
        "compile": ["no"],
        "cuda_graphs": ["no"],
    },
    "build": {
        "bundle": [None],
        "backend": [None, ["tensorrt"]],
        "max_size": [720, "720x1280", (720.5, 1280), [(1, 2, 3)], []],
        "gpus": ["2", None, 1.5],
        "tiles": ["2"],
        "memory": [[1]],
        "strategy": [3],
        "workspace": [[1]],
        "optimization_level": ["3", [3]],
        "portable": ["no"],
    },
    "validate": {
        "bundle": [None],
        "reference": ["diffusers", 3],
        "input": [3, Z],
        "size": [64, "64x64", (64,)],
        "frames": ["5", 0.5],
        "report": [True],
    },
    "encode_file": {
        "vae": ["bundle"],
        "source": [None, Z],
        "out": [None],
        "latent_space": ["latent", 1],
        "logvar": ["no"],
        "allow_damaged": ["no"],
    },
    "decode_file": {
        "vae": [None],
        "source": [Z],
        "out": [3],
        "latent_space": ["latent"],
        "latent_layout": [3],
        "fps": ["24", 0, True, float("nan")],
        "codec": [264],
        "pix_fmt": [420],
        "crf": ["20"],
        "audio_from": [True],
        "allow_damaged": ["no"],
    },
}
WORDS = {"parts": "part", "rewrites": "rewrite", "workspace": "memory"}  # where a message has another word for it


@pytest.mark.parametrize(
    ("function", "argument"), [(function, argument) for function in WRONG for argument in WRONG[function]]
)
def test_the_functions(bundle, tmp_path, function, argument):
    good = {
        "export": {"source": TINY, "out": tmp_path / "out"},
        "load": {"bundle": bundle, "device": "cpu"},
        "build": {"bundle": bundle, "backend": "tensorrt-rtx", "max_size": (32, 32)},
        "validate": {"bundle": bundle, "checkpoint": TINY},
        "encode_file": {"vae": quick_vae(bundle), "source": "in.png", "out": tmp_path / "z.safetensors"},
        "decode_file": {"vae": quick_vae(bundle), "source": "z.safetensors", "out": tmp_path / "out.mp4"},
    }[function]
    for value in WRONG[function][argument]:
        with pytest.raises(InputError, match=WORDS.get(argument, argument)):
            getattr(halovae, function)(**{**good, argument: value})
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("source", [None, 3, [TINY], Z])
def test_a_source_that_is_no_checkpoint(tmp_path, source):
    with pytest.raises(halovae.HalovaeError, match=type(source).__name__):
        halovae.export(source, tmp_path)


def enter(context):
    with context:
        pass


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda vae: vae.decode(Z.numpy()), "torch.Tensor"),
        (lambda vae: vae.decode(Z, device=1.5), "device"),
        (lambda vae: vae.decode(Z, progress=True), "progress"),
        (lambda vae: vae.decode(Z, output=torch.uint8), "output"),
        (lambda vae: list(vae.decode_stream([Z], output="pil")), "output"),
        (lambda vae: list(vae.decode_stream([Z], device=1.5)), "device"),
        (lambda vae: vae.encode(None), "torch.Tensor"),
        (lambda vae: vae.encode(noise(1, 3, 8, 8)).sample(42), "generator"),
        (lambda vae: list(vae.decode_stream(None)), "chunks"),
        (lambda vae: list(vae.encode_stream(["a.png"])), "torch.Tensor"),
        (lambda vae: vae.to_diffusion(Z.tolist()), "torch.Tensor"),
        (lambda vae: vae.from_diffusion(Z.long()), "floating-point"),
        (lambda vae: vae.warmup(16, 16), "size"),
        (lambda vae: vae.warmup((16, 16), frames="5"), "frames"),
        (lambda vae: vae.warmup((16, 16), parts=1), "parts"),
        (lambda vae: vae.estimate(["decoder"], (16, 16)), "part"),
        (lambda vae: vae.estimate("decoder", "720x1280"), "size"),
        (lambda vae: vae.estimate("decoder", (16, 16), frames=1.5), "frames"),
        (lambda vae: enter(vae.trace([])), "hook"),
        (lambda vae: vae.release(keep_weights="no"), "keep_weights"),
        (lambda vae: halovae.as_diffusers("bundle"), "vae"),
    ],
)
def test_the_methods(bundle, call, message):
    with pytest.raises(InputError, match=message):
        call(quick_vae(bundle))


def test_numpys_numbers_and_float8_are_taken(bundle):
    with halovae.load(bundle, backend="torch", device="cpu", tiles=np.int64(2), timeout=np.float32(5)) as vae:
        assert vae.estimate("decoder", np.array([16, 16])) == vae.estimate("decoder", (16, 16))
        rounded = Z.to(torch.float8_e4m3fn)
        assert torch.equal(vae.decode(rounded), vae.decode(rounded.float()))
