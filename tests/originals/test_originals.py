"""Every function that borrows a signature, beside its original."""

import importlib
import re
from importlib.util import find_spec

import numpy as np
import pytest

import dloss
from tests.originals.libraries import LIBRARIES, Outcome, upstream
from tests.originals.table import CASES
from tests.processes import ROOT

FUNCTIONS = sorted({(case.library, case.function) for case in CASES})


def is_close(got, wanted, share, floor):
    if got is None or wanted is None:
        return got is wanted
    floor *= np.abs(wanted[np.isfinite(wanted)]).max(initial=0.1)
    return got.shape == wanted.shape and np.allclose(got, wanted, share, floor, equal_nan=True)


def agree(ours, theirs, share, floor):
    if isinstance(ours, Exception) or isinstance(theirs, Exception):
        is_clear = isinstance(ours, (ValueError, TypeError, IndexError))
        return repr(ours) == repr(theirs) or (is_clear and isinstance(theirs, Exception))
    return (
        (ours.dtype, ours.strides) == (theirs.dtype, theirs.strides)
        and is_close(ours.value, theirs.value, share, floor)
        and is_close(ours.gradient, theirs.gradient, share, floor)
    )


def differences(page):
    """The first column of the page's table."""
    section = (ROOT / "docs" / page).read_text("utf-8").split("## Differences")[1].split("\n## ")[0]
    return re.findall(r"(?m)^\| (.*?) \|", section)


def check(case):
    library = LIBRARIES[case.library]
    ours, theirs = (
        library.outcome(case.function, s, case.args, case.kwargs) for s in (True, False)
    )
    share = 3e-2 if case.args[0].itemsize == 2 else 1e-4
    if case.differs is None:
        assert agree(ours, theirs, share, share / 2), (ours, theirs)
        return
    assert case.differs in differences(library.page), f"{library.page} lacks {case.differs!r}"
    assert not agree(ours, theirs, 1e-4, 0), "it does not differ"
    if isinstance(case.gives, type):
        # Under `jax.jit` a bad label cannot always raise.
        is_nan = (
            case.library == "optax" and isinstance(ours, Outcome) and np.isnan(ours.value).any()
        )
        assert isinstance(ours, case.gives) or (case.gives is IndexError and is_nan), ours
        return
    assert not isinstance(ours, Exception), ours
    assert case.gives is not None or case.gradient is not None
    if case.gives is not None:
        np.testing.assert_allclose(ours.value, np.broadcast_to(case.gives, ours.value.shape), share)
    if case.gradient is not None:
        g = upstream(ours.value.shape).flat[0]
        np.testing.assert_allclose(ours.gradient, g * np.array(case.gradient), share)


# Each dtype and layout here is another kernel to compile.
@pytest.mark.parametrize("backend", ["formula", pytest.param("auto", marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize(
    ("library", "function"),
    [pytest.param(*a, marks=[pytest.mark.exhaustive] * (a[0] == "optax")) for a in FUNCTIONS],
)
def test_a_function_does_what_its_original_does_or_the_docs_say(library, function, backend):
    pytest.importorskip(LIBRARIES[library].theirs)
    failures = []
    for case in CASES:
        if (case.library, case.function) == (library, function):
            try:
                with dloss.backend(backend):
                    check(case)
            except AssertionError as error:
                failures.append(f"{case[2:]}\n{error}")
    assert not failures, "\n\n".join(failures)


@pytest.mark.parametrize("library", ["torch", "optax", "paddle"])
def test_no_borrowed_function_is_left_out_and_every_other_name_is_the_originals(library):
    if not find_spec(library):
        pytest.skip(f"{library} is missing")
    ours, theirs = map(
        importlib.import_module, (LIBRARIES[library].ours, LIBRARIES[library].theirs)
    )
    names = {name for name in dir(theirs) if not name.startswith("_")}
    assert names & set(ours.__all__) == {name for each, name in FUNCTIONS if each == library}
    for name in names - set(ours.__all__):
        assert getattr(ours, name) is getattr(theirs, name), name
    with pytest.raises(AttributeError, match="no attribute 'missing'"):
        _ = ours.missing
