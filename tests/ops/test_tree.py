import collections
import heapq
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dloss import Tree


def listed(tree):
    return [a.tolist() for a in tree.paths()]


def test_the_complete_tree_is_numbered_as_paddles():
    assert listed(Tree.complete(3)) == [[[0, -1], [0, 1], [0, 1]], [[1, 0], [0, 0], [0, 1]]]


@given(st.lists(st.integers(0, 1000), min_size=2, max_size=60))
def test_huffman_trees_are_optimal_and_survive_every_round_trip(counts):
    heap, least = sorted(counts), 0
    while len(heap) > 1:
        joined = heapq.heappop(heap) + heapq.heappop(heap)
        heapq.heappush(heap, joined)
        least += joined
    tree = Tree.huffman(counts)
    assert (tree.paths()[0] >= 0).sum(1) @ counts == least
    copies = Tree.from_paths(*tree.paths()), Tree.from_array(tree.to_array())
    for copy in *copies, pickle.loads(pickle.dumps(tree)):
        assert listed(copy) == listed(tree)


def test_counts_and_paths_may_be_any_iterable():
    counter, wanted = collections.Counter("abracadabra"), listed(Tree.huffman([5, 2, 2, 1, 1]))
    for counts in counter.values(), (counter[c] for c in counter), map(counter.get, counter):
        assert listed(Tree.huffman(counts)) == wanted
    assert listed(Tree.from_paths(*map(iter, wanted))) == wanted
    for unordered in counter, {5, 2, 1}:
        with pytest.raises(TypeError, match="in the order of the labels"):
            Tree.huffman(unordered)


def test_classes_that_never_occur_stay_shallow():
    assert Tree.huffman(np.zeros(1024)).depth == 10


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Tree.from_paths([[0, 1], [0, 1]], [[0, 1], [0, 1]]), "0 and 1 have duplicate"),
        (lambda: Tree.from_paths([[0, -1], [0, 1]], [[1, 0], [1, 1]]), "class 0 is a prefix"),
        (lambda: Tree.from_paths([[-1], [0]], [[0], [1]]), "class 0 is empty"),
        (lambda: Tree.from_paths([[2**40], [2**40]], [[0], [1]]), "out of range"),
        (lambda: Tree.from_paths([[0], [1]], [[0], [1]]), "starts at node 1"),
        (lambda: Tree.from_paths([[0, 1], [0, 1]], [[0, 0], [1, 1]]), "two places"),
        (lambda: Tree.from_paths([[0, 1], [0, 2]], [[0, 0], [0, 1]]), "two different children"),
        (lambda: Tree.from_paths([[0], [0]], [[0, 1]]), "code has shape"),
        (lambda: Tree.huffman([3, -1]), r"counts\[1\] is -1"),
        (lambda: Tree.huffman([np.nan, 1]), r"counts\[0\] is nan"),
        (lambda: Tree.huffman([1]), "C >= 2"),
        (lambda: Tree.complete(1), "num_classes must be between 2"),
        (lambda: Tree.from_array([1, 2, 2, 0, 1, 3]), "cycle"),
        (lambda: Tree.from_array([1, 2, -1, 0, 9]), "out of range"),
    ],
)
def test_a_malformed_tree_is_refused_with_the_cause(make, cause):
    with pytest.raises(ValueError, match=cause):
        make()
