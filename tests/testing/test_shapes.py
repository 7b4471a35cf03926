"""Which other shapes a function gets, and which memory formats."""

import ctypes
import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F

from dloss.testing import UsageError, assert_gradients, check_gradients
from tests.testing.test_reach import function, shown


def shapes_seen(fn, *args, **options):
    """The report, and the shapes of the first argument. Only the given one reaches `fn`."""
    seen = set()

    def guarded(x, *others):
        seen.add(tuple(x.shape))
        assert x.shape == args[0].shape
        return fn(x, *others)

    return check_gradients(guarded, *args, **options), seen


HIDDEN = types.SimpleNamespace(labels=torch.tensor([[1, 2], [3, 4]]))


def ctc(x, labels):
    return F.ctc_loss(x, labels, [7, 7], [2, 2], reduction="sum")


def copied(x, out):
    """A native kernel, which has its size from elsewhere."""
    x = x.contiguous()
    ctypes.memmove(out.data_ptr(), x.data_ptr(), 70 * x.itemsize)
    return out


def zeros(x):
    return torch.zeros(x.shape, dtype=x.dtype)


def through_numpy(x):
    return x.detach().double().numpy()


UNSAFE = {
    "labels in an object": lambda x: ctc(x, HIDDEN.labels),
    "literal labels": lambda x: ctc(x, torch.tensor([[1, 2], [3, 4]])),
    "labels made inside": lambda x: ctc(x, torch.arange(1, 5).view(2, 2)),
    "a kernel into empty": function(lambda x: copied(x, x.new_empty(x.shape)), lambda g, x: -g),
    "a kernel into zeros": function(lambda x: copied(x, zeros(x)), lambda g, x: -g),
    "a backward kernel": function(torch.neg, lambda g, x: copied(g, zeros(g))),
    "a number from outside": function(
        torch.neg, lambda g, x: g * abs(through_numpy(x)).max().item()
    ),
}


@pytest.mark.parametrize("name", UNSAFE)
def test_what_might_crash_gets_only_the_given_shapes(name):
    report, seen = shapes_seen(UNSAFE[name], torch.randn(7, 2, 5))
    assert report.findings and seen == {(7, 2, 5)}
    assert any("resize=True" in note for note in report.notes)


def test_a_reference_that_might_crash_counts_too():
    kernel = function(lambda x: copied(x, zeros(x)), lambda g, x: g)
    report, seen = shapes_seen(torch.neg, torch.randn(7, 2, 5), like=kernel)
    assert report.findings and seen == {(7, 2, 5)}


def test_labels_in_a_closure_keep_their_classes_even_with_resize():
    def loss(x):
        classes.add(x.shape[-1])
        return x.gather(1, labels) * x.detach()[:, :1]

    classes, labels = set(), torch.tensor([[4], [3]])
    assert check_gradients(loss, torch.randn(2, 5), resize=True).findings
    assert classes == {5}


def test_resize_decides_for_what_cannot_be_traced():
    def pullback(g, x):
        return g * np.cos(x) * (np.arange(len(x)) < len(x) // 4 * 4)

    check = functools.partial(check_gradients, np.sin, np.linspace(-1, 1, 8), pullback=pullback)
    assert check().ok and check(resize=True).findings[0].case.startswith("a ragged size")
    assert shapes_seen(lambda x: x * x.detach(), torch.randn(4), resize=False)[1] == {(4,)}
    with pytest.raises(UsageError, match="resize"):
        check(resize="no")


def test_jax_is_resized_unless_it_calls_out():
    def sine(x):
        return jax.pure_callback(np.sin, x, jax.lax.stop_gradient(x))

    x = jnp.linspace(0.5, 2, 4)
    assert len(shapes_seen(lambda x: x * jax.lax.stop_gradient(x), x)[1]) > 1
    report, seen = shapes_seen(lambda x: x * sine(x), x)
    assert report.findings and seen == {(4,)}


def as_stored(x):
    return x.as_strided(x.shape, x.contiguous().stride())


def is_channels_last(x):
    return x.ndim > 2 and x.movedim(1, -1).is_contiguous()


@pytest.mark.parametrize(
    ("shape", "skips_the_copy"),
    [
        ((2, 3, 4, 5), lambda x, g: is_channels_last(x)),
        ((2, 3, 2, 3, 2), lambda x, g: is_channels_last(x)),
        ((2, 3, 4, 5), lambda x, g: is_channels_last(x) and is_channels_last(g)),
        ((2, 3, 4, 5), lambda x, g: is_channels_last(x) and g.is_contiguous()),
        ((2, 3, 4, 5), lambda x, g: x.mT.is_contiguous()),
        ((2, 3, 4), lambda x, g: x.permute(2, 1, 0).is_contiguous()),
        ((3, 4), lambda x, g: x.stride(-1) == 1),
    ],
    ids=["2d", "3d", "upstream too", "not upstream", "matrices", "column-major", "padded rows"],
)
def test_a_memory_format_that_is_read_as_contiguous(shape, skips_the_copy):
    def backward(g, x):
        return 2 * g * as_stored(x if skips_the_copy(x, g) else x.contiguous())

    assert shown(function(torch.square, backward), torch.randn(shape)) == "strides"


def test_one_inputs_format_taken_for_anothers():
    def backward(g, a, b):
        mixed = is_channels_last(a) and b.is_contiguous()
        return g * (b.as_strided(a.shape, a.stride()) if mixed else b), g * a

    (finding,) = check_gradients(
        function(torch.mul, backward), *torch.randn(2, 2, 3, 2, 2)
    ).findings
    assert finding.cause == "strides" and "only arg0 is channels_last" in finding.message


def test_operators_with_a_path_for_channels_last_pass():
    nn = torch.nn
    assert_gradients(nn.Sequential(nn.Conv2d(2, 3, 2), nn.AvgPool2d(2)), torch.randn(2, 2, 3, 5))
