"""Only rank 0 has the input and makes calls, and the other ranks follow it. All ranks are real processes."""

import os
import signal
import time

import pytest
import torch
from families import expected, sample
from real_ranks import Ranks
from support import error, noise, run_on_rank, run_part, stream_part

import halovae
from halovae.errors import InputError, MemoryLimitError, RankError, RankLostError

Z, X = noise(1, 4, 4, 3, 2), noise(1, 3, 6, 6, 4)


@pytest.fixture
def bundle(few_layers_bundle):
    return few_layers_bundle()


def lead(group, bundle, calls, *arguments, **options):
    """Returns what `calls(vae)` does on rank 0, and on the others whether `follow` has closed their VAE."""
    with halovae.load(bundle, group=group, **{"device": "cpu", "backend": "torch", "timeout": 60, **options}) as vae:
        if vae.rank == 0:
            return calls(vae, *arguments)
        vae.follow()
        with pytest.raises(InputError, match="closed"):
            vae.check_ranks()
        return True


def every_kind_of_call(vae):
    results = {"decode": vae.decode(Z), "encode": vae.encode(X).moments, "batch": vae.decode(torch.cat([Z, -Z]))}
    results["decode_stream"] = stream_part(vae, "decoder", Z, [1, 3])
    results["encode_stream"] = stream_part(vae, "encoder", X, 2)
    first, second = zip(*zip(*(vae.decode_stream(z.split(1, dim=2)) for z in (Z, -Z)), strict=True), strict=True)
    results["interleaved"] = torch.cat([torch.cat(first, dim=2), torch.cat(second, dim=2)])
    assert list(vae.decode_stream([])) == []
    vae.release()
    vae.warmup((16, 16), parts="decoder")

    time.sleep(2.5)  # longer than the followers would wait in a round
    results["after a pause"] = vae.decode(Z)
    return results


def with_a_short_patience(group, bundle):
    """The followers' timeout is short whenever they are idle."""
    with halovae.load(bundle, group=group, device="cpu", backend="torch", timeout=60, gather="none") as vae:
        if vae.rank == 0:
            return every_kind_of_call(vae)
        link, next_call = vae._link, vae._link.next_call

        def impatiently():
            link.transport.timeout = 2
            call = next_call()
            link.transport.timeout = 60
            return call

        link.next_call = impatiently
        vae.follow()
        return vae.counters.exchanges


def test_rank_0_gets_whole_results_however_long_it_is_idle(few_layers, bundle, ranks):
    results, *exchanges = ranks.run(3, with_a_short_patience, bundle)
    decoded, encoded = few_layers.decode(Z), few_layers.run("encoder", torch.cat([X, X[:, :, -1:]], dim=2))
    both = torch.cat([decoded, few_layers.decode(-Z)])
    wanted = {"encode": encoded, "encode_stream": encoded, "batch": both, "interleaved": both}
    for name, result in results.items():
        assert error(result, wanted.get(name, decoded)) < 1e-4, name
    assert exchanges[0] == exchanges[1] > 0


def cancel(done, total):
    if done > 0:
        raise TimeoutError


def press_ctrl_c(step):
    if step.kind == "exchange" and signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        os.kill(os.getpid(), signal.SIGINT)


def leave(done, total):
    raise SystemExit


def failing_chunks():
    yield Z[:, :, :1]
    raise ConnectionError


def things_that_go_wrong(vae):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    with pytest.raises(InputError, match=r"^latents hold NaN"):
        vae.decode(Z / 0)
    with pytest.raises(TimeoutError):
        vae.decode(Z, progress=cancel)
    with pytest.raises(SystemExit):
        vae.decode(Z, progress=leave)
    with pytest.raises(ConnectionError):
        list(vae.decode_stream(failing_chunks()))
    for request in (lambda: vae.decode(Z), lambda: list(vae.decode_stream([Z]))):
        with pytest.raises(KeyboardInterrupt), vae.trace(press_ctrl_c):
            request()
    vae._executor.budget = 1000
    with pytest.raises(MemoryLimitError):
        vae.decode(Z)
    vae._executor.budget = None
    with pytest.raises(InputError, match="rank 0 makes the calls"):
        vae.follow()
    vae.decode_stream([Z]).close()
    for _ in vae.decode_stream([Z]):
        break
    left_open = vae.decode_stream([Z])
    next(left_open)
    return vae.decode(Z)


def test_errors_and_interrupts_raise_on_rank_0_alone(few_layers, bundle, ranks):
    result, *others = ranks.run(3, lead, bundle, things_that_go_wrong)
    assert error(result, few_layers.decode(Z)) < 1e-4 and others == [True, True]


def held_by_a_follower(group, bundle):
    """Returns the bytes of open streams, and all bytes, that a follower has held before each of rank 0's rounds."""
    with halovae.load(bundle, group=group, device="cpu", backend="torch", timeout=60) as vae:
        if vae.rank == 0:
            stream = vae.decode_stream([Z])
            next(stream)
            stream.close()
            vae.release()
            return None
        executor, link, wait, held = vae._executor, vae._link, vae._link.wait_for_rank_0, []

        def noting():
            total = executor.pools["device"].held_bytes + executor.backend.weight_bytes()
            held.append((executor.open_bank_bytes("device"), total))
            return wait()

        link.wait_for_rank_0 = noting
        vae.follow()
        return held


def test_followers_give_back_a_closed_streams_memory_and_release_with_rank_0(bundle, ranks):
    _, (*_, in_the_stream, after_closing, after_release) = ranks.run(2, held_by_a_follower, bundle)
    assert in_the_stream[0] > 0 and after_closing[0] == 0 and after_closing[1] > 0 and after_release == (0, 0)


def both_ways(vae, z, x):
    return run_part(vae, "decoder", z), stream_part(vae, "decoder", z, 3), run_part(vae, "encoder", x)


def test_a_model_of_tiles_and_windows(family_bundle, ranks):
    z, x = sample("h3", "decoder", 12, 2, 2), sample("h3", "encoder", 7, 2, 2)
    (whole, streamed, moments), _ = ranks.run(2, lead, family_bundle("h3"), both_ways, z, x)
    decoded = expected("h3", "decoder", z)
    assert max(error(whole, decoded), error(streamed, decoded), error(moments, expected("h3", "encoder", x))) < 1e-4


def follow_on_one_rank(group, bundle):
    with halovae.load(bundle, group=group, device="cpu", backend="torch", timeout=60) as vae:
        return vae.follow() if vae.rank == 2 else vae.decode(Z)


def test_all_ranks_must_follow_or_none(few_layers, bundle, ranks):
    *errors, followed = ranks.run(3, follow_on_one_rank, bundle)
    assert followed is None and all(type(e) is RankError and "only rank 2 follows" in str(e) for e in errors)
    assert all(error(result, few_layers.decode(Z)) < 1e-4 for result in ranks.run(3, run_on_rank, bundle, "decoder", Z))


def die(vae):
    vae.decode(Z[:, :, :1])
    os._exit(1)


def test_an_idle_follower_notices_that_rank_0_has_died(bundle, tmp_path):
    with Ranks(2, tmp_path) as own:
        own.start(2, lead, bundle, die)
        raised = own.result(1)
    assert isinstance(raised, RankLostError) and "rank 0 was lost" in str(raised)
