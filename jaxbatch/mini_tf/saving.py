"""`tf.train.Saver`: a session's variables in an `.npz` file, as docs/reference.md describes."""

import contextlib
import json
import os
import zipfile
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxbatch import arguments
from jaxbatch.errors import DataError
from jaxbatch.graph.node import Node
from jaxbatch.mini_tf.session import Session
from jaxbatch.mini_tf.variables import Variable, global_variables, require_variable
from jaxbatch.storage.atomic import replacing

VERSION = 1
SUFFIX = ".mini_tf.npz"
LATEST = "checkpoint.mini_tf.json"

Path = str | os.PathLike[str]


class Saver:
    """Saves and restores variables by name.

    Args:
        var_list: Variables, or a dict from the names to save them under. By default it is all that
            have been made so far, so make the saver after the optimizer.
        max_to_keep: Past this many, the oldest checkpoint that this saver wrote is deleted. `None`
            or 0 keeps all.
    """

    def __init__(
        self,
        var_list: Iterable[Variable] | Mapping[str, Variable] | None = None,
        *,
        max_to_keep: int | None = 5,
    ) -> None:
        var_list = global_variables() if var_list is None else var_list
        if not isinstance(var_list, Mapping):
            var_list = {require_variable(variable).name: variable for variable in var_list}
        if not var_list:
            raise ValueError("There is no variable to save. Make the Saver after the variables.")
        self._variables = {name: require_variable(v) for name, v in var_list.items()}
        self._max_to_keep = arguments.integer("max_to_keep", max_to_keep or 0, 0)
        self._written: list[str] = []

    def save(self, sess: Session, save_path: Path, global_step: Any = None) -> str:
        """Writes a checkpoint, and returns the path that `restore` takes.

        That is `save_path`, with `-global_step` after it if an integer or a tensor is given.
        """
        path = os.fspath(save_path)
        if global_step is not None:
            step = sess.run(global_step) if isinstance(global_step, Node) else global_step
            path += f"-{int(step)}"
        values = sess.run({f"variables/{name}": v for name, v in self._variables.items()})
        folder, name = os.path.split(path)
        os.makedirs(folder or ".", exist_ok=True)
        with replacing(path + SUFFIX) as temporary, open(temporary, "wb") as file:
            np.savez(file, version=VERSION, **values)
        # This comes second, so that it never names a checkpoint that is not there.
        latest = os.path.join(folder, LATEST)
        with replacing(latest) as temporary, open(temporary, "w", encoding="utf-8") as text:
            json.dump({"version": VERSION, "latest": name}, text)
        self._delete_old(os.path.realpath(path + SUFFIX))
        return path

    def restore(self, sess: Session, save_path: Path) -> None:
        """Sets the variables, which need not be initialised. After an error none has changed."""
        if save_path is None:
            raise ValueError("save_path is None, as from a folder with no checkpoint. Save first.")
        path = os.fspath(save_path).removesuffix(SUFFIX) + SUFFIX
        names, arrays = _read(path, self._variables)
        values = {}
        for name, variable in self._variables.items():
            if name not in arrays:
                raise ValueError(
                    f"{path} has no variable {name!r}, only {arguments.listed(names)}. Build the "
                    "same model in a new graph, or give Saver a var_list."
                )
            array = arrays[name]
            if (array.shape, array.dtype) != (variable.shape, variable.dtype):
                raise ValueError(
                    f"{path} has {name!r} as {array.dtype} of shape {array.shape}, which does not "
                    f"fit {variable}. Build the model as it was saved."
                )
            values[sess.graph.find(variable)] = array
        sess.set_variables(values)

    def _delete_old(self, newest: str) -> None:
        self._written = [*(path for path in self._written if path != newest), newest]
        while 0 < self._max_to_keep < len(self._written):
            with contextlib.suppress(FileNotFoundError):
                os.remove(self._written.pop(0))


def latest_checkpoint(checkpoint_dir: Path) -> str | None:
    """Returns the path of the checkpoint last saved in a folder, or `None` if none was."""
    path = os.path.join(checkpoint_dir, LATEST)
    if not os.path.exists(path):
        if os.path.isfile(os.path.join(checkpoint_dir, "checkpoint")):
            raise _tensorflow_format(checkpoint_dir)  # `None` would start the training again
        return None
    try:
        with open(path, encoding="utf-8") as file:
            record = json.load(file)
        version, latest = record["version"], os.path.join(checkpoint_dir, record["latest"])
    except (ValueError, KeyError, TypeError) as error:
        raise DataError(f"{path} is damaged ({error}). Restore a checkpoint by its path.") from None
    _check_version(path, version)
    return latest


class CheckpointState(NamedTuple):
    """What a folder records of its checkpoints."""

    model_checkpoint_path: str


def get_checkpoint_state(checkpoint_dir: Path) -> CheckpointState | None:
    """Like `latest_checkpoint`, with the path as `model_checkpoint_path`."""
    path = latest_checkpoint(checkpoint_dir)
    return None if path is None else CheckpointState(path)


def _read(path: str, wanted: Iterable[str]) -> tuple[list[str], dict[str, np.ndarray]]:
    """Returns the names of all variables in a checkpoint, and the values of those wanted."""
    if not os.path.exists(path):
        if os.path.exists(path.removesuffix(SUFFIX) + ".index"):
            raise _tensorflow_format(path.removesuffix(SUFFIX))
        raise FileNotFoundError(
            f"There is no checkpoint {path}. Pass what save or latest_checkpoint returned."
        )
    try:
        with open(path, "rb") as file, np.lib.npyio.NpzFile(file) as stored:
            version = stored["version"].tolist()
            names = [key.removeprefix("variables/") for key in stored if key != "version"]
            readable = set(names) if version == VERSION else set()
            arrays = {name: stored[f"variables/{name}"] for name in wanted if name in readable}
    except (zipfile.BadZipFile, ValueError, KeyError, EOFError) as error:
        raise DataError(f"{path} is damaged ({error}). Restore an earlier checkpoint.") from None
    _check_version(path, version)
    # NumPy stores bfloat16 as two bytes of no type.
    return names, {n: a.view(jnp.bfloat16) if a.dtype == "V2" else a for n, a in arrays.items()}


def _check_version(path: str, version: Any) -> None:
    if version != VERSION:
        raise DataError(
            f"{path} has version {version}, but this release reads {VERSION}. Upgrade jaxbatch."
        )


def _tensorflow_format(path: Path) -> DataError:
    return DataError(
        f"{path} is in TensorFlow's checkpoint format, which mini_tf cannot read. Export the "
        "variables from TensorFlow as arrays and assign them, or use another folder."
    )
