"""The commands and their flags."""

import argparse
import math
from collections.abc import Callable
from contextlib import suppress
from fractions import Fraction
from pathlib import Path
from typing import Any

from halovae._util.quantities import parse_bytes, parse_size
from halovae._util.version import __version__
from halovae.bundle.dtypes import EXPORT_DTYPES
from halovae.errors import InputError
from halovae.runtime.backends.names import BACKEND_NAMES, OPTIMIZATION_LEVELS, TENSORRT_MODULES, TORCH, TRITON

_OVERVIEW = """examples:
  halovae demo
  halovae export ByteDance-Seed/SeedVR2-3B -o seedvr2
  halovae build seedvr2 --backend tensorrt --max-size 1080x1920 --gpus 2
  halovae validate seedvr2 --gpus 2
  halovae decode seedvr2 clip.safetensors -o clip.mp4 --gpus 2
  halovae encode-all wan clips -o cache --format musubi --resolution 480x832 --frames 81
  halovae serve seedvr2 --gpus 2
  halovae serve flux=flux-vae wan=wan-vae --memory 20GiB

exit codes: 0 done, 1 validation missed, 2 bad arguments, 3 bad input, bundle or checkpoint, 4 backend,
5 memory, 6 another rank, 7 result not finite, 8 cannot write, 130 interrupted"""


def _argument_type(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    """Lets argparse report the InputError that `parse` raises."""

    def convert(text: str) -> Any:
        try:
            return parse(text)
        except InputError as error:
            raise argparse.ArgumentTypeError(str(error)) from error

    return convert


def _positive(kind: Callable[[str], Any]) -> Callable[[str], Any]:
    expected = "a whole number" if kind is int else "a number"

    def convert(text: str) -> Any:
        with suppress(ValueError, ZeroDivisionError):
            value = kind(text)
            if 0 < value < math.inf:
                return value
        raise argparse.ArgumentTypeError(f"expected {expected} above 0, found {text!r}")

    return convert


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"expected a port from 0 to 65535, found {text!r}")
    return int(text)


def _path_or_pipe(text: str) -> Path | None:
    """Returns None for standard output. A file that is named - can be given as ./-."""
    return None if text == "-" else Path(text)


def _size_for_a_bundle(text: str) -> tuple[str | None, tuple[int, int]]:
    """Reads HxW or NAME=HxW."""
    name, equals, size = text.rpartition("=")
    return name if equals else None, parse_size(size)


SIZE = _argument_type(parse_size)
BYTES = _argument_type(parse_bytes)
COUNT = _positive(int)
_SPACES = ("vae", "diffusion")


def add_export_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="SOURCE", help="a checkpoint file, a folder, or a Hugging Face id (owner/name[/path][@rev])")
    add("-o", "--out", metavar="BUNDLE", type=Path, required=True, help="the folder to write")
    add("--family", metavar="F", help="insist on this family (default: detected from keys and shapes)")
    add("--dtype", choices=EXPORT_DTYPES, help="default: for each part, the fastest that measures as exact enough")
    add("--encoder-dtype", choices=EXPORT_DTYPES, help="a type of the encoder's own")
    add("--parts", default="encoder,decoder", help="default: %(default)s")
    add("--whole", action="store_true", help="one ONNX file per program, not cut into stages")
    add("--axis", choices=("height", "width"), default="height", help="the axis that bands divide")
    add("--no-rewrite", metavar="NAME", action="append", default=[], help="switch a rewrite off, or `all`")
    add("--config", metavar="FILE", type=Path, help="a JSON config, for a single file that comes without one")


def add_planning_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--gpus", metavar="N", type=COUNT, help="ranks or workers (default: 1, or the torchrun job's or Ray cluster's)")
    add("--tiles", metavar="N", type=COUNT, help="bands per rank (default: as few as fit)")
    add("--memory", metavar="20GiB", type=BYTES, help="the budget on each device")
    add("--strategy", metavar="S", default="exact", help="exact (default), or the approximate tile or patch")


def add_build_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--backend", choices=tuple(TENSORRT_MODULES), required=True)
    add("--max-size", metavar="HxW", type=SIZE, action="append", required=True, help="the largest frame; repeatable")
    add_planning_flags(parser)
    add("--workspace", metavar="4GiB", type=BYTES, help="the most scratch that one layer may take (default: no limit)")
    add("--optimization-level", metavar="N", type=int, choices=OPTIMIZATION_LEVELS, help="0 to 5 (default: 3)")
    add("--portable", action="store_true", help="for any GPU from Ampere on, not just for the visible one")
    add("--max-batch", metavar="N", type=COUNT, help="the most stills in a call (default: 8 for an image model, or 1)")
    add("--max-chunk", metavar="N", type=COUNT, help="the most latent frames in a chunk (default: 4 for a video model)")


