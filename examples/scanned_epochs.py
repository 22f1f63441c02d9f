"""Trains with each whole epoch in one `lax.scan`, on data that stays on the device.

    python examples/scanned_epochs.py

The data is synthetic: ten patterns of 28 x 28 pixels, under noise.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jaxbatch as jb


def main() -> None:
    rng = np.random.default_rng(0)
    labels, patterns = rng.integers(10, size=10_000), rng.integers(24, size=(10, 28, 28))
    images = (patterns[labels] + rng.integers(232, size=(len(labels), 28, 28))).astype(np.uint8)
    resident = jb.Loader({"image": images, "label": labels}, 128).resident()

    graph, params = nnx.split(nnx.Linear(28 * 28, 10, rngs=nnx.Rngs(0)))
    optimizer = optax.adam(3e-3)

    def loss_of(params: nnx.State, batch: jb.Batch) -> jax.Array:
        logits = nnx.merge(graph, params)(batch["image"].reshape(-1, 28 * 28) / 255 - 0.5)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"])
        return jb.masked_mean(losses, batch.valid)

    @jax.jit
    def train_epoch(carry: tuple, resident: jb.Resident, epoch: int) -> tuple:
        def train_step(carry: tuple, step: jax.Array) -> tuple:
            params, state = carry
            loss, gradients = jax.value_and_grad(loss_of)(params, resident[step])
            updates, state = optimizer.update(gradients, state)
            return (optax.apply_updates(params, updates), state), loss

        return jax.lax.scan(train_step, carry, epoch * len(resident) + jnp.arange(len(resident)))

    carry = params, optimizer.init(params)
    for epoch in range(5):
        carry, losses = train_epoch(carry, resident, epoch)
        print(f"Epoch {epoch + 1}: loss {float(losses.mean()):.3f}")


if __name__ == "__main__":
    main()
