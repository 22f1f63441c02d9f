import jax
import numpy as np
import pytest

import jaxbatch as jb
from jaxbatch.device.sharing import on_one_cpu

ROWS, BATCH = 50, 8
X = np.random.default_rng(0).integers(1, 100, (ROWS, 64, 64))


def copying(batch):
    return batch["x"] + 0, batch.index


def loader_of(source, field="x", batch_size=BATCH, **options):
    loader = jb.Loader(source, batch_size, **options)
    assert (field in loader.pipeline.collator.located) == on_one_cpu()
    return loader


def check(loader, rows):
    for x, index in loader:
        expected = [rows[i] if i >= 0 else np.zeros_like(rows[0]) for i in index.tolist()]
        np.testing.assert_array_equal(x, np.stack(expected), strict=True)


@pytest.mark.parametrize("dtype", [np.uint8, np.float16, np.int32])
@pytest.mark.parametrize("skipped", [0, 1, 15])
def test_rows_are_right_wherever_the_array_begins(dtype, skipped):
    x = np.full(skipped + X.size, 101, dtype)[skipped:].reshape(X.shape)
    x[:] = X
    check(loader_of({"x": x}, transform=copying), x)


def test_a_subset_gives_its_own_rows():
    x, rows = X.astype(np.uint8), np.arange(ROWS)[::-3]
    check(loader_of(jb.subset({"x": x}, rows), transform=copying), x[rows])


@pytest.mark.parametrize("view", [np.asfortranarray, lambda x: x[::2], lambda x: x[:, ::-1]])
def test_an_array_in_another_layout_gives_the_same_rows(view):
    x = view(X.astype(np.uint8))
    check(jb.Loader({"x": x}, BATCH, transform=copying), x)


@pytest.mark.parametrize("eager", [False, True])
def test_a_write_to_the_array_changes_later_batches_only(eager):
    x = X.astype(np.uint8)
    loader = loader_of({"x": x}, order="sequential", transform=copying)
    with jax.disable_jit(eager):
        before, _ = loader[0]
        x[:] = 0
        after, _ = loader[0]
    np.testing.assert_array_equal(before, X[:BATCH])
    assert not after.any()


def test_a_subclass_that_changes_the_values_is_asked_for_them():
    class Doubled(jb.Arrays):
        def fetch(self, request):
            return {"x": 2 * super().fetch(request)["x"]}

    x = X.astype(np.uint8)
    check(jb.Loader(Doubled({"x": x}), BATCH, transform=copying), 2 * x)


def test_a_resident_loader_holds_the_values():
    loader = loader_of({"x": X.astype(np.uint8)}, transform=copying)
    x, index = loader.resident()[1]
    np.testing.assert_array_equal(x, X[np.asarray(index)])


@pytest.fixture(scope="module")
def shard(tmp_path_factory):
    rng, path = np.random.default_rng(0), tmp_path_factory.mktemp("tokens") / "tokens.h5"
    rows = [rng.integers(1, 30_000, length) for length in [*rng.integers(1, 400, 99), 2]]
    with jb.ShardWriter(path) as writer:
        for ids in rows:
            writer.add(ids)
    return jb.TokenShards(path), rows


@pytest.mark.parametrize("too_long", ["raise", "truncate", "crop", "drop"])
def test_tokens_are_cut_and_padded_with_zeros(shard, too_long):
    source, rows = shard
    widths, seen = [400] if too_long == "raise" else [64, 256], 0
    for batch in loader_of(source, "input_ids", 64, buckets=widths, too_long=too_long):
        expected = np.zeros(batch.mask.shape, int)
        starts = batch["start"].tolist() if too_long == "crop" else [0] * 64
        for out, row, start in zip(expected, batch.index.tolist(), starts, strict=True):
            ids = rows[row][start:][: len(out)] if row >= 0 else []
            out[: len(ids)] = ids
        np.testing.assert_array_equal(batch["input_ids"], expected)
        seen += int(batch.valid.sum())
    assert seen == sum(too_long != "drop" or len(ids) <= 256 for ids in rows)


@pytest.mark.parametrize("on_error", ["raise", "mask"])
def test_tokens_that_are_too_long_are_refused(shard, on_error):
    with pytest.raises(ValueError, match="too_long"):
        jb.Loader(shard[0], 64, buckets=[256], on_error=on_error)
