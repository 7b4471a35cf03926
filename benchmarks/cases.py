"""The work that is timed: forward plus backward, in dloss and in each peer."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
import torch
import torch.nn.functional as F
from torch import Tensor

import dloss
import dloss.torch as L
from benchmarks import HAS_PADDLE, rows
from benchmarks.steps import torch_step
from benchmarks.timing import Step
from dloss import Tree
from dloss.core.checks import dtype_of
from dloss.torch.host import on_huge_pages

OURS, LIMIT, BUILT_IN = "dloss", "the limit", "cross entropy"


class Case(NamedTuple):
    name: str
    steps: Callable[[], dict[str, Step]]  # each returns its value and gradients
    targets: tuple[float, float]  # times the peer's speed: as installed, and at its strongest
    against: str | None = None  # the peer that the targets name, if not the fastest
    comparable: bool = True  # whether the peers' results should equal dloss's
    most: float | None = None  # the target, in times the limit


def torch_steps(
    ours: Any, theirs: Any, *args: Any, upstream: Tensor | None = None
) -> dict[str, Step]:
    compiled = torch.compile(lambda *args: theirs(*args), fullgraph=True, dynamic=False)
    functions = {OURS: ours, "torch eager": theirs, "torch.compile": compiled}
    return {name: torch_step(f, *args, upstream=upstream) for name, f in functions.items()}


def to_jax(a: Tensor) -> jax.Array:
    values = a.detach().float() if a.is_floating_point() else a
    return jnp.array(values.numpy(), dtype_of(a) if a.is_floating_point() else "int32")


def jax_step(loss: Callable[..., jax.Array], *args: Tensor, wrt: tuple[int, ...] = (0,)) -> Step:
    run, arrays = jax.jit(jax.value_and_grad(loss, wrt)), [to_jax(a) for a in args]
    return lambda: jax.tree.leaves(jax.block_until_ready(run(*arrays)))


def mapped(like: Tensor) -> Tensor:
    return on_huge_pages(torch.empty_like(like)).zero_()


def limit(*inputs: Tensor) -> Step:
    """Read each input once, and write one array of their size into memory that is mapped."""
    # PyTorch moves float32 at the memory's speed.
    words = [a.detach().as_strided((a.numel(),), (1,)).view(torch.float32) for a in inputs]
    return partial(torch.neg if len(words) == 1 else torch.add, *words, out=mapped(words[0]))


def bce(*shape: int) -> dict[str, Step]:
    x, y = (3 * torch.randn(shape)).requires_grad_(), torch.rand(shape).round()
    steps = torch_steps(
        L.binary_cross_entropy_with_logits, F.binary_cross_entropy_with_logits, x, y
    )
    steps["JAX"] = jax_step(lambda x, y: optax.sigmoid_binary_cross_entropy(x, y).mean(), x, y)
    return steps | {LIMIT: limit(x, y)}


def focal(*shape: int, gamma: float = 2) -> dict[str, Step]:
    def theirs(x: Tensor, y: Tensor) -> Tensor:  # by torchvision's definition
        p, entropy = x.sigmoid(), F.binary_cross_entropy_with_logits(x, y, reduction="none")
        miss = 1 - (p * y + (1 - p) * (1 - y))
        return ((0.25 * y + 0.75 * (1 - y)) * miss**gamma * entropy).mean()

    x, y = (3 * torch.randn(shape)).requires_grad_(), torch.rand(shape).round()
    steps = torch_steps(partial(L.sigmoid_focal_loss, gamma=gamma, reduction="mean"), theirs, x, y)
    in_optax = partial(optax.sigmoid_focal_loss, alpha=0.25, gamma=gamma)
    steps["JAX"] = jax_step(lambda x, y: in_optax(x, y).mean(), x, y)
    return steps | {LIMIT: limit(x, y)}


def poisson(xp: Any, x: Any, y: Any, *, scale: float = 1.0) -> Any:
    return scale * (xp.exp(x) - y * x)


def own(loss: Callable[..., Any], stock: Callable[..., Tensor], *shape: int) -> dict[str, Step]:
    """A user's loss. PyTorch runs its own operator for it, and JAX the same source."""
    x, y = torch.randn(shape, requires_grad=True), torch.poisson(torch.ones(shape))
    steps = torch_steps(dloss.pointwise(loss), stock, x, y)
    steps["JAX"] = jax_step(lambda x, y: loss(jnp, x, y).mean(), x, y)
    return steps | {LIMIT: limit(x, y)}


