"""Stills that wait together. The VAE is held up until they all wait, so nothing here depends on timing."""

import threading
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from families import expected
from servers import begin, held_up, post, refusal, server_thread, tensor_from
from support import error, noise, quick_vae, wait_until

from benchmarks.serving import BYTE_FRAMES, metric
from halovae.errors import MemoryLimitError
from halovae.integrations.server import scheduler

STILLS = [noise(1, 4, 4, 6, seed=seed) for seed in range(24)]


@pytest.fixture(scope="module")
def vae(family_bundle):
    return quick_vae(family_bundle("flux1"), backend="torch")


@pytest.fixture(scope="module")
def url(vae):
    with server_thread(vae, max_queue=16) as address:
        yield address


@pytest.fixture
def batches(vae, url):
    """The items in each call into the VAE."""
    sizes = []

    def noting(call):
        return lambda x, **options: sizes.append(len(x)) or call(x, **options)

    with mock.patch.multiple(vae, decode=noting(vae.decode), encode=noting(vae.encode)):
        yield sizes


def wait_for_waiting(url, count):
    wait_until(lambda: metric(url, "halovae_waiting_requests") == count)


@contextmanager
def behind_a_still(vae, url, first=STILLS[0]):
    """Yields a function that sends a request, and returns once that waits behind the VAE's current one."""
    sent = []

    def send(x, route="decode", **parameters):
        count = metric(url, "halovae_waiting_requests")
        sent.append(begin(f"{url}/{route}", x, **{"output_type": "pt", **parameters}))
        wait_for_waiting(url, count + 1)
        return sent[-1]

    with held_up(vae) as (_, chunks):
        running = begin(f"{url}/decode", first, output_type="pt")
        wait_until(lambda: chunks)  # it has begun with nobody else in the server: there is no wait for company
        yield send
    assert is_decoded(running, first)


def is_decoded(connection, latents):
    return error(tensor_from(connection), expected("flux1", "decoder", latents)) < 1e-4


def test_eight_clients_make_a_quarter_as_many_calls_as_requests(vae, url, batches):
    calls_before = metric(url, "halovae_vae_calls_total")
    for start in range(0, len(STILLS), 8):
        first, *others = STILLS[start : start + 8]
        with behind_a_still(vae, url, first) as send:
            connections = [send(still) for still in others]
        assert all(map(is_decoded, connections, others))
    assert batches == [1, 7] * 3 and metric(url, "halovae_vae_calls_total") - calls_before == 6
    assert vae._executor.last_plan.geometry.batch == 7  # the runtime too has run them at once


def test_requests_join_whatever_their_scale_items_and_axes(vae, url, batches):
    pair, clip = torch.cat(STILLS[1:3]), STILLS[4][:, :, None]
    with behind_a_still(vae, url) as send:
        two, scaled, with_time = send(pair), send((STILLS[3] - 1) * 2, scaling_factor=2, shift_factor=1), send(clip)
    assert is_decoded(two, pair) and is_decoded(scaled, STILLS[3])
    assert error(tensor_from(with_time), expected("flux1", "decoder", STILLS[4])[:, :, None]) < 1e-4
    assert batches == [1, 4]


def test_only_the_same_work_joins_and_the_oldest_goes_first(vae, url, batches):
    turned, pictures = noise(3, 4, 6, 4), [noise(count, 3, 4, 6, seed=count) for count in (1, 4)]
    with behind_a_still(vae, url) as send:
        first, encoded = send(STILLS[1]), send(pictures[0], "encode")
        other_size, as_bytes = send(turned), send(STILLS[2], **BYTE_FRAMES)
        scaled, last = send(pictures[1], "encode", scaling_factor=3), send(STILLS[3])
    assert is_decoded(first, STILLS[1]) and is_decoded(last, STILLS[3]) and is_decoded(other_size, turned)
    levels = (expected("flux1", "decoder", STILLS[2]).clamp(-1, 1).movedim(1, -1) + 1) * 127.5
    assert (tensor_from(as_bytes) - levels).abs().max() < 0.51
    for connection, picture, scale in zip((encoded, scaled), pictures, (1, 3), strict=True):
        assert error(tensor_from(connection), scale * expected("flux1", "encoder", picture)[:, :4]) < 1e-4
    assert batches == [1, 2, 5, 3, 1]


