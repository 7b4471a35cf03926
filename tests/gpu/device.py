"""Where the Triton kernels are tested: on CUDA if there is one, else in Triton's interpreter.

Triton reads its variable as it is imported, so this module must come first.
"""

import os

import torch

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

DEVICE = "cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda"
