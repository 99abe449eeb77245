"""`bench --against` and `bench --tune`: for real on a CPU, and with a stand-in for the clock."""

import json
import logging

import pytest
import torch
from families import checkpoint
from layer_bundles import layer_vae
from support import TINY, error, noise

import halovae
from halovae.bundle.folder import Bundle
from halovae.bundle.operators import Prologue
from halovae.cli import main
from halovae.errors import InputError
from halovae.exporters.rewrites.table import REWRITES
from halovae.models.nn.layers import Chain, Conv, GroupNorm
from halovae.runtime.backends import choice
from halovae.runtime.backends.triton import stage
from halovae.runtime.backends.tuning import BlockShape, TunedChoices, Tuning, keep_choices, kept_choices
from halovae.runtime.execution.executor import Executor
from halovae.tools import comparison, measuring, tuner

CPU = torch.device("cpu")
SMALL = ["--size", "16x16", "--frames", "5", "-q"]


@pytest.fixture(autouse=True)
def empty_cache(monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    caplog.set_level(logging.INFO, "halovae")


def bench(capsys, bundle, *flags, exit_code=0):
    assert main(["bench", str(bundle), *map(str, flags), "--json"]) == exit_code
    return json.loads(capsys.readouterr().out)


# Against eager PyTorch


def test_against_times_eager_and_every_backend_that_is_ready(bundle, capsys):
    figures = bench(capsys, bundle, "--against", TINY, *SMALL)["comparison"]
    assert figures["eager"] == "SeedVR2 in float32" and figures["parts"].keys() == {"encoder", "decoder"}
    for arms in figures["parts"].values():
        assert list(arms) == ["eager", "onnxruntime", "torch"]
        assert arms["eager"]["error"] == 0 and 0 < arms["onnxruntime"]["error"] < 1e-4
        for arm in arms.values():
            assert arm["is_right"] and arm["speed"] == arms["eager"]["seconds"] / arm["seconds"]
    printed = comparison.render(figures)
    assert "5x16x16" in printed and "peak memory" in printed and "1.00x" in printed


def test_against_a_diffusers_folder_times_diffusers(family_bundle, tmp_path, capsys):
    flags = ["--against", checkpoint("wan2.1", tmp_path / "vae"), "--backend", "torch", *SMALL]
    figures = bench(capsys, family_bundle("wan2.1"), *flags)["comparison"]
    assert figures["eager"] == "AutoencoderKLWan in float32"
    assert list(figures["parts"]["decoder"]) == ["eager", "torch"] and figures["parts"]["decoder"]["torch"]["is_right"]


def test_on_a_gpu_eager_has_the_bundles_type_and_the_arms_take_turns(gpu, few_layers, few_layers_bundle, monkeypatch):
    turns = []

    def seconds(work, device):
        work()
        turns.append(getattr(work.args[0], "backend", "eager"))
        return 1.0

    monkeypatch.setattr(comparison, "seconds", seconds)
    figures = comparison.compare(few_layers_bundle("float16"), few_layers, (4, 4), frames=1)
    ready = list(figures["parts"]["decoder"])
    assert ready[:3] == ["eager", "triton", "torch"] and turns == ready * 6
    assert figures["eager"] == "Probe in float16" and figures["parts"]["decoder"]["eager"]["error"] > 1e-5
    assert "tensorrt-rtx" in figures["not_run"] and comparison.all_backends_are_right(figures)


def test_against_says_when_a_backend_is_wrong(bundle, capsys, monkeypatch):
    def write_result(self, result, band, *rest):
        result.copy_(band * 1.01)

    monkeypatch.setattr(choice.BACKENDS["torch"], "write_result", write_result)
    figures = bench(capsys, bundle, "--against", TINY, *SMALL, exit_code=1)["comparison"]
    assert [arm["is_right"] for arm in figures["parts"]["decoder"].values()] == [True, True, False]
    assert "beyond the tolerance" in comparison.render(figures)


def test_against_refuses_another_checkpoint_and_a_backend_that_is_not_ready(bundle, tmp_path):
    assert main(["bench", str(bundle), "--against", str(checkpoint("wan2.1", tmp_path / "vae")), *SMALL]) == 3
    assert main(["bench", str(bundle), "--against", str(TINY), "--backend", "triton", *SMALL]) == 4


# Tuning


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    def make():
        return Chain(Conv(4, 16), GroupNorm(4, 16), Conv(16, 16), GroupNorm(4, 16), Conv(16, 8), Conv(8, 3))

    options = {"time_stride": 1, "rewrites": REWRITES, "dtype": "float32", "layout": "channels-last"}
    return layer_vae(tmp_path_factory.mktemp("tuned"), make, (4, 3), **options)


@pytest.fixture
def narrow_filters_count_as_wide(monkeypatch):
    monkeypatch.setattr("halovae.runtime.backends.triton.winograd.WIDE", 16)


@pytest.fixture
def clock(monkeypatch, narrow_filters_count_as_wide):
    """Takes a function that gives the seconds of one step from the executor that runs it. Nothing else takes time."""

    def install(seconds_of):
        now, run = [0.0], Executor.run

        def timed_run(executor, state, program, *arguments):
            now[0] += state.plan.part.length(program) * seconds_of(executor)
            return run(executor, state, program, *arguments)

        monkeypatch.setattr(Executor, "run", timed_run)
        monkeypatch.setattr(measuring, "synchronized_clock", lambda device: now[0])

    return install


def tune(bundle, frames=5, **options):
    return tuner.tune(bundle, (4, 4), frames, **options)


def test_tuning_for_real_chooses_among_backends_and_chunks(decoder, capsys, caplog):
    model, bundle = decoder
    figures = bench(capsys, bundle, "--tune", "--size", "8x8", "--frames", 5)["tuning"]
    tried = {(trial["backend"], *trial["tuning"]) for trial in figures["trials"] if trial["seconds"] > 0}
    assert tried >= {("onnxruntime",), ("torch",), ("torch", "longest_chunk")}
    assert f"{figures['fastest']} is the fastest" in tuner.render(figures)
    x = noise(1, 4, 5, 8, 8)
    with halovae.load(bundle) as vae:
        assert vae.backend == figures["fastest"] and error(vae.decode(x), model.decode(x.double())) < 1e-4


def test_the_fastest_wins_and_later_loads_say_that_they_use_it(decoder, clock, caplog):
    _, bundle = decoder
    clock(
        lambda executor: {1: 3.0, 2: 1.0}.get(executor.longest_chunk, 2.0) if executor.backend.name == "torch" else 1.5
    )
    assert halovae.load(bundle).backend == "onnxruntime" and "--tune" not in caplog.text
    tune(bundle)
    with halovae.load(bundle) as vae:
        vae.decode(noise(1, 4, 9, 4, 4))
        assert (vae.backend, vae.last_plan.chunk_length) == ("torch", 2)
        assert vae.estimate("decoder", (4, 4), frames=9) == vae.last_plan.device_bytes
    assert "as `halovae bench --tune` has found, torch runs with chunks of up to 2" in caplog.text
    assert halovae.load(bundle, backend="onnxruntime").backend == "onnxruntime"


@pytest.fixture
def only_widths_are_tuned(interpreter, monkeypatch):
    monkeypatch.setattr(tuner, "_ALTERNATIVES", (tuner._other_widths,))
    monkeypatch.setattr(tuner, "_REPEATS", 1)
    monkeypatch.setattr("halovae.runtime.backends.triton.check.check_kernels", lambda *_: {})


def test_winograd_in_space_is_chosen_for_each_width(decoder, clock, only_widths_are_tuned):
    _, bundle = decoder

    def seconds_of(executor):
        widths = executor.backend.tunable_widths()
        return 9.0 if not widths else 3.0 + widths["16-16"] + widths["16-8"]

    clock(seconds_of)
    tune(bundle, frames=1, backend="triton")
    tuning = kept_choices(Bundle(bundle), CPU).by_backend["triton"]
    assert tuning.spatial_winograd == {"16-8": False, "16-16": False}


def test_a_record_with_widths_for_a_backend_that_has_none_still_loads(decoder):
    model, bundle = decoder
    tuning = Tuning(spatial_winograd={"16-16": True}, longest_chunk=2)
    keep_choices(Bundle(bundle), CPU, TunedChoices("onnxruntime", {"onnxruntime": tuning}))
    x = noise(1, 4, 2, 4, 4)
    with halovae.load(bundle) as vae:
        assert vae._executor.longest_chunk == 2 and error(vae.decode(x), model.decode(x.double())) < 1e-4


def test_a_gain_within_the_noise_or_from_drift_changes_nothing(decoder, clock):
    _, bundle = decoder
    clock(lambda executor: 1.0 if executor.backend.tuning == Tuning() else 0.995)
    tune(bundle)
    assert kept_choices(Bundle(bundle), CPU) == TunedChoices(
        "onnxruntime", {"onnxruntime": Tuning(), "torch": Tuning()}
    )

    seen = {}  # each load is faster than the one before it
    clock(lambda executor: 0.9 ** seen.setdefault(executor, len(seen)))
    tune(bundle, backend="torch")
    assert kept_choices(Bundle(bundle), CPU).by_backend == {"onnxruntime": Tuning(), "torch": Tuning()}


def test_a_wrong_rewrite_never_wins(decoder, clock, only_widths_are_tuned, monkeypatch):
    _, bundle = decoder
    launcher, running = stage.LAUNCHERS[Prologue], []

    def seconds_of(executor):
        running.append(executor.backend.tuning)
        return 0.1 if "16-8" in running[-1].spatial_winograd else 1.0

    def wrong_for_one_width(operator, launch):
        launcher(operator, launch)
        if "16-8" in running[-1].spatial_winograd:
            launch.outputs["operand0"].mul_(1.01)

    monkeypatch.setitem(stage.LAUNCHERS, Prologue, wrong_for_one_width)
    clock(seconds_of)
    (refused,) = (trial for trial in tune(bundle, frames=1, backend="triton")["trials"] if trial["refusal"])
    assert refused["tuning"] == {"spatial_winograd": {"16-8": False}} and "is wrong" in refused["refusal"]
    assert kept_choices(Bundle(bundle), CPU).by_backend["triton"] == Tuning()


@pytest.mark.usefixtures("interpreter")
def test_a_block_that_fails_the_kernels_check_never_wins(tmp_path, clock, monkeypatch):
    _, bundle = layer_vae(tmp_path / "bundle", lambda: Conv(4, 3), (4, 3), time_stride=1, dtype="float32")
    launcher = stage.LAUNCHERS[Prologue]

    def wrong_with_512_threads(operator, launch):
        launcher(operator, launch)
        if launch.shapes["prologue"] == BlockShape(512):
            launch.outputs["operand0"][0, 0] = 9

    monkeypatch.setitem(stage.LAUNCHERS, Prologue, wrong_with_512_threads)
    speeds = {BlockShape(512): 0.1, BlockShape(128): 0.5}
    clock(lambda executor: speeds.get(executor.backend.tuning.blocks.get("prologue"), 1.0))
    (refusal,) = filter(None, (trial["refusal"] for trial in tune(bundle, frames=1, backend="triton")["trials"]))
    assert "the Prologue kernel is off by" in refusal
    expected = TunedChoices(None, {"triton": Tuning(blocks={"prologue": BlockShape(128)})})
    assert kept_choices(Bundle(bundle), CPU) == expected


def test_graphs_are_taken_if_they_are_faster_unless_the_caller_says_no(cuda, decoder, clock):
    model, bundle = decoder
    clock(lambda executor: 1.0 if executor.graphs is None else 0.5)
    tune(bundle, frames=3, backend="torch")
    x = noise(1, 4, 3, 4, 4)
    for option, has_graphs in [(None, True), (False, False)]:
        with halovae.load(bundle, backend="torch", cuda_graphs=option) as vae:
            replays = cuda.replays
            for _ in range(2):
                assert error(vae.decode(x), model.decode(x.double())) < 1e-4
            assert (cuda.replays > replays) == has_graphs


@pytest.fixture
def record(decoder):
    """A record that makes torch the default."""
    path = keep_choices(Bundle(decoder[1]), CPU, TunedChoices("torch", {"torch": Tuning(longest_chunk=1)}))
    assert halovae.load(decoder[1]).backend == "torch"
    return path


@pytest.mark.parametrize(
    "damage",
    [lambda text: text[:-9], lambda text: text.replace('"longest_chunk": 1', '"longest_chunk": 2'), lambda text: "[]"],
    ids=["cut short", "altered", "another thing"],
)
def test_a_damaged_record_is_ignored(decoder, record, caplog, damage):
    record.write_text(damage(record.read_text()))
    assert halovae.load(decoder[1]).backend == "onnxruntime"
    assert f"the tuned choices are ignored: {record} is damaged" in caplog.text


def test_a_record_with_an_impossible_choice_is_ignored(decoder, caplog):
    keep_choices(Bundle(decoder[1]), CPU, TunedChoices("torch", {"torch": Tuning(blocks={"gate": BlockShape(7)})}))
    assert halovae.load(decoder[1]).backend == "onnxruntime" and "is damaged" in caplog.text


def test_a_record_for_other_versions_is_ignored(decoder, record, caplog, monkeypatch):
    monkeypatch.setattr(torch, "__version__", "9.0.0")
    assert halovae.load(decoder[1]).backend == "onnxruntime"
    assert "ignored, since they are for other versions or engines; run `halovae bench --tune` again" in caplog.text


def test_a_record_is_for_one_card_and_one_bundle(decoder, record, bundle, caplog, monkeypatch):
    assert halovae.load(bundle).backend == "onnxruntime"
    monkeypatch.setattr("halovae._util.devices._processor", lambda: "another processor")
    assert halovae.load(decoder[1]).backend == "onnxruntime" and "ignored" not in caplog.text


def test_several_ranks_agree_whatever_their_records_say(decoder, record):
    model, bundle = decoder
    x = noise(1, 4, 5, 4, 4)
    with halovae.load(bundle, device="cpu", gpus=2) as vae:
        assert vae.backend == "onnxruntime" and error(vae.decode(x), model.decode(x.double())) < 1e-4


@pytest.mark.parametrize(
    "options", [{"group": object()}, {"gpus": 2}, {"strategy": "tile"}, {"compile": True}, {"cuda_graphs": True}]
)
def test_what_cannot_be_tuned_is_refused(decoder, options):
    with pytest.raises(InputError, match="--tune"):
        tune(decoder[1], **options)
