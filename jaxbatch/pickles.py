"""Pickles that are saved atomically, and that load without running a file's code."""

import io
import os
import pickle
from typing import Any, BinaryIO

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np

from jaxbatch import arguments
from jaxbatch.errors import DataError
from jaxbatch.formats import pickles
from jaxbatch.formats.pickles import (
    SCALAR_TYPES,
    PlainUnpickler,
    Refused,
    array_from_state,
    expect,
    is_whole_pickle,
)
from jaxbatch.storage.atomic import replacing
from jaxbatch.storage.listing import StrPath

_VERSION_1_MODULE = "jaxbatch.host.pickles"
_OTHER_FORMATS = {
    b"\x1f\x8b": "is compressed with gzip. Unpack it first",
    b"PK\x03\x04": "is a zip archive. Try np.load or torch.load",
    b"\x93NUMPY": "is a .npy file. Use np.load",
    b"\x89HDF": "is an HDF5 file. Use h5py",
    b"version https://git-lfs": "is a Git LFS pointer. Run git lfs pull",
}


def save_pickle(obj: Any, path: StrPath) -> None:
    """Pickles `obj`. If that fails or the process is killed, a file already at `path` stays whole.

    JAX arrays and random keys are stored in a form that does not depend on JAX's release.

    Gather an array that spans processes first. A kill leaves a hidden `.NAME.RANDOM.tmp`.

    >>> save_pickle({"weights": jnp.ones(2, jnp.bfloat16), "step": 7}, "state.pkl")
    >>> load_pickle("state.pkl")
    {'weights': Array([1, 1], dtype=bfloat16), 'step': 7}
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path is a {type(path).__name__}. The order is save_pickle(obj, path).")
    with replacing(path) as temporary, open(temporary, "wb") as file:
        _Pickler(file, protocol=5).dump(obj)


def load_pickle(path: StrPath, *, trusted: bool = False, encoding: str = "latin1") -> Any:
    """Loads a pickle of plain data and arrays, from any release of Python, NumPy or jaxbatch.

    Args:
        path: The file.
        trusted: Whether to load any other object too, which lets the file run any code.
        encoding: Python 2's strings become `str` with `"latin1"`, or stay `bytes` with `"bytes"`.

    Raises:
        DataError: The file is cut short, is not a pickle, or holds more than plain data.

    Notes:
        - Without trust it loads `None`, numbers, text, bytes, the built-in containers,
          `OrderedDict`, NumPy's scalars, types and arrays, JAX arrays and random keys. For others,
          such as Optax's named tuples, save `jax.tree.leaves(tree)`.
        - Such a file claims memory only in proportion to its size, but deeply nested keys can still
          stall or crash the interpreter. For millions of small objects, `trusted=True` is much
          faster.
        - JAX arrays load onto the default device, unsharded, and 64-bit ones need `jax_enable_x64`.
          Of several pickles in a file, the first is loaded.
    """
    if not isinstance(trusted, bool):  # "false", from a settings file, must not mean yes
        raise TypeError(f"trusted must be True or False, but it is {trusted!r}.")
    arguments.choice("encoding", encoding, ("latin1", "bytes"))
    name = os.fsdecode(path)
    with open(name, "rb") as opened:
        file = opened if opened.seekable() else io.BytesIO(opened.read())
        try:
            if trusted:
                return _TrustingUnpickler(file, encoding=encoding).load()
            return PlainUnpickler(file, _GLOBALS, _CALLS, encoding).load()
        except Exception as error:
            if not is_whole_pickle(file):
                raise DataError(f"{name} {_diagnosis(file)}.") from None
            if isinstance(error, Refused):
                raise DataError(
                    f"{name} needs {str(error)[:200]!r}, which is not plain data or an array. If "
                    "you trust the file to run code on this machine, pass trusted=True."
                ) from None
            if isinstance(error, pickle.UnpicklingError):
                raise DataError(f"{name} is damaged: {error}. Get it again.") from error
            if trusted or isinstance(error, DataError | MemoryError | OSError):
                error.add_note(f"This happened while loading {name}.")
                raise
            raise DataError(
                f"{name} does not load as plain data: {error}. Either it is damaged, or it needs "
                "trusted=True, which lets it run code on this machine."
            ) from error


def _diagnosis(file: BinaryIO) -> str:
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    start = file.read(32)
    for magic, diagnosis in _OTHER_FORMATS.items():
        if start.startswith(magic):
            return f"is not a pickle: it {diagnosis}"
    return (
        f"is truncated or is not a pickle: it has {size:,} bytes, starting {start[:16]!r}. "
        "Check the path, or get the file again"
    )


class _Pickler(pickle.Pickler):
    """JAX's own pickles name its private modules, which move between releases."""

    def reducer_override(self, obj: Any) -> Any:
        if not isinstance(obj, jax.Array):
            return NotImplemented
        if jnp.issubdtype(obj.dtype, jax.dtypes.prng_key):
            return _key_v1, (np.asarray(jax.random.key_data(obj)), str(jax.random.key_impl(obj)))
        return _array_v1, (np.asarray(obj), obj.weak_type)


class _TrustingUnpickler(pickle.Unpickler):
    """Finds the functions that each version of the format names."""

    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(__name__ if module == _VERSION_1_MODULE else module, name)


# Saved files name these two functions, so they can never be renamed or changed.
def _array_v1(data: np.ndarray, weak_type: bool) -> jax.Array:
    if jax.dtypes.canonicalize_dtype(expect(data, np.ndarray).dtype) != data.dtype:
        raise DataError(
            f"The file holds a JAX array of {data.dtype}, which would be narrowed to 32 bits. "
            "Turn on jax_enable_x64 to load it."
        )
    array = jax.device_put(data)
    if weak_type is not True:
        return array
    # JAX has no public cast to a weak type, but `full_like` keeps the weakness of its model.
    model = jnp.asarray(data.dtype.type(0).item())
    weak = jax.vmap(lambda value: jax.lax.full_like(model, value))(array.ravel())
    return weak.reshape(data.shape) if weak.dtype == data.dtype else array


def _key_v1(data: np.ndarray, impl: str) -> jax.Array:
    return jax.random.wrap_key_data(_array_v1(data, False), impl=expect(impl, str))


def _array_from_jax(function: Any, args: Any, state: Any, aval: Any) -> jax.Array:
    """Stands in for the constructor that `pickle.dump` writes for a JAX array."""
    return _array_v1(array_from_state(state), expect(aval, dict).get("weak_type", False))


_SMALL_TYPES = (
    *("bfloat16", "float4_e2m1fn", "float8_e3m4", "float8_e4m3", "float8_e4m3b11fnuz"),
    *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"),
    *("int2", "int4", "uint2", "uint4"),
)
_FUNCTIONS: dict[str, Any] = {
    **{
        f"{module}.{function.__name__}": function
        for module in (_VERSION_1_MODULE, __name__)
        for function in (_array_v1, _key_v1)
    },
    "jax._src.array._reconstruct_array": _array_from_jax,
}
_GLOBALS = {
    **pickles.GLOBALS,
    **{f"ml_dtypes.{name}": getattr(ml_dtypes, name) for name in _SMALL_TYPES},
    **{f"jax.numpy.{name}": getattr(jnp, name) for name in (*SCALAR_TYPES, *_SMALL_TYPES)},
    **_FUNCTIONS,
}
_CALLS = pickles.CALLS | {function: function for function in _FUNCTIONS.values()}
