"""What the stored files hold, and how each is run, both when it is written and when it is read.

The pickles name the classes here, so those must keep their names.
"""

import gzip
import io
from pathlib import Path

import numpy as np
import torch

import dloss
import dloss.torch as L
from dloss import losses

DATA = Path(__file__).parent / "data"
COUNTS = [40, 1, 9, 2, 17]
X = 2 * torch.cos(torch.arange(30.0) ** 2).view(6, 5)
LABELS = torch.tensor([3, 0, -100, 4, 1, 2])
TOKENS = torch.tensor([[3, 9, 1, 12, 7, 5], [2, 2, 11, 0, 4, 8]])
# What the stored graphs of named losses take. The first four have gradients.
INPUTS = dict(
    x=X, t=X.flip(0).softmax(1), w=torch.linspace(0.5, 2, 5), head=X[1:].sin(), y=LABELS,
    rate=torch.tensor(0.25),
)  # fmt: skip


class Holder(torch.nn.Module):
    """A user's module that keeps dloss's functions as attributes."""

    def __init__(self):
        super().__init__()
        self.student, self.teacher = torch.nn.Linear(5, 5), torch.nn.Linear(5, 5)
        self.tree = dloss.Tree.huffman(COUNTS)
        self.bce, self.kl, self.nll = L.binary_cross_entropy_with_logits, L.kl_div, L.nll_loss
        self.ce, self.hsigmoid, self.drop = L.cross_entropy, L.hsigmoid_loss, L.dropout
        self.linear_ce, self.log_probs = L.linear_cross_entropy, L.linear_log_probs
        self.distil, self.linear_distil = L.distillation_loss, L.linear_distillation_loss

    def forward(self, x, y):
        (w, b), (v, c) = self.student.parameters(), self.teacher.parameters()
        z, t = self.student(x), self.teacher(x)
        return (
            self.bce(z, t.sigmoid(), pos_weight=c.exp()),
            self.kl(z, t.softmax(1), reduction="batchmean"),
            self.nll(z, y, c.exp()),
            self.ce(z, y, label_smoothing=0.1, reduction="none"),
            self.hsigmoid(x, y, w[:4], b[:4], tree=self.tree, clip=1.5),
            self.drop(z, 0.3, seed=7),
            self.distil(z, t, divergence="jensen_shannon", temperature=2.0, mask=y >= 0),
            self.linear_ce(x, w, y, linear_bias=b, softcap=3.0, z_loss=0.1),
            *self.log_probs(x, w, y, logit_scale=0.5)[:3],
            self.linear_distil(x, w, x, v, student_bias=b, divergence="reverse_kl"),
        )


class Layers(torch.nn.Module):
    """Every module of `dloss.torch`."""

    def __init__(self):
        super().__init__()
        weight, tree = torch.linspace(0.5, 2, 5), dloss.Tree.huffman(COUNTS)
        self.drop = L.Dropout(0.25, mode="downscale_in_infer", axis=1).eval()
        self.soft = torch.nn.ModuleList(
            [
                L.BCEWithLogitsLoss(weight, reduction="sum", ignore_index=0, normalize=True),
                L.KLDivLoss(reduction="batchmean", log_target=True),
            ]
        )
        self.hard = torch.nn.ModuleList(
            [
                L.CrossEntropyLoss(weight, label_smoothing=0.1),
                L.NLLLoss(weight, reduction="none"),
                L.HSigmoid(5, 5, bias=False),
                L.HSigmoid(5, tree, reduction="none", clip=1.0),
                L.HSigmoid(5, tree, sparse=True),
            ]
        )

    def forward(self, x, y):
        x = self.drop(x)
        return *(f(x, X.relu() / 2) for f in self.soft), *(f(x, y) for f in self.hard)


@dloss.pointwise
def _ranked(xp, x, ids, others, weight, *, margin, rate=0.25):
    each = xp.where(ids == others, x * (1 - rate), xp.softplus(x - margin * margin))
    return each, weight != 0 if rate < 1 else weight > 0


class Custom(torch.nn.Module):
    """A pointwise loss of integers, a mask and a learnt number, beside a head with each tree."""

    def __init__(self):
        super().__init__()
        self.margin = torch.nn.Parameter(torch.tensor(0.75))
        self.complete, self.huffman = L.HSigmoid(5, 5), L.HSigmoid(5, dloss.Tree.huffman(COUNTS))

    def forward(self, x, y):
        own = _ranked(x, y[:, None], torch.arange(5), X.relu(), margin=self.margin)
        return own, self.complete(x, y), self.huffman(x, y), self.huffman.log_prob(x)


