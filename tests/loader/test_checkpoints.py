import json
import pickle

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from orbax.checkpoint import args, v1

import jaxbatch as jb
from tests.helpers import DATA, numbered, plain, run_python
from tests.loader.test_saved_states import ARRAYS

MODEL = {"w": np.ones(2)}


def make(batch_size=4, **options):
    return jb.Loader(numbered(range(1, 21)), batch_size, buckets=1, **options)


def tree(loader):
    return {"model": MODEL, "loader": loader.state_dict()}


def shapes(loader):
    return jax.tree.map(ocp.utils.to_shape_dtype_struct, tree(loader))


# What the manager is given to save, and then to restore.
WAYS = {
    "standard": (args.StandardSave, lambda fresh: args.StandardRestore(tree(fresh))),
    "shapes": (args.StandardSave, lambda fresh: args.StandardRestore(shapes(fresh))),
    "no template": (args.StandardSave, lambda fresh: None),
    "pytree": (args.PyTreeSave, lambda fresh: args.PyTreeRestore(tree(fresh))),
    "partial": (
        args.PyTreeSave,
        lambda fresh: args.PyTreeRestore({"loader": fresh.state_dict()}, partial_restore=True),
    ),
    "json": (
        lambda saved: args.Composite(
            model=args.StandardSave(saved["model"]), loader=args.JsonSave(saved["loader"])
        ),
        lambda fresh: args.Composite(model=args.StandardRestore(MODEL), loader=args.JsonRestore()),
    ),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_checkpoint_manager_saves_the_state(tmp_path, way):
    # After a change of batch size, the state has keys that a new loader's lacks.
    (save, restore), first, loader = WAYS[way], make(2), make()
    next(iter(first))
    loader.load_state_dict(first.state_dict(), rebatch=True)
    batches = iter(loader)
    next(batches)
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(loader.step, args=save(tree(loader)))
        rest = [plain(batch) for batch in batches]  # goes on while Orbax writes

    resumed, other = make(), make(seed=1)
    with ocp.CheckpointManager(tmp_path) as manager:
        resumed.load_state_dict(manager.restore(2, args=restore(resumed))["loader"])
        with pytest.raises(ValueError, match="seed was 0 and is now 1"):
            other.load_state_dict(manager.restore(2, args=restore(other))["loader"])
    assert len(rest) == 4
    assert [plain(batch) for batch in resumed] == rest


def test_the_v1_api_saves_the_state_in_a_tree(tmp_path):
    loader, resumed = make(), make()
    loader.step = 1000
    v1.save(tmp_path / "a", tree(loader))
    resumed.load_state_dict(v1.load(tmp_path / "a", tree(resumed))["loader"])
    assert resumed.step == 1000


def test_the_v1_api_saves_a_loader_beside_a_model(tmp_path):
    loader, resumed = make(), make()
    batches = iter(loader)
    next(batches)
    items = {"model": MODEL, "loader": loader}
    saving = v1.save_checkpointables_async(tmp_path / "a", items)
    rest = [plain(batch) for batch in batches]  # goes on while Orbax writes
    saving.result()

    loaded = v1.load_checkpointables(tmp_path / "a", items | {"loader": resumed})
    assert loaded["model"]["w"].tolist() == [1, 1]
    assert [plain(batch) for batch in resumed] == rest
    with pytest.raises(ValueError, match="seed was 0 and is now 1"):
        v1.load_checkpointables(tmp_path / "a", {"loader": make(seed=1)})


def test_a_checkpoint_with_a_state_of_version_1_loads(tmp_path):
    loader, file = jb.Loader(ARRAYS, 4), tmp_path / "a/loader/state.json"
    v1.save_checkpointables(tmp_path / "a", {"loader": loader})
    file.unlink()
    with pytest.raises(jb.DataError, match="holds no loader's state"):
        v1.load_checkpointables(tmp_path / "a", {"loader": loader})
    file.write_text(json.dumps(json.loads((DATA / "state_v1.json").read_text())["arrays"]["state"]))
    v1.load_checkpointables(tmp_path / "a", {"loader": loader})
    assert loader.step == 12


def test_the_state_is_still_a_dict_to_other_savers(tmp_path):
    state = make().state_dict()
    jb.save_pickle(state, tmp_path / "state.pkl")
    assert json.loads(json.dumps(state)) == jb.load_pickle(tmp_path / "state.pkl") == state
    assert b"jaxbatch" not in pickle.dumps(state)


def test_an_array_that_is_no_state_is_refused():
    with pytest.raises(ValueError, match="not a loader's state"):
        make().load_state_dict({"json": np.arange(5)})


@pytest.mark.slow
def test_a_loader_does_not_import_orbax():
    code = "import sys, jaxbatch as jb; jb.Loader({'x': [1]}, 1).state_dict(); print(*sys.modules)"
    assert "orbax" not in run_python(code)
