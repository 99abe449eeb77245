"""The options of `halovae build`, as the real builder of TensorRT-RTX receives them."""

import logging
import sys

import onnx
import pytest
from layer_bundles import layer_vae
from trt_double import ADA, TURING
from trt_support import RTX, trt

import halovae
from halovae.bundle.engine_records import read_builds
from halovae.bundle.folder import Bundle
from halovae.cli import main
from halovae.engines import compiler
from halovae.errors import BackendError, InputError
from halovae.models.nn.layers import Chain, Conv
from halovae.runtime.backends.tensorrt.library import logger_for


@pytest.fixture
def own(tmp_path):
    """A bundle of one stage."""
    folder = tmp_path / "bundle"
    layer_vae(folder, lambda: Chain(Conv(8, 8, (1, 1))), (8, 8), time_stride=None, dtype="float16")
    return folder


@pytest.fixture
def see_gpu(monkeypatch):
    def see(gpu):
        monkeypatch.setattr("halovae.engines.compiler.visible_gpu", lambda: gpu)

    see(None)
    return see


@pytest.fixture
def told(monkeypatch, see_gpu):
    """What the builder was told for each engine."""
    real, settings, levels = trt.Builder.build_serialized_network, [], []
    # TensorRT-RTX has this setting of regular TensorRT's, but does not keep it.
    setting = property(fset=lambda config, level: levels.append(level))
    monkeypatch.setattr(trt.IBuilderConfig, "hardware_compatibility_level", setting)

    def note(builder, network, config):
        settings.append(
            {
                "workspace": config.get_memory_pool_limit(trt.MemoryPoolType.WORKSPACE),
                "level": config.builder_optimization_level,
                "targets": [config.get_compute_capability(i).name for i in range(config.num_compute_capabilities)],
                "compatibility": levels.pop().name if levels else "NONE",
                "shrinks": config.get_preview_feature(trt.PreviewFeature.RUNTIME_ACTIVATION_RESIZE_10_10),
            }
        )
        return real(builder, network, config)

    monkeypatch.setattr(trt.Builder, "build_serialized_network", note)
    return settings


def build(path, *flags, backend=RTX):
    return main(["build", str(path), "--backend", backend, "--max-size", "16x16", *flags])


def test_workspace_and_optimization_level(own, told):
    assert build(own) == build(own, "--workspace", "4GiB") == build(own, "--optimization-level", "0") == 0
    default, limited, quick = told  # so each option makes an engine of its own
    assert default["shrinks"] and default["level"] == 3
    assert (limited, quick) == ({**default, "workspace": 4 * 2**30}, {**default, "level": 0})
    (record,) = read_builds(Bundle(own))
    assert record.command(Bundle(own)).endswith("--max-size 16x16 --optimization-level 0`")


def test_too_little_workspace_names_the_flag(own):
    with pytest.raises(BackendError, match=r"could not build .* raise --workspace"):
        halovae.build(own, backend=RTX, max_size=(256, 256), workspace="1KiB")


@pytest.mark.parametrize(
    ("gpu", "flags", "targets", "recorded"),
    [
        (None, [], [], None),
        (TURING, [], ["SM75"], "sm75"),
        (ADA, [], ["SM89"], "sm89"),
        (ADA, ["--portable"], [], None),
        (ADA._replace(capability=(9, 0)), [], [], None),
    ],
)
def test_the_target_of_tensorrt_rtx(own, told, see_gpu, gpu, flags, targets, recorded):
    see_gpu(gpu)
    assert build(own, *flags) == 0
    assert [(settings["targets"], settings["compatibility"]) for settings in told] == [(targets, "NONE")]
    assert [record.gpu for record in read_builds(Bundle(own))] == [recorded]


