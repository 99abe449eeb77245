"""Export measures each part's type, and scales the streams that float16 could not hold."""

import copy

import families
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from support import DATA, TINY, error, noise, quick_vae, run_on_rank, run_part, slow, slow_except, stream_part

import halovae
from halovae.bundle.folder import Bundle
from halovae.bundle.metrics import TOLERANCES
from halovae.cli import main
from halovae.errors import NonFiniteError
from halovae.exporters import precision
from halovae.exporters.precision import choose_precisions
from halovae.exporters.scaling import scaled
from halovae.models import load_model
from halovae.models.rounding import Rounding
from halovae.nn import Autoencoder, Causal, Chain, Conv, GroupNorm, Traits

FLOAT16_MAX = 65504
NAMES = ("seedvr2", "sdxl", "wan2.1", "wan2.2", "h3", "ltx2.3", "ltx0.9.5", "hunyuan1.5", "taesd", "taew2_2")


def model_of(name, folder):
    return load_model(TINY if name == "seedvr2" else families.checkpoint(name, folder)).float_copy()


def overflowing(model, parts=("encoder", "decoder")):
    """Makes the first convolutions' results pass float16's range. Without a norm, the last ones must undo that."""
    for part in parts:
        convs = [layer for name, layer in model.get_submodule(part).named_modules() if isinstance(layer, Conv)]
        first = next(conv for conv in convs if conv.filter_size.space == 3 or len(convs) == 1)
        if len(convs) > 1:
            first.weight *= 2e5
        if model.family.startswith("tae"):
            convs[-1].weight /= 2e5
    return model


def parts_that_scales_help(name):
    """H3's decoder has its stream in float32, and HunyuanVideo's encoder adds its stream to its result."""
    return {"h3": ["encoder"], "hunyuan1.5": ["decoder"]}.get(name, ["encoder", "decoder"])


def input_of(model, part):
    traits = model.traits
    return 0.5 * noise(*traits.input_shape(part, 7 if traits.windows else 3 if traits.time_stride else 1, (3, 2)))


@pytest.mark.parametrize("name", NAMES)
def test_scales_change_no_result_and_bring_every_family_into_range(name, tmp_path):
    model = overflowing(model_of(name, tmp_path / "vae"))
    weights = copy.deepcopy(model.state_dict())
    for part, chosen in choose_precisions(model, dict.fromkeys(model.parts, "float16")).items():
        x, largest = input_of(model, part), []
        assert error(scaled(model, chosen.scales).run(part, x), model.run(part, x)) < 1e-6
        for each in (model, scaled(model, chosen.scales)):
            with Rounding("bfloat16") as rounding:
                each.run(part, x)
            largest.append(rounding.largest)
        if part in parts_that_scales_help(name):
            assert largest[0] > FLOAT16_MAX and largest[1] < 1024
    assert all(torch.equal(tensor, weights[key]) for key, tensor in model.state_dict().items())


@pytest.mark.parametrize("name", slow_except(NAMES, "sdxl", "hunyuan1.5"))
def test_a_model_whose_activations_pass_65504_runs_in_float16(name, tmp_path):
    model = overflowing(model_of(name, tmp_path / "vae"), parts_that_scales_help(name))
    bundle = halovae.export(model, tmp_path / "bundle", parts=parts_that_scales_help(name))
    assert set(Bundle(bundle).manifest.dtypes.values()) == {"float16"}
    with halovae.load(bundle, backend="torch", device="cpu", tiles=2) as vae:
        for part in vae.info.parts:
            x = input_of(model, part)
            assert not copy.deepcopy(model).half().run(part, x.half()).isfinite().all()
            assert error(run_part(vae, part, x), model.run(part, x)) < TOLERANCES["float16"]


def test_a_fault_in_a_scaled_bundle_is_traced_to_its_own_stage(tmp_path):
    model = overflowing(model_of("sdxl", tmp_path / "vae"))
    faulty = model.float_copy()
    faulty.decoder.body.conv_out.weight *= 1.5
    faulty.fingerprint = model.fingerprint
    bundle = halovae.export(faulty, tmp_path / "bundle", parts=["decoder"])
    (miss,) = halovae.validate(bundle, checkpoint=model, size=(8, 8), frames=1, backend="torch").comparisons
    assert "conv_out" in miss.diagnosis.stage


