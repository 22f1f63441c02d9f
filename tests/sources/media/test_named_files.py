import numpy as np
import pytest
from PIL import Image

import jaxbatch as jb
from tests.helpers import read_all, write_files
from tests.pictures import encoded

NAMES = ["pug/007.png", "lab/012.png", "pug/{id} $HOME *.png", "lab/deep/é.png"]


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    files = {f"train/{name}": encoded(Image.new("L", (1, 1), at)) for at, name in enumerate(NAMES)}
    monkeypatch.chdir(write_files(tmp_path, files | {"secret.png": files["train/pug/007.png"]}))


def shades(source, path):
    return read_all(jb.Images(source, 1, channels=1, path=path))["image"].ravel().tolist()


def test_values_go_in_as_the_table_spells_them(tmp_path):
    (tmp_path / "a.csv").write_text("id,breed\n012,lab\n007,pug\n{id} $HOME *,pug\ndeep/é,lab\n")
    assert shades(jb.Table("a.csv"), "train/{breed}/{id}.png") == [1, 0, 2, 3]
    assert shades(jb.Table("a.csv", label="breed"), "train/{label}/{id}.png") == [1, 0, 2, 3]
    table = jb.Table("a.csv", categories=["breed"])
    assert shades(table, tmp_path / "train" / "{breed}/{id}.png") == [1, 0, 2, 3]
    rows = jb.Records([{"a.b": b"lab", "image/id": 12}])
    assert shades(rows, "train/{a.b}/{image/id:03d}.png") == [1]


def test_the_columns_stay_unless_one_is_called_image():
    source = jb.Images({"image": NAMES, "n": np.arange(4)}, 1, path="train/{image}")
    assert source[3]["image"].tolist() == [[[3] * 3]]
    assert set(jb.Images({"id": NAMES}, 1, path="train/{id}")[0]) == {"image", "id"}


def test_the_folder_is_fixed_when_the_source_is_made_and_is_not_in_its_fingerprint(monkeypatch):
    table = jb.Table({"id": NAMES})
    source = jb.Images(table, 1, path="train/{id}")
    monkeypatch.chdir("train")
    assert source[3]["image"].max() == 3
    assert source.fingerprint() == jb.Images(table, 1, path="{id}").fingerprint()
    assert source.fingerprint() != jb.Images(table, 1, path="{id}.png").fingerprint()


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ("../secret", ""),
        (".", "./secret"),
        ("pug/../../secret", ""),
        ("..\\secret", ""),
        ("/x", ""),
    ],
)
def test_a_value_cannot_lead_out_of_the_folder(a, b):
    with pytest.raises(jb.DataError, match=r"Row 0 names .* leads out of .*train"):
        shades({"a": [a], "b": [b]}, "train/{a}{b}.png")


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("pug/8.png", r"Row 0 names '.*train/pug/8\.png', which is not a file"),
        ("pug", "not a file"),
        ("a\0b", "not a file"),
        ("x" * 5000, "not a file"),
        (None, "None in 'id', which cannot go into its path: it is empty"),
    ],
)
def test_a_row_with_no_file_is_bad(value, message):
    with pytest.raises(jb.DataError, match=message):
        shades(jb.Records([{"id": value}, {"id": NAMES[0]}]), "train/{id}")


def test_a_float_needs_a_format():
    assert shades({"id": [7.0]}, "train/pug/{id:03.0f}.png") == [0]
    with pytest.raises(jb.DataError, match="a float has many spellings"):
        shades({"id": [1.10]}, "train/{id}.png")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"path": "train/{id.__class__}"}, "names 'id.__class__', but the source has only 'id'"),
        ({"path": "train/a.png"}, "must name a column"),
        ({"path": "train/{id"}, "stray brace"),
        ({"path": "test/{id}"}, "'test', which is not a folder"),
        ({"path": "s3://bucket/{id}"}, "must be local"),
        ({"path": "{id}", "field": "id"}, "not both"),
        ({"path": "{id}", "source": "a.csv"}, r"jb.Table\(file\)"),
    ],
)
def test_a_bad_path_is_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jb.Images(**{"source": {"id": NAMES}, "size": 1} | options)
