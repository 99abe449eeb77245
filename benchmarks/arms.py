"""The contestants of compare.py. Each is a function from a case to something that runs it once."""

import copy
import functools
import multiprocessing
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils import _pytree as pytree

import halovae
from benchmarks.gpu_backends import build_engines, why_not_applicable
from benchmarks.seeded import call_diffusers, seeded, seeded_input
from halovae.bundle.traits import PartName
from halovae.exporters.rewrites.table import REWRITES
from halovae.models import Autoencoder
from halovae.runtime.backends.names import TENSORRT_MODULES
from halovae.tools.measuring import run_part

Run = Callable[[], Tensor]


class Unavailable(Exception):
    """The arm does not apply to this case, or cannot run here."""


@dataclass(frozen=True)
class Case:
    model: str
    part: PartName
    frames: int
    size: tuple[int, int]
    device: str
    dtype: str
    folder: Path  # for bundles and other exports

    def models(self) -> tuple[Autoencoder, Any]:
        return _seeded(self.model)

    def bundle(self, off: str = "") -> Path:
        """Exported on first use. `off` is rewrites joined by +, or "all"."""
        path = self.folder / f"{self.model}-{self.part}-{self.dtype}-{off}"
        if not path.exists():
            switches = dict.fromkeys(REWRITES if off == "all" else filter(None, off.split("+")), False)
            halovae.export(self.models()[0], path, dtype=self.dtype, parts=[self.part], rewrites=switches)
        return path

    def input(self) -> Tensor:
        return self.place(seeded_input(self.models()[0], self.part, self.frames, self.size))

    def place(self, x: Any) -> Any:
        move = nn.Module.to if isinstance(x, nn.Module) else Tensor.to  # diffusers' own `to` warns of every cast
        return move(x, self.device, getattr(torch, self.dtype))

    def chunks(self, x: Tensor) -> list[Tensor]:
        traits = self.models()[0].traits
        return list(x.split(traits.chunk_lengths(self.part, x.shape[2]), dim=2))


_seeded = functools.cache(seeded)


def in_chunks(step: Callable[[Tensor, Any], tuple[Tensor, Any]], chunks: list[Tensor]) -> Tensor:
    state, results = None, []
    for chunk in chunks:
        result, state = step(chunk, state)
        results.append(result)
    return torch.cat(results, dim=2)


def eager(case: Case, channels_last: bool = False, compiled: bool = False, chunked: bool = False) -> Run:
    """diffusers. For SeedVR2, the plain eager model: on the whole clip on a CPU, in chunks on a GPU, to fit."""
    model, module = case.models()
    if chunked and (module is not None or case.device != "cpu" or case.frames == 1):
        raise Unavailable("the same as eager here")
    net, x = case.place(copy.deepcopy(module or model)), case.input()
    if channels_last:
        for parameter in (p for p in net.parameters() if p.ndim in (4, 5)):
            layout = torch.channels_last if parameter.ndim == 4 else torch.channels_last_3d
            parameter.data = parameter.data.contiguous(memory_format=layout)
        x = x.contiguous(memory_format=torch.channels_last_3d)
    if compiled:
        getattr(net, case.part).compile(dynamic=False)
    if module is not None:
        return lambda: call_diffusers(net, case.part, x, model.traits)
    if case.device == "cpu" and not chunked:
        return lambda: net.run(case.part, x)
    return lambda: in_chunks(functools.partial(net.run_chunk, case.part), case.chunks(x))


class _Flat(nn.Module):
    """One chunk of the eager model, with its caches as plain inputs and outputs."""

    def __init__(self, model: Autoencoder, part: PartName, state: Any) -> None:
        super().__init__()
        self.model, self.part, self.state = model, part, state

    def forward(self, x: Tensor, *caches: Tensor) -> tuple[Tensor, ...]:
        supply = iter(caches)
        y, state = self.model.run_chunk(self.part, x, pytree.tree_map_only(Tensor, lambda _: next(supply), self.state))
        return y, *_tensors(state)


def _tensors(state: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(state) if leaf is not None]


@functools.cache
def _plain_graphs(case: Case) -> list[Path]:
    """torch.onnx's export at a fixed size, one file per chunk; chunks with the same kind of input share theirs."""
    model, state = case.models()[0], None
    paths: list[Path] = []
    for chunk in case.chunks(case.input()):
        path = case.folder / f"plain-{case.model}-{case.part}-{chunk.shape[2:].numel()}-{len(_tensors(state))}.onnx"
        if not path.exists():
            flat = _Flat(model, case.part, state).eval()
            torch.onnx.export(flat, (chunk, *_tensors(state)), path, external_data=True, verbose=False)
        if path not in paths:  # only a new kind of chunk changes the state's shapes
            _, state = model.run_chunk(case.part, chunk, state)
        paths.append(path)
    return paths


