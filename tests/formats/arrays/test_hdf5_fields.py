"""HDF5's own types and filters, and the conventions of netCDF and MATLAB."""

import h5py
import numpy as np
import pytest

import jaxbatch as jb
from tests.array_files import save_hdf5
from tests.helpers import rows_of, run_python

either_cache = pytest.mark.parametrize("cache_bytes", [0, 2**20])


@pytest.fixture
def netcdf(tmp_path):
    """An open file with a dimension `t` of 6 and a dimension `k` of 2."""
    netcdf4 = pytest.importorskip("netCDF4")
    file = netcdf4.Dataset(tmp_path / "a.nc", "w")
    file.createDimension("t", None)
    file.createDimension("k", 2)
    yield file
    if file.isopen():
        file.close()


def add(file, name, dtype, stored, fill=None, **attrs):
    variable = file.createVariable(name, dtype, ("t", "k"), fill_value=fill, zlib=True)
    variable.setncatts(attrs)
    variable.set_auto_maskandscale(False)
    variable[:] = np.array(stored, dtype).reshape(-1, 2)
    variable.set_auto_maskandscale(True)
    return variable


@either_cache
def test_netcdf_values_are_those_that_netcdf4_reads(netcdf, tmp_path, cache_bytes):
    stored, single = [500, -9, 0, 7, -32767, 90], np.float32
    add(netcdf, "packed", "i2", stored, -9, scale_factor=0.01, add_offset=280.0)
    add(netcdf, "single", "i2", stored, scale_factor=single(0.5))
    add(netcdf, "shifted", "i4", stored, add_offset=1.5, missing_value=np.int32([0, 7]))
    add(netcdf, "ranged", "f4", stored, valid_range=single([0, 100]))
    add(netcdf, "bounded", "f8", stored, valid_min=0.0, valid_max=90.0)
    add(netcdf, "unsigned", "i2", stored, -9, _Unsigned="true", scale_factor=single(2))
    add(netcdf, "unwritten", "f4", [1, 2, 9.96921e36, 4, 5, 6])
    add(netcdf, "k", "i4", stored, -1)  # named as a dimension is
    expected = {name: variable[:] for name, variable in netcdf.variables.items()}
    netcdf.close()
    found = jb.Arrays(tmp_path / "a.nc", cache_bytes=cache_bytes).read(range(3))
    assert found.keys() == expected.keys()
    assert found["packed"][0, 0] == 285
    for name, values in expected.items():
        filled = values.filled(np.nan) if values.dtype.kind == "f" else values.data
        np.testing.assert_array_equal(found[name], filled, name, strict=True)


@either_cache
def test_a_missing_netcdf_integer_is_a_bad_row(netcdf, tmp_path, cache_bytes):
    variable = add(netcdf, "count", "i4", [1, 2, 3, -9, 5, 6], -9)
    add(netcdf, "pixels", "u1", [255] * 6)
    with pytest.raises(TypeError, match="'count' is a masked array"):
        jb.Arrays({"count": variable})
    netcdf.close()
    source = jb.Arrays(tmp_path / "a.nc", cache_bytes=cache_bytes)
    with pytest.raises(jb.DataError, match=r"Row 1 of 'count' in .*a\.nc' has a missing value"):
        source.read([0, 1])
    with pytest.warns(UserWarning, match="Masked row 1"):
        batch = jb.Loader(source, 3, order="sequential", on_error="mask")[0]
    assert rows_of([batch]) == [0, 2]
    assert (batch["count"][2].tolist(), batch["pixels"][2].tolist()) == ([5, 6], [255, 255])
    assert source.fingerprint() == jb.Arrays(tmp_path / "a.nc", cache_bytes=1).fingerprint()


def test_a_missing_value_given_in_double_precision(tmp_path):
    with h5py.File(save_hdf5(tmp_path / "a.h5", x=np.float32([1, 1e20])), "a") as file:
        file["x"].attrs["_FillValue"] = 1e20
    np.testing.assert_equal(jb.Arrays(tmp_path / "a.h5").read([0, 1])["x"], [1, np.nan])


def test_an_images_zoom_is_not_taken_for_packing(tmp_path):
    with h5py.File(save_hdf5(tmp_path / "a.h5", x=[3], y=[3]), "a") as file:
        file["x"].attrs["scale_factor"], file["y"].attrs["scale_factor"] = 4, 0.5
    assert jb.Arrays(tmp_path / "a.h5")[0] == {"x": 3, "y": 1.5}


