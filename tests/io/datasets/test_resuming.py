"""What a second run does again, what it leaves, and what it refuses to replace."""

import os
import shutil
import signal
import sqlite3
from contextlib import closing

import psutil
import pytest
from data_sets import clip, contents, data_set, names, picture, start, versions
from support import cli, has_ended, slow, wait_until

from halovae.io.datasets import on_one_machine
from halovae.io.datasets.ledger import Ledger


@pytest.fixture
def quick(few_layers_bundle):
    return few_layers_bundle()


@pytest.fixture
def rewritten(quick, tmp_path):
    """Encodes a data set, and returns a function that does so again and gives the outputs that were written."""
    data_set(tmp_path / "in", pictures=3, clips=1)

    def run(*flags, bundle=quick, inputs="in", code=0):
        before = versions(tmp_path / "out")
        assert cli("encode-all", bundle, tmp_path / inputs, "-o", tmp_path / "out", *flags) == code
        after = versions(tmp_path / "out")
        assert set(before) <= set(after)
        return [name.removesuffix(".safetensors") for name in after if after[name] != before.get(name)]

    assert len(run()) == 4
    return run


def test_with_nothing_to_do_no_vae_is_loaded(rewritten, monkeypatch):
    monkeypatch.setattr(on_one_machine, "Worker", None)
    assert rewritten() == [] and rewritten("--tiles", 2, "--backend", "torch", "--overwrite") == []


def test_a_changed_source_and_a_lost_output_are_done_again(rewritten, tmp_path):
    picture(tmp_path / "in/set 1/1.png", (24, 16), seed=9)
    picture(tmp_path / "in/new.png")
    (tmp_path / "in/set 2/2.JPG").unlink()
    (tmp_path / "out/set 0/0.JPG.safetensors").unlink()
    os.truncate(tmp_path / "out/clips/0.mp4.safetensors", 100)
    assert rewritten() == ["clips/0.mp4", "new.png", "set 0/0.JPG", "set 1/1.png"]


@pytest.mark.parametrize("flags", [["--resolution", "16x16"], ["--frames", 1], ["--fps", 5], ["--logvar"]])
def test_other_options_do_all_again(rewritten, flags):
    assert len(rewritten(*flags)) == 4 and rewritten(*flags) == [] and len(rewritten()) == 4


def test_another_bundle_and_another_space_do_all_again(rewritten, bundle):
    assert len(rewritten(bundle=bundle)) == len(rewritten("--latent-space", "diffusion", bundle=bundle)) == 4


def test_a_run_that_stops_before_it_writes_undoes_nothing(rewritten):
    assert rewritten("--logvar", "--backend", "other", code=3) == [] and rewritten() == []


def test_a_data_set_may_move(rewritten, tmp_path):
    (tmp_path / "in").rename(tmp_path / "moved")
    assert len(rewritten("--logvar", inputs="moved")) == 4
    (tmp_path / "moved").rename(tmp_path / "in")
    assert rewritten("--logvar") == []


def test_the_latents_of_a_deleted_data_set_are_not_replaced_by_anothers(rewritten, tmp_path):
    shutil.rmtree(tmp_path / "in")
    picture(tmp_path / "next/set 1/1.png", seed=9)
    assert rewritten(inputs="next", code=3) == []


def test_another_data_set_with_the_same_names_and_times_is_refused(rewritten, tmp_path, capsys):
    shutil.copytree(tmp_path / "in", tmp_path / "other")
    assert rewritten(inputs="other", code=3) == [] and "was made from" in capsys.readouterr().err
    assert len(rewritten("--overwrite", inputs="other")) == 4


def test_files_that_were_written_but_not_recorded_are_known_as_ours(rewritten, monkeypatch, tmp_path):
    picture(tmp_path / "in/new.png")
    with monkeypatch.context() as patch:
        patch.setattr(Ledger, "record", lambda *args: None)
        patch.setattr(Ledger, "close", lambda ledger: None)
        assert len(rewritten("--logvar")) == 5
    assert len(rewritten()) == 5


def test_decoding_replaces_neither_the_originals_nor_a_retouched_result(quick, tmp_path, capsys):
    original = picture(tmp_path / "in/a.png").read_bytes()
    assert cli("encode-all", quick, tmp_path / "in", "-o", tmp_path / "z") == 0
    for _ in range(2):
        assert cli("decode-all", quick, tmp_path / "z", "-o", tmp_path / "in") == 3
        assert "has no record of it" in capsys.readouterr().err and contents(tmp_path / "in") == {"a.png": original}

    decode = ["decode-all", quick, tmp_path / "z", "-o", tmp_path / "back"]
    assert cli(*decode) == 0
    decoded, retouched = contents(tmp_path / "back"), picture(tmp_path / "back/a.png", seed=1).read_bytes()
    assert cli(*decode) == 3 and "has been changed" in capsys.readouterr().err
    assert contents(tmp_path / "back") == {"a.png": retouched}
    assert cli(*decode, "--overwrite") == 0 and contents(tmp_path / "back") == decoded


def test_an_item_that_failed_or_was_not_reached_has_no_claim_on_its_name(quick, tmp_path):
    clip(tmp_path / "a.mkv", 3)
    assert cli("encode", quick, tmp_path / "a.mkv", "-o", tmp_path / "z/a.safetensors") == 0
    decode = ["decode-all", quick, tmp_path / "z", "-o", tmp_path / "back"]
    for flags in (["--codec", "nonsense"], ["--backend", "nonsense"]):
        assert cli(*decode, *flags) == 3
        (tmp_path / "back/a.mp4").write_text("mine")
        assert cli(*decode) == 3 and contents(tmp_path / "back") == {"a.mp4": b"mine"}
        (tmp_path / "back/a.mp4").unlink()


