"""Use dloss.torch as if PyTorch lacked some private names, and print how each use ends.

PyTorch needs those names itself, so they stay. Instead `private.py` is made to ask for others that
no release has. Each set of names gets a forked process, which imports dloss.torch anew.
"""

import importlib.machinery
import json
import os
import sys
import warnings

import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import dloss

X = torch.linspace(-2, 3, 20).cos().reshape(4, 5)
LABELS = torch.tensor([0, 3, -100, 1])
TREE = dloss.Tree.huffman([9, 1, 1, 4, 2])


def loss_by(ops):
    return lambda x: ops.cross_entropy(x, LABELS, reduction="none", label_smoothing=0.25)


def with_gradient(function):
    x = X.clone().requires_grad_()
    value = function(x)
    return value, *torch.autograd.grad(value, x, X.flatten()[: value.numel()].view(value.shape))


def eager(ops):
    strided = with_gradient(lambda x: ops.kl_div(x, X[0].exp(), reduction="sum"))
    return with_gradient(loss_by(ops)), with_gradient(loss_by(ops)), strided


def forward_mode(ops):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(loss_by(ops)(forward_ad.make_dual(X, X * X))).tangent


def transforms(ops):
    return torch.func.jacrev(loss_by(ops))(X), torch.vmap(loss_by(ops))(torch.stack([X, -X]))


def virtual_tensors(ops):
    zeros = torch._efficientzerotensor(X.shape)
    batched = torch.autograd.functional.jacobian(loss_by(ops), X, vectorize=True)
    return loss_by(ops)(zeros if ops is not F else X * 0), batched


def recorded(ops):
    return make_fx(loss_by(ops))(X * 2)(X), torch.jit.trace(loss_by(ops), X * 2)(X)


def compiled(ops):
    def step(x, smoothing):
        return ops.cross_entropy(ops.dropout(x, 1e-12), LABELS, label_smoothing=smoothing)

    if ops is not F:
        step = torch.compile(step, fullgraph=True, backend="aot_eager", dynamic=True)
    return with_gradient(lambda x: step(x, 0.25))


def layer(ops):
    """Its tree survives a move and a load, and an export and vmap find it."""
    weight = X[:, :3].contiguous()
    if ops is F:
        return [
            torch.tensor(
                dloss.hsigmoid_loss(weight.numpy(), LABELS.numpy(), weight.numpy(), tree=TREE)
            )
        ] * 3
    first, second = ops.HSigmoid(3, TREE, bias=False), ops.HSigmoid(3, 5, bias=False)
    first.weight.data = weight
    second.double().float().load_state_dict(first.state_dict())
    mapped = torch.vmap(second, (0, None))(weight[None], LABELS)[0]
    exported = torch.export.export(second, (weight, LABELS)).module()
    return [second(weight, LABELS), mapped, exported(weight, LABELS)]


def fx(ops):
    module = torch.nn.Sequential((torch.nn if ops is F else ops).Dropout(0.5))
    return torch.fx.symbolic_trace(module).eval()(X)


def patched(ops):
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=7, n_embd=8, n_layer=1, n_head=1)).eval()
    if ops is not F:
        model = importlib.import_module("dloss.transformers").patch(model)
    loss = model(LABELS.clamp(0)[None], labels=LABELS[None]).loss
    return loss, *torch.autograd.grad(loss, model.lm_head.weight)


def exported_to_onnx(ops):
    class Loss(torch.nn.Module):
        def forward(self, x):
            return loss_by(ops)(x)

    return Loss()(X) if ops is F else torch.onnx.export(Loss().eval(), (X,), verbose=False)(X)[0]


def outcome(use, ops, wanted):
    try:
        got = use(ops)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    try:
        torch.testing.assert_close(got, wanted, rtol=1e-5, atol=1e-7)
    except AssertionError as error:
        return f"wrong: {error}"
    return "right"


def import_without(names):
    loader, get_code = (
        importlib.machinery.SourceFileLoader,
        importlib.machinery.SourceFileLoader.get_code,
    )

    def renamed(self, module):
        if module != "dloss.torch.private":
            return get_code(self, module)
        source = self.get_source(module)
        for name in names:
            assert f'"{name}"' in source
            source = source.replace(f'"{name}"', f'"{name}_gone"')
        return compile(source, self.path, "exec")

    loader.get_code = renamed
    return importlib.import_module("dloss.torch")


def main(trials):
    """Each trial is the names to take away, and the uses to try."""
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    # The compiler is slow to start, so it does that once for all the children.
    with_gradient(torch.compile(torch.sin, backend="aot_eager"))
    wanted = {use: globals()[use](F) for use in {use for _, uses in trials for use in uses}}
    for names, uses in trials:
        if child := os.fork():
            assert os.waitpid(child, 0)[1] == 0, names
            continue
        ops = import_without(names)
        found = {use: outcome(globals()[use], ops, wanted[use]) for use in uses}
        print(json.dumps(found), flush=True)
        os._exit(0)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
