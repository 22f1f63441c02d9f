import beartype
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jaxtyping import jaxtyped

import jaxbatch as jb
from tests.helpers import DATA, run_python

SCHEMES = ["one_hot", "8bits01", "8bits_11", "16bits", "264bits"]
ALL_BYTES = np.arange(256, dtype=np.uint8)
each_scheme = pytest.mark.parametrize("scheme", SCHEMES)
# These check the shapes in the annotations on every call.
encode, decode, embed = (
    jaxtyped(typechecker=beartype.beartype)(f) for f in (jb.encode, jb.decode, jb.embed)
)


def slow_encode(blocks, scheme):
    vectors = []
    for byte in np.ravel(blocks).tolist():
        hot = [int(value == byte) for value in range(256)]
        bits = [int(digit) for digit in f"{byte:08b}"]
        signs = [1 if bit else -1 for bit in bits]
        flipped = [1 - bit for bit in bits]
        vectors.append([hot, bits, signs, bits + flipped, hot + signs][SCHEMES.index(scheme)])
    return np.array(vectors).reshape(*np.shape(blocks), -1)


def random_bytes(*shape):
    return np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)


@each_scheme
def test_encode_matches_recorded_outputs(scheme):
    with np.load(DATA / "encoders.npz") as recorded:
        np.testing.assert_array_equal(encode(recorded["blocks"], scheme), recorded[scheme])


@pytest.mark.slow
@each_scheme
@pytest.mark.parametrize("x64", [False, True])
def test_every_byte_eagerly_and_under_jit_and_vmap(scheme, x64):
    blocks = ALL_BYTES.reshape(2, 4, 32)
    kernel = jnp.ones((slow_encode([0], scheme).shape[-1], 1), jnp.float32)

    def all_three(blocks):
        x = encode(blocks, scheme)
        return x, decode(x, scheme), embed(blocks, scheme, kernel)

    with jax.enable_x64(x64):
        for wrap in (lambda f: f, jax.jit, jax.vmap):
            x, back, sums = wrap(all_three)(blocks)
            assert (x.dtype, back.dtype, sums.dtype) == (np.float32, np.uint8, np.float32)
            np.testing.assert_array_equal(x, slow_encode(blocks, scheme))
            np.testing.assert_array_equal(back, blocks)
            np.testing.assert_array_equal(sums[..., 0], slow_encode(blocks, scheme).sum(-1))


@each_scheme
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.int8, jnp.int32, "uint8", bool])
def test_any_dtype_that_holds_the_scheme(scheme, dtype):
    expected = slow_encode(ALL_BYTES, scheme)
    if expected.min() < 0 and dtype in ("uint8", bool):
        with pytest.raises(ValueError, match=r"holds -1.*signed"):
            jb.encode(ALL_BYTES, scheme, dtype=dtype)
        return
    x = jb.encode(ALL_BYTES, scheme, dtype=dtype)
    assert x.dtype == dtype
    np.testing.assert_array_equal(np.asarray(x, np.float32), expected)
    np.testing.assert_array_equal(jb.decode(x, scheme), ALL_BYTES)


@pytest.mark.parametrize("shape", [(1,), (3, 1), (2, 4096), (0, 512), (2, 0)])
def test_any_block_size(shape):
    blocks = random_bytes(*shape)
    x = encode(blocks, "16bits")
    assert x.shape == (*shape, 16)
    np.testing.assert_array_equal(decode(x, "16bits"), blocks)


@each_scheme
def test_decode_finds_the_nearest_byte(scheme):
    table = slow_encode(ALL_BYTES, scheme)
    x = np.random.default_rng(1).normal(0.3, 1, (200, table.shape[1])).astype(np.float32)
    x[0] = 0.5 if scheme == "8bits01" else 0  # equally near to all
    nearest = [np.argmin(((table - vector) ** 2).sum(axis=1)) for vector in x]
    np.testing.assert_array_equal(decode(x, scheme), nearest)


@each_scheme
def test_embed_and_its_gradient_match_the_product(scheme):
    rng = np.random.default_rng(2)
    blocks = random_bytes(3, 50)
    x = slow_encode(blocks, scheme)
    kernel = rng.normal(size=(x.shape[-1], 5)).astype(np.float32)
    weights = rng.normal(size=(3, 50, 5)).astype(np.float32)
    np.testing.assert_allclose(embed(blocks, scheme, kernel), x @ kernel, atol=1e-5)
    gradient = jax.grad(lambda k: (embed(blocks, scheme, k) * weights).sum())(kernel)
    np.testing.assert_allclose(gradient, np.einsum("bnw,bnf->wf", x, weights), atol=1e-4)