def utterances(x):
    """Scores of two utterances for CTC and for the transducer, then their labels and lengths."""
    frames = x.view(3, 2, 5)
    joint = frames.transpose(0, 1)[:, :, None] * x[:3]
    return frames, joint, torch.tensor([[1, 3], [2, 0]]), torch.tensor([3, 2]), torch.tensor([2, 1])


class AllLayers(Layers):
    """With the modules that came in the second release, and a pointwise loss as an attribute."""

    def __init__(self):
        super().__init__()
        self.ctc, self.rnnt = L.CTCLoss(4, "sum", zero_infinity=True), L.RNNTLoss(4, 0.25, "none")
        self.head = L.LinearCrossEntropyLoss(
            5, 5, bias=True, weight=X[0].exp(), label_smoothing=0.1
        )
        self.ranked = _ranked

    def forward(self, x, y):
        frames, joint, *words = utterances(x)
        own = self.ranked(x, y[:, None], torch.arange(5), X.relu(), margin=0.5)
        speech = self.ctc(frames, *words), self.rnnt(joint, *words)
        return *super().forward(x, y), *speech, self.head(x, y), own


@dloss.rowwise(per_class=["prior"])
def _adjusted(xp, z, label, prior, *, tau=0.5):
    log_p = xp.log_softmax(z + tau * xp.lgamma(1 + xp.exp(prior)))
    return xp.sum(xp.exp(log_p) * xp.erf(z)) - xp.pick(log_p, label)


class Rows(torch.nn.Module):
    """The third release's losses, on a linear layer that may be deferred."""

    def __init__(self):
        super().__init__()
        self.head, self.own = torch.nn.Linear(5, 5), _adjusted
        self.dice, self.focal = losses.dice_loss, losses.softmax_focal_loss
        self.margin, self.asymmetric = losses.margin_cross_entropy, losses.asymmetric_loss
        self.regression = torch.nn.ModuleList(
            [L.MSELoss(), L.L1Loss(), L.SmoothL1Loss(beta=0.5), L.HuberLoss(delta=2.0)]
        )

    def forward(self, x, y):
        z, (w, b) = self.head(x), self.head.parameters()
        return (
            self.own(z, y, b, tau=0.25),
            self.focal(z, y, gamma=1.5),
            self.margin.linear(x / 5, w / 2, y),
            self.dice(x.t()[None], y[None], cross_entropy=1.0),
            self.asymmetric(x, X > 1),
            *(f(x, X.flip(0)) for f in self.regression),
        )


def _with_gradients(values, leaves):
    total = sum(
        (v * torch.cos(i + torch.arange(v.numel())).view(v.shape)).sum()
        for i, v in enumerate(values)
    )
    return [a.detach().to_dense() for a in (*values, *torch.autograd.grad(total, leaves))]


def _parameters(module):
    return [p for _, p in sorted(module.named_parameters())]


def run(module):
    """The values, then the gradients of the input and of each parameter."""
    x = X.clone().requires_grad_()
    values = module(x, LABELS)
    values = values if isinstance(values, tuple) else (values,)
    return _with_gradients(values, [x, *_parameters(module)])


def run_tree(tree):
    weight = np.cos(np.arange(5.0 * tree.num_nodes)).reshape(-1, 5)
    step = dloss.value_and_grad(dloss.hsigmoid_loss, (0, 2))
    loss, gradients = step(X.numpy(), LABELS.numpy(), weight, tree=tree)
    return [loss, *gradients]


def run_language_model(model):
    return _with_gradients([model(TOKENS, labels=TOKENS).loss], _parameters(model))


def run_paddle(layer):
    import paddle

    x = paddle.to_tensor(X.numpy(), stop_gradient=False)
    loss = layer(x, paddle.to_tensor(LABELS.numpy() % 5)[:, None])
    return [a.numpy() for a in (loss, *paddle.grad((loss * loss).sum(), [x, *layer.parameters()]))]


def run_onnx(path):
    import onnxruntime

    weight = np.cos(np.arange(20, dtype=np.float32)).reshape(4, 5)
    feeds = dict(x=X.numpy(), y=LABELS.numpy(), w=weight, g=np.array(-1.5, np.float32))
    return onnxruntime.InferenceSession(path).run(None, feeds)


def run_named(function, *inputs):
    """For each name that `function` returns: the value, then the gradient of each input it uses."""
    leaves = [a.detach().requires_grad_() for a in inputs[:4]]
    results = {}
    for name, value in function(*leaves, *inputs[4:]).items():
        upstream = torch.cos(2.0 + torch.arange(value.numel())).view(value.shape)
        found = torch.autograd.grad(value, leaves, upstream, retain_graph=True, allow_unused=True)
        results[name] = [value.detach(), *(a for a in found if a is not None)]
    return results


def unzipped(name):
    return io.BytesIO(gzip.decompress((DATA / "operators" / f"{name}.gz").read_bytes()))
