"""Vocabularies sharded over two gloo processes on loopback."""

import json
import sys

import pytest
import torch

from tests.lm import shards


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    directory = tmp_path_factory.mktemp("gloo")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
        patch.setenv("TRITON_INTERPRET", "1")
        torch.multiprocessing.spawn(shards.main, (directory,), nprocs=2)
    return [json.loads((directory / f"{rank}.json").read_text()) for rank in (0, 1)]


@pytest.mark.parametrize("name", shards.CHECKS)
def test_equals_one_process(failures, name):
    for found in failures:
        if found[name]:
            pytest.fail(found[name], pytrace=False)
