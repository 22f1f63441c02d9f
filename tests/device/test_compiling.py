import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbatch as jb
from benchmarks.timing import compilations

DATA = {"x": np.float32([1, 2]), "y": np.float32([5, 7])}


def first(transform, **options):
    return jb.Loader(DATA, 2, order="sequential", transform=transform, **options)[0]


def on_a_mesh():
    return jax.NamedSharding(jax.make_mesh((1,), ("data",)), jax.P("data"))


@pytest.mark.parametrize("sharding", [lambda: None, on_a_mesh])
def test_a_new_function_with_the_same_program_compiles_nothing(sharding):
    def make():
        return lambda batch: jax.nn.relu(batch["x"] * np.float32([3, 11]))

    first(make(), sharding=sharding())
    with compilations() as later:
        result = first(make(), sharding=sharding(), seed=1)
    assert (later["count"], result.tolist()) == (0, [3, 22])


def test_a_new_loader_sees_a_changed_closure():
    scale = np.float32([1, 1])

    def transform(batch):
        return batch["x"] * scale.copy()

    assert first(transform).tolist() == [1, 2]
    scale[1] = 4
    assert first(transform).tolist() == [1, 8]


def call_back(function, x):
    return jax.pure_callback(function, jax.ShapeDtypeStruct(x.shape, x.dtype), x)


ALIKE = {
    "field": (lambda x, y, name: -{"x": x, "y": y}[name], "x", "y"),
    "literal": (lambda x, y, c: x + c, 1.0, 2.0),
    "sign of zero": (lambda x, y, c: 1 / (x * c), 0.0, -0.0),
    "array": (lambda x, y, c: x + c, np.float32([1, 2]), np.float32([1, 3])),
    "large array": (lambda x, y, c: x + jnp.sum(c), *np.ones((2, 2**18 + 1)) * [[0], [1]]),
    "parameter": (lambda x, y, power: x**power, 2, 3),
    "inner function": (lambda x, y, f: jax.jit(f)(x), jnp.floor, jnp.negative),
    "order": (lambda x, y, step: jnp.subtract(*(x, y)[::step]), 1, -1),
    "callback": (lambda x, y, f: call_back(f, x), np.negative, np.square),
    "key": (lambda x, y, k: x + jax.random.bernoulli(k, shape=(99, 2)).sum(0), None, None),
}


@pytest.mark.parametrize("case", ALIKE)
def test_programs_that_differ_in_one_thing_share_nothing(case):
    function, *values = ALIKE[case]
    for value in map(jax.random.key, (0, 1)) if case == "key" else values:
        result = first(lambda batch, value=value: function(batch["x"], batch["y"], value))
        np.testing.assert_array_equal(result, function(*map(jnp.asarray, DATA.values()), value))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint])
@pytest.mark.parametrize("shape", [(), (2,)])
def test_a_loader_never_gets_the_constants_of_another(shape, wrap):
    def times(scale):
        return wrap(lambda batch: batch["x"] * scale - 0.25)

    mine = np.full(shape, 3, np.float32)
    first(times(mine))
    mine *= 100
    jax.clear_caches()
    assert first(times(np.full(shape, 3, np.float32))).tolist() == [2.75, 5.75]


def test_a_constant_may_be_deleted_after_its_loader():
    mine, other = jnp.float32([9, 8]), jnp.float32([9, 8])
    first(lambda batch: batch["x"] - mine)
    mine.delete()
    jax.clear_caches()
    assert first(lambda batch: batch["x"] - other).tolist() == [-8, -6]


def with_a_derivative(large):
    double = jax.custom_jvp(lambda x: x * 2.5)
    double.defjvps(lambda tangent, result, x: tangent * large[0])
    return lambda batch: double(batch["x"])


@pytest.mark.parametrize(
    "make",
    [
        with_a_derivative,
        lambda large: lambda batch: batch["x"] * large[:2] + 0.125,
        lambda large: lambda batch: call_back(lambda x: x * large[0], batch["x"]),
    ],
)
def test_the_cache_keeps_no_array_of_the_users_alive(make):
    large = np.ones(1000, np.float32)
    first(make(large)).block_until_ready()
    alive = weakref.ref(large)
    del large
    jax.clear_caches()
    gc.collect()
    assert alive() is None


def test_a_weak_result_stays_weak():
    result = first(lambda batch: (jnp.where(batch["x"] > 1, 1.5, 0.5), 3))
    assert [jax.typeof(leaf).weak_type for leaf in result] == [True, True]
