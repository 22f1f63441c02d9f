import json

import numpy as np
import pytest

import jaxbatch as jb
from tests.helpers import Counting, plain

DATA = {"x": np.arange(10), "label": np.arange(10) // 7}


@pytest.mark.parametrize("order", ["shuffle", "sequential", jb.Balanced("label")])
def test_resumes_at_every_step(order):
    loader = jb.Loader(DATA, 3, seed=5, order=order)
    states, expected = [json.dumps(loader.state_dict())], []
    for _ in range(4):
        for batch in loader:
            expected.append(plain(batch))
            states.append(json.dumps(loader.state_dict()))
    for step, state in enumerate(states[:9]):
        resumed = jb.Loader(DATA, 3, seed=5, order=order, prefetch=step % 2)
        resumed.load_state_dict(json.loads(state))
        assert json.dumps(resumed.state_dict()) == state
        end = (step // 4 + 1) * 4
        assert resumed.epoch == step // 4
        assert [plain(batch) for batch in resumed] == expected[step:end]
        assert resumed.epoch == step // 4 + 1
        assert [plain(batch) for batch in resumed] == expected[end : end + 4]
        resumed.load_state_dict(json.loads(state))
        assert [plain(batch) for batch in resumed.stream(stop=16)] == expected[step:]
        assert resumed.step == 16


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "seed was 0 and is now 1"),
        ({"batch_size": 4}, "batch_size was 3 and is now 4"),
        ({"drop_last": True}, "drop_last was False"),
        ({"order": "shuffle"}, "order was 'balanced by label"),
        ({"order": jb.Balanced("label", [1, 2])}, "order was"),
        ({"source": {name: array[:9] for name, array in DATA.items()}}, "rows was 10 and is now 9"),
        ({"source": {**DATA, "x": DATA["x"][::-1]}}, "data was"),
    ],
)
def test_a_state_from_other_data_or_settings_is_refused(change, message):
    settings = {"source": DATA, "batch_size": 3, "order": jb.Balanced("label")}
    loader, other = jb.Loader(**settings), jb.Loader(**settings | change)
    list(loader)
    with pytest.raises(ValueError, match=message):
        other.load_state_dict(loader.state_dict())
    assert other.step == 0


def test_records_are_told_apart_but_may_augment_at_random():
    rng = np.random.default_rng(0)

    class Augmenting(list):
        def __getitem__(self, row):
            return {"image": rng.random(3), "label": super().__getitem__(row)}

    loader = jb.Loader(jb.Records(Augmenting(range(9))), 2)
    list(loader)
    same = jb.Loader(jb.Records(Augmenting(range(9))), 2)
    same.load_state_dict(loader.state_dict())
    assert same.step == 5
    with pytest.raises(ValueError, match=r"sample of the rows differs in 'label'\."):
        jb.Loader(jb.Records(Augmenting(range(1, 10))), 2).load_state_dict(loader.state_dict())


def test_a_rare_augmentation_never_gets_a_state_refused():
    rng = np.random.default_rng(0)

    class Flipping(Counting):
        def read(self, rows):
            return {"x": np.where(rng.random(len(rows)) < 0.01, -rows, rows)}

    loaders = [jb.Loader(Flipping(100), 2) for _ in range(60)]
    state = loaders[0].state_dict() | {"step": 7}
    for loader in loaders[1:]:
        loader.load_state_dict(state)
        state = loader.state_dict()
    assert state["step"] == 7


def test_a_row_that_is_unreadable_for_a_while_never_gets_a_state_refused():
    failing, healthy = jb.Loader(Counting(10, bad=[9]), 2), jb.Loader(Counting(10), 2)
    healthy.load_state_dict(failing.state_dict() | {"step": 3})
    failing.load_state_dict(healthy.state_dict())
    assert failing.step == 3


def test_a_sources_own_fingerprint_is_used():
    old, new = Counting(5), Counting(5)
    old.fingerprint, new.fingerprint = lambda: "v1", lambda: "v2"
    with pytest.raises(ValueError, match="data was"):
        jb.Loader(new, 2).load_state_dict(jb.Loader(old, 2).state_dict())


@pytest.mark.parametrize(
    ("damage", "error", "message"),
    [
        (json.dumps, TypeError, "must be a dict"),
        (lambda state: {"step": 3}, ValueError, "not a loader's state"),
        (lambda state: state | {"version": 4}, ValueError, "version 4.*Upgrade"),
        (lambda state: state | {"origin": [1]}, ValueError, "step must be an integer"),
        (lambda state: state | {"step": -1}, ValueError, "step must be from 0"),
    ],
)
def test_damaged_states(damage, error, message):
    loader = jb.Loader(DATA, 3)
    with pytest.raises(error, match=message):
        loader.load_state_dict(damage(loader.state_dict()))
