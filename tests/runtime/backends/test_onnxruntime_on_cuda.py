"""The onnxruntime backend on CUDA, through the double: how it starts, and the memory that it holds."""

import json
from pathlib import Path
from types import SimpleNamespace

import onnx
import ort_cuda_double
import pytest
import torch
from support import error, noise, plan_for

import halovae
from halovae.bundle.folder import Bundle
from halovae.bundle.graphs import read_inlined
from halovae.errors import BackendError, MemoryLimitError
from halovae.runtime.backends import choice
from halovae.runtime.backends.onnxruntime import OnnxRuntime
from halovae.runtime.backends.onnxruntime.providers import _PROBE
from halovae.tools import doctor

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)


@pytest.fixture
def ort(cuda, monkeypatch):
    return ort_cuda_double.install(monkeypatch)


def open_on(device, bundle):
    return OnnxRuntime("onnxruntime", Bundle(bundle), device)


def plan_of(backend, size):
    return plan_for(backend.bundle.manifest, "decoder", size, footprint=backend.footprint)


def sizes_of(plan, stage):
    return plan.geometry.sizes(plan.manifest, plan.slice_lines if stage.sliced else plan.band_lines)


def largest_stage(plan):
    """Returns the key of the stage that needs the most scratch."""

    def need(key):
        return plan.request.footprint.scratch_bytes(plan.stages[key], sizes_of(plan, plan.stages[key]))

    return max(plan.stages, key=need)


def call(backend, plan, key):
    stage = plan.stages[key]
    sizes = sizes_of(plan, stage)
    inputs = [noise(*spec.resolve(sizes)).abs() for spec in stage.input_ports.values()]
    outputs = [torch.empty(spec.resolve(sizes)) for spec in stage.output_ports.values()]
    backend.stage_function(key, stage, None)(inputs, outputs, torch.empty(0), sizes)
    return outputs


def test_doctor_starts_the_provider(ort):
    assert doctor._backend_state("onnxruntime", [CPU, GPU]) == "ready on cpu and cuda"
    assert len(ort.sessions) == 1 and ort.log_severity == 3


@pytest.mark.parametrize(
    ("missing", "cause"), [("libcurand.so.10", "(Failed to load libcurand.so.10"), ("libcudnn.so.9", "(cuDNN is")]
)
def test_a_missing_library_is_named(ort, bundle, monkeypatch, capsys, missing, cause):
    ort.libraries.remove(missing)
    state = doctor._backend_state("onnxruntime", [CPU, GPU])
    assert state.startswith("ready on cpu; not on cuda") and cause in state and "[onnxruntime-gpu] extra" in state
    assert capsys.readouterr().out == ""

    monkeypatch.setitem(choice._FASTEST_FIRST, "cuda", ("onnxruntime",))
    with pytest.raises(BackendError, match=r"no backend can run .* onnxruntime cannot start on cuda:0"):
        choice.open_backend(None, Bundle(bundle), GPU, compile=False, cuda_graphs=False)


def test_a_torch_for_another_cuda_is_named(ort, monkeypatch):
    ort.libraries.clear()
    monkeypatch.setattr(torch.version, "cuda", "12.6")
    with pytest.raises(BackendError, match="built for CUDA 13 and torch for CUDA 12"):
        OnnxRuntime.require_ready("onnxruntime", GPU)


def test_a_fall_back_to_the_cpu_is_refused(ort, monkeypatch):
    monkeypatch.setattr(ort_cuda_double._Session, "get_providers", lambda _: ["CPUExecutionProvider"])
    with pytest.raises(BackendError, match="fell back to the CPU"):
        OnnxRuntime.require_ready("onnxruntime", GPU)


def test_the_probe_is_a_convolution():
    model = onnx.load_from_string(_PROBE)
    onnx.checker.check_model(model, full_check=True)
    assert [node.op_type for node in model.graph.node] == ["Conv"]


def test_the_arena_is_one_region_of_the_plans_scratch(ort, bundle):
    backend = open_on(GPU, bundle)
    small, large = plan_of(backend, (16, 16)), plan_of(backend, (48, 32))
    for plan, expected in ((small, small), (large, large), (small, large)):
        call(backend, plan, next(iter(plan.stages)))
        call(backend, plan, largest_stage(plan))
        assert ort.regions == [expected.scratch_bytes] == [backend.held_scratch_bytes()]

    backend.trim_scratch(large.scratch_bytes)
    assert ort.regions == [large.scratch_bytes]
    backend.trim_scratch(small.scratch_bytes)
    assert ort.regions == [] and backend.held_scratch_bytes() == 0
    call(backend, small, largest_stage(small))
    backend.release()
    assert ort.regions == []


