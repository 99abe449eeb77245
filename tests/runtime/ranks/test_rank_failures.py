"""Whatever happens to one rank, the others hear of it. All ranks here are real processes."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from functools import partial
from itertools import filterfalse
from unittest import mock

import numpy as np
import psutil
import pytest
import torch
import torch.distributed as dist
from real_ranks import Ranks
from support import TINY, error, has_ended, noise, overflow_the_result, quick_vae, run_on_rank, slow, wait_until

import halovae
from halovae.errors import (
    AllocationError,
    BundleError,
    InputError,
    MemoryLimitError,
    NonFiniteError,
    RankError,
    RankInputError,
    RankMemoryError,
)

Z = noise(1, 4, 3, 6, 2)
MIDDLE_STAGE = "decoder.2"


@pytest.fixture
def bundle(few_layers_bundle):
    return few_layers_bundle()


def sabotage(vae, act):
    """Within this context, `act()` is called at one stage in the middle of the second chunk."""

    def hook(step):
        if step.kind == "stage" and step.chunk == 1 and step.title == MIDDLE_STAGE:
            act()

    return vae.trace(hook)


def raising(error):
    def act(*_):
        raise error

    return act


def other_stream(vae, odd):
    streams = [vae.decode_stream(Z.split(1, dim=2)) for _ in range(2)]
    for stream in (*streams, streams[odd]):
        next(stream)


def other_chunk(vae, odd):
    list(vae.decode_stream(Z.split(1, dim=2)[: 3 - odd]))


def without_memory(vae, odd):
    vae._executor.budget = 1000 if odd else None
    vae.decode(Z)


def sabotaged(act):
    def request(vae, odd):
        with sabotage(vae, act) if odd else contextlib.nullcontext():
            vae.decode(Z)

    return request


def cancelled_by_progress(vae, odd):
    def progress(done, total):
        if odd and done == 4:  # in the second item, while its first chunk waits to be gathered
            raise InputError("cancelled by the user")

    vae.decode(torch.cat([Z, Z]), progress=progress)


# What rank 1 does differently; its error; the other ranks' error; and what all of them say.
FAULTS = {
    "values": (lambda vae, odd: vae.decode(Z + odd * 1e-3), RankError, RankError, "input checksum"),
    "flipped": (lambda vae, odd: vae.decode(Z.flip(4) if odd else Z), RankError, RankError, "input checksum"),
    "shape": (lambda vae, odd: vae.decode(Z[:, :, :, odd:]), RankError, RankError, "shape"),
    "operation": (
        lambda vae, odd: vae.encode(noise(1, 3, 16, 16)) if odd else vae.decode(Z),
        RankError,
        RankError,
        "operation",
    ),
    "stream": (other_stream, RankError, RankError, "stream"),
    "early end": (other_chunk, RankError, RankError, "the stream ended"),
    "bad input": (lambda vae, odd: vae.decode(Z / (1 - odd)), InputError, RankInputError, "NaN"),
    "bad chunk": (lambda vae, odd: list(vae.decode_stream([Z, Z[:, odd:]])), InputError, RankInputError, "channels"),
    "cancelled": (cancelled_by_progress, InputError, RankInputError, "cancelled by the user"),
    "no memory": (without_memory, MemoryLimitError, RankMemoryError, "needs at least"),
    "memory lost midway": (
        sabotaged(raising(torch.OutOfMemoryError())),
        AllocationError,
        RankMemoryError,
        "out of memory",
    ),
}


def commit(group, bundle, fault):
    FAULTS[fault][0](quick_vae(bundle, group), int(dist.get_rank(group) == 1))


def assert_usable(ranks, few_layers, bundle):
    for result in ranks.run(3, run_on_rank, bundle, "decoder", Z):
        assert error(result, few_layers.decode(Z)) < 1e-4


@pytest.mark.parametrize("fault", FAULTS)
def test_all_raise_naming_the_rank_and_the_group_stays_usable(few_layers, bundle, ranks, fault):
    _, own, others, message = FAULTS[fault]
    raised = ranks.run(3, commit, bundle, fault)
    assert [type(error) for error in raised] == [others, own, others]
    assert all("rank 1" in str(error) and message in str(error) for error in raised), raised
    assert_usable(ranks, few_layers, bundle)


def overflow(group, bundle):
    vae = quick_vae(bundle, group, gather="none")
    with vae.trace(overflow_the_result(bundle)) if vae.rank == 2 else contextlib.nullcontext():
        vae.decode(Z[:, :, :1])


def test_output_that_is_not_finite_on_one_rank_raises_on_all(few_layers, bundle, ranks):
    assert all(isinstance(e, NonFiniteError) and "rank 2" in str(e) for e in ranks.run(3, overflow, bundle))
    assert_usable(ranks, few_layers, bundle)


def load_differently(group, bundle, change):
    halovae.load(**{"bundle": bundle, "device": "cpu", **(change if dist.get_rank(group) == 1 else {})}, group=group)


def test_ranks_agree_on_bundle_and_options(bundle, exported, ranks, tmp_path):
    for change, word in (({"bundle": exported(parts=("decoder",))}, "bundle"), ({"gather": "none"}, "options")):
        assert all(
            f"rank 1 differs from rank 0 in its {word}" in str(e)
            for e in ranks.run(2, load_differently, bundle, change)
        )
    assert [type(e) for e in ranks.run(2, load_differently, bundle, {"bundle": tmp_path})] == [RankError, BundleError]


def threads_in_turn(group, bundle):
    vae, outcomes = quick_vae(bundle, group), []

    def request(seed):
        try:
            outcomes.append(vae.decode(noise(*Z.shape, seed=seed)))
        except RankError as raised:
            outcomes.append(raised)

    for seed in (0, 1) if dist.get_rank(group) else (1, 0):
        thread = threading.Thread(target=request, args=(seed,))
        thread.start()
        thread.join()
    return outcomes


def test_threads_in_a_different_order_raise_everywhere(few_layers, bundle, ranks):
    assert [[type(e) for e in outcomes] for outcomes in ranks.run(3, threads_in_turn, bundle)] == [[RankError] * 2] * 3
    assert_usable(ranks, few_layers, bundle)


def in_subgroups(world, bundle):
    groups = [dist.new_group([0]), dist.new_group([1, 2])]
    side = min(dist.get_rank(), 1)
    with halovae.load(bundle, group=groups[side], device="cpu", backend="torch", gather="rank0") as vae:
        result = vae.decode(noise(*Z.shape, seed=side))
    dist.barrier(groups[side])  # still alive after close
    return result, vae.counters.bytes_sent


def test_two_vaes_on_disjoint_ranks(few_layers, bundle, ranks):
    (first, alone), (second, sent), (third, _) = ranks.run(3, in_subgroups, bundle)
    assert error(first, few_layers.decode(noise(*Z.shape, seed=0))) < 1e-4 and alone == 0
    assert error(second, few_layers.decode(noise(*Z.shape, seed=1))) < 1e-4 and sent > 0 and third is None


def vanish(world, bundle, how):
    vae = halovae.load(bundle, group=dist.new_group([0, 1, 2]), device="cpu", backend="torch", timeout=120)
    vae.decode(Z)
    vae._transport.timeout = 1.5
    if vae.rank == 1 and how == "never calls":
        return time.sleep(3)
    stop = partial(os._exit, 1) if how == "dies" else partial(time.sleep, 3)
    messages = []
    for _ in range(2):
        with sabotage(vae, stop) if vae.rank == 1 else contextlib.nullcontext(), pytest.raises(RankError) as raised:
            vae.decode(Z)
        messages.append(str(raised.value))
    return messages


def test_a_rank_that_never_calls_stalls_or_dies(bundle, tmp_path):
    stage = "decoder.5"
    with Ranks(3, tmp_path) as own:
        for how, message in (
            ("never calls", "rank 1 did not answer within 1.5 s at the agreement"),
            ("stalls", f"rank 1 did not answer within 1.5 s at {stage}"),
            ("dies", f"rank 1 was lost at {stage}"),
        ):
            own.start(3, vanish, bundle, how)
            for rank in (0, 2):
                first, second = own.result(rank)
                assert first.startswith(message) and "unusable" in second
            if how != "dies":
                own.result(1)


@contextlib.contextmanager
def decoding_on_two_ranks(bundle, folder):
    np.save(folder / "z.npy", np.zeros((1, 4, 50_000, 4, 2), np.float32))
    words = ["decode", bundle, folder / "z.npy", "-o", folder / "out.mp4", "--gpus", "2", "--device", "cpu", "-q"]
    command = psutil.Popen(
        [sys.executable, "-m", "halovae", *words, "--latent-space", "vae"], stderr=subprocess.PIPE, text=True
    )
    children = []
    try:
        deadline = time.monotonic() + 120
        while not list(folder.glob(".out*")):
            assert command.poll() is None and time.monotonic() < deadline
            time.sleep(0.1)
        children = command.children()
        yield command, children
        command.wait(60)
        wait_until(lambda: all(map(has_ended, children)))
    finally:
        for process in filterfalse(has_ended, (command, *children)):
            process.kill()


@pytest.mark.parametrize(
    ("victim", "number", "code"),
    [
        (1, signal.SIGKILL, 6),
        slow(0, signal.SIGTERM, 130),
        slow(0, signal.SIGINT, 130),
        slow(0, signal.SIGKILL, -9),
    ],
)
def test_the_command_leaves_no_process_and_no_file(bundle, tmp_path, victim, number, code):
    with decoding_on_two_ranks(bundle, tmp_path) as (command, children):
        [command, *children][victim].send_signal(number)
    left = [path.name for path in tmp_path.iterdir() if code != -9 or ".partial" not in path.name]
    assert left == ["z.npy"]  # only a writer that is killed outright leaves its hidden partial file
    printed = command.stderr.read()
    assert command.returncode == code and "Traceback" not in printed, printed


@pytest.mark.exhaustive
def test_an_error_on_all_ranks_is_printed_once(bundle, tmp_path):
    words = [
        "decode",
        bundle,
        tmp_path / "missing.npy",
        "-o",
        tmp_path / "out.mp4",
        "--gpus",
        "2",
        "--device",
        "cpu",
        "-q",
    ]
    done = subprocess.run([sys.executable, "-m", "halovae", *words], capture_output=True, text=True)
    assert (done.returncode, len(done.stderr.splitlines())) == (3, 1), done.stderr


@pytest.mark.exhaustive
def test_torchrun_over_two_hosts(exported):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    job = ["--nnodes=2", "--nproc-per-node=1", "--master-addr=127.0.0.1", f"--master-port={port}"]
    command = [
        "-m",
        "halovae",
        "validate",
        exported(parts=("decoder",)),
        "--checkpoint",
        TINY,
        "--size=32x16",
        "--device=cpu",
    ]
    agents = [
        subprocess.Popen(
            [sys.executable, "-m", "torch.distributed.run", *job, f"--node-rank={node}", *command],
            stdout=subprocess.PIPE,
            text=True,
        )
        for node in range(2)
    ]
    printed = [agent.communicate(timeout=180)[0] for agent in agents]
    assert [agent.returncode for agent in agents] == [0, 0]
    assert "ranks 2" in printed[0] and "decoder: pass" in printed[0] and not printed[1]


def share_of_the_host(group, bundle):
    with mock.patch("halovae.runtime.execution.executor.available_bytes", return_value=10**9):
        return quick_vae(bundle, group)._executor._share_of_the_host()


def test_ranks_on_one_host_share_its_memory(bundle, ranks):
    assert share_of_the_host(None, bundle) == 950_000_000
    assert ranks.run(2, share_of_the_host, bundle) == [475_000_000] * 2


class QuotaError(InputError):
    def __init__(self, used, allowed):
        super().__init__(f"{used} of {allowed}")


def cancel_with_an_error_of_the_callers(group, bundle):
    vae = quick_vae(bundle, group)
    with pytest.raises(InputError) as raised:
        vae.decode(Z, progress=raising(QuotaError(3, 2)) if vae.rank == 1 else None)
    return type(raised.value).__name__, str(raised.value)


def test_a_callers_own_error_keeps_its_class(bundle, ranks):
    first, second = ranks.run(2, cancel_with_an_error_of_the_callers, bundle)
    assert first == ("RankInputError", "rank 1 failed: 3 of 2") and second == ("QuotaError", "rank 1: 3 of 2")
