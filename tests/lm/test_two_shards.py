"""The few checks of a class-sharded head that `make test` runs. test_sharded.py has them all."""

import pytest

from tests.lm import shards


def test_a_class_sharded_head_equals_one_process(tmp_path):
    names = ["replicated features", "log_probs", "no logits travel"]
    for found in shards.failures(tmp_path, 2, names):
        if failed := [found[name] for name in names if found[name]]:
            pytest.fail("\n".join(failed), pytrace=False)