def _add_run_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--backend", metavar="B", help=f"one of {', '.join(BACKEND_NAMES)} (default: the fastest)")
    add("--device", metavar="D", help="cpu, cuda or cuda:N (default: a GPU, if there is one)")
    add_planning_flags(parser)
    add("--timeout", metavar="SECONDS", type=_positive(float), default=300.0, help="to wait for another rank")
    add("--compile", action="store_true", help="the torch backend, under torch.compile")
    add("--cuda-graphs", action=argparse.BooleanOptionalAction, help="replay chunks as graphs (triton and torch)")


def _add_encode_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--latent-space", choices=_SPACES, help="default: vae, or ComfyUI's in a .latent")
    add("--logvar", action="store_true", help="keep the log-variance beside the mean")
    add("--allow-damaged", action="store_true", help="take what is left of a damaged or cut video")


def _add_decode_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--latent-space", choices=_SPACES, help="default: as recorded, or ComfyUI's in a .latent")
    add("--latent-layout", metavar="CTHW", help="the order of the file's axes (default: told from its shape)")
    add("--fps", type=_positive(Fraction), help="a constant rate (default: the recorded times, or 24)")
    add("--codec", metavar="C", help="such as h264, hevc, prores, vp9, av1 or ffv1; for a folder, png or tiff")
    add("--pix-fmt", metavar="F", help="such as yuv420p, yuv422p10le or rgb48")
    add("--crf", metavar="N", type=float, help="the codec's rate factor: lower is better, and larger")
    add("--timestep", type=float, metavar="T", help="for a decoder that takes one; default: 0")


def _add_data_set_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("inputs", metavar="INPUT", type=Path, nargs="+", help="a file, a folder, or a .txt with a path on each line")
    add("-o", "--out", metavar="DIR", type=Path, required=True, help="the folder that mirrors the inputs")
    add("--overwrite", action="store_true", help="replace files there that halovae did not make of these inputs")
    add("--ray", metavar="ADDRESS", help="run the workers on a Ray cluster: auto, or HOST:PORT")


def _add_training_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--format", choices=("halovae", "musubi", "kohya"), default="halovae", help="default: %(default)s")
    add("--architecture", metavar="NAME", help="the trainer's name for the model, where several share a VAE")
    add("--resolution", metavar="HxW", type=SIZE, help="scale and crop each item to the nearest bucket of this area")
    add("--no-upscale", action="store_true", help="a smaller item gets a bucket of its own size")
    add("--bucket-step", metavar="N", type=COUNT, help="of a bucket's sides (default: the format's)")
    add("--min-side", metavar="N", type=COUNT, help="kohya's min_bucket_reso")
    add("--max-side", metavar="N", type=COUNT, help="kohya's max_bucket_reso")
    add("--frames", metavar="N", type=COUNT, help="take no more of a clip")
    add("--fps", type=_positive(Fraction), help="drop frames of a faster clip, down to this rate")


def _add_serve_flags(parser: argparse.ArgumentParser) -> None:
    def add(flag: str, metavar: str, kind: Callable[[str], Any], default: str, meaning: str) -> None:
        parser.add_argument(flag, metavar=metavar, type=kind, default=default, help=f"{meaning} (default: {default})")

    parser.add_argument(
        "bundles", metavar="[NAME=]BUNDLE", nargs="+", help="a folder or a Hugging Face id; several need a name each"
    )
    add("--host", "HOST", str, "127.0.0.1", "the address to listen on")
    add("--port", "PORT", _port, "8000", "0 takes any that is free")
    parser.add_argument("--token-file", metavar="FILE", type=Path, help="holds a token that requests must have")
    parser.add_argument(
        "--warmup",
        metavar="[NAME=]HxW",
        type=_argument_type(_size_for_a_bundle),
        action="append",
        default=[],
        help="run it before the first request, in one bundle or in all",
    )
    add("--fps", "FPS", _positive(Fraction), "24", "of an MP4")
    add("--max-size", "HxW", SIZE, "2160x3840", "the largest frame, either way up")
    add("--max-frames", "N", COUNT, "1024", "in one request")
    add("--max-body", "BYTES", BYTES, "512MiB", "of a request")
    add("--max-answer", "BYTES", BYTES, "4GiB", "before any compression; also of a sent MP4's frames")
    add("--max-queue", "N", COUNT, "16", "requests at once")
    add("--client-timeout", "SECONDS", _positive(float), "60", "for which a client may get nowhere")
    add("--drain-timeout", "SECONDS", _positive(float), "600", "that requests have to end after SIGTERM")