def test_bfloat16_gradient_counts_every_byte():
    blocks, kernel = np.zeros(4096, np.uint8), jnp.ones((256, 1), jnp.bfloat16)
    assert jb.embed(blocks, "one_hot", kernel).dtype == jnp.bfloat16
    gradient = jax.grad(lambda k: jb.embed(blocks, "one_hot", k).astype(jnp.float32).sum())(kernel)
    assert gradient[0, 0] == 4096


def test_embed_never_builds_the_encoding():
    program = jax.jit(lambda b, k: jb.embed(b, "264bits", k))
    text = program.lower(random_bytes(7, 11), np.ones((264, 3), np.float32)).as_text()
    assert "7x11x3" in text
    assert "11x264" not in text
    assert "77x264" not in text


@pytest.mark.parametrize("blocks", [b"\x00\xff", bytearray(b"\x00\xff"), [0, 255], (0, 255)])
def test_bytes_and_lists(blocks):
    np.testing.assert_array_equal(jb.encode(blocks, "8bits01"), [[0] * 8, [1] * 8])


@pytest.mark.parametrize("value", [-1, 256, 2**32 + 5])
def test_a_value_that_is_no_byte_is_refused(value):
    with pytest.raises(ValueError, match=f"holds {value}, but a byte"):
        jb.encode(np.array([1, value]), "one_hot")
    with pytest.raises(ValueError, match=f"holds {value}, but a byte"):
        jb.embed([1, value], "8bits01", np.ones((8, 2)))


@pytest.mark.parametrize(("dtype", "bad"), [("int32", 256), ("int32", -1), ("int8", -1)])
def test_under_jit_a_value_that_is_no_byte_gives_nan(dtype, bad):
    x = jax.jit(lambda b: jb.encode(b, "8bits01"))(np.array([127, bad], dtype))
    np.testing.assert_array_equal(x, [[0] + [1] * 7, [np.nan] * 8])
    with pytest.raises(TypeError, match="Pass uint8"):
        jax.jit(lambda b: jb.encode(b, "8bits01", dtype=jnp.int32))(np.array([1], dtype))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: jb.encode([1], "onehot"), ValueError, "'onehot'.*'one_hot', '8bits01'"),
        (lambda: jb.decode([1], None), ValueError, "Unknown scheme None"),
        (lambda: jb.embed([1], "x", [[1]]), ValueError, "Unknown scheme 'x'"),
        (lambda: jb.encode([1.5], "one_hot"), TypeError, "integers.*float64"),
        (lambda: jb.encode("text", "one_hot"), TypeError, "integers.*U4"),
        (lambda: jb.decode(np.ones((2, 8)), "16bits"), ValueError, r"\(2, 8\).*16"),
        (lambda: jb.embed([1], "one_hot", np.ones((8, 2))), ValueError, r"\(8, 2\).*256"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.slow
def test_blocks_sharded_over_explicit_axes():
    code = """
        import jax, numpy as np, jaxbatch as jb
        jax.config.update("jax_num_cpu_devices", 2)
        explicit = (jax.sharding.AxisType.Explicit,)
        mesh = jax.make_mesh((2,), ("data",), explicit, devices=jax.devices("cpu"))
        blocks = np.arange(8, dtype=np.uint8).reshape(4, 2)
        sharded = jax.device_put(blocks, jax.NamedSharding(mesh, jax.P("data")))
        x = jb.encode(sharded, "one_hot")
        assert x.sharding.spec[0] == "data"
        np.testing.assert_array_equal(x, np.eye(256)[blocks])
        with jax.set_mesh(mesh):
            total = lambda kernel: jb.embed(sharded, "8bits01", kernel).sum()
            print(jax.grad(total)(np.ones((8, 1), np.float32)).ravel().tolist())
    """
    assert run_python(code) == "[0.0, 0.0, 0.0, 0.0, 0.0, 4.0, 4.0, 4.0]\n"


@pytest.mark.parametrize(
    ("scheme", "dtype"), [("8bits01", bool), ("8bits01", "float32"), ("8bits_11", jnp.bfloat16)]
)
def test_large_batches_of_the_narrow_schemes(scheme, dtype):
    blocks = random_bytes(256, 512)
    x = encode(blocks, scheme, dtype=dtype)
    assert x.dtype == dtype
    np.testing.assert_array_equal(np.asarray(x, np.float32), slow_encode(ALL_BYTES, scheme)[blocks])
