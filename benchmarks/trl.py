"""Time TRL on dloss's heads beside its own chunked ones: python -m benchmarks.trl"""

import argparse
import tempfile
from collections.abc import Callable
from functools import partial

import huggingface_hub.constants
import torch
import trl
from datasets import Dataset
from torch import Tensor
from trl.trainer import distillation_trainer, utils

from benchmarks import timing
from dloss.doctor import peak_mib
from dloss.transformers import patch_trl, unpatch_trl

THREADS, ROWS, PROMPT, ANSWER = 2, 8, 64, 192
TOKENS, FEATURES, CLASSES = 2048, 768, 50257
Loss = tuple[Callable[[], Tensor], list[Tensor]]  # and what it trains


def _head(source: str) -> Loss:
    """As SFT calls it, with every token scored."""
    hidden = torch.randn(TOKENS, FEATURES, requires_grad=True)
    weight = (torch.randn(CLASSES, FEATURES) / FEATURES**0.5).requires_grad_()
    targets, upstream = torch.randint(CLASSES, (TOKENS,)), torch.randn(TOKENS)
    settings = 1.0, utils._CHUNKED_LOGPROB_CHUNK_SIZE, None, 1.0, ("entropy", "is_top1")

    def loss() -> Tensor:
        results = utils._ChunkedLogProbFunction.apply(hidden, weight, None, targets, *settings)
        return results[0] @ upstream

    return loss, [hidden, weight]


def _distillation(source: str) -> Loss:
    """As DistillationTrainer calls it, on a quarter of the tokens, with a teacher as wide."""
    hidden, teacher = torch.randn(2, 1, TOKENS // 4, FEATURES)
    weight, its_weight = torch.randn(2, CLASSES, FEATURES) / FEATURES**0.5
    trained, mask = [hidden.requires_grad_(), weight.requires_grad_()], torch.ones(1, TOKENS // 4)

    def loss() -> Tensor:
        arrays = hidden, teacher, weight, its_weight, mask
        return distillation_trainer._chunked_divergence_loss(*arrays, beta=0.5)[0]

    return loss, trained


def _trainer(kind: str, answers: list[str], source: str) -> Loss:
    """One batch of `ROWS` sequences, with TRL's default settings but for float32."""
    count = ROWS // len(answers)

    def words(length: int) -> str:
        return "".join((" a", " the", " of", " in")[i] for i in torch.randint(4, (length,)))

    rows = [
        {"prompt": words(PROMPT)} | {name: words(ANSWER - 1) for name in answers}
        for _ in range(count)
    ]
    with tempfile.TemporaryDirectory() as folder:
        settings = getattr(trl, f"{kind}Config")(
            folder, use_cpu=True, bf16=False, per_device_train_batch_size=count
        )
        trainer = getattr(trl, f"{kind}Trainer")(
            source, args=settings, train_dataset=Dataset.from_list(rows)
        )
    model, inputs = trainer.model.train(), next(iter(trainer.get_train_dataloader()))
    model.activation_checkpointing_enable()  # as `train` does
    return lambda: trainer.compute_loss(model, dict(inputs)), list(model.parameters())


CASES = {
    "head": _head,
    "distillation": _distillation,
    "SFT": partial(_trainer, "SFT", ["completion"]),
    "DPO": partial(_trainer, "DPO", ["chosen", "rejected"]),
}


def _step(choose: Callable[[], None], loss: Callable[[], Tensor], trained: list[Tensor]) -> list:
    choose()
    torch.manual_seed(0)
    value = loss()
    return [value, *torch.autograd.grad(value, trained)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=CASES, nargs="+", default=list(CASES))
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True
    torch.set_num_threads(THREADS)
    for case in args.only:
        torch.manual_seed(0)
        loss = CASES[case](args.model)
        steps = {
            "dloss": partial(_step, patch_trl, *loss),
            "TRL": partial(_step, unpatch_trl, *loss),
        }
        for ours, theirs in zip(*(step() for step in steps.values()), strict=True):
            torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-2 * theirs.abs().max().item())
        print(f"== {case}, forward plus backward ==", flush=True)
        ms = timing.medians(steps, args.rounds)
        for name, step in steps.items():
            peak = "" if (mib := peak_mib(step)) is None else f"{mib:8.0f} MiB"
            print(f"    {name:8}{ms[name]:8.0f} ms{ms[name] / ms['dloss']:8.2f}×{peak}", flush=True)


if __name__ == "__main__":
    main()