def make_parser() -> argparse.ArgumentParser:
    style = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(
        "halovae",
        description="Compile VAEs to ONNX and TensorRT, and run them exactly.",
        epilog=_OVERVIEW,
        formatter_class=style,
    )
    parser.add_argument("--version", action="version", version=f"halovae {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def command(name: str, summary: str, example: str) -> argparse.ArgumentParser:
        epilog = f"example:\n  halovae {name} {example}"
        sub = commands.add_parser(name, help=summary, description=summary, epilog=epilog, formatter_class=style)
        if name not in ("demo", "export", "doctor", "serve"):
            sub.add_argument("bundle", metavar="BUNDLE", help="a folder, or a Hugging Face id: owner/name[/path][@rev]")
        sub.add_argument("-v", "--verbose", action="store_true", help="debug logging, and tracebacks")
        sub.add_argument("-q", "--quiet", action="store_true", help="no progress")
        return sub

    demo = command("demo", "take a toy model through export, two ranks and validation", "-o demo")
    demo.add_argument("-o", "--out", metavar="DIR", type=Path, default=Path("demo"))
    export = command("export", "turn a checkpoint into a bundle", "ema_vae.pth -o seedvr2 --dtype float16")
    add_export_flags(export)
    export.add_argument("--standalone", action="store_true", help="plain ONNX files for another runtime, not a bundle")
    add_build_flags(command("build", "build TensorRT engines", "seedvr2 --backend tensorrt --max-size 1080x1920"))
    command("prune", "delete the files that neither the bundle nor any of its builds uses", "seedvr2")

    encode = command("encode", "a video, picture or folder of frames to latents", "seedvr2 in.mp4 -o in.safetensors")
    decode = command("decode", "latents to a video, picture, animation or folder", "seedvr2 in.safetensors -o out.mp4")
    for sub in (encode, decode):
        sub.add_argument("input", metavar="INPUT", type=Path)
    encode.add_argument("-o", "--out", metavar="OUT", type=Path, required=True, help="a latent file")
    add = decode.add_argument
    add("-o", "--out", metavar="OUT", type=_path_or_pipe, required=True, help="a file, a folder, or - to pipe y4m")
    add("--audio-from", metavar="FILE", type=Path, help="take the sound from this file")
    add("--allow-damaged", action="store_true", help="take what is left of that sound, if it is damaged")

    encode_all = command("encode-all", "a data set to latents, for training", "wan data -o latents --gpus 8")
    decode_all = command("decode-all", "many latent files to pictures and videos", "wan latents -o decoded")
    for sub in (encode_all, decode_all):
        _add_data_set_flags(sub)
    _add_training_flags(encode_all)
    decode_all.add_argument(
        "--to", metavar="SUFFIX", help="such as png or mp4 (default: png for stills, mp4 for clips)"
    )
    for sub in (encode, encode_all):
        _add_encode_flags(sub)
    for sub in (decode, decode_all):
        _add_decode_flags(sub)
    for sub in (encode, decode, encode_all, decode_all):
        _add_run_flags(sub)

    validate = command(
        "validate",
        "compare a bundle or a standalone folder with eager PyTorch",
        "seedvr2 --checkpoint ema_vae.pth --tiles 2",
    )
    validate.add_argument("--checkpoint", metavar="SOURCE", help="default: the hub id that the bundle records")
    validate.add_argument(
        "--reference", choices=("source", "halovae"), help="default: source (diffusers' class) for a diffusers folder"
    )
    validate.add_argument("--input", metavar="FILE", type=Path, help="a clip to use (default: generated pictures)")
    validate.add_argument("--report", metavar="DIR", type=Path, help="write a page of pictures and plots")
    command("doctor", "say which backends can run here", "")
    inspect = command(
        "inspect", "show a bundle's work, exchanges and memory", "seedvr2 --size 2160x3840 --memory 24GiB"
    )
    add_planning_flags(inspect)
    counted = (*TENSORRT_MODULES, TRITON, TORCH)
    inspect.add_argument("--backend", choices=counted, help="count memory as this backend takes it")
    inspect.add_argument("--stage", metavar="NAME", help="print the stages with this in their title, or with this hash")
    bench = command("bench", "time a bundle", "seedvr2 --size 720x1280 --frames 33")
    bench.add_argument("--against", metavar="CHECKPOINT", help="time eager PyTorch and every backend that is ready")
    bench.add_argument("--tune", action="store_true", help="time the alternatives on this card, and keep the fastest")
    for sub in (validate, inspect, bench):
        sub.add_argument("--size", metavar="HxW", type=SIZE, help="in pixels")
        sub.add_argument("--json", action="store_true", help="print JSON")
    for sub in (validate, bench):
        sub.add_argument("--frames", metavar="N", type=COUNT)
        _add_run_flags(sub)

    serve = command("serve", "answer diffusers' remote_decode and remote_encode over HTTP", "wan --gpus 2 --port 8000")
    _add_serve_flags(serve)
    _add_run_flags(serve)
    return parser
