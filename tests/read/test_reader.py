import warnings

import numpy as np
import pytest

import jaxbatch as jb
from tests.helpers import Counting, plain, prefetch_threads, rows_of


@pytest.mark.parametrize("prefetch", [0, 1, 4])
@pytest.mark.parametrize("row", [0, 5, 77, 398])
def test_an_error_comes_at_its_own_step(prefetch, row):
    loader = jb.Loader(Counting(399, bad=[row]), 4, order="sequential", prefetch=prefetch)
    batches = []
    with pytest.raises(OSError, match=f"(?s)sector {row} is gone.*row {row}, at step {row // 4}"):
        batches.extend(loader)
    assert rows_of(batches) == list(range(row // 4 * 4))
    assert loader.state_dict()["step"] == row // 4
    assert not prefetch_threads()


def test_stop_iteration_from_a_source_does_not_end_the_epoch():
    class Exhausted(Counting):
        def read(self, rows):
            return {"x": next(iter([])) if 7 in rows else rows}

    with pytest.raises(RuntimeError, match="StopIteration"):
        list(jb.Loader(Exhausted(40), 4))


@pytest.mark.parametrize("prefetch", [0, 2])
def test_masking_leaves_all_other_rows_as_they_were(prefetch):
    bad = {0, 17, 18, 60, 98}
    clean = jb.Loader(Counting(99), 8)
    loader = jb.Loader(Counting(99, bad), 8, on_error="mask", prefetch=prefetch)
    with pytest.warns(UserWarning, match=r"Masked row \d+.*OSError: sector \d+ is gone"):
        batches = list(loader)
    steps = {}
    for step, (batch, whole) in enumerate(zip(batches, clean, strict=True)):
        lost = np.isin(whole.index, list(bad))
        np.testing.assert_array_equal(batch.index, np.where(lost, -1, whole.index))
        np.testing.assert_array_equal(batch["x"], np.where(lost, 0, whole["x"]))
        assert (batch.rngs == whole.rngs)[~lost].all()
        assert plain(batch) == plain(loader[step])
        steps |= dict.fromkeys(np.asarray(whole.index)[lost].tolist(), step)
    with warnings.catch_warnings(action="error"):
        assert len(rows_of(loader)) == 94
    assert sorted(loader.errors) == [
        (row, steps[row], f"OSError: sector {row} is gone") for row in sorted(bad)
    ]


def test_errors_are_listed_when_their_batch_is_handed_out():
    loader = jb.Loader(Counting(10, bad=[8, 9]), 4, order="sequential", on_error="mask")
    batches = iter(loader)
    next(batches), next(batches)
    assert loader.errors == []
    with pytest.warns(UserWarning, match="row 8 and 1 more at step 2") as caught:
        assert not next(batches).valid.any()
    assert caught[0].filename == __file__


def test_a_source_with_no_readable_row_fails_at_once():
    with pytest.raises(OSError, match=r"(?s)sector 0.*None of the 10 rows"):
        jb.Loader(Counting(10, bad=range(10)), 4, on_error="mask")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"time": np.arange(100) + 2**40}, "'time' holds 1099511627776, which would wrap"),
        (jb.Records([np.zeros(size) for size in range(100)]), "no usual shape"),
    ],
)
def test_a_fault_in_every_row_is_not_masked(source, message):
    with pytest.raises(jb.DataError, match=message):
        jb.Loader(source, 4, on_error="mask")


def test_a_changed_array_file_is_not_masked(tmp_path):
    np.save(tmp_path / "x.npy", np.arange(9))
    loader = jb.Loader(jb.Arrays(tmp_path / "x.npy", cache_bytes=0), 4, on_error="mask")
    np.save(tmp_path / "x.npy", np.arange(8))
    with pytest.raises(jb.DataError, match="was changed"):
        list(loader)


class Store(Counting):
    """Fails on every row once it is down."""

    down = None

    def read(self, rows):
        if self.down is not None:
            raise self.down()
        return super().read(rows)


def wrapped_timeout():
    try:
        raise TimeoutError("timed out")
    except TimeoutError as cause:
        error = KeyError("no such object")
        error.__cause__ = cause
        return error


@pytest.mark.parametrize("down", [ConnectionError, wrapped_timeout, FileNotFoundError, KeyError])
@pytest.mark.parametrize("wrap", [lambda s: s, lambda s: jb.mix([Counting(900), s])])
def test_an_outage_is_never_masked(down, wrap):
    store = Store(100)
    loader = jb.Loader(wrap(store), 8, on_error="mask", prefetch=0)
    batches = [loader[0]]
    store.down = down
    with pytest.raises((ConnectionError, KeyError, jb.DataError), match="never masked"):
        batches.extend(loader)
    assert all(batch.valid.all() for batch in batches)
    assert loader.errors == []
    store.down = None
    batches.extend(loader.stream(stop=len(loader)))
    assert sorted(rows_of(batches[1:])) == list(range(len(loader.source)))


def test_a_row_that_fails_only_for_a_moment_is_not_masked():
    failures = [OSError("busy")] * 3  # as the read is halved from 4 rows to 1

    class Busy(Counting):
        def read(self, rows):
            if 5 in rows and failures:
                raise failures.pop()
            return super().read(rows)

    loader = jb.Loader(Busy(100), 4, order="sequential", on_error="mask")
    assert (loader[1]["x"].tolist(), failures) == ([4, 5, 6, 7], [])


def test_an_error_that_is_being_handled_makes_no_outage_of_a_bad_row():
    class WithFallback(Counting):
        def read(self, rows):
            try:
                import no_such_decoder  # noqa: F401
            except ImportError:
                return super().read(rows)

    loader = jb.Loader(WithFallback(20, bad=[1]), 4, order="sequential", on_error="mask")
    try:
        raise TimeoutError
    except TimeoutError:
        with pytest.warns(UserWarning, match="Masked row 1"):
            assert loader[0].index.tolist() == [0, -1, 2, 3]


def test_many_bad_rows_are_all_listed_but_warn_ever_less_often():
    loader = jb.Loader(jb.Records([None, 1] * 100), 2, order="sequential", on_error="mask")
    with pytest.warns(UserWarning, match="Masked row") as caught:
        list(loader)
    assert len(loader.errors) == 100
    assert len(caught) == 8 + 3  # and at 16, 32 and 64