@pytest.mark.parametrize(
    ("bad", "message", "calls"),
    [(STILLS[2] / 0, "latents hold NaN", [1, 2, 1]), (STILLS[2] * 1e37, "the result holds NaN", [1, 3, 1, 1, 1])],
)
def test_a_bad_still_spoils_no_other(vae, url, batches, bad, message, calls):
    with behind_a_still(vae, url) as send:
        before, culprit, after = send(STILLS[1]), send(bad), send(STILLS[3])
    status, text = refusal(culprit)
    assert status == 400 and message in text
    assert is_decoded(before, STILLS[1]) and is_decoded(after, STILLS[3]) and batches == calls


def test_a_batch_that_runs_out_of_memory_runs_one_by_one(vae, url):
    def only_one_fits(x, decode=vae.decode, **options):
        if len(x) > 1:
            raise MemoryLimitError("no room")
        return decode(x, **options)

    with mock.patch.object(vae, "decode", only_one_fits):
        with behind_a_still(vae, url) as send:
            connections = [send(still) for still in STILLS[1:4]]
        assert all(map(is_decoded, connections, STILLS[1:4]))


@pytest.mark.parametrize("leaving", [1, 3])
def test_a_batch_goes_on_until_its_last_client_has_gone(vae, url, leaving):
    """The first of four leaves while it waits, and some of the others once their batch has begun."""
    sizes, decoded, have_gone = [], vae.counters.frames_decoded, threading.Event()

    def losing_clients(x, decode=vae.decode, **options):
        sizes.append(len(x))
        if len(x) > 1:
            for connection in connections[1 : 1 + leaving]:
                connection.close()
            wait_until(lambda: metric(url, "halovae_queue_length") == 3 - leaving)
            have_gone.set()
        return decode(x, **options)

    with mock.patch.object(vae, "decode", losing_clients):
        with behind_a_still(vae, url) as send:
            connections = [send(still) for still in STILLS[1:5]]
            connections[0].close()
            wait_for_waiting(url, 3)
        assert all(map(is_decoded, connections[1 + leaving :], STILLS[2 + leaving : 5]))
        assert have_gone.wait(60) and post(f"{url}/decode", STILLS[0], output_type="pt").ok
    assert sizes == [1, 3, 1] and vae.counters.frames_decoded - decoded == (5 if leaving == 1 else 2)


@pytest.mark.parametrize(
    "limit", [{"max_frames": 2}, {"max_body": 2 * STILLS[0].nbytes}, {"max_answer": 2 * 3 * 8 * 12 * 4}, {}]
)
def test_a_batch_keeps_within_the_limits_of_one_request(vae, batches, monkeypatch, limit):
    if not limit:
        monkeypatch.setattr(scheduler, "_MOST_BATCH_PIXELS", 2 * 8 * 12)
    with server_thread(vae, max_queue=8, **limit) as url:
        with behind_a_still(vae, url) as send:
            connections = [send(still) for still in STILLS[1:6]]
        assert all(map(is_decoded, connections, STILLS[1:6])) and batches == [1, 2, 2, 1]


def test_a_batch_keeps_within_the_budget(family_bundle, vae):
    budget = int(1.1 * vae.estimate("decoder", (64, 64), frames=1))
    tight = quick_vae(family_bundle("flux1", parts=("decoder",)), backend="torch", memory=budget)
    stills = [noise(1, 4, 32, 32, seed=seed) for seed in range(4)]
    with server_thread(tight, max_queue=8, max_size=(64, 64)) as url:
        with behind_a_still(tight, url) as send:
            connections = [send(still) for still in stills]
        assert all(map(is_decoded, connections, stills)) and metric(url, "halovae_vae_calls_total") == 2
    assert tight.last_plan.device_bytes <= budget and tight._executor.last_plan.geometry.batch == 1
