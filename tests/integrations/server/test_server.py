"""Limits, bad requests and bad clients. The server is real, and runs in this process so that its VAE can be held up."""

import io
import pickle
import select
import socket
import time
from contextlib import ExitStack, closing
from fractions import Fraction
from urllib.parse import urlsplit

import av
import numpy as np
import pytest
import requests
import torch
from diffusers.utils.remote_utils import remote_decode, remote_encode
from families import expected
from PIL import Image
from servers import begin, held_up, post, refusal, saved, server_thread, wait_for_requests
from support import Trap, error, noise, quick_vae, wait_until

from benchmarks.serving import metric, tensor_in
from halovae.cli import main
from halovae.errors import BackendError, InputError, MemoryLimitError
from halovae.integrations.server import running, spool
from halovae.integrations.server.limits import error_response
from halovae.io.media.write_video import mp4_fragments
from halovae.runtime.ranks.protocol import Statement, cause_of, problem_in

Z = noise(1, 4, 2, 2, 2)
LONG_CLIP = noise(1, 4, 40, 2, 2)
FRAMES = {"output_type": "pt", "partial_postprocess": True}


@pytest.fixture(scope="module")
def vae(bundle):
    return quick_vae(bundle, backend="torch")


@pytest.fixture(scope="module")
def url(vae):
    with server_thread(vae) as address:
        yield address


def test_it_is_live_at_once_and_ready_only_after_the_warmup(vae):
    with held_up(vae) as (go_on, _), server_thread(vae, wait=False) as url:
        assert requests.get(f"{url}/health").status_code == 503 and metric(url, "halovae_ready") == 0
        assert requests.get(f"{url}/live").json() == {"status": "live"}
        assert [requests.head(f"{url}/{probe}").status_code for probe in ("live", "health")] == [200, 503]
        answer = post(f"{url}/decode", Z, **FRAMES)
        assert answer.status_code == 503 and "warming up" in answer.json()["error"] and answer.headers["Retry-After"]
        go_on.set()
        wait_until(lambda: requests.get(f"{url}/health").ok)
        assert metric(url, "halovae_ready") == 1 and requests.head(f"{url}/health").ok


def test_info_and_metrics(url):
    info = requests.get(f"{url}/info").json()
    assert (info["family"], info["latent_channels"], info["stride"], info["backend"]) == ("seedvr2", 4, 8, "torch")
    assert info["limits"]["max_size"] == [32, 64]

    changes = {
        'halovae_requests_total{route="/decode",status="200"}': 2,
        'halovae_requests_total{route="/decode",status="400"}': 1,
        'halovae_request_seconds_count{route="/decode"}': 2,
        "halovae_decoded_frames_total": 10,
    }
    before = {name: metric(url, name) for name in changes}
    for z, options in ((Z, FRAMES), (Z[:, :3], FRAMES), (Z, {"output_type": "mp4"})):
        post(f"{url}/decode", z, **options)
    wait_for_requests(url, 0)
    assert {name: metric(url, name) - before[name] for name in changes} == changes
    assert metric(url, "process_open_fds") > 0


@pytest.mark.parametrize(
    ("route", "shape", "parameters", "message"),
    [
        ("decode", (1, 4, 1, 5, 5), {}, "40x40 pixels, and the limit is 32x64"),
        ("decode", (1, 4, 1, 9, 1), {}, "72x8 pixels"),
        ("decode", (1, 4, 51, 1, 1), {}, "201 frames, and the limit is 200"),
        ("decode", (201, 4, 1, 1), {}, "201 frames"),
        ("decode", (1, 4, 30, 8, 4), {}, "the answer would take 2.7 MiB"),
        ("decode", (1, 16, 4), {"height": 2**31 - 1, "width": 16}, None),
        ("encode", (1, 3, 72, 8), {}, "72x8 pixels"),
        ("encode", (1, 3, 9, 32, 64), {}, "the body has 216.0 KiB"),
    ],
)
def test_limits_are_checked_before_the_body_is_read(url, route, shape, parameters, message):
    connection = begin(f"{url}/{route}", torch.zeros(shape), send_body=False, output_type="pt", **parameters)
    status, text = refusal(connection)
    assert (status, (message or "packed latents") in text) == (413 if message else 400, True), text


