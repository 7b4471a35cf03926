"""What the interpreter cannot show: that the kernels compile, and into good code."""

import torch

import dloss.torch as L
from dloss import Tree

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
BIG = 32768, 131072  # more than 2^31 elements


def leaf(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype, requires_grad=True)


def fixed(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype)


def labels(*shape, dtype=torch.int64):
    return torch.empty(shape, dtype=dtype)


bce = L.binary_cross_entropy_with_logits
STREAMING = {
    "cross entropy": lambda: L.cross_entropy(leaf(*BIG), labels(BIG[0])),
    "cross entropy of images": lambda: L.cross_entropy(
        leaf(8, 21, 256, 256, dtype=F32), labels(8, 256, 256), fixed(21), reduction="none"
    ),
    "BCE": lambda: bce(leaf(*BIG), fixed(*BIG)),
    "KL": lambda: L.kl_div(leaf(*BIG), fixed(*BIG), reduction="batchmean"),
    "dropout": lambda: L.dropout(leaf(*BIG), 0.1),
    "hsigmoid": lambda: L.hsigmoid_loss(
        leaf(8192, 256, dtype=F32), labels(8192), leaf(99_999, 256, dtype=F32), leaf(99_999)
    ),
}
CALLS = STREAMING | {
    "two classes": lambda: L.cross_entropy(leaf(2**20, 2, dtype=F32), labels(2**20)),
    "ten classes": lambda: L.cross_entropy(leaf(2**20, 10, dtype=F32), labels(2**20)),
    "odd classes": lambda: L.cross_entropy(leaf(8192, 50257), labels(8192)),
    "smoothing": lambda: L.cross_entropy(
        leaf(64, 8192, dtype=F16), labels(64, dtype=torch.int32), leaf(8192), label_smoothing=0.1
    ),
    "probabilities": lambda: L.cross_entropy(leaf(64, 8192), leaf(64, 8192), reduction="sum"),
    "NLL": lambda: L.nll_loss(leaf(4096, 1024), labels(4096), leaf(1024)),
    "BCE with everything": lambda: bce(
        leaf(3, 64, 512), leaf(3, 64, 512), leaf(64, 1), pos_weight=leaf(512), reduction="none",
        ignore_index=-100, normalize=True,
    ),
    "KL of logarithms": lambda: L.kl_div(leaf(1, 512), leaf(64, 512), log_target=True),
    "dropout along axes": lambda: L.dropout(leaf(9, 3, 37, dtype=F16), 1.0, axis=(0, 2)),
    "hsigmoid with a tree": lambda: L.hsigmoid_loss(
        leaf(50, 33), labels(50), leaf(99, 33), tree=Tree.huffman([2.0**i for i in range(100)]),
        clip=40.0, reduction="none",
    ),
    # Triton makes a constant of every integer argument that is 1.
    "ones in cross entropy": lambda: L.cross_entropy(leaf(1, 1), labels(1), ignore_index=1),
    "ones in NLL": lambda: L.nll_loss(leaf(1, 1), labels(1), ignore_index=1),
    "ones in BCE": lambda: bce(leaf(1), fixed(1, dtype=torch.bool), ignore_index=1),
    "ones in KL": lambda: L.kl_div(leaf(), leaf()),
    "ones in dropout": lambda: L.dropout(leaf(1), 2.0**-31),
    "ones in hsigmoid": lambda: L.hsigmoid_loss(
        leaf(1, 1), labels(1), leaf(1, 1), leaf(1), path_table=labels(1, 1),
        path_code=labels(1, 1, dtype=torch.bool), ignore_index=1,
    ),
}  # fmt: skip
