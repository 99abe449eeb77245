"""One float32 bundle against the whole-clip eager model, however the work is divided."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from random_cases import seeded
from support import error, noise, quick_vae, run_on_rank, run_part, slow

PARTS = ["encoder", "decoder"]


def sample(part, frames=9, rows=5, columns=3, batch=1, seed=0):
    if part == "encoder":
        return noise(batch, 3, frames, 8 * rows, 8 * columns, seed=seed)
    return noise(batch, 4, 1 + (frames - 1) // 4, rows, columns, seed=seed)


@pytest.mark.parametrize("part", PARTS)
@pytest.mark.parametrize(
    ("shape", "tiles"),
    [
        ({"frames": 1}, 1),
        ({"frames": 1}, 3),
        ({"frames": 5}, 2),
        ({"frames": 33}, 1),
        ({"frames": 33, "rows": 7}, 3),
        ({"batch": 2, "rows": 3, "columns": 6}, 2),
        ({"rows": 4}, 4),  # bands of one row
        ({"rows": 1, "columns": 1}, 4),
    ],
)
def test_tiles(model, bundle, part, shape, tiles):
    x = sample(part, **shape)
    vae = quick_vae(bundle, tiles=tiles)
    assert error(run_part(vae, part, x), model.run(part, x)) < 1e-4
    assert vae.last_plan.tiles == min(tiles, shape.get("rows", 5))


@pytest.mark.parametrize("part", PARTS)
@pytest.mark.parametrize(
    ("count", "tiles", "rows"),
    [(3, 2, 7), (3, 1, 2), slow(2, 1, 4), slow(2, 3, 7), slow(3, 1, 5), slow(3, 1, 3), slow(3, 2, 1)],
)
def test_ranks(model, bundle, ranks, part, count, tiles, rows):
    x = sample(part, frames=13, rows=rows)
    for result in ranks.run(count, run_on_rank, bundle, part, x, tiles=tiles):
        assert error(result, model.run(part, x)) < 1e-4


@pytest.mark.parametrize(("part", "lengths"), [("encoder", [2, 0, 1, 11, 3]), ("decoder", [2, 0, 1, 2])])
def test_a_stream_in_uneven_chunks(model, bundle, ranks, part, lengths):
    x = sample(part, frames=17, batch=2)
    alone = run_on_rank(None, bundle, part, x, lengths, tiles=2)
    for result in [alone, *ranks.run(2, run_on_rank, bundle, part, x, lengths)]:
        assert error(result, model.run(part, x)) < 1e-4


@pytest.mark.exhaustive
@seeded(examples=25)
@given(data=st.data())
def test_random_divisions(model, bundle, ranks, data):
    def draw(low, high):
        return data.draw(st.integers(low, high))

    part = data.draw(st.sampled_from(PARTS))
    x = sample(part, data.draw(st.sampled_from([1, 5, 9, 33])), draw(1, 7), draw(1, 4), draw(1, 2), seed=draw(0, 99))
    cuts = sorted(data.draw(st.lists(st.integers(0, x.shape[2]), max_size=3)))
    lengths = [stop - start for start, stop in zip([0, *cuts], [*cuts, x.shape[2]], strict=True)] if cuts else None
    for result in ranks.run(draw(1, 3), run_on_rank, bundle, part, x, lengths, tiles=draw(1, 4)):
        assert error(result, model.run(part, x)) < 1e-4


def test_a_short_tail_is_padded_with_its_last_frame(model, bundle):
    x = sample("encoder", frames=7)
    padded = torch.cat([x, x[:, :, -1:], x[:, :, -1:]], dim=2)
    assert error(quick_vae(bundle).encode(x).moments, model.encode(padded)) < 1e-4


def test_images_have_four_axes(model, bundle):
    latents = noise(2, 4, 3, 2)
    assert error(quick_vae(bundle).decode(latents), model.decode(latents[:, :, None])[:, :, 0]) < 1e-4


def test_the_posterior_samples_with_its_generator(bundle):
    posterior = quick_vae(bundle).encode(sample("encoder"))
    expected = posterior.mode() + (posterior.logvar / 2).exp() * noise(*posterior.mean.shape, seed=7)
    assert torch.allclose(posterior.sample(torch.Generator().manual_seed(7)), expected)


@pytest.mark.parametrize("part", [slow("encoder"), "decoder"])
@pytest.mark.parametrize(
    ("options", "tiles"), [({"whole": True}, 1), ({"axis": "width"}, 3), ({"rewrites": ()}, 2)], ids=str
)
def test_other_exports(model, exported, part, options, tiles):
    x = sample(part, frames=13, rows=3, columns=4)
    vae = quick_vae(exported(**options, parts=(part,)), tiles=tiles)
    assert error(run_part(vae, part, x), model.run(part, x)) < 1e-4


def test_results_on_rank_0_or_left_in_bands(model, bundle, ranks):
    x = sample("decoder")
    first, *others = ranks.run(3, run_on_rank, bundle, "decoder", x, gather="rank0")
    assert error(first, model.decode(x)) < 1e-4
    assert others == [None, None]
    bands = ranks.run(3, run_on_rank, bundle, "decoder", x, gather="none")
    assert [band.shape[3] for band in bands] == [8, 16, 16]
    assert error(torch.cat(bands, dim=3), model.decode(x)) < 1e-4


def test_attention_in_slices(model, bundle, monkeypatch):
    monkeypatch.setattr("halovae.runtime.planning.planner._SLICE_ELEMENTS", 2 * 9 * 99)  # the scores of two rows
    x = sample("decoder", frames=5, rows=11, columns=9)
    vae = quick_vae(bundle, tiles=2)
    assert error(vae.decode(x), model.decode(x)) < 1e-4
    assert vae._executor.last_plan.arrangement.slice_lines == 2
