"""`tf.losses`."""

from typing import Any

from jaxbatch.mini_tf.arrays import cast
from jaxbatch.mini_tf.tensors import Tensor, apply, to_tensors
from jaxbatch.mini_tf.unsupported import refuse_names

__all__ = ["mean_squared_error"]
__getattr__ = refuse_names("tf.losses")


def mean_squared_error(labels: Any, predictions: Any, weights: Any = 1.0) -> Tensor:
    """The weighted sum of squared errors, over the number whose weight is not 0, in `float32`."""
    inputs = [cast(x, "float32") for x in to_tensors(labels, predictions, weights)]
    return apply("mean_squared_error", "mean_squared_error", *inputs)
