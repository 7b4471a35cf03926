"""The few checks on DTensors that `make test` runs. test_sharded.py has them all."""

import pytest

from tests.lm import shards


def test_two_shards_equal_one_process(tmp_path):
    names = [
        "replicated features",
        "log_probs",
        "no logits travel",
        "row losses",
        "row losses on a head",
    ]
    for found in shards.failures(tmp_path, 2, names):
        if failed := [found[name] for name in names if found[name]]:
            pytest.fail("\n".join(failed), pytrace=False)
