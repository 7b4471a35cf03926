"""The two entry points, and the checks of their arguments."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from dloss.testing import frameworks, own_forward, resizing, trial
from dloss.testing.arguments import bare, leaves
from dloss.testing.point import PRECISIONS
from dloss.testing.report import Report, UsageError
from dloss.testing.subject import Subject, seeded
from dloss.testing.trial import Candidate

Which = int | str | Sequence[int | str] | None


def check_gradients(
    fn: Callable[..., Any],
    *args: Any,
    wrt: Which = None,
    order: int = 1,
    seed: int = 0,
    pullback: Callable[..., Any] | None = None,
    like: str | Callable[..., Any] | None = None,
    framework: str | None = None,
    dtype: Any = None,
    device: Any = None,
    strict: bool = False,
    tolerance: float = 0.0,
    resize: bool | None = None,
) -> Report:
    """Check the gradients of `fn(*args)` against its own forward, or against a reference.

    Args:
        fn: A function, a `torch.nn.Module` or a Paddle layer. A module's parameters are checked
            too, on a copy. A NumPy function returns `(value, pullback)`, or comes with `pullback`.
        *args: Arrays, constants, and lists, tuples or dicts of them. They are never changed. Bind
            keywords with `functools.partial`. With an operator as `like`, they are one more case.
        wrt: A position or name, or a list of them. By default every floating array that requires
            a gradient, or all if none does.
        order: 2 checks each gradient's own derivatives too.
        seed: It fixes the checker's choices, and the random state that every call starts from.
            Yours is put back afterwards.
        pullback: `pullback(g, *args)` gives a NumPy function's gradients.
        like: A function of the same arguments to compare with; or a dloss operator or its name,
            for which the checker makes hard inputs itself.
        framework: `"torch"`, `"jax"`, `"paddle"` or `"numpy"`, if neither `args` nor the function's
            module shows it.
        dtype: That of the inputs which the checker makes; by default float32.
        device: Where it makes them.
        strict: Make warnings findings, such as a loss of accuracy in a tail.
        tolerance: A relative error that is meant, as an approximation's is.
        resize: Whether to cut the arrays down, to try ragged sizes and to make a finding small. A
            native kernel may crash on a shape that it does not expect, so by default that is done
            only if a trace shows the function to be safe, or with an operator as `like`.

    Returns:
        A `Report`. A fault of `fn` goes into it, an exception too.

    Raises:
        UsageError: The checker was called wrongly.

    Examples:
        >>> x = np.linspace(-3, 3, 7)
        >>> report = dloss.testing.check_gradients(np.sin, x, pullback=lambda g, x: -g * np.cos(x))
        >>> report.findings[0].cause
        'sign'
    """
    if not callable(fn):
        raise UsageError(f"fn must be callable, got {type(fn).__name__}")
    if order not in (1, 2):
        raise UsageError(f"order must be 1 or 2, got {order!r}")
    if not isinstance(seed, (int, np.integer)) or not 0 <= seed < 2**32:
        raise UsageError(f"seed must be an integer from 0 to 2**32 - 1, got {seed!r}")
    if args and (dtype is not None or device is not None):
        raise UsageError("dtype and device are for generated inputs; given ones keep their own")
    if not isinstance(tolerance, (int, float)) or not 0 <= tolerance < 0.5:
        raise UsageError(f"tolerance must be from 0 to below 0.5, got {tolerance!r}")
    if resize is not None and not isinstance(resize, bool):
        raise UsageError(f"resize must be True, False or None, got {resize!r}")
    is_own = (
        callable(like) and args and not str(getattr(like, "__module__", "")).startswith("dloss.")
    )
    operator = None if is_own else getattr(like, "__name__", like)
    if operator is None and not frameworks.of_arrays(leaves(args)):
        raise UsageError("pass the function's arguments, with arrays of one framework, or like=")
    adapter = frameworks.choose(fn, leaves(args), framework)
    if adapter.name == "numpy" and order == 2:
        raise UsageError("order=2 needs autodiff; check the pullback as a function of its own")
    report = Report(_name(fn), "its own forward")
    fn = adapter.prepare(fn, pullback)
    which = None if wrt is None else _which(wrt)
    dtype, example = _dtype(dtype), adapter.example(str(device)) if device else None
    arrays = [example, *leaves(args)]
    with adapter.allow(dtype), seeded(adapter, report, int(seed), arrays, fn) as session:
        session.tolerance, session.may_resize = tolerance, lambda: resize is not False
        if operator is not None:
            trial.check(Candidate(session, fn, str(operator), dtype, example), args, which, order)
        else:
            subject, other = Subject(session, fn, args, {}), None
            subject.choose(which)
            if callable(like):
                other = Subject(session, adapter.prepare(like, None), args, {})
                report.against = _name(like)
            if resize is None:
                session.may_resize = functools.cache(lambda: _may_resize(subject, other))
            own_forward.check(subject, order, other)
    if strict:
        report.findings, report.warnings = report.findings + report.warnings, []
    return report


def assert_gradients(fn: Callable[..., Any], *args: Any, **options: Any) -> Report:
    """`check_gradients` for a test.

    Args:
        fn: The function under test.
        *args: Its arguments.
        **options: The keywords of `check_gradients`.

    Returns:
        The `Report`, if the check passed.

    Raises:
        AssertionError: It failed or was inconclusive. The message is the report.
        UsageError: The checker was called wrongly.

    Examples:
        >>> dloss.testing.assert_gradients(torch.tanh, torch.randn(5), order=2).status
        'passed'
    """
    __tracebackhide__ = True  # pytest then points at the caller's line.
    report = check_gradients(fn, *args, **options)
    if not report.ok:
        raise AssertionError(str(report))
    return report


def _may_resize(subject: Subject, reference: Subject | None) -> bool:
    if all(map(resizing.is_safe, filter(None, (subject, reference)))):
        return True
    subject.session.note(
        "kept to the given shapes, since others might crash this process; to try ragged sizes and "
        "make findings small, pass resize=True or run `dloss check`"
    )
    return False


def _name(fn: Callable[..., Any]) -> str:
    fn = bare(fn)
    name = getattr(fn, "__name__", type(fn).__name__)
    return getattr(getattr(fn, "__self__", None), "__name__", name) if name == "apply" else name


def _which(wrt: Any) -> list[int | str]:
    entries = [wrt] if isinstance(wrt, str) or not isinstance(wrt, Iterable) else list(wrt)
    if not entries or not all(isinstance(w, (int, np.integer, str)) for w in entries):
        raise UsageError(f"wrt must hold positions or names of arguments, got {wrt!r}")
    return [w if isinstance(w, str) else int(w) for w in entries]


def _dtype(dtype: Any) -> str:
    name = getattr(dtype, "__name__", str(dtype or "float32")).rpartition(".")[2]
    if name not in PRECISIONS:
        raise UsageError(f"dtype must be one of {', '.join(PRECISIONS)}, got {dtype!r}")
    return name
