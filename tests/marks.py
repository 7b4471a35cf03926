"""Choose which of a test's cases `make test` runs."""

import pytest


def quick_only(values, quick):
    """For `parametrize`: the values, with those that are not `quick` left to `make test-all`."""
    return [a if a in quick else pytest.param(a, marks=pytest.mark.exhaustive) for a in values]