def cross_entropy(*shape: int, dtype: torch.dtype = torch.float32) -> dict[str, Step]:
    x = (3 * torch.randn(shape)).to(dtype).requires_grad_()
    labels = torch.randint(shape[1], (shape[0], *shape[2:]))
    theirs = partial(optax.softmax_cross_entropy_with_integer_labels, axis=1)
    steps = torch_steps(L.cross_entropy, F.cross_entropy, x, labels)
    steps["JAX"] = jax_step(lambda x, labels: theirs(x, labels).mean(), x, labels)
    return steps | {LIMIT: limit(x)}


def own_rows(name: str, *shape: int) -> dict[str, Step]:
    """A user's row loss. The focal loss runs beside dloss's cross entropy too."""
    x = (3 * torch.randn(shape)).requires_grad_()
    args = [x, torch.randint(shape[1], (shape[0], *shape[2:]))]
    if name == "policy":  # The old policy is near, so that some ratios are clipped and some not.
        log_p = -F.cross_entropy(x.detach(), args[1], reduction="none")
        args += log_p + 0.2 * torch.randn(shape[0]), torch.randn(shape[0])
    steps = torch_steps(getattr(rows, name), getattr(rows, f"torch_{name}"), *args)
    steps["JAX"] = jax_step(getattr(rows, f"jax_{name}"), *args)
    if name == "focal":
        steps[BUILT_IN] = torch_step(L.cross_entropy, *args)
    return steps | {LIMIT: limit(x)}


def _images(*shape: int) -> tuple[Tensor, Tensor]:
    return (3 * torch.randn(shape)).requires_grad_(), torch.randint(shape[1], shape[:1] + shape[2:])


def dice(*shape: int) -> dict[str, Step]:
    from monai.losses import DiceCELoss

    x, labels = _images(*shape)
    steps = torch_steps(
        partial(dloss.losses.dice_loss, cross_entropy=1), rows.torch_dice, x, labels
    )
    steps["MONAI"] = torch_step(DiceCELoss(to_onehot_y=True, softmax=True), x, labels[:, None])
    return steps | {LIMIT: limit(x)}


def softmax_focal(*shape: int) -> dict[str, Step]:
    x, labels = _images(*shape)
    steps = torch_steps(dloss.losses.softmax_focal_loss, rows.torch_focal, x, labels)
    return steps | {LIMIT: limit(x)}


def asymmetric(*shape: int) -> dict[str, Step]:
    def theirs(x: Tensor, y: Tensor) -> Tensor:  # by timm's definition
        p = x.sigmoid()
        q = (1 - p + 0.05).clamp(max=1)
        entropy = y * p.clamp(min=1e-8).log() + (1 - y) * q.clamp(min=1e-8).log()
        return -(entropy * (1 - p * y - q * (1 - y)) ** (y + 4 * (1 - y))).sum()

    x, y = (2 * torch.randn(shape) - 2).requires_grad_(), (torch.rand(shape) < 0.01).float()
    return torch_steps(dloss.losses.asymmetric_loss, theirs, x, y) | {LIMIT: limit(x, y)}


def regression(name: str, *shape: int) -> dict[str, Step]:
    x, y = torch.randn(shape, requires_grad=True), torch.randn(shape)
    return torch_steps(getattr(L, name), getattr(F, name), x, y) | {LIMIT: limit(x, y)}