def test_a_body_that_states_no_length_is_cut_off_at_the_limit(url):
    answer = requests.post(f"{url}/encode", (bytes(10_000) for _ in range(20)))
    assert answer.status_code == 413 and "the limit is 97.7 KiB" in answer.json()["error"]
    with pytest.raises(RuntimeError, match="the body has"):  # a client that sends all of it still gets the message
        remote_encode(f"{url}/encode", torch.zeros(1, 3, 200, 32, 64))


def test_a_full_queue_is_refused_and_a_request_that_leaves_it_never_runs(vae, url):
    decoded = vae.counters.frames_decoded
    with ExitStack() as stack, held_up(vae) as (go_on, chunks):
        first = stack.enter_context(closing(begin(f"{url}/decode", Z, **FRAMES)))
        wait_until(lambda: chunks)
        second, third = (stack.enter_context(closing(begin(f"{url}/decode", Z, **FRAMES))) for _ in range(2))
        wait_for_requests(url, 3)
        status, text = refusal(begin(f"{url}/decode", Z, send_body=False, **FRAMES))
        assert status == 503 and "3 requests" in text and requests.get(f"{url}/health").ok
        third.close()
        wait_for_requests(url, 2)
        go_on.set()
        assert first.getresponse().read() == second.getresponse().read()
    assert post(f"{url}/decode", Z, **FRAMES).ok and vae.counters.frames_decoded - decoded == 3 * 5


@pytest.mark.parametrize(
    ("route", "x", "parameters"),
    [
        ("decode", LONG_CLIP, FRAMES),
        ("decode", LONG_CLIP, {"output_type": "mp4"}),
        ("decode", LONG_CLIP, {"output_type": "pt"}),
        ("encode", noise(1, 3, 101, 8, 8), {}),
    ],
)
def test_a_client_that_hangs_up_cancels_its_work(vae, url, caplog, route, x, parameters):
    incomplete = f'halovae_requests_total{{route="/{route}",status="incomplete"}}'
    before = metric(url, incomplete)
    with held_up(vae, at_chunk=2) as (go_on, chunks):
        with closing(begin(f"{url}/{route}", x, **parameters)):
            wait_until(lambda: 2 in chunks)
        wait_for_requests(url, 0)
        go_on.set()
        assert post(f"{url}/decode", Z, **FRAMES).ok
    wait_until(lambda: vae._executor.open_bank_bytes("device") == 0)
    assert max(chunks) <= 3
    assert metric(url, incomplete) == before + 1 and caplog.text == ""


@pytest.mark.parametrize("parameters", [FRAMES, {"output_type": "mp4"}])
def test_frames_go_out_while_the_clip_is_being_decoded(vae, url, parameters):
    with held_up(vae, at_chunk=3), closing(begin(f"{url}/decode", LONG_CLIP, **parameters)) as connection:
        answer, received = connection.getresponse(), b""
        while len(received) < 16 * 16 * 3 if parameters is FRAMES else received.count(b"moof") < 2:
            received += answer.read1()
    assert answer.status == 200
    wait_for_requests(url, 0)


def test_an_mp4_plays_before_its_end_has_come():
    frames = np.broadcast_to(np.arange(0, 240, 20, dtype=np.uint8)[:, None, None, None], (12, 16, 32, 3))
    fragments = mp4_fragments(iter([frames[:6], None]), Fraction(24))
    with av.open(io.BytesIO(b"".join(next(fragments) for _ in range(6)))) as file:
        levels = [frame.to_ndarray(format="rgb24").mean() for frame in file.decode(video=0)]
    assert np.allclose(levels, [0, 20, 40, 60, 80], atol=2)


def test_slow_clients_hold_nobody_up(model, vae, monkeypatch):
    """One stops within its body. Another reads nothing of an answer that is larger than the sockets' buffers."""
    monkeypatch.setattr(spool, "_BYTES_IN_MEMORY", 1)
    z, on_disk, note = noise(1, 4, 8, 12, 12), [], spool._OnDisk.__new__
    monkeypatch.setattr(spool._OnDisk, "__new__", lambda *args: on_disk.append(1) or note(*args))
    monkeypatch.setattr(socket, "create_server", with_small_buffers(socket.create_server))
    with server_thread(vae, max_size=(96, 96), max_answer=10**8) as url, ExitStack() as stack:
        stack.enter_context(closing(begin(f"{url}/decode", Z, send_body=False, **FRAMES)))
        headers = {"Content-Length": z.nbytes, "Accept": "tensor/binary"}
        slow = stack.enter_context(closing(begin(f"{url}/decode", z, headers=headers))).getresponse()
        assert post(f"{url}/decode", Z, **FRAMES).ok and metric(url, "halovae_queue_length") >= 2 and on_disk
        frames = torch.frombuffer(bytearray(slow.read()), dtype=torch.float32).view(29, 3, 96, 96)
    assert error(frames, (model.decode(z)[0].transpose(0, 1) / 2 + 0.5).clamp(0, 1)) < 1e-4