def test_a_whole_decode_on_another_gpu(ort, few_layers, few_layers_bundle):
    z = noise(1, 4, 3, 4, 2)
    with halovae.load(few_layers_bundle(), backend="onnxruntime", device="cuda:1", tiles=2) as vae:
        assert error(vae.decode(z), few_layers.decode(z)) < 1e-4
        assert 0 < vae._executor.backend.held_scratch_bytes() <= vae._executor.last_plan.scratch_bytes
    assert {session.settings["device_id"] for session in ort.sessions} == {"1"} and ort.regions == []


def test_a_region_that_does_not_fit(ort, bundle):
    backend = open_on(GPU, bundle)
    plan = plan_of(backend, (16, 16))
    ort.free_bytes = plan.scratch_bytes - 1
    with pytest.raises(MemoryLimitError, match="lower `memory`"):
        call(backend, plan, largest_stage(plan))
    assert backend.held_scratch_bytes() == 0


def test_a_stage_runs_as_the_planner_counts_it(bundle, cuda, monkeypatch, tmp_path):
    on_cpu = open_on(CPU, bundle)
    plan = plan_of(on_cpu, (16, 16))
    key = max(plan.stages, key=lambda key: len(plan.stages[key].inputs))
    expected = call(on_cpu, plan, key)

    ort = ort_cuda_double.install(monkeypatch)
    backend = open_on(GPU, bundle)
    ort.profile_prefix = str(tmp_path / "profile")
    assert all(error(*pair) < 1e-4 for pair in zip(call(backend, plan, key), expected, strict=True))
    session = ort.sessions[-1]
    events = json.loads(Path(session.real.end_profiling()).read_text())
    ran = [event["args"]["op_name"] for event in events if event["cat"] == "Node"]
    written = [node.op_type for node in read_inlined(backend.bundle.graph(plan.stages[key])).graph]
    hoisted = ("Constant", "Shape")
    assert [op for op in ran if op not in hoisted] == [op for op in written if op not in hoisted]
    assert not session.options.enable_mem_reuse
    assert session.options.get_session_config_entry("session.use_device_allocator_for_initializers") == "1"


def test_vaes_on_one_gpu_share_the_arenas_stream(ort, bundle):
    backends = [open_on(GPU, bundle), open_on(GPU, bundle)]
    for backend in backends:
        plan = plan_of(backend, (16, 16))
        call(backend, plan, largest_stage(plan))
    streams = {session.settings["user_compute_stream"] for session in ort.sessions}
    assert streams == {str(backend.stream.cuda_stream) for backend in backends} and len(streams) == 1


@pytest.fixture
def held(monkeypatch):
    """Makes the backend on a CPU keep scratch between calls, as it does on CUDA. Set `held.nbytes`."""
    held = SimpleNamespace(nbytes=0)

    def trim(backend, most_bytes):
        if held.nbytes > most_bytes:
            held.nbytes = 0

    monkeypatch.setattr(OnnxRuntime, "held_scratch_bytes", lambda backend: held.nbytes)
    monkeypatch.setattr(OnnxRuntime, "trim_scratch", trim)
    return held


def test_scratch_that_a_larger_request_left_stays_only_within_the_budget(exported, held):
    budget, latents = 2**26, noise(1, 4, 1, 2, 2)
    with halovae.load(exported(whole=True, parts=("decoder",)), device="cpu", memory=budget) as vae:
        for left, kept in ((budget // 2, budget // 2), (budget, 0)):
            held.nbytes = left
            vae.decode(latents)
            assert held.nbytes == kept
        held.nbytes = 1
        vae.release(keep_weights=True)
        assert held.nbytes == 0


def test_scratch_that_is_held_counts_as_free(exported, held, monkeypatch):
    monkeypatch.setattr("halovae.runtime.execution.executor.available_bytes", lambda *_: 0)
    with halovae.load(exported(whole=True, parts=("decoder",)), device="cpu") as vae:
        with pytest.raises(MemoryLimitError):
            vae.decode(noise(1, 4, 1, 2, 2))
        held.nbytes = 2**26
        vae.decode(noise(1, 4, 1, 2, 2))
