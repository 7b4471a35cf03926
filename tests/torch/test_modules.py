"""A user changes one import and nothing else."""

import copy
import inspect
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import dloss.torch as L
from tests.torch.calls import CALLS, TREE, assert_same, labels, results

X, T = CALLS["kl_div"].inputs()
WEIGHT = torch.linspace(0.5, 2, 5, dtype=torch.float64)
SHARED = {
    "BCEWithLogitsLoss": (dict(weight=WEIGHT, pos_weight=WEIGHT + 1, reduction="sum"), T),
    "CrossEntropyLoss": (dict(weight=WEIGHT, ignore_index=-100, label_smoothing=0.1), labels(X)),
    "NLLLoss": (dict(weight=WEIGHT, reduction="none"), labels(X)),
    "KLDivLoss": (dict(reduction="batchmean", log_target=True), T),
}
FUNCTIONS = "binary_cross_entropy_with_logits", "cross_entropy", "nll_loss", "kl_div", "dropout"


@pytest.mark.parametrize("name", [*FUNCTIONS, *SHARED, "Dropout"])
def test_signatures_are_pytorchs_with_new_arguments_by_keyword(name):
    def positional(function):
        parameters = inspect.signature(function).parameters.values()
        return [(p.name, p.default) for p in parameters if p.kind != p.KEYWORD_ONLY]

    assert positional(getattr(L, name)) == positional(getattr(F if name in FUNCTIONS else nn, name))


def test_every_other_name_is_pytorchs_own():
    names = [name for name in vars(F) if not name.startswith("__") and name not in L.__all__]
    assert {"linear", "relu", "_canonical_mask"} <= set(names)
    assert [name for name in names if getattr(L, name) is not getattr(F, name)] == []
    assert "relu" in dir(L) and not hasattr(L, "rule")


def test_pickles_still_find_the_linear_losses():
    stored = b"cdloss.torch.linear.functional\nlinear_cross_entropy\n."
    assert pickle.loads(stored) is L.linear_cross_entropy
    assert pickle.loads(pickle.dumps(L.LogProbs)) is L.LogProbs


@pytest.mark.parametrize("name", SHARED)
def test_losses_match_pytorchs_and_share_their_state_dicts(name):
    options, target = SHARED[name]
    ours, theirs = (getattr(library, name)(**options) for library in (L, nn))
    ours.load_state_dict(theirs.state_dict())
    assert isinstance(ours, type(theirs))
    assert_same(*(results(lambda x, m=m: m(x, target), [X]) for m in (ours, theirs)))


@pytest.mark.parametrize(
    "legacy", [dict(size_average=False), dict(reduce=False), dict(reduce=True)]
)
@pytest.mark.filterwarnings("ignore:reduction")
def test_legacy_reductions(legacy):
    for name, (_, target) in zip(FUNCTIONS, SHARED.values(), strict=False):
        with pytest.warns(UserWarning, match="size_average and reduce"):
            assert_same(*(getattr(ops, name)(X, target, **legacy) for ops in (L, F)))


def test_the_legacy_name_of_the_mean():
    assert L.nll_loss(X, labels(X), reduction="elementwise_mean") == L.nll_loss(X, labels(X))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_modules_pickle_and_deep_copy(clone):
    used = [(getattr(L, name)(**options), (X, t)) for name, (options, t) in SHARED.items()]
    used += [
        (L.BCEWithLogitsLoss(reduction="sum", ignore_index=0, normalize=True), (X, T.round())),
        (L.Dropout(0.25, mode="downscale_in_infer", axis=1).eval(), (X,)),
        (L.HSigmoid(5, TREE, clip=0.1).double(), (X, labels(X))),
    ]
    for module, args in used:
        value = module(*args)
        assert_same(clone(module)(*args), value, 0)


def test_dropout_follows_the_seed_and_the_modules_mode():
    module, x = L.Dropout(0.25), torch.ones(100_000)
    torch.manual_seed(1)
    first, second = module(x), module(x)
    torch.manual_seed(1)
    assert torch.equal(module(x), first)
    assert (first == 0).float().mean() == pytest.approx(0.25, abs=0.005)
    assert ((first == 0) & (second == 0)).float().mean() == pytest.approx(0.25**2, abs=0.003)
    assert module.eval()(x) is x