def with_small_buffers(create_server):
    def create(*args, **kwargs):
        listener = create_server(*args, **kwargs)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 16384)
        return listener

    return create


def test_a_client_that_stalls_loses_its_place(vae, monkeypatch):
    monkeypatch.setattr(socket, "create_server", with_small_buffers(socket.create_server))
    with server_thread(vae, max_size=(96, 96), max_answer=10**8, client_timeout=0.5) as url:
        status, text = refusal(begin(f"{url}/decode", Z, send_body=False, **FRAMES))
        assert status == 408 and "0.5 s" in text
        with closing(begin(f"{url}/decode", noise(1, 4, 8, 12, 12), output_type="pt")) as connection:
            assert connection.getresponse().status == 200
            wait_for_requests(url, 0)
            assert metric(url, 'halovae_requests_total{route="/decode",status="incomplete"}') == 1


def connect(url):
    address = urlsplit(url)
    return socket.create_connection((address.hostname, address.port), timeout=60)


def is_dropped(client, trickle=b""):
    """Keeps sending, and returns whether the server ends the connection."""
    try:
        for _ in range(600):
            client.sendall(trickle)
            if select.select([client], [], [], 0.1)[0] and not client.recv(65536):
                return True
    except ConnectionError:
        return True
    return False


@pytest.mark.parametrize(
    ("start", "trickle"),
    [
        pytest.param(b"", b"", id="nothing"),
        pytest.param(b"GET /health HTTP/1.1\r\nX: ", b"x", id="headers"),
        pytest.param(b"GET /health HTTP/1.1\r\nHost: a\r\n\r\nGET /", b"x", id="a second request"),
        pytest.param(b"POST /encode HTTP/1.1\r\nHost: a\r\nContent-Length: 9999\r\n\r\n", b"x", id="a refused body"),
    ],
)
def test_a_client_without_a_token_cannot_keep_a_connection(vae, start, trickle):
    with server_thread(vae, token="sesame", client_timeout=0.3) as url, connect(url) as client:
        client.sendall(start)
        assert is_dropped(client, trickle)


def test_the_oldest_of_too_many_silent_connections_goes_at_once(vae, monkeypatch):
    monkeypatch.setattr(running, "_MOST_WITHOUT_A_REQUEST", 2)
    with server_thread(vae, client_timeout=3600) as url, connect(url) as oldest:
        time.sleep(0.5)
        with connect(url), connect(url):
            assert is_dropped(oldest)


def test_a_body_that_trickles_is_refused(vae):
    with server_thread(vae, client_timeout=0.5) as url:
        with closing(begin(f"{url}/decode", LONG_CLIP, send_body=False, **FRAMES)) as connection:
            assert is_dropped(connection.sock, trickle=b"\0")
        assert metric(url, 'halovae_requests_total{route="/decode",status="408"}') == 1


def test_a_request_that_never_ends_does_not_keep_the_server_from_stopping(vae):
    with ExitStack() as clients, server_thread(vae, client_timeout=3600, drain_timeout=1) as url:
        clients.enter_context(closing(begin(f"{url}/decode", Z, send_body=False, **FRAMES)))
        wait_for_requests(url, 1)
    with pytest.raises(ConnectionRefusedError):
        connect(url)


def test_a_reader_that_takes_longer_than_the_timeout_for_each_mebibyte_gets_all(vae):
    with (
        server_thread(vae, max_size=(96, 96), max_answer=10**8, client_timeout=2) as url,
        closing(begin(f"{url}/decode", noise(1, 4, 16, 12, 12), output_type="pt")) as connection,
    ):
        answer, received = connection.getresponse(), 0
        for _ in range(100):
            received += len(answer.read(10_000))
            time.sleep(0.04)
        assert received + len(answer.read()) == 3 * 61 * 96 * 96 * 4


