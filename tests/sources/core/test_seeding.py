import pickle

import numpy as np
import pytest

import jaxbatch as jb
from jaxbatch.sources.core.protocol import Request
from jaxbatch.sources.core.seeding import generators


@pytest.mark.parametrize("stage", [0, 1, 7])
def test_generators_made_together_draw_as_numpys_own(stage):
    keys = np.random.default_rng(0).integers(2**32, size=(200, 2), dtype=np.uint32)
    keys[:4] = [[0, 0], [0, 1], [1, 0], [2**32 - 1] * 2]
    made = generators(Request(np.arange(200), keys), stage)
    for key, rng in zip(keys.tolist(), made, strict=True):
        assert rng.random(9).tolist() == np.random.default_rng([*key, stage]).random(9).tolist()


@pytest.mark.parametrize(
    "use",
    [
        lambda rng: rng.spawn(2)[1],
        lambda rng: [rng.spawn(1), rng.spawn(1)][1][0],
        lambda rng: [rng.spawn(1), pickle.loads(pickle.dumps(rng)).spawn(1)][1][0],
        lambda rng: np.random.Generator(np.random.MT19937(rng.bit_generator.seed_seq)),
        lambda rng: np.random.default_rng(rng.bit_generator.seed_seq.generate_state(4)),
        lambda rng: np.random.default_rng(rng.bit_generator.seed_seq.entropy),
    ],
)
def test_a_mapped_rows_generator_seeds_others_as_numpys_own(use):
    source = jb.map_rows({"x": [5, 6, 7]}, lambda row, rng: {"drawn": use(rng).random(3)})
    request = Request.of(np.array([2, 0, 1]))
    expected = [use(request.generator(at, 0)).random(3) for at in range(3)]
    np.testing.assert_array_equal(source.read(request.rows)["drawn"], expected)
