"""Vocabularies sharded over gloo processes on loopback."""

import functools
import json
import sys

import pytest
import torch

from tests.lm import shards


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    @functools.cache
    def run(size):
        directory = tmp_path_factory.mktemp("gloo")
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
            patch.setenv("TRITON_INTERPRET", "1")
            torch.multiprocessing.spawn(shards.main, (directory, size), nprocs=size)
        return [json.loads((directory / f"{rank}.json").read_text()) for rank in range(size)]

    return run


@pytest.mark.parametrize(
    ("size", "name"), [(size, name) for size, checks in shards.BY_SIZE.items() for name in checks]
)
def test_equals_one_process(failures, size, name):
    for found in failures(size):
        if found[name]:
            pytest.fail(found[name], pytrace=False)