def sequence_cross_entropy(batch: int, length: int, classes: int) -> dict[str, Step]:
    x = (3 * torch.randn(batch, length, classes)).requires_grad_()
    steps = torch_steps(
        lambda x, labels: L.cross_entropy(x.transpose(1, 2), labels),
        lambda x, labels: F.cross_entropy(x.transpose(1, 2), labels),
        x,
        torch.randint(classes, (batch, length)),
    )
    return steps | {LIMIT: limit(x)}


def kl(*shape: int) -> dict[str, Step]:
    x, t = torch.randn(shape).log_softmax(1).requires_grad_(), torch.randn(shape).softmax(1)
    steps = torch_steps(*(partial(m.kl_div, reduction="batchmean") for m in (L, F)), x, t)
    steps["JAX"] = jax_step(lambda x, t: optax.losses.kl_divergence(x, t).mean(), x, t)
    return steps | {LIMIT: limit(x, t)}


def dropout(*shape: int, p: float) -> dict[str, Step]:
    x, g = torch.randn(shape, requires_grad=True), torch.randn(shape)

    @jax.jit
    def in_jax(key: jax.Array, x: jax.Array, g: jax.Array) -> tuple[jax.Array, ...]:
        kept = jax.random.bernoulli(key, 1 - p, x.shape)
        out, pullback = jax.vjp(lambda x: jnp.where(kept, x / (1 - p), 0), x)
        return out, *pullback(g)

    steps = torch_steps(partial(L.dropout, p=p), partial(F.dropout, p=p), x, upstream=g)
    arrays, passes = (jax.random.key(0), to_jax(x), to_jax(g)), (limit(x), limit(g))
    steps["JAX"] = lambda: jax.block_until_ready(in_jax(*arrays))
    return steps | {LIMIT: lambda: [move() for move in passes]}


def paddle_hsigmoid(x: Tensor, labels: Tensor, weight: Tensor, bias: Tensor) -> Step:
    import paddle

    leaves = [
        paddle.to_tensor(a.detach().numpy(), stop_gradient=False)
        for a in (x, weight, bias[:, None])
    ]
    column, classes = paddle.to_tensor(labels[:, None].numpy()), len(weight) + 1

    def step() -> Sequence[Any]:
        loss = paddle.nn.functional.hsigmoid_loss(leaves[0], column, classes, *leaves[1:]).mean()
        return [loss, *paddle.grad(loss, leaves)]

    return step


