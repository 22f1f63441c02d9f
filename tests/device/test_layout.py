"""Microbatches on one device. `tests/hosts/layouts.py` has them on several, and split time."""

import jax
import numpy as np
import pytest

import jaxbatch as jb
from tests.devices import sharding_for
from tests.helpers import Counting, numbered, plain

LENGTHS = np.random.default_rng(0).integers(1, 12, 29)
LOADERS = {
    "fixed": lambda **o: jb.Loader(Counting(29), 12, **o),
    "packed": lambda **o: jb.Loader(numbered(LENGTHS), 12, pack=8, too_long="split", **o),
    "budget": lambda **o: jb.Loader(
        numbered(LENGTHS), jb.Budget(72, multiple_of=6), buckets=2, **o
    ),
}


def members(batch):
    found = {**batch, "index": batch.index, "keys": jax.random.key_data(batch.rngs)}
    return found | {"valid": batch.valid} | ({"mask": batch.mask} if batch.padding else {})


@pytest.mark.parametrize("name", LOADERS)
def test_a_scan_meets_each_part_of_the_batch_in_turn(name):
    options = {"sharding": sharding_for(2)} if name == "packed" else {}
    loader = LOADERS[name](microbatches=3, **options)
    scanned = jax.jit(lambda batch: jax.lax.map(lambda micro: (members(micro), micro.step), batch))
    shapes = [jax.tree.map(np.shape, spec.fields) for spec in loader.specs]
    for step, (batch, whole) in enumerate(zip(loader, LOADERS[name](), strict=True)):
        expected = {n: np.stack(np.split(np.asarray(x), 3)) for n, x in members(whole).items()}
        found, steps = scanned(batch)
        for own in found, members(batch):
            jax.tree.map(lambda *pair: np.testing.assert_array_equal(*pair), own, expected)
        assert steps.tolist() == batch.step.tolist() == [step] * 3
        assert loader.rows(step).tolist() == expected["index"].tolist()
        assert jax.tree.map(np.shape, batch.fields) in shapes


def test_a_transform_gets_one_microbatch_also_when_resident():
    def transform(batch):
        return batch.replace(x=batch["x"][::-1], share=batch.valid / batch.valid.sum())

    data = {"x": np.arange(12)}
    loader = jb.Loader(data, 6, order="sequential", microbatches=2, transform=transform)
    assert loader[1]["x"].tolist() == [[8, 7, 6], [11, 10, 9]]
    assert plain(loader.resident()[1]) == plain(loader[1])
    assert jb.Loader(data, 6, microbatches=1).resident()[0]["x"].shape == (1, 6)


def test_each_part_of_a_microbatch_keeps_to_its_lane():
    order = jb.BlockShuffle(4, 2, lanes=2)
    whole, loader = (jb.Loader(Counting(48), 12, order=order, microbatches=k) for k in (None, 3))
    for step, batch in enumerate(loader):
        assert batch.index.tolist() == loader.rows(step).tolist()
        lanes = [part.ravel().tolist() for part in np.split(loader.rows(step), 2, axis=1)]
        assert lanes == whole.rows(step).reshape(2, -1).tolist()


def test_a_state_resumes_under_another_count():
    mixture = jb.mix([Counting(29)])
    first, loader = jb.Loader(mixture, 4, microbatches=2), jb.Loader(mixture, 6, microbatches=3)
    first.step = 2
    loader.load_state_dict(first.state_dict(), rebatch=True)
    assert next(loader.stream()).index.ravel().tolist()[:4] == first.rows(2).ravel().tolist()
    for ask in loader.rows, loader.__getitem__:
        with pytest.raises(ValueError, match=r"4.* which .*3 microbatches do not divide"):
            ask(1)


@pytest.mark.parametrize(
    ("batch_size", "options", "message"),
    [
        (8, {"microbatches": 3}, "3 microbatches do not divide.* use 6 or 9"),
        (8, {"microbatches": 0}, "microbatches must be"),
        (jb.Budget(96), {"microbatches": 3}, "Use multiple_of=3"),
        (4, {"microbatches": 4, "order": jb.BlockShuffle(lanes=2)}, "a multiple of 8"),
    ],
)
def test_sizes_that_do_not_fit_are_refused(batch_size, options, message):
    with pytest.raises(ValueError, match=message):
        jb.Loader(numbered(LENGTHS), batch_size, **options)


def test_statistics_take_microbatches_and_predict_does_not():
    x = np.random.default_rng(0).random((10, 3))
    loader = jb.Loader({"x": x}, 4, microbatches=2)
    np.testing.assert_allclose(jb.mean_std(loader), [x.mean(0), x.std(0)], rtol=1e-5)
    loader = jb.Loader({"x": x[..., None].repeat(3, 2)}, 4, microbatches=2)
    np.testing.assert_allclose(jb.mean_std(loader, channel_axis=1)[0], x.mean(0), rtol=1e-5)
    with pytest.raises(ValueError, match="takes no microbatches"):
        jb.predict(lambda batch: batch["x"], loader)
