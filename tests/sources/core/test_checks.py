import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import jaxbatch as jb
from tests.helpers import Counting


class Careless:
    """Neither thread-safe nor done with what it returns."""

    def __init__(self):
        self.buffer = np.zeros(1000, np.int32)

    def __len__(self):
        return 200

    def read(self, rows):
        self.buffer[: len(rows)] = rows
        rows[:] = -7
        time.sleep(0.001)
        return {"x": self.buffer[: len(rows)]}


def test_a_careless_source_is_safe_across_loaders_parts_and_threads():
    source = Careless()
    assert isinstance(source, jb.Source)
    parts = jb.split(source, 0.5)
    with ThreadPoolExecutor(4) as pool:
        runs = list(pool.map(lambda s: list(jb.Loader(s, 5)), [source, source, *parts]))
    numbering = [np.asarray, np.asarray, *(part.source_rows for part in parts)]
    for batches, source_rows in zip(runs, numbering, strict=True):
        assert all(b["x"].tolist() == source_rows(b.index).tolist() for b in batches)


@pytest.mark.parametrize(
    ("read", "error", "message"),
    [
        (lambda rows: rows, TypeError, "Counting.read must return a dict"),
        (lambda rows: {}, TypeError, "one or more"),
        (lambda rows: {"x": np.zeros(3)}, ValueError, r"1 rows.*shape \(3,\)"),
        (lambda rows: {"x": rows[:1]}, ValueError, r"(?s)4 rows.*shape \(1,\).*step 0"),
    ],
)
def test_a_source_that_breaks_the_protocol(read, error, message):
    source = Counting(10)
    source.read = read
    with pytest.raises(error, match=message):
        jb.Loader(source, 4)[0]


@pytest.mark.parametrize(
    ("value", "remedy"),
    [("corpus/", "jb.Files"), (np.zeros(3), '"x": array'), ([1], "jb.Records"), (3, "read")],
)
def test_what_is_not_a_source_gets_a_remedy(value, remedy):
    with pytest.raises(TypeError, match=f"is not a source.*{remedy}"):
        jb.Loader(value, 2)


def test_the_limit_on_rows():
    batch = jb.Loader(Counting(2**31 - 1), 4, order="sequential")[2**29 - 1]
    assert batch.index.tolist() == [2**31 - 4, 2**31 - 3, 2**31 - 2, -1]
    with pytest.raises(ValueError, match="2,147,483,648 rows, and the limit is 2,147,483,647"):
        jb.Loader(Counting(2**31), 4)