class Then(Causal):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, past=None):
        return self.function(x), None


class Toy(Autoencoder):
    """Its config is what each part does between two convolutions."""

    family = "toy"

    def __init__(self, config):
        super().__init__(config)
        self.traits = Traits("Toy", 4, 1, None, "float16", None, has_variance=False)
        self.encoder = Chain(Conv(3, 4, (1, 1)), *STEPS[config["encoder"]](), Conv(4, 4, (1, 1)))
        self.decoder = Chain(Conv(4, 4, (1, 3)), *STEPS[config["decoder"]](), Conv(4, 3, (1, 3)))


STEPS = {
    "nothing": lambda: [],
    "a large gate": lambda: [Then(lambda x: torch.nn.functional.silu(1e5 * x)), Conv(4, 4, (1, 1)), GroupNorm(1, 4)],
    "an offset that a norm removes": lambda: [Then(lambda x: x + 300), Conv(4, 4, (1, 1)), GroupNorm(4, 4)],
    "a norm of each channel": lambda: [GroupNorm(4, 4)],  # on a flat picture, it leaves only the grain
}


def toy(encoder="nothing", decoder="nothing"):
    return Toy({"encoder": encoder, "decoder": decoder}).seed()


@pytest.mark.parametrize(
    ("model", "named", "dtypes"),
    [
        (toy(), {}, ["float16", "float16"]),
        (toy(decoder="a large gate"), {}, ["float16", "bfloat16"]),
        (toy(encoder="an offset that a norm removes"), {}, ["float32", "float16"]),
        (toy(encoder="an offset that a norm removes"), {"dtype": "bfloat16"}, ["bfloat16", "bfloat16"]),
        (toy(), {"encoder_dtype": torch.float32}, ["float32", "float16"]),
        (toy(), {"dtype": "float32", "encoder_dtype": "float16"}, ["float16", "float32"]),
    ],
)
def test_each_part_gets_the_type_that_it_needs_unless_one_is_named(model, named, dtypes, tmp_path):
    with halovae.load(halovae.export(model, tmp_path, **named), backend="torch") as vae:
        assert [vae.encoder_dtype, vae.dtype] == [getattr(torch, dtype) for dtype in dtypes]
        latents = vae.encode(noise(1, 3, 4, 4)).mean
        assert (latents.dtype, vae.decode(latents).dtype) == (vae.encoder_dtype, vae.dtype)


def test_an_encoder_that_fails_only_on_flat_pictures_is_found_out(monkeypatch):
    model = toy(encoder="a norm of each channel")
    assert choose_precisions(model, {"encoder": None})["encoder"].dtype == "float32"
    monkeypatch.setattr(precision, "flat_stills", lambda *arguments: noise(2, 3, 1, 8, 8))
    assert choose_precisions(model, {"encoder": None})["encoder"].dtype == "float16"


def test_a_miss_by_rounding_is_blamed_on_rounding(tmp_path):
    model = toy(encoder="an offset that a norm removes")
    bundle = halovae.export(model, tmp_path, dtype="float16")
    encoder, decoder = halovae.validate(bundle, checkpoint=model, backend="torch", size=(16, 16)).comparisons
    assert decoder.passed and not encoder.passed
    assert "float16's rounding" in encoder.diagnosis and "--encoder-dtype float32" in encoder.diagnosis


def test_accelerate_keeps_a_named_type_that_misses_and_says_why(shared_cache, monkeypatch, caplog):
    monkeypatch.setitem(TOLERANCES, "bfloat16", 1e-3)
    drop_in = halovae.accelerate(families.narrow("flux1"), dtype="bfloat16", device="cpu", backend="torch")
    assert drop_in.vae.dtype == torch.bfloat16 and "bfloat16's rounding" in caplog.text


@pytest.fixture
def mixed(exported):
    return exported("float16", encoder_dtype="float32")


@pytest.mark.parametrize("backend", ["onnxruntime", "torch", slow("triton")])
def test_a_float32_encoder_beside_a_float16_decoder_gets_its_input_unrounded(model, mixed, backend, interpreter):
    x, z = noise(1, 3, 5, 16, 8), noise(1, 4, 2, 2, 1)
    with halovae.load(mixed, backend=backend, device="cpu", tiles=2) as vae:
        assert error(run_part(vae, "encoder", x), model.encode(x)) < 1e-5
        assert error(stream_part(vae, "encoder", x, [2, 3]), model.encode(x)) < 1e-5
        assert 1e-4 < error(vae.decode(z), model.decode(z)) < TOLERANCES["float16"]


