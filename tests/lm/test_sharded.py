"""Vocabularies sharded over gloo processes on loopback."""

import functools

import pytest

from tests.lm import shards

pytestmark = pytest.mark.exhaustive


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    @functools.cache
    def run(size):
        return shards.failures(tmp_path_factory.mktemp("gloo"), size, list(shards.BY_SIZE[size]))

    return run


@pytest.mark.parametrize(
    ("size", "name"), [(size, name) for size, checks in shards.BY_SIZE.items() for name in checks]
)
def test_equals_one_process(failures, size, name):
    for found in failures(size):
        if found[name]:
            pytest.fail(found[name], pytrace=False)
