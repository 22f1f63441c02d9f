import numpy as np
import pytest

from jaxbatch.plan.mixture.stages import Interleave, InterleaveInLanes

RATES = [[1], [3, 1], [0, 5, 0, 2], [100, *[1] * 100], [2**70, 2**68 + 1, 7]]


@pytest.mark.parametrize("rates", RATES)
@pytest.mark.parametrize("start", [0, 10**25 + 3])
@pytest.mark.parametrize("lanes", [1, 4])
def test_turns_agree_with_the_counts_and_keep_to_the_shares(rates, start, lanes):
    interleave = Interleave(rates) if lanes == 1 else InterleaveInLanes(rates, lanes)
    offsets, found = np.random.default_rng(0).permutation(300)[:200], {}
    most = 2 if lanes == 1 else lanes * (2 + len(rates))
    for source, places, first, more in interleave.turns(start, offsets):
        found |= {
            offsets[at].item(): (source, first + int(n)) for at, n in zip(places, more, strict=True)
        }
    assert len(found) == 200
    for offset, (source, turn) in found.items():
        before, after = interleave.before(start + offset), interleave.before(start + offset + 1)
        assert (before[source], after[source]) == (turn, turn + 1)
        assert sum(before) == start + offset
        for count, rate in zip(before, rates, strict=True):
            assert abs(count * sum(rates) - rate * (start + offset)) <= most * sum(rates)
    assert interleave.before(3 * sum(rates)) == [3 * rate for rate in rates]