def hsigmoid(samples: int, width: int, classes: int) -> dict[str, Step]:
    x, labels = torch.randn(samples, width, requires_grad=True), torch.randint(classes, (samples,))
    weight = (torch.randn(classes - 1, width) / width**0.5).requires_grad_()
    bias = torch.randn(classes - 1, requires_grad=True)
    table, code = map(torch.from_numpy, Tree.complete(classes).paths())
    nodes, bits, live = (
        table.clamp(min=0)[labels],
        code[labels].float(),
        (table >= 0)[labels].float(),
    )

    def gather_and_bmm(x: Tensor, labels: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        z = torch.bmm(F.embedding(nodes, weight), x[:, :, None])[..., 0] + bias[nodes]
        return F.binary_cross_entropy_with_logits(z, bits, live, reduction="sum") / samples

    def in_jax(x: Any, weight: Any, bias: Any, nodes: Any, bits: Any, live: Any) -> jax.Array:
        z = jnp.einsum("nld,nd->nl", weight[nodes], x) + bias[nodes]
        return (optax.sigmoid_binary_cross_entropy(z, bits) * live).sum() / samples

    visited, features, rows = nodes.unique(), x.detach(), weight.detach()
    bags = torch.arange(0, len(visited), 64)

    gradients = mapped(features), mapped(rows)

    def moves() -> object:
        reads = features.sum(), F.embedding_bag(visited, rows, bags, mode="sum")
        return reads, [gradient.zero_() for gradient in gradients]

    steps = torch_steps(L.hsigmoid_loss, gather_and_bmm, x, labels, weight, bias)
    steps["JAX"] = jax_step(in_jax, x, weight, bias, nodes, bits, live, wrt=(0, 1, 2))
    if HAS_PADDLE:
        steps["Paddle"] = paddle_hsigmoid(x, labels, weight, bias)
    return steps | {LIMIT: moves}


SQUARE = 4096, 4096
CASES = [
    Case("BCE 4096×4096", partial(bce, *SQUARE), (3.5, 3), most=1.3),
    Case("cross entropy 1024×50257", partial(cross_entropy, 1024, 50257), (4, 3), most=1.3),
    Case("KL 512×32000", partial(kl, 512, 32000), (3, 3), most=1.3),
    Case("focal loss 4096×4096", partial(focal, *SQUARE), (2.5, 1.5), most=1.3),
    Case("focal loss 4096×4096, gamma 1.5", partial(focal, *SQUARE, gamma=1.5), (2.5, 1.5)),
    Case("dropout 4096×4096", partial(dropout, *SQUARE, p=0.1), (12, 8), None, False, 1.3),
    Case(
        "hsigmoid 8192×256, 100,000 classes",
        partial(hsigmoid, 8192, 256, 100_000),
        (5, 5),
        most=1.3,
    ),
    *(
        Case(f"{name} {'×'.join(map(str, shape))}", partial(work, *shape), (target, target))
        for name, work, target in [
            ("Dice with cross entropy", dice, 8),
            ("softmax focal", softmax_focal, 5),
        ]
        for shape in [(2, 14, 96, 96, 96), (8, 21, 256, 256)]
    ),
    Case("asymmetric loss 4096×10000", partial(asymmetric, 4096, 10000), (5, 5)),
    *(
        Case(f"{name} 4096×4096", partial(regression, name, *SQUARE), (1, 1), most=1.3)
        for name in ("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss")
    ),
    Case(
        "a user's Poisson 4096×4096", partial(own, poisson, F.poisson_nll_loss, *SQUARE), (2.5, 1.5)
    ),
    Case("a user's softmax focal 1024×32000", partial(own_rows, "focal", 1024, 32000), (5, 5)),
    Case("a user's policy loss 1024×32000", partial(own_rows, "policy", 1024, 32000), (5, 5)),
    Case("a user's Dice 8×21×256×256", partial(own_rows, "dice", 8, 21, 256, 256), (8, 8)),
    Case("BCE 256×1000", partial(bce, 256, 1000), (2, 2)),
    Case("cross entropy 256×1000", partial(cross_entropy, 256, 1000), (2, 2)),
    Case("cross entropy 65536×10", partial(cross_entropy, 65536, 10), (1.5, 1.5)),
    Case("cross entropy 8×21×256×256", partial(cross_entropy, 8, 21, 256, 256), (1.5, 1.5)),
    Case("BCE 32×10", partial(bce, 32, 10), (0.5, 0.5), "torch eager"),
    Case("cross entropy 32×10", partial(cross_entropy, 32, 10), (0.5, 0.5), "torch eager"),
    Case("KL 32×10", partial(kl, 32, 10), (0.5, 0.5), "torch eager"),
    Case("dropout 32×10", partial(dropout, 32, 10, p=0.1), (0.5, 0.5), "torch eager", False),
    Case("hsigmoid 32×10, 10 classes", partial(hsigmoid, 32, 10, 10), (0.5, 0.5), "torch eager"),
    *(
        Case(
            f"cross entropy 1024×50257 {name}",
            partial(cross_entropy, 1024, 50257, dtype=getattr(torch, name)),
            (3, 3),
        )
        for name in ("bfloat16", "float16")
    ),
    Case(
        "cross entropy 8×128×8000 transposed",
        partial(sequence_cross_entropy, 8, 128, 8000),
        (1, 1),
        "torch eager",
    ),
]
