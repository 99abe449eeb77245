"""SeedVR2 checkpoints load in the forms that people have them, and damaged ones are refused."""

import json
import shutil
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from random_cases import seeded
from safetensors.torch import load_file, save_file
from support import TINY, Trap

import halovae
from halovae.errors import CheckpointError
from halovae.models import load_model

GROUPS = {"groups": 4}


@pytest.fixture
def tensors():
    return load_file(TINY)


def assert_same(loaded, model):
    assert (loaded.config, loaded.fingerprint()) == (model.config, model.fingerprint())


def old_attention_name(key):
    return key.replace("to_q", "query").replace("to_out.0", "proj_attn")


@pytest.mark.parametrize(
    "pack",
    [
        lambda tensors: {key: value.float() for key, value in tensors.items()},
        lambda tensors: {"state_dict": tensors, "step": 3},
        lambda tensors: {f"module.{key}": value for key, value in tensors.items()},
        lambda tensors: {old_attention_name(key): value for key, value in tensors.items()},
    ],
    ids=["flat", "wrapped", "prefixed", "old attention names"],
)
@pytest.mark.parametrize("zipped", [True, False])
def test_pth(model, tensors, tmp_path, pack, zipped):
    torch.save(pack(tensors), tmp_path / "ema_vae.pth", _use_new_zipfile_serialization=zipped)
    assert_same(load_model(tmp_path / "ema_vae.pth", config=GROUPS), model)


def test_the_content_decides_the_format_not_the_name(model, tmp_path):
    assert_same(load_model(shutil.copy(TINY, tmp_path / "wan_2.1_vae.PTH")), model)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_with_a_byte_order_mark_and_crlf(model, tensors, tmp_path, encoding):
    save_file(tensors, tmp_path / "ema_vae.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"norm_num_groups": 4}, indent=1), encoding, newline="\r\n")
    assert_same(load_model(tmp_path), model)


def test_norm_groups_default_to_the_released_32(tensors, tmp_path):
    save_file(tensors, tmp_path / "bare.safetensors")
    with pytest.raises(CheckpointError, match=r"divisible by num_groups \(32\)"):
        load_model(tmp_path / "bare.safetensors")


def test_a_hub_id_is_recorded_so_that_validate_finds_it(tmp_path, monkeypatch):
    shutil.copy(TINY, tmp_path / "ema_vae.pth")
    asked = []

    def model_info(repo_id, revision):
        asked.append((repo_id, revision))
        names = ["README.md", "seedvr2_ema_3b.pth", "ema_vae.pth", "pos_emb.pt"]
        return SimpleNamespace(sha="c0ffee", siblings=[SimpleNamespace(rfilename=name) for name in names])

    monkeypatch.setattr(huggingface_hub, "model_info", model_info)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda repo_id, name, revision: tmp_path / name)
    bundle = halovae.export("someone/SeedVR2", tmp_path / "bundle", dtype="float32", parts=["encoder"], whole=True)
    assert halovae.validate(bundle, size=(16, 16), frames=1).passed
    assert asked == [("someone/SeedVR2", None), ("someone/SeedVR2", "c0ffee")]


@pytest.mark.parametrize("name", ["vae.pth", "vae.ckpt"])
def test_pickled_code_is_never_run(model, tensors, tmp_path, name):
    torch.save({"state_dict": tensors, "callback": Trap(tmp_path / "sprung")}, tmp_path / name)
    assert_same(load_model(tmp_path / name, config=GROUPS), model)
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop("decoder.conv_out.bias"), "lacks decoder.conv_out.bias"),
        (lambda tensors: tensors.update(extra=torch.ones(1)), "unexpected extra"),
        (lambda tensors: tensors.update({"decoder.conv_out.bias": torch.ones(5)}), r"must be \[3\], found \[5\]"),
        (lambda tensors: tensors["decoder.conv_out.bias"].fill_(torch.nan), "NaN"),
        (lambda tensors: tensors.update({"decoder.conv_out.bias": torch.ones(3, dtype=torch.int8)}), "quantised"),
        (lambda tensors: tensors.clear(), "not a supported VAE.*seedvr2"),
    ],
)
def test_loading_is_strict(tensors, tmp_path, change, message):
    change(tensors)
    save_file(tensors, tmp_path / "vae.safetensors")
    with pytest.raises(CheckpointError, match=message):
        load_model(tmp_path / "vae.safetensors", config=GROUPS)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "damaged"),
        (TINY.read_bytes()[:-9], "damaged"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
    ],
    ids=["empty", "truncated", "pointer"],
)
def test_files_that_are_not_checkpoints(tmp_path, content, message):
    (tmp_path / "vae.safetensors").write_bytes(content)
    with pytest.raises(CheckpointError, match=message):
        load_model(tmp_path / "vae.safetensors")


@seeded(examples=150)
@given(data=st.data())
def test_a_damaged_header_loads_right_or_is_refused(model, tmp_path, data):
    content = bytearray(TINY.read_bytes())
    # The file starts with eight bytes of length and a JSON header. The damage spares the config in that header,
    # because a changed config is another valid model.
    header_end = 8 + int.from_bytes(content[:8], "little")
    config_end = content.index(b"}", content.index(b"latent_channels"))
    positions = st.integers(0, 7) | st.integers(config_end, header_end - 1)
    for position in data.draw(st.lists(positions, min_size=1, max_size=3)):
        content[position] = data.draw(st.sampled_from(b'0123456789", []{}.FB\x00\xff'))
    (tmp_path / "damaged.safetensors").write_bytes(content)
    try:
        loaded = load_model(tmp_path / "damaged.safetensors")
    except halovae.HalovaeError:
        return
    assert_same(loaded, model)
