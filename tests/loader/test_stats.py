import pytest

import jaxbatch as jb
from tests.helpers import Counting, numbered


@pytest.mark.parametrize(
    ("source", "options", "cells", "used"),
    [
        (Counting(10), {}, 12, 10),
        (numbered([1, 2, 2, 2, 5]), {"buckets": [2, 5]}, 28, 12),
        (numbered([1, 2, 2, 2, 5]), {"pack": 6}, 24, 12),
    ],
)
def test_padding_is_counted_over_what_loops_hand_out(source, options, cells, used):
    loader = jb.Loader(source, 4, **options)
    loader[0], loader.specs, jb.mean_std(loader, "x", channel_axis=None)
    assert (loader.stats.batches, loader.stats.padding) == (0, 0)
    list(loader)
    first = loader.stats
    list(loader)
    for stats in (first, loader.stats - first):
        assert (stats.batches, stats.cells, stats.used) == (len(loader), cells, used)
        assert min(stats.waiting, stats.reading, stats.transferring) > 0
        assert f"{1 - used / cells:.1%} padding" in str(stats)


def test_each_kind_of_time_goes_to_its_own_total(monkeypatch):
    """The clock moves only when the test moves it."""
    now = [0.0]

    def spend(seconds, result=None):
        now[0] += seconds
        return result

    class Slow(Counting):
        def read(self, rows):
            return spend(1, {"x": rows})

    loader = jb.Loader(Slow(12), 4, prefetch=0, transform=lambda batch: spend(10, batch))
    monkeypatch.setattr("time.perf_counter", lambda: now[0])
    for _ in loader:
        spend(100)
    assert (loader.stats.waiting, loader.stats.reading, loader.stats.transferring) == (3, 3, 10)
