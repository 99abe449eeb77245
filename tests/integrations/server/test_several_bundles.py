"""Several bundles in one server: their names, their one budget, and their ranks."""

import shutil
import signal
from contextlib import ExitStack, nullcontext
from unittest import mock

import pytest
import requests
import torch
from families import expected
from gpus import require_gpus
from servers import begin, held_up, post, server_process, server_thread, tensor_from
from support import cli, error, has_ended, noise, quick_vae, wait_until

from benchmarks.serving import BYTE_FRAMES, metric, tensor_in
from halovae.cli.serving import named_bundles
from halovae.errors import InputError, MemoryLimitError
from halovae.integrations.server import bundles as bundles_module
from halovae.integrations.server.bundles import Bundles, loaded

MODELS = {"flux": "flux1", "sd.xl": "sdxl"}  # their latents have the same shape
OPTIONS = {"device": "cpu", "backend": "torch", "memory": None, "compile": False, "cuda_graphs": None}
Z = noise(1, 4, 4, 4)


@pytest.fixture(scope="module")
def sources(family_bundle):
    return {name: str(family_bundle(model)) for name, model in MODELS.items()}


@pytest.fixture(scope="module")
def bundles(sources):
    return Bundles({name: quick_vae(source, backend="torch") for name, source in sources.items()})


@pytest.fixture(scope="module")
def url(bundles):
    with server_thread(bundles, max_queue=8) as address:
        yield address


def check_decodes(url, name, z=Z, route="/decode"):
    pixels = tensor_in(post(f"{url}/{name}{route}", z, output_type="pt"))
    assert error(pixels, expected(MODELS[name], "decoder", z)) < 1e-4


def test_each_bundle_has_routes_and_metrics_of_its_own(url):
    for route in ("/decode", "/", ""):
        check_decodes(url, "flux", route=route)
    check_decodes(url, "sd.xl")
    picture = noise(1, 3, 8, 8)
    latents = tensor_in(post(f"{url}/sd.xl/encode", picture))
    assert error(latents, expected("sdxl", "encoder", picture)[:, :4]) < 1e-4

    described = requests.get(f"{url}/info").json()["bundles"]
    assert {name: info["stride"] for name, info in described.items()} == {"flux": 2, "sd.xl": 4}
    assert requests.get(f"{url}/flux/info").json() == described["flux"]
    assert [metric(url, f'halovae_vae_calls_total{{bundle="{name}"}}') for name in MODELS] == [3, 2]
    assert metric(url, 'halovae_requests_total{route="/sd.xl/encode",status="200"}') == 1


@pytest.mark.parametrize("route", ["/decode", "/encode", "/", "/wan/decode"])
def test_a_request_that_names_none_of_them_is_refused(url, route):
    answer = post(f"{url}{route}", Z, output_type="pt")
    assert answer.status_code == 404 and "/NAME/decode" in answer.json()["error"]


def test_a_lone_bundle_with_a_name_has_both_kinds_of_route(bundles):
    with server_thread(Bundles({"flux": bundles.vaes["flux"]})) as url:
        check_decodes(url, "flux")
        assert error(tensor_in(post(url, Z, output_type="pt")), expected("flux1", "decoder", Z)) < 1e-4
        assert requests.get(f"{url}/info").json() == requests.get(f"{url}/flux/info").json()


def test_stills_of_two_bundles_never_share_a_batch(bundles, url):
    sent = [(name, noise(1, 4, 4, 4, seed=seed)) for seed, name in enumerate(["flux", *MODELS, *MODELS])]
    calls = bundles.vaes["flux"].counters.frames_decoded, metric(url, 'halovae_vae_calls_total{bundle="sd.xl"}')
    with held_up(bundles.vaes["flux"]) as (_, chunks):
        connections = [begin(f"{url}/flux/decode", sent[0][1], output_type="pt")]
        wait_until(lambda: chunks)
        connections += [begin(f"{url}/{name}/decode", z, output_type="pt") for name, z in sent[1:]]
        wait_until(lambda: metric(url, "halovae_waiting_requests") == 4)
    for connection, (name, z) in zip(connections, sent, strict=True):
        assert error(tensor_from(connection), expected(MODELS[name], "decoder", z)) < 1e-4
    assert bundles.vaes["flux"].counters.frames_decoded == calls[0] + 3
    assert metric(url, 'halovae_vae_calls_total{bundle="sd.xl"}') == calls[1] + 1


