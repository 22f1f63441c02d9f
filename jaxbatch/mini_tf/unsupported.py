"""The error for a TensorFlow name that is not here."""

from collections.abc import Callable
from typing import NoReturn

SEE_TABLE = "See the table of what is supported in jaxbatch's docs/run_legacy_code.md."


def refuse_names(prefix: str) -> Callable[[str], NoReturn]:
    """Returns the `__getattr__` of the module that TensorFlow calls `prefix`."""

    def refuse(name: str) -> NoReturn:
        raise AttributeError(
            f"mini_tf does not support {prefix}.{name}. {SEE_TABLE} "
            "tf.lift makes an op of any JAX function."
        )

    return refuse
