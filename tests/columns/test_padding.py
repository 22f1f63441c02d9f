import numpy as np
import pyarrow as pa
import pytest

import jaxbatch as jb


@pytest.mark.parametrize(("rows", "width"), [(1500, 512), (3, 300_000)])
def test_batches_of_several_megabytes_hold_every_row(rows, width):
    rng = np.random.default_rng(0)
    lists = [rng.integers(1, 2**31, n, np.int32) for n in rng.integers(width + 1, size=rows)]
    batch = jb.Loader(jb.Table(pa.table({"x": lists})), rows, buckets=[width])[0]
    expected = [np.pad(lists[row], (0, width - len(lists[row]))) for row in batch.index.tolist()]
    np.testing.assert_array_equal(batch["x"], expected)