@pytest.mark.parametrize("parameters", [{"scaling_factor": 1e300}, {"shift_factor": -1e39}])
def test_latents_that_overflow_as_they_are_scaled_are_no_answer(url, parameters):
    answer = post(f"{url}/encode", noise(1, 3, 8, 8), **parameters)
    assert answer.status_code == 400 and "overflow float32" in answer.json()["error"]


@pytest.mark.parametrize(
    ("failure", "status"), [(MemoryLimitError("no"), 413), (InputError("no"), 400), (BackendError("no"), 500)]
)
def test_an_error_has_one_status_whichever_rank_met_it(failure, status):
    on_rank_0 = problem_in([Statement("call"), Statement("fail", error="no", cause=cause_of(failure))])
    assert error_response(on_rank_0, "id").status_code == error_response(failure, "id").status_code == status


@pytest.mark.parametrize(
    ("x", "parameters", "message"),
    [
        (Z, {"dtype": "object"}, "dtype is not valid"),
        (Z, {"shape": [1, 4, "<script>"]}, "shape is not valid"),
        (Z, {"shape": [-1, 4, 2, 2, -2]}, "shape is not valid"),
        (Z, {"shape": None}, "shape is not valid"),
        (Z, {"shape": [1, 4, 2, 2]}, "make 64 bytes, and the body has 128"),
        (Z, {"output_type": "gif"}, "output_type is not valid"),
        (Z, {"scaling_factor": 0}, "scaling_factor is not valid"),
        (Z, {"shift_factor": "nan"}, "shift_factor is not valid"),
        (Z, {"do_scaling": True, "shift_factor": 3}, "pass scaling_factor"),
        (Z, {"output_type": "pil"}, "5 frames, and a picture holds one"),
        (torch.cat([Z, Z]), {"output_type": "mp4"}, "an MP4 holds one"),
        (Z / 0, {"output_type": "mp4"}, "NaN or infinity"),
        (Z * 1e37, {}, "the result holds NaN"),
        (noise(1, 1, 16), {}, "need height and width"),
    ],
)
def test_bad_input_gets_a_400_with_a_message(url, x, parameters, message):
    answer = post(f"{url}/decode", x, **{"output_type": "pt", **parameters})
    assert answer.status_code == 400 and message in answer.json()["error"], answer.text


def encoded(url, body):
    answer = requests.post(f"{url}/encode", body)
    assert answer.ok, answer.text
    return tensor_in(answer)


def test_pictures_as_people_save_them(url):
    grey = (noise(16, 24).sigmoid() * 255).byte().numpy()
    picture, sideways = Image.fromarray(grey), Image.Exif()
    sideways[0x0112] = 6
    wanted = encoded(url, saved(picture.convert("RGB"), "PNG"))
    for body in (
        saved(picture, "PNG"),
        saved(picture.convert("P"), "PNG"),
        saved(picture.convert("RGBA"), "PNG"),
        saved(Image.fromarray(grey.astype(np.uint16) * 257), "PNG"),
        saved(picture.transpose(Image.Transpose.ROTATE_90), "PNG", exif=sideways),
    ):
        assert torch.equal(encoded(url, body), wanted)
    assert error(encoded(url, saved(picture, "JPEG", quality=100)), wanted) < 0.05