def test_portable_engines_of_regular_tensorrt(own, told, see_gpu, monkeypatch):
    """TensorRT-RTX, which has the same API, stands in for it."""
    prepare = compiler._prepare_polygraphy
    monkeypatch.setitem(sys.modules, "tensorrt", trt)
    monkeypatch.setattr(trt, "__version__", "11.1.0")
    monkeypatch.setattr(compiler, "_prepare_polygraphy", lambda rtx, logger: prepare(True, logger))
    monkeypatch.setattr(compiler.torch.cuda, "current_device", lambda: -1)
    monkeypatch.setattr(compiler.Compiler, "_timing_cache", None)
    see_gpu(ADA)
    assert build(own, backend="tensorrt") == build(own, "--portable", backend="tensorrt") == 0
    assert [(each["targets"], each["compatibility"]) for each in told] == [([], "NONE"), ([], "AMPERE_PLUS")]
    assert {record.gpu for record in read_builds(Bundle(own))} == {"Double (sm89)", None}

    see_gpu(TURING)
    with pytest.raises(BackendError, match="only on Ampere or later"):
        halovae.build(own, backend="tensorrt", max_size=(16, 16), portable=True)


def test_a_gpu_that_runs_out_of_memory_while_building(own, monkeypatch):
    def fail(*args):
        logger_for(trt).log(trt.ILogger.Severity.ERROR, "Could not find any implementation for node Conv_1")

    monkeypatch.setattr(trt.Builder, "build_serialized_network", fail)
    with pytest.raises(BackendError, match=r"Conv_1; if it lacks memory, .* lower --memory"):
        halovae.build(own, backend=RTX, max_size=(16, 16))


def test_turing_has_no_bfloat16(few_layers_bundle, see_gpu):
    see_gpu(TURING)
    with pytest.raises(BackendError, match=r"\(sm75\) has no bfloat16; export with"):
        halovae.build(few_layers_bundle("bfloat16"), backend=RTX, max_size=(16, 16))


def test_every_max_size_is_built(fake_tensorrt, own):
    assert build(own, "--max-size", "8x32", "--max-size", "32x8") == 0
    halovae.build(own, backend=RTX, max_size=[4, 6])  # one size, as a list
    assert {record.max_size for record in read_builds(Bundle(own))} == {(16, 16), (8, 32), (32, 8), (4, 6)}


@pytest.mark.parametrize(
    "options",
    [
        {"max_size": []},
        {"max_size": "720x1280"},
        {"max_size": [(8, 8), (8,)]},
        {"max_size": [(8, 8), (0, 8)]},
        {"optimization_level": 6},
        {"workspace": "plenty"},
    ],
    ids=str,
)
def test_bad_options_are_refused_before_any_work(own, options):
    with pytest.raises(InputError):
        halovae.build(own, backend=RTX, **{"max_size": (8, 8), **options})
    assert not (own / "engines").exists()


def test_a_builder_that_states_no_scratch(fake_tensorrt, own, monkeypatch):
    compile = compiler.Compiler.compile
    monkeypatch.setattr(compiler.Compiler, "compile", lambda *args: compile(*args)._replace(log=[]))
    assert build(own) == build(own) == 0
    (record,) = read_builds(Bundle(own))
    assert [engine.scratch for engine in record.engines["decoder"].values()] == [None]
    assert len(fake_tensorrt.built) == 1


def test_an_input_that_only_gives_a_shape_is_no_warning(own, tmp_path, monkeypatch, caplog):
    def shape_only(bundle, stage):
        model = onnx.load(bundle.path / stage.graph, load_external_data=False)
        zero = onnx.helper.make_tensor("zero", onnx.TensorProto.FLOAT16, [1], [0])
        nodes = [
            onnx.helper.make_node("Shape", ["in0"], ["shape"]),
            onnx.helper.make_node("ConstantOfShape", ["shape"], ["out0"], value=zero),
        ]
        output = onnx.helper.make_tensor_value_info("out0", onnx.TensorProto.FLOAT16, None)
        model.graph.CopyFrom(onnx.helper.make_graph(nodes, "stage", model.graph.input, [output]))
        onnx.save(model, tmp_path / "graph.onnx")
        return tmp_path / "graph.onnx"

    monkeypatch.setattr(Bundle, "graph", shape_only)
    with caplog.at_level(logging.DEBUG, "halovae"):
        halovae.build(own, backend=RTX, max_size=(16, 16))
    assert [record.levelname for record in caplog.records if "only at compile-time" in record.message] == ["DEBUG"]
