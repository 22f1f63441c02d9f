import numpy as np
import pytest
from orbax.checkpoint import v1 as ocp

import jaxbatch as jb
from tests.helpers import plain


def test_orbax_saves_a_loader_beside_a_model(tmp_path):
    loader, resumed = (jb.Loader({"x": np.arange(20)}, 4) for _ in range(2))
    batches = iter(loader)
    next(batches)
    items = {"model": {"w": np.ones(2)}, "loader": loader}
    saving = ocp.save_checkpointables_async(tmp_path / "a", items)
    rest = [plain(batch) for batch in batches]  # goes on while Orbax writes
    saving.result()

    loaded = ocp.load_checkpointables(tmp_path / "a", items | {"loader": resumed})
    assert loaded["model"]["w"].tolist() == [1, 1]
    assert [plain(batch) for batch in resumed] == rest
    with pytest.raises(ValueError, match="seed was 0 and is now 1"):
        ocp.load_checkpointables(tmp_path / "a", {"loader": jb.Loader(loader.source, 4, seed=1)})