def test_a_folder_of_frames_counts_by_its_frames(quick, tmp_path):
    assert cli("encode", quick, clip(tmp_path / "a.mkv", 3), "-o", tmp_path / "z/a.safetensors") == 0
    decode = ["decode-all", quick, tmp_path / "z", "-o", tmp_path / "back", "--to", "png"]
    assert cli(*decode) == 0
    (tmp_path / "back/a/.DS_Store").touch()
    assert cli(*decode) == 0
    picture(tmp_path / "back/a/000002.png")
    assert cli(*decode) == 3


def test_another_picture_of_the_same_size_and_time_is_done_again(rewritten, tmp_path):
    for seed in range(2):
        os.utime(picture(tmp_path / "in/a.bmp", (64, 64), seed), (0, 0))
        assert rewritten() == ["a.bmp"]


def test_a_part_of_the_data_set_keeps_its_place(rewritten, tmp_path, caplog):
    picture(tmp_path / "in/set 1/new.png")
    assert rewritten(inputs="in/set 1/new.png") == ["set 1/new.png"] and rewritten() == []
    assert len(rewritten(inputs=".")) == 5 and "done again under new names" in caplog.text
    picture(tmp_path / "in/newer.png")
    assert rewritten() == ["in/newer.png"]


def test_a_later_source_never_takes_the_output_of_a_finished_one(quick, tmp_path):
    decode = ["decode-all", quick, tmp_path / "z", "-o", tmp_path / "back", "--overwrite"]
    for name, code in (("a.png.safetensors", 0), ("a.latent", 3)):
        assert cli("encode", quick, picture(tmp_path / "a.png", seed=code), "-o", tmp_path / "z" / name) == 0
        before = contents(tmp_path / "back")
        assert cli(*decode) == code
    assert contents(tmp_path / "back") == before


def test_two_inputs_never_share_an_output(quick, tmp_path, capsys):
    for seed, name in enumerate(("a.latent", "a.png.safetensors")):
        assert cli("encode", quick, picture(tmp_path / "a.png", seed=seed), "-o", tmp_path / "z" / name) == 0
    assert cli("decode", quick, tmp_path / "z/a.latent", "-o", tmp_path / "first.png") == 0
    for flags in ([], ["--overwrite"]):
        assert cli("decode-all", quick, tmp_path / "z", "-o", tmp_path / "back", *flags) == 3
        assert "would share the output" in capsys.readouterr().err
        assert contents(tmp_path / "back") == {"a.png": (tmp_path / "first.png").read_bytes()}


def test_a_name_that_is_not_text(rewritten, tmp_path):
    name = os.fsdecode(b"caf\xe9.png")
    picture(tmp_path / "in" / name)
    assert rewritten() == [name] and rewritten() == []


def test_a_ledger_that_is_damaged_or_of_a_later_format(rewritten, tmp_path, capsys):
    ledger = tmp_path / "out/.halovae/ledger.sqlite"
    with closing(sqlite3.connect(ledger)) as database:
        database.execute("PRAGMA user_version = 2")
    assert rewritten(code=8) == [] and "a later halovae" in capsys.readouterr().err
    ledger.write_text("not a database " * 99)
    assert rewritten(code=8) == [] and "delete it, and run again with --overwrite" in capsys.readouterr().err
    ledger.unlink()
    assert len(rewritten("--overwrite")) == 4


@pytest.mark.parametrize(
    ("gpus", "signals"),
    [(1, [signal.SIGKILL, signal.SIGTERM]), slow(1, [signal.SIGKILL] * 3), slow(2, [signal.SIGKILL, signal.SIGTERM])],
)
def test_a_run_that_is_killed_and_resumed_gives_the_same_files(bundle, tmp_path, gpus, signals):
    sources, out = data_set(tmp_path / "in", pictures=40, clips=40), tmp_path / "out"
    assert cli("encode-all", bundle, tmp_path / "in", "-o", tmp_path / "whole") == 0
    whole, command = contents(tmp_path / "whole"), ["encode-all", bundle, tmp_path / "in", "-o", out]
    for number in signals:
        before = len(list(out.rglob("*.safetensors")))
        with start(*command, "--gpus", gpus, "--device", "cpu") as process:
            wait_until(lambda before=before: len(list(out.rglob("*.safetensors"))) > before + 2)
            children = psutil.Process(process.pid).children()
            process.send_signal(number)
        assert process.returncode == (-9 if number == signal.SIGKILL else 130)
        wait_until(lambda children=children: all(map(has_ended, children)))
        left = contents(out)
        finished = {name for name in left if name.endswith(".safetensors")}
        assert 2 < len(finished) < len(sources) and all(left[name] == whole[name] for name in finished)
        assert number == signal.SIGKILL or finished == set(left)
    assert cli(*command) == 0 and contents(out) == whole


def test_partial_files_go_and_no_others(rewritten, quick, tmp_path):
    (tmp_path / "out/.new.png.0123abcd.partial").touch()
    (tmp_path / "out/.mine.partial").touch()
    picture(tmp_path / "in/new.png")
    assert cli("encode-all", quick, tmp_path / "in", "-o", tmp_path / "out") == 0
    assert [name for name in names(tmp_path / "out") if name.startswith(".")] == [".mine.partial"]
