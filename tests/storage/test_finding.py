"""Every source finds its files by one rule. Saved states depend on these orders."""

import numpy as np
import pytest

import jaxbatch as jb
from tests.helpers import write_files
from tests.storage.one_row_files import KINDS, save_all, values

each_kind = pytest.mark.parametrize("kind", KINDS)


@each_kind
def test_the_order_of_files(tmp_path, kind):
    source, paths = save_all(kind, tmp_path, ["s-2", "s-10"])
    expected = [1, 0] if kind in ("Tars", "TokenShards") else [0, 1]
    for given in tmp_path, tmp_path / "s-*", [tmp_path]:
        assert values(kind, source(given)) == expected
    if kind != "Windows":
        assert values(kind, source(set(paths))) == expected
    assert values(kind, source(paths)) == [0, 1]
    assert values(kind, source(paths[::-1])) == [1, 0]


@pytest.mark.parametrize(
    ("names", "by_number"), [(["-1", "10", "2"], ["-1", "2", "10"]), (["c10", "c2"], ["c10", "c2"])]
)
def test_the_order_of_classes(tmp_path, names, by_number):
    write_files(tmp_path, {f"{name}/a.x": b"x" for name in names})
    assert jb.Files(tmp_path).classes == tuple(by_number)
    assert jb.FileBlocks(tmp_path, label="folder").classes == tuple(names)


@each_kind
def test_subfolders(web, kind):
    source, _ = save_all(kind, web.folder / "data", ["a", "more/b"])
    expected = [0] if kind in ("Arrays", "TokenShards") else [0, 1]
    for folder in web.folder / "data", f"{web.url}/data":
        assert values(kind, source(folder)) == expected
        assert values(kind, source(f"{folder}/**/*.*")) == [0, 1]


@pytest.mark.parametrize("kind", ["Arrays", "TokenShards"])
def test_a_pattern_does_not_lead_into_subfolders_that_a_folder_would_leave_out(tmp_path, kind):
    source, _ = save_all(kind, tmp_path, ["data/a", "data/test/b"])
    assert values(kind, source(tmp_path / "data" / "*")) == [0]
    with pytest.raises(jb.DataError, match="files directly in it"):
        source(tmp_path)


@each_kind
def test_a_broken_link_or_a_repeat_is_an_error(tmp_path, kind):
    source, (path,) = save_all(kind, tmp_path, ["a"])
    with pytest.raises(ValueError, match=r"each (file )?once"):
        source([path, tmp_path])
    path.with_stem("b").symlink_to("nowhere")
    for given in tmp_path, tmp_path / "*":
        with pytest.raises(jb.DataError, match=r"b\.\w+' (is a broken link|does not exist)"):
            source(given)


def test_a_link_keeps_its_name(tmp_path):
    np.save(tmp_path / "blob.npy", [1])
    (tmp_path / "sub").mkdir()
    (tmp_path / "images.npy").symlink_to("blob.npy")
    assert jb.Arrays(tmp_path / "sub" / ".." / "images.npy")[0].keys() == {"images"}