def encode_with_followers(group, bundle, x):
    with quick_vae(bundle, group) as vae:
        return vae.follow() if vae.rank else vae.encode(x).moments


def test_ranks_pass_each_part_its_own_type(model, mixed, ranks):
    x = noise(1, 3, 5, 16, 8)
    results = [*ranks.run(2, run_on_rank, mixed, "encoder", x), ranks.run(2, encode_with_followers, mixed, x)[0]]
    assert all(error(result, model.encode(x)) < 1e-5 for result in results)


def test_only_the_float32_part_switches_tf32_off(mixed, cuda, monkeypatch):
    allowed, conv2d = set(), torch.conv2d

    def noting(x, *arguments, **options):
        allowed.add((x.dtype, torch.backends.cudnn.conv.fp32_precision == "tf32"))
        return conv2d(x, *arguments, **options)

    monkeypatch.setattr(torch.nn.functional, "conv2d", noting)
    with halovae.load(mixed, backend="torch", device="cuda") as vae:
        vae.decode(vae.encode(noise(1, 3, 8, 8)).mean)
    assert allowed == {(torch.float32, False), (torch.float16, True)}


def test_the_commands_show_and_judge_each_part_by_its_own_type(mixed, capsys):
    assert main(["inspect", str(mixed)]) == 0
    assert main(["validate", str(mixed), "--checkpoint", str(TINY), "--size=16x16", "--frames=5", "-q"]) == 0
    printed = capsys.readouterr().out
    assert "in float32 (encoder) and float16 (decoder)" in printed
    assert "(tolerance 1e-04)" in printed and "(tolerance 1e-02)" in printed


def photographs(folder):
    """The portrait, a flat piece of its background, and a dark copy."""
    portrait = Image.fromarray(load_file(DATA / "taef2_io.safetensors")["picture"][0].permute(1, 2, 0).numpy())
    flat = portrait.crop((portrait.width - 12, 0, portrait.width, 12)).resize((96, 96))
    for name, picture in {"portrait": portrait, "flat": flat, "dark": portrait.point(lambda v: v // 8)}.items():
        picture.save(folder / f"{name}.png")
        yield folder / f"{name}.png"


@pytest.mark.parametrize("name", ["stabilityai/sdxl-vae", slow("stabilityai/sd-vae-ft-mse")])
def test_released_weights_pass_on_photographs_with_no_flags(name, tmp_path):
    bundle = halovae.export(name, tmp_path / "bundle")
    for picture in photographs(tmp_path):
        report = halovae.validate(bundle, input=picture)
        encoder, decoder = report.comparisons
        assert report.passed and report.setup["reference"] == "source", report
        assert (encoder.dtype, decoder.dtype) == ("float32", "float16") and decoder.metrics.relative_error < 4e-3


@pytest.mark.parametrize("backend", ["onnxruntime", "torch", "triton"])
def test_the_clamp_of_a_whole_bundle_hides_no_overflow(tmp_path, backend, interpreter):
    model = toy()
    model.decoder.get_submodule("1").weight *= 100  # so that only the last layer overflows
    model.decoder.add_module("clamp", Then(lambda x: torch.clamp(x, -1, 1)))
    bundle, z = halovae.export(model, tmp_path, dtype="float16", parts=["decoder"], whole=True), noise(1, 4, 1, 3, 3)
    with halovae.load(bundle, backend=backend, device="cpu") as vae:
        assert error(vae.decode(z / 1000), model.decode(z / 1000)) < TOLERANCES["float16"]
        with pytest.raises(NonFiniteError):
            vae.decode(z * 1e4)


def test_the_norm_of_a_large_flat_frame_keeps_float32s_precision_on_onnxruntime(tmp_path):
    model, x = toy(encoder="a norm of each channel"), torch.full((1, 3, 1, 1024, 1024), 0.7)
    x[..., 400:, :] = -0.3
    with halovae.load(halovae.export(model, tmp_path, dtype="float32"), backend="onnxruntime", device="cpu") as vae:
        assert error(run_part(vae, "encoder", x), model.double().encode(x.double())) < 1e-5
