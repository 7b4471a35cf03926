"""Deferred logits on the Triton kernels."""

import pytest
import torch

from tests.deferred.test_answers import QUESTIONS
from tests.deferred.twins import assert_fused
from tests.gpu.device import DEVICE


@pytest.mark.parametrize("question", ["z_loss", "entropy_by_logits", "softcap", "clip", "bce"])
def test_questions(question):
    assert_fused(QUESTIONS[question], torch.float32, 1e-5, DEVICE)
