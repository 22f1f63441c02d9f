"""`tf.nn`: activations, convolution, pooling, cross-entropies and dropout."""

from typing import Any

from jaxbatch.mini_tf.arithmetic import Op, aliased, documented, reduce_sum, sigmoid, square, tanh
from jaxbatch.mini_tf.arrays import cast, gather
from jaxbatch.mini_tf.conversion import as_padding, as_pair, is_float, is_number, static_integer
from jaxbatch.mini_tf.derivatives import stop_gradient
from jaxbatch.mini_tf.randomness import new_key
from jaxbatch.mini_tf.tensors import Tensor, apply, convert_to_tensor, to_common_dtype, to_tensors
from jaxbatch.mini_tf.unsupported import refuse_names

__all__ = [
    "avg_pool", "bias_add", "conv2d", "dropout", "elu", "embedding_lookup", "l2_loss", "leaky_relu",
    "log_softmax", "max_pool", "relu", "relu6", "sigmoid", "sigmoid_cross_entropy_with_logits",
    "softmax", "softmax_cross_entropy_with_logits", "softmax_cross_entropy_with_logits_v2",
    "softplus", "sparse_softmax_cross_entropy_with_logits", "tanh",
]  # fmt: skip
__getattr__ = refuse_names("tf.nn")


def _activation(op: str) -> Op:
    def function(features: Any, name: str | None = None) -> Tensor:
        return apply(op, name or op.title(), convert_to_tensor(features))

    return documented(function, op, "of each element")


relu = _activation("relu")
relu6 = _activation("relu6")
elu = _activation("elu")
softplus = _activation("softplus")


def leaky_relu(features: Any, alpha: Any = 0.2, name: str | None = None) -> Tensor:
    """Multiplies what is not positive by `alpha`."""
    return apply("leaky_relu", name or "LeakyRelu", *to_common_dtype([features, alpha]))


def softmax(logits: Any, axis: Any = None, name: str | None = None, dim: Any = None) -> Tensor:
    """Turns logits into probabilities, by default along the last axis."""
    return apply("softmax", name or "Softmax", convert_to_tensor(logits), axis=_axis(axis, dim))


def log_softmax(logits: Any, axis: Any = None, name: str | None = None, dim: Any = None) -> Tensor:
    """The logarithm of `softmax`, without overflow."""
    logits = convert_to_tensor(logits)
    return apply("log_softmax", name or "LogSoftmax", logits, axis=_axis(axis, dim))


def conv2d(
    input: Any,
    filter: Any = None,
    strides: Any = None,
    padding: str | None = None,
    *,
    name: str | None = None,
    filters: Any = None,
) -> Tensor:
    """Convolves `[batch, height, width, channels]` with `[height, width, channels, filters]`."""
    inputs = to_common_dtype([input, aliased("filter", filter, "filters", filters)])
    steps = as_pair("strides", strides)
    return apply("conv2d", name or "Conv2D", *inputs, strides=steps, padding=as_padding(padding))


def _pooling(op: str, label: str) -> Op:
    def function(
        value: Any = None,
        ksize: Any = None,
        strides: Any = None,
        padding: str | None = None,
        *,
        name: str | None = None,
        input: Any = None,
    ) -> Tensor:
        return apply(
            op,
            name or label,
            convert_to_tensor(aliased("value", value, "input", input)),
            window=as_pair("ksize", ksize),
            strides=as_pair("strides", strides),
            padding=as_padding(padding),
        )

    return documented(function, op, "over windows of `[batch, height, width, channels]`")


max_pool = _pooling("max_pool", "MaxPool")
avg_pool = _pooling("avg_pool", "AvgPool")


def softmax_cross_entropy_with_logits_v2(
    labels: Any, logits: Any, axis: Any = None, name: str | None = None, dim: Any = None
) -> Tensor:
    """One loss for each row of class probabilities in `labels`."""
    labels, logits = to_tensors(labels, logits)
    name = name or "softmax_cross_entropy_with_logits"
    if not is_float(logits.dtype):  # the labels take their dtype, and would be rounded
        raise TypeError(f"logits must be floats, but it is {logits}. Use tf.cast.")
    labels = cast(labels, logits.dtype)
    return apply("softmax_cross_entropy", name, labels, logits, axis=_axis(axis, dim))


def softmax_cross_entropy_with_logits(
    *, labels: Any, logits: Any, axis: Any = None, name: str | None = None, dim: Any = None
) -> Tensor:
    """Like the `_v2` function, but no gradient reaches `labels`."""
    labels, logits = to_tensors(labels, logits)
    return softmax_cross_entropy_with_logits_v2(stop_gradient(labels), logits, axis, name, dim)


def sparse_softmax_cross_entropy_with_logits(
    *, labels: Any, logits: Any, name: str | None = None
) -> Tensor:
    """One loss for each class number in `labels`."""
    name = name or "SparseSoftmaxCrossEntropyWithLogits"
    return apply("sparse_cross_entropy", name, *to_tensors(labels, logits))


def sigmoid_cross_entropy_with_logits(
    *, labels: Any, logits: Any, name: str | None = None
) -> Tensor:
    """One loss for each element, whose label is a probability."""
    return apply(
        "sigmoid_cross_entropy", name or "logistic_loss", *to_common_dtype([labels, logits])
    )


def dropout(
    x: Any,
    keep_prob: Any = None,
    *,
    seed: int | None = None,
    name: str | None = None,
    rate: Any = None,
) -> Tensor:
    """Zeroes each element with chance `rate`, which is `1 - keep_prob`, and scales up the rest."""
    chance = aliased("keep_prob", keep_prob, "rate", rate)
    if chance is None or (is_number(chance) and not 0 <= chance <= 1):
        raise ValueError(f"dropout needs a keep_prob or a rate from 0 to 1, but it is {chance}.")
    if is_number(chance) and chance == (0 if keep_prob is None else 1):
        return apply("identity", name or "dropout", convert_to_tensor(x))  # keeps gradients sparse
    x, chance = to_common_dtype([x, chance])
    rate = chance if keep_prob is None else 1 - chance
    name = name or "dropout"
    return apply("dropout", name, new_key(x.graph, seed, name), x, rate)


def bias_add(value: Any, bias: Any, *, name: str | None = None) -> Tensor:
    """Adds a vector along the last axis."""
    return apply("bias_add", name or "BiasAdd", *to_common_dtype([value, bias]))


def l2_loss(t: Any, name: str | None = None) -> Tensor:
    """Half the sum of squares."""
    return reduce_sum(square(t) / 2, name=name or "L2Loss")


def embedding_lookup(params: Any, ids: Any, *, name: str | None = None) -> Tensor:
    """Takes rows of one table. As in TensorFlow, a list holds a table's parts, not its rows."""
    if isinstance(params, list | tuple):
        if len(params) != 1:
            raise TypeError(
                f"params must be one table, but it is a list of {len(params)} parts. "
                "If they are its rows, pass tf.stack(params)."
            )
        params = params[0]
    return gather(params, ids, name=name or "embedding_lookup")


def _axis(axis: Any, dim: Any) -> int:
    return static_integer("axis", aliased("axis", axis, "dim", dim, default=-1))
