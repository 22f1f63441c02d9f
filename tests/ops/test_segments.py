import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbatch as jb

IDS = np.array([[1, 1, 2, 2, 2, 0], [0, 0, 1, 3, 3, 0], [0] * 6])


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("ids", [IDS, IDS > 0])
def test_attention_mask_matches_a_loop(ids, causal):
    def sees(row, query, key):
        return query == key or (row[query] == row[key] != 0 and (key < query or not causal))

    expected = [[[[sees(row, q, k) for k in range(6)] for q in range(6)]] for row in ids.tolist()]
    assert jb.attention_mask(ids, causal=causal).tolist() == expected
    assert jax.vmap(lambda row: jb.attention_mask(row, causal=causal))(ids).tolist() == expected


def test_padding_gives_no_nan_and_sees_no_token():
    x, mask = np.random.default_rng(0).normal(size=(3, 6, 3, 2)), jb.attention_mask(IDS)
    out = jax.jit(jax.nn.dot_product_attention)(x, x, x, mask=mask)
    np.testing.assert_allclose(np.asarray(out)[IDS == 0], x[IDS == 0], rtol=1e-6)
    assert np.isfinite(jax.nn.softmax(jnp.where(mask, 0.0, -jnp.inf))).all()
