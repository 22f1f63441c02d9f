import numpy as np
import pytest

import jaxbatch as jb
from tests.helpers import read_all

NUMBERS = [0, 2, 10, 99]  # As text they have the same first and last.
SOURCES = {
    "table": ("csv", "x", jb.Table),
    "windows": ("csv", "x", lambda paths: jb.Windows(paths, 2)),
    "arrays": ("npy", "part", jb.Arrays),
    "tokens": ("npy", "tokens", lambda paths: jb.TokenFile(paths, 1)),
}


def write(folder, names, suffix):
    folder.mkdir(exist_ok=True)
    paths = [folder / f"{name}.{suffix}" for name in names]
    for number, path in enumerate(paths):
        if suffix == "csv":
            path.write_text(f"x\n{number}\n{number}\n")
        else:
            np.save(path, [number, number])
    return paths


@pytest.mark.parametrize("kind", SOURCES)
def test_numbers_in_names_count_by_value(tmp_path, kind):
    suffix, field, make = SOURCES[kind]

    def order(source):
        return read_all(source)[field].reshape(-1)[::2].tolist()

    paths = write(tmp_path / "a", [f"part-{n}" for n in NUMBERS], suffix)
    as_text = make(sorted(paths))
    assert order(as_text) == [0, 2, 1, 3]
    for given in tmp_path / "a", f"{tmp_path}/a/part-*":
        assert order(make(given)) == [0, 1, 2, 3]
        assert make(given).fingerprint() != as_text.fingerprint()
    padded = write(tmp_path / "b", [f"part-{n:02}" for n in NUMBERS], suffix)
    assert make(tmp_path / "b").fingerprint() == make(padded).fingerprint()


def test_a_set_is_sorted_and_a_uuid_is_no_number(tmp_path):
    names = ["10" + "a" * 30 + "-0", "9" + "a" * 31 + "-2", "9" + "a" * 31 + "-10"]
    table = jb.Table(set(write(tmp_path, names, "csv")))
    assert read_all(table)["x"].tolist() == [0, 0, 1, 1, 2, 2]
