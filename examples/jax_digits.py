"""Train a small network on 8×8 digits with optax and dloss.jax: python -m examples.jax_digits"""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import dloss.jax as J

HIDDEN, BATCH = 128, 64
OPTIMIZER = optax.adam(3e-3)
Layers = list[tuple[jax.Array, jax.Array]]


def logits(layers: Layers, images: jax.Array, key: jax.Array | None = None) -> jax.Array:
    """With a key it trains, and without one it evaluates."""
    (w1, b1), (w2, b2) = layers
    hidden = J.dropout(jax.nn.relu(images @ w1 + b1), 0.2, training=key is not None, key=key)
    return hidden @ w2 + b2


def loss(layers: Layers, images: jax.Array, labels: jax.Array, key: jax.Array) -> jax.Array:
    return J.softmax_cross_entropy_with_integer_labels(logits(layers, images, key), labels).mean()


@jax.jit
def epoch(state: Any, images: jax.Array, labels: jax.Array, key: jax.Array) -> Any:
    def step(state: Any, batch: tuple[jax.Array, jax.Array]) -> Any:
        (layers, moments), (rows, key) = state, batch
        value, gradients = jax.value_and_grad(loss)(layers, images[rows], labels[rows], key)
        updates, moments = OPTIMIZER.update(gradients, moments)
        return (optax.apply_updates(layers, updates), moments), value

    steps = len(images) // BATCH
    keys = jax.random.split(key, steps + 1)
    rows = jax.random.permutation(keys[0], len(images))[: steps * BATCH].reshape(steps, BATCH)
    state, values = jax.lax.scan(step, state, (rows, keys[1:]))
    return state, values.mean()


def train(epochs: int = 20) -> float:
    """Return the accuracy on held-out images."""
    pixels, digits = load_digits(return_X_y=True)
    parts = train_test_split(pixels / 16, digits, random_state=0)
    images, test_images, labels, test_labels = map(jnp.asarray, parts)
    first, second, *keys = jax.random.split(jax.random.key(0), 2 + epochs)
    layers = [
        (jax.nn.initializers.he_normal()(key, shape), jnp.zeros(shape[1]))
        for key, shape in ((first, (64, HIDDEN)), (second, (HIDDEN, 10)))
    ]
    state = layers, OPTIMIZER.init(layers)
    for number, key in enumerate(keys, 1):
        state, value = epoch(state, images, labels, key)
        print(f"epoch {number:2}: loss {value:.4f}")
    return float(jnp.mean(logits(state[0], test_images).argmax(1) == test_labels))


if __name__ == "__main__":
    print(f"test accuracy {train():.1%}")
