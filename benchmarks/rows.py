"""Losses on rows of classes, written as a user would: for dloss, for PyTorch and for JAX."""

from typing import Any

import jax
import jax.numpy as jnp
import torch
import torch.nn.functional as F
from torch import Tensor

import dloss

GAMMA, CLIP, ENTROPY, Z_LOSS, SMOOTH = 2, 0.2, 0.01, 1e-4, 1e-5


@dloss.rowwise
def focal(xp: Any, z: Any, label: Any) -> Any:
    log_p = xp.pick(xp.log_softmax(z), label)
    return -((1 - xp.exp(log_p)) ** GAMMA) * log_p


def torch_focal(z: Tensor, label: Tensor) -> Tensor:
    loss = F.cross_entropy(z, label, reduction="none")
    return ((1 - torch.exp(-loss)) ** GAMMA * loss).mean()


def jax_focal(z: jax.Array, label: jax.Array) -> jax.Array:
    log_p = jnp.take_along_axis(z, label[:, None], 1)[:, 0] - jax.nn.logsumexp(z, 1)
    return (-((1 - jnp.exp(log_p)) ** GAMMA) * log_p).mean()


@dloss.rowwise
def policy(xp: Any, z: Any, action: Any, old: Any, advantage: Any) -> Any:
    log_p = xp.log_softmax(z)
    ratio = xp.exp(xp.pick(log_p, action) - old)
    gain = xp.minimum(ratio * advantage, xp.clip(ratio, 1 - CLIP, 1 + CLIP) * advantage)
    entropy = -xp.sum(xp.exp(log_p) * log_p)
    return -gain - ENTROPY * entropy + Z_LOSS * xp.logsumexp(z) ** 2


def torch_policy(z: Tensor, action: Tensor, old: Tensor, advantage: Tensor) -> Tensor:
    log_p = z.log_softmax(1)
    ratio = torch.exp(log_p.gather(1, action[:, None])[:, 0] - old)
    gain = torch.minimum(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
    entropy = -(log_p.exp() * log_p).sum(1)
    return (-gain - ENTROPY * entropy + Z_LOSS * z.logsumexp(1) ** 2).mean()


def jax_policy(z: jax.Array, action: jax.Array, old: jax.Array, advantage: jax.Array) -> jax.Array:
    log_sum = jax.nn.logsumexp(z, 1)
    log_p = z - log_sum[:, None]
    ratio = jnp.exp(jnp.take_along_axis(log_p, action[:, None], 1)[:, 0] - old)
    gain = jnp.minimum(ratio * advantage, jnp.clip(ratio, 1 - CLIP, 1 + CLIP) * advantage)
    entropy = -(jnp.exp(log_p) * log_p).sum(1)
    return (-gain - ENTROPY * entropy + Z_LOSS * log_sum**2).mean()


@dloss.rowwise
def _dice_sums(xp: Any, z: Any, label: Any) -> Any:
    p, t = xp.softmax(z), xp.one_hot(label)
    return {"overlap": p * t, "size": p + t, "entropy": -xp.pick(xp.log_softmax(z), label)}


def _dice(overlap: Any, size: Any) -> Any:
    return (1 - (2 * overlap + SMOOTH) / (size + SMOOTH)).mean()


def dice(z: Tensor, label: Tensor) -> Tensor:
    sums = _dice_sums(z, label, axis=1, keep=(0, 1), reduction="sum")
    return _dice(sums["overlap"], sums["size"]) + sums["entropy"].sum() / label.numel()


def torch_dice(z: Tensor, label: Tensor) -> Tensor:
    p, t = z.softmax(1).flatten(2), label.flatten(1)[:, None] == torch.arange(z.shape[1])[:, None]
    return _dice((p * t).sum(2), (p + t).sum(2)) + F.cross_entropy(z, label)


def jax_dice(z: jax.Array, label: jax.Array) -> jax.Array:
    log_p, t = jax.nn.log_softmax(z, 1), jax.nn.one_hot(label, z.shape[1], axis=1)
    p = jnp.exp(log_p)
    return _dice((p * t).sum((2, 3)), (p + t).sum((2, 3))) - (log_p * t).sum(1).mean()
