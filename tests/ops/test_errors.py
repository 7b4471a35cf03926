"""Bad input raises, naming the argument, its value and what was allowed."""

import numpy as np
import pytest

import dloss
from dloss import binary_cross_entropy_with_logits as bce
from dloss import cross_entropy, dropout, hsigmoid_loss, kl_div, nll_loss

X, LABELS, W = np.ones((2, 3)), np.array([0, 1]), np.ones((4, 3))
PATHS = dict(path_table=[[0], [1]], path_code=[[0], [1]])

VALUE_ERRORS = {
    r"target has shape \(3,\); expected \(2, 3\)": lambda: bce(X, X[0]),
    r"pos_weight has shape \(2,\); it must broadcast": lambda: bce(X, X, pos_weight=[1, 2]),
    r"weight has shape \(1, 2, 3\)": lambda: bce(X, X, X[None]),
    "normalize=True takes reduction": lambda: bce(X, X, normalize=True),
    "ignore_index must be between": lambda: bce(X, X, ignore_index=2**24),
    "a float16 target holds": lambda: bce(X, X.astype("float16"), ignore_index=-99999),
    "one of .*'sum'.*, got 'batchmean'": lambda: bce(X, X, reduction="batchmean"),
    r"input has shape \(\)": lambda: cross_entropy(1.0, 0),
    r"target has shape \(3,\); expected \(2,\)": lambda: cross_entropy(X, [0, 1, 2]),
    "class indices are integers": lambda: cross_entropy(X, LABELS * 1.0),
    r"weight has shape \(2,\); expected \(3,\)": lambda: nll_loss(X, LABELS, [1, 2]),
    "label_smoothing must be between 0 and 1, got nan": lambda: cross_entropy(
        X, LABELS, label_smoothing=np.nan
    ),
    "ignore_index is 1, but needs class indices": lambda: cross_entropy(X, X, ignore_index=1),
    r"target has shape \(3, 2\); it must broadcast": lambda: kl_div(X, X.T),
    r"expected \[N, D\]": lambda: hsigmoid_loss(X[0], LABELS, W),
    r"weight has shape \(3, 4\)": lambda: hsigmoid_loss(X, LABELS, W.T),
    "which has at least 9": lambda: hsigmoid_loss(X, LABELS, W, tree=dloss.Tree.complete(10)),
    r"bias has shape \(3,\); expected \(4,\)": lambda: hsigmoid_loss(X, LABELS, W, W[0]),
    "go together": lambda: hsigmoid_loss(X, LABELS, W, path_table=[[0], [1]]),
    "one row a sample": lambda: hsigmoid_loss(X[:1], None, W, **PATHS),
    "clip must be between 0": lambda: hsigmoid_loss(X, LABELS, W, clip=-1),
    "p must be between 0 and 1, got 1.5": lambda: dropout(X, 1.5, training=False),
    "mode must be one of": lambda: dropout(X, mode="upscale"),
    "axis must be between -2 and 1, got 2": lambda: dropout(X, axis=2),
    "seed must be between": lambda: dropout(X, seed=2**64),
    "writable": lambda: dropout(np.broadcast_to(1.0, 5), inplace=True),
}
TYPE_ERRORS = {
    "input has dtype int64; allowed are float32": lambda: bce(LABELS, LABELS),
    "input has dtype complex128": lambda: kl_div(X * 1j, X),
    "target has dtype bool": lambda: cross_entropy(X, [True, False]),
    "target has dtype float64": lambda: nll_loss(X, LABELS * 1.0),
    "ignore_index must be an integer": lambda: nll_loss(X, LABELS, ignore_index=0.5),
    "target must be an array, got NoneType": lambda: hsigmoid_loss(X, None, W),
    "tree must be a dloss.Tree": lambda: hsigmoid_loss(X, LABELS, W, tree=5),
    "p must be a number, got '0.5'": lambda: dropout(X, "0.5"),
    "masked array": lambda: dropout(np.ma.masked_equal(X, 1)),
}
INDEX_ERRORS = {
    r"target\[1\] is 3, out of bounds: allowed are 0 to 2": lambda: cross_entropy(X, [0, 3]),
    r"target\[0\] is 156": lambda: nll_loss(X, np.array([-100, 0]).astype(np.uint8)),
    r"target\[0\] is 0": lambda: cross_entropy(X[:, :0], LABELS),
    r"target\[1\] is 5, out of bounds: allowed are 0 to 4": lambda: hsigmoid_loss(X, [0, 5], W),
    r"path_table\[1, 0\] is 1": lambda: hsigmoid_loss(X, None, W[:1], **PATHS),
}
ERRORS = {ValueError: VALUE_ERRORS, TypeError: TYPE_ERRORS, IndexError: INDEX_ERRORS}


@pytest.mark.parametrize(("error", "message"), [(e, m) for e in ERRORS for m in ERRORS[e]])
def test_bad_input(error, message):
    with pytest.raises(error, match=message) as raised:
        ERRORS[error][message]()
    assert isinstance(raised.value, RuntimeError), "which is what PyTorch's callers catch"
