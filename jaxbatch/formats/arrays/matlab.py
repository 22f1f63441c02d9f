"""MATLAB's conventions in `.mat` files of version 7.3, which are HDF5 with the axes reversed."""

import h5py
import numpy as np
from jaxtyping import Shaped, UInt16

from jaxbatch.columns.column import Decoder

PRIVATE_GROUPS = ("#refs#", "#subsystem#")
_NOT_ARRAYS = {  # by the attribute that marks each
    "MATLAB_empty": "an empty array",
    "MATLAB_sparse": "a sparse matrix",
    "MATLAB_object_decode": "an object",
}


def is_variable(item: h5py.HLObject) -> bool:
    """Whether MATLAB, or a library that follows it, wrote this."""
    return "MATLAB_class" in item.attrs


def oddity(item: h5py.HLObject) -> str | None:
    """Says what a variable is, if what it stores is not its values."""
    return next((f"{what} of MATLAB's" for a, what in _NOT_ARRAYS.items() if a in item.attrs), None)


def is_one_string(dataset: h5py.Dataset) -> bool:
    """MATLAB keeps a string as a matrix with one row."""
    return _is_text(dataset) and dataset.shape[-1] == 1


def decoder(dataset: h5py.Dataset) -> Decoder | None:
    """Returns what turns the stored values into complex numbers or text, if they are those."""
    if dataset.dtype.names == ("real", "imag"):
        return _complex
    return _text if _is_text(dataset) else None


def _is_text(dataset: h5py.Dataset) -> bool:
    return dataset.attrs.get("MATLAB_class") == b"char" and dataset.ndim == 2


def _complex(pairs: np.ndarray) -> np.ndarray:
    return pairs["real"] + 1j * pairs["imag"]


def _text(codes: UInt16[np.ndarray, "n width"]) -> Shaped[np.ndarray, " n"]:
    rows = (row.astype("<u2").tobytes().decode("utf-16-le", "surrogatepass") for row in codes)
    return np.fromiter((row.rstrip(" ") for row in rows), object, len(codes))  # spaces pad rows