def weights_of(vae):
    return vae._executor.backend.weight_bytes()


def held_by(vae):
    return weights_of(vae) + vae._executor.pools["device"].held_bytes


@pytest.mark.parametrize(("share_of_weights", "keeps_weights"), [(0.4, True), (0.6, False)])
def test_all_bundles_together_keep_one_budget(sources, bundles, url, share_of_weights, keeps_weights):
    budget = int(sum(map(weights_of, bundles.vaes.values())) / share_of_weights)  # as the warm-up has loaded them
    totals = []
    with loaded(sources, OPTIONS | {"memory": budget}) as shared, ExitStack() as stack:
        vaes = shared.vaes.values()

        def note_total(vae):
            plan = vae._executor.last_plan
            totals.append(sum(map(held_by, vaes)) + plan.scratch_bytes + plan.chunk_bytes)

        for vae in vaes:
            stack.enter_context(vae.trace(lambda step, vae=vae: note_total(vae)))
        url = stack.enter_context(server_thread(shared))
        for name, side in [("flux", 16), ("sd.xl", 8)] * 2:
            check_decodes(url, name, noise(8, 4, side, side))  # the planner spends all that it has on a batch
        idle = shared.vaes["flux"]
        assert held_by(idle) == (weights_of(bundles.vaes["flux"]) if keeps_weights else 0)
        assert metric(url, "halovae_bundle_changes_total") == 5
    assert 0.7 * budget < max(totals) <= budget


@pytest.mark.parametrize("backend", ["torch", "onnxruntime"])
def test_the_room_for_a_bundles_weights_is_what_they_take(few_layers_bundle, backend):
    with loaded({"": few_layers_bundle("float16")}, OPTIONS | {"backend": backend}) as lone:
        vae = lone.vaes[""]
        vae.warmup((8, 8))
        assert bundles_module._most_weight_bytes(vae._executor.backend) == weights_of(vae) > 0


def test_idle_weights_make_room_for_a_request_that_needs_it(bundles, url):
    flux, other = bundles.vaes.values()
    check_decodes(url, "sd.xl")

    def needing_all(x, decode=flux.decode, **options):
        if weights_of(other) > 0 or len(x) > 1:
            raise MemoryLimitError("no room")
        return decode(x, **options)

    with mock.patch.object(flux, "decode", needing_all):
        assert weights_of(other) > 0
        check_decodes(url, "flux")
        assert post(f"{url}/flux/decode", torch.cat([Z, Z]), output_type="pt").status_code == 413
    check_decodes(url, "sd.xl")


def test_two_bundles_on_a_gpu(gpu, few_layers, few_layers_bundle):
    z, options = noise(1, 4, 3, 2, 2), OPTIONS | {"device": "cuda", "memory": 2**30}
    sources = dict.fromkeys("ab", few_layers_bundle())
    with loaded(sources, options) as shared, server_thread(shared) as url:
        for name in "aba":
            assert error(tensor_in(post(f"{url}/{name}/decode", z, output_type="pt")), few_layers.decode(z)) < 1e-4
        assert held_by(shared.vaes["b"]) == weights_of(shared.vaes["b"]) > 0


@pytest.mark.exhaustive
def test_ranks_of_two_bundles_that_share_gpus_give_all_their_memory_back(gpu, few_layers, few_layers_bundle):
    require_gpus(2)
    z, sources = noise(1, 4, 3, 4, 4), dict.fromkeys("ab", few_layers_bundle())
    with loaded(sources, OPTIONS | {"device": "cuda", "gpus": 2}) as shared, server_thread(shared) as url:
        for name in "aba":
            assert error(tensor_in(post(f"{url}/{name}/decode", z, output_type="pt")), few_layers.decode(z)) < 1e-4
        assert held_by(shared.vaes["b"]) == 0


def test_ranks_on_a_cpu_divide_the_threads_once(monkeypatch):
    """`load` halves them for two ranks, until the VAE closes."""
    threads, seen = [8], []

    def load(source, **options):
        seen.append(threads[-1])
        threads.append(threads[-1] // 2)
        return nullcontext()

    monkeypatch.setattr(bundles_module, "load", load)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads[-1])
    monkeypatch.setattr(torch, "set_num_threads", threads.append)
    with loaded({"a": "x", "b": "y"}, OPTIONS | {"gpus": 2}):
        assert (seen, threads[-1]) == ([8, 8], 4)