@either_cache
def test_matlab_arrays_have_matlabs_shape(tmp_path, cache_bytes):
    hdf5storage = pytest.importorskip("hdf5storage")
    x = np.arange(24.0).reshape(4, 3, 2)
    arrays = {"x": x, "z": x[:, 0] * (1 + 2j), "s": {"y": np.uint8([[1], [2], [3], [4]])}}
    options = {"store_python_metadata": False, "compress_size_threshold": 100}
    hdf5storage.savemat(str(tmp_path / "a.mat"), arrays | {"title": "Some text"}, **options)
    expected = {"x": x, "z": arrays["z"], "s/y": arrays["s"]["y"]}
    source = jb.Arrays(tmp_path / "a.mat", cache_bytes=cache_bytes)
    np.testing.assert_equal(source.read([3, 0]), {k: v[[3, 0]] for k, v in expected.items()})
    for odd in (np.zeros((0, 4)), np.array([1, 2, 3, "a"], object)):
        hdf5storage.savemat(str(tmp_path / "a.mat"), {"odd": odd}, **options)
        with pytest.raises(jb.DataError, match=r"'odd' in .*(empty array|references).*fields="):
            jb.Arrays(tmp_path / "a.mat")
        assert len(jb.Arrays(tmp_path / "a.mat", fields=["x"])) == 4


def test_a_matlab_matrix_of_characters_is_text(tmp_path):
    codes = np.array([[ord(letter) for letter in row] for row in ("é  ", "abc")], np.uint16)
    with h5py.File(save_hdf5(tmp_path / "a.mat", name=codes.T), "a") as file:
        file["name"].attrs["MATLAB_class"] = np.bytes_("char")
    assert jb.Arrays(tmp_path / "a.mat").read([0, 1])["name"].tolist() == ["é", "abc"]


@either_cache
@pytest.mark.parametrize("dtype", ["i2", "f4"])
def test_variable_length_datasets(tmp_path, dtype, cache_bytes):
    rows = [[1, 2, 3], [], [4], [5, 6]]
    for name, part in {"a": rows[:3], "b": rows[3:]}.items():
        with h5py.File(tmp_path / f"{name}.h5", "w") as file:
            ids = file.create_dataset("ids", len(part), h5py.vlen_dtype(np.dtype(dtype)))
            for at, row in enumerate(part):
                ids[at] = row
            file["label"] = [len(row) for row in part]
    source = jb.Arrays(tmp_path, cache_bytes=cache_bytes)
    assert (source.time_axes, source.lengths.tolist()) == ({"ids": 0}, [3, 0, 1, 2])
    batch = jb.Loader(source, 4, order="sequential")[0]
    assert batch["ids"].tolist() == [[1, 2, 3], [0, 0, 0], [4, 0, 0], [5, 6, 0]]
    assert batch["length"].tolist() == batch["label"].tolist() == [3, 0, 1, 2]
    assert source.fingerprint() == jb.Arrays(tmp_path, cache_bytes=1).fingerprint()


def test_sequences_in_the_other_byte_order_are_refused(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("ids", 1, h5py.vlen_dtype(np.dtype("i2").newbyteorder()))[0] = [1, 2]
    with pytest.raises(jb.DataError, match="byte order"):
        jb.Arrays(tmp_path / "a.h5")


def test_a_compound_dataset_with_text_and_sequences(tmp_path):
    ids = h5py.vlen_dtype(np.int32)
    kind = np.dtype([("name", h5py.string_dtype()), ("a", ids), ("b", ids)])
    table = np.array([("é", np.int32([1]), np.int32([2, 3]))], kind)
    source = jb.Arrays(save_hdf5(tmp_path / "a.h5", t=table), cache_bytes=0)
    np.testing.assert_equal(source[0], {"t/name": "é", "t/a": [1], "t/b": [2, 3]})
    np.testing.assert_equal(source.lengths, {"t/a": [1], "t/b": [2]})


@pytest.mark.slow
def test_zstd_and_blosc_use_hdf5plugin_or_name_it(tmp_path):
    plugin = pytest.importorskip("hdf5plugin")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("zstd", data=np.arange(999), **plugin.Zstd())
        file.create_dataset("blosc", data=np.arange(999), **plugin.Blosc())
        file["plain"] = np.arange(999)
    code = f"""
        import os, sys
        os.environ.pop("HDF5_PLUGIN_PATH", None)  # which importing netCDF4 sets
        import jaxbatch as jb

        path = {str(tmp_path / "a.h5")!r}
        sys.modules["hdf5plugin"] = None
        try:
            jb.Arrays(path)
        except jb.DataError as error:
            print("pip install hdf5plugin" in str(error), len(jb.Arrays(path, fields=["plain"])))
        del sys.modules["hdf5plugin"]
        print(*jb.Arrays(path, cache_bytes=0, cache_dir=False)[998].values())
    """
    assert run_python(code) == "True 999\n998 998 998\n"
