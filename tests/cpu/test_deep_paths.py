"""Where one path is very long, the CPU kernels pack the paths rather than pad them."""

import numpy as np
import pytest

import dloss
from dloss.cpu.host import Host
from dloss.numpy.bridge import _binder
from tests import contract, table
from tests.numpy.front import front as numpy
from tests.torch.front import front as pytorch

CHAIN = dloss.Tree.huffman(2.0 ** np.arange(70))  # Classes 0 and 1 are 69 deep, and class 69 is 1.
NODES, BITS = CHAIN.paths()


def case(name, target, **options):
    def make(r):
        return table.layer(r, len(target), 3, 69, target=np.array(target), **options)

    return contract.Case("hsigmoid_loss", name, make)


MIXED = [69, 0, -100, 68, 30, 69]
CASES = [
    case("mixed", MIXED, tree=CHAIN),
    case("every path fills its room", [0, 1], tree=CHAIN),
    case("one step is left", [0, 2], tree=CHAIN),
    case("no step", [-100, -100], tree=CHAIN, reduction="sum"),
    case("a table", MIXED, path_table=NODES[[5, 0, 1, 69, 2, 60]], path_code=BITS[:6]),
]


@pytest.mark.parametrize(("front", "case"), [(numpy, c) for c in CASES] + [(pytorch, CASES[0])])
def test_packed_paths_keep_the_contract(front, case):
    contract.check(front, case, "float32")


def test_many_tasks_write_no_more_than_the_steps_that_they_take():
    r = np.random.default_rng(0)
    x, weight = (r.standard_normal((n, 3), np.float32) for n in (2000, 69))
    target = np.where(np.arange(2000) == 700, 0, r.integers(65, 70, 2000))
    op, arrays, options = _binder(dloss.hsigmoid_loss)(
        x, target, weight, weight[:, 0], tree=CHAIN
    ).call
    results = [np.full(shape, 7, dtype) for shape, dtype, _ in op.results(arrays, options)]
    op.cpu.forward(Host(), arrays, results, options)
    steps = (NODES[target] >= 0).sum()
    assert all((saved.ravel()[steps:-1] == 7).all() for saved in results[1:3])

    step = dloss.value_and_grad(dloss.hsigmoid_loss, (0, 2))
    with dloss.backend("formula"):
        true, gradients = step(x, target, weight, weight[:, 0], tree=CHAIN)
    assert results[0] == pytest.approx(true, 1e-6)
    for got, wanted in zip(
        step(x, target, weight, weight[:, 0], tree=CHAIN)[1], gradients, strict=True
    ):
        np.testing.assert_allclose(got, wanted, 0, 1e-5 * abs(wanted).max())


def test_a_fault_in_a_packed_path_is_named():
    x, weight = np.ones((2, 3), np.float32), np.ones((69, 3), np.float32)
    with pytest.raises(IndexError, match=r"target\[1\] is 70"):
        dloss.hsigmoid_loss(x, [3, 70], weight, weight[:, 0], tree=CHAIN)
    with pytest.raises(IndexError, match=r"path_table\[0, 60\] is 60"):
        dloss.hsigmoid_loss(
            x, [0, 0], weight[:60], weight[:60, 0], path_table=NODES[:2], path_code=BITS[:2]
        )