def test_a_body_is_never_unpickled_opened_or_fetched(url, tmp_path):
    picture = Image.new("RGB", (16, 16))
    picture.save(tmp_path / "real.png")
    whole = saved(Image.fromarray((noise(16, 16, 3).sigmoid() * 255).byte().numpy()), "PNG")
    for body, status, message in (
        (pickle.dumps(Trap(tmp_path / "trap")), 400, "not a picture"),
        (str(tmp_path / "real.png").encode(), 400, "not a picture"),
        (f"{url}/info".encode(), 400, "not a picture"),
        (saved(picture, "EPS"), 400, "not a picture"),  # which Pillow would hand to Ghostscript
        (b"", 400, "not a picture"),
        (whole[: len(whole) // 2], 400, "cut short"),
        (saved(picture, "PNG", save_all=True, append_images=[Image.new("RGB", (16, 16), 9)]), 400, "animation"),
        (saved(Image.new("1", (8000, 8000)), "PNG"), 413, "8000x8000"),
    ):
        answer = requests.post(f"{url}/encode", body)
        assert answer.status_code == status and message in answer.json()["error"], answer.text
    assert not (tmp_path / "trap").exists()
    assert [requests.get(f"{url}/{path}").status_code for path in ("decode", "docs", "..%2fetc")] == [405, 404, 404]


def test_a_failure_of_the_servers_own_is_logged_and_never_looks_like_an_answer(vae, url, caplog):
    def fail_at(chunk):
        def hook(step):
            if step.chunk == chunk:
                raise OSError("a secret")

        return vae.trace(hook)

    with fail_at(0):
        answer = post(f"{url}/decode", Z, **FRAMES)
    assert answer.status_code == 500 and "secret" not in answer.text and "a secret" in caplog.text
    assert f"request {answer.headers['X-Request-ID']} has failed" in caplog.text
    for parameters in (FRAMES, {"output_type": "mp4"}):
        with fail_at(3), pytest.raises(requests.exceptions.ChunkedEncodingError):
            post(f"{url}/decode", LONG_CLIP, **parameters)
    assert post(f"{url}/decode", Z, **FRAMES).ok


@pytest.mark.filterwarnings("ignore:.*do_scaling")
def test_a_token_and_the_packed_latents_of_flux2(family_bundle):
    vae, z = quick_vae(family_bundle("flux2")), noise(1, 6, 4, 6)
    packed, wanted = vae.to_diffusion(z).contiguous(), expected("flux2", "decoder", z)
    with server_thread(vae, token="sesame") as url:
        for path in ("info", "metrics", "openapi.json"):
            for header, status in (("", 401), ("Bearer sesam", 401), ("Bearer \xe9", 401), ("Basic !", 401)):
                assert requests.get(f"{url}/{path}", headers={"Authorization": header}).status_code == status
            assert requests.get(f"{url}/{path}", headers={"Authorization": "Bearer sesame"}).ok
        assert [requests.post(f"{url}/{path}").status_code for path in ("decode", "encode", "")] == [401] * 3
        assert requests.get(f"{url}/live").ok
        with pytest.raises(RuntimeError, match="needs its token"):
            remote_decode(f"{url}/decode", packed)

        endpoint, tensor = url.replace("//", "//anyone:sesame@"), {"output_type": "pt", "return_type": "pt"}
        assert error(remote_decode(f"{endpoint}/decode", packed, **tensor), wanted) < 1e-4
        tokens = packed.flatten(2).transpose(1, 2).contiguous()
        assert error(remote_decode(f"{endpoint}/decode", tokens, height=8, width=12, **tensor), wanted) < 1e-4
        latents = remote_encode(f"{endpoint}/encode?do_scaling=True", wanted)
        assert error(latents, vae.to_diffusion(vae.encode(wanted).mean)) < 1e-5


def test_what_keeps_it_from_starting_is_one_line(exported, tmp_path, capsys, monkeypatch):
    words = ["serve", str(exported(parts=("decoder",))), "--device=cpu", "--backend=torch", "-q"]
    (tmp_path / "empty").write_text("\n")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for flags, message in (
            ([f"--port={taken.getsockname()[1]}"], "cannot listen on 127.0.0.1"),
            ([f"--token-file={tmp_path / 'missing'}"], "cannot use"),
            ([f"--token-file={tmp_path / 'empty'}"], "must hold a token"),
            (["--port=0", "--warmup=12x12"], "multiples of 8"),
        ):
            assert main([*words, *flags]) == 3
            (line,) = capsys.readouterr().err.splitlines()
            assert message in line


def test_the_token_comes_from_a_file_or_the_environment(exported, tmp_path, monkeypatch):
    tokens = []
    monkeypatch.setattr(
        "halovae.integrations.server.running.serve", lambda vae, host, port, limits, token, *_: tokens.append(token)
    )
    words = ["serve", str(exported(parts=("decoder",))), "--device=cpu", "--backend=torch", "-q"]
    (tmp_path / "token").write_bytes(b"\xef\xbb\xbfsaved by Notepad\r\n")
    main(words)
    monkeypatch.setenv("HALOVAE_TOKEN", "inherited")
    main(words)
    main([*words, f"--token-file={tmp_path / 'token'}"])
    assert tokens == [None, "inherited", "saved by Notepad"]