def test_the_room_for_engines_is_what_they_take(built):
    with loaded({"": built}, OPTIONS | {"backend": "tensorrt-rtx"}) as lone:
        vae = lone.vaes[""]
        vae.warmup((16, 16))
        assert bundles_module._most_weight_bytes(vae._executor.backend) == weights_of(vae) > 0


def test_names_and_paths_that_hold_an_equals_sign(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lr=0.1").mkdir()
    for word in ("wan", "owner/name@v=1", "lr=0.1", "./a=b", "runs/lr=0.1", "~/a=b"):
        assert named_bundles([word]) == {"": word}
    assert named_bundles(["lr=0.2"]) == {"lr": "0.2"}
    assert named_bundles(["lr=0.1", "Wan2.1=runs/lr=0.1"]) == {"lr": "0.1", "Wan2.1": "runs/lr=0.1"}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["a=x", "y"], "only a lone bundle needs no name"),
        (["a="], "expected NAME=BUNDLE"),
        (["=x"], "cannot name a bundle"),
        (["a=x", "runs/lr=0.1"], "cannot name a bundle"),
        (["{a}=x"], "cannot name a bundle"),
        (["a\n=x"], "cannot name a bundle"),
        (["a=x", "a=y"], "two bundles have the name"),
    ],
)
def test_bad_names(words, message):
    with pytest.raises(InputError, match=message):
        named_bundles(words)


def test_no_name_can_hide_a_route(bundles):
    with server_thread(bundles.vaes["flux"]) as url:
        routes = set(requests.get(f"{url}/openapi.json").json()["paths"]) - {"/"}
    assert len(routes) == 7
    for route in routes:
        with pytest.raises(InputError, match="is a route"):
            named_bundles([f"{route[1:]}=x"])


def test_a_size_to_warm_up_is_for_one_bundle_or_for_all(sources, capsys):
    words = ["serve", *map("=".join, sources.items()), "--device=cpu", "--backend=torch", "--port=0", "-q"]
    for flag, message in (("wan=8x8", "no NAME=BUNDLE has that name"), ("6x6", "cannot warm sd.xl up")):
        assert cli(*words, f"--warmup={flag}") == 3 and message in capsys.readouterr().err
    with mock.patch("halovae.integrations.server.running.serve") as serve:
        cli(*words, "--warmup=flux=6x6", "--warmup=8x12")
    assert serve.call_args.args[5] == {"flux": [(6, 6), (8, 12)], "sd.xl": [(8, 12)]}


TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]


@pytest.mark.exhaustive
@pytest.mark.parametrize("launcher", [[], TORCHRUN], ids=["gpus", "torchrun"])
def test_two_bundles_on_two_ranks(family_bundle, tmp_path, launcher):
    flux, clip = shutil.copytree(family_bundle("flux1"), tmp_path / "lr=0.1"), noise(1, 4, 3, 2, 3)
    flags = (f"wan={family_bundle('wan2.1')}", "--gpus=2", "--backend=torch", "--memory=64MiB")
    levels = (expected("wan2.1", "decoder", clip)[0].clamp(-1, 1).movedim(0, -1) + 1) * 127.5
    with server_process(f"flux={flux}", *flags, launcher=launcher) as server:
        for _ in range(3):
            check_decodes(server.url, "flux")
            assert post(f"{server.url}/flux/decode", Z * 1e37, output_type="pt").status_code == 400
            assert (tensor_in(post(f"{server.url}/wan/decode", clip, **BYTE_FRAMES)) - levels).abs().max() < 0.6
        assert {info["ranks"] for info in requests.get(f"{server.url}/info").json()["bundles"].values()} == {2}
        ranks = server.children()
        for process in ranks if launcher else [server]:
            process.send_signal(signal.SIGTERM)
        assert (len(ranks), server.wait(60), server.news()) == (2, 0, "") and all(map(has_ended, ranks))


@pytest.mark.exhaustive
def test_a_lost_rank_of_an_idle_bundle_ends_the_server(sources):
    with server_process(*map("=".join, sources.items()), "--gpus=2", "--backend=torch") as server:
        min(server.children(), key=lambda rank: rank.create_time()).kill()
        assert server.wait(60) == 6 and "rank 1 was lost" in server.news()
