"""Shares and order where the weights change often, and the steps that a stretch is given."""

import numpy as np
import pytest

import jaxbatch as jb
from jaxbatch.loader.loader import pipeline_of
from tests.helpers import Counting, Sized

RNG = np.random.default_rng(0)
SHORT, LONG = Sized(RNG.integers(1, 12, 3000)), Sized(RNG.integers(50, 300, 3000))
ANY = Sized(RNG.lognormal(3.5, 0.8, 3000).clip(1, 2000))


def changing(weights, every, stages):
    """Weights that differ a little from stage to stage."""
    return {n * every: [weights[0] * (1 + n % 7 / 1000), *weights[1:]] for n in range(stages)}


def test_a_small_share_is_met_though_each_stage_is_too_short_for_one_row():
    mixture = jb.mix([Counting(500)] * 3, changing([663, 332, 5], 10, 300))
    assert jb.Loader(mixture, 8).drawn(3000)[2] == pytest.approx(120, abs=25)


@pytest.mark.slow
@pytest.mark.parametrize("size", [32, jb.Budget(4096)])
@pytest.mark.parametrize("every", [1, 20])
def test_the_shares_are_met_though_no_stretch_is_finished(every, size):
    mixture = jb.mix([SHORT, LONG, ANY], changing([10, 10, 1], every, 700 // every))
    drawn = np.array(jb.Loader(mixture, size).drawn(700))
    assert drawn == pytest.approx(drawn.sum() * np.array([10, 10, 1]) / 21, abs=700)


def test_no_draw_waits_for_more_than_three_stretches():
    rarely_long = Sized(np.where(np.arange(30_000) % 3000, 8, 64))
    loader = jb.Loader(jb.mix([rarely_long], changing([1], 30, 200)), 32)
    cursors = [cursor for stage in pipeline_of(loader).timeline.stages for cursor in stage.cursors]
    ages = [cursor.next - cursor.pending[0] for cursor in cursors if cursor.pending]
    assert 4096 < max(ages) < 3 * 4096


@pytest.mark.parametrize("seed", range(8))
def test_every_draw_has_a_step_with_many_sources_and_batches_of_one_row(seed):
    rng = np.random.default_rng(seed)
    parts = [Sized([1, *rng.choice([2, 33, 64, 64, 64], rng.integers(1, 9))]) for _ in range(13)]
    loader = jb.Loader(jb.mix(parts, rng.random(13) + 0.3), jb.Budget(64, multiple_of=1), buckets=2)
    stop = 20 * len(loader)
    assert sum((loader.rows(step) >= 0).sum() for step in range(stop)) == sum(loader.drawn(stop))


def test_only_an_epochs_last_batch_has_filler():
    loader = jb.Loader(jb.mix([ANY, SHORT]), 64)
    counts = [(loader.rows(step) >= 0).sum() for step in range(len(loader))]
    assert counts == [64] * 93 + [48]
