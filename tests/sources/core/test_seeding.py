import numpy as np
import pytest

from jaxbatch.sources.core.protocol import Request
from jaxbatch.sources.core.seeding import generators


@pytest.mark.parametrize("stage", [0, 1, 7])
def test_generators_made_together_draw_as_numpys_own(stage):
    keys = np.random.default_rng(0).integers(2**32, size=(200, 2), dtype=np.uint32)
    keys[:4] = [[0, 0], [0, 1], [1, 0], [2**32 - 1] * 2]
    made = generators(Request(np.arange(200), keys), stage)
    for key, rng in zip(keys.tolist(), made, strict=True):
        assert rng.random(9).tolist() == np.random.default_rng([*key, stage]).random(9).tolist()
