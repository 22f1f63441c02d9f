"""`tf.contrib`, of which only the initializer that tutorials use is here."""

import types

from jaxbatch.mini_tf.unsupported import refuse_names
from jaxbatch.mini_tf.variables import glorot_uniform_initializer

__getattr__ = refuse_names("tf.contrib")


def _xavier_initializer(*, seed: int | None = None) -> glorot_uniform_initializer:
    """Xavier Glorot's initializer, under his first name."""
    return glorot_uniform_initializer(seed)


layers = types.ModuleType(f"{__name__}.layers")
vars(layers).update(
    __all__=["xavier_initializer"],
    __getattr__=refuse_names("tf.contrib.layers"),
    xavier_initializer=_xavier_initializer,
)