def plain_onnx(case: Case, runtime: str) -> Run:
    if (case.device, case.dtype) != ("cpu", "float32"):
        raise Unavailable("measured on the CPU in float32 only")
    if case.models()[0].traits.tiling is not None:
        raise Unavailable("a plain export does not divide a frame into the model's tiles")
    if case.models()[0].looks_ahead(case.part) or case.models()[0].traits.max_latent_frames is not None:
        raise Unavailable("a plain export has no delay line, and no state that grows")
    if case.models()[0].traits.segments is not None:
        raise Unavailable("a plain export does not divide a clip into the model's segments")

    @functools.cache
    def session(path: Path) -> Callable[[list[Any]], list[Any]]:
        if runtime == "openvino":
            import openvino

            compiled = openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
            return lambda inputs: list(compiled(inputs).to_tuple())
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.add_session_config_entry("session.force_spinning_stop", "1")
        loaded = onnxruntime.InferenceSession(path, options)
        return lambda inputs: loaded.run(None, {i.name: x for i, x in zip(loaded.get_inputs(), inputs, strict=True)})

    steps, chunks = [session(path) for path in _plain_graphs(case)], case.chunks(case.input())

    def run() -> Tensor:
        caches: list[Any] = []
        results = []
        for step, chunk in zip(steps, chunks, strict=True):
            result, *caches = step([chunk.contiguous().numpy(), *caches])
            results.append(torch.from_numpy(result))
        return torch.cat(results, dim=2)

    return run


def distvae(case: Case, group: Any = None) -> Run:
    model, module = case.models()
    if module is None:
        raise Unavailable("it shards diffusers' VAEs only")
    from distvae.vae import parallel

    if group is None:
        return on_ranks(distvae, case, 2)
    net, x = case.place(module), case.input()
    getattr(parallel, f"parallelize_{case.part}")(net, group)
    return lambda: call_diffusers(net, case.part, x, model.traits)


def ours(case: Case, off: str = "", ranks: int = 0, group: Any = None, **options: Any) -> Run:
    """With `ranks`, each rank is a process of one thread."""
    backend = options.get("backend")
    if case.device != "cpu" and (reason := why_not_applicable(backend, case.dtype)):
        raise Unavailable(reason)
    bundle = case.bundle(off)
    if backend in TENSORRT_MODULES and group is None:
        build_engines(bundle, backend, case.size, gpus=ranks or 1, tiles=options.get("tiles"))
    if ranks:
        return on_ranks(functools.partial(ours, off=off, **options), case, ranks)
    return _Loaded(halovae.load(bundle, device=case.device, group=group, **options), case.part, case.input())


@dataclass
class _Loaded:
    vae: halovae.VAE
    part: PartName
    x: Tensor

    def __call__(self) -> Tensor:
        return run_part(self.vae, self.part, self.x)

    def rest(self) -> None:
        """Leave the GPU's memory to the other arms."""
        self.vae.release(keep_weights=True)


def on_ranks(arm: Callable[..., Run], case: Case, count: int) -> Run:
    if case.device != "cpu" and torch.cuda.device_count() < count:
        raise Unavailable(f"it needs {count} GPUs")
    context, store = multiprocessing.get_context("spawn"), case.folder / f"store-{os.urandom(4).hex()}"
    pipes = []
    for rank in range(count):
        near, far = context.Pipe()
        context.Process(target=_serve, args=(arm, case, rank, count, store, far), daemon=True).start()
        pipes.append(near)

    def run() -> Tensor:
        for pipe in pipes:
            pipe.send(True)
        first, *_ = [pipe.recv() for pipe in pipes]
        return first

    return run


def _serve(arm: Callable[..., Run], case: Case, rank: int, count: int, store: Path, pipe: Any) -> None:
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    os.environ["LOCAL_RANK"] = str(rank)
    if case.device == "cpu":
        dist.init_process_group("gloo", store.as_uri(), world_size=count, rank=rank)
    else:
        gpu = torch.device("cuda", rank)
        torch.cuda.set_device(gpu)
        dist.init_process_group("nccl", store.as_uri(), world_size=count, rank=rank, device_id=gpu)
    run = arm(case, group=dist.group.WORLD)
    with suppress(EOFError):  # the benchmark has dropped this arm
        while pipe.recv():
            result = run()
            pipe.send(result.cpu() if rank == 0 else None)


ARMS: dict[str, Callable[..., Run]] = {
    "eager": eager,
    "eager-chunked": functools.partial(eager, chunked=True),
    "channels-last": functools.partial(eager, channels_last=True),
    "torch.compile": functools.partial(eager, channels_last=True, compiled=True),
    "plain-onnxruntime": functools.partial(plain_onnx, runtime="onnxruntime"),
    "plain-openvino": functools.partial(plain_onnx, runtime="openvino"),
    "distvae": distvae,
    "halovae": ours,
}
